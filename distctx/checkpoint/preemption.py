"""Hearing a scheduler's warning, and agreeing on the step to stop at."""

from __future__ import annotations

import signal
from collections.abc import Callable, Collection, Iterable

from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError

#: Has the given signals answered by a call of the given function, until the block ends.
CatchSignals = Callable[[Collection[int], Callable[[], None]], None]


class Preemption:
    """Knows whether a scheduler has warned the job. `ctx.watch_preemption` makes one."""

    def __init__(self, group: Group, signals: Iterable[int], catch_signals: CatchSignals) -> None:
        numbers = list(signals) if isinstance(signals, Iterable) else [signals]
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGURG}
        if refused := [number for number in numbers if number not in catchable]:
            raise UsageError(f"{refused[0]!r} cannot be watched. Use, say, signal.SIGTERM.")
        self._group, self._signalled = group, False
        catch_signals(numbers, self._note)

    def requested(self) -> bool:
        """Whether any rank has had a signal. Collective: all ranks get the same answer."""
        return vote(self._group, "preemption.requested()", self._signalled, every=False)

    def _note(self) -> None:
        self._signalled = True
