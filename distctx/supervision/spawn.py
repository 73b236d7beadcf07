"""Running a function on several ranks, each a real process on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

from distctx._internal import frames
from distctx._internal.ranks import spread
from distctx._internal.remote_error import RemoteError
from distctx.errors import LaunchError, RankFailure, UsageError
from distctx.launch.chain import resolve
from distctx.supervision import child
from distctx.supervision.faults import Verdict
from distctx.supervision.local import threads_for
from distctx.supervision.signals import PASSED_ON
from distctx.timeouts import Timeouts, check_timeouts

T = TypeVar("T")

_OPTIONS = ("backend", "device", "init_method", "log_dir", "timeouts")
_CHILD = "import sys; sys.path[:] = {!r}; import distctx.supervision.child as c; c.main(*{!r})"


def spawn(
    fn: Callable[..., T],
    nproc: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **auto_options: Any,
) -> list[T]:
    """Call `fn(ctx, *args, **kwargs)` in new processes on this machine, with no launcher.

    Args:
        fn: What each rank runs, inside an open context. It may be defined in a notebook.
        nproc: The number of ranks.
        args: Passed to `fn` after the context.
        kwargs: Passed to `fn` by name.
        **auto_options: `backend`, `device`, `init_method`, `log_dir` or `timeouts`, as for
            `DistributedContext.auto`.

    Returns:
        Each rank's result, in rank order. If any rank fails, the first cause is raised instead.
    """
    _check_caller()
    return spawn_on_nodes(fn, nproc, 1, args, kwargs, auto_options)


def _check_caller() -> None:
    if child.is_importing.is_set():
        raise UsageError(
            f"importing the function for a new rank called spawn again, at {frames.user_line()}, "
            'and would never end. Put that call under `if __name__ == "__main__":`.'
        )
    if os.environ.get("DISTCTX_CHECK") == "1":
        raise UsageError(
            "distctx check starts the ranks itself, and cannot follow those that spawn starts. "
            "Have the script open DistributedContext.auto() instead."
        )
    try:
        around = resolve()
    except LaunchError:  # the ranks do not read a launcher's variables
        return
    if around.world_size > 1:
        raise LaunchError(
            f"{around.launcher} started {around.world_size} processes, and spawn would make a "
            "separate job in each, with a leader of its own. For one job, start a process for each "
            "rank and use DistributedContext.auto(). If you mean this, set DISTCTX_LAUNCHER=single."
        )


def spawn_on_nodes(
    fn: Callable[..., T],
    nproc: int,
    nodes: int,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    auto_options: Mapping[str, Any] | None = None,
) -> list[T]:
    """`spawn`, with the ranks told that they are on several nodes."""
    auto_options = dict(auto_options or {})
    if type(nproc) is not int or nproc < 1:
        raise UsageError(f"nproc={nproc!r} is not a number of processes. Give 1 or more.")
    if unknown := auto_options.keys() - _OPTIONS:
        raise UsageError(f"spawn has no option {min(unknown)}=. It takes {', '.join(_OPTIONS)}.")
    timeouts = check_timeouts(auto_options.get("timeouts")) or Timeouts()
    job = (fn, tuple(args), dict(kwargs or {}), auto_options)
    from distctx.supervision import supervisor, tasks  # these need torch

    with contextlib.ExitStack() as stack:
        job_file, *files = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(nproc + 1))
        pickle.dump((spread(nproc, nodes), sys.argv, _dumps_for_children(job)), job_file)
        job_file.flush()
        start, task = functools.partial(_start, job_file, files), tasks.alone("spawn", nproc)
        parent = supervisor.Supervisor(task, start, _unhandled_signals(), None, 0, timeouts)
        verdict = parent.run()
        if parent.stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        outcomes = list(map(_read_outcome, files))
    if not all(isinstance(outcome, bytes) for outcome in outcomes):
        raise _first_cause(verdict, outcomes)
    return list(map(pickle.loads, outcomes))


def _dumps_for_children(job: Any) -> bytes:
    from distctx.supervision import shipping

    try:
        return shipping.dumps(job)
    except Exception as error:
        raise UsageError(
            f"spawn cannot send the function or its arguments to a new process ({error!r}). "
            "Create such objects inside the function."
        ) from error


def _unhandled_signals() -> list[int]:
    """Those that the caller's program has left as they were, and that this thread can catch."""
    on_main = threading.current_thread() is threading.main_thread()
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    unhandled = [number for number in PASSED_ON if signal.getsignal(number) in defaults]
    return [*unhandled, signal.SIGCHLD] if on_main else []


def _start(
    job: IO[bytes], outcomes: Sequence[IO[bytes]], variables: Mapping[str, str], line: socket.socket
) -> int:
    """See `ranks.Start`. The variables stay out of the environment, as they may not be true."""
    rank, port = int(variables["RANK"]), int(variables["MASTER_PORT"])
    descriptors = (line.fileno(), job.fileno(), outcomes[rank].fileno())
    code = _CHILD.format(list(map(str, sys.path)), (os.getpid(), rank, port, *descriptors))
    environ = {**os.environ, "OMP_NUM_THREADS": threads_for(len(outcomes))}
    process = subprocess.Popen(
        [sys.executable, "-c", code], pass_fds=descriptors, env=environ, start_new_session=True
    )
    process.returncode = 0  # the supervisor waits for it, and so this object must not
    return process.pid


def _read_outcome(file: IO[bytes]) -> Any:
    """A rank's pickled result, or its `RemoteError`, or None if it has written neither in full."""
    file.seek(0)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(file)


def _first_cause(verdict: Verdict, outcomes: list[Any]) -> BaseException:
    rank = outcomes.index(None) if verdict.rank is None else verdict.rank
    if isinstance(outcomes[rank], RemoteError):
        error: BaseException = outcomes[rank].rebuild()
        if len(outcomes) > 1 and error.__cause__:
            error.__cause__.args = (f"{error.__cause__}The other ranks have ended too.",)
        return error
    # It has said nothing itself, but the others may have seen where it was.
    report = next((f"{each.message}\n" for each in outcomes if isinstance(each, RemoteError)), "")
    seen = verdict.text or f"rank {rank}: it exited before the function had returned"
    return RankFailure(f"{report}Seen from spawn, {seen}.", rank, socket.gethostname(), "died")
