"""The shards of a checkpoint, and their index."""

from __future__ import annotations

import functools
import io
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch

from distctx._adapters import save_private
from distctx._adapters.dtensors import Box
from distctx._internal import nested
from distctx.checkpoint import files
from distctx.checkpoint.history import SHARDS, Damaged, Entry
from distctx.checkpoint.snapshot import Chunk
from distctx.checkpoint.storage import Storage
from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred

# The index of a checkpoint's shards, which any supported torch must be able to open.
#
# The file is a pickle of classes from `torch.distributed.checkpoint`, whose fields change between
# releases. So it is written in the oldest form, which all of them read, and it is read into plain
# records, so that it never matters which torch wrote it.


# From torch 2.15 a tensor's properties have a sixth field, which older releases refuse.
_PROPERTIES = 5
_RECORDS_FROM = ("torch.distributed.checkpoint.", "torch.serialization", "pathlib")


class ChunkPlace(NamedTuple):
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
    chunks: dict[Box, ChunkPlace]


def dump_index(
    tensors: Mapping[str, tuple[torch.Size, torch.dtype]], places: Iterable[ChunkPlace]
) -> bytes:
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


def load_index(content: bytes) -> dict[str, Stored]:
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
            chunks[box] = ChunkPlace(
                key, *box, where["relative_path"], where["offset"], where["length"]
            )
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


# The files of state that no one rank holds, in the format of `torch.distributed.checkpoint`.
#
# Each rank writes one file, of its chunks as `torch.save` gives them, and an index says where each
# chunk is. torch's own writer needs collective calls and a rename, so it can serve neither a
# background thread nor an object store. Its reader opens what is written here.


INDEX = f"{SHARDS}/.metadata"


def file_of(rank: int) -> str:
    """The name of a rank's file in the shards' folder."""
    return f"__{rank}_0.distcp"


def write_chunks(rank: int, chunks: Iterable[Chunk], file: BinaryIO) -> list[ChunkPlace]:
    """Write a rank's file."""
    places = []
    for key, box, data in chunks:
        start, data = file.tell(), data.cpu()
        is_view = data.untyped_storage().nbytes() != data.nbytes  # all its storage would be saved
        files.write(data.clone() if is_view else data, file)
        places.append(ChunkPlace(key, *box, file_of(rank), start, file.tell() - start))
    return places


class Files:
    """The files of one checkpoint's shards, some of which may be open already.

    One that is open need not be fetched again, and on a disk it outlasts pruning.
    """

    def __init__(self, storage: Storage, entry: Entry) -> None:
        self._storage, self._entry = storage, entry
        self._open: dict[str, BinaryIO] = {}

    def hold(self, name: str, file: BinaryIO) -> None:
        """From now on, read the manifest's file `name` from `file`, which the caller closes."""
        self._open[name] = file

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """See `Storage.read`."""
        if name not in self._open:
            return self._storage.read(self._entry.file(name), start, length)
        self._open[name].seek(start)
        return self._open[name].read(-1 if length is None else length)


def read(shards: Files, verify: bool = False) -> dict[str, Deferred]:
    """Each stored tensor by key. Asked for a box of itself, it reads just the chunks that overlap.

    Args:
        shards: The checkpoint's files.
        verify: Check each chunk by its own checksum, since the files have not been verified.
    """

    def read_chunk(place: ChunkPlace) -> torch.Tensor:
        data = io.BytesIO(shards.read(f"{SHARDS}/{place.file}", place.start, place.length))
        if verify and (not zipfile.is_zipfile(data) or zipfile.ZipFile(data).testzip()):
            raise Damaged(f"{place.key} has the wrong checksum")
        data.seek(0)
        chunk: torch.Tensor = torch.load(data, map_location="cpu", weights_only=True)
        return chunk

    def read_box(stored: Stored, box: Box) -> torch.Tensor:
        if box in stored.chunks and all(box.sizes):
            return read_chunk(stored.chunks[box])
        result = torch.empty(box.sizes, dtype=stored.dtype, device="cpu")
        for held, place in stored.chunks.items():
            if common := box.overlap(held):
                common.of(result, box).copy_(common.of(read_chunk(place), held))
        return result

    tensors = {}
    for key, stored in load_index(shards.read(INDEX)).items():
        part = functools.partial(read_box, stored)
        fetch = functools.partial(part, Box.whole(stored.shape))
        tensors[key] = Deferred(stored.shape, stored.dtype, fetch, part)
    return tensors


def put_in(
    state: Any,
    keys: Mapping[nested.Path, str],
    shards: Files,
    path: nested.Path = (),
    verify: bool = False,
) -> Any:
    """`state`, which is at `path` in the state file, with a reader for each sharded tensor."""
    if not keys:
        return state
    stored = read(shards, verify=verify)
    return nested.map_leaves(lambda p, leaf: stored[keys[p]] if p in keys else leaf, state, path)
