"""Feeding a loader whose updates are the same on any number of ranks.

An epoch's order is cut into *global batches*, one for each update, and each of those into batches
of `batch_size`. Neither cut depends on the ranks, which only take turns at the batches. All seeds
derive from where a batch begins in the order, so they do not depend on the ranks or on a resume
either.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from distctx._internal import random_state
from distctx.data.cursor import END, Turn
from distctx.data.feed import Settings
from distctx.data.indexed_feed import Fetches, IndexedFeed
from distctx.data.position import Position
from distctx.data.sampler import ShardSampler
from distctx.errors import UsageError


def check_arguments(size: Any, batch_size: Any, ranks: int, conflicts: Mapping[str, Any]) -> None:
    """Refuse a `global_batch_size` that cannot be kept, or the first true one of `conflicts`."""
    if conflict := next((name for name, is_given in conflicts.items() if is_given), None):
        raise UsageError(
            f"global_batch_size does not go with {conflict}. It shares a dataset that has a length "
            "out among the ranks for training, in the loader's own order."
        )
    is_count = all(hasattr(each, "__index__") and each > 0 for each in (size, batch_size))
    if not is_count or size % batch_size:
        raise UsageError(
            f"global_batch_size={size!r} is not a multiple of batch_size={batch_size!r}. Give "
            "whole numbers, of which the second divides the first."
        )
    if size // batch_size < ranks:
        raise UsageError(
            f"global_batch_size={size} makes {size // batch_size} batches of {batch_size}, and "
            f"each of the {ranks} ranks needs one. Use a smaller batch_size, or fewer ranks."
        )


@attrs.frozen
class GlobalBatches:
    """The arithmetic of one loader's global batches. `done` samples are used up where it is given.

    Attributes:
        sampler: Has the dataset, the seed, and this rank's place.
        size: The number of samples in a global batch.
        batch_size: The number in a batch.
    """

    sampler: ShardSampler
    size: int
    batch_size: int

    @property
    def window(self) -> int:
        """How many batches each rank has in a full update."""
        return self._turns(self.size)

    def count(self, done: int = 0) -> int:
        """How many batches each rank has in the rest of an epoch."""
        updates, rest = divmod(max(len(self.sampler.dataset) - done, 0), self.size)
        return updates * self.window + (0 if self.sampler.drop_last else self._turns(rest))

    def done_after(self, done: int, batches: int) -> int:
        """How many samples are used up once each rank has had so many more batches."""
        if batches >= self.count(done):
            return len(self.sampler.dataset)
        return done + batches // self.window * self.size

    def turn(self, start: Position, number: int) -> Turn:
        """This rank's batch that comes `number` batches after `start`."""
        sampler, (updates, turn) = self.sampler.for_here(), divmod(number, self.window)
        first = start.samples + updates * self.size
        positions = range(first, min(first + self.size, len(sampler.dataset)))
        count = -(-len(positions) // self.batch_size)
        place = turn * sampler.num_replicas + sampler.rank
        own = positions[place % count * self.batch_size :][: self.batch_size]
        return Turn(
            id(self),
            own,
            is_filler=place >= count,
            is_last=turn + 1 == self._turns(len(positions)),
            seed=random_state.derive_seed(sampler.seed, start.epoch, own.start, 0),
            update_seed=random_state.derive_seed(sampler.seed, start.epoch, first, 1),
        )

    def _turns(self, samples: int) -> int:
        return -(-samples // (self.batch_size * self.sampler.for_here().num_replicas))


class GlobalFeed(IndexedFeed):
    """Fetches the batches of `GlobalBatches`, each under its own seed, with or without workers."""

    def __init__(self, settings: Settings, fetches: Fetches, batches: GlobalBatches) -> None:
        super().__init__(settings, fetches, batches.sampler, gives_batches=False)
        self._batches = batches

    def start(
        self, loader: Any, start: Position, is_aside: bool
    ) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        batches, length = super().start(loader, start, is_aside)
        return batches if loader.num_workers else _seeded(batches, self._seeds(start)), length

    def length(self, loader: Any) -> int:
        """See `Feed.length`."""
        return self._batches.count()

    def _our_fetches(self, loader: Any, sampler: ShardSampler, start: Position) -> tuple[Any, int]:
        count, order = self._batches.count(start.samples), sampler.order(start.epoch)
        runs = (self._batches.turn(start, number).positions for number in range(count))
        return (order(run) for run in runs), count

    def _seeds(self, start: Position) -> Iterator[int | None]:
        count = self._batches.count(start.samples)
        seeds = (self._batches.turn(start, number).seed for number in range(count))
        # After the last, torch's iterator is asked once more.
        return itertools.chain(map(random_state.derive_seed, seeds), [0])


def _seeded(batches: Iterator[Any], seeds: Iterable[Any]) -> Iterator[Any]:
    """Load each batch in this process with the generators as a worker would have them."""
    for seed in seeds:
        with random_state.preserved():
            random_state.seed_host(seed)
            batch = next(batches, END)
        if batch is not END:
            yield batch
