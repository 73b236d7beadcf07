"""Running a function on several ranks, each a real process on this machine."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import attrs

from distctx._internal import frames
from distctx._internal.ranks import spread
from distctx._internal.remote_error import RemoteError
from distctx.errors import LaunchError, RankFailure, UsageError
from distctx.launch.chain import resolve
from distctx.supervision import child
from distctx.supervision.child import Assignment, Report
from distctx.supervision.local import SHORT_GRACE, describe_end, reserved_port, threads_for
from distctx.timeouts import Timeouts, check_timeouts

T = TypeVar("T")

_OPTIONS = ("backend", "device", "init_method", "log_dir", "timeouts")
_FORWARDED = (signal.SIGTERM, signal.SIGUSR1)
_CHILD = "import sys; sys.path[:] = {path!r}; import distctx.supervision.child as c; c.main({fd})"


@attrs.define(eq=False)
class _Rank:
    """One child process, with the last thing that it reported."""

    rank: int
    process: subprocess.Popen[bytes]
    pipe: Connection
    report: Report = attrs.Factory(Report)

    @property
    def failed(self) -> bool:
        """Whether it raised, or ended with no outcome."""
        gone = self.process.poll() is not None and self.pipe.closed
        return isinstance(self.report.outcome, RemoteError) or (
            gone and self.report.outcome is None
        )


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
    job = _dumps_for_children((fn, tuple(args), dict(kwargs or {}), auto_options))
    grace = (check_timeouts(auto_options.get("timeouts")) or Timeouts()).grace
    placement, ranks = spread(nproc, nodes), list[_Rank]()
    with reserved_port() as port, _forwarding_signals(ranks):
        try:
            ranks.extend(_start(rank, nproc) for rank in range(nproc))
            for each in ranks:
                with contextlib.suppress(OSError):  # it has died, which supervising will find
                    each.pipe.send(Assignment(each.rank, placement, port, sys.argv, job))
            _supervise(ranks, grace)
        except KeyboardInterrupt:
            _interrupt(ranks)
            raise
        finally:
            failed = [each for each in ranks if each.failed]
            for each in ranks:
                each.process.kill()
                each.process.wait()
                each.pipe.close()
    if failed:
        raise _first_cause(ranks, failed)
    outcomes = [each.report.outcome for each in ranks]
    return [pickle.loads(outcome) for outcome in outcomes if isinstance(outcome, bytes)]


def _dumps_for_children(job: Any) -> bytes:
    from distctx.supervision import shipping

    try:
        return shipping.dumps(job)
    except Exception as error:
        raise UsageError(
            f"spawn cannot send the function or its arguments to a new process ({error!r}). "
            "Create such objects inside the function."
        ) from error


@contextlib.contextmanager
def _forwarding_signals(ranks: list[_Rank]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        for each in ranks:
            each.process.send_signal(number)

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _FORWARDED if on_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, forward)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _start(rank: int, nproc: int) -> _Rank:
    ours, theirs = Pipe()
    with theirs:
        code = _CHILD.format(path=list(map(str, sys.path)), fd=theirs.fileno())
        environ = {**os.environ, "OMP_NUM_THREADS": threads_for(nproc)}
        process = subprocess.Popen(
            [sys.executable, "-c", code], pass_fds=[theirs.fileno()], env=environ
        )
    return _Rank(rank, process, ours)


def _supervise(ranks: list[_Rank], grace: float) -> None:
    """Wait until all ranks have ended, or the rest have had their time after a failure."""
    deadline = math.inf
    while time.monotonic() < deadline:
        wait([each.pipe for each in ranks if not each.pipe.closed], 0.05)
        running = [each for each in ranks if _listen(each)]
        frozen = {failure.rank for failure in _blamed(ranks) if failure.kind == "unresponsive"}
        if all(each.rank in frozen for each in running):
            return
        if failed := [each for each in ranks if each.failed]:
            patience = grace if all(each.report.entered for each in failed) else 0
            deadline = min(deadline, time.monotonic() + patience + SHORT_GRACE)


def _listen(each: _Rank) -> bool:
    """Take in what the rank has sent. Returns whether it still runs."""
    running = each.process.poll() is None
    try:
        while not each.pipe.closed and each.pipe.poll():
            each.report = each.pipe.recv()
    except (EOFError, OSError):
        each.pipe.close()
    if not running:
        each.pipe.close()  # its own children may hold the other end
    return running


def _interrupt(ranks: list[_Rank]) -> None:
    """A terminal has sent Ctrl-C to every rank. A notebook has not, so pass it on if need be."""
    for patience in (1.0, SHORT_GRACE):
        deadline = time.monotonic() + patience
        while [each for each in ranks if _listen(each)] and time.monotonic() < deadline:
            time.sleep(0.02)
        for each in ranks:
            if each.report.outcome is None:
                each.process.send_signal(signal.SIGINT)


def _blamed(ranks: list[_Rank]) -> list[RankFailure]:
    """The failures of other ranks that have ended these ones."""
    return [each.report.blames for each in ranks if each.report.blames]


def _first_cause(ranks: list[_Rank], failed: list[_Rank]) -> BaseException:
    blamed = next(iter(_blamed(failed)), None)
    culprit = ranks[blamed.rank] if blamed else failed[0]
    if isinstance(culprit.report.outcome, RemoteError):
        return culprit.report.outcome.rebuild()
    if blamed and blamed.kind != "died":
        return blamed
    how, host = describe_end(culprit.process.returncode), socket.gethostname()
    report = blamed or f"rank {culprit.rank} ({host}) died."
    return RankFailure(f"{report}\nSeen from spawn, {how}.", culprit.rank, host, "died")
