"""Which ranks hold a model's parameters, and sums and copies across them.

The context's ranks are the *data-parallel* ones: each has its own batches. A tensor-parallel
parameter also lies on *outer* axes of a mesh, whose other ranks are outside the context.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters import autograd_private, dtensors
from distctx._adapters.fsdp_private import Unit
from distctx._internal.ranks import name_ranks
from distctx.collectives import objects
from distctx.collectives.group import Group
from distctx.errors import UsageError

_USE_THE_DP_AXIS = (
    "Call prepare on the context of the data-parallel ranks: ctx.subgroup(mesh['dp']).prepare(...)."
)


class Layout:
    """The ranks that hold one model.

    Args:
        group: The data-parallel ranks.
        model: The model, already sharded.
        units: Its FSDP units.
    """

    def __init__(self, group: Group, model: nn.Module, units: Sequence[Unit]) -> None:
        self._group = group
        #: The process group of each outer axis, by its ranks.
        self._outer: dict[tuple[int, ...], Any] = {}
        own_axes = {}
        for unit in units:
            ranks = unit.mesh.mesh.flatten().tolist()
            if set(ranks) != set(group.members):
                raise UsageError(
                    f"{unit.name} is sharded over {name_ranks(ranks)}, but this context has "
                    f"{name_ranks(group.members)}. {_USE_THE_DP_AXIS}"
                )
            own_axes.update(dict.fromkeys(map(id, unit.shards), unit.mesh.ndim))
        for name, parameter in model.named_parameters():
            if dtensors.is_dtensor(parameter):
                self._note_outer_axes(name, parameter, own_axes.get(id(parameter), 0))
        self._size = group.size * math.prod(map(len, self._outer))

    @property
    def has_outer_axes(self) -> bool:
        """Whether the model is tensor-parallel."""
        return bool(self._outer)

    def norms(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """The norm of each whole gradient, the same on every rank that holds the model.

        torch's own cannot mix tensors of different meshes. Here each rank adds the squares of its
        shard, divided by the number of ranks that have that same shard.
        """
        shards = [g.coalesce().values() if g.is_sparse else dtensors.local(g) for g in gradients]
        squares = autograd_private.norms(shards).float().square()
        copies = [self._size // _number_of_shards(gradient) for gradient in gradients]
        if len(set(copies)) == 1:
            squares /= copies[0]
        else:
            squares /= torch.tensor(copies, device="cpu").to(squares.device, non_blocking=True)
        squares = squares.to(self._group.device)
        for process_group in (self._group.links.process_group, *self._outer.values()):
            dist.all_reduce(squares, group=process_group)
        return squares.sqrt()

    def share(self, tensors: Sequence[torch.Tensor]) -> None:
        """Wherever several ranks hold the same part of a tensor, give all of them the first's."""
        members, to_sync = set(self._group.members), []
        for tensor in tensors:
            own = dtensors.local(tensor).detach()
            if not dtensors.is_dtensor(tensor):
                along, covers_members = list(self._outer.values()), False
            else:
                mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
                along = [mesh.get_group(a) for a, p in enumerate(placements) if p.is_replicate()]
                covers_members = members <= set(mesh.mesh.flatten().tolist())
            for process_group in along:
                staged = own.to(self._group.device).contiguous()
                dist.broadcast(staged, dist.get_global_rank(process_group, 0), process_group)
                own.copy_(staged)
            if not covers_members:
                to_sync.append(own)
        objects.sync_params(self._group, to_sync, 0, None)

    def _note_outer_axes(self, name: str, parameter: Any, first: int) -> None:
        mesh = parameter.device_mesh
        for axis, line in list(enumerate(dtensors.lines(mesh)))[first:]:
            if len(set(line) & set(self._group.members)) > 1:
                raise UsageError(
                    f"{name} is tensor-parallel over {name_ranks(line)}, which need the same "
                    f"batches, but this context gives each its own. {_USE_THE_DP_AXIS}"
                )
            if len(line) > 1:
                self._outer.setdefault(tuple(line), mesh.get_group(axis))


def _number_of_shards(tensor: Any) -> int:
    if not dtensors.is_dtensor(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
