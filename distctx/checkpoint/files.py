"""Writing and reading the files of `torch.save`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import copyreg
import functools
import io
import os
import pathlib
import pickle
import re
import secrets
import socket
import stat
import struct
import sys
import threading
import time
import types
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from distctx._adapters import dtensors, save_private, tracing
from distctx._adapters.dtensors import Box
from distctx._internal import nested, terminal
from distctx.checkpoint import locations
from distctx.checkpoint.history import STATE, Damaged
from distctx.checkpoint.locations import Location
from distctx.checkpoint.storage import PIECE, LocalStorage, Storage, without_passwords
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank
from distctx.errors import CheckpointError, DistctxError, UsageError
from distctx.health.rank.state import RankState
from distctx.health.recovery.interrupt import shielded
from distctx.training.state.deferred import Deferred
from distctx.transport.packing import raw_bytes, raw_view

# Writing one file whole or not at all, and reading one without running its code.


Options = Mapping[str, Any] | None
_HARMLESS = (
    *(bool, bytes, dict, float, frozenset, int, list, range, str, tuple),
    *(collections.defaultdict, collections.deque, types.SimpleNamespace),
    *(argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath),
)
#: The name of a temporary file. The groups are the host and the process that write it.
_PARTIAL = re.compile(r"\..+\.(?:([0-9a-f]{8})-([0-9]{1,9})-)?[0-9a-f]{8}\.partial")
#: Seconds after which one that is no longer written to is taken to have lost its writer.
_ABANDONED_AFTER = 3600
# torch's list of allowed classes belongs to the whole process.
_allowing = threading.Lock()


class MissingFile(CheckpointError, FileNotFoundError):
    """A file is absent. Callers may catch either of its base classes."""


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn whatever goes wrong into a `CheckpointError` that says what was being done."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DistctxError) and not isinstance(error, CheckpointError):
            raise
        text = (
            str(error)
            if isinstance(error, (CheckpointError, Damaged))
            else f"{type(error).__name__}: {error}"
        )
        kind = MissingFile if isinstance(error, FileNotFoundError) else CheckpointError
        raise kind(without_passwords(f"cannot {action}: {text.rstrip('.')}.")) from error


def _reduce_defaultdict(value: collections.defaultdict[Any, Any]) -> tuple[Any, ...]:
    """A lambda cannot be saved. The dict that is restored in place has its own again."""
    is_nameless = "<" in getattr(value.default_factory, "__qualname__", "")
    return collections.defaultdict, (None if is_nameless else value.default_factory, dict(value))


class _Pickler(pickle.Pickler):
    """Passes a container's items to its constructor, as torch's safe loading cannot add them."""

    dispatch_table = collections.ChainMap[Any, Any](
        {
            collections.deque: lambda value: (collections.deque, (list(value), value.maxlen)),
            collections.defaultdict: _reduce_defaultdict,
        },
        copyreg.dispatch_table,
    )


_PICKLE = types.SimpleNamespace(__name__=pickle.__name__, Pickler=_Pickler)


#: A container with this many items is worth a try at `packed`.
_LONG = 1000


class Packed:
    """A long container without tensors, such as a list of losses, as one leaf of a state.

    A save walks its state several times in Python, which takes seconds for such a list. One
    pickling in C both copies it and gives bytes that the ranks can compare.

    Attributes:
        data: The pickle.
        is_builtin: Whether it is made of Python's basic types alone, and so is known to load.
    """

    def __init__(self, container: Any) -> None:
        others: set[type] = set()

        class Pickler(_Pickler):
            def reducer_override(self, value: Any) -> Any:  # not called for the basic types
                if isinstance(value, (torch.Tensor, Deferred)):
                    raise pickle.PicklingError
                others.add(type(value))
                return NotImplemented

        file = io.BytesIO()
        pickler = Pickler(file)
        pickler.fast = True  # no memo, which would tell equal strings from identical ones
        pickler.dump(container)
        self.data, self.is_builtin = file.getvalue(), not others


def packed(value: Any) -> Any:
    """`value`, with each long container that has no tensor in it as a `Packed`."""
    if isinstance(value, (list, tuple, dict, collections.deque)) and len(value) >= _LONG:
        # What is wrong with an item that cannot be pickled is reported when it is written.
        with contextlib.suppress(Exception):
            return Packed(value)
    pairs = [(child, packed(child)) for _, child in nested.children(value) or ()]
    return value if all(a is b for a, b in pairs) else nested.remake(value, [b for _, b in pairs])


def unpacked(value: Any) -> Any:
    """The inverse of `packed`."""
    return nested.map_leaves(lambda _, v: pickle.loads(v.data) if type(v) is Packed else v, value)


def write(obj: object, file: BinaryIO) -> None:
    """`torch.save`, raising the file's own error if writing fails."""
    try:
        torch.save(obj, file, pickle_module=_PICKLE)
    except RuntimeError as error:
        # torch hides the file's error, such as a full disk, behind one of its own.
        cause = error.__context__
        while isinstance(cause, RuntimeError):
            cause = cause.__context__
        if isinstance(cause, (OSError, DistctxError)):
            raise cause from None
        raise


