"""The private names behind the files of `torch.save` and `torch.distributed.checkpoint`."""

from __future__ import annotations

import importlib
import io
from collections.abc import Callable
from typing import Any

import torch

from distctx._adapters.versions import require, require_in_source


def dcp_storage_info() -> Any:
    """Return the class with which a distributed checkpoint locates a chunk in its files."""
    require("torch.distributed.checkpoint.filesystem:_StorageInfo")
    return importlib.import_module("torch.distributed.checkpoint.filesystem")._StorageInfo


def unpickle_saved(data: bytes, memory_for: Callable[[str, int], torch.Tensor]) -> Any:
    """Load the pickle of a `torch.save` archive as `weights_only` would, but read no tensor data.

    `memory_for` is called with the name and the size of each data record. It returns the tensor
    whose storage is to back that record.
    """
    require(
        "torch._weights_only_unpickler:Unpickler",
        "torch.storage:TypedStorage",
    )
    require_in_source("torch._weights_only_unpickler", "self.persistent_load")
    require_in_source("torch.storage", "self._untyped_storage", "_internal=")
    unpickler = torch._weights_only_unpickler.Unpickler(io.BytesIO(data), encoding="utf-8")

    def storage_for(saved: tuple[Any, ...]) -> Any:
        _, kind, record, _, count = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        memory = memory_for(record, count * dtype.itemsize).untyped_storage()
        return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)

    unpickler.persistent_load = storage_for  # type: ignore[method-assign]
    return unpickler.load()


def address_of(storage: Any) -> int:
    """Return a storage's address. The public `data_ptr` of a typed storage gives a warning."""
    return int(getattr(storage, "_untyped_storage", storage).data_ptr())


def numpy_globals() -> list[Any]:
    """Return the globals that a pickled NumPy array or scalar refers to, under NumPy 1 and 2."""
    try:
        import numpy
    except ImportError:
        return []
    builders = [numpy.zeros(1).__reduce__()[0], numpy.float32(0).__reduce__()[0]]
    renamed = [
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in builders
        for core in ("core", "_core")
    ]
    dtypes = {type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSUMm"}
    return [*renamed, numpy.ndarray, numpy.dtype, *dtypes]
