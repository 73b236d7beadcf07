"""Running a function on several ranks, each a real process on this machine."""

from __future__ import annotations

import contextlib
import functools
import mmap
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

from distctx._internal import frames, parent
from distctx._internal.ranks import spread
from distctx._internal.remote_error import RemoteError
from distctx.errors import LaunchError, RankFailure, UsageError
from distctx.launch.chain import resolve
from distctx.launch.resolvers.general import ExplicitResolver
from distctx.supervision import faults
from distctx.supervision.local import threads_for
from distctx.supervision.signals import PASSED_ON
from distctx.timeouts import Timeouts, check_timeouts

T = TypeVar("T")

_OPTIONS = ("backend", "device", "init_method", "log_dir", "timeouts")
_CHILD = "import sys; sys.path[:] = {!r}; import distctx.supervision.spawn as s; s.run_rank(*{!r})"
#: Set while a new rank imports its function's module, which must not call `spawn` again.
_is_importing = threading.Event()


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
    if _is_importing.is_set():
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
    from distctx.supervision import tasks  # these need torch
    from distctx.supervision.supervisor import Supervisor

    with contextlib.ExitStack() as stack:
        job_file, *files = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(nproc + 1))
        pickle.dump((spread(nproc, nodes), sys.argv, _dumps_for_children(job)), job_file)
        job_file.flush()
        start, task = functools.partial(_start, job_file, files), tasks.alone("spawn", nproc)
        supervisor = Supervisor(task, start, _unhandled_signals(), None, 0, timeouts)
        verdict = supervisor.run()
        if supervisor.stop_signal == signal.SIGINT:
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


def _first_cause(verdict: faults.Verdict, outcomes: list[Any]) -> BaseException:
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


# The code below runs in the processes that `spawn` starts.


def run_rank(parents_pid: int, rank: int, port: int, line: int, job: int, outcome: int) -> None:
    """Run one rank.

    Args:
        parents_pid: The process that has called `spawn`.
        rank: The rank that this one is.
        port: Where the ranks have their rendezvous.
        line: The descriptor of the connection to the parent.
        job: That of a file with each rank's node, the parent's `sys.argv` and the pickled job. All
            ranks share its position, so it is mapped and not read.
        outcome: That of a file for the pickled result, or else the error.
    """
    os.set_inheritable(line, False)
    parent.connect(socket.socket(fileno=line), parents_pid)
    nodes, sys.argv, shipped = pickle.loads(mmap.mmap(job, 0, access=mmap.ACCESS_READ))
    import cloudpickle

    from distctx.context import DistributedContext

    failure, fault, result = None, None, cloudpickle.dumps(None)
    try:
        fn, args, kwargs, options = _load_job(shipped)
        resolver = ExplicitResolver(
            rank,
            len(nodes),
            init_method=options.pop("init_method", None),
            launcher="spawn",
            node_rank=nodes[rank],
            master_addr="127.0.0.1",
            master_port=port,
        )
        with (
            faults.without_late_worker_errors(),
            DistributedContext(resolver, options.pop("backend", None), **options) as ctx,
        ):
            failure = ctx._open("spawn").state.failure
            returned = fn(ctx, *args, **kwargs)
        result = cloudpickle.dumps(returned)  # the end of the block has made a sharded model whole
    except BaseException as error:
        if not parent.is_connected():  # a child that the function forked
            raise
        if faults.status_of(error):
            # The function may have turned another rank's failure into an error of its own.
            first = failure and failure.error
            cause = first if isinstance(first, RankFailure) and first.rank != rank else error
            fault = faults.classify(cause)
            result = RemoteError.capture(cause, rank, cloudpickle.dumps)
    if parent.is_connected():
        with open(outcome, "wb") as file:
            pickle.dump(result, file)
    if fault:
        parent.tell("failed", *fault)
        sys.exit(1)


def _load_job(job: bytes) -> Any:
    """Unpickle the job, which imports the function's module."""
    from distctx.supervision import shipping

    _is_importing.set()
    try:
        return shipping.loads(job)
    finally:
        _is_importing.clear()
