"""Making `SyncBatchNorm` use the ranks of the context that trains the model.

On a GPU, torch's layer would synchronize over the whole job, even inside a `ctx.split`. On the CPU
it does not run at all, so this module has an implementation with which a GPU script can be tried
anywhere. Both cases change the layer's class until the `with` block ends, because a process group
among the layer's attributes would break `deepcopy`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distctx._internal.patches import Patches
from distctx.collectives.concat import all_concat
from distctx.collectives.group import Group


class _Ranks:
    """Holds a layer's group. A deep copy of the layer keeps the group, and a pickle drops it."""

    def __init__(self, group: Group | None = None) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> _Ranks:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ranks, ()


class CpuSyncBatchNorm(nn.BatchNorm1d):
    """The class of a `SyncBatchNorm` layer while a `with` block on the CPU is open."""

    _ranks: _Ranks

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalise with the statistics of all ranks' batches together."""
        group = self._ranks.group
        x = input.reshape(*input.shape[:2], math.prod(input.shape[2:]))
        if not self.training or group is None or not group.is_open:
            return super().forward(x).reshape(input.shape)
        precise, count = x.to(torch.promote_types(x.dtype, torch.float32)), len(x) * x.shape[2]
        own_mean = precise.sum((0, 2)) / max(count, 1)
        own_squares = (precise - own_mean[:, None]).square().sum((0, 2))
        own = torch.stack([torch.full_like(own_mean, count), own_mean, own_squares])
        counts, means, squares = all_concat(group, own[None], True, "SyncBatchNorm").unbind(1)
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        variance = (squares + counts * (means - mean).square()).sum(0) / total
        self._track(mean.detach(), (variance * total / (total - 1)).detach())
        output: torch.Tensor = (precise - mean[:, None]) * (variance[:, None] + self.eps).rsqrt()
        if self.weight is not None:
            output = output * self.weight[:, None]
        if self.bias is not None:
            output = output + self.bias[:, None]
        return output.to(input.dtype).reshape(input.shape)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        seen = int(self.num_batches_tracked.add_(1))
        share = 1 / seen if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), share)
        self.running_var.lerp_(variance.to(self.running_var), share)


class SplitSyncBatchNorm(nn.SyncBatchNorm):
    """The class of a `SyncBatchNorm` layer that trains on the GPUs of a `ctx.split`."""

    _ranks: _Ranks

    @property
    def process_group(self) -> Any:
        """The split's process group, or None, which torch takes for the whole job."""
        group = self._ranks.group
        return group.links.process_group if group and group.is_open else None

    @process_group.setter
    def process_group(self, value: Any) -> None:
        self.__class__ = nn.SyncBatchNorm  # type: ignore[assignment]
        self.process_group = value


def sync_over_group(group: Group, patches: Patches, model: nn.Module) -> None:
    """Make the model's `SyncBatchNorm` layers synchronize over `group`, until `patches` is undone.

    A layer with a process group of its own is left alone.
    """
    on_cpu = group.device.type == "cpu"
    if not on_cpu and group.links.process_group is dist.group.WORLD:
        return
    for layer in model.modules():
        if type(layer) is nn.SyncBatchNorm and layer.process_group is None:
            patches.set_attribute(layer, "_ranks", _Ranks(group))
            patches.set_class(layer, CpuSyncBatchNorm if on_cpu else SplitSyncBatchNorm)
