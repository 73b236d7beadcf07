"""The streams of WebDataset and litdata, which split themselves by the job's ranks.

Neither package is imported here: a stream of theirs can only exist once the user has done that.
"""

from __future__ import annotations

import copy
import random
import sys
from typing import Any

from distctx._adapters.versions import require_of


def splits_itself(stream: Any) -> bool:
    """Return whether the stream gives each rank its own part, or has each rank sample its own."""
    litdata = sys.modules.get("litdata")
    kinds = ("StreamingDataset", "CombinedStreamingDataset", "ParallelStreamingDataset")
    if isinstance(stream, tuple(getattr(litdata, kind, ()) for kind in kinds)):
        return True
    library = sys.modules.get("webdataset")
    return library is not None and any(
        stage is library.split_by_node or isinstance(stage, library.ResampledShards)
        for stage in _stages(stream)
    )


def with_repeatable_order(stream: Any, seed: int, epoch: int) -> Any:
    """Copy a WebDataset so that only `seed` and `epoch` decide its order. Others stay as they are.

    By default, `shuffle()` and resampling are seeded from the clock, the order of the shards from a
    number drawn when the dataset was built, and `detshuffle` from how often this copy of the
    dataset has been iterated over. None of those would be the same after a resume.
    """
    if not _stages(stream):
        return stream
    if not isinstance(stream, sys.modules["webdataset"].DataPipeline):
        twin, inner = copy.copy(stream), _streams_in(stream)
        inner = [with_repeatable_order(s, hash((seed, n)), epoch) for n, s in enumerate(inner)]
        # A `DataLoader` refuses to be given another dataset.
        vars(twin).update({"dataset": inner[0]} if "dataset" in vars(twin) else {"datasets": inner})
        return twin
    require_of("webdataset", sys.modules["webdataset"].filters, "_shuffle", "FilterFunction")
    twin = copy.copy(stream)
    twin.pipeline = [
        _repeatable_stage(stage, getattr(stream, "seed", None), seed + number, epoch)
        for number, stage in enumerate(stream.pipeline)
    ]
    return twin


def _repeatable_stage(stage: Any, drawn_seed: Any, seed: int, epoch: int) -> Any:
    """Return a copy of a random pipeline stage that uses `seed`, unless the user has seeded it.

    `drawn_seed` is the seed of the dataset as a whole. It is always replaced, since a seed that the
    user gave the dataset cannot be told from one that the dataset drew.
    """
    library = sys.modules["webdataset"]
    if isinstance(stage, library.detshuffle):
        stage = copy.copy(stage)
        stage.seed = seed if stage.seed is drawn_seed else stage.seed
        stage.epoch += epoch
    elif isinstance(stage, library.ResampledShards):  # which adds the rank and the worker itself
        stage = copy.copy(stage)
        stage.seed = stage.seed if stage.deterministic else seed
        stage.deterministic, stage.epoch = True, stage.epoch + epoch
    elif getattr(stage, "f", None) is library.filters._shuffle:
        has_generator = len(stage.args) > 2 or stage.kw.get("rng") is not None
        own_seed = stage.kw.get("seed")
        if not has_generator and (own_seed is None or own_seed is drawn_seed):
            stage = copy.copy(stage)
            stage.kw = {**stage.kw, "seed": None, "rng": random.Random(seed)}
    return with_repeatable_order(stage, seed, epoch)


def _stages(stream: Any) -> list[Any]:
    """The stages of a WebDataset pipeline, with those of any pipeline in it or in a mix."""
    library = sys.modules.get("webdataset")
    if library is None:
        return []
    if not isinstance(stream, library.DataPipeline):
        return [stage for inner in _streams_in(stream) for stage in _stages(inner)]
    return [inner for stage in stream.pipeline for inner in (stage, *_stages(stage))]


def _streams_in(stream: Any) -> list[Any]:
    """Return the streams that a loader, or a mix or chain of streams, reads from."""
    own = getattr(stream, "__dict__", {})
    inner = [own["dataset"]] if "dataset" in own else own.get("datasets")
    return list(inner) if isinstance(inner, (list, tuple)) else []


def set_next_epoch(stream: Any, epoch: int) -> None:
    """Tell a stream that counts its own epochs, as Mosaic's does, which epoch comes next."""
    if isinstance(getattr(stream, "next_epoch", None), int):
        stream.next_epoch = epoch
