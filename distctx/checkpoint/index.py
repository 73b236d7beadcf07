"""Which rank writes each chunk of the sharded tensors, and the index that says where they are.

A 70B model with Adam's state has two million chunks on 1,024 ranks, so nothing here may make a
Python object for each chunk. But it has only a handful of shapes, and tensors of one shape are
nearly always cut in the same way. They therefore share one `Layout`, and all that is left for each
tensor are three columns of numbers, which are compressed.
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
    """How some tensors are cut: their shape and dtype, and the ranks that hold each box."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[Box, list[int]]


#: The layout of each set of tensors that some rank holds in the same way, by their keys.
Holdings = dict[tuple[str, ...], Layout]
#: The layout of each tensor by its key, in the order in which they are written.
Plan = dict[str, Layout]


def holdings_of(rank: int, outlines: Mapping[str, Outline]) -> Holdings:
    """One rank's message to the others."""
    keys: dict[Outline, list[str]] = {}
    for key, outline in sorted(outlines.items()):
        if outline.boxes or 0 in outline.shape:
            keys.setdefault(outline, []).append(key)
    return {
        tuple(names): Layout(shape, dtype, {box: [rank] for box in boxes})
        for (shape, dtype, boxes), names in keys.items()
    }


def merge(low: Holdings, high: Holdings) -> Holdings:
    """The message of two runs of ranks."""
    return {**low, **{k: _joined([low[k], v]) if k in low else v for k, v in high.items()}}


def _joined(layouts: Sequence[Layout]) -> Layout:
    holders: dict[Box, list[int]] = {}
    for box, ranks in (pair for layout in layouts for pair in layout.holders.items()):
        holders[box] = holders.get(box, []) + ranks
    return layouts[0]._replace(holders=dict(sorted(holders.items())))


def plan(holdings: Holdings, own: Iterable[str]) -> Plan:
    """The plan for the `holdings` of all ranks. It must cover this rank's `own` keys."""
    layouts = list(holdings.values())
    sources: dict[str, list[int]] = {key: [] for key in own}
    for number, keys in enumerate(holdings):
        for key in keys:
            sources.setdefault(key, []).append(number)

    @functools.cache
    def whole_layout(*numbers: int) -> Layout | None:
        layout = _joined([layouts[number] for number in numbers])
        count = sum(math.prod(box.sizes) for box in layout.holders)
        return layout if count == math.prod(layout.shape) else None

    found: Plan = {}
    for key, numbers in sources.items():
        if (layout := whole_layout(*numbers) if numbers else None) is None:
            raise CheckpointError(
                f"{key} is sharded over ranks that are not in this context, so a part would be "
                "missing. Save through the whole job's context: ctx.checkpoints(...)"
            )
        found[key] = layout
    # Replicas take turns at writing, which is fairest if tensors of one size follow each other.
    return dict(sorted(found.items(), key=lambda pair: (math.prod(pair[1].shape), pair[0])))


def share_of(rank: int, planned: Plan, outlines: Mapping[str, Outline]) -> list[tuple[str, Box]]:
    """The chunks that `rank` writes, in their order in its file."""
    return [
        (key, box)
        for turn, (key, layout) in enumerate(planned.items())
        for box in sorted(outlines[key].boxes if key in outlines else ())
        if layout.holders[box][turn % len(layout.holders[box])] == rank
    ]


# Writing the two indexes.


