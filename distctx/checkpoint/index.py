"""Which rank writes each chunk of the sharded tensors, and the index that says where they are.

A 70B model with Adam's state has two million chunks on 1,024 ranks, so nothing here may create a
Python object for each chunk. But such a model has only a handful of shapes, and tensors of one
shape are nearly always sharded in the same way. They therefore share one `Layout`. All that is
stored for each tensor is three columns of numbers, which are compressed.
"""

from __future__ import annotations

import functools
import io
import itertools
import math
import operator
import pickle
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from distctx._adapters import save_private
from distctx._adapters.dtensors import Box
from distctx.checkpoint import files
from distctx.checkpoint.history import SHARDS
from distctx.errors import CheckpointError

#: The index that distctx reads, and the one that `torch.distributed.checkpoint` reads.
INDEX, TORCH_INDEX = f"{SHARDS}/__index.pt", f"{SHARDS}/.metadata"
#: The name of a rank's file in the shards' folder.
FILE = "__{}_0.distcp"

# Planning. The ranks merge what they hold in one exchange, and each then works out the same plan.


class Outline(NamedTuple):
    """A tensor's full shape and dtype, and the boxes of it that one rank holds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: tuple[Box, ...]


class Layout(NamedTuple):
    """How some tensors are sharded: their shape and dtype, and the ranks that hold each box."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[Box, list[int]]


#: For each set of tensors that some rank holds in the same way, their keys and their layout.
Holdings = dict[tuple[str, ...], Layout]
#: The layout of each tensor by its key, in the order in which they are written.
Plan = dict[str, Layout]


def holdings_of(rank: int, outlines: Mapping[str, Outline]) -> Holdings:
    """Describe the chunks that one rank holds, as its message to the other ranks."""
    keys: dict[Outline, list[str]] = {}
    for key, outline in sorted(outlines.items()):
        if outline.boxes or 0 in outline.shape:
            keys.setdefault(outline, []).append(key)
    return {
        tuple(names): Layout(shape, dtype, {box: [rank] for box in boxes})
        for (shape, dtype, boxes), names in keys.items()
    }


def merge(low: Holdings, high: Holdings) -> Holdings:
    """Merge the messages of two neighbouring ranges of ranks."""
    return {**low, **{k: _joined([low[k], v]) if k in low else v for k, v in high.items()}}


def _joined(layouts: Sequence[Layout]) -> Layout:
    holders: dict[Box, list[int]] = {}
    for box, ranks in (pair for layout in layouts for pair in layout.holders.items()):
        holders[box] = holders.get(box, []) + ranks
    return layouts[0]._replace(holders=dict(sorted(holders.items())))


def plan(holdings: Holdings, own: Iterable[str]) -> Plan:
    """Make the plan from the merged `holdings` of all ranks.

    Raises:
        CheckpointError: The ranks together hold only a part of some tensor. That includes any of
            this rank's `own` keys of which no rank holds a chunk.
    """
    layouts = list(holdings.values())
    sources: dict[str, list[int]] = {key: [] for key in own}
    for number, keys in enumerate(holdings):
        for key in keys:
            sources.setdefault(key, []).append(number)

    @functools.cache
    def complete_layout(*numbers: int) -> Layout | None:
        layout = _joined([layouts[number] for number in numbers])
        count = sum(math.prod(box.sizes) for box in layout.holders)
        return layout if count == math.prod(layout.shape) else None

    found: Plan = {}
    for key, numbers in sources.items():
        if (layout := complete_layout(*numbers) if numbers else None) is None:
            raise CheckpointError(
                f"{key} is sharded over ranks that are not in this context, so a part would be "
                "missing. Save through the whole job's context: ctx.checkpoints(...)"
            )
        found[key] = layout
    # Replicas take turns at writing, which is fairest if tensors of one size are adjacent.
    return dict(sorted(found.items(), key=lambda pair: (math.prod(pair[1].shape), pair[0])))


def share_of(rank: int, planned: Plan, outlines: Mapping[str, Outline]) -> list[tuple[str, Box]]:
    """The chunks that `rank` writes, in the order in which they go into its file."""
    return [
        (key, box)
        for turn, (key, layout) in enumerate(planned.items())
        for box in sorted(outlines[key].boxes if key in outlines else ())
        if layout.holders[box][turn % len(layout.holders[box])] == rank
    ]


# Writing the two indexes.


def dump(planned: Plan, bounds: Mapping[int, Sequence[int]]) -> dict[str, bytes]:
    """Return the content of both index files, by file name.

    Args:
        planned: The plan by which the ranks have written their chunks.
        bounds: For each rank, the offset at which its first chunk starts, followed by the offset at
            which each chunk ends.
    """
    starts = {rank: iter(own) for rank, own in bounds.items()}
    lengths = {rank: map(operator.sub, own[1:], own) for rank, own in bounds.items()}
    numbers: dict[int, int] = {}
    layouts, tensors, distinct = list[Any](), {}, dict[bytes, bytes]()
    for turn, (key, layout) in enumerate(planned.items()):
        if numbers.setdefault(id(layout), len(layouts)) == len(layouts):
            layouts.append((layout.shape, layout.dtype, list(map(tuple, layout.holders))))
        writers = [ranks[turn % len(ranks)] for ranks in layout.holders.values()]
        columns = [writers, *(map(next, map(of.__getitem__, writers)) for of in (starts, lengths))]
        packed = (zlib.compress(struct.pack(f"<{len(writers)}q", *each), 1) for each in columns)
        tensors[key] = (numbers[id(layout)], *(distinct.setdefault(each, each) for each in packed))
    own = io.BytesIO()
    files.write({"layouts": layouts, "tensors": tensors}, own)
    return {INDEX: own.getvalue(), TORCH_INDEX: _dump_for_torch(layouts, tensors)}


