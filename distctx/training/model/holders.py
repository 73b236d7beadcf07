"""The collectives among the ranks that hold one model, which follow from its `Layout`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors, marks
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce
from distctx.training.layout import Layout
from distctx.training.model.wrappers import plain_name

Named = Mapping[str, torch.Tensor]


class Holders:
    """The ranks that hold one model. Call `survey` once the model has been sharded.

    A tensor's *owner* is the first of the ranks that hold it together. That is usually the first
    rank of the pipeline stage. For a parameter that belongs to one rank alone, it is that rank. All
    names in the attributes are those of the unwrapped model.

    Args:
        layout: The model's layout.
        group_of: Returns the group of the given ranks.

    Attributes:
        group: All ranks that hold a part of the model.
        stage: The ranks that have the same layers as this rank.
        is_divided: Whether any rank lacks a part of the model's gradient.
        owners: The owners of each entry of any rank's state dict. It is empty if the full model
            has a single owner.
        colliding: The names of the parameters that have several owners, and are not tied weights.
        ties: For each weight that the model declares as tied across owners, the name of its source.
        elsewhere: The names that only other ranks have.
        names_differ: Whether any rank lacks a name that another has.
    """

    def __init__(self, layout: Layout, group_of: Callable[[Iterable[int]], Group]) -> None:
        self.layout, self.group_of = layout, group_of
        self.group, self.stage = group_of(layout.ranks), group_of(layout.stage)
        self.is_divided = self.names_differ = False
        self.owners: dict[str, set[int]] = {}
        self.colliding: list[str] = []
        self.ties: dict[str, str] = {}
        self.elsewhere: set[str] = set()
        #: This rank's copies of tied parameters that an earlier stage has too.
        self._duplicates: set[str] = set()
        #: A cache for `total_norm`: the parameters' names, and the factor for each squared norm.
        self._factors: tuple[list[str], torch.Tensor] | None = None

    @property
    def has_stages(self) -> bool:
        """Whether the model is a pipeline."""
        return self.stage.size < self.group.size

    @collective
    def survey(self, model: nn.Module, weights: Callable[[], Mapping[str, Any]]) -> None:
        """Find out what the other ranks hold. `weights` returns this rank's state dict."""
        tensors = [*model.named_parameters(), *model.named_buffers()]
        owners = {name: self._owner_of(name, tensor) for name, tensor in tensors}
        replicas = [self.layout.replicated_over(name, p) for name, p in model.named_parameters()]
        is_divided = any(len(ranks) < self.group.size for ranks in replicas)
        has_parts = self.has_stages or not set(owners.values()) <= {self.group.members[0]}
        with Call(self.group, "prepare()") as call:
            self.is_divided = call.exchange(is_divided, operator.or_)
            if not call.exchange(has_parts, operator.or_):
                return
            owners = {plain_name(model, name): owner for name, owner in owners.items()}
            own = {name: {owners.get(name, self.stage.members[0])} for name in weights()}
            self.owners = call.exchange(own, _united)
            declared = call.exchange(marks.declared_ties(model), operator.or_)
            names = {plain_name(model, name) for name, _ in model.named_parameters()}
            parameters = call.exchange(names, operator.or_)
            self.elsewhere = self.owners.keys() - own.keys()
            self.names_differ = call.exchange(bool(self.elsewhere), operator.or_)
        for source in set(declared.values()):
            tied = {source, *(name for name in declared if declared[name] == source)}
            tied_owners = {owner for name in tied for owner in self.owners.get(name, ())}
            if len(tied_owners) > 1:
                self.ties.update(dict.fromkeys(tied & self.owners.keys(), source))
                later = [name for name in tied & own.keys() if own[name] != {min(tied_owners)}]
                self._duplicates.update(n for n, _ in tensors if plain_name(model, n) in later)
        several = (name for name, each in self.owners.items() if len(each) > 1)
        self.colliding = [name for name in several if name in parameters and name not in self.ties]

    def copies(self, named: Named, on: Sequence[int]) -> dict[Group, dict[str, torch.Tensor]]:
        """Group tensors by the ranks, among those of `on`, that hold replicas of them.

        A tensor that only one of those ranks holds is left out.
        """
        by_replicas: dict[tuple[int, ...], dict[str, torch.Tensor]] = {}
        for name, tensor in named.items():
            by_replicas.setdefault(self.layout.replicated_over(name, tensor), {})[name] = tensor
        by_group: dict[Group, dict[str, torch.Tensor]] = {}
        for replicas, tensors in by_replicas.items():
            if len(common := set(on).intersection(replicas)) > 1:
                by_group.setdefault(self.group_of(common), {}).update(tensors)
        return by_group

    def share(self, named: Named) -> None:
        """Broadcast each tensor, or shard of one, from the first of the ranks that replicate it."""
        for group, tensors in {self.stage: {}, **self.copies(named, self.layout.stage)}.items():
            objects.sync_params(group, {n: dtensors.local(t) for n, t in tensors.items()}, 0, None)

    def total_norm(
        self, named: Named, norms: torch.Tensor, loss: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Compute the norm of the full model's gradient, equal on all of its ranks. Collective.

        torch's own function cannot mix tensors of different meshes, and does not know about other
        pipeline stages. Here each rank contributes the squared norm of each of its gradients,
        divided by the number of ranks that hold a replica of that gradient.

        Args:
            named: The parameters that have gradients on this rank.
            norms: The norm of this rank's part of each gradient.
            loss: This rank's loss, or None for zero.

        Returns:
            The norm, and the average of the ranks' `loss` if the same all-reduce could compute it.
        """
        if not self.is_divided:
            return torch.linalg.vector_norm(norms), None
        if self._factors is None or self._factors[0] != list(named):
            factors = [
                0.0 if name in self._duplicates else 1 / len(self.layout.replicated_over(name, p))
                for name, p in named.items()
            ]
            on_device = torch.tensor(factors, device="cpu").to(norms.device, non_blocking=True)
            self._factors = list(named), on_device
        squares = norms.float().square() * self._factors[1]
        own = squares.sum().to(self.group.device, non_blocking=True)
        sums = torch.stack([own, torch.zeros_like(own) if loss is None else loss])
        reduce(self.group, sums, "sum", None, None, True, "the gradient's norm")
        return sums[0].sqrt(), None if self.has_stages else sums[1] / self.group.size

    def _owner_of(self, name: str, tensor: torch.Tensor) -> int:
        replicas = self.layout.replicated_over(name, tensor)
        shards = self.layout.sharded_over(name, tensor)
        if len(replicas) * len(shards) == self.stage.size:
            return self.stage.members[0]
        return min(shards if len(shards) > 1 else replicas)


def _united(low: dict[str, set[int]], high: dict[str, set[int]]) -> dict[str, set[int]]:
    return {name: low.get(name, set()) | high.get(name, set()) for name in {**low, **high}}
