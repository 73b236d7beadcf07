"""Deciding when to save: by a schedule, or because the job is about to be stopped."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs

from distctx._internal import observer
from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError

# When a save is due.


#: How many times as long as a save holds training up it goes on before the next. Saves then take
#: two thirds of the 1% that `due` aims at, which leaves room for asking it at every step.
_TIMES_THE_COST = 150
#: The fewest seconds between saves, however cheap they are, which spares the storage.
_FLOOR = 5.0
#: The same for a run that has had faults.
_FLOOR_WITH_FAULTS = 0.5
#: How many of the latest saves say what one costs.
_REMEMBERED = 3


class SaveInterval:
    """One rank's record of how long ago its run has saved, and of how often it should.

    The cost of a save is that of the cheapest of the last few. A busy disk, a suspended job and the
    first save's allocations only ever add to it, so one slow save changes nothing.
    """

    def __init__(self) -> None:
        self._since = self._origin = time.monotonic()
        self._costs: list[float] = []
        self._faults = 0.0
        self._has_begun = self._was_due = False

    def state(self) -> list[float]:
        """The run's seconds so far, its faults if it resumes from this save, and the last costs.

        A job that stops on purpose ends with a save of its own. So one that resumes from a save
        which `due` has called for is taken to follow a fault, under whichever launcher.
        """
        return [time.monotonic() - self._origin, self._faults + self._was_due, *self._costs]

    def note_restore(self, state: Sequence[float]) -> None:
        """Note that there is nothing to lose just now, and in a new job take over a `state`."""
        self._since = time.monotonic()
        if len(state) > 1 and not self._has_begun:
            seconds, self._faults, *self._costs = state
            self._origin = self._since - seconds
        self._has_begun = True

    def note_save(self, began: float) -> None:
        """Note that a save, which `began` on the monotonic clock, has just let training go on."""
        self._since = time.monotonic()
        # Another save, such as a plain one of the best model, says nothing of what the next costs.
        if self._was_due:
            self._costs = [*self._costs, self._since - began][-_REMEMBERED:]
        self._has_begun, self._was_due = True, False

    def note_answer(self, is_due: bool) -> None:
        """Note what `due` has just told the program."""
        self._was_due = is_due

    def is_due(self, every: float | None) -> bool:
        """Whether `every` seconds have passed, or by default as many as the run calls for."""
        return time.monotonic() - self._since >= (self._seconds() if every is None else every)

    def _seconds(self) -> float:
        cost = min(self._costs, default=0.0)
        usual = max(cost * _TIMES_THE_COST if len(self._costs) > 1 else 0, _FLOOR)
        if not self._faults:
            return usual
        # Young's formula gives the interval at which saves and repeated steps together cost least.
        between_faults = (self._since - self._origin) / self._faults
        return min(usual, max(math.sqrt(2 * cost * between_faults), _FLOOR_WITH_FAULTS))


# Hearing a scheduler's warning, and agreeing on the step to stop at.


#: Has the given signals answered by a call of the given function, until the block ends.
CatchSignals = Callable[[Collection[int], Callable[[], None]], None]


@attrs.define
class Notice:
    """Whether one rank has been told to stop."""

    received: bool = False


class Preemption:
    """Knows whether a scheduler has warned the job. `ctx.watch_preemption` makes one."""

    def __init__(
        self, group: Group, signals: Iterable[int], catch_signals: CatchSignals, notice: Notice
    ) -> None:
        numbers = list(signals) if isinstance(signals, Iterable) else [signals]
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGURG}
        if refused := [number for number in numbers if number not in catchable]:
            raise UsageError(f"{refused[0]!r} cannot be watched. Use, say, signal.SIGTERM.")
        self._group, self._notice = group, notice
        catch_signals(numbers, self.request)

    def requested(self) -> bool:
        """Whether any rank has had a signal or a `request`. Collective: all get the same answer."""
        is_requested = observer.current.answer("requested", self._notice.received)
        return vote(self._group, "preemption.requested()", is_requested, every=False)

    def request(self) -> None:
        """Act as if a signal had come, say when time is up. One rank may do it alone."""
        self._notice.received = True
