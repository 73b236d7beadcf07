"""Pickling a value with its large tensors left outside, for Gloo or NCCL to move as they are."""

from __future__ import annotations

import ctypes
import io
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distctx._adapters import dtensors


class Spec(NamedTuple):
    """What a receiver must know to make room for a tensor."""

    dtype: str
    shape: tuple[int, ...]
    on_device: bool

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data."""
        return int(math.prod(self.shape) * getattr(torch, self.dtype).itemsize)

    def allocate(self, device: torch.device) -> torch.Tensor:
        """An empty tensor to receive into. `device` is this rank's."""
        where = device if self.on_device else "cpu"
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device=where)


class Packet(NamedTuple):
    """The part of a value that is small enough to ride in an exchange.

    Attributes:
        pickled: The pickle, or None if it is so large that it travels as the last tensor.
        specs: The tensors that were left outside the pickle.
        buffers: Which of those are pickle buffers, such as the data of a NumPy array.
        foreign: Whether the pickle names a class that a receiver might lack.
    """

    pickled: bytes | None
    specs: list[Spec]
    buffers: list[int]
    foreign: bool


# Tensors and buffers up to this many bytes stay inside the pickle.
INLINE = 16 * 1024
_EVERYWHERE = ("builtins", "collections", "distctx", "numpy", "torch")


def dtype_name(dtype: torch.dtype) -> str:
    """A name such as "float32" for `torch.float32`."""
    return str(dtype)[len("torch.") :]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out plainly in memory. Gloo reads a strided tensor wrongly."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor that every backend accepts, whatever its dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def raw_view(tensor: torch.Tensor) -> memoryview:
    """The tensor's data in row-major order, with no copy if it is dense and on the CPU."""
    plain = dense(tensor).cpu()
    # Not `ctypes.string_at`, whose size is a 32-bit number.
    data: Any = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    data.owner = plain
    return memoryview(data)


def raw_bytes(tensor: torch.Tensor) -> bytes:
    """A copy of the tensor's data, in row-major order."""
    if tensor.nbytes > INLINE:
        return bytes(raw_view(tensor))
    plain = dense(tensor).cpu()
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)


def _inline(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _outside(index: int) -> torch.Tensor:
    """Stands in the pickle for a tensor that travels apart. `_Unpacker` replaces it."""
    raise pickle.UnpicklingError("this pickle is incomplete without its tensors")


class Sharded(Exception):
    """The value holds a DTensor, whose pickle would be one shard that claims to be the whole."""


class _Packer(pickle.Pickler):
    """Pickles a value, and collects the tensors and buffers that are larger than `limit`."""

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
            if dtensors.is_dtensor(obj):
                raise Sharded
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
    """Split `value` into a packet and the tensors that must follow it."""
    file = io.BytesIO()
    packer = _Packer(file, device, limit)
    packer.dump(value)
    data, tensors = None, packer.tensors
    if file.tell() > 4 * limit:
        tensors.append(torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8))
    else:
        data = file.getvalue()
    specs = [Spec(dtype_name(t.dtype), tuple(t.shape), not t.is_cpu) for t in tensors]
    return Packet(data, specs, packer.buffers, packer.foreign), tensors


class _Unpacker(pickle.Unpickler):
    """Unpickles a value, with the tensors that travelled apart put back in."""

    tensors: Sequence[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _outside.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def unpack(packet: Packet, tensors: Sequence[torch.Tensor]) -> Any:
    """The inverse of `pack`."""
    data, buffers = packet.pickled, packet.buffers
    if data is not None and not tensors:
        return pickle.loads(data)
    file = io.BytesIO(raw_bytes(tensors[-1]) if data is None else data)
    unpacker = _Unpacker(file, buffers=[tensors[index].numpy() for index in buffers])
    unpacker.tensors = tensors
    return unpacker.load()
