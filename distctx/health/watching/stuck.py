"""Noticing a rank that does nothing, although it waits for no other rank.

When every rank hangs on a dead file system, nobody is late and no wait is timed. From outside, that
looks just like a long download or compilation, so such a rank is reported and never ended.
"""

from __future__ import annotations

from distctx._internal.other_threads import Stack
from distctx.health.rank.state import RankState
from distctx.health.watching import activity


class StuckDetector:
    """Times how long a rank's stack and counters have stayed the same."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._picture: object = None
        self._since = self._now = 0.0
        self._reported = False

    @property
    def seconds(self) -> float:
        """How long they have stayed the same, as of the last `observe`."""
        return self._now - self._since

    def observe(self, stack: Stack, counters: object, now: float, waiting: bool) -> bool:
        """Look at the rank, and say whether it has just come to count as stuck.

        Args:
            stack: That of its thread.
            counters: Changes whenever it communicates.
            now: The watchdog's clock.
            waiting: Whether it waits for other ranks, which is timed elsewhere.
        """
        picture = ([(frame.f_code, frame.f_lasti) for frame in stack], counters)
        if waiting or picture != self._picture:
            self._picture, self._since, self._reported = picture, now, False
        self._now = now
        if self._reported or self.seconds < self._state.timeouts.stuck:
            return False
        self._reported = True
        return not (activity.in_debugger(stack) or activity.at_a_prompt(stack))
