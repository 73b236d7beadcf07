"""Writing the files of an export."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import torch

from distctx._adapters import opaque
from distctx._internal import terminal
from distctx.checkpoint.storage import Storage
from distctx.errors import CheckpointError, UsageError
from distctx.training.state.conventions import DtypeOf, cast
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied
from distctx.transport.packing import raw_view

# Writing a safetensors file one tensor at a time.
#
# The safetensors library needs all of a file's tensors in memory. It also needs a local path, or
# else makes a second copy of them. The format is simple: a JSON header with each tensor's offsets,
# followed by the tensors' bytes.


_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_safetensors(
    tensors: Mapping[str, Deferred], file: BinaryIO, progress: Callable[[int], object]
) -> None:
    """Fetch and write each of `tensors`, and call `progress` with its size in bytes."""
    # The widest elements come first, so that a reader who maps the file finds each one aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if (dtype := _DTYPES.get(str(tensor.dtype).removeprefix("torch."))) is None:
            raise CheckpointError(f"{name} is {tensor.dtype}, which safetensors cannot hold")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in names:
        values = tensors[name].fetch()
        if opaque.is_wrapper(values):
            raise CheckpointError(
                f"{name} is a {type(values).__name__}, which safetensors cannot hold. Save "
                "engine.full_state_dict() with ctx.save, or export to a .pt file"
            )
        if (values.shape, values.dtype) != (tensors[name].shape, tensors[name].dtype):
            raise CheckpointError(f"{name} has changed its shape or dtype during the export")
        if values.numel():
            file.write(raw_view(values).cast("B"))
        progress(values.nbytes)
        del values  # before the next is fetched


# Putting an export's files into a folder, in place of an earlier export's.


#: A function that writes each file, by the file's name within the folder.
Files = dict[str, Callable[[BinaryIO], object]]

_ADAPTER, _ADAPTERS_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
#: A file of weights, one of its shards, or their index. The group captures their common stem.
_WEIGHTS = re.compile(r"(.+?)(?:-[0-9]{5}-of-[0-9]{5})?\.safetensors(?:\.index\.json)?")
_SHARD = re.compile(r".+-[0-9]{5}-of-[0-9]{5}\.safetensors")
_STAGED = re.compile(r"\.distctx-export-[0-9a-f]+-[0-9-]+(\.safetensors)?")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS.update({f"{letter}I": 1024**power for power, letter in enumerate("KMGT", 1)})


def parse_size(size: int | str) -> int:
    """A number of bytes, from an int or from a string such as "5GB" or "500MiB"."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]I?|)B?", str(size).strip().upper())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise UsageError(
            f"{size!r} is not a valid size for a file. Pass a number of bytes, or a string such as "
            "'5GB'."
        )
    return count


def as_deferred(weights: Mapping[str, Any], dtype_of: DtypeOf) -> dict[str, Deferred]:
    """Wrap each weight so that fetching it gathers and casts it. Tied weights stay one object."""

    def convert(name: str, value: Any) -> Deferred:
        if not isinstance(value, (torch.Tensor, Deferred)):
            raise CheckpointError(
                f"{name} is not a tensor, and safetensors can hold only tensors. Save a .pt file "
                "instead"
            )
        dtype = dtype_of(name, value.dtype)
        return Deferred(value.shape, dtype, lambda: cast(name, whole(value).detach(), dtype))

    return once_for_tied(convert, weights)


