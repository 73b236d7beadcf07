"""Working with `DTensor` and `DeviceMesh`, including their private names.

Importing `DTensor` is slow, so this module does that only where a DTensor must exist already.
Functions communicate only if their docstring says "Collective".

A rank's shard of a DTensor is a *box*: a range of indices in each dimension of the full tensor.
"""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.torch_version import __version__ as TORCH_VERSION

from distctx._adapters.versions import require, require_of


def root_mesh(mesh: Any) -> Any:
    """The mesh that `mesh` was sliced from, or itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    require("torch.distributed.device_mesh:_mesh_resources.get_root_mesh")
    meshes: Any = importlib.import_module("torch.distributed.device_mesh")
    return meshes._mesh_resources.get_root_mesh(mesh)


def release_groups_of(mesh: Any) -> None:
    """Have a mesh drop its references to process groups, which it would otherwise keep alive."""
    if TORCH_VERSION >= "2.13":  # older releases look them up by name
        require_of("torch", mesh, "_pg_registry")
    getattr(mesh, "_pg_registry", {}).clear()


def clear_caches() -> None:
    """Clear DTensor's caches, because the process groups of every mesh are being destroyed.

    The caches treat two meshes over the same ranks as equal. In a later `with` block, an operation
    would therefore give its result the earlier block's mesh, whose groups no longer exist.
    """
    if (package := sys.modules.get("torch.distributed.tensor")) is None:
        return
    require(
        "torch.distributed.tensor:DTensor._local_tensor",
        "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator"
        ".propagate_op_sharding.cache.cache_clear",
    )
    if TORCH_VERSION >= "2.13":  # older releases have no cache in C++
        require("torch._C:_clear_DTensor_sharding_propagator_cache")
    package.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


ADVICE = "Pass its .full_tensor() for the whole value, or .to_local() for this rank's part."


class Box(NamedTuple):
    """A rectangular part of a tensor, given by its offset and its size in each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        """Return the box that covers a full tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def covering(cls, shape: Sequence[int], start: int, end: int) -> list[Box]:
        """The boxes that make up a flattened tensor's elements from `start` to `end`, in order.

        They are the rest of the first row, the full rows, and the start of the last row.
        """
        if start >= end or not shape:
            return [cls((), ())] * (start < end)
        width, boxes = math.prod(shape[1:]), []
        while start < end:
            row, column = divmod(start, width)
            count = 0 if column else (end - start) // width
            stop = width if count else min(end - row * width, width)
            for inner in cls.covering(shape[1:], column, stop):
                boxes.append(cls((row, *inner.offsets), (count or 1, *inner.sizes)))
            start = (row + count) * width if count else row * width + stop
        return boxes

    def of(self, tensor: torch.Tensor, holding: Box | None = None) -> torch.Tensor:
        """Return a view of this box in `tensor`, which is the full tensor or the box `holding`."""
        origin = holding.offsets if holding else (0,) * len(self.sizes)
        starts = [offset - first for offset, first in zip(self.offsets, origin, strict=True)]
        return tensor[tuple(slice(s, s + n) for s, n in zip(starts, self.sizes, strict=True))]

    def overlap(self, other: Box) -> Box | None:
        """Return the intersection of the two boxes, or None if it is empty."""
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends(), other._ends())
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def _ends(self) -> list[int]:
        return [offset + size for offset, size in zip(self.offsets, self.sizes, strict=True)]


def is_dtensor(value: Any) -> bool:
    """Whether `value` is a DTensor."""
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def is_split(value: Any) -> bool:
    """Return whether `value` is a DTensor whose full value is spread over several ranks."""
    return is_dtensor(value) and any(
        not placement.is_replicate() and value.device_mesh.size(axis) > 1
        for axis, placement in enumerate(value.placements)
    )


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor itself. Nothing is copied."""
    # `to_local()` costs a hundred times as much, and goes through autograd.
    return cast(Any, tensor)._local_tensor if is_dtensor(tensor) else tensor


