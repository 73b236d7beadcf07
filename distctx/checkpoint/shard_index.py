"""The index of a checkpoint's shards, which any supported torch must be able to open.

The file is a pickle of classes from `torch.distributed.checkpoint`, whose fields change between
releases. So it is written in the oldest form, which all of them read, and it is read into plain
records, so that it never matters which torch wrote it.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from distctx._adapters import save_private
from distctx._adapters.dtensors import Box
from distctx.errors import CheckpointError

# From torch 2.15 a tensor's properties have a sixth field, which older releases refuse.
_PROPERTIES = 5
_RECORDS_FROM = ("torch.distributed.checkpoint.", "torch.serialization", "pathlib")


class Place(NamedTuple):
    """Where a chunk is: in which file of the shards' folder, from which byte, and how long."""

    key: str
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    start: int
    length: int


class Stored(NamedTuple):
    """One sharded tensor, with the place of each of its chunks."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: dict[Box, Place]


def dumps(tensors: Mapping[str, tuple[torch.Size, torch.dtype]], places: Iterable[Place]) -> bytes:
    """The content of the index, for tensors of these shapes and dtypes."""
    from torch.distributed.checkpoint import metadata

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is not metadata.TensorProperties:
                return NotImplemented
            return type(value), (), value.__getstate__()[:_PROPERTIES]

    stored: dict[str, Any] = {
        key: metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), shape, [])
        for key, (shape, dtype) in tensors.items()
    }
    whereabouts = {}
    for place in places:
        chunks, offsets = stored[place.key].chunks, torch.Size(place.offsets)
        name = metadata.MetadataIndex(place.key, offsets, len(chunks))
        chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size(place.sizes)))
        whereabouts[name] = save_private.dcp_storage_info(place.file, place.start, place.length)
    content = io.BytesIO()
    Pickler(content).dump(metadata.Metadata(stored, storage_data=whereabouts))
    return content.getvalue()


def loads(content: bytes) -> dict[str, Stored]:
    """Each tensor of an index, by its key."""
    index = _Unpickler(io.BytesIO(content)).load().fields
    whereabouts = {
        (name.fields["fqn"], tuple(name.fields["offset"])): where.fields
        for name, where in index["storage_data"].items()
    }
    tensors = {}
    for key, tensor in index["state_dict_metadata"].items():
        chunks = {}
        for chunk in tensor.fields["chunks"]:
            box = Box(tuple(chunk.fields["offsets"]), tuple(chunk.fields["sizes"]))
            where = whereabouts[key, box.offsets]
            chunks[box] = Place(key, *box, where["relative_path"], where["offset"], where["length"])
        dtype = tensor.fields["properties"].fields[0]
        tensors[key] = Stored(tensor.fields["size"], dtype, chunks)
    return tensors


class _Record:
    """Stands for an object of any of torch's classes, and only keeps its pickled `fields`."""

    def __init__(self, *arguments: Any) -> None:
        self.fields: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _Unpickler(pickle.Unpickler):
    """torch reads its index with plain pickle, which would run whatever is in it."""

    def find_class(self, module: str, name: str) -> Any:
        """A size or a dtype is itself, and whatever else an index is made of is a record."""
        if module.startswith(_RECORDS_FROM):
            return _Record
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        raise CheckpointError(
            f"the index of its shards names {module}.{name}, which could run code"
        )
