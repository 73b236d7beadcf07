"""Noticing that ranks no longer hold the same weights.

No check on the loop can see every way to change a weight on one rank, so now and then the ranks
compare a checksum of each parameter. It is only a warning, as some methods diverge on purpose.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from distctx._adapters import deepspeed_private
from distctx._adapters.dtensors import is_dtensor
from distctx._internal import frames
from distctx._internal.ranks import name_ranks
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import DivergenceWarning
from distctx.training.models import plain_name, shared_parameters

_CHECK_EVERY = 1024
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_warned_of: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_due(update: int) -> bool:
    """Whether to compare after this update: 1, 2, 4 and so on, and then at a steady interval."""
    return update % _CHECK_EVERY == 0 or update.bit_count() == 1


def checksums(model: nn.Module) -> tuple[list[str], torch.Tensor]:
    """The name and checksum of each parameter that all ranks should hold alike."""
    replicated = {
        plain_name(model, name): parameter
        for name, parameter in shared_parameters(model).items()
        if _is_replicated(parameter)
    }
    sums = [_checksum(parameter) for parameter in replicated.values()]
    device = next((each.device for each in sums if not each.is_cpu), torch.device("cpu"))
    return list(replicated), torch.stack([s.to(device) for s in sums]) if sums else torch.empty(0)


@collective
def compare(
    group: Group, model: nn.Module | None, when: str, names: Sequence[str], sums: torch.Tensor
) -> None:
    """Warn, once for each model, if the ranks' checksums differ. They were taken `when`."""
    mine = dict(zip(names, sums.tolist(), strict=True))
    with Call(group, "comparing the ranks' weights", patient=True) as call:
        common = call.exchange(hash(tuple(mine.values())), lambda a, b: a if a == b else None)
        if common is not None:
            return
        agreed = call.exchange(mine, _agreement)
        name = next((name for name, value in agreed.items() if value is None), None)
        values = call.exchange([mine.get(name or "")], lambda low, high: low + high)
    if name is None or model in _warned_of:
        return
    if model is not None:
        _warned_of.add(model)
    ((usual, _),) = collections.Counter(values).most_common(1)
    odd = [rank for rank, value in zip(group.members, values, strict=True) if value != usual]
    rest = set(group.members).difference(odd)
    frames.warn(
        f"{when}, {name} differs between {name_ranks(rest)} and {name_ranks(odd)}, so they train "
        "different models, and a checkpoint holds only the leader's. Change weights in the same "
        "way on every rank, or inside engine.editing(), and share every gradient. ctx.sync_params "
        "makes the ranks' copies equal.",
        DivergenceWarning,
    )


def _agreement(low: dict[str, int | None], high: dict[str, int | None]) -> dict[str, int | None]:
    return {name: value if high.get(name) == value else None for name, value in low.items()}


def _is_replicated(parameter: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or deepspeed_private.differs_by_rank(parameter):
        return False
    plain = type(parameter.data) is torch.Tensor and parameter.layout == torch.strided
    return plain and not (parameter.is_meta or is_dtensor(parameter))


def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    """The sum of the bit patterns, which is exact in any order, and takes NaN as equal to NaN."""
    values = parameter.detach().reshape(-1).contiguous()
    integers = _INTEGERS[min(values.element_size(), 4)]
    return values.view(integers).sum(dtype=integers).int()
