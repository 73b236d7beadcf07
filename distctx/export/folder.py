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

from distctx.checkpoint.storage import Storage
from distctx.checkpoint.weights import progress_bar
from distctx.errors import CheckpointError, UsageError
from distctx.training.state.deferred import Deferred
from distctx.training.state.named_state import once_for_tied
from distctx.transport.packing import raw_view

# Writing a safetensors file one tensor at a time.
#
# The library's own functions need all of a file's tensors in memory, and a local path or else a
# second copy of them. The format is a JSON header with each tensor's place, and then their bytes.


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
    """Fetch and write each of `tensors`, and tell `progress` its size in bytes."""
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
        values = tensors[name].fetch().detach().to("cpu", tensors[name].dtype).contiguous()
        if values.numel():
            file.write(raw_view(values).cast("B"))
        progress(values.nbytes)
        del values  # before the next is fetched


# Putting an export's files into a folder, in place of an earlier export's.


#: By its name within the folder, a function that writes each file.
Files = dict[str, Callable[[BinaryIO], object]]

_SINGLE, _INDEX, _ADAPTER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
)
#: The files by which a loader finds weights. Without one of these, a folder loads nothing.
_ENTRY_POINTS = (_SINGLE, _INDEX, _ADAPTER)
_SHARD = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_STAGED = re.compile(r"\.distctx-export-[0-9a-f]+-[0-9]+")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS.update({f"{letter}I": 1024**power for power, letter in enumerate("KMGT", 1)})


def parse_size(size: int | str) -> int:
    """A number of bytes, from an int or from a text such as "5GB" or "500MiB"."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]I?|)B?", str(size).strip().upper())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise UsageError(f"{size!r} is no size for a file. Give bytes, or a text such as '5GB'.")
    return count


def as_deferred(weights: Mapping[str, Any], dtype: torch.dtype | None) -> dict[str, Deferred]:
    """Each of `weights` as it is to be written, with floats in `dtype`. Tied ones stay one."""

    def convert(name: str, value: Any) -> Deferred:
        if not isinstance(value, (torch.Tensor, Deferred)):
            raise CheckpointError(f"{name} is no tensor, which safetensors needs. Save a .pt file")
        fetch = value.fetch if isinstance(value, Deferred) else value.detach
        wanted = dtype if dtype and value.dtype.is_floating_point else value.dtype
        return Deferred(value.shape, wanted, fetch)

    return once_for_tied(convert, weights)


def without_ties(tensors: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """A tied tensor under its first name alone, since the format cannot tie."""
    first_names: dict[int, str] = {}
    return {n: each for n, each in tensors.items() if first_names.setdefault(id(each), n) == n}


@contextlib.contextmanager
def weight_files(tensors: Mapping[str, Deferred], max_size: int) -> Iterator[Files]:
    """Yield the files for `tensors`, named as transformers does, whose writing shows progress."""
    shards: list[dict[str, Deferred]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_size:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = tensor, size + tensor.nbytes
    count, total = len(shards), sum(tensor.nbytes for tensor in tensors.values())
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    by_file = dict(zip(names if count > 1 else [_SINGLE], shards, strict=True))
    with progress_bar(total) as progress:
        files: Files = {
            name: functools.partial(write_safetensors, shard, progress=progress.update)
            for name, shard in by_file.items()
        }
        if count > 1:
            places = {key: name for name, shard in by_file.items() for key in shard}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            files[_INDEX] = lambda file: file.write(json.dumps(index, indent=2).encode())
        yield files


def publish(storage: Storage, files: Files, is_base: bool = False) -> None:
    """Write `files`, and remove the weights of an earlier export. All else in the folder stays.

    They are first written under other names, so that an error leaves the earlier export whole.
    Its entry points then go before anything else changes, and the new ones come last. So whenever
    this is cut short, the folder loads as one export or not at all.

    Args:
        storage: The folder.
        files: What to write.
        is_base: Whether they are an adapter of the model that the folder holds.
    """
    before, token = storage.names(), secrets.token_hex(4)
    is_adapter = not {_SINGLE, _INDEX} & files.keys()
    if is_adapter and not is_base and {_SINGLE, _INDEX} & set(before):
        raise CheckpointError(
            "it holds a whole model, which a loader would take for this adapter's base. Export the "
            "adapter to another folder"
        )
    for name in filter(_STAGED.fullmatch, before):  # of an export that was killed
        storage.remove(name)
    staged = {name: f".distctx-export-{token}-{index}" for index, name in enumerate(files)}
    try:
        for name, produce in files.items():
            storage.write(staged[name], produce, lambda: None)
    except BaseException as error:
        for name in () if isinstance(error, ConnectionError) else staged.values():
            with contextlib.suppress(OSError, CheckpointError):
                storage.remove(name)
        raise
    earlier = [name for name in before if name in (_ADAPTER, "adapter_model.safetensors")]
    if not is_adapter:
        earlier += [name for name in before if name in (_SINGLE, _INDEX) or _SHARD.fullmatch(name)]
    for name in sorted(earlier, key=lambda name: name not in _ENTRY_POINTS):
        storage.remove(name)
    for name in sorted(files, key=lambda name: name in _ENTRY_POINTS):
        storage.move(staged[name], name)
