"""How far a rank has come, and where it is waiting."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from distctx._adapters import tracing
from distctx.health.rank.stopwatch import COMPUTE, WAITING, Stopwatch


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

    #: Whether it is a transfer of tensors, and whether computing goes on within it, as in ZeRO.
    is_transfer = includes_work = False
    number = 0
    patient = False
    limit: float | None = None
    handling: BaseException | None = None
    model_advice = ""

    def __init__(self, channel: str, what: str, line: str) -> None:
        self.channel = channel
        self.what = what
        self.line = line


class UpdateListener(Protocol):
    """Something that follows the rank's updates, as a loader does to tell training from a peek."""

    def before_update(self) -> None:
        """Take note of an update, or refuse it."""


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
    """

    def __init__(self) -> None:
        tracing.check()
        self.members: dict[str, Sequence[int]] = {}
        self.counts: dict[str, int] = {}
        self.wait: Wait | None = None
        self.updates = 0
        self.update_listeners: weakref.WeakSet[UpdateListener] = weakref.WeakSet()
        self.stopwatch = Stopwatch()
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

    def announce_update(self) -> None:
        """Tell the listeners that an update is about to be made. Any of them may refuse it."""
        for each in list(self.update_listeners):
            each.before_update()

    def total(self) -> int:
        """How many operations this rank has begun, on all channels together."""
        return sum(self.counts.values())
