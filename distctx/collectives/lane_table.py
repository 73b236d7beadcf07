"""Which model syncs its gradients in which lane. `lane` explains what lanes are for."""

import gc
import weakref
from collections.abc import Hashable, Sequence

from distctx.health.rank.progress import Progress

# With this many lanes in use, it is worth a garbage collection to find one that is free.
_FEW = 4


class LaneTable:
    """The lanes of one set of ranks.

    Attributes:
        order: A digest of which lanes have synced, in order. Every exchange compares it.
    """

    def __init__(self, channel: str, members: Sequence[int], progress: Progress) -> None:
        self.order = 0
        self._channel, self._members, self._progress = channel, members, progress
        self._holders: list[weakref.ref[object]] = []
        self._last_step: Hashable = None
        self._next_step: dict[Hashable, Hashable] = {}

    def channel(self, lane: int) -> str:
        """The channel on which the lane's syncs are counted."""
        return f"{self._channel}/{lane}"

    def free(self) -> set[int]:
        """The lanes that this rank could give a new model: any that was let go, and a new one."""
        if len(self._holders) >= _FEW and all(holder() for holder in self._holders):
            gc.collect()  # a dropped model is usually part of a reference cycle
        let_go = {lane for lane, holder in enumerate(self._holders) if holder() is None}
        return let_go | {len(self._holders)}

    def assign(self, lane: int, holder: object) -> None:
        """Give a lane that `free` named to `holder`, for as long as that object lives."""
        self._holders[lane : lane + 1] = [weakref.ref(holder)]
        self._progress.open_channel(self.channel(lane), self._members)

    def note_sync(self, lane: int) -> None:
        """Add a sync to `order`."""
        self.order = (self.order * 31 + lane + 1) % (2**61 - 1)

    def was_expected(self, step: Hashable) -> bool:
        """Note a step, and say whether it also followed the step before it last time."""
        expected, self._next_step[self._last_step] = self._next_step.get(self._last_step), step
        self._last_step = step
        return step == expected

    def describe(self) -> str:
        """The syncs so far, for a report."""
        counts = self._progress.counts
        each = "+".join(str(counts[self.channel(lane)]) for lane in range(len(self._holders)))
        return f"{each or 0} gradient syncs (order {self.order % 0x10000:04x})"
