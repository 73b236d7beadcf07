"""The host memory into which a background save copies the state."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from distctx._internal import accelerator

_ALIGNMENT = 64


class Buffers:
    """Host memory that is kept from one background save to the next.

    Fresh memory costs more than the copy into it, and pinned memory far more. torch also rounds
    each pinned allocation up to a power of two, which would waste up to half of it. So tensors from
    a device share *slabs*, whose sizes are the powers of two that add up to what is expected.
    """

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._used = 0
        #: The unused end of each slab that this save has begun.
        self._room: list[torch.UntypedStorage] = []
        self._expected_bytes = 0

    def expect(self, sizes: Iterable[int]) -> None:
        """Announce the sizes in bytes of tensors that are about to be copied from a device."""
        self._expected_bytes += sum(map(_aligned, sizes))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in the next buffer. One from a device has landed only after `finish`."""
        index, self._used = self._used, self._used + 1
        kept = self._kept[index] if index < len(self._kept) else None
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            del kept
            self._kept[index : index + 1] = [torch.empty(0)]  # the old one goes first
            with torch.inference_mode(False):
                self._kept[index] = self._new_buffer(tensor)
        if not tensor.is_cpu:
            self._expected_bytes -= _aligned(tensor.nbytes)
        return self._kept[index].copy_(tensor.detach(), non_blocking=True)

    def finish(self, device: torch.device) -> None:
        """Wait for the copies, drop the buffers that were not needed, and start from the first."""
        accelerator.synchronize(device)
        del self._kept[self._used :]
        self._used, self._room, self._expected_bytes = 0, [], 0

    def _new_buffer(self, like: torch.Tensor) -> torch.Tensor:
        if like.is_cpu or not like.numel():
            return torch.empty(like.shape, dtype=like.dtype, device="cpu")
        memory = self._take_pinned(like.nbytes)
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory).view(like.shape)

    def _take_pinned(self, size: int) -> torch.UntypedStorage:
        """A part of the first slab that has room, as a storage of its own for `torch.save`."""
        needed = _aligned(size)
        index = next((i for i, room in enumerate(self._room) if room.nbytes() >= needed), -1)
        if index < 0:
            filled = 1 << max(self._expected_bytes.bit_length() - 1, 0)
            slab_size = max(filled, 1 << (needed - 1).bit_length())
            slab = torch.empty(slab_size, dtype=torch.uint8, device="cpu").pin_memory()
            self._room.append(slab.untyped_storage())
        room = self._room[index]
        self._room[index] = room[needed:]
        part: torch.UntypedStorage = room[:size]
        return part


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
