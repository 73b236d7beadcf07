"""Noticing a rank that does nothing, although it waits for no other rank.

When every rank hangs on a dead file system, nobody is late and no wait is timed. From outside, that
looks just like a long download or compilation, so such a rank is reported and never ended.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType

from distctx._internal import frames
from distctx._internal.clock import Clock
from distctx.health import activity, output, reports
from distctx.health.state import RankState

_LONE_TICK = 0.5


class Stillness:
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

    def observe(self, frame: FrameType | None, now: float, waiting: bool) -> bool:
        """Look at the rank, and say whether it has just come to count as stuck.

        Args:
            frame: The innermost frame of its thread.
            now: The watchdog's clock.
            waiting: Whether it waits for other ranks, which is timed elsewhere.
        """
        stack = [(each.f_code, each.f_lasti) for each in frames.outwards(frame)]
        picture = (stack, self._state.progress.total(), activity.operations())
        if waiting or picture != self._picture:
            self._picture, self._since, self._reported = picture, now, False
        self._now = now
        if self._reported or self.seconds < self._state.timeouts.stuck:
            return False
        self._reported = True
        return not (activity.in_debugger(frame) or activity.at_a_prompt(frame))


@contextlib.contextmanager
def watching_alone(state: RankState) -> Iterator[None]:
    """All that a job of one rank needs of a watchdog."""
    stop = threading.Event()

    def watch() -> None:
        stillness, clock = Stillness(state), Clock()
        while not stop.wait(_LONE_TICK):
            if stillness.observe(activity.frame_of(state), clock.now(), waiting=False):
                status = activity.own_status(state, False, None)
                output.warn(reports.stuck(stillness.seconds, [status]))

    thread = threading.Thread(target=watch, name="distctx-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
