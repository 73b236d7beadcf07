"""Deciding when to save: at an interval, or because the job is about to be stopped."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs

from distctx._internal import observer
from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError

# When a save is due.


#: The interval, as a multiple of the time for which a save blocks training. Saves then take two
#: thirds of the 1% that `due` aims at, which leaves room for calling `due` at every step.
_TIMES_THE_COST = 150
#: The shortest interval in seconds, however cheap saves are. This limits the load on the storage.
_FLOOR = 5.0
#: The same for a run that has had faults.
_FLOOR_WITH_FAULTS = 0.5
#: How many of the latest saves are used to estimate the cost of a save.
_REMEMBERED = 3


class SaveInterval:
    """One rank's record of when its run last saved, and of how often it should save.

    The cost of a save is taken to be that of the fastest of the last few. A busy disk, a suspended
    job and the first save's allocations only ever add time, so one slow save changes nothing.
    """

    def __init__(self) -> None:
        self._since = self._origin = time.monotonic()
        self._costs: list[float] = []
        self._faults = 0.0
        self._has_begun = self._was_due = False

    def state(self) -> list[float]:
        """The run's seconds so far, its faults if it resumes from this save, and the last costs.

        A job that stops on purpose ends with a save that `due` did not ask for. So a job that
        resumes from a save which `due` did ask for is assumed to follow a fault. This works under
        any launcher.
        """
        return [time.monotonic() - self._origin, self._faults + self._was_due, *self._costs]

    def note_restore(self, state: Sequence[float]) -> None:
        """Restart the interval after a restore. A new job also adopts the saved `state`."""
        self._since = time.monotonic()
        if len(state) > 1 and not self._has_begun:
            seconds, self._faults, *self._costs = state
            self._origin = self._since - seconds
        # A fault before the first save, or a second one since the last, is in no checkpoint. But
        # `distctx run` and torchrun both count their restarts in this variable.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._faults = max(self._faults, int(restarts) if restarts.isdecimal() else 0)
        self._has_begun = True

    def note_save(self, began: float) -> None:
        """Record a save that `began` at this monotonic time, and has just stopped blocking."""
        self._since = time.monotonic()
        # Other saves, such as a blocking one of the best model, do not predict the next cost.
        if self._was_due:
            self._costs = [*self._costs, self._since - began][-_REMEMBERED:]
        self._has_begun, self._was_due = True, False

    def note_answer(self, is_due: bool) -> None:
        """Record the answer that `Checkpoints.due` has just given."""
        self._was_due = is_due

    def is_due(self, every: float | None) -> bool:
        """Whether `every` seconds have passed, or if that is None, the computed interval."""
        return time.monotonic() - self._since >= (self._seconds() if every is None else every)

    def _seconds(self) -> float:
        cost = min(self._costs, default=0.0)
        usual = max(cost * _TIMES_THE_COST if len(self._costs) > 1 else 0, _FLOOR)
        if not self._faults:
            return usual
        # Young's formula gives the interval at which saves and repeated steps together cost least.
        between_faults = (self._since - self._origin) / self._faults
        return min(usual, max(math.sqrt(2 * cost * between_faults), _FLOOR_WITH_FAULTS))


# Receiving a scheduler's warning, and agreeing on the step to stop at.


#: Makes the given signals call the given function, until the `with` block ends.
CatchSignals = Callable[[Collection[int], Callable[[], None]], None]


@attrs.define
class StopRequest:
    """Whether this rank has been told to stop."""

    received: bool = False


class Preemption:
    """Tells whether the job is about to be stopped. Get one from `ctx.watch_preemption`."""

    def __init__(
        self, group: Group, signals: Iterable[int], catch_signals: CatchSignals, notice: StopRequest
    ) -> None:
        numbers = list(signals) if isinstance(signals, Iterable) else [signals]
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGURG}
        if refused := [number for number in numbers if number not in catchable]:
            raise UsageError(
                f"{refused[0]!r} cannot be watched. Pass signals that a program may handle, such "
                "as signal.SIGTERM."
            )
        self._group, self._notice = group, notice
        catch_signals(numbers, self.request)

    def requested(self) -> bool:
        """Whether any rank has received a watched signal or called `request`. Collective.

        All ranks get the same answer, so they can save and stop at the same step.
        """
        is_requested = observer.current.answer("requested", self._notice.received)
        return vote(self._group, "preemption.requested()", is_requested, every=False)

    def request(self) -> None:
        """Act as if a signal had arrived, for example at a time limit. Any one rank may call it."""
        self._notice.received = True
