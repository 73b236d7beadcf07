"""Timing this rank's wait for others: one warning at `stall`, an error at `collective`."""

from __future__ import annotations

import logging
from collections.abc import Callable

from distctx.health import activity, reports
from distctx.health.activity import RawWait
from distctx.health.census import Census
from distctx.health.reports import Side
from distctx.health.state import RankState, Wait

logger = logging.getLogger("distctx")


class Lateness:
    def __init__(self, state: RankState, census: Census, world: str) -> None:
        self._state, self._census, self._world = state, census, world
        self._wait: Wait | RawWait | None = None
        self._since = self._last = self._excused = 0.0
        self._asked: set[str] = set()

    def waited(self, now: float) -> float:
        return now - self._since if self._wait else 0.0

    def observe(self, wait: Wait | RawWait | None, now: float, excused: bool) -> None:
        """`excused`: some rank is at work in a guard or a debugger, which has no deadline."""
        if wait != self._wait:
            self._wait, self._since, self._excused, self._asked = wait, now, 0.0, set()
        elif excused:
            self._excused += now - self._last
        self._last = now
        if wait is None or (isinstance(wait, Wait) and wait.patient):
            return
        timeouts, waited = self._state.timeouts, now - self._since
        own_limit = wait.limit if isinstance(wait, Wait) else None
        if waited >= (own_limit or timeouts.collective + self._excused):
            self._ask(wait, "timeout", now, self._give_up)
        elif waited >= timeouts.stall:
            self._ask(wait, "stall", now, lambda text, missing: logger.warning(text))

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
            members = self._state.members[channel]
        else:
            channel, number, what = self._world, 0, activity.RAW_CALL
            members = wait.members or self._state.members[channel]

        def conclude(sides: list[Side]) -> None:
            if wait == self._wait and self._state.failure is None:
                arrived = (side.ranks for side in sides if side.arrived)
                missing = sorted(set(members).difference(*arrived))
                act(reports.late(what, now - self._since, sides, missing), missing)

        self._census.ask((channel, number, occasion), now, conclude)

    def _give_up(self, text: str, missing: list[int]) -> None:
        self._state.fail(reports.timed_out(text, missing))