@shielded
def save(obj: object, location: Location, options: Options, state: RankState | None) -> None:
    """`ctx.save` on the leader. A failure of the job calls it off, as the values may be wrong."""

    def produce(file: BinaryIO) -> None:
        write(obj, file)
        if state:
            state.failure.check()

    with tracing.named_range("save"), reporting(f"save {location}"), terminal.progress("saving"):
        write_whole(location, options, state, produce)


def write_whole(
    location: Location,
    options: Options,
    state: RankState | None,
    produce: Callable[[BinaryIO], None],
) -> None:
    """Make a file of what `produce` writes. If that raises, any old file stays as it was."""
    if path := locations.local_path(location):
        _replace(Path(os.path.realpath(path)), produce)
    else:
        folder, name = locations.split(location)
        storage_at(folder, options, state).write(name, produce, lambda: None)


def refuse_shards(obj: object) -> None:
    """The leader alone would write one shard of a DTensor, under the whole tensor's shape."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    for path, leaf in nested.leaves(obj):
        tensors = leaf.parameters() if isinstance(leaf, torch.nn.Module) else [leaf]
        if any(map(dtensors.is_split, tensors)):
            raise UsageError(
                f"ctx.save got a sharded tensor at {'/'.join(map(str, path)) or 'the top'}, of "
                "which the leader has only a part. Save engine.full_state_dict(), or each "
                "tensor's .full_tensor(), or use ctx.checkpoints."
            )


def _replace(target: Path, produce: Callable[[BinaryIO], None]) -> None:
    """Write through a temporary file, so that the old one stays whole until the new one is."""
    if target.exists() and not target.is_file():  # a directory, or a device such as /dev/null
        with target.open("wb") as file:
            produce(file)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_partials(target.parent)
    writer = f"{_host_tag()}-{os.getpid()}-{secrets.token_hex(4)}"
    partial = target.with_name(f".{target.name[:100]}.{writer}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                with contextlib.suppress(OSError):  # a mounted bucket has no modes
                    os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            produce(file)
            file.flush()
            os.fsync(file.fileno())
        LocalStorage(target.parent).move(partial.name, target.name)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned_partials(folder: Path) -> None:
    """Remove the temporary files of saves that were killed. Of another host's, only age tells."""
    for path in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):
            if found := _PARTIAL.fullmatch(path.name):
                is_old = time.time() - path.stat().st_mtime > _ABANDONED_AFTER
                if not _is_running(int(found[2])) if found[1] == _host_tag() else is_old:
                    path.unlink()


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _host_tag() -> str:
    """Containers can share a host's name, and still number their processes apart."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


@contextlib.contextmanager
def allowing_plain_data(source: Path | BinaryIO) -> Iterator[None]:
    """Let torch's safe loading take a few harmless classes, and name any others in `source`."""
    with _allowing:
        allowed = torch.serialization.get_safe_globals()
        extra = [
            each for each in (*_HARMLESS, *save_private.numpy_globals()) if each not in allowed
        ]
        with torch.serialization.safe_globals(extra):
            try:
                yield
            except pickle.UnpicklingError as error:
                if not zipfile.is_zipfile(source):
                    raise
                if not isinstance(source, Path):
                    source.seek(0)
                refused = torch.serialization.get_unsafe_globals_in_checkpoint(source)
                raise CheckpointError(
                    f"it holds {', '.join(sorted(refused)) or 'an object that torch refuses'}, and "
                    "loading that could run code. Store plain data, or allow the class with "
                    "torch.serialization.add_safe_globals"
                ) from (None if refused else error)


def load(source: Path | BinaryIO, **options: Any) -> Any:
    """`torch.load` of plain data only."""
    with allowing_plain_data(source):
        return torch.load(source, **{"weights_only": True, **options})