def box_of(tensor: Any) -> Box:
    """Return where `local(tensor)` lies in the full tensor."""
    if not is_dtensor(tensor):
        return Box.whole(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()  # torch.distributed.checkpoint's protocol
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def is_interleaved(tensor: Any) -> bool:
    """Return whether a DTensor's shards are not boxes, in which case `box_of` is wrong.

    When FSDP shards a dimension that is sharded already, it uses a strided placement. That stride
    only compensates for the later mesh axes, so the shards are still boxes. With any other stride a
    rank has several separate ranges of rows, as in transformers' fused projections.
    """
    axes = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for axis, (placement, size) in enumerate(axes):
        if size > 1 and (stride := getattr(placement, "split_factor", None)) is not None:
            later = (n for each, n in axes[axis + 1 :] if getattr(each, "dim", -1) == placement.dim)
            if stride != math.prod(later):
                return True
    return False


def distributed(full: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> Any:
    """Make a DTensor from a full tensor that every rank has, without any communication."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if TORCH_VERSION >= "2.7":
        return distribute_tensor(full, mesh, placements, src_data_rank=None)
    return DTensor.from_local(full, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def in_boxes(tensor: Any) -> Any:
    """Return the same values as a DTensor whose shards are boxes, not partial sums. Collective."""
    from torch.distributed.tensor import Replicate, Shard

    if is_interleaved(tensor):
        placements = [Shard(p.dim) if hasattr(p, "dim") else Replicate() for p in tensor.placements]
        return distributed(gathered(tensor), tensor.device_mesh, placements)
    if any(placement.is_partial() for placement in tensor.placements):
        summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
        return tensor.redistribute(placements=summed)
    return tensor


def from_shard(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """A DTensor that is laid out as `like`, with a copy of `shard` as this rank's part."""
    # Not `DTensor.from_local`, which would move the shard of an offloaded parameter to the GPU.
    result = torch.empty_like(like.detach(), dtype=shard.dtype)
    if local(result).numel():
        local(result).copy_(shard.detach())
    return result


def wrapping(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a DTensor laid out as `like`, around `shard` itself, which may be of any class."""
    options = {"run_check": False, "shape": like.shape, "stride": like.stride()}
    from_local = sys.modules["torch.distributed.tensor"].DTensor.from_local
    result: torch.Tensor = from_local(shard, like.device_mesh, like.placements, **options)
    return result.to(shard.device)


def gathered(tensor: Any) -> torch.Tensor:
    """Return the full tensor on the mesh's device, even if the shards are offloaded. Collective."""
    whole: torch.Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def sum_over(mesh: Any, axes: Iterable[int], values: torch.Tensor) -> torch.Tensor:
    """The sum of the ranks' `values` along some axes of a mesh. Collective among those ranks."""
    total = values.to(mesh.device_type, copy=True)
    for axis in axes:
        torch.distributed.all_reduce(total, group=mesh.get_group(axis))
    return total


def ranks_of(mesh: Any) -> list[int]:
    """All ranks of a mesh."""
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks


def sharded_over(tensor: Any) -> tuple[int, ...]:
    """Return the ranks, including this one, whose shards make up one full copy of a DTensor."""
    pairs = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    index = tuple(here if placement.is_replicate() else slice(None) for here, placement in pairs)
    return tuple(sorted(tensor.device_mesh.mesh[index].flatten().tolist()))


def shard_index(tensor: Any) -> tuple[int, ...]:
    """Which part of a DTensor this rank has: its coordinates on the axes that do not replicate."""
    pairs = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return tuple(index for index, placement in pairs if not placement.is_replicate())


def lines(mesh: Any) -> list[list[int]]:
    """For each axis of a mesh, the ranks that differ from this one only along it."""
    return [line(mesh.mesh, mesh.get_coordinate(), axis) for axis in range(mesh.ndim)]


def line(ranks: torch.Tensor, here: Sequence[int], axis: int) -> list[int]:
    """The entries of `ranks` along one axis, through the coordinate `here`."""
    index: Any = (*here[:axis], slice(None), *here[axis + 1 :])
    return ranks[index].tolist()


def sharded_modules(model: torch.nn.Module) -> list[tuple[str, Any]]:
    """Each module that `fully_shard` was applied to, with its name, outer ones first."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is None:
        return []
    return [(name, module) for name, module in model.named_modules() if isinstance(module, kind)]
