"""Pickling a value with its large tensors left outside, for Gloo or NCCL to move as they are."""

from __future__ import annotations

import ctypes
import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch

#: (dtype, shape, whether it travels on the device)
Spec = tuple[str, tuple[int, ...], bool]
#: (the pickle, or None if it is the last tensor; the tensors outside it; which of those are
#: pickle buffers; whether it names a class that a receiver might lack)
Packet = tuple[bytes | None, list[Spec], list[int], bool]

INLINE = 16 * 1024
_EVERYWHERE = ("builtins", "collections", "distctx", "numpy", "torch")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out plainly in memory. Gloo reads a strided tensor wrongly."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor that every backend accepts, whatever its dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def raw_bytes(tensor: torch.Tensor) -> bytes:
    plain = dense(tensor).cpu()
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)


def size_of(spec: Spec) -> int:
    return int(math.prod(spec[1]) * getattr(torch, spec[0]).itemsize)


def allocate(spec: Spec, device: torch.device) -> torch.Tensor:
    dtype, shape, on_device = spec
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device if on_device else "cpu")


def _inline(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _outside(index: int) -> torch.Tensor:
    raise pickle.UnpicklingError("this pickle is incomplete without its tensors")


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device, limit: int) -> None:
        self.tensors: list[torch.Tensor] = []
        self.buffers: list[int] = []
        self.foreign = False
        self._device, self._limit = device, limit
        # A bound method here would make a cycle, and keep the tensors until the next collection.
        tensors, buffers = self.tensors, self.buffers

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes <= limit or raw.readonly:
                return True
            buffers.append(len(tensors))
            tensors.append(torch.frombuffer(raw, dtype=torch.uint8))
            return False

        super().__init__(file, 5, buffer_callback=keep_inside)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor:
            module = getattr(obj, "__module__", None) or type(obj).__module__
            self.foreign |= str(module).partition(".")[0] not in _EVERYWHERE
            return NotImplemented
        if obj.layout != torch.strided or obj.is_quantized or obj.is_nested or obj.is_meta:
            return NotImplemented  # torch's own pickling, which hands us the parts
        if obj.is_cpu and obj.nbytes <= self._limit:
            return _inline, (raw_bytes(obj), dtype_name(obj.dtype), tuple(obj.shape))
        self.tensors.append(dense(obj if obj.is_cpu else obj.to(self._device)))
        return _outside, (len(self.tensors) - 1,)


def pack(
    value: Any, device: torch.device, limit: int = INLINE
) -> tuple[Packet, list[torch.Tensor]]:
    file = io.BytesIO()
    packer = _Packer(file, device, limit)
    packer.dump(value)
    data, tensors = None, packer.tensors
    if file.tell() > 4 * limit:
        tensors.append(torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8))
    else:
        data = file.getvalue()
    specs = [(dtype_name(t.dtype), tuple(t.shape), not t.is_cpu) for t in tensors]
    return (data, specs, packer.buffers, packer.foreign), tensors


class _Unpacker(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _outside.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def unpack(packet: Packet, tensors: Sequence[torch.Tensor]) -> Any:
    data, _, buffers, _ = packet
    if data is not None and not tensors:
        return pickle.loads(data)
    file = io.BytesIO(raw_bytes(tensors[-1]) if data is None else data)
    unpacker = _Unpacker(file, buffers=[tensors[index].numpy() for index in buffers])
    unpacker.tensors = tensors
    return unpacker.load()