def without_ties(tensors: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """Keep only the first name of each tied tensor, because safetensors cannot store ties."""
    first_names: dict[int, str] = {}
    return {n: each for n, each in tensors.items() if first_names.setdefault(id(each), n) == n}


@contextlib.contextmanager
def weight_files(
    tensors: Mapping[str, Deferred], max_size: float, stem: str = "model"
) -> Iterator[Files]:
    """Split `tensors` into files that are named as transformers names them, and yield those.

    Writing the files inside this context advances a progress bar.
    """
    shards: list[dict[str, Deferred]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_size:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = tensor, size + tensor.nbytes
    count, total = len(shards), sum(tensor.nbytes for tensor in tensors.values())
    names = [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    by_file = dict(zip(names if count > 1 else [f"{stem}.safetensors"], shards, strict=True))
    with terminal.progress("exporting", total) as advance:
        files: Files = {
            name: functools.partial(write_safetensors, shard, progress=advance)
            for name, shard in by_file.items()
        }
        if count > 1:
            places = {key: name for name, shard in by_file.items() for key in shard}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            text = json.dumps(index, indent=2).encode()
            files[f"{stem}.safetensors.index.json"] = lambda file: file.write(text)
        yield files


def publish(
    storage: Storage, files: Files, is_base: bool = False, check: Callable[[], None] = lambda: None
) -> None:
    """Write `files`, and remove the weights of an earlier export. Other files are left alone.

    The files are first written under temporary names, so that an error leaves the earlier export
    intact. Renaming the file by which a loader finds the weights then replaces all of them at once.
    So wherever this is interrupted, the folder loads either as the earlier export or as this one.

    Args:
        storage: The folder.
        files: The files to write.
        is_base: Whether the folder holds the base model of the adapter that is being exported.
        check: Called after the files are written, and before they replace the earlier export.
    """
    before, token = storage.names(), secrets.token_hex(4)
    stems = set(map(_stem_of, files)) - {None}
    is_adapter = any(name.endswith(_ADAPTER) for name in files)
    if is_adapter and not is_base and "model" in map(_stem_of, before):
        raise CheckpointError(
            "it holds a full model, which a loader would take for this adapter's base. Export the "
            "adapter to another folder"
        )
    left_over = list(filter(_STAGED.fullmatch, before))  # by an export that was killed
    in_use = b"".join(storage.read(name) for name in before if left_over and _is_index(name))
    for name in (name for name in left_over if name.encode() not in in_use):
        storage.remove(name)
    staged = {
        name: f".distctx-export-{token}-{number}{'.safetensors' if _SHARD.fullmatch(name) else ''}"
        for number, name in enumerate(files)
    }
    try:
        for name, produce in files.items():
            storage.write(staged[name], produce, lambda: None)
        check()
    except BaseException as error:
        for name in () if isinstance(error, ConnectionError) else staged.values():
            with contextlib.suppress(OSError, CheckpointError):
                storage.remove(name)
        raise
    _put_in_place(storage, staged, set(before))
    earlier = [n for n in before if n in (_ADAPTER, _ADAPTERS_WEIGHTS) or _stem_of(n) in stems]
    for name in [*sorted(earlier, key=_is_entry_point, reverse=True), *left_over]:
        if name not in files:
            storage.remove(name)


def _put_in_place(storage: Storage, staged: Mapping[str, str], before: set[str]) -> None:
    """Rename the staged files: first the shards, then the small files, and last the entry points.

    If shards have the same names as an earlier export's, they cannot replace those all at once. So
    an interim index first lists them under their staged names, until they have been copied to their
    final names.
    """
    taken = {name: staged[name] for name in staged if _SHARD.fullmatch(name) and name in before}
    indexes = [name for name in staged if _is_index(name) and taken]
    order = sorted(staged, key=lambda name: (_is_entry_point(name), not _SHARD.fullmatch(name)))
    for name in (name for name in order if name not in taken):
        source = staged[name]
        if name in indexes:
            index = json.loads(storage.read(source))
            index["weight_map"] = {k: taken.get(v, v) for k, v in index["weight_map"].items()}
            storage.create(source := f"{source}-0", json.dumps(index).encode())
        storage.move(source, name)
    for name, source in taken.items():
        storage.copy(source, name)
    for name in indexes:
        storage.move(staged[name], name)
    for source in taken.values():
        storage.remove(source)


def _is_index(name: str) -> bool:
    return name.endswith(".safetensors.index.json")


def _stem_of(name: str) -> str | None:
    found = _WEIGHTS.fullmatch(name)
    return found[1] if found else None


def _is_entry_point(name: str) -> bool:
    """Whether a loader finds weights by this file. Without any of these, a folder loads nothing."""
    is_weights = _stem_of(name) and name != _ADAPTERS_WEIGHTS and not _SHARD.fullmatch(name)
    return bool(is_weights or name == _ADAPTER)
