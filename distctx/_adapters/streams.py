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
    """Whether each rank of the job gets its own part of it, or draws its own."""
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
    """A WebDataset whose shuffles depend on the arguments alone, or any other stream as it is.

    Its `shuffle()` is otherwise seeded from the clock, and `detshuffle` from the passes that this
    copy of it has made. Neither would be the same after a resume.
    """
    if not _stages(stream):
        return stream
    library = sys.modules["webdataset"]
    require_of("webdataset", library.filters, "_shuffle", "FilterFunction")
    twin = copy.copy(stream)
    twin.pipeline = list(stream.pipeline)
    for number, stage in enumerate(twin.pipeline):
        if isinstance(stage, library.detshuffle):
            twin.pipeline[number] = copy.copy(stage)
            twin.pipeline[number].epoch += epoch
        elif getattr(stage, "f", None) is library.filters._shuffle and _is_unseeded(stage):
            twin.pipeline[number] = copy.copy(stage)
            twin.pipeline[number].kw = {**stage.kw, "rng": random.Random(seed + number)}
        else:
            twin.pipeline[number] = with_repeatable_order(stage, seed + number, epoch)
    return twin


def _is_unseeded(stage: Any) -> bool:
    return len(stage.args) < 3 and stage.kw.get("seed") is None and stage.kw.get("rng") is None


def _stages(stream: Any) -> list[Any]:
    """The stages of a WebDataset pipeline, with those of any pipeline in it."""
    library = sys.modules.get("webdataset")
    if library is None or not isinstance(stream, library.DataPipeline):
        return []
    return [inner for stage in stream.pipeline for inner in (stage, *_stages(stage))]
