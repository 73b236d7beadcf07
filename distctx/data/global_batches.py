"""Feeding a loader whose updates are the same on any number of ranks.

An epoch's order is cut into *global batches*, one for each update, and each of those is cut into
batches of `batch_size`. Neither cut depends on the number of ranks, which only take turns at the
batches. Every seed derives from where a batch begins in the order, so seeds do not depend on the
number of ranks or on a resume either.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from distctx._internal import random_state
from distctx.data.cursor import END, Turn
from distctx.data.feed import Settings
from distctx.data.indexed_feed import IndexedFeed
from distctx.data.position import Position
from distctx.data.sampler import ShardSampler
from distctx.errors import UsageError


def check_arguments(size: Any, batch_size: Any, ranks: int, conflicts: Mapping[str, Any]) -> None:
    """Refuse a `global_batch_size` that does not fit the other arguments.

    Args:
        size: The global batch size.
        batch_size: The size of each rank's batch.
        ranks: The number of ranks.
        conflicts: For each option that excludes a global batch size, whether it was given.
    """
    if conflict := next((name for name, is_given in conflicts.items() if is_given), None):
        raise UsageError(
            f"global_batch_size cannot be combined with {conflict}. It divides a map-style dataset "
            "among the ranks for training, in an order that the loader chooses."
        )
    is_count = all(hasattr(each, "__index__") and each > 0 for each in (size, batch_size))
    if not is_count or size % batch_size:
        raise UsageError(
            f"global_batch_size={size!r} is not a multiple of batch_size={batch_size!r}. Pass two "
            "positive integers, of which the second divides the first."
        )
    if size // batch_size < ranks:
        raise UsageError(
            f"global_batch_size={size} makes {size // batch_size} batches of {batch_size}, and "
            f"each of the {ranks} ranks needs one. Use a smaller batch_size, or fewer ranks."
        )


class GlobalFeed(IndexedFeed):
    """Fetches this rank's batches of each global batch, each under its own seed.

    Args:
        settings: The loader's settings.
        sampler: Holds the dataset, the seed and this rank's number.
        size: The number of samples in a global batch.
        batch_size: The number of samples in a batch.
    """

    def __init__(
        self, settings: Settings, sampler: ShardSampler, size: int, batch_size: int
    ) -> None:
        super().__init__(settings, sampler)
        self.size, self._batch_size = size, batch_size

    @property
    def window(self) -> int:
        """How many batches each rank has in a full update."""
        return self._turns(self.size)

    def count(self, done: int = 0) -> int:
        """How many batches each rank has left in an epoch, once `done` samples are consumed."""
        updates, rest = divmod(max(len(self._sampler.dataset) - done, 0), self.size)
        return updates * self.window + (0 if self._sampler.drop_last else self._turns(rest))

    def samples_after(self, done: int, batches: int) -> int:
        """How many samples are consumed if each rank takes `batches` more after `done` samples."""
        if batches >= self.count(done):
            return len(self._sampler.dataset)
        return done + batches // self.window * self.size

    def turn(self, start: Position, number: int) -> Turn:
        """Describe this rank's batch that comes `number` batches after `start`."""
        sampler, (updates, turn) = self._sampler.effective(), divmod(number, self.window)
        first = start.samples + updates * self.size
        positions = range(first, min(first + self.size, len(sampler.dataset)))
        count = -(-len(positions) // self._batch_size)
        index = turn * sampler.num_replicas + sampler.rank
        own = positions[index % count * self._batch_size :][: self._batch_size]
        return Turn(
            id(self),
            own,
            is_filler=index >= count,
            is_last=turn + 1 == self._turns(len(positions)),
            seed=random_state.derive_seed(sampler.seed, start.epoch, own.start, 0),
            update_seed=random_state.derive_seed(sampler.seed, start.epoch, first, 1),
        )

    def start(
        self, loader: Any, start: Position, needs_own_workers: bool
    ) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        batches, length = super().start(loader, start, needs_own_workers)
        return batches if loader.num_workers else _seeded(batches, self._seeds(start)), length

    def length(self, loader: Any) -> int:
        """See `Feed.length`."""
        return self.count()

    def _turns(self, samples: int) -> int:
        """How many batches each rank has in an update of this many samples."""
        ranks: int = self._sampler.effective().num_replicas
        return -(-samples // (self._batch_size * ranks))

    def _our_fetches(self, loader: Any, sampler: ShardSampler, start: Position) -> tuple[Any, int]:
        count, order = self.count(start.samples), sampler.order(start.epoch)
        return (order(self.turn(start, number).positions) for number in range(count)), count

    def _seeds(self, start: Position) -> Iterator[int | None]:
        seeds = (self.turn(start, number).seed for number in range(self.count(start.samples)))
        # The extra seed is for the call in which torch's iterator finds that it has run out.
        return itertools.chain(map(random_state.derive_seed, seeds), [0])


def _seeded(batches: Iterator[Any], seeds: Iterable[Any]) -> Iterator[Any]:
    """Load each batch in this process, with the generators seeded as they would be in a worker."""
    for seed in seeds:
        with random_state.preserved():
            random_state.seed_host(seed)
            batch = next(batches, END)
        if batch is not END:
            yield batch
