"""Which indices are this rank's."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sized
from typing import Any, Literal, get_args

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from distctx.collectives.group import Group
from distctx.data.epochs import Epochs
from distctx.errors import UsageError

Tail = Literal["pad", "drop", "exact"]
_CHUNK = 4096


class ShardSampler(DistributedSampler[Any]):
    """What `ctx.sampler` returns, which explains the arguments. Without `shard`, all of the data.

    Attributes:
        epochs: Counts the passes. A loader over this sampler shares it.
    """

    def __init__(
        self,
        group: Group,
        dataset: Sized,
        shuffle: bool,
        seed: int,
        tail: Tail,
        shard: bool = True,
    ) -> None:
        if tail not in get_args(Tail):
            raise UsageError(f"tail={tail!r} is unknown. Use 'pad', 'drop' or 'exact'.")
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UsageError(
                f"{type(dataset).__name__} has no indices to sample. Use ctx.shard for a stream."
            )
        # Not through torch's __init__, which would fix the length before a dataset has grown.
        self.dataset: Any = dataset
        self.shuffle, self.tail, self.drop_last = shuffle, tail, tail == "drop"
        self.rank, self.num_replicas = (group.rank, group.size) if shard else (0, 1)
        self.seed = seed
        self.epochs = Epochs(group, self.num_replicas > 1, self._describe if shard else None)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the running pass, or else of the next."""
        return self.epochs.next

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """How many indices this rank gets."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """How many indices all ranks get together."""
        return len(self.dataset) if self.tail == "exact" else len(self) * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass has the next epoch's."""
        self.epochs.set(epoch)

    def __len__(self) -> int:
        return len(self.positions(0))

    def __iter__(self) -> Iterator[int]:
        # A DataLoader takes many indices for one batch, so a second index proves nothing there.
        batched = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data")
        return self._run(batched)

    def _run(self, batched: bool) -> Iterator[int]:
        with self.epochs.passing() as this:
            indices = self.indices(this.epoch, 0)
            for index in indices:
                yield index
                if not batched:
                    self.epochs.go_on(this)
                    yield from indices
            if not this.continued:
                self.epochs.go_on(this)

    def positions(self, done: int) -> range:
        """This rank's places in the epoch's order, when all ranks together have used `done`."""
        length, size = len(self.dataset), self.num_replicas
        if self.tail == "exact":
            each, extra = divmod(length, size)
            start = self.rank * each + min(self.rank, extra)
            return range(start, start + each + (self.rank < extra))
        left = max(length - done, 0)
        each = left // size if self.tail == "drop" else -(-left // size)
        return range(done + self.rank, done + each * size, size)

    def indices(self, epoch: int, done: int) -> Iterator[int]:
        """The dataset's indices at this rank's `positions` in the order of `epoch`."""
        length, positions, order = len(self.dataset), self.positions(done), None
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(length, generator=generator, device="cpu")
        for start in range(0, len(positions), _CHUNK):
            part = positions[start : start + _CHUNK]
            chunk = torch.arange(part[0], part[-1] + 1, part.step, device="cpu") % length
            yield from (chunk if order is None else order[chunk]).tolist()

    def _describe(self, epoch: int) -> str:
        order = f"seed {self.seed}, epoch {epoch}" if self.shuffle else "in order"
        return f"{len(self.dataset)} items, {order}, tail={self.tail!r}"
