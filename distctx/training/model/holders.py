"""What the ranks that hold one model do together, going by its `Layout`."""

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
    """The ranks that hold one model. `survey` must be called once it has been sharded.

    A tensor's *owner* is the first of the ranks that hold it together. That is the first rank of
    the stage, or for a rank's own parameter that rank. Names are those of the plain model.

    Args:
        layout: The model's.
        group_of: Gives the group of some ranks.

    Attributes:
        group: All of them.
        stage: Those that have this rank's layers.
        is_divided: Whether any of them lacks a part of the gradient.
        owners: The owners of each entry of any rank's state dict. It is empty if there is just one.
        colliding: The names of the parameters that have several owners, and are in no tie.
        ties: For each name in a tie that the model declares across owners, the tie's source.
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
        #: What `total_norm` has last multiplied the squares by, and for which parameters.
        self._shares: tuple[list[str], torch.Tensor] | None = None

    @property
    def has_stages(self) -> bool:
        """Whether the model is a pipeline."""
        return self.stage.size < self.group.size

    @collective
    def survey(self, model: nn.Module, weights: Callable[[], Mapping[str, Any]]) -> None:
        """Find out what the other ranks hold. `weights` gives this rank's state dict."""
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
        """Sort tensors by which of the ranks `on` have copies of this rank's part, if any do."""
        by_replicas: dict[tuple[int, ...], dict[str, torch.Tensor]] = {}
        for name, tensor in named.items():
            by_replicas.setdefault(self.layout.replicated_over(name, tensor), {})[name] = tensor
        by_group: dict[Group, dict[str, torch.Tensor]] = {}
        for replicas, tensors in by_replicas.items():
            if len(common := set(on).intersection(replicas)) > 1:
                by_group.setdefault(self.group_of(common), {}).update(tensors)
        return by_group

    def share(self, named: Named) -> None:
        """Wherever several ranks hold the same part of a tensor, give all of them the first's."""
        for group, tensors in {self.stage: {}, **self.copies(named, self.layout.stage)}.items():
            objects.sync_params(group, {n: dtensors.local(t) for n, t in tensors.items()}, 0, None)

    def total_norm(
        self, named: Named, norms: torch.Tensor, loss: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The norm of the whole model's gradient, the same on all of its ranks. Collective.

        torch's own cannot mix tensors of different meshes, and knows of no other stage. Here each
        rank adds the squares of what it has, divided by the number of ranks that have the same.

        Args:
            named: The parameters that have gradients here.
            norms: The norm of this rank's part of each gradient.
            loss: This rank's, or None for zero.

        Returns:
            The norm, and the mean of the ranks' `loss` if that could travel with it.
        """
        if not self.is_divided:
            return torch.linalg.vector_norm(norms), None
        if self._shares is None or self._shares[0] != list(named):
            shares = [
                0.0 if name in self._duplicates else 1 / len(self.layout.replicated_over(name, p))
                for name, p in named.items()
            ]
            on_device = torch.tensor(shares, device="cpu").to(norms.device, non_blocking=True)
            self._shares = list(named), on_device
        squares = norms.float().square() * self._shares[1]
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
