"""Timing this rank's wait for others: one warning at `stall`, an error at `collective`."""

from __future__ import annotations

import math
from collections.abc import Callable

from distctx.health import output, reports
from distctx.health.rank.progress import Wait
from distctx.health.rank.state import RankState
from distctx.health.reports import RankStatus
from distctx.health.watching.activity import RawWait
from distctx.health.watching.census import Census
from distctx.health.watching.messages import RAW_OPERATION, Question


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
