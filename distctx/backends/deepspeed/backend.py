"""`DeepSpeedBackend`, and its choice of a strategy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import marks
from distctx.backends.base import Backend
from distctx.backends.deepspeed import adapter
from distctx.backends.deepspeed import config as configs
from distctx.backends.deepspeed.sharded import ShardedStrategy
from distctx.backends.deepspeed.stage_three import StageThreeStrategy
from distctx.backends.deepspeed.stage_zero import StageZeroStrategy
from distctx.backends.fsdp.backend import FSDPBackend
from distctx.errors import UsageError
from distctx.launch.info import LaunchInfo
from distctx.training.engine import Engine
from distctx.training.strategy import Strategy

if TYPE_CHECKING:
    from distctx.context import DistributedContext


def zero_strategy(
    ctx: Any,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    precision: str,
    clip_norm: float | None,
    config: configs.Config | None,
    zero: int | None,
    **options: Any,
) -> Strategy:
    """Create the stage's strategy. See `Backend.prepare`; the backend adds `config` and `zero`."""
    plan = configs.plan(
        config,
        zero,
        optimizer=optimizers[0] if optimizers else None,
        clip_norm=clip_norm,
        precision=precision,
        world_size=ctx.world_size,
        on_cpu=ctx.device.type == "cpu",
    )
    if plan.stage == 3:
        return StageThreeStrategy(ctx, model, optimizers, plan, **options)
    kind = ShardedStrategy if plan.stage or plan.half else StageZeroStrategy
    return kind(ctx, model, optimizers, plan, **options)


class DeepSpeedBackend(Backend):
    """Trains with DeepSpeed's ZeRO. If you give neither argument, it uses stage 2.

    Args:
        config: A DeepSpeed config, as a dict or as the path of a JSON file.
        zero: The ZeRO stage, from 0 to 3. If the config names a stage too, the two must agree. With
            a config that names none, the default is stage 0.
    """

    name = "deepspeed"
    strategy = staticmethod(zero_strategy)
    _fills_later = False

    def __init__(self, config: configs.Source | None = None, *, zero: int | None = None) -> None:
        self._config = None if config is None else configs.read(config)
        self._zero = zero
        configs.stage_of(self._config, zero)

    def start(
        self, info: LaunchInfo, *, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Import DeepSpeed, and have it use the new default group. See `Backend.start`."""
        deepspeed = adapter.load(device)
        group = super().start(info, store=store, device=device, timeout=timeout)
        adapter.attach(deepspeed)
        # `zero.Init` takes this for the GPU's index. It is restored when the `with` block ends.
        if device.index is not None:
            os.environ["LOCAL_RANK"] = str(device.index)
        return group

    def stop(self) -> None:
        """Have DeepSpeed forget its groups, and destroy them."""
        adapter.detach()
        super().stop()

    def prepare(
        self,
        ctx: DistributedContext,
        model: torch.nn.Module,
        optimizer: Any,
        **options: Any,
    ) -> Engine:
        """Make an engine over ZeRO. See `Backend.prepare`; `config=` replaces the backend's."""
        own = options.pop("config", None)
        config = self._config if own is None else configs.read(own)
        configs.refuse_both(config or {}, "scheduler", options.get("scheduler"))
        return super().prepare(ctx, model, optimizer, config=config, zero=self._zero, **options)

    def _makes_an_optimizer(self, model: torch.nn.Module, options: dict[str, Any]) -> bool:
        has_trainable = any(parameter.requires_grad for parameter in model.parameters())
        return has_trainable and bool((options["config"] or {}).get("optimizer"))

    def _make_strategy(
        self,
        ctx: DistributedContext,
        model: torch.nn.Module,
        optimizers: list[Any],
        options: dict[str, Any],
    ) -> Strategy:
        """Handle a frozen model without DeepSpeed. At stage 3, FSDP shards it instead."""
        if optimizers or self._makes_an_optimizer(model, options):
            return super()._make_strategy(ctx, model, optimizers, options)
        if any(map(marks.is_partitioned, model.parameters())):
            raise UsageError(
                "prepare got no optimizer, and a model that ZeRO-3 has partitioned. Build a frozen "
                "model outside zero.Init, or copy it before the one that you train is prepared."
            )
        settled = configs.plan(
            options.pop("config"),
            options.pop("zero"),
            optimizer=None,
            clip_norm=None,
            precision=options["precision"],
            world_size=ctx.world_size,
            on_cpu=ctx.device.type == "cpu",
        )
        options.update(precision=settled.autocast, dtype=settled.half or options["dtype"])
        backend = _fsdp_like(settled) if settled.stage == 3 else Backend()
        return backend._make_strategy(ctx, model, optimizers, options)


def _fsdp_like(settled: configs.Plan) -> FSDPBackend:
    """An FSDP backend that offloads parameters if the ZeRO-3 config does."""
    offload = settled.config["zero_optimization"].get("offload_param") or {}
    if offload.get("device", "none") == "none":
        return FSDPBackend()
    from torch.distributed.fsdp import CPUOffloadPolicy

    return FSDPBackend(offload_policy=CPUOffloadPolicy(pin_memory=bool(offload.get("pin_memory"))))