def dump(planned: Plan, bounds: Mapping[int, Sequence[int]]) -> dict[str, bytes]:
    """The content of each index, by its name.

    Args:
        planned: What the ranks have written.
        bounds: For each rank, the byte at which its first chunk starts, and then where each ends.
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


class _Call:
    """Is pickled as the result of `function(*arguments)`, which only the reader works out."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _dump_for_torch(layouts: Sequence[Any], tensors: Mapping[str, Any]) -> bytes:
    """A pickle of torch's `Metadata`, which has several objects for each chunk.

    Making those would take minutes. So the pickle has the columns, and has its reader make the
    objects from them, with functions of the standard library alone. It calls each class with the
    arguments that all supported releases of torch take, although their fields differ.
    """
    from torch.distributed.checkpoint import metadata

    stored, offsets = [], []
    for shape, dtype, boxes in layouts:
        sizes = [tuple(map(torch.Size, box)) for box in boxes]
        chunks = _Call(list, _Call(itertools.starmap, metadata.ChunkStorageMetadata, sizes))
        properties = _Call(metadata.TensorProperties, dtype)
        stored.append(_Call(metadata.TensorStorageMetadata, properties, torch.Size(shape), chunks))
        offsets.append([each for each, _ in sizes])
    places, place_class = [], save_private.dcp_storage_info()
    for key, (number, *columns) in tensors.items():
        count = len(offsets[number])
        writers, starts, lengths = (
            _Call(struct.unpack, f"<{count}q", _Call(zlib.decompress, each)) for each in columns
        )
        keys = _Call(itertools.repeat, key)
        names = _Call(map, metadata.MetadataIndex, keys, offsets[number], range(count))
        where = _Call(map, place_class, _Call(map, FILE.format, writers), starts, lengths)
        places.append(_Call(zip, names, where))
    by_key = {key: stored[number] for key, (number, *_) in tensors.items()}
    every = _Call(dict, _Call(itertools.chain, *places))
    return pickle.dumps(_Call(metadata.Metadata, by_key, None, every), 4)


# Reading.


class ChunkPlace(NamedTuple):
    """Where a chunk is: in which file of the shards' folder, from which byte, and how long."""

    file: str
    start: int
    length: int


class Stored(NamedTuple):
    """One sharded tensor.

    Attributes:
        overlapping: Given a box, returns the number and the box of each chunk that has part of it.
        place: Given the number of a chunk, says where it is.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    overlapping: Callable[[Box], list[tuple[int, Box]]]
    place: Callable[[int], ChunkPlace]


def load(content: bytes) -> dict[str, Stored]:
    """Each tensor of `INDEX`, by its key."""
    index = files.load(io.BytesIO(content))
    layouts = [(shape, dtype, _search_in(boxes)) for shape, dtype, boxes in index["layouts"]]
    unpacked = functools.lru_cache(maxsize=3)(zlib.decompress)

    def place(columns: Sequence[bytes], chunk: int) -> ChunkPlace:
        writer, start, length = (struct.unpack_from("<q", unpacked(c), 8 * chunk) for c in columns)
        return ChunkPlace(FILE.format(*writer), *start, *length)

    tensors = {}
    for key, (number, *columns) in index["tensors"].items():
        shape, dtype, overlapping = layouts[number]
        tensors[key] = Stored(shape, dtype, overlapping, functools.partial(place, columns))
    return tensors


def _search_in(pairs: Iterable[Any]) -> Callable[[Box], list[tuple[int, Box]]]:
    """`Stored.overlapping`. A rank asks for the same box of all tensors that share a layout."""
    boxes = list(enumerate(Box(tuple(offsets), tuple(sizes)) for offsets, sizes in pairs))
    return functools.cache(lambda wanted: [pair for pair in boxes if wanted.overlap(pair[1])])


def load_format_1(content: bytes) -> dict[str, Stored]:
    """The same for a checkpoint of format 1, which has only `TORCH_INDEX`, with every object."""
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
        tensors[key] = Stored(tensor.fields["size"], dtype, _search_in(boxes), own.__getitem__)
    return tensors


class _Record:
    """Stands for an object of any of torch's classes, and only keeps its pickled `fields`.

    Those differ between releases, and this way it never matters which of them wrote the index.
    """

    def __init__(self, *arguments: Any) -> None:
        self.fields: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _Unpickler(pickle.Unpickler):
    """torch reads its index with plain pickle, which would run whatever is in it."""

    def find_class(self, module: str, name: str) -> Any:
        """A size or a dtype is itself, and whatever else an index is made of is a record."""
        if module.startswith(("torch.distributed.checkpoint.", "torch.serialization", "pathlib")):
            return _Record
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        raise CheckpointError(
            f"the index of its shards names {module}.{name}, which could run code"
        )
