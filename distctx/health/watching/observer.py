"""A watchdog's view of its own rank, and the clocks that it keeps on it."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from distctx._internal import frames
from distctx._internal.frames import Stack, stack_of
from distctx.health import output, reports
from distctx.health.rank.state import RankState, Wait
from distctx.health.rank.stopwatch import Seconds
from distctx.health.reports import RankStatus
from distctx.health.watching import activity
from distctx.health.watching.activity import DeviceProbe, RawWait
from distctx.health.watching.census import Census
from distctx.health.watching.messages import (
    ANY_OPERATION,
    NOT_STUCK,
    RAW_OPERATION,
    Heartbeat,
    Question,
)

# Timing this rank's wait for others: one warning at `stall`, an error at `collective`.


class Deadlines:
    """Times the wait that a rank is in, and asks a census who it is waiting for.

    Args:
        state: The rank.
        census: Finds out where the other ranks are.
        world: The channel of the whole job, whose members are asked about a raw call.
    """

    def __init__(self, state: RankState, census: Census, world: str) -> None:
        self._state, self._census, self._world = state, census, world
        self._wait: Wait | RawWait | None = None
        self._since = self._last = self._excused = 0.0
        self._asked: set[str] = set()

    def waited(self, now: float) -> float:
        """Seconds that the rank has been in its current wait, or 0 if it is in none."""
        return now - self._since if self._wait else 0.0

    def observe(self, wait: Wait | RawWait | None, now: float, excused: bool) -> None:
        """Take note of what the rank is waiting in at this tick, and act if that is overdue.

        Args:
            wait: What it is waiting in, if anything.
            now: The watchdog's clock.
            excused: Whether some rank is at work in a guard or a debugger, which has no deadline.
        """
        if wait != self._wait:
            self._wait, self._since, self._excused, self._asked = wait, now, 0.0, set()
        elif excused:
            self._excused += now - self._last
        self._last = now
        if wait is None:
            return
        timeouts, waited = self._state.timeouts, now - self._since
        limit = timeouts.collective + self._excused
        if isinstance(wait, Wait):
            limit = math.inf if wait.patient else wait.limit or limit
        if waited >= limit:
            self._ask(wait, "timeout", now, self._give_up)
        elif waited >= timeouts.stall:
            note = "\nThis wait has no deadline, so the job goes on." if limit == math.inf else ""
            self._ask(wait, "stall", now, lambda text, missing: output.warn(text + note))

    def _ask(
        self,
        wait: Wait | RawWait,
        occasion: str,
        now: float,
        act: Callable[[str, list[int]], None],
    ) -> None:
        if occasion in self._asked:
            return
        self._asked.add(occasion)
        if isinstance(wait, Wait):
            channel, number, what = wait.channel, wait.number, wait.what[:60]
            members = self._state.progress.members[channel]
        else:
            channel, number, what = self._world, RAW_OPERATION, wait.what
            members = wait.members or self._state.progress.members[channel]

        def conclude(statuses: list[RankStatus]) -> None:
            if wait == self._wait and self._state.failure.error is None:
                arrived = (status.ranks for status in statuses if status.arrived)
                missing = sorted(set(members).difference(*arrived))
                act(reports.late(what, now - self._since, statuses, missing), missing)

        self._census.ask(Question(channel, occasion, number), now, conclude)

    def _give_up(self, text: str, missing: list[int]) -> None:
        self._state.failure.record(reports.timed_out(text, missing))


# Noticing a rank that does nothing, although it waits for no other rank.
#
# When every rank hangs on a dead file system, nobody is late and no wait is timed. From outside,
# that looks just like a long download or compilation, so such a rank is reported and never ended.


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


# What a watchdog sees of its own rank from one tick to the next, and what it says when asked.


# A status covers this many seconds, or this many updates if they take longer, up to a limit.
_RECENT_SECONDS, _RECENT_UPDATES, _MOST_READINGS = 10.0, 3, 600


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
        #: The stopwatch and the count of updates, once a second.
        self._readings = collections.deque([(0.0, Seconds(), 0)], maxlen=_MOST_READINGS)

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
        if now - self._readings[-1][0] >= 1:
            self._readings.append((now, state.progress.stopwatch.read(), state.progress.updates))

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
        recent, updates = self._recent()
        at_rest = "in a debugger" if activity.in_debugger(stack) else None
        at_rest = at_rest or ("at a prompt" if activity.at_a_prompt(stack) else None)
        return {
            "rank": state.rank,
            "host": state.host,
            "pid": os.getpid(),
            "doing": at_rest or status.call[:200],
            "line": status.line,
            "updates": progress.updates,
            "updates_a_second": updates / (sum(recent) or 1),
            **{name: value / (sum(recent) or 1) for name, value in recent._asdict().items()},
            "timed_for": sum(recent),
            "waited": waited if (wait or raw) is self.wait else 0.0,
            "still_for": self.stuck_detector.seconds,
            "stack": status.stack if stacks else None,
            "is_waiting": bool(wait or raw) and not at_rest,
            "operation": (wait.channel, wait.number) if wait else None,
            "counts": dict(progress.counts),
        }

    def _recent(self) -> tuple[Seconds, int]:
        """Where the recent past has gone, and how many updates it has had."""
        progress = self._state.progress
        now, count = progress.stopwatch.read(), progress.updates
        spans = [(now.since(then), count - earlier) for _, then, earlier in list(self._readings)]
        # What came before the first update is no part of the job's pace.
        spans = [span for span in spans if span[1] < count] or spans
        enough = [span for span in spans if sum(span[0]) >= _RECENT_SECONDS]
        busy = [span for span in enough if span[1] >= _RECENT_UPDATES]
        return (busy or enough or spans[:1])[-1]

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
