"""Writing a safetensors file one tensor at a time.

The library's own functions need all of a file's tensors in memory, and a local path or else a
second copy of them. The format is a JSON header with each tensor's place, and then their bytes.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred
from distctx.transport.packing import raw_view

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


def write(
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
