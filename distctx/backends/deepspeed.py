"""`DeepSpeedBackend`."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from distctx._adapters import deepspeed_private
from distctx.backends.base import Backend
from distctx.launch.info import LaunchInfo
from distctx.training.engine import Engine
from distctx.training.zero.config import Source, read, refuse_two_schedulers, stage_of
from distctx.training.zero.strategy import zero_strategy

if TYPE_CHECKING:
    from distctx.context import DistributedContext


class DeepSpeedBackend(Backend):
    """Trains with DeepSpeed's ZeRO. With neither argument, the stage is 2.

    Args:
        config: A DeepSpeed config, as a dict or the path of a JSON file.
        zero: The ZeRO stage, from 0 to 3.
    """

    name = "deepspeed"
    strategy = staticmethod(zero_strategy)
    _fills_later = False

    def __init__(self, config: Source | None = None, *, zero: int | None = None) -> None:
        self._config = None if config is None else read(config)
        self._zero = zero
        stage_of(self._config, zero)

    def start(
        self, info: LaunchInfo, *, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Import DeepSpeed, and have it use the new default group. See `Backend.start`."""
        deepspeed = deepspeed_private.load(device)
        group = super().start(info, store=store, device=device, timeout=timeout)
        deepspeed_private.attach(deepspeed)
        # `zero.Init` takes this for the GPU's index. The block puts it back when it ends.
        if device.index is not None:
            os.environ["LOCAL_RANK"] = str(device.index)
        return group

    def stop(self) -> None:
        """Have DeepSpeed forget its groups, and destroy them."""
        deepspeed_private.detach()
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
        config = self._config if own is None else read(own)
        refuse_two_schedulers(config, options.get("scheduler"))
        return super().prepare(ctx, model, optimizer, config=config, zero=self._zero, **options)
