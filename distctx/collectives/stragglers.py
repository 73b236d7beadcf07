"""Find a *straggler*: a rank that is steadily slower than the rest.

A step takes equally long on all ranks, because the fast ranks wait for the slow one. What differs
is how long each rank is *busy* computing or loading data. The ranks compare that after each
*window* of a few updates, in a message whose size does not grow with the job. On a busy machine any
rank may be slow for a while, so only the quicker half of a window's steps count. A rank is reported
only once it has been the slowest in many windows in a row, and clearly so in most of them. It need
not be clearly so in all, because the same noise sometimes makes a slow rank look nearly as quick as
the rest.

Where there are more processes than cores, the kernel can also favour one of two equally fast ranks
for seconds on end. So a small difference does not count if waiting for a core would explain it. A
difference in processor time does count, and is much steadier than one in wall time.
"""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import NamedTuple

from distctx.health.rank.stopwatch import Seconds

_SHORT_WINDOW, _LONG_WINDOW, _SHORT_UNTIL = 8, 32, 256
#: How much busier than the others a rank must be: by this fraction, and by this many seconds a
#: step.
_SLOWER_BY, _NOTICEABLE = 0.10, 0.001
#: A difference of this fraction counts even if queueing explains it, because the host is then
#: overloaded.
_OVERLOADED = 0.5
#: In how many windows in a row a rank must be the slowest, and in how many of those by that much.
_WINDOWS, _CLEAR_WINDOWS = 10, 8
#: A rank that takes this many times as long as the others is reported after fewer windows.
_BLATANT, _WINDOWS_IF_BLATANT = 4.0, 3


class CoreTime(NamedTuple):
    """Seconds that a thread has run on a core, and has been queued for one."""

    running: float = 0.0
    queued: float = 0.0

    @classmethod
    def of_this_thread(cls) -> CoreTime:
        """The totals so far. The time spent queued is only known on Linux."""
        try:
            nanoseconds = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
        except OSError:
            nanoseconds = 0
        return cls(time.thread_time(), nanoseconds / 1e9)


class TypicalStep(NamedTuple):
    """One rank's typical step. Steps sort by how busy they are."""

    busy: float
    data: float
    rank: int
    host: str
    core: CoreTime = CoreTime()


class StepSummary(NamedTuple):
    """The typical steps of several ranks: the slowest step, and the sums over all of them."""

    slowest: TypicalStep
    ranks: int
    busy: float
    data: float
    running: float = 0.0

    def merged(self, other: StepSummary) -> StepSummary:
        """The summary of both sets of ranks."""
        return StepSummary(
            slowest=max(self.slowest, other.slowest),
            ranks=self.ranks + other.ranks,
            busy=self.busy + other.busy,
            data=self.data + other.data,
            running=self.running + other.running,
        )


def _is_clearly_slower(step: TypicalStep, usual: float, usual_running: float) -> bool:
    """Whether `step` is slower than those of the other ranks by more than noise would explain.

    Args:
        step: The slowest rank's step.
        usual: How long the other ranks are busy in a step, on average.
        usual_running: How much processor time they use in a step, on average.
    """
    excess, least = step.busy - usual, max(_SLOWER_BY * usual, _NOTICEABLE)
    if step.core.running - usual_running > least:
        return excess > least / 2  # the rank has more work, so wall time need only confirm that
    return excess > max(least, min(step.core.queued, _OVERLOADED * usual))


class StragglerDetector:
    """Times one rank's steps, and compares the speeds of a set of ranks."""

    def __init__(self) -> None:
        self._updates = 0
        self._at_last_update: Seconds | None = None
        self._steps: list[Seconds] = []
        self._core_at_last_window = CoreTime()
        self._suspect: int | None = None
        #: For each window in a row in which the suspect was the slowest: whether it clearly was,
        #: and whether it took `_BLATANT` times as long as the others.
        self._verdicts: list[tuple[bool, bool]] = []
        self._named: set[int] = set()

    def note_update(self, now: Seconds) -> bool:
        """Record the stopwatch at an update, and say whether the ranks now compare speeds.

        The ranks must agree on that without communicating, so it depends only on the count.
        """
        if self._at_last_update is not None:
            self._steps.append(now.since(self._at_last_update))
        else:
            self._core_at_last_window = CoreTime.of_this_thread()
        self._at_last_update, self._updates = now, self._updates + 1
        window = _SHORT_WINDOW if self._updates <= _SHORT_UNTIL else _LONG_WINDOW
        return self._updates % window == 0 or self._updates.bit_count() == 1

    def close_window(self, rank: int, host: str, by_mean: bool) -> StepSummary | None:
        """Summarise this rank's steps in the window, or return None if there are too few.

        Args:
            rank: This rank's number in the whole job.
            host: The name of its host.
            by_mean: Average all steps, not just the quicker half. A GPU needs this, because its
                waits are measured some steps late.
        """
        if self._updates < _SHORT_WINDOW:
            return None
        steps, self._steps = sorted(self._steps, key=lambda each: each.compute + each.data), []
        then, now = self._core_at_last_window, CoreTime.of_this_thread()
        self._core_at_last_window = now
        core = CoreTime(
            (now.running - then.running) / len(steps), (now.queued - then.queued) / len(steps)
        )
        steps = steps if by_mean else steps[: len(steps) // 2]
        data = statistics.fmean(each.data for each in steps)
        busy = data + statistics.fmean(each.compute for each in steps)
        return StepSummary(TypicalStep(busy, data, rank, host, core), 1, busy, data, core.running)

    def judge(self, summary: StepSummary) -> str | None:
        """Return the warning, if this window shows a rank to be a straggler for the first time."""
        slowest, others = summary.slowest, summary.ranks - 1
        if not others:
            return None
        usual = (summary.busy - slowest.busy) / others
        usual_running = (summary.running - slowest.core.running) / others
        is_clear = _is_clearly_slower(slowest, usual, usual_running)
        verdict = (is_clear, is_clear and slowest.busy > _BLATANT * usual)
        earlier = self._verdicts if slowest.rank == self._suspect else []
        self._suspect, self._verdicts = slowest.rank, [*earlier, verdict][-_WINDOWS:]
        if not is_clear or not _is_steady(self._verdicts) or slowest.rank in self._named:
            return None
        self._named.add(slowest.rank)
        extra_data = slowest.data - (summary.data - slowest.data) / others
        cause = "loading data" if extra_data > (slowest.busy - usual) / 2 else "compute"
        return (
            f"rank {slowest.rank} ({slowest.host}) is a straggler: it is busy for "
            f"{slowest.busy * 1e3:.1f} ms a step and the others for {usual * 1e3:.1f} ms, so "
            f"they wait for it. The extra time goes to {cause}. `distctx status` shows where it is."
        )


def _is_steady(verdicts: list[tuple[bool, bool]]) -> bool:
    """Whether a rank that was the slowest in all of these windows is a straggler."""
    clear, blatant = zip(*verdicts, strict=True)
    if sum(blatant[-_WINDOWS_IF_BLATANT:]) == _WINDOWS_IF_BLATANT:
        return True
    return len(verdicts) == _WINDOWS and sum(clear) >= _CLEAR_WINDOWS
