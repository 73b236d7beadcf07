"""The memory of the pretend GPU: tensors under its label, their sizes, and races over them.

A race is two uses of the same bytes, at least one of them a write, that no chain of waits puts in
order. It is noted although the numbers come out right here, where all work runs at once.
"""

import collections
import ctypes
import itertools
from typing import NamedTuple

import torch

from tests.gpu.pretend.streams import caller, current_stream, lock, queue

_DLPACK_HOST, _DLPACK_EXTENSION = 1, 12
_pointer_in = ctypes.pythonapi["PyCapsule_GetPointer"]
_pointer_in.restype, _pointer_in.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
_moments = itertools.count()
READS, WRITES_THE_SAME, WRITES = "read", "write of the same values", "write"


class Race(NamedTuple):
    kind: str
    earlier: str
    later: str

    @property
    def changes_bytes(self):
        """False if its only writes put back the values that were there, so no order matters."""
        uses = self.kind.split(", then ")
        return not set(uses) <= {READS, WRITES_THE_SAME}


class Allocator:
    """The sizes in bytes of all allocations, which fail beyond `capacity`, and the races found."""

    def __init__(self):
        self.used = self.peak = 0
        self.capacity = 80 * 2**30
        self.races = collections.Counter()
        #: By its stream, memory that was freed while another stream might still be using it.
        self.freed_early = collections.defaultdict(list)

    def take(self, size):
        with lock:
            if self.used + size > self.capacity:
                raise torch.OutOfMemoryError(
                    f"card out of memory: {size} more bytes, with {self.used} of {self.capacity}"
                )
            self.used += size
            self.peak = max(self.peak, self.used)

    def reset_peak(self, device=None):
        self.peak = self.used


allocator = Allocator()


class Allocation:
    """As in torch's caching allocator, it belongs to the stream on which it was made."""

    size = 0

    def __init__(self, size):
        allocator.take(size)
        self.size, self._stream, self._made = size, current_stream(), next(_moments)
        #: The streams that `record_stream` has named.
        self.recorded = set()
        #: The last use of each kind of each range on each stream, with its tick and its caller.
        self._uses = {}

    def use(self, kind, start, end, stream, where):
        if kind != READS and not self._uses:
            self._note_reuse(stream, where)
        for key, (tick, before) in list(self._uses.items()):
            other, other_kind, other_start, other_end = key
            conflicts = other_start < end and start < other_end and {kind, other_kind} != {READS}
            if queue.has_passed(other, tick):
                del self._uses[key]
            elif conflicts and not stream.is_after(other, tick):
                allocator.races[Race(f"{other_kind}, then {kind}", before, where)] += 1
        self._uses[stream, kind, start, end] = (stream.clock[stream], where)

    def _note_reuse(self, stream, where):
        """Its first write may go to any memory that its stream had freed before it was made."""
        freed = allocator.freed_early.pop(self._stream, ())
        for entry in freed:
            moment, other, tick, before = entry
            if moment > self._made:
                allocator.freed_early[self._stream].append(entry)
            elif not stream.is_after(other, tick):
                allocator.races[Race("freed while in use, then reused", before, where)] += 1

    def __del__(self):
        if not self.size:
            return
        with lock:
            allocator.used -= self.size
            for (other, *_), (tick, where) in self._uses.items():
                if other not in self.recorded and not self._stream.is_after(other, tick):
                    entry = (next(_moments), other, tick, where)
                    allocator.freed_early[self._stream].append(entry)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def _alias(tensor, kind, index):
    """The same memory on another device, by way of editing its DLPack description."""
    capsule = torch._C._to_dlpack(tensor.detach())
    head = _DLTensorHead.from_address(_pointer_in(capsule, b"dltensor"))
    head.kind, head.index = kind, index
    return torch._C._from_dlpack(capsule)


def extent(tensor):
    """The range of bytes in its storage from a tensor's first element to its last."""
    first = tensor.storage_offset()
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + span + 1) * tensor.element_size()


def host_view(tensor):
    """A CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor.detach()
    if not tensor.numel():  # a kernel may resize it, which borrowed memory cannot be
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if extent(tensor)[1] > tensor.untyped_storage().nbytes():
        raise RuntimeError("card error: an illegal memory access, to storage that has been freed")
    return _alias(tensor, _DLPACK_HOST, 0)


def onto_card(fresh, index):
    """Turn a CPU tensor that nothing else refers to into one of this card."""
    allocation = Allocation(fresh.untyped_storage().nbytes())
    tensor = _alias(fresh, _DLPACK_EXTENSION, index)
    tensor.untyped_storage().allocation = allocation
    return tensor


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def enqueue(name, reads, writes, stream=None, write_kind=WRITES):
    """Count one operation on a stream, and note the card's memory that it uses."""
    stream, where = stream or current_stream(), caller()
    with lock:
        stream.enqueue()
        queue.operations[name] += 1
        for kind, tensors in ((READS, reads), (write_kind, writes)):
            for tensor in tensors:
                if tensor.numel() and (allocation := allocation_of(tensor)):
                    allocation.use(kind, *extent(tensor), stream, where)


def record_stream(tensor, stream):
    with torch._C.DisableTorchFunction():
        if tensor.is_cpu:
            raise NotImplementedError("Could not run 'aten::record_stream' on the 'CPU' backend")
        if allocation := allocation_of(tensor):
            allocation.recorded.add(stream)


def spoil(tensor):
    """Fill memory that holds no values yet. DeepSpeed's default buckets of 2 GB stay untouched."""
    if 0 < tensor.numel() < 2**24 and all(tensor.stride()):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
    return tensor


def new_storage(size, index):
    with torch._C.DisableTorchFunction():
        fresh = torch.full((size,), 255, dtype=torch.uint8, device="cpu")
        return onto_card(fresh, index).untyped_storage()


def resize_storage(storage, size):
    """FSDP frees and refills the storage of its unsharded parameters in this way."""
    old, new = (new_storage(each, storage.device.index) for each in (0, size))
    if kept := min(size, storage.nbytes()):
        ctypes.memmove(new.data_ptr(), storage.data_ptr(), kept)
    storage._swap_data_ptr_(old)
    storage._swap_data_ptr_(new)
    storage.allocation = new.allocation
    return storage
