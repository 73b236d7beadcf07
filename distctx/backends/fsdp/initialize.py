"""Running the user's `init` on a sharded model, with the result that it has on a whole one.

Ordinary code for initialising goes wrong on DTensors without a word: on the CPU every shard gets
the same random numbers, and `weight[padding_idx].zero_()` writes to a copy. So each block is made
whole while `init` visits it, and then keeps its part of the leader's values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors
from distctx.backends.fsdp import whole
from distctx.backends.fsdp.adapter import Unit
from distctx.backends.fsdp.layout import Layout
from distctx.training.model.meta import Init


def initialize(model: nn.Module, init: Init, units: Sequence[Unit], layout: Layout) -> None:
    """Call `init` on each module, in the order of `Module.apply`. Collective."""
    places = whole.places_in(model)
    shards_of: dict[nn.Module, list[nn.Parameter]] = {}
    for unit in units:
        shards_of.setdefault(unit.module, []).extend(unit.shards)
    in_units = {id(shard) for unit in units for shard in unit.shards}
    for parameter in model.parameters():
        if dtensors.is_dtensor(parameter) and id(parameter) not in in_units:
            shards_of.setdefault(places[id(parameter)][0][0], []).append(parameter)

    def visit(module: nn.Module) -> None:
        shards = shards_of.get(module, [])
        with whole.in_place_of(shards, places):
            for child in module.children():
                visit(child)
            # A parent may reach into blocks that are sharded again by now.
            reaches = any(map(dtensors.is_dtensor, module.parameters()))
            with _drawing_whole() if reaches else contextlib.nullcontext():
                init(module)
            if shards:
                layout.share([getattr(*places[id(shard)][0]) for shard in shards])

    with torch.no_grad():
        visit(model)


def _drawing_whole() -> contextlib.AbstractContextManager[Any]:
    """Inside this, filling a DTensor at random draws the whole, and keeps this rank's part."""

    def dispatch(operator: Any, args: Any, kwargs: Any) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not (is_random and args and dtensors.is_dtensor(args[0])):
            return operator(*args, **kwargs)
        target, own = args[0], dtensors.local(args[0])
        drawn = own.new_empty(target.shape)
        if operator(drawn, *args[1:], **kwargs) is not drawn:  # it does not work in place
            return operator(*args, **kwargs)
        own.copy_(dtensors.box_of(target).of(drawn))
        return target

    return autograd_private.dispatching(dispatch)
