"""Copies to, from and within the pretend GPU, and pinned memory.

As on CUDA, a copy between the host and the card makes the host wait, unless it is `non_blocking`.
Such a copy to pinned memory arrives only once the host has waited for it, and reads as NaN before.
"""

import ctypes
import functools
import threading
import weakref

import torch

from tests.gpu.pretend import memory, operators
from tests.gpu.pretend.memory import Race, allocator
from tests.gpu.pretend.streams import NAME, caller, current_stream, queue

#: The size of each pinned allocation so far, rounded up to a power of two as torch does.
pinned_sizes = []
#: The end of each pinned allocation that is alive, by its address.
_pinned = {}
#: Copies to pinned memory that have not arrived, and those from it that may not have read it yet.
_arriving, _leaving = [], []
#: This thread polls pinned memory and never waits, so its copies arrive unless the card hangs.
_WATCHDOGS_PROBE = "distctx-device"


def is_pinned(tensor, device=None):
    with torch._C.DisableTorchFunction():
        address = tensor.data_ptr() if tensor.is_cpu else 0
    return any(start <= address < end for start, end in list(_pinned.items()))


def _mark_pinned(tensor):
    storage = tensor.untyped_storage()
    if size := storage.nbytes():
        pinned_sizes.append(1 << (size - 1).bit_length())
        _pinned[storage.data_ptr()] = storage.data_ptr() + size
        weakref.finalize(storage, _pinned.pop, storage.data_ptr(), None)
    return tensor


def _pin_memory(tensor, device=None):
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else _mark_pinned(tensor.clone())


class _InFlight:
    """A copy to or from a range of pinned memory, which is in `pending` until it has ended."""

    def __init__(self, pending, host_tensor, at_end):
        self.start, self.end = host_tensor.data_ptr(), host_tensor.data_ptr() + host_tensor.nbytes
        self.stream, self.where = current_stream(), caller()
        self.tick = self.stream.clock[self.stream]
        self._pending, self._at_end = pending, at_end
        pending.append(self)
        queue.once_waited_for(self.stream, self.finish)

    def overlaps(self, tensor):
        start, end = memory.extent(tensor)
        return self.start < tensor.data_ptr() + end - start and tensor.data_ptr() < self.end

    def finish(self):
        if self in self._pending:
            self._pending.remove(self)
            self._at_end()


def _arrive_later(into, values):
    def arrive():
        with torch.inference_mode(into.is_inference()):
            into.data.copy_(values)

    for earlier in list(_leaving):  # the device reads before it writes, so this write is no race
        if earlier.overlaps(into) and current_stream().is_after(earlier.stream, earlier.tick):
            earlier.finish()
    memory.spoil(into.data)
    _InFlight(_arriving, into, arrive)


def _read_host_memory(source, non_blocking):
    for earlier in [each for each in _arriving if each.overlaps(source)]:
        if not current_stream().is_after(earlier.stream, earlier.tick):
            allocator.races[Race("copy to the host, then back", earlier.where, caller())] += 1
        earlier.finish()
    if not (non_blocking and is_pinned(source) and source.is_contiguous()):
        return
    before, where = ctypes.string_at(source.data_ptr(), source.nbytes), caller()

    def compare():
        if ctypes.string_at(source.data_ptr(), source.nbytes) != before:
            allocator.races[Race("copy from the host, then host write", where, caller())] += 1

    _InFlight(_leaving, source, compare)


def copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if not isinstance(source, torch.Tensor):
            source = torch.tensor(source, device="cpu")
        if not target.numel():
            return target
        into, out_of = memory.host_view(target), memory.host_view(source)
        if threading.current_thread().name == _WATCHDOGS_PROBE:
            queue.once_moving(functools.partial(into.copy_, out_of))
            return target
        if source.is_cpu:
            _read_host_memory(out_of, non_blocking)
        reads, writes = ([] if each.is_cpu else [each] for each in (source, target))
        kind = operators.write_kind([into], [out_of]) if writes else memory.WRITES
        memory.enqueue("copy_", reads, writes, write_kind=kind)
        if target.is_cpu and non_blocking and is_pinned(target) and target.is_contiguous():
            _arrive_later(into, out_of.clone())
            return target
        if target.is_cpu or (source.is_cpu and not non_blocking):
            current_stream().synchronize()
        into.copy_(out_of)
        return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **rest):
    """torch's own would ask the device's C++ allocator for pinned memory."""
    with torch._C.DisableTorchFunction():
        layout = memory_format or torch.preserve_format
        target = torch.empty_like(source, dtype=dtype, device=device, memory_format=layout)
        if target.is_meta:
            return target
        if target.is_cpu and non_blocking:
            _mark_pinned(target)
        return target.copy_(source, non_blocking)


def _replace_storage_methods():
    """These need a C++ allocator, which a device that is written in Python cannot have."""
    storages = torch.UntypedStorage
    plain_resize, plain_clone, plain_to = storages.resize_, storages.clone, storages.to

    def resize(storage, size):
        is_ours = storage.device.type == NAME
        return memory.resize_storage(storage, size) if is_ours else plain_resize(storage, size)

    def clone(storage):
        is_ours = storage.device.type == NAME
        return to(storage, device=storage.device) if is_ours else plain_clone(storage)

    def to(storage, *, device, non_blocking=False):
        if (device := torch.device(device)).type != NAME:
            return plain_to(storage, device=device)
        return memory.new_storage(storage.nbytes(), device.index or 0).copy_(storage)

    storages.resize_, storages.clone, storages.to = resize, clone, to


def register(library):
    library.impl("copy_", copy, "PrivateUse1")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    _replace_storage_methods()
    plain_new_empty = torch.Tensor.new_empty

    def new_empty(*args, pin_memory=False, **kwargs):  # how DeepSpeed asks for pinned memory
        made = plain_new_empty(*args, **kwargs)
        return _mark_pinned(made) if pin_memory else made

    torch.Tensor.new_empty = functools.wraps(plain_new_empty)(new_empty)
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, is_pinned
    torch.Tensor.record_stream = memory.record_stream
