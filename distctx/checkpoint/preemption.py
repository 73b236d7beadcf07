"""Hearing a scheduler's warning, and agreeing on the step to stop at."""

from __future__ import annotations

import signal
from collections.abc import Callable, Collection, Iterable

import attrs

from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError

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