class _LazyCall:
    """Pickles as a call of `function(*arguments)`, which is made only when the pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _dump_for_torch(layouts: Sequence[Any], tensors: Mapping[str, Any]) -> bytes:
    """A pickle of torch's `Metadata`, which has several objects for each chunk.

    Creating those objects would take minutes. So the pickle holds the columns, and builds the
    objects from them as it is loaded, using only functions of the standard library. It calls each
    of torch's classes with the arguments that all supported releases accept, although their fields
    differ.
    """
    from torch.distributed.checkpoint import metadata

    stored, offsets = [], []
    for shape, dtype, boxes in layouts:
        sizes = [tuple(map(torch.Size, box)) for box in boxes]
        chunks = _LazyCall(list, _LazyCall(itertools.starmap, metadata.ChunkStorageMetadata, sizes))
        properties = _LazyCall(metadata.TensorProperties, dtype)
        stored.append(
            _LazyCall(metadata.TensorStorageMetadata, properties, torch.Size(shape), chunks)
        )
        offsets.append([each for each, _ in sizes])
    places, place_class = [], save_private.dcp_storage_info()
    for key, (number, *columns) in tensors.items():
        count = len(offsets[number])
        writers, starts, lengths = (
            _LazyCall(struct.unpack, f"<{count}q", _LazyCall(zlib.decompress, each))
            for each in columns
        )
        keys = _LazyCall(itertools.repeat, key)
        names = _LazyCall(map, metadata.MetadataIndex, keys, offsets[number], range(count))
        where = _LazyCall(map, place_class, _LazyCall(map, FILE.format, writers), starts, lengths)
        places.append(_LazyCall(zip, names, where))
    by_key = {key: stored[number] for key, (number, *_) in tensors.items()}
    every = _LazyCall(dict, _LazyCall(itertools.chain, *places))
    return pickle.dumps(_LazyCall(metadata.Metadata, by_key, None, every), 4)


# Reading.


class ChunkPlace(NamedTuple):
    """Where a chunk is: its file in the shards' folder, its offset, and its length in bytes."""

    file: str
    start: int
    length: int


class StoredTensor(NamedTuple):
    """One sharded tensor in a checkpoint.

    Attributes:
        overlapping: Given a box, returns the number and the box of each chunk that overlaps it.
        place: Given the number of a chunk, returns where that chunk is.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    overlapping: Callable[[Box], list[tuple[int, Box]]]
    place: Callable[[int], ChunkPlace]


def load(content: bytes) -> dict[str, StoredTensor]:
    """Parse the content of `INDEX`, and return each tensor by its key."""
    index = files.load(io.BytesIO(content))
    layouts = [(shape, dtype, _search_in(boxes)) for shape, dtype, boxes in index["layouts"]]
    unpacked = functools.lru_cache(maxsize=3)(zlib.decompress)

    def place(columns: Sequence[bytes], chunk: int) -> ChunkPlace:
        writer, start, length = (struct.unpack_from("<q", unpacked(c), 8 * chunk) for c in columns)
        return ChunkPlace(FILE.format(*writer), *start, *length)

    tensors = {}
    for key, (number, *columns) in index["tensors"].items():
        shape, dtype, overlapping = layouts[number]
        tensors[key] = StoredTensor(shape, dtype, overlapping, functools.partial(place, columns))
    return tensors


def _search_in(pairs: Iterable[Any]) -> Callable[[Box], list[tuple[int, Box]]]:
    """Make a `StoredTensor.overlapping`.

    It is cached, because a rank asks for the same box of all tensors that share a layout.
    """
    boxes = list(enumerate(Box(tuple(offsets), tuple(sizes)) for offsets, sizes in pairs))
    return functools.cache(lambda wanted: [pair for pair in boxes if wanted.overlap(pair[1])])


def load_format_1(content: bytes) -> dict[str, StoredTensor]:
    """Like `load`, for format 1. Its only index is `TORCH_INDEX`, an ordinary pickle."""
    index = _Unpickler(io.BytesIO(content)).load().fields
    places = {
        (name.fields["fqn"], tuple(name.fields["offset"])): ChunkPlace(
            *operator.itemgetter("relative_path", "offset", "length")(where.fields)
        )
        for name, where in index["storage_data"].items()
    }
    tensors = {}
    for key, tensor in index["state_dict_metadata"].items():
        boxes = [(each.fields["offsets"], each.fields["sizes"]) for each in tensor.fields["chunks"]]
        own = [places[key, tuple(offsets)] for offsets, _ in boxes]
        dtype = tensor.fields["properties"].fields[0]
        tensors[key] = StoredTensor(
            tensor.fields["size"], dtype, _search_in(boxes), own.__getitem__
        )
    return tensors


class _Record:
    """Stands in for an instance of any of torch's classes, and only keeps its pickled `fields`.

    The fields differ between releases of torch. This way it does not matter which release wrote the
    index.
    """

    def __init__(self, *arguments: Any) -> None:
        self.fields: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _Unpickler(pickle.Unpickler):
    """Reads torch's index without running code from it, as plain `pickle.load` could."""

    def find_class(self, module: str, name: str) -> Any:
        """Allow sizes and dtypes, and use `_Record` for the other classes of an index."""
        if module.startswith(("torch.distributed.checkpoint.", "torch.serialization", "pathlib")):
            return _Record
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        raise CheckpointError(
            f"the index of its shards names {module}.{name}, which could run code"
        )
