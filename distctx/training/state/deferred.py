"""Tensors that are not in this rank's memory, and reading only the part that a rank needs."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from distctx._adapters import dtensors, opaque
from distctx._adapters.dtensors import Box
from distctx.errors import CheckpointError


class Deferred:
    """A tensor that is in other ranks' shards or in a file. Fetch one at a time, to save memory.

    Attributes:
        fetch: Returns the full tensor. Calling it may be collective.
        read: Returns one box of the tensor. It is set if that is cheaper than fetching all of it.
        own: Set if each element is held by exactly one rank. It has the index of this rank's first
            element in the flattened tensor, and this rank's elements from there on.
    """

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        fetch: Callable[[], torch.Tensor],
        read: Callable[[Box], torch.Tensor] | None = None,
        own: tuple[int, torch.Tensor] | None = None,
    ) -> None:
        self.shape, self.dtype, self.fetch, self.read = torch.Size(shape), dtype, fetch, read
        self.own = own

    @property
    def nbytes(self) -> int:
        """The size of the full tensor in bytes."""
        return self.shape.numel() * self.dtype.itemsize


class Held:
    """A tensor of one part of a model, such as a pipeline stage, whose shape all ranks know.

    Attributes:
        value: The tensor or DTensor, or None on a rank that does not hold it.
    """

    def __init__(self, shape: torch.Size, dtype: torch.dtype, value: torch.Tensor | None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value


def whole(value: Any) -> Any:
    """The full tensor for a `Deferred` or a DTensor, and else `value`. This may be collective."""
    if dtensors.is_dtensor(value):
        return dtensors.gathered(value)
    return value.fetch() if isinstance(value, Deferred) else value


def own_boxes(value: Any) -> dict[Box, torch.Tensor]:
    """Views of what this rank holds of a tensor. For an interleaved DTensor it is collective."""
    if isinstance(value, Held):
        return {} if value.value is None else own_boxes(value.value)
    if isinstance(value, Deferred) and value.own:
        start, flat = value.own
        boxes = Box.covering(value.shape, start, start + len(flat))
        runs = flat.detach().split([math.prod(box.sizes) for box in boxes])
        return {box: run.view(box.sizes) for box, run in zip(boxes, runs, strict=False)}
    tensor = dtensors.in_boxes(value) if dtensors.is_dtensor(value) else whole(value)
    own = dtensors.local(tensor).detach()
    return {dtensors.box_of(tensor): own} if own.numel() else {}


def part(value: torch.Tensor | Deferred, box: Box) -> torch.Tensor:
    """Read one box of `value`."""
    if isinstance(value, Deferred) and value.read:
        return value.read(box)
    return box.of(whole(value).detach())


def flat_part(value: torch.Tensor | Deferred, start: int, length: int) -> torch.Tensor:
    """`length` elements of the flattened `value`, from `start`."""
    row = math.prod(value.shape[1:])
    if not value.shape or not row:
        return part(value, Box.whole(value.shape)).reshape(-1)[start : start + length]
    first, end = start // row, math.ceil((start + length) / row)
    offsets, sizes = Box.whole(value.shape[1:])
    rows = part(value, Box((first, *offsets), (end - first, *sizes)))
    return rows.reshape(-1)[start - first * row :][:length]


def as_own_shard(tensor: Any) -> types.SimpleNamespace:
    """Wrap this rank's shard for a checkpoint, for a DTensor that cannot be resharded."""
    place = tuple(dtensors.box_of(tensor))
    return types.SimpleNamespace(shard=dtensors.local(tensor), box=place, shape=tensor.shape)


def shard_in(value: Any) -> Any:
    """The shard inside a result of `as_own_shard`, or None for any other value."""
    is_one = type(value) is types.SimpleNamespace and vars(value).keys() == {
        "shard",
        "box",
        "shape",
    }
    return value.shard if is_one else None


def laid_out_like(value: Any, like: Any) -> Any:
    """Bring `value` into memory. If `like` is a DTensor of its shape, shard it in the same way."""
    shard = shard_in(value)
    if shard is not None and dtensors.is_dtensor(like) and value.box == dtensors.box_of(like):
        return dtensors.wrapping(shard.to(dtensors.local(like).device), like)
    if shard is not None or (opaque.is_wrapper(value) and dtensors.is_dtensor(like)):
        raise CheckpointError(
            "it has quantized state, which cannot be resharded. Resume with the backend and the "
            "number of ranks that saved it"
        )
    is_plain = isinstance(value, (torch.Tensor, Deferred)) and not dtensors.is_dtensor(value)
    if is_plain and dtensors.is_dtensor(like) and value.shape == like.shape:
        if not dtensors.is_interleaved(like):
            return dtensors.from_shard(part(value, dtensors.box_of(like)), like)
        placed = dtensors.distributed(whole(value).detach(), like.device_mesh, like.placements)
        return dtensors.from_shard(dtensors.local(placed), like)
    return whole(value) if is_plain else value
