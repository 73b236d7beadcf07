"""Writing and reading files in the format of `torch.save`."""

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

# Writing a file atomically, and reading one without running code from it.


Options = Mapping[str, Any] | None
_HARMLESS = (
    *(bool, bytes, dict, float, frozenset, int, list, range, str, tuple),
    *(collections.defaultdict, collections.deque, types.SimpleNamespace),
    *(argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath),
)
#: The name of a temporary file. The groups are the host and the process that write it.
_PARTIAL = re.compile(r"\..+\.(?:([0-9a-f]{8})-([0-9]{1,9})-)?[0-9a-f]{8}\.partial")
#: Seconds without a write after which a temporary file of another host counts as abandoned.
_ABANDONED_AFTER = 3600
# Guards torch's list of allowed classes, which all threads of the process share.
_allowing = threading.Lock()


class MissingFile(CheckpointError, FileNotFoundError):
    """A file does not exist. Callers can catch either of the base classes."""


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn an error into a `CheckpointError` whose message begins with "cannot `action`".

    The other errors of distctx, such as the failure of a rank, pass through unchanged.
    """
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
    """Drop a factory that cannot be pickled, such as a lambda.

    A dict that is restored in place keeps its own factory.
    """
    is_nameless = "<" in getattr(value.default_factory, "__qualname__", "")
    return collections.defaultdict, (None if is_nameless else value.default_factory, dict(value))


class _Pickler(pickle.Pickler):
    """Pickles a container as a call of its constructor, since `weights_only` cannot add items."""

    dispatch_table = collections.ChainMap[Any, Any](
        {
            collections.deque: lambda value: (collections.deque, (list(value), value.maxlen)),
            collections.defaultdict: _reduce_defaultdict,
        },
        copyreg.dispatch_table,
    )


_PICKLE = types.SimpleNamespace(__name__=pickle.__name__, Pickler=_Pickler)


#: `packed` tries to pack a container that has at least this many items.
_LONG = 1000


class Packed:
    """A long container without tensors, such as a list of losses, as a single leaf of a state.

    A save walks its state several times in Python, which takes seconds for such a list. Pickling
    the list once, in C, both copies it and gives bytes that the ranks can compare.

    Attributes:
        data: The pickle.
        is_builtin: Whether the container holds only Python's basic types, and so is known to load.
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
    """Replace each long container in `value` that holds no tensor with a `Packed`."""
    if isinstance(value, (list, tuple, dict, collections.deque)) and len(value) >= _LONG:
        # An item that cannot be pickled is reported later, when the state is written.
        with contextlib.suppress(Exception):
            return Packed(value)
    pairs = [(child, packed(child)) for _, child in nested.children(value) or ()]
    return value if all(a is b for a, b in pairs) else nested.remake(value, [b for _, b in pairs])


def unpacked(value: Any) -> Any:
    """The inverse of `packed`."""
    return nested.map_leaves(lambda _, v: pickle.loads(v.data) if type(v) is Packed else v, value)


def write(obj: object, file: BinaryIO) -> None:
    """Call `torch.save`, and raise the file's own error if writing fails."""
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
    """The leader's part of `ctx.save`.

    If the job fails during the save, the file is not replaced, because the values may be wrong.
    """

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
    """Write a file atomically. If `produce` raises, any existing file is left unchanged."""
    if path := locations.local_path(location):
        _replace(Path(os.path.realpath(path)), produce)
    else:
        folder, name = locations.split(location)
        storage_at(folder, options, state).write(name, produce, lambda: None)


def refuse_shards(obj: object) -> None:
    """Raise `UsageError` if `obj` holds a sharded DTensor.

    The leader would write only its own shard, labelled with the shape of the full tensor.
    """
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
    """Write through a temporary file, so that the old file stays until the new one is complete."""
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
    """Remove the temporary files of saves that were killed.

    A file of this host is removed if its process has gone, and one of another host once it is old.
    """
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
    """Identify this host and PID namespace. Containers can share a host name but not their PIDs."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


@contextlib.contextmanager
def allowing_plain_data(source: Path | BinaryIO) -> Iterator[None]:
    """Let `weights_only` loading accept a few harmless classes, and name any others in `source`."""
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
                    "loading that could run code. Save plain data, or allow the class with "
                    "torch.serialization.add_safe_globals"
                ) from (None if refused else error)


def load(source: Path | BinaryIO, **options: Any) -> Any:
    """Call `torch.load`, by default accepting only tensors and plain data."""
    with allowing_plain_data(source):
        return torch.load(source, **{"weights_only": True, **options})


def as_bytes(value: Any) -> torch.Tensor:
    """Serialize `value` with `write`, into a byte tensor that another file can hold."""
    file = io.BytesIO()
    write(value, file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def from_bytes(data: torch.Tensor) -> Any:
    """The inverse of `as_bytes`, with all tensors on the CPU."""
    return load(io.BytesIO(raw_bytes(data)), map_location="cpu")


def check_loadable(content: Any) -> None:
    """Raise at save time for anything that `load` would refuse. Plain tensors are skipped."""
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
    """Open the storage of a folder. If `state` is given, requests stop when its job fails."""
    if state is None:
        return locations.open_storage(folder, options)
    return locations.open_storage(folder, options, lambda: state.timeouts, state.failure.check)


# Reading a checkpoint's state file, or only some of its tensors, wherever that file is.
#
# `torch.save` writes a zip archive of one pickle and a record for each tensor's data. `torch.load`
# reads every record, unless it can map a local file. Here the pickle is loaded with uninitialized
# memory for its tensors, which costs nothing, and a record is read when its tensor is asked for.


# A record's zip header. It ends with the lengths of the name and the extra field that follow it.
_HEADER = struct.Struct("<26xHH")


class StateFile:
    """An open state file, whose tensors are read only when they are asked for.

    Args:
        file: The file.
        verify: Verify a record's checksum even when only a part of the record is read. This is for
            a file whose own checksum has not been verified.

    Attributes:
        content: What was saved. Its tensors are uninitialized until they are passed to `load`.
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
        if "ranks" not in self.content:  # zipfile has found an archive nested in this one
            raise Damaged(f"{STATE} has lost its index")
        self._records = {memory.data_ptr(): record for record, memory in self._memory.items()}

    def load(self, part: Any, defers: Callable[[nested.Path], bool] = lambda path: False) -> Any:
        """Read the tensors in `part`, which is any part of `content`, and return it.

        A plain tensor for whose path `defers` is true is not read, but replaced with a `Deferred`.
        """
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
        """Read the data of every tensor in `value`, including those inside other objects."""
        for address in _storages_in(value):
            if address and (record := self._records.get(address)) and record not in self._filled:
                self._filled.add(record)
                self._read_record(record, self._memory[record])

    def _read_record(self, record: str, memory: torch.Tensor | None) -> None:
        """Read a record into `memory`, if given. Either way `zipfile` verifies its checksum."""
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
    """The address of the storage of each tensor that pickling finds in `value`."""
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
