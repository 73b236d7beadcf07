"""The private names of Hugging Face's streaming datasets, which can split themselves by file."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from distctx._adapters.versions import require_in_source, require_of


@functools.cache
def _check_steps() -> None:
    """Refuse a release of `datasets` whose streams are built in another way."""
    require_in_source(
        "datasets.iterable_dataset",
        "class BufferShuffledExamplesIterable",
        "self.generator ",
        "self.ex_iterable ",
        "self.ex_iterables ",
    )


def is_stream(dataset: object) -> bool:
    """Whether this is a `datasets.IterableDataset`, without importing that package."""
    datasets = sys.modules.get("datasets")
    return isinstance(dataset, getattr(datasets, "IterableDataset", ()))


def for_rank(stream: Any, rank: int, size: int, train: bool) -> Any:
    """Return a new stream of this rank's rows. A state loaded into it affects one iteration only.

    Ranks that train must stop together, when the first runs out. So if they cannot have equally
    many files, each takes every n-th row, which loses fewer rows than that early stop would.
    """
    _check_steps()
    require_of("datasets", stream, "_distributed", "_ex_iterable")
    if size == 1 or stream._distributed:
        twin = object.__new__(type(stream))  # `copy.copy` would share its `__dict__`
        vars(twin).update(vars(stream))
        return twin
    split = importlib.import_module("datasets.distributed").split_dataset_by_node
    if not train and stream.num_shards >= size:
        require_in_source("datasets.distributed", "strategy")
        return split(stream, rank, size, strategy="shards")
    return split(stream, rank, size)


def is_split(stream: Any) -> bool:
    """Return whether the user has already called `split_dataset_by_node` on the stream."""
    return bool(stream._distributed and stream._distributed.world_size > 1)


def shuffle_seeds(stream: Any) -> list[str]:
    """Return the generator state of each `shuffle()` in the stream, which also orders its files."""
    _check_steps()
    shuffling = sys.modules["datasets.iterable_dataset"].BufferShuffledExamplesIterable
    steps, states = [stream._ex_iterable], []
    while steps:
        step = steps.pop()
        if isinstance(step, shuffling):
            states.append(repr(step.generator.bit_generator.state))
        steps += getattr(step, "ex_iterables", ())
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return states
