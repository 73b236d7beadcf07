"""Choosing the strategy for a DeepSpeed config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distctx.backends.deepspeed import config as configs
from distctx.backends.deepspeed.base import DeepSpeedStrategy
from distctx.backends.deepspeed.sharded import ShardedStrategy
from distctx.backends.deepspeed.stage_three import StageThreeStrategy
from distctx.backends.deepspeed.stage_zero import StageZeroStrategy
from distctx.errors import UsageError
from distctx.training.options import DDP_TUNING
from distctx.training.strategy import Strategy


def zero_strategy(
    ctx: Any,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    precision: str,
    clip_norm: float | None,
    config: configs.Config | None,
    zero: int | None,
    dtype: torch.dtype | None = None,
    broadcast_buffers: bool = True,
    **unused: Any,
) -> Strategy:
    """Make the strategy. See `Backend.prepare`; `config` and `zero` are the backend's."""
    plan = configs.plan(
        config,
        zero,
        optimizer=optimizers[0] if optimizers else None,
        clip_norm=clip_norm,
        precision=precision,
        world_size=ctx.world_size,
        on_cpu=ctx.device.type == "cpu",
    )
    if unknown := sorted(unused.keys() - DDP_TUNING):
        raise UsageError(f"DeepSpeed has no option {unknown[0]}=. Put its settings in config=.")
    kind: type[DeepSpeedStrategy] = StageThreeStrategy if plan.stage == 3 else ShardedStrategy
    if not (plan.stage or plan.half):
        kind = StageZeroStrategy
    return kind(ctx, model, optimizers, plan, broadcast_buffers, dtype)
