"""Keeping the replicas of each parameter equal across ranks.

No check on the loop can see every way to change a weight on one rank. So now and then the ranks
compare a checksum of each parameter, along every axis on which it is replicated. Replicas that
differ only by rounding, as nondeterministic kernels leave them, get the first rank's values again.
A larger difference means that the ranks are training different models, and ends the job.
"""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors, marks
from distctx._internal.ranks import name_ranks
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce
from distctx.errors import CollectiveMismatch
from distctx.training.loop.nonfinite import Readbacks
from distctx.training.model.holders import Named
from distctx.training.model.wrappers import plain_name
from distctx.training.strategy import Strategy

#: The largest difference that counts as rounding, relative to a parameter's largest value.
_ROUNDING = 1e-5
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_COMPARING = "comparing the ranks' weights"
_CAUSES = (
    "The usual causes are a learning rate that follows each rank's own loss, and weights that only"
    "\nsome ranks write outside engine.editing(). If the ranks are meant to differ, as in local "
    "SGD,\ngive prepare compare_weights=False."
)
_CAUSES_UNDER_WRAPPER = (
    "The usual causes are a loop that calls the plain module, and not what wrap_ddp has returned, "
    "so\nthat no gradient is averaged; and weights that only some ranks write. If the ranks are "
    "meant to\ndiffer, as in local SGD, give wrap_ddp compare_weights=False."
)
_CAUSES_ALONG_PEERS = (
    "The usual causes are a layer that sees only a part of its input and is missing from the\n"
    "tensor-parallel plan, and tensor-parallel ranks with different seeds or batches. Load through"
    "\nengine.data_parallel. For ranks along an axis to get different batches, as for experts,"
    "\nname it 'ep' and call prepare on a context that has it."
)


def compare(strategy: Strategy, when: str, readbacks: Readbacks) -> None:
    """Compare an engine's replicas. On a GPU, the checksums are read two updates later."""
    holders = strategy.holders
    _compare_learning_rates(strategy, when)
    named = dict(strategy.model.named_parameters())
    for group, own in holders.copies(named, holders.layout.stage).items():
        copies = _comparable({plain_name(strategy.model, name): own[name] for name in own})
        settle = functools.partial(_settle, group, copies, (when, _CAUSES))
        sums = [checksum(each).to(group.device, non_blocking=True) for each in copies.values()]
        readbacks.request(torch.stack(sums) if sums else torch.zeros(0), settle)


def even_out(
    strategy: Strategy, ranks: Sequence[int], digest: Callable[[torch.Tensor], str]
) -> None:
    """Repair the parameters and optimizer state that differ only by rounding among `ranks`.

    A save calls it with its own `digest`, because differences in the last bits often cancel out in
    a `checksum`.
    """
    holders, named = strategy.holders, dict(strategy.model.named_parameters())
    for group, own in holders.copies(named, ranks).items():
        states = (
            (n, each.state.get(p, {})) for each in strategy.optimizers for n, p in own.items()
        )
        copies = _comparable(own | {f"{n}/{k}": v for n, state in states for k, v in state.items()})
        _settle(group, copies, None, list(map(digest, copies.values())))


@collective
def _compare_learning_rates(strategy: Strategy, when: str) -> None:
    """Fail if the learning rates differ. No checksum shows that if each rank updates a shard."""
    groups = (group for each in strategy.optimizers for group in each.param_groups)
    own = tuple(group["lr"] for group in groups if isinstance(group.get("lr"), float))
    with Call(strategy.holders.stage, _COMPARING) as call:
        seen = call.exchange({own: call.group.state.rank}, _first_two)
    if len(seen) > 1:
        rates = " and ".join(f"{list(each)} on rank {rank}" for each, rank in seen.items())
        _fail(call.group, f"{when}, the learning rates are {rates}", _CAUSES)


