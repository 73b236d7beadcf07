"""Finding a *straggler*: a rank that is steadily slower than the rest.

All ranks take equally long for a step, since the fast ones wait for the slow one. What differs is
how long each is *busy*, with computing or loading. Every few updates the ranks compare that, in a
message whose size does not grow with the job. On a busy machine any rank may be slow for a while,
so a window counts by its quicker steps, and a rank is named only after many windows in a row.
"""

from __future__ import annotations

import statistics
from typing import NamedTuple

from distctx.health.stopwatch import Seconds

_SHORT_WINDOW, _LONG_WINDOW, _SHORT_UNTIL = 8, 32, 256
#: How much busier than the others a rank must be: by this share, and by this many seconds a step.
_SLOWER_BY, _NOTICEABLE = 0.10, 0.001
#: How many windows in a row name a rank; fewer for one that takes many times as long.
_WINDOWS, _WINDOWS_IF_BLATANT, _BLATANT = 10, 3, 4.0


class Step(NamedTuple):
    """One rank's typical step. Steps sort by how busy they are."""

    busy: float
    data: float
    rank: int
    host: str


class Field(NamedTuple):
    """The typical steps of some ranks: the slowest one, and the sums over all of them."""

    slowest: Step
    ranks: int
    busy: float
    data: float

    def merged(self, other: Field) -> Field:
        """The field of both sets of ranks."""
        sums = (self.ranks + other.ranks, self.busy + other.busy, self.data + other.data)
        return Field(max(self.slowest, other.slowest), *sums)


class Pace:
    """What one rank knows of the pace of a set of ranks.

    Attributes:
        reported: Its stopwatch at the last `ctx.timings()`.
    """

    def __init__(self) -> None:
        self.reported = Seconds()
        self._updates = 0
        self._at_last_update: Seconds | None = None
        self._steps: list[Seconds] = []
        self._suspect, self._in_a_row, self._blatant_in_a_row = -1, 0, 0
        self._named: set[int] = set()

    def note_update(self, now: Seconds) -> bool:
        """Note the stopwatch at an update, and say whether the ranks exchange after it.

        They must agree on that without talking, so it goes by the count.
        """
        if self._at_last_update is not None:
            self._steps.append(now.since(self._at_last_update))
        self._at_last_update, self._updates = now, self._updates + 1
        window = _SHORT_WINDOW if self._updates <= _SHORT_UNTIL else _LONG_WINDOW
        return self._updates % window == 0 or self._updates.bit_count() == 1

    def close_window(self, rank: int, host: str, by_mean: bool) -> Field | None:
        """This rank's part of the comparison, or None while there are too few steps.

        Args:
            rank: Its rank in the whole job.
            host: Its host.
            by_mean: Take the mean step, for a GPU, whose waits are booked some steps late.
        """
        if self._updates < _SHORT_WINDOW:
            return None
        steps, self._steps = sorted(self._steps, key=lambda each: each.compute + each.data), []
        steps = steps if by_mean else steps[: len(steps) // 2]
        data = statistics.fmean(each.data for each in steps)
        busy = data + statistics.fmean(each.compute for each in steps)
        return Field(Step(busy, data, rank, host), 1, busy, data)

    def judge(self, field: Field) -> str | None:
        """The warning, if this window makes a rank a straggler for the first time."""
        slowest, others = field.slowest, max(field.ranks - 1, 1)
        usual, usual_data = (
            (field.busy - slowest.busy) / others,
            (field.data - slowest.data) / others,
        )
        excess = slowest.busy - usual
        is_slow = field.ranks > 1 and excess > max(_SLOWER_BY * usual, _NOTICEABLE)
        if not is_slow or slowest.rank != self._suspect:
            self._suspect, self._in_a_row, self._blatant_in_a_row = slowest.rank, 0, 0
        if not is_slow:
            return None
        self._in_a_row += 1
        self._blatant_in_a_row = (self._blatant_in_a_row + 1) * (slowest.busy > _BLATANT * usual)
        is_steady = self._in_a_row >= _WINDOWS or self._blatant_in_a_row >= _WINDOWS_IF_BLATANT
        if not is_steady or slowest.rank in self._named:
            return None
        self._named.add(slowest.rank)
        cause = "loading data" if slowest.data - usual_data > excess / 2 else "compute"
        return (
            f"rank {slowest.rank} ({slowest.host}) is a straggler: it is busy for "
            f"{slowest.busy * 1e3:.1f} ms a step and the others for {usual * 1e3:.1f} ms, so they "
            f"wait for it. The extra time goes to {cause}. `distctx status` shows where it is."
        )
