"""Reading a checkpoint's state file, or only some of its tensors, wherever that file is.

`torch.save` writes a zip archive of one pickle and a record for each tensor's data. `torch.load`
reads every record, unless it can map a local file. Here the pickle is loaded over memory that is
not yet filled, which costs nothing, and a record is read when its tensor is asked for.
"""

from __future__ import annotations

import functools
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import torch

from distctx._adapters import save_private
from distctx._adapters.dtensors import Box
from distctx._internal import nested
from distctx.checkpoint import files
from distctx.checkpoint.manifest import STATE, Damaged
from distctx.checkpoint.storage import PIECE
from distctx.training.state.deferred import Deferred
from distctx.transport.packing import raw_view

# The fixed part of the header before a record ends with the lengths of the two that follow it.
_HEADER = struct.Struct("<26xHH")


class Archive:
    """An open state file.

    Attributes:
        content: What was saved. Its tensors have no values until they go through `load`.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._memory: dict[str, torch.Tensor] = {}
        self._filled: set[str] = set()
        try:
            self._zip = zipfile.ZipFile(file)
            self._folder = self._zip.namelist()[0].partition("/")[0]
            pickled = self._zip.read(f"{self._folder}/data.pkl")
        except (zipfile.BadZipFile, LookupError) as error:
            raise Damaged(f"{STATE} cannot be read ({error})") from None
        with files.allowing_plain_data(file):
            self.content = save_private.unpickle_saved(pickled, self._memory_for)
        if "ranks" not in self.content:  # with its own index lost, an archive inside it was found
            raise Damaged(f"{STATE} has lost its index")
        self._records = {memory.data_ptr(): record for record, memory in self._memory.items()}

    def load(self, part: Any, defers: Callable[[nested.Path], bool] = lambda path: False) -> Any:
        """A part of `content` with its values, less the tensors that `defers` puts off."""
        deferred: dict[object, Deferred] = {}

        def convert(path: nested.Path, leaf: Any) -> Any:
            is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
            if not (is_plain and leaf.dim() and not leaf.is_quantized and defers(path)):
                self._fill(leaf)
                return leaf
            read = functools.partial(self._read_box, leaf)
            fetch = functools.partial(read, Box.whole(leaf.shape))
            tie = (leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype)
            return deferred.setdefault(tie, Deferred(leaf.shape, leaf.dtype, fetch, read))

        return nested.map_leaves(convert, part)

    def _memory_for(self, record: str, size: int) -> torch.Tensor:
        if record not in self._memory:
            self._memory[record] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._memory[record]

    def _fill(self, value: Any) -> None:
        """Read the data of every tensor that is anywhere in `value`, as pickling finds them."""
        for address in _storages_in(value):
            if address and (record := self._records.get(address)) and record not in self._filled:
                self._filled.add(record)
                self._read_record(record, self._memory[record])

    def _read_record(self, record: str, memory: torch.Tensor) -> None:
        """The archive checks the record's own checksum."""
        target = raw_view(memory).cast("B")
        try:
            with self._zip.open(f"{self._folder}/data/{record}") as source:
                for start in range(0, len(target), PIECE):
                    target[start : start + PIECE] = source.read(PIECE)
        except (zipfile.BadZipFile, ValueError) as error:
            raise Damaged(f"{STATE} cannot be read ({error})") from None

    def _read_box(self, tensor: torch.Tensor, box: Box) -> torch.Tensor:
        if not all(box.sizes):
            return tensor.new_empty(box.sizes)
        record = self._records[tensor.untyped_storage().data_ptr()]
        view, size = box.of(tensor), tensor.element_size()
        span = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
        memory = torch.empty(span * size, dtype=torch.uint8, device="cpu")
        if len(memory) == len(self._memory[record]):
            self._read_record(record, memory)
        else:
            header = self._zip.getinfo(f"{self._folder}/data/{record}").header_offset
            self._file.seek(header)
            start = header + _HEADER.size + sum(_HEADER.unpack(self._file.read(_HEADER.size)))
            self._file.seek(start + int(view.storage_offset()) * size)
            self._file.readinto(raw_view(memory))  # type: ignore[attr-defined]
        return memory.view(tensor.dtype).as_strided(view.shape, view.stride())


def _storages_in(value: Any) -> set[int]:
    """The address of each tensor's memory."""
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
        return {value.untyped_storage().data_ptr()}  # the usual case, which needs no search
    found = set()

    class Finder(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not torch.is_storage(obj):
                return None
            found.add(save_private.address_of(obj))
            return 0

    if not isinstance(value, (int, float, str, bytes, type(None))):
        Finder(io.BytesIO()).dump(value)
    return found