def _comparable(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """This rank's part of each value that is a tensor of an ordinary kind."""
    own = {name: dtensors.local(value) for name, value in named.items() if torch.is_tensor(value)}
    return {name: tensor.detach() for name, tensor in own.items() if is_plain(tensor)}


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the bit patterns, which is exact in any order, and takes NaN as equal to NaN."""
    values = tensor.detach().reshape(-1).contiguous()
    integers = _INTEGERS[min(values.element_size(), 4)]
    return values.view(integers).sum(dtype=integers).long()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is dense, has memory, and is not of a subclass with its own operators."""
    if nn.parameter.is_lazy(tensor) or type(tensor.data) is not torch.Tensor:
        return False
    return tensor.layout == torch.strided and not tensor.is_meta


@collective
def _settle(group: Group, copies: Named, blame: tuple[str, str] | None, sums: Any) -> None:
    """Compare checksums, and repair each replica that differs by rounding or fail if by more.

    Args:
        group: The ranks that hold the replicas.
        copies: This rank's replicas. One that some rank lacks, or has cast or moved, is skipped.
        blame: For the error, when the comparison takes place and the usual causes of a difference.
            With None, a large difference is left alone and is not an error.
        sums: The checksum of each replica, in a tensor or a list.
    """
    sums = sums.tolist() if isinstance(sums, torch.Tensor) else sums
    keys = [(name, objects.describe_tensor(copy)) for name, copy in copies.items()]
    with Call(group, _COMPARING) as call:
        agreed = call.exchange(dict(zip(keys, sums, strict=True)), _in_common)
    for name, _ in (key for key in agreed if agreed[key] is None):
        objects.sync_params(group, first := copies[name].clone(), 0, name)
        is_close = _is_rounding(copies[name], first)
        with Call(group, _COMPARING) as call:
            far = call.exchange(set() if is_close else {group.state.rank}, operator.or_)
        if not far:
            copies[name].copy_(first)
        elif blame:
            finding = f"{blame[0]}, {name} differs between {name_ranks(far)} and the first rank"
            _fail(group, finding, blame[1])


def _in_common(low: Mapping[Any, Any], high: Mapping[Any, Any]) -> dict[Any, Any]:
    """The keys that both have, each with its value, or with None if the two differ."""
    return {key: value if value == high[key] else None for key, value in low.items() if key in high}


def _is_rounding(own: torch.Tensor, first: torch.Tensor) -> bool:
    if not (own.numel() and own.is_floating_point()):
        return torch.equal(own, first)
    share = max(_ROUNDING, torch.finfo(own.dtype).eps)
    limit = share * float(first.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(own, first, rtol=0, atol=limit, equal_nan=True).all())


def _first_two(low: Mapping[Any, int], high: Mapping[Any, int]) -> dict[Any, int]:
    """Merge two ranks' `{value: rank}`, keeping two values, each with its lowest rank."""
    return dict(list({**low, **high, **low}.items())[:2])


def _fail(group: Group, finding: str, causes: str) -> NoReturn:
    failure = group.state.failure
    failure.record(CollectiveMismatch(f"{finding}, so they train different models.\n{causes}"))
    failure.throw()


# The gradients of parameters that are replicated across tensor-parallel ranks, or *peers*.
#
# In theory the peers compute the same gradient. But nondeterministic kernels round it differently,
# and Adam turns a small difference into a large step. So the gradient is averaged. Averaging alone
# would hide a layer that is missing from the plan, for which each peer has only a part of the
# gradient, so large differences are an error.


#: The tolerance is bfloat16's, because a model may compute in it without the engine knowing.
_EPSILON = torch.finfo(torch.bfloat16).eps


def average_along_peers(strategy: Strategy, when: str | None) -> None:
    """Average the gradients that the peers replicate.

    If `when` is given, also fail on a gradient that differed by more than rounding, and begin the
    error with that text.
    """
    holders = strategy.holders
    named = {n: p for n, p in strategy.model.named_parameters() if p.grad is not None}
    gradients = {n: dtensors.local(p.grad) for n, p in named.items() if p.grad is not None}
    for group, own in holders.copies(named, holders.layout.peers).items():
        dense = {name: gradients[name] for name in own if not gradients[name].is_sparse}
        before = [gradient.clone() for gradient in dense.values()] if when else []
        reduce(group, dense, "mean", None, None, True, "gradients that peers have copies of")
        if before and (name := _first_too_far(dense, before, list(gradients.values()))):
            finding = f"the gradient of {plain_name(strategy.model, name)} differs between"
            _fail(group, f"{when}, {finding} {name_ranks(group.members)}", _CAUSES_ALONG_PEERS)


def _first_too_far(
    means: Named, own: Sequence[torch.Tensor], every: list[torch.Tensor]
) -> str | None:
    """The name of the first gradient that is further from the peers' mean than rounding explains.

    A gradient that should be zero consists only of rounding error. So the limit also grows with the
    norm of `every` gradient together.
    """
    sizes = autograd_private.norms(list(means.values())).float()
    differences = autograd_private.norms(list(map(torch.Tensor.sub_, own, means.values())))
    total = torch.linalg.vector_norm(autograd_private.norms(every).float()).to(sizes.device)
    are_far = (differences > _EPSILON * (4 * sizes + total / 4)).tolist()
    return next((name for name, is_far in zip(means, are_far, strict=True) if is_far), None)


# Models that `wrap_ddp` has wrapped. No engine sees their updates, so their replicas are compared
# at each save, and when the `with` block ends.


#: Each wrapped module, with its group and a number that identifies it on all of those ranks.
_wrapped: weakref.WeakKeyDictionary[nn.Module, tuple[Group, int]] = weakref.WeakKeyDictionary()
#: For each such module's channel and number, how many ranks still have it.
Counts = collections.Counter[tuple[str, int]]


def note_wrapped(model: nn.Module, group: Group | None, number: int) -> None:
    """Register `model` for comparison across `group`, or unregister it if `group` is None."""
    _wrapped.pop(model, None)
    if group is not None:
        _wrapped[model] = (group, number)


def compare_wrapped(
    model: nn.Module, when: str, ranks: Sequence[int], digest: Callable[[torch.Tensor], object]
) -> None:
    """Compare each wrapped module in `model` whose replicas are all on `ranks`. Collective."""
    for module in filter(_wrapped.__contains__, model.modules()):
        if (group := _wrapped[module][0]).is_open and set(group.members) <= set(ranks):
            own = marks.ignored_by_ddp(module)
            named = {n: p for n, p in module.named_parameters() if p.requires_grad and n not in own}
            copies = _comparable(named)
            _settle(
                group, copies, (when, _CAUSES_UNDER_WRAPPER), list(map(digest, copies.values()))
            )


class WrappedAtExit:
    """This rank's wrapped models at the end of the `with` block.

    Ranks collect garbage at different times, so they first add up their `counts` to learn which
    models all of them still have.
    """

    def __init__(self, world: Group) -> None:
        self._models = {
            (group.communicator.channel, number): (model, group.members)
            for model, (group, number) in list(_wrapped.items())
            if group.state is world.state and group.size > 1
        }
        self.counts = Counts(self._models.keys())

    def compare(self, counts: Counts) -> None:
        """Compare the models that all of their ranks still have, given the sum of the `counts`."""
        for key, (model, ranks) in sorted(self._models.items(), key=operator.itemgetter(0)):
            if counts[key] == len(ranks):
                compare_wrapped(model, "at the end of the block", ranks, lambda p: int(checksum(p)))
