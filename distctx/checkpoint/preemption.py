"""Hearing a scheduler's warning, and agreeing on the step to stop at."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from types import FrameType

from distctx.collectives.group import Group
from distctx.collectives.objects import vote
from distctx.errors import UsageError
from distctx.health.interrupt import handling


class Preemption:
    """What `ctx.watch_preemption` returns."""

    def __init__(self, group: Group, signals: Iterable[int]) -> None:
        group.open_links("watch_preemption")
        numbers = list(signals) if isinstance(signals, Iterable) else [signals]
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGURG}
        if refused := [number for number in numbers if number not in catchable]:
            raise UsageError(f"{refused[0]!r} cannot be watched. Use, say, signal.SIGTERM.")
        self._group, self._signalled = group, False
        if not group.state.owns_process:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("Python gives signals to the main thread. Watch for them there.")
        group.state.warning_signals.update(numbers)
        for number in numbers:
            group.cleanup.enter_context(handling(number, self._note))

    def requested(self) -> bool:
        """Collective: whether any rank has had a signal, with the same answer on all of them."""
        return vote(self._group, "preemption.requested()", self._signalled, every=False)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        if self._group.state.forked and number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)  # or a pool could not end its workers
            signal.raise_signal(number)
