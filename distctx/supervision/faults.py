"""Deciding which faults restart a job, and which end it. This module must not import torch."""

from __future__ import annotations

import builtins
import contextlib
import math
import re
import select
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Literal, NamedTuple

from distctx._internal import frames
from distctx.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistctxError,
    RankFailure,
    UsageError,
)

# Which errors are worth a restart, and how long to wait before it.


#: The errors that count as transient, unless the user names others.
TRANSIENT = (ConnectionError, TimeoutError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
#: An attempt that lasts this many seconds has made progress, even without an optimizer update.
_LONG_ENOUGH = 10.0
_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP|XPU|NCCL|cuDNN|cuBLAS|cuFFT|cuSOLVER)\b.* error"
    r"|\bError \[(CUDA|HIP|ZE)\]"  # how Triton's kernels, and so compiled models, report one
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_",
    re.I,
)
_IN_A_WORKER = re.compile(
    r"(?s)in DataLoader worker.*\n(Connection(?:Refused|Reset|Aborted)?Error|TimeoutError)\b"
)
_DEAD_WORKER = re.compile(
    r"DataLoader worker \(pid.* (is killed by signal|exited unexpectedly)"
    r"|Pin memory thread exited unexpectedly"
)
_OUT_OF_MEMORY = re.compile("out of memory|_ALLOC_FAILED")


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, followed by the errors that caused it.

    Libraries such as `requests` and `urllib` catch an error and raise their own without `from`. So
    `__context__` counts as a cause if a library caught it. It does not count if the user's code
    did, since a second error in the user's handler is a bug. A `DataLoader` worker passes on only
    the text of its error's causes, so they are rebuilt from that text.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if found := _IN_A_WORKER.search(" ".join(a for a in error.args if isinstance(a, str))):
            yield getattr(builtins, found[1])()
        trace = error.__context__ and error.__context__.__traceback__
        is_wrapped = trace and frames.is_library(trace.tb_frame.f_code.co_filename)
        is_wrapped = is_wrapped and not isinstance(error, DistctxError)
        error = error.__cause__ or (error.__context__ if is_wrapped else None)


def would_recur(error: BaseException) -> bool:
    """Return whether the program would run into the same error again after a restart."""
    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    kinds = (CollectiveMismatch, CollectiveTimeout, UsageError, out_of_memory)
    is_full = is_device_error(error) and bool(_OUT_OF_MEMORY.search(str(error)))
    is_unread = isinstance(error, BrokenPipeError) and _is_output_closed()
    return isinstance(error, kinds) or is_full or is_unread


