"""Putting whole parameters in place of sharded ones for a while, and keeping what is written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors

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
def in_place_of(shards: Sequence[nn.Parameter], places: Places) -> Iterator[None]:
    """Gather the DTensors `shards`, which are at `places`. Only entering is collective."""
    with contextlib.ExitStack() as undo:
        for shard in shards:
            put(places[id(shard)], nn.Parameter(gather(shard, None), shard.requires_grad))
            undo.callback(put_back, shard, places[id(shard)])
        yield


def _keep_writes(shard: nn.Parameter, gathered: torch.Tensor) -> None:
    """Copy this rank's part of a gathered parameter into its shard."""
    shard.requires_grad_(gathered.requires_grad)
    own = dtensors.local(shard).detach()
    if own.numel():
        source = dtensors.local(gathered).detach()
        own.copy_(dtensors.box_of(shard).of(source, dtensors.box_of(gathered)))


def gather(shard: Any, layout: tuple[Any, Any] | None) -> torch.Tensor:
    """A copy of the whole parameter. With a `layout`, it keeps that mesh and those placements."""
    from torch.distributed.tensor import DTensor, Replicate

    value = dtensors.gathered(shard).clone()
    if layout is None:
        return value
    mesh, placements = layout
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def put_back(shard: nn.Parameter, places: Sequence[tuple[nn.Module, str]]) -> None:
    """Put a shard in its places again, with what was written to the parameter that is there."""
    _keep_writes(shard, getattr(*places[0]))
    put(places, shard)