def as_bytes(value: Any) -> torch.Tensor:
    """What `write` makes of `value`, as a tensor that another file can hold."""
    file = io.BytesIO()
    write(value, file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def from_bytes(data: torch.Tensor) -> Any:
    """The inverse of `as_bytes`, with all tensors on the CPU."""
    return load(io.BytesIO(raw_bytes(data)), map_location="cpu")


def check_loadable(content: Any) -> None:
    """Refuse now what `load` would refuse later. Plain tensors are known to load."""
    skeleton = io.BytesIO()
    plain = (torch.Tensor, torch.nn.Parameter)

    def unless_known(path: nested.Path, leaf: Any) -> Any:
        return None if type(leaf) in plain or (type(leaf) is Packed and leaf.is_builtin) else leaf

    write(unpacked(nested.map_leaves(unless_known, content)), skeleton)
    skeleton.seek(0)
    load(skeleton, map_location="cpu")


def load_everywhere(
    group: Group, reader: int, location: Location, options: Options, torch_options: dict[str, Any]
) -> Any:
    """`ctx.load`, with the rank `reader` reading the file."""

    def on_own_device(storage: Any, location: str) -> Any:
        stays = location == "cpu" or group.device.type == "cpu"
        return storage if stays else storage.to(device=group.device)

    def read() -> Any:
        source: Path | BinaryIO | None = locations.local_path(location)
        if source is None:
            folder, name = locations.split(location)
            source, _ = storage_at(folder, options, group.state).fetch(name)
        return load(source, **{"map_location": on_own_device, **torch_options})

    with reporting(f"load {location}"):
        return from_rank(group, reader, "load()", read)


def storage_at(folder: Location, options: Options, state: RankState | None) -> Storage:
    """The storage of a folder, whose requests end when the job of the rank `state` fails."""
    if state is None:
        return locations.open_storage(folder, options)
    return locations.open_storage(folder, options, lambda: state.timeouts, state.failure.check)


# Reading a checkpoint's state file, or only some of its tensors, wherever that file is.
#
# `torch.save` writes a zip archive of one pickle and a record for each tensor's data. `torch.load`
# reads every record, unless it can map a local file. Here the pickle is loaded over memory that is
# not yet filled, which costs nothing, and a record is read when its tensor is asked for.


# The fixed part of the header before a record ends with the lengths of the two that follow it.
_HEADER = struct.Struct("<26xHH")


class Archive:
    """An open state file.

    Args:
        file: The file.
        verify: Check a record's checksum even if only a part of it is asked for, since the file
            has not been verified whole.

    Attributes:
        content: What was saved. Its tensors have no values until they go through `load`.
    """

    def __init__(self, file: BinaryIO, verify: bool = False) -> None:
        self._file, self._verify = file, verify
        self._verified: set[str] = set()
        self._memory: dict[str, torch.Tensor] = {}
        self._filled: set[str] = set()
        try:
            self._zip = zipfile.ZipFile(file)
            self._folder = self._zip.namelist()[0].partition("/")[0]
            pickled = self._zip.read(f"{self._folder}/data.pkl")
        except (zipfile.BadZipFile, LookupError) as error:
            raise Damaged(f"{STATE} cannot be read ({error})") from None
        with allowing_plain_data(file):
            self.content = save_private.unpickle_saved(pickled, self._memory_for)
        if "ranks" not in self.content:  # with its own index lost, an archive inside it was found
            raise Damaged(f"{STATE} has lost its index")
        self._records = {memory.data_ptr(): record for record, memory in self._memory.items()}

    def load(self, part: Any, defers: Callable[[nested.Path], bool] = lambda path: False) -> Any:
        """A part of `content` with its values, less the tensors that `defers` puts off."""
        deferred: dict[object, Deferred] = {}

        def convert(path: nested.Path, leaf: Any) -> Any:
            is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
            # Such a tensor's values are not simply the bytes in its record.
            is_encoded = is_plain and (leaf.is_quantized or leaf.is_neg() or leaf.is_conj())
            if not (is_plain and leaf.dim() and not is_encoded and defers(path)):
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

    def _read_record(self, record: str, memory: torch.Tensor | None) -> None:
        """The archive checks the record's own checksum, which with no `memory` is the purpose."""
        try:
            with self._zip.open(f"{self._folder}/data/{record}") as source:
                for start in range(0, len(self._memory[record]), PIECE):
                    piece = source.read(PIECE)
                    terminal.note_transfer(len(piece))
                    if memory is not None:
                        raw_view(memory).cast("B")[start : start + PIECE] = piece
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
            if self._verify and record not in self._verified:
                self._read_record(record, None)
                self._verified.add(record)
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