def _has_lost_a_worker(error: BaseException) -> bool:
    """Return whether a `DataLoader` raised this error because one of its workers died.

    torch reports a dead worker only once the kernel has finished tearing it down. Until then,
    reading a batch that the worker had already queued fails with the error of the broken transfer.
    """
    is_reading = any(
        frame.f_globals.get("__name__") == "torch.multiprocessing.reductions"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return (is_reading and isinstance(error, (EOFError, FileNotFoundError))) or (
        isinstance(error, RuntimeError) and bool(_DEAD_WORKER.search(str(error)))
    )


@contextlib.contextmanager
def without_late_worker_errors() -> Iterator[None]:
    """Once the user's code has failed, keep torch from raising a second error about its workers.

    A `DataLoader` installs a SIGCHLD handler that raises in whatever code is running when a worker
    dies. That could be the code that reports the first error to the supervisor.
    """
    try:
        yield
    except Exception:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        raise


def _is_output_closed() -> bool:
    """Return whether stdout or stderr is a pipe that nobody reads any more, as after `| head`."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def is_device_error(error: BaseException) -> bool:
    """Return whether this is a GPU error, from which only a fresh process can recover."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_ERROR.search(str(error)))


class Backoff:
    """The delay before each restart. It is zero at first, and doubles while faults recur at once.

    Attributes:
        longest: An upper bound on the latest delay on any rank. Ranks can disagree on whether an
            attempt made progress, and so wait for different times.
    """

    def __init__(self) -> None:
        self.longest = self._next = 0.0

    def after(self, seconds: float, has_updated: bool) -> float:
        """Return how long to wait, now that an attempt has failed after running for `seconds`."""
        pause = 0.0 if has_updated or seconds >= _LONG_ENOUGH else self._next
        self._next, self.longest = _doubled(pause), _doubled(self.longest)
        return pause


def _doubled(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)


# Deciding from how its ranks end whether a job restarts or ends, and with which exit status.
#
# One fault soon makes every rank fail. So a rank's failure is either a *cause*, which decides at
# once, or a *symptom* of another rank's, which decides only if no cause turns up. The code below
# does no I/O.


#: The signals that ask the job to stop. It is never restarted after one of them.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class Fault(NamedTuple):
    """How one rank has failed.

    Attributes:
        role: Whether this is a cause, or a symptom of another rank's failure.
        is_transient: Whether a restart may help.
        status: The exit status for it.
        text: What happened, worded to follow "rank 3: ".
        frozen: The rank that this one has found to be unresponsive, if any.
        advice: If this rank has learned of another's death, where that rank was and what to do.
        has_died: Whether its process has ended without an exception, and so without a traceback.
    """

    role: Literal["cause", "symptom"]
    is_transient: bool
    status: int
    text: str
    frozen: int | None = None
    advice: str = ""
    has_died: bool = False


class Verdict(NamedTuple):
    """What all supervisors of the job do after an attempt.

    Attributes:
        restarts: Whether they start the ranks again. If not, they exit.
        status: Their exit status.
        text: The cause of the failure, with its rank. It is empty if all ranks have finished.
        frozen: A rank that will never leave its `with` block by itself, if there is one.
        rank: The rank whose fault decided the verdict, if any.
        has_died: Whether that rank's process has ended without a traceback.
    """

    restarts: bool
    status: int
    text: str = ""
    frozen: int | None = None
    rank: int | None = None
    has_died: bool = False


def status_of(error: BaseException) -> int:
    """Return the status that a shell shows when `python` exits with this exception."""
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def classify(error: BaseException) -> Fault:
    """Return the fault that describes a rank's uncaught exception."""
    from distctx.health import reports
    from distctx.health.recovery.interrupt import Interrupt

    status, chain = status_of(error), list(with_causes(error))
    if isinstance(error, SystemExit):
        said = f": {error.code!s:.300}" if isinstance(error.code, str) else ""
        return Fault("cause", False, status, f"it has exited with status {status}{said}")
    if failure := next((each for each in chain if isinstance(each, RankFailure)), None):
        text, _, details = str(failure).partition("\n")
        if failure.kind == "unresponsive":
            return Fault("cause", True, status, text, failure.rank)
        is_of_network = failure.remote_traceback is None  # a death, or an error that NCCL reports
        advice = details if failure.kind == "died" else ""
        return Fault("symptom", is_of_network, status, text, advice=advice)
    text = f"it raised {reports.summary_of(error)}"
    users = [each for each in traceback.walk_tb(error.__traceback__) if frames.is_users(each[0])]
    text += "".join(f", at {frame.f_code.co_filename}:{line}" for frame, line in users[-1:])
    if isinstance(error, Interrupt) or reports.is_symptom(error):
        return Fault("symptom", not isinstance(error, Interrupt), status, text)
    may_be_transient = any(isinstance(each, TRANSIENT) or is_device_error(each) for each in chain)
    may_be_transient |= _has_lost_a_worker(error)
    return Fault("cause", may_be_transient and not any(map(would_recur, chain)), status, text)


def death(code: int) -> Fault:
    """Return the fault of a rank that ended without a report. `code` is negative for a signal."""
    status = code if code > 0 else 128 - code
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    how = f"it was ended by {name}" if code < 0 else f"its status was {code}"
    is_transient = -code not in (*STOP_SIGNALS, signal.SIGPIPE)
    return Fault("cause", is_transient, status, f"it died: {how}", has_died=True)


class Judge:
    """Collects how the ranks of one attempt end, and decides whether the job restarts.

    Args:
        world_size: The number of ranks.
        may_restart: Whether the job has restarts left.
        patience: How many seconds to wait for the cause, once a symptom has been reported.
    """

    def __init__(self, world_size: int, may_restart: bool, patience: float) -> None:
        self._world_size, self._may_restart, self._patience = world_size, may_restart, patience
        #: Each rank that has ended, in order, with its fault or None.
        self._ended: dict[int, Fault | None] = {}
        self._deadline = math.inf
        #: The most `with` blocks that any rank has begun to enter, and the fewest that a failed
        #: rank had completed.
        self._begun, self._completed = 0, math.inf

    def note_entering(self, number: int) -> None:
        """Note that a rank has begun to enter its `number`-th `with` block, counted from 1."""
        self._begun = max(self._begun, number)

    @property
    def lets_others_finish(self) -> bool:
        """Whether ranks failed only after the last `with` block, so the rest do not need them."""
        return 0 < self._begun == self._completed

    def note_end(self, rank: int, fault: Fault | None, now: float, completed: int = 0) -> None:
        """Note that a rank has failed or finished.

        Args:
            rank: The rank.
            fault: How it has failed, or None if it has finished.
            now: The time on the supervisor's clock.
            completed: How many `with` blocks it has left without a failure.
        """
        self._ended.setdefault(rank, fault)
        self._completed = min(self._completed, completed) if fault else self._completed
        if fault is None:  # after a restart, this rank would do its work twice
            self._may_restart = False
        else:
            self._deadline = min(self._deadline, now + self._patience)

    def rule_out_restart(self) -> None:
        """Note that the job has been asked to stop, or that a rank has done its work."""
        self._may_restart = False

    def verdict(self, now: float) -> Verdict | None:
        """Return the verdict, or None if the attempt should go on for now."""
        failed = [(rank, fault) for rank, fault in self._ended.items() if fault]
        causes = [(rank, fault) for rank, fault in failed if fault.role == "cause"]
        if not (causes or len(self._ended) == self._world_size or now >= self._deadline):
            return None
        if not failed:
            return Verdict(False, 0)
        rank, fault = (causes or failed)[0]
        text = fault.text if fault.text.startswith("rank ") else f"rank {rank}: {fault.text}"
        restarts = self._may_restart and fault.is_transient
        if self.lets_others_finish and not restarts and len(self._ended) < self._world_size:
            return None
        return Verdict(restarts, fault.status, text, fault.frozen, rank, fault.has_died)
