"""What a rank notes of itself for its watchdog."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, Protocol

import attrs

from distctx._adapters import tracing
from distctx.errors import DistctxError, RankFailure
from distctx.health import reports
from distctx.health.rank.stopwatch import COMPUTE, WAITING, Stopwatch
from distctx.timeouts import Timeouts

# The leader guards that a rank is inside.


@attrs.frozen(eq=False)
class Guard:
    """A stretch of code that some ranks stay out of.

    Attributes:
        name: What an error calls it, such as "leader_first()".
        owner: The group whose guard it is.
        excludes: Says whether a rank of the job stays out.
        is_exclusive: Whether those ranks never run the code, rather than at another time.
    """

    name: str
    owner: object
    excludes: Callable[[int], bool]
    is_exclusive: bool = False


# How far a rank has come, and where it is waiting.


@attrs.define(eq=False)
class Wait:
    """An operation that a rank has begun, and cannot finish without other ranks.

    Attributes:
        channel: The sequence of operations that it belongs to.
        what: The call, as a report shows it.
        line: The user's line that made the call.
        number: Its place in the channel, counted from 1. `Progress.begin` sets it.
        patient: Whether it waits for a live rank with no deadline.
        limit: Seconds that replace `Timeouts.collective`.
        handling: The exception that the rank was handling when it began.
        model_advice: What a report of a mismatch adds about the model that it is a step of.
    """

    channel: str
    what: str
    line: str
    number: int = 0
    patient: bool = False
    limit: float | None = None
    handling: BaseException | None = None
    model_advice: str = ""
    is_transfer: bool = False
    includes_work: bool = False


class UpdateListener(Protocol):
    """Something that follows the rank's updates, as a loader does to tell training from a peek."""

    def before_update(self, peers: frozenset[int]) -> None:
        """Take note of an update, or refuse it. See `Progress.announce_update` for `peers`."""

    def note_window(self, is_open: bool) -> None:
        """Note that `accumulate` is about to hand out a window's batches, or has no more."""


class Progress:
    """Counts a rank's operations. The rank's thread writes this, and its watchdog reads it.

    A *channel* is one sequence of operations that a set of ranks must go through alike: the
    collective calls of a group, or the gradient syncs of one model.

    Attributes:
        members: The ranks of each channel.
        counts: How many operations this rank has begun on each channel.
        wait: The operation that it is in now, if any.
        updates: The number of the latest optimizer update, or gradient sync where no engine counts.
        update_listeners: Those that hear of each such update before it is made.
        stopwatch: Where its time goes.
        advice: What a report of a mismatch adds about the way that this rank loads its data.
        own_random_state: While `accumulate` seeds each batch, the generators' state from before.
    """

    def __init__(self) -> None:
        tracing.check()
        self.members: dict[str, Sequence[int]] = {}
        self.counts: dict[str, int] = {}
        self.wait: Wait | None = None
        self.updates = 0
        self.update_listeners: weakref.WeakSet[UpdateListener] = weakref.WeakSet()
        self.stopwatch = Stopwatch()
        self.advice = ""
        self.own_random_state: dict[str, Any] | None = None
        self._before_wait = COMPUTE
        self._range: AbstractContextManager[object] = nullcontext()

    def open_channel(self, channel: str, members: Sequence[int]) -> None:
        """Start counting on `channel`. Opening it again keeps its count."""
        self.members[channel] = members
        self.counts.setdefault(channel, 0)

    def begin(self, wait: Wait) -> None:
        """Say "I am waiting here", until `end`. A profile shows that as a named range."""
        wait.number = self.counts[wait.channel] = self.counts[wait.channel] + 1
        if self.wait is not None:
            self.end()
        self.wait = wait
        self._range = tracing.named_range(wait.what)
        self._range.__enter__()
        if not wait.is_transfer:
            self._before_wait = self.stopwatch.switch(WAITING)
        elif not wait.includes_work:
            self._before_wait = self.stopwatch.begin_transfer()

    def end(self) -> None:
        """Say that the wait is over."""
        wait, self.wait = self.wait, None
        if wait is None:
            return
        self._range.__exit__(None, None, None)
        if not wait.includes_work:
            self.stopwatch.end_transfer(self._before_wait)

    def announce_update(self, peers: frozenset[int] = frozenset()) -> None:
        """Tell the listeners that an update is about to be made. Any of them may refuse it.

        Args:
            peers: The ranks that hold the model too, but are not data-parallel to this one.
        """
        for each in list(self.update_listeners):
            each.before_update(peers)

    def announce_window(self, is_open: bool) -> None:
        """Tell the listeners that an accumulation window begins, or that the last has ended."""
        for each in list(self.update_listeners):
            each.note_window(is_open)

    def total(self) -> int:
        """How many operations this rank has begun, on all channels together."""
        return sum(self.counts.values())


# The first failure of the job that a rank has heard of.


