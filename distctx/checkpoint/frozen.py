"""Leaving frozen parameters out of a checkpoint, and checking that a resumed job has the same.

A checkpoint keeps a checksum in place of each such parameter. The checksum is a sum of the values'
bit patterns, so the ranks can add it up from their shards, and it is the same under any backend and
world size. Each pattern is first multiplied by a number that depends on its position. Otherwise a
mask whose ones have moved would look unchanged. Format 1 has the plain sum.

Not every frozen parameter can be loaded again from the base model: a layer may be frozen after it
has been trained, and a momentum teacher is updated without gradients. So a parameter is left out
only if it was frozen when `ctx.checkpoints` was called, and still has the values that it had then.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from distctx._adapters import dtensors, opaque
from distctx._adapters.dtensors import Box
from distctx._internal.stateful import Stateful
from distctx.checkpoint.kinds import weights_in
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import named_barrier
from distctx.errors import CheckpointError
from distctx.training.model.replicas import is_plain
from distctx.training.model.wrappers import plain_name
from distctx.training.state.deferred import Deferred, own_boxes

#: For each parameter's name, its shape and its checksum, and since format 2 also `_BY_PLACE`.
Checksums = dict[str, tuple[Any, ...]]
_BY_PLACE = "by place"
#: How many elements are summed at a time, which bounds the memory that their products take.
_BLOCK = 2**20


class FrozenBase:
    """The checksums of a state's frozen parameters, taken when this is created. Collective."""

    @collective
    def __init__(self, group: Group, held: Mapping[str, Stateful]) -> None:
        named_barrier(group, "checkpoints(skip_frozen=True)", patient=True)
        self._group, self._first = group, {}
        for name, each in held.items():
            if each.model is not None:
                named = each.model.named_parameters(remove_duplicate=False)
                frozen = [plain_name(each.model, key) for key, p in named if not p.requires_grad]
                self._first[name] = _checksums(group, each.weights(), frozen)

    def leave_out(self, state: dict[str, Any]) -> None:
        """Replace the unchanged parameters in a captured `state` with checksums. Collective."""
        for name, first in self._first.items():
            weights = weights_in(state[name])
            now = _checksums(self._group, weights, first)
            changed = {key for key in first if now.get(key) != first[key]}
            with Call(self._group, "comparing frozen parameters", patient=True) as call:
                changed = call.exchange(changed, set.union)
            state[name]["frozen"] = {key: first[key] for key in first if key not in changed}
            for key in state[name]["frozen"]:
                del weights[key]


def fill_in(group: Group, held: Mapping[str, Stateful], saved: Mapping[str, Any]) -> None:
    """Add the frozen parameters that `saved` lacks, taking them from the models. Collective.

    Raises:
        CheckpointError: A model's parameter does not have the checksum that was saved for it.
    """
    problem = None
    for name, each in held.items():
        if each.model is not None and (listed := saved.get(name, {}).get("frozen")):
            elsewhere = each.holders.elsewhere if each.holders else ()
            expected = {key: value for key, value in listed.items() if key not in elsewhere}
            weights = each.weights()
            by_place = any(_BY_PLACE in each for each in listed.values())
            found = _checksums(group, weights, expected, by_place)
            if other := next((key for key in expected if found.get(key) != expected[key]), None):
                problem = problem or f"{name}/{other}"
            weights_in(saved[name]).update({key: weights[key] for key in found})
    if problem:
        raise CheckpointError(
            f"it was saved with skip_frozen=True on another base model: {problem} is missing here, "
            "or has other values. Load the same pretrained weights before you restore"
        )


def _can_be_summed(tensor: torch.Tensor | None) -> bool:
    return (
        tensor is not None and is_plain(tensor) and not (tensor.is_quantized or tensor.is_complex())
    )


def _checksums(
    group: Group, weights: Mapping[str, Any], names: Collection[str], by_place: bool = True
) -> Checksums:
    """The checksums of the `weights` with these `names`, except those that cannot be summed."""
    sums: dict[str, torch.Tensor] = {}
    #: The names of the sharded weights, by how they are sharded.
    layouts: dict[Any, list[str]] = {}
    for name in sorted(weights.keys() & set(names)):
        value = weights[name]
        pieces = (
            [value.own[1]] if isinstance(value, Deferred) and value.own else opaque.pieces(value)
        )
        if all(map(_can_be_summed, pieces)):
            is_wrapper = opaque.is_wrapper(dtensors.local(value))
            boxes = [
                pair for p in (pieces if is_wrapper else [value]) for pair in own_boxes(p).items()
            ]
            sums[name] = torch.zeros((), dtype=torch.int64, device=group.device)
            for box, data in boxes:
                sums[name] += _sum(box, data, by_place).to(group.device)
            if isinstance(value, Deferred):
                layouts.setdefault(None, []).append(name)
            elif dtensors.is_dtensor(value):
                layouts.setdefault((value.device_mesh, value.placements), []).append(name)
    for layout, sharded in layouts.items():
        parts = torch.stack([sums[name] for name in sharded])
        if layout is None:
            # The sums are meant to wrap around, which `all_reduce` would refuse as an overflow.
            with Call(group, "summing frozen parameters", patient=True) as call:
                parts = call.exchange(parts.cpu(), torch.add)
        else:
            axes = [axis for axis, each in enumerate(layout[1]) if not each.is_replicate()]
            parts = dtensors.sum_over(layout[0], axes, parts)
        sums.update(zip(sharded, parts, strict=True))
    mark = [_BY_PLACE] * by_place
    return {name: (tuple(weights[name].shape), int(each), *mark) for name, each in sums.items()}


def _sum(box: Box, data: torch.Tensor, by_place: bool) -> torch.Tensor:
    """One box's part of a checksum, modulo 2**64. Each factor is a product over the axes."""
    if not (by_place and box.sizes):
        return data.float().contiguous().view(torch.int32).sum(dtype=torch.int64)
    factors = [_factors(axis, *run, data.device) for axis, run in enumerate(zip(*box, strict=True))]
    rows, totals = max(_BLOCK // math.prod(box.sizes[1:]), 1), []
    for block, first in zip(data.split(rows), factors[0].split(rows), strict=True):
        bits = block.float().contiguous().view(torch.int32).long()
        if block.element_size() > 4:  # what a cast to fp32 has lost
            bits += (block - block.float().to(block.dtype)).float().contiguous().view(torch.int32)
        for each in reversed([first, *factors[1:]]):
            bits = bits.mul_(each).sum(-1)
        totals.append(bits)
    return torch.stack(totals).sum()


def _factors(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """A pseudo-random odd number for each index. Saved checksums depend on these exact numbers."""
    mixed = torch.arange(start + 1, start + count + 1, device=device) + (axis << 40)
    for _ in range(3):
        mixed = mixed * 0x2545F4914F6CDD1D
        mixed = mixed ^ (mixed >> 29)
    return mixed | torch.ones_like(mixed)
