"""Which ranks hold each of a model's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distctx._adapters import dtensors, marks
from distctx.collectives import objects
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce

if TYPE_CHECKING:
    from distctx.context import DistributedContext


class Layout:
    """The ranks that hold one model. All of the data-parallel ranks `ctx` construct it together.

    Attributes:
        group: All of them: the data-parallel ranks, and those of the DTensors' meshes.
        peers: Those that get this rank's batches, as under tensor parallelism.
    """

    def __init__(self, ctx: DistributedContext, model: nn.Module) -> None:
        self._scope, self._own = ctx._scope("prepare"), marks.ignored_by_ddp(model)
        own, tensors = self._scope.group, filter(dtensors.is_dtensor, model.parameters())
        spanned = {rank for tensor in tensors for rank in dtensors.ranks_of(tensor)}
        with Call(own, "prepare()") as call:
            self.group = self._scope.group_of(call.exchange({*own.members, *spanned}, set.union))
        self.peers = self._with_equal(own.rank)
        self._replicas: dict[Any, tuple[int, ...]] = {None: tuple(self.group.members)}

    def replicated_over(self, name: str, tensor: Any) -> tuple[int, ...]:
        """The ranks that hold this rank's part of a tensor. It is collective for a new layout."""
        if name in self._own or marks.differs_by_rank(tensor):
            return (self.group.state.rank,)
        kind = (tensor.device_mesh, tensor.placements) if dtensors.is_dtensor(tensor) else None
        if kind not in self._replicas:
            self._replicas[kind] = self._with_equal(dtensors.shard_index(tensor))
        return self._replicas[kind]

    def copies(self, named: Mapping[str, torch.Tensor]) -> dict[Group, dict[str, torch.Tensor]]:
        """For each group of ranks that has copies of some of these tensors, this rank's copies."""
        by_group: dict[Group, dict[str, torch.Tensor]] = {}
        for name, tensor in named.items():
            if len(ranks := self.replicated_over(name, tensor)) > 1:
                by_group.setdefault(self._scope.group_of(ranks), {})[name] = dtensors.local(tensor)
        return by_group

    def share(self, named: Mapping[str, torch.Tensor]) -> None:
        """Wherever several ranks hold the same part of a tensor, give all of them the first's."""
        for group, tensors in {self.group: {}, **self.copies(named)}.items():
            objects.sync_params(group, tensors, 0, None)

    def total_norm(
        self, named: Mapping[str, torch.Tensor], norms: torch.Tensor, loss: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The norm of the full gradient, and the ranks' mean `loss` if that took an all-reduce."""
        copies = [len(self.replicated_over(name, tensor)) for name, tensor in named.items()]
        if set(copies) == {self.group.size}:
            return torch.linalg.vector_norm(norms), None
        divisors = torch.tensor(copies, device="cpu").to(norms.device, non_blocking=True)
        own = (norms.float().square() / divisors).sum().to(self.group.device, non_blocking=True)
        sums = torch.stack([own, torch.zeros_like(own) if loss is None else loss])
        reduce(self.group, sums, "sum", None, None, True, "the gradient's norm")
        return sums[0].sqrt(), sums[1] / self.group.size

    def _with_equal(self, value: object) -> tuple[int, ...]:
        every = objects.gather_objects(Call(self.group, "prepare()"), value)
        pairs = zip(self.group.members, every, strict=True)
        return tuple(rank for rank, each in pairs if each == value)
