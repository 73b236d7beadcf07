"""`distctx.spawn`: running a function on several ranks, each a new process on this machine."""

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
    """Call `fn(ctx, *args, **kwargs)` in `nproc` new processes, and return their results.

    The processes form one job on this machine, so you need no launcher.

    Args:
        fn: The function that each rank runs. It gets an open context as its first argument, and may
            be defined in a notebook.
        nproc: The number of ranks.
        args: Positional arguments for `fn`, after the context.
        kwargs: Keyword arguments for `fn`.
        **auto_options: `backend`, `device`, `init_method`, `log_dir` or `timeouts`, as for
            `DistributedContext.auto`.

    Returns:
        Each rank's result, in rank order. If any rank fails, the exception that caused the failure
        is raised instead.
    """
    _check_caller()
    return spawn_on_nodes(fn, nproc, 1, args, kwargs, auto_options)


def _check_caller() -> None:
    if _is_importing.is_set():
        raise UsageError(
            "a new rank imported your function's module, and that called spawn again, at "
            f"{frames.user_line()}. This would never end. Put that call under `if __name__ == "
            '"__main__":`.'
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
    """Like `spawn`, but the ranks are told that they are spread over `nodes` nodes."""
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
    """Return the signals that this thread can catch, and for which the caller has no handler."""
    on_main = threading.current_thread() is threading.main_thread()
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    unhandled = [number for number in PASSED_ON if signal.getsignal(number) in defaults]
    return [*unhandled, signal.SIGCHLD] if on_main else []


def _start(
    job: IO[bytes], outcomes: Sequence[IO[bytes]], variables: Mapping[str, str], link: socket.socket
) -> int:
    """Start one rank, as a `ranks.Start`.

    `variables` are not exported, since `nodes` or `init_method` may contradict them.
    """
    rank, port = int(variables["RANK"]), int(variables["MASTER_PORT"])
    descriptors = (link.fileno(), job.fileno(), outcomes[rank].fileno())
    code = _CHILD.format(list(map(str, sys.path)), (os.getpid(), rank, port, *descriptors))
    environ = {**os.environ, "OMP_NUM_THREADS": threads_for(len(outcomes))}
    process = subprocess.Popen(
        [sys.executable, "-c", code], pass_fds=descriptors, env=environ, start_new_session=True
    )
    process.returncode = 0  # the supervisor reaps the process, so `Popen` must not
    return process.pid


def _read_outcome(file: IO[bytes]) -> Any:
    """Return a rank's pickled result or its `RemoteError`, or None if it wrote neither in full."""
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
    # The rank reported nothing itself, but the other ranks may have seen where it was.
    report = next((f"{each.message}\n" for each in outcomes if isinstance(each, RemoteError)), "")
    seen = verdict.text or f"rank {rank}: it exited before the function had returned"
    return RankFailure(f"{report}Seen from spawn, {seen}.", rank, socket.gethostname(), "died")


# The code below runs in the processes that `spawn` starts.


def run_rank(parents_pid: int, rank: int, port: int, link: int, job: int, outcome: int) -> None:
    """Run the user's function as one rank, and write its result or its error.

    Args:
        parents_pid: The process that called `spawn`.
        rank: This process's rank.
        port: The port of the rendezvous.
        link: The descriptor of the connection to the supervisor.
        job: The descriptor of a file with each rank's node, the caller's `sys.argv` and the pickled
            job. All ranks share its file position, so it is mapped instead of read.
        outcome: The descriptor of the file that gets the pickled result or error.
    """
    os.set_inheritable(link, False)
    parent.connect(socket.socket(fileno=link), parents_pid)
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
        # Pickle only now, since leaving the block unshards a sharded model.
        result = cloudpickle.dumps(returned)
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
