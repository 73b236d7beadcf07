"""Putting whole parameters in place of sharded ones for a while, and keeping what is written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors
from distctx._adapters.fsdp_private import Unit

#: By a parameter's `id`, each module and attribute that holds it. A tied one has several.
Places = dict[int, list[tuple[nn.Module, str]]]


def places_in(model: nn.Module) -> Places:
    """Where the model's parameters are."""
    places: Places = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return places


def put(places: Sequence[tuple[nn.Module, str]], parameter: nn.Parameter) -> None:
    """Make `parameter` the one that each of `places` holds."""
    for module, name in places:
        setattr(module, name, parameter)


@contextlib.contextmanager
def in_place_of(
    shards: Sequence[nn.Parameter], places: Places, layouts: Mapping[int, tuple[Any, Any]]
) -> Iterator[None]:
    """Gather `shards`, one at a time. Entering is collective; leaving is not.

    Args:
        shards: DTensors.
        places: Where they are.
        layouts: By `id`, the mesh and placements of those that must stay tensor-parallel.
    """
    with contextlib.ExitStack() as undo:
        for shard in shards:
            with torch.no_grad(), torch.inference_mode(False):
                value = _gather(shard, layouts.get(id(shard)))
                put(places[id(shard)], nn.Parameter(value, shard.requires_grad))
            undo.callback(_put_back, shard, places[id(shard)])
        yield


def keep_writes(shard: nn.Parameter, gathered: torch.Tensor) -> None:
    """Copy this rank's part of a gathered parameter into its shard."""
    shard.requires_grad_(gathered.requires_grad)
    own = dtensors.local(shard).detach()
    if own.numel():
        source = dtensors.local(gathered).detach()
        own.copy_(dtensors.box_of(shard).of(source, dtensors.box_of(gathered)))


class LeftGathered:
    """Reshards what FSDP leaves gathered after a forward pass, in hope of a backward pass.

    If none comes, `model.parameters()` yields those copies. A write to them would be lost, and an
    update of the shards would go unseen by the next forward pass.
    """

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = units
        self._versions: dict[int, int] = {}

    def note_forward(self) -> None:
        """Remember how the copies are now, to notice a write."""
        copies = (copy for unit in self._units if unit.is_gathered for copy in unit.gathered)
        self._versions = {id(copy): autograd_private.version(copy) for copy in copies}

    def reshard(self) -> None:
        """Put the shards back, with whatever was done to the copies."""
        for unit in self._units:
            if not unit.is_gathered:
                continue
            for shard, copy in zip(unit.shards, unit.gathered, strict=True):
                if id(copy) in self._versions:
                    shard.requires_grad_(copy.requires_grad)
                    if self._versions[id(copy)] != autograd_private.version(copy):
                        keep_writes(shard, copy)
            unit.reshard()
        self._versions = {}


def _gather(shard: Any, layout: tuple[Any, Any] | None) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    value = dtensors.gathered(shard).clone()
    if layout is None:
        return value
    mesh, placements = layout
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def _put_back(shard: nn.Parameter, places: Sequence[tuple[nn.Module, str]]) -> None:
    keep_writes(shard, getattr(*places[0]))
    put(places, shard)
