"""The files of state that no one rank holds, in the format of `torch.distributed.checkpoint`.

Each rank writes one file, of its chunks as `torch.save` gives them, and an index says where each
chunk is. torch's own writer needs collective calls and a rename, so it can serve neither a
background thread nor an object store. Its reader opens what is written here.
"""

from __future__ import annotations

import functools
import io
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch

from distctx._internal import torch_private
from distctx._internal.dtensors import Box
from distctx.checkpoint import files
from distctx.checkpoint.manifest import SHARDS, Damaged
from distctx.checkpoint.snapshot import Chunk
from distctx.checkpoint.storage import Storage
from distctx.errors import CheckpointError
from distctx.training.deferred import Deferred

INDEX = f"{SHARDS}/.metadata"


class Place(NamedTuple):
    """Where a chunk is: in which file of the shards' folder, from which byte, and how long."""

    key: str
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    start: int
    length: int


def file_of(rank: int) -> str:
    """The name of a rank's file in the shards' folder."""
    return f"__{rank}_0.distcp"


def write_chunks(rank: int, chunks: Iterable[Chunk], file: BinaryIO) -> list[Place]:
    """Write a rank's file."""
    places = []
    for key, box, data in chunks:
        start, data = file.tell(), data.cpu()
        is_view = data.untyped_storage().nbytes() != data.nbytes  # all its storage would be saved
        files.write(data.clone() if is_view else data, file)
        places.append(Place(key, *box, file_of(rank), start, file.tell() - start))
    return places


def index(tensors: Mapping[str, tuple[torch.Size, torch.dtype]], places: Iterable[Place]) -> bytes:
    """The content of the index."""
    from torch.distributed.checkpoint import metadata

    stored: dict[str, Any] = {
        key: metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), shape, [])
        for key, (shape, dtype) in tensors.items()
    }
    whereabouts = {}
    for place in places:
        chunks, offsets = stored[place.key].chunks, torch.Size(place.offsets)
        name = metadata.MetadataIndex(place.key, offsets, len(chunks))
        chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size(place.sizes)))
        whereabouts[name] = torch_private.dcp_storage_info(place.file, place.start, place.length)
    return pickle.dumps(metadata.Metadata(stored, storage_data=whereabouts))


class _IndexUnpickler(pickle.Unpickler):
    """torch reads its index with plain pickle, which would run whatever is in it."""

    def find_class(self, module: str, name: str) -> Any:
        """Only what an index is made of."""
        if not torch_private.belongs_in_dcp_metadata(module, name):
            raise CheckpointError(
                f"the index of its shards names {module}.{name}, which could run code"
            )
        return super().find_class(module, name)


def read(storage: Storage, folder: str, verify: bool = False) -> dict[str, Deferred]:
    """Each stored tensor by key. Asked for a box of itself, it reads just the chunks that overlap.

    Args:
        storage: The directory.
        folder: The checkpoint.
        verify: Check each chunk by its own checksum, since the files have not been verified.
    """
    from torch.distributed.checkpoint.metadata import MetadataIndex

    metadata = _IndexUnpickler(io.BytesIO(storage.read(f"{folder}/{INDEX}"))).load()

    def read_chunk(key: str, offsets: torch.Size) -> torch.Tensor:
        where = metadata.storage_data[MetadataIndex(key, offsets)]
        name = f"{folder}/{SHARDS}/{where.relative_path}"
        data = io.BytesIO(storage.read(name, where.offset, where.length))
        if verify and (not zipfile.is_zipfile(data) or zipfile.ZipFile(data).testzip()):
            raise Damaged(f"{key} has the wrong checksum")
        data.seek(0)
        chunk: torch.Tensor = torch.load(data, map_location="cpu", weights_only=True)
        return chunk

    def read_box(key: str, stored: Any, box: Box) -> torch.Tensor:
        chunks = {Box(tuple(c.offsets), tuple(c.sizes)): c.offsets for c in stored.chunks}
        if box in chunks and all(box.sizes):
            return read_chunk(key, chunks[box])
        result = torch.empty(box.sizes, dtype=stored.properties.dtype, device="cpu")
        for held, offsets in chunks.items():
            if common := box.overlap(held):
                common.of(result, box).copy_(common.of(read_chunk(key, offsets), held))
        return result

    tensors = {}
    for key, stored in metadata.state_dict_metadata.items():
        part = functools.partial(read_box, key, stored)
        fetch = functools.partial(part, Box.whole(stored.size))
        tensors[key] = Deferred(stored.size, stored.properties.dtype, fetch, part)
    return tensors
