"""What a watchdog sees of its own rank from one tick to the next, and what it says when asked."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence
from typing import Any

from distctx._internal import frames
from distctx._internal.other_threads import Stack, stack_of
from distctx.health.rank.progress import Wait
from distctx.health.rank.state import RankState
from distctx.health.rank.stopwatch import Seconds
from distctx.health.reports import RankStatus
from distctx.health.watching import activity
from distctx.health.watching.activity import RawWait
from distctx.health.watching.device_probe import DeviceProbe
from distctx.health.watching.messages import (
    ANY_OPERATION,
    NOT_STUCK,
    RAW_OPERATION,
    Heartbeat,
    Question,
)
from distctx.health.watching.stuck import StuckDetector

# The shares of time in a status cover between one and two of these spans.
_RECENT = 30.0


class Observer:
    """Looks at one rank.

    Args:
        state: The rank.
        diameter: Enough hops for news to reach every rank.

    Attributes:
        probe: Watches its GPU, if it has one.
        wait: What it was waiting in at the last look.
        stuck_detector: How long it has not moved.
        is_newly_stuck: Whether the last look found it stuck, for the first time in this spell.
    """

    def __init__(self, state: RankState, diameter: int) -> None:
        self._state, self._diameter = state, diameter
        self.probe: DeviceProbe | None = None
        self.wait: Wait | RawWait | None = None
        self.stuck_detector = StuckDetector(state)
        self.is_newly_stuck = False
        self._guard: object = None
        self._readings = collections.deque([(0.0, Seconds())], maxlen=2)

    @property
    def raw_wait(self) -> RawWait | None:
        """`wait`, if it is none of our own calls."""
        return self.wait if isinstance(self.wait, RawWait) else None

    def look(self, now: float, neighbours: Sequence[Heartbeat]) -> Heartbeat:
        """Return this rank's heartbeat, from what it is doing and its neighbours' latest."""
        state, stack = self._state, stack_of(self._state.thread)
        counts, operations = dict(state.progress.counts), activity.operations()
        ahead = any(self._is_ahead_of(each, counts, operations) for each in neighbours)
        self.wait = self._current_wait(stack, ahead)
        progress = (state.progress.total(), operations)
        self.is_newly_stuck = self.stuck_detector.observe(
            stack, progress, now, self.wait is not None
        )
        if now - self._readings[-1][0] > _RECENT:
            self._readings.append((now, state.progress.stopwatch.read()))

        # Only a guard that spans two ticks counts, or a short one in every step would excuse all.
        previous_guard, self._guard = self._guard, state.guards.outermost
        in_long_guard = self._guard is not None and self._guard is previous_guard
        if (in_long_guard and not self.wait) or activity.in_debugger(stack):
            busy = self._diameter
        else:
            busy = max([0, *(each.busy - 1 for each in neighbours)])
        return Heartbeat(counts, operations, busy, frames.user_line_in(stack) if stack else "")

    def answer(self, question: Question) -> RankStatus:
        """This rank's answer to a census."""
        state, raw = self._state, self.raw_wait
        if question.operation == ANY_OPERATION:
            arrived = state.progress.wait is not None or raw is not None
        elif question.operation == RAW_OPERATION:
            arrived = raw is not None
        elif question.operation == NOT_STUCK:  # ranks do not all stop at the same moment
            arrived = self.stuck_detector.seconds < state.timeouts.stuck / 2
        else:
            arrived = state.progress.counts[question.channel] >= question.operation
        return activity.own_status(state, arrived, raw.what if raw else None)

    def row(self, stacks: bool, waited: float) -> dict[str, Any]:
        """This rank's row for `distctx status`. `waited` is how long it has been in `wait`."""
        state, progress = self._state, self._state.progress
        wait, raw, stack = progress.wait, self.raw_wait, stack_of(state.thread)
        status = activity.own_status(state, True, raw.what if raw else None)
        recent = progress.stopwatch.read().since(self._readings[0][1])
        at_rest = "in a debugger" if activity.in_debugger(stack) else None
        at_rest = at_rest or ("at a prompt" if activity.at_a_prompt(stack) else None)
        return {
            "rank": state.rank,
            "host": state.host,
            "pid": os.getpid(),
            "doing": at_rest or status.call[:200],
            "line": status.line,
            "updates": progress.updates,
            **{name: value / (sum(recent) or 1) for name, value in recent._asdict().items()},
            "timed_for": sum(recent),
            "waited": waited if (wait or raw) is self.wait else 0.0,
            "still_for": self.stuck_detector.seconds,
            "stack": status.stack if stacks else None,
            "is_waiting": bool(wait or raw) and not at_rest,
            "operation": (wait.channel, wait.number) if wait else None,
            "counts": dict(progress.counts),
        }

    def _current_wait(self, stack: Stack, ahead: bool) -> Wait | RawWait | None:
        """A wait of the device comes first: it began earlier, and holds up all that follows."""
        own = self._state.progress.wait
        if self.probe and not (own and own.limit):
            on_device = activity.device_wait(self.probe.overdue)
            if on_device:
                return on_device
        return own or activity.raw_wait(stack, ahead, on_gpu=self.probe is not None)

    def _is_ahead_of(
        self, theirs: Heartbeat, counts: dict[str, int], operations: dict[str, int]
    ) -> bool:
        """Whether this rank has begun an operation that the neighbour has not."""
        if any(count < operations.get(name, 0) for name, count in theirs.operations.items()):
            return True
        return self.probe is not None and any(
            count < counts.get(channel, 0) for channel, count in theirs.counts.items()
        )
