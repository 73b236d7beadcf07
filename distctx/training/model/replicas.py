"""Keeping the copies that several ranks hold of a parameter equal.

No check on the loop can see every way to change a weight on one rank, so now and then the ranks
compare a checksum of each parameter, along every axis on which it is replicated. Copies that differ
only by rounding, as kernels that are not deterministic leave them, get the first rank's values
again. A larger difference means that the ranks train different models, and ends the job.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters import dtensors
from distctx._internal.ranks import name_ranks
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CollectiveMismatch
from distctx.training.loop.nonfinite import Readbacks
from distctx.training.model.wrappers import plain_name, shared_parameters, unwrap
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


class _Replica(NamedTuple):
    """This rank's copy of a parameter or of its shard, and the groups that hold the others."""

    name: str
    values: torch.Tensor
    groups: Sequence[Any]


class ReplicaCheck:
    """Compares one model's replicas after updates 1, 2, 4 and so on, and then at an interval."""

    def __init__(self, group: Group, strategy: Strategy) -> None:
        self._group, self._strategy, self._layout = group, strategy, strategy.layout

    def after_update(self, number: int, readbacks: Readbacks) -> None:
        """Start a comparison if one is due. On a GPU, its result is looked at two updates later."""
        is_due = number % _CHECK_EVERY == 0 or number.bit_count() == 1
        if is_due and self._layout.all_groups():
            when = f"after update {number}"
            flags = self._find_unequal(when)
            readbacks.request(flags, functools.partial(_settle, self._group, self._strategy, when))

    @collective
    def _find_unequal(self, when: str) -> torch.Tensor:
        """A flag for each replica, the same on all ranks, that says whether its copies differ."""
        replicas, device = _replicas(self._strategy), self._group.device
        with Call(self._group, _COMPARING) as call:
            self._compare_learning_rates(call, when)
            flags = torch.zeros(len(replicas), dtype=torch.int64, device=device)
            own = [_checksum(each.values).to(device) for each in replicas]
            nothing = flags.new_zeros(())
            for process_group in dict.fromkeys(g for each in replicas for g in each.groups):
                pairs = zip(own, replicas, strict=True)
                sums = torch.stack([s if process_group in r.groups else nothing for s, r in pairs])
                extremes = _largest(torch.stack([sums, -sums]), [process_group])
                flags += extremes[0] + extremes[1]
            return _largest(flags, self._layout.all_groups()) if replicas else flags

    def _compare_learning_rates(self, call: Call, when: str) -> None:
        """Refuse rates that differ, which no checksum shows if each rank updates a shard."""
        groups = (group for each in self._strategy.optimizers for group in each.param_groups)
        own = tuple(group["lr"] for group in groups if isinstance(group.get("lr"), float))
        seen = call.exchange({own: self._group.state.rank}, _first_two)
        if len(seen) > 1:
            rates = " and ".join(f"{list(each)} on rank {rank}" for each, rank in seen.items())
            _fail(self._group, f"{when}, the learning rates are {rates}")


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


def _replicas(strategy: Strategy) -> list[_Replica]:
    model = unwrap(strategy.model)
    return [
        _Replica(name, dtensors.local(parameter).detach(), groups)
        for name, parameter in shared_parameters(model).items()
        if (groups := strategy.layout.replica_groups(parameter))
        and is_plain(dtensors.local(parameter))
    ]


def _settle(group: Group, strategy: Strategy, when: str, flags: torch.Tensor) -> None:
    """Repair or refuse each replica whose copies were found to differ."""
    if flags.any():
        for replica, is_unequal in zip(_replicas(strategy), flags.tolist(), strict=False):
            if is_unequal:
                _repair(group, strategy, replica, when)


@collective
def _repair(group: Group, strategy: Strategy, replica: _Replica, when: str) -> None:
    every_axis, world_size = strategy.layout.all_groups(), strategy.ctx.launch_info.world_size
    with Call(group, _COMPARING) as call:
        call.exchange()
        own = replica.values.to(group.device)
        first = first_copy(own, replica.groups)
        is_far = torch.zeros(world_size, dtype=torch.int64, device="cpu")
        is_far[group.state.rank] = not _is_rounding(own, first)
        ranks = _largest(is_far.to(group.device), every_axis).cpu().nonzero().flatten().tolist()
    if ranks:
        name = plain_name(unwrap(strategy.model), replica.name)
        _fail(group, f"{when}, {name} differs between {name_ranks(ranks)} and the first rank")
    replica.values.copy_(first)


def first_copy(own: torch.Tensor, process_groups: Sequence[Any]) -> torch.Tensor:
    """A new tensor with the values that the first rank along all of these groups has."""
    first = own.clone(memory_format=torch.contiguous_format)
    for process_group in process_groups:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        process_group.broadcast([first], options).wait()
    return first


def _is_rounding(own: torch.Tensor, first: torch.Tensor) -> bool:
    if not (own.numel() and own.is_floating_point()):
        return torch.equal(own, first)
    share = max(_ROUNDING, torch.finfo(own.dtype).eps)
    limit = share * float(first.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(own, first, rtol=0, atol=limit, equal_nan=True).all())


def _largest(values: torch.Tensor, process_groups: Sequence[Any]) -> torch.Tensor:
    for process_group in process_groups:
        dist.all_reduce(values, dist.ReduceOp.MAX, process_group)
    return values


def _first_two(low: Mapping[Any, int], high: Mapping[Any, int]) -> dict[Any, int]:
    """Two of the values that ranks have, each with the lowest rank that has it."""
    return dict(list({**low, **high, **low}.items())[:2])


def _fail(group: Group, finding: str) -> NoReturn:
    failure = group.state.failure
    failure.record(CollectiveMismatch(f"{finding}, so they train different models.\n{_CAUSES}"))
    failure.throw()