# How long a broken connection may wait for the report that explains it.
_EXPLANATION_WAIT = 2.0


class FirstFailure:
    """Keeps the cause of a failure, so that the symptoms which follow never replace it.

    One rank's error soon breaks connections on all the others. Whichever report arrives first is
    the closest to the cause, and later ones are dropped. Any thread may record one.

    Attributes:
        error: The failure, or None while the job is healthy.
        delivered: Whether the user's code has been given it, as an error or as an interrupt.
        trace: All that this rank knows of the exception that it has left its block with.
        is_transient: Says whether an exception of this rank's is worth a restart.
    """

    def __init__(self, rank: int, host: str, progress: Progress) -> None:
        self.error: DistctxError | None = None
        self.delivered = False
        self.trace = ""
        self.is_transient: Callable[[BaseException], bool] = lambda exception: False
        self._rank, self._host, self._progress = rank, host, progress
        self._own_exception: BaseException | None = None
        self._listeners: list[Callable[[DistctxError], None]] = []
        self._recorded = threading.Event()
        self._lock = threading.RLock()

    def subscribe(self, listener: Callable[[DistctxError], None]) -> None:
        """Have `listener` called with the failure, on the thread that records it."""
        self._listeners.append(listener)

    def record(self, error: DistctxError) -> None:
        """Keep `error`, unless there is a failure already."""
        with self._lock:
            if self.error is not None:
                return
            wait = self._progress.wait
            if isinstance(error, RankFailure) and error.rank == self._rank and wait:
                # This rank made a collective call while it handled an exception, as `finally`
                # does. It should see that exception again, and not a report about itself.
                self._own_exception = wait.handling
            self.error = error
        self._recorded.set()
        for listener in self._listeners:
            listener(error)

    def blame_self(self, exception: BaseException) -> None:
        """Record that this rank raised `exception`, which its own code has therefore seen."""
        self.mark_delivered()
        self.trace = reports.format_with_symptom(exception)
        self.record(reports.raised(self._rank, self._host, exception, self.is_transient(exception)))

    def mark_delivered(self) -> None:
        """Note that the user's code needs no interrupt any more."""
        self.delivered = True

    def check(self) -> None:
        """Raise the failure, if there is one."""
        if self.error is not None:
            self.throw()

    def throw(self) -> NoReturn:
        """Raise the failure. Each caller gets a copy, with a traceback of its own."""
        assert self.error is not None
        self.mark_delivered()
        if self._own_exception:
            raise self._own_exception
        # What the rank has met, such as a closed connection, stays as `__context__`, unprinted.
        raise copy.copy(self.error) from None

    def explains(self, exception: BaseException) -> bool:
        """Whether `exception` is only what a failure elsewhere looks like from here."""
        return reports.is_symptom(exception) and self._recorded.wait(_EXPLANATION_WAIT)


# What a rank's own thread and its watchdog both see.


class RankState:
    """Who a rank is, with the three parts that say how it is doing. Make it on the rank's thread.

    None of this is global, so that the ranks of a test can be threads of one process.

    Attributes:
        rank: Its rank in the whole job.
        host: The name of its host.
        thread: The thread that opened the block.
        failure: The first failure of the job.
        progress: Its counts of operations, and where it waits.
        guards: The leader guards that it is inside.
        timeouts: Those of the innermost block that has any.
        forked: Whether this is the copy in a forked child, such as a loader worker.
    """

    def __init__(self, rank: int, host: str, timeouts: Timeouts) -> None:
        self.rank = rank
        self.host = host
        self.thread = threading.get_ident()
        self.progress = Progress()
        self.failure = FirstFailure(rank, host, self.progress)
        self.guards: tuple[Guard, ...] = ()
        self.timeouts = timeouts
        self.forked = False
        self._handled_before_the_block = sys.exc_info()[1]

    @contextlib.contextmanager
    def using_timeouts(self, timeouts: Timeouts) -> Iterator[None]:
        """Replace the timeouts for the length of a block."""
        before, self.timeouts = self.timeouts, timeouts
        try:
            yield
        finally:
            self.timeouts = before

    @contextlib.contextmanager
    def inside_guard(self, guard: Guard) -> Iterator[None]:
        """Add `guard` to `guards` for the length of the `with` statement."""
        if threading.get_ident() != self.thread:
            yield  # a guard on a background thread, such as a logger's, blocks no collective
            return
        self.guards += (guard,)
        try:
            yield
        finally:
            self.guards = self.guards[:-1]

    def mark_forked(self) -> None:
        """Note that this process is a child of the rank, and so no rank itself."""
        self.forked = True

    def passing_exception(self) -> BaseException | None:
        """The exception being handled now, unless the block was opened while handling it."""
        exception = sys.exc_info()[1]
        return None if exception is self._handled_before_the_block else exception

    def check_while_waiting(self, waited: float) -> None:
        """The `check` for a wait with no limit of its own, which only the job's failure ends."""
        self.failure.check()
