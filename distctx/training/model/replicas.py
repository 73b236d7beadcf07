"""Keeping the copies that several ranks hold of a parameter equal.

No check on the loop can see every way to change a weight on one rank, so now and then the ranks
compare a checksum of each parameter, along every axis on which it is replicated. Copies that differ
only by rounding, as kernels that are not deterministic leave them, get the first rank's values
again. A larger difference means that the ranks train different models, and ends the job.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._internal.ranks import name_ranks
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CollectiveMismatch
from distctx.training.loop.nonfinite import Readbacks
from distctx.training.model.wrappers import plain_name
from distctx.training.strategy import Strategy

_CHECK_EVERY = 32
#: The largest difference that counts as rounding, as a share of a parameter's largest value.
_ROUNDING = 1e-5
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_COMPARING = "comparing the ranks' weights"
_CAUSES = (
    "The usual causes are a learning rate that follows each rank's own loss, weights that only "
    "some ranks\nwrite outside engine.editing(), and tensor-parallel ranks with different seeds. "
    "If the ranks are\nmeant to differ, as in local SGD, give prepare compare_weights=False."
)


def compare_if_due(strategy: Strategy, number: int, readbacks: Readbacks) -> None:
    """Compare a model's replicas after updates 1, 2, 4 and so on, and then at an interval.

    On a GPU, the checksums are looked at two updates later.
    """
    layout, when = strategy.layout, f"after update {number}"
    if layout.group.size == 1 or not (number % _CHECK_EVERY == 0 or number.bit_count() == 1):
        return
    _compare_learning_rates(strategy, when)
    for group, own in layout.copies(dict(strategy.model.named_parameters())).items():
        if copies := {plain_name(strategy.model, n): c for n, c in own.items() if is_plain(c)}:
            sums = torch.stack([_checksum(each).to(group.device) for each in copies.values()])
            readbacks.request(sums, functools.partial(_settle, group, copies, when))


@collective
def _compare_learning_rates(strategy: Strategy, when: str) -> None:
    """Refuse rates that differ, which no checksum shows if each rank updates a shard."""
    groups = (group for each in strategy.optimizers for group in each.param_groups)
    own = tuple(group["lr"] for group in groups if isinstance(group.get("lr"), float))
    with Call(strategy.layout.group, _COMPARING) as call:
        seen = call.exchange({own: call.group.state.rank}, _first_two)
    if len(seen) > 1:
        rates = " and ".join(f"{list(each)} on rank {rank}" for each, rank in seen.items())
        _fail(call.group, f"{when}, the learning rates are {rates}")


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the bit patterns, which is exact in any order, and takes NaN as equal to NaN."""
    values = tensor.detach().reshape(-1).contiguous()
    integers = _INTEGERS[min(values.element_size(), 4)]
    return values.view(integers).sum(dtype=integers).long()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is dense, has memory, and is of no subclass that computes in its own way."""
    if nn.parameter.is_lazy(tensor) or type(tensor.data) is not torch.Tensor:
        return False
    return tensor.layout == torch.strided and not tensor.is_meta


@collective
def _settle(group: Group, copies: Mapping[str, torch.Tensor], when: str, sums: Any) -> None:
    """Repair or refuse each of this rank's `copies` whose checksum is not that of all others."""
    with Call(group, _COMPARING) as call:
        agreed = call.exchange(dict(zip(copies, sums.tolist(), strict=True)), objects.agreement)
    for name in (name for name in copies if agreed[name] is None):
        own = copies[name].detach()
        objects.sync_params(group, first := own.clone(), 0, name)
        with Call(group, _COMPARING) as call:
            far = call.exchange(
                set() if _is_rounding(own, first) else {group.state.rank}, set.union
            )
        if far:
            _fail(group, f"{when}, {name} differs between {name_ranks(far)} and the first rank")
        own.copy_(first)


def _is_rounding(own: torch.Tensor, first: torch.Tensor) -> bool:
    if not (own.numel() and own.is_floating_point()):
        return torch.equal(own, first)
    share = max(_ROUNDING, torch.finfo(own.dtype).eps)
    limit = share * float(first.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(own, first, rtol=0, atol=limit, equal_nan=True).all())


def _first_two(low: Mapping[Any, int], high: Mapping[Any, int]) -> dict[Any, int]:
    """Two of the values that ranks have, each with the lowest rank that has it."""
    return dict(list({**low, **high, **low}.items())[:2])


def _fail(group: Group, finding: str) -> NoReturn:
    failure = group.state.failure
    failure.record(CollectiveMismatch(f"{finding}, so they train different models.\n{_CAUSES}"))
    failure.throw()
