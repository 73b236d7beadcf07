"""The files of state that no one rank holds, in the format of `torch.distributed.checkpoint`.

Each rank writes one file, of its chunks as `torch.save` gives them, and an index says where each
chunk is. torch's own writer needs collective calls and a rename, so it can serve neither a
background thread nor an object store. Its reader opens what is written here.
"""

from __future__ import annotations

import functools
import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import torch

from distctx._adapters.dtensors import Box
from distctx._internal import nested
from distctx.checkpoint import files, shard_index
from distctx.checkpoint.history import Entry
from distctx.checkpoint.manifest import SHARDS, Damaged
from distctx.checkpoint.shard_index import Place, Stored
from distctx.checkpoint.snapshot import Chunk
from distctx.checkpoint.storage import Storage
from distctx.training.state.deferred import Deferred

INDEX = f"{SHARDS}/.metadata"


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

    def read_chunk(place: Place) -> torch.Tensor:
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
    for key, stored in shard_index.loads(shards.read(INDEX)).items():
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
