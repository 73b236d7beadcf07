"""`DeepSpeedBackend`."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from distctx._internal import deepspeed_private
from distctx.backends.base import Backend
from distctx.launch.info import LaunchInfo
from distctx.training.engine import Engine
from distctx.training.zero.config import Source, read, stage_of
from distctx.training.zero.strategy import ZeroEngine

if TYPE_CHECKING:
    from distctx.context import DistributedContext


class DeepSpeedBackend(Backend):
    """`config` is a dict or a JSON file's path, and `zero` a ZeRO stage. With neither, ZeRO 2."""

    name = "deepspeed"

    def __init__(self, config: Source | None = None, *, zero: int | None = None) -> None:
        self._config = None if config is None else read(config)
        self._zero = zero
        stage_of(self._config, zero)

    def start(
        self, info: LaunchInfo, *, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> dist.ProcessGroup:
        deepspeed = deepspeed_private.load(device)
        group = super().start(info, store=store, device=device, timeout=timeout)
        deepspeed_private.attach(deepspeed)
        return group

    def stop(self) -> None:
        deepspeed_private.detach()
        super().stop()

    def prepare(
        self,
        ctx: DistributedContext,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        **options: Any,
    ) -> Engine:
        own = options.pop("config", None)
        config = self._config if own is None else read(own)
        return ZeroEngine(ctx._open("prepare"), model, optimizer, config, self._zero, **options)
