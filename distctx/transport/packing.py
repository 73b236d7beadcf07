"""Pickle a value with its large tensors left out, and send those tensors with Gloo or NCCL."""

from __future__ import annotations

import ctypes
import io
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distctx._adapters import dtensors
from distctx._adapters.opaque import bytes_of
from distctx.transport.exchange import Links


class Spec(NamedTuple):
    """What a receiver must know to allocate a tensor."""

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
    """The part of a value that is small enough to travel in an exchange.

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
    """The same values, contiguous in memory. Gloo reads a strided tensor wrongly."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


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
    """Stands in the pickle for a tensor that is sent separately. `_Unpacker` replaces it."""
    raise pickle.UnpicklingError("this pickle is incomplete without its tensors")


class HoldsDTensor(Exception):
    """The value holds a DTensor, whose pickle would be one shard posing as the full tensor."""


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
                raise HoldsDTensor
            module = getattr(obj, "__module__", None) or type(obj).__module__
            self.foreign |= str(module).partition(".")[0] not in _EVERYWHERE
            return NotImplemented
        if obj.layout != torch.strided or obj.is_quantized or obj.is_nested or obj.is_meta:
            return NotImplemented  # torch's own pickling, which hands us the parts
        if obj.is_cpu and obj.nbytes <= self._limit:
            return _inline, (raw_bytes(obj), dtype_name(obj.dtype), tuple(obj.shape))
        self.tensors.append(dense(obj if obj.is_cpu else obj.to(self._device)))
        return _outside, (len(self.tensors) - 1,)


def pack(value: Any, device: torch.device, limit: int) -> tuple[Packet, list[torch.Tensor]]:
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
    """Unpickles a value, and puts back the tensors that were sent separately."""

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


# Sending the tensors that were left outside a pickle. The exchange has told every rank their sizes
# by then. They travel as bytes, which every backend accepts whatever the real dtype is.


Tensors = list[torch.Tensor]


def broadcast(links: Links, tensors: Sequence[torch.Tensor], src: int) -> None:
    """Overwrite `tensors`, which must be dense, with those of `src`."""
    options = dist.BroadcastOptions()
    options.rootRank = src
    moving = [
        links.group_for(not tensor.is_cpu).broadcast([bytes_of(tensor)], options)
        for tensor in tensors
        if tensor.numel()
    ]
    for work in moving:
        work.wait()


def gather(
    links: Links, mine: Tensors, specs: Sequence[list[Spec]], dst: int | None
) -> list[Tensors]:
    """Return each rank's tensors on `dst`, or on every rank if `dst` is None."""
    receives = dst in (None, links.rank)
    rows = {}
    for on_device, width, device in _row_layouts(links, specs):
        row = _join(mine, on_device, width, device)
        rows[on_device] = [torch.empty_like(row) for _ in specs] if receives else []
        group = links.group_for(on_device)
        if dst is None:
            group.allgather([rows[on_device]], [row]).wait()
        else:
            options = dist.GatherOptions()
            options.rootRank = dst
            group.gather([rows[on_device]] if receives else [], [row], options).wait()
    return [
        _split(links, each, {on_device: found[rank] for on_device, found in rows.items()})
        for rank, each in enumerate(specs if receives else ())
    ]


def scatter(
    links: Links, parts: Sequence[Tensors], specs: Sequence[list[Spec]], src: int
) -> Tensors:
    """Return this rank's tensors. Only `src` has `parts`, a list per rank; all have `specs`."""
    options = dist.ScatterOptions()
    options.rootRank = src
    mine = {}
    for on_device, width, device in _row_layouts(links, specs):
        rows = [_join(part, on_device, width, device) for part in parts]
        mine[on_device] = torch.empty(width, dtype=torch.uint8, device=device)
        group = links.group_for(on_device)
        group.scatter([mine[on_device]], [rows] if rows else [], options).wait()
    return _split(links, specs[links.rank], mine)


def _row_layouts(
    links: Links, specs: Sequence[list[Spec]]
) -> Iterator[tuple[bool, int, torch.device]]:
    """Yield whether each transfer is on the device, its width in bytes, and its device.

    CPU tensors and device tensors are sent separately. Each rank's tensors form one row of bytes,
    padded to the width of the widest row.
    """
    for on_device in (False, True):
        width = max(
            sum(spec.nbytes for spec in each if spec.on_device == on_device) for each in specs
        )
        if width:
            yield on_device, width, links.device if on_device else torch.device("cpu")


def _join(tensors: Tensors, on_device: bool, width: int, device: torch.device) -> torch.Tensor:
    """The bytes of the CPU tensors or of the device tensors, as one padded row."""
    parts = [bytes_of(t) for t in tensors if t.is_cpu != on_device and t.numel()]
    if padding := width - sum(map(len, parts)):
        parts.append(torch.zeros(padding, dtype=torch.uint8, device=device))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _split(links: Links, specs: list[Spec], rows: dict[bool, torch.Tensor]) -> Tensors:
    """The inverse of `_join`. `rows` has one rank's CPU row and device row."""
    tensors, used = [], {False: 0, True: 0}
    for spec in specs:
        start, size = used[spec.on_device], spec.nbytes
        if size and size == len(rows[spec.on_device]):  # the whole row, so no copy is needed
            tensor = rows[spec.on_device].view(getattr(torch, spec.dtype)).view(spec.shape)
        else:
            tensor = spec.allocate(links.device)
            if size:
                bytes_of(tensor).copy_(rows[spec.on_device][start : start + size])
        used[spec.on_device] += size
        tensors.append(tensor)
    return tensors
