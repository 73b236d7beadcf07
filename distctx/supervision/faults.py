"""Which faults restart a job, and which end it. This module must not load torch."""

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

# Which errors are worth a restart, and how long to wait before it. This must not load torch.


#: The errors that count as passing, unless the user names others.
TRANSIENT = (ConnectionError, TimeoutError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
#: An attempt that lasts this long has got somewhere, even if it has made no update.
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
    """An error, and those that it stands for.

    Libraries such as `requests` and `urllib` catch an error and raise their own, with no `from`.
    So `__context__` counts if a library has caught it. In the user's own handler, a further error
    is a bug. A loader's worker passes on only the text of its error's causes.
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


def would_come_again(error: BaseException) -> bool:
    """Whether it is one that the same program would meet in any attempt."""
    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    kinds = (CollectiveMismatch, CollectiveTimeout, UsageError, out_of_memory)
    is_full = is_of_device(error) and bool(_OUT_OF_MEMORY.search(str(error)))
    is_unread = isinstance(error, BrokenPipeError) and has_lost_its_reader()
    return isinstance(error, kinds) or is_full or is_unread


def _has_lost_a_worker(error: BaseException) -> bool:
    """Whether a `DataLoader` has raised it because one of its workers has died.

    torch says so only once the kernel has finished taking the worker down. Until then, reading a
    batch that the worker had already queued fails with whatever error the broken transfer gives.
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

    A `DataLoader` installs a SIGCHLD handler that raises in whichever code is running when a worker
    dies. That could be the code which reports the first error to the parent.
    """
    try:
        yield
    except Exception:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        raise


def has_lost_its_reader() -> bool:
    """Whether stdout or stderr is a pipe that nobody reads any more, as after `| head`."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def is_of_device(error: BaseException) -> bool:
    """Whether it is a GPU's, which only a fresh process gets over."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_ERROR.search(str(error)))


class Pauses:
    """The waits before restarts: none, unless faults come straight back, and then ever longer.

    Attributes:
        longest: A bound on the last one, for a rank that has judged each attempt otherwise.
    """

    def __init__(self) -> None:
        self.longest = self._next = 0.0

    def after(self, seconds: float, has_updated: bool) -> float:
        """How long to wait, now that an attempt has failed after so many `seconds`."""
        pause = 0.0 if has_updated or seconds >= _LONG_ENOUGH else self._next
        self._next, self.longest = _doubled(pause), _doubled(self.longest)
        return pause


def _doubled(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)


# Deciding, from what happens to its ranks, whether a job restarts or ends, and with which status.
#
# One fault soon makes every rank fail. So a rank's end is either a *cause*, which decides at once,
# or a *symptom* of another's, which decides only if no cause turns up. Nothing here reads or
# writes.


#: What the job is asked to stop with. There is no restart after any of these.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class Fault(NamedTuple):
    """How a rank has failed.

    Attributes:
        role: Whether it is a cause or a symptom.
        is_transient: Whether a restart may get over it.
        status: The exit status that stands for it.
        text: What has happened, to follow "rank 3: ".
        frozen: The rank that it has found to be unresponsive, if any.
        advice: If it has heard of another rank's death, where that rank was and what to do.
    """

    role: Literal["cause", "symptom"]
    is_transient: bool
    status: int
    text: str
    frozen: int | None = None
    advice: str = ""


class Verdict(NamedTuple):
    """What all parents do next.

    Attributes:
        restarts: Whether they start the ranks again. If not, they exit.
        status: What they exit with.
        text: The cause, with its rank. It is empty if all have finished.
        frozen: A rank that will never leave its block by itself, if there is one.
        rank: The rank whose fault has decided it, if one has.
    """

    restarts: bool
    status: int
    text: str = ""
    frozen: int | None = None
    rank: int | None = None


def status_of(error: BaseException) -> int:
    """The status with which `python` exits after this exception, as a shell shows it."""
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def classify(error: BaseException) -> Fault:
    """The fault that an uncaught exception stands for."""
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
    may_pass = any(isinstance(each, TRANSIENT) or is_of_device(each) for each in chain)
    may_pass |= _has_lost_a_worker(error)
    return Fault("cause", may_pass and not any(map(would_come_again, chain)), status, text)


def death(code: int) -> Fault:
    """The fault of a rank that has ended without a word. `code` is negative for a signal."""
    status = code if code > 0 else 128 - code
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    how = f"it was ended by {name}" if code < 0 else f"its status was {code}"
    return Fault("cause", -code not in (*STOP_SIGNALS, signal.SIGPIPE), status, f"it died: {how}")


class Judge:
    """Hears of all ranks of one attempt, and gives its verdict.

    Args:
        world_size: The number of ranks.
        may_restart: Whether the job has restarts left.
        patience: Seconds for which a symptom waits for its cause.
    """

    def __init__(self, world_size: int, may_restart: bool, patience: float) -> None:
        self._world_size, self._may_restart, self._patience = world_size, may_restart, patience
        #: Each rank that has ended, in order, with its fault or None.
        self._ended: dict[int, Fault | None] = {}
        self._deadline = math.inf
        #: How many blocks any rank has begun to enter, and the fewest that a failed rank had ended.
        self._begun, self._completed = 0, math.inf

    def note_entering(self, number: int) -> None:
        """Note that a rank has begun to enter its block of this number, counted from 1."""
        self._begun = max(self._begun, number)

    @property
    def lets_others_finish(self) -> bool:
        """Whether ranks have failed only after the last block, so that no other needs them."""
        return 0 < self._begun == self._completed

    def hear(self, rank: int, fault: Fault | None, now: float, completed: int = 0) -> None:
        """Note that a rank has failed, or with None that it has finished.

        Args:
            rank: The rank.
            fault: How it has failed.
            now: The supervisor's clock.
            completed: How many blocks it has left with no failure.
        """
        self._ended.setdefault(rank, fault)
        self._completed = min(self._completed, completed) if fault else self._completed
        if fault is None:  # it would do its work twice
            self._may_restart = False
        else:
            self._deadline = min(self._deadline, now + self._patience)

    def rule_out_restart(self) -> None:
        """Note that the job has been asked to stop, or that a rank has done its work."""
        self._may_restart = False

    def verdict(self, now: float) -> Verdict | None:
        """None for as long as the attempt goes on."""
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
        return Verdict(restarts, fault.status, text, fault.frozen, rank)
