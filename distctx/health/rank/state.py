"""The state that a rank records about itself, for its watchdog to read."""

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


@attrs.frozen(eq=False)
class Guard:
    """A section of code that only some ranks run at a time, such as a leader-only function.

    Attributes:
        name: What an error calls the guard, such as "leader_first()".
        owner: The group that the guard belongs to.
        excludes: Says whether a given rank of the job stays outside while this rank is inside.
        is_exclusive: Whether the ranks outside never run the code, rather than running it earlier
            or later.
    """

    name: str
    owner: object
    excludes: Callable[[int], bool]
    is_exclusive: bool = False


@attrs.define(eq=False)
class Wait:
    """An operation that a rank has begun, and cannot finish without other ranks.

    Attributes:
        channel: The sequence of operations that this one belongs to. See `Progress`.
        what: The call, as a report shows it.
        line: The line of the user's code that made the call.
        number: The operation's position in its channel, counted from 1. `Progress.begin` sets it.
        patient: Whether to wait for a live rank with no deadline.
        limit: A deadline in seconds that replaces `Timeouts.collective`.
        handling: The exception that the rank was handling when it began the operation.
        model_advice: What a mismatch report adds about the model that the operation belongs to.
        is_transfer: Whether the operation transfers tensors, as a gradient sync does.
        includes_work: Whether the rank also computes during the transfer, as it does under ZeRO.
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
    """An object that is told of optimizer updates. A loader learns from them that it trains."""

    def before_update(self, peers: frozenset[int]) -> None:
        """Record the coming update, or raise to refuse it. See `Progress.announce_update`."""

    def note_window(self, is_open: bool) -> None:
        """Note that `accumulate` begins an accumulation window, or has no more batches."""


class Progress:
    """Counts a rank's operations. The rank's thread writes this, and its watchdog reads it.

    A *channel* is a sequence of operations that a set of ranks must all make in the same order: the
    collective calls of a group, or the gradient syncs of one model.

    Attributes:
        members: The ranks of each channel.
        counts: How many operations this rank has begun on each channel.
        wait: The operation that the rank is in now, if any.
        updates: The number of the latest optimizer update. Without an engine, gradient syncs are
            counted instead.
        update_listeners: The objects that are told of each update before it is made.
        stopwatch: Measures how the rank spends its time.
        advice: What a mismatch report adds about the way in which this rank loads its data.
        own_random_state: While `accumulate` seeds each batch, the state that the random number
            generators had before.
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
        """Start counting on `channel`. A channel that is opened again keeps its count."""
        self.members[channel] = members
        self.counts.setdefault(channel, 0)

    def begin(self, wait: Wait) -> None:
        """Count `wait` and mark the rank as waiting in it, until `end`. Profiles show a range."""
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
        """Mark the current wait as over."""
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


# Seconds to wait, after a connection breaks, for the report that explains why.
_EXPLANATION_WAIT = 2.0


class FirstFailure:
    """Keeps the cause of a failure, so that the symptoms which follow never replace it.

    An error on one rank soon breaks connections on all the others. The report that arrives first is
    the closest to the cause, so later reports are dropped. Any thread may record a report.

    Attributes:
        error: The failure, or None while the job is healthy.
        delivered: Whether the failure has reached the user's code, as an error or as an interrupt.
        trace: The full traceback of the exception with which this rank left the `with` block.
        is_transient: Says whether `distctx.run` would retry after a given exception of this rank.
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
        """Keep `error` as the job's failure, unless one has been recorded already."""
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
        """Record that this rank raised `exception`. Its own code then needs no interrupt."""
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
        """Whether `exception` is only a symptom of a recorded failure. This may wait for one."""
        return reports.is_symptom(exception) and self._recorded.wait(_EXPLANATION_WAIT)


class RankState:
    """What a rank's own thread and its watchdog share. Create it on the rank's thread.

    None of this is global, so that the ranks of a test can be threads of one process.

    Attributes:
        rank: The rank's number in the whole job.
        host: The name of its host.
        thread: The identifier of the thread that opened the `with` block.
        failure: The first failure of the job.
        progress: The rank's counts of operations, and the operation that it waits in.
        guards: The guards that `thread` is inside, outermost first. The tuple is replaced on each
            change, so another thread may read it.
        timeouts: The timeouts of the innermost `with` block that was given any.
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
        """Replace the timeouts for the length of the `with` statement."""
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
        """Note that this process is a forked child of the rank, and not a rank itself."""
        self.forked = True

    def handled_exception(self) -> BaseException | None:
        """The exception being handled now, unless the `with` block was opened while handling it."""
        exception = sys.exc_info()[1]
        return None if exception is self._handled_before_the_block else exception

    def check_while_waiting(self, waited: float) -> None:
        """Raise the job's failure, if any. This is a `Check` for a wait with no time limit."""
        self.failure.check()
