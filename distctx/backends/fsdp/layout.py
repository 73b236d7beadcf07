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
from distctx._internal.ranks import name_ranks
from distctx.backends.fsdp.weights import FSDPWeights
from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.training.layout import Layout
from distctx.training.model.replicas import first_copy

_USE_THE_DP_AXIS = (
    "Call prepare on the context of the data-parallel ranks: ctx.subgroup(mesh['dp']).prepare(...)."
)


class MeshLayout(Layout):
    """The ranks that hold one model.

    Args:
        group: The data-parallel ranks.
        model: The model, already sharded.
        weights: Its FSDP units, and their steps.
    """

    def __init__(self, group: Group, model: nn.Module, weights: FSDPWeights) -> None:
        super().__init__(group)
        self._steps, self._units = weights.steps, weights.units
        #: The process group of each outer axis, by its ranks.
        self._outer: dict[tuple[int, ...], Any] = {}
        own_axes = {}
        for unit in self._units:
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

    def replica_groups(self, tensor: Any) -> Sequence[Any]:
        """The axes that replicate it in its own mesh, and all those that its mesh does not have."""
        if not dtensors.is_dtensor(tensor):
            return self.all_groups()
        mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
        covered = set(mesh.mesh.flatten().tolist())
        own = [mesh.get_group(a) for a, p in placements if p.is_replicate() and mesh.size(a) > 1]
        return own + [group for ranks, group in self._axes().items() if not covered >= set(ranks)]

    def all_groups(self) -> Sequence[Any]:
        """See `Layout.all_groups`."""
        return list(self._axes().values())

    def peer_groups(self) -> Sequence[Any]:
        """See `Layout.peer_groups`."""
        return list(self._outer.values())

    def norms(
        self, gradients: Sequence[torch.Tensor], loss: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The norm of each whole gradient, the same on every rank that holds the model.

        torch's own cannot mix tensors of different meshes. Here each rank adds the squares of its
        shard, divided by the number of ranks that have that same shard.
        """
        shards = list(map(dtensors.local, gradients))
        squares = autograd_private.norms(shards).float().square()
        copies = [self._size // _number_of_shards(gradient) for gradient in gradients]
        if len(set(copies)) == 1:
            squares /= copies[0]
        else:
            squares /= torch.tensor(copies, device="cpu").to(squares.device, non_blocking=True)
        squares = squares.to(self._group.device, non_blocking=True)
        sums = torch.cat([squares, squares.new_zeros(1) if loss is None else loss.view(1)])
        with self._steps.step("the gradient's norm (FSDP)"):
            for process_group in self.all_groups():
                dist.all_reduce(sums, group=process_group)
        return sums[:-1].sqrt(), sums[-1] / self._size

    def share(self, tensors: Sequence[torch.Tensor]) -> None:
        """Wherever several ranks hold the same part of a tensor, give all of them the first's."""
        for tensor in tensors:
            if groups := self.replica_groups(tensor):
                own = dtensors.local(tensor).detach()
                own.copy_(first_copy(own.to(self._group.device), groups))

    def _axes(self) -> dict[tuple[int, ...], Any]:
        """The process group of each axis that has several ranks, the data-parallel one first."""
        own = {tuple(self._group.members): self._group.links.process_group}
        return {ranks: group for ranks, group in (own | self._outer).items() if len(ranks) > 1}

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
