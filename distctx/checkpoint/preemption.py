"""Deciding when to save: by a schedule, or because the job is about to be stopped."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection, Iterable

import attrs

from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError

# When a save is due.


#: How many times as long as a save holds training up it goes on before the next. Saves then take
#: two thirds of the 1% that `due` aims at, which leaves room for asking it at every step.
_TIMES_THE_COST = 150
#: The fewest seconds between saves, however cheap they are, which spares the storage.
_FLOOR = 5.0
#: The first save also allocates buffers and imports code, so it takes several times as long.
_OF_THE_FIRST = 0.25


class Pace:
    """One rank's record of how long ago it has saved, and of what that cost."""

    def __init__(self) -> None:
        self._since, self._blocked = time.monotonic(), 0.0
        self._has_saved = self._was_due = False

    def note_save(self, began: float) -> None:
        """Note that a save, which `began` on the monotonic clock, has just let training go on."""
        self._since = time.monotonic()
        # Another save, such as a plain one of the best model, says nothing of what the next costs.
        if self._was_due:
            self._blocked = (self._since - began) * (1 if self._has_saved else _OF_THE_FIRST)
        self._has_saved, self._was_due = True, False

    def note_answer(self, is_due: bool) -> None:
        """Note what `due` has just told the program."""
        self._was_due = is_due

    def note_restore(self) -> None:
        """Note that there is nothing to lose just now."""
        self._since = time.monotonic()

    def is_due(self, every: float | None) -> bool:
        """Whether `every` seconds have passed, or by default as many as the last save calls for."""
        interval = max(self._blocked * _TIMES_THE_COST, _FLOOR) if every is None else every
        return time.monotonic() - self._since >= interval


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
        return vote(self._group, "preemption.requested()", self._notice.received, every=False)

    def request(self) -> None:
        """Act as if a signal had come, say when time is up. One rank may do it alone."""
        self._notice.received = True
