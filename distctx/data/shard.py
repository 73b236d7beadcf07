"""`ctx.shard`, and how a loader learns that its stream has called it."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import attrs
from torch.utils.data import get_worker_info

from distctx._internal import frames, random_state
from distctx.data.workers import WorkerInfo
from distctx.errors import UsageError

T = TypeVar("T")


@attrs.define
class Watch:
    """What a loader and `ctx.shard` tell each other while a stream starts.

    Attributes:
        shared_seed: The same for all readers, for the code that feeds `ctx.shard`.
        own_seed: This reader's, for the code that takes its items.
        reads_all: Whether this rank is to get the other ranks' items too.
        was_called: Whether the stream shards itself.
    """

    shared_seed: int
    own_seed: int
    reads_all: bool = False
    was_called: bool = False


_starting = threading.local()


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Let `watch` hear of any `ctx.shard` that begins in the body."""
    outer, _starting.watch = getattr(_starting, "watch", None), watch
    try:
        yield
    finally:
        _starting.watch = outer


def shard_items(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    """Every n-th item, so that all ranks and their loader workers together get each once."""
    if isinstance(iterable, Mapping):
        _check_mapping(iterable)
    return _shard(iterable, rank, size)


def _shard(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    worker, watch = get_worker_info(), getattr(_starting, "watch", None)
    if watch and watch.reads_all:
        rank, size = 0, 1
    index, readers = rank, size
    if isinstance(worker, WorkerInfo):
        index, readers = rank + size * worker.number, size * worker.count
    elif worker:
        index, readers = rank + size * worker.id, size * worker.num_workers
    if watch:
        watch.was_called = True
    if not watch or isinstance(iterable, Sequence):
        yield from itertools.islice(iterable, index, None, readers)
        return
    # Producing items may shuffle, which all must do alike. Using them may add noise, which not.
    items = iter(iterable)
    for number in itertools.count():
        random_state.seed_host(random_state.derive_seed(watch.shared_seed, number, 1))
        turn = itertools.islice(items, readers)
        own = [item for position, item in enumerate(turn) if position == index]
        if not own:
            return
        random_state.seed_host(random_state.derive_seed(watch.own_seed, number, 1))
        yield own[0]


def _check_mapping(mapping: Mapping[Any, Any]) -> None:
    def length(value: Any) -> int | None:
        if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Sized):
            return None
        return len(value) if getattr(value, "ndim", 1) else None

    advice = "For its rows, pass zip(*value.values()). For its entries, pass value.items()."
    lengths = set(map(length, mapping.values()))
    if len(lengths) == 1 and None not in lengths:
        raise UsageError(
            f"ctx.shard got a dict of columns, and would share out their names. {advice}"
        )
    if mapping:
        frames.warn(f"ctx.shard got a dict, and shares out its keys. {advice}")
