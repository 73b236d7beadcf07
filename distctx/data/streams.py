"""Data that has no indices."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from distctx.collectives.group import Group
from distctx.collectives.objects import vote

T = TypeVar("T")
_END: Any = object()
# How a loader learns that its dataset shards itself.
_started = threading.local()


def shard(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    """Every n-th item, so that all ranks and their loader workers together get each once."""
    _started.sharding = True
    worker = get_worker_info()
    index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
    yield from itertools.islice(iterable, index * size + rank, None, size * workers)


def lockstep(group: Group, iterable: Iterable[T]) -> Iterator[T]:
    """`ctx.lockstep`."""
    items = iter(iterable)
    while True:
        item = next(items, _END)
        if not vote(group, "lockstep()", item is not _END, every=True):
            return
        yield item


class ShardedStream(IterableDataset[Any]):
    """A rank's and a worker's share of `stream`, unless `stream` calls `ctx.shard` itself."""

    def __init__(self, stream: Any, rank: int, size: int) -> None:
        self.stream, self._rank, self._size = stream, rank, size

    def __iter__(self) -> Iterator[Any]:
        _started.sharding = False
        items = iter(self.stream)
        items = itertools.chain(list(itertools.islice(items, 1)), items)
        return items if _started.sharding else shard(items, self._rank, self._size)
