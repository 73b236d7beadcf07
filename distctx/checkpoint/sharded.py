"""Writing and reading sharded tensors, in the format of `torch.distributed.checkpoint`.

Each rank writes one file, which holds the `torch.save` of each of its chunks, and an index says
where each chunk is. torch's own writer needs collective calls and a rename, so it can serve neither
a background thread nor an object store. torch's reader can open what is written here.
"""

from __future__ import annotations

import functools
import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import torch

from distctx._adapters.dtensors import Box
from distctx._internal import nested, terminal
from distctx.checkpoint import files, index
from distctx.checkpoint.history import SHARDS, Damaged, Entry, Manifest
from distctx.checkpoint.index import ChunkPlace, StoredTensor
from distctx.checkpoint.storage import Storage
from distctx.training.state.deferred import Deferred


def write_chunks(seal: str, name: str, chunks: Iterable[torch.Tensor], file: BinaryIO) -> list[int]:
    """Write a rank's file. Return the offset of the first chunk, and the end offset of each."""
    file.write(_heading(seal, name))
    bounds = [file.tell()]
    for chunk in chunks:
        data = chunk.cpu()
        is_view = data.untyped_storage().nbytes() != data.nbytes  # all its storage would be saved
        files.write(data.clone() if is_view else data, file)
        bounds.append(file.tell())
    return bounds


def _heading(seal: str, name: str) -> bytes:
    return f"{seal} {name}\n".encode()


class ShardReader:
    """Reads the sharded tensors of one checkpoint.

    Args:
        storage: The directory that holds the checkpoint.
        entry: The checkpoint's folder.
        manifest: The checkpoint's manifest.
        verify: Verify each chunk as it is read. This is for files whose own checksums have not been
            verified.

    Attributes:
        index: The name of the index file that is read.
        open_files: Files that the caller has opened and will close, by their names in the manifest.
            Such a file is not fetched again, and on a disk it stays readable even if it is pruned.
    """

    def __init__(self, storage: Storage, entry: Entry, manifest: Manifest, verify: bool) -> None:
        self._storage, self._entry, self._seal, self._verify = storage, entry, manifest.seal, verify
        self.index = index.INDEX if index.INDEX in manifest.files else index.TORCH_INDEX
        self.open_files: dict[str, BinaryIO] = {}
        self._recognised: set[str] = set()

    def put_in(self, state: Any, keys: Mapping[nested.Path, str], path: nested.Path = ()) -> Any:
        """Return `state` with a `Deferred` in place of each sharded tensor.

        When a `Deferred` is asked for a box of its tensor, it reads only the chunks that overlap
        it.

        Args:
            state: The saved state, or a part of it.
            keys: For the path of each sharded tensor, its key in the index.
            path: Where `state` is within the entire saved state.
        """
        if not keys:
            return state
        load = index.load if self.index == index.INDEX else index.load_format_1
        tensors = {}
        for key, stored in load(self._read(self.index)).items():
            part = functools.partial(self._read_box, key, stored)
            fetch = functools.partial(part, Box.whole(stored.shape))
            tensors[key] = Deferred(stored.shape, stored.dtype, fetch, part)
        return nested.map_leaves(lambda p, v: tensors[keys[p]] if p in keys else v, state, path)

    def _read_box(self, key: str, stored: StoredTensor, box: Box) -> torch.Tensor:
        result = torch.empty(box.sizes, dtype=stored.dtype, device="cpu")
        for number, held in stored.overlapping(box):
            chunk = self._read_chunk(key, stored.place(number))
            if held == box:
                return chunk
            common = box.overlap(held)
            assert common
            common.of(result, box).copy_(common.of(chunk, held))
        return result

    def _read_chunk(self, key: str, place: ChunkPlace) -> torch.Tensor:
        name = f"{SHARDS}/{place.file}"
        if self._verify and self._seal and name not in self._recognised:
            heading = _heading(self._seal, name)
            if self._read(name, 0, len(heading)) != heading:
                raise Damaged(f"{name} is not this checkpoint's")
            self._recognised.add(name)
        data = io.BytesIO(self._read(name, place.start, place.length))
        terminal.note_transfer(place.length)
        if self._verify and (not zipfile.is_zipfile(data) or zipfile.ZipFile(data).testzip()):
            raise Damaged(f"{key} has the wrong checksum")
        data.seek(0)
        chunk: torch.Tensor = torch.load(data, map_location="cpu", weights_only=True)
        return chunk

    def _read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if name not in self.open_files:
            return self._storage.read(self._entry.file(name), start, length)
        self.open_files[name].seek(start)
        return self.open_files[name].read(-1 if length is None else length)
