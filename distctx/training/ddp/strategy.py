"""The engine over DDP."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.training import named_state
from distctx.training.ddp import wrapper
from distctx.training.engine import Engine, check_optimizer, check_options, gradient_norm


class TorchEngine(Engine):
    def __init__(
        self,
        group: Group,
        exit_hooks: Any,
        model: nn.Module,
        optimizer: Any,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        comm_hook: Any = None,
        **ddp_options: Any,
    ) -> None:
        check_options(group, model, scheduler, clip_norm, precision)
        if "config" in ddp_options:
            raise UsageError(
                "config= is DeepSpeed's, and the backend is torch, which would ignore it. Set "
                "DISTCTX_BACKEND=deepspeed, or pass it as DeepSpeedBackend(config)."
            )
        check_optimizer(model, optimizer, scheduler)
        super().__init__(group, model, precision, None)
        self._ddp = wrapper.wrap(group, exit_hooks, model, ddp_options)
        if comm_hook is not None:
            self._ddp.register_comm_hook(self._ddp.process_group, comm_hook)
        self._parameters = list(model.parameters())
        self._clip_norm = clip_norm
        self._scaler = torch.GradScaler() if precision == "fp16" else None
        if optimizer.state and group.device.type != "cpu":  # moves it after its parameters
            optimizer.load_state_dict(optimizer.state_dict())
        self.optimizer = optimizer
        self._named = named_state.NamedOptimizer.of(optimizer, named_state.parameter_names(model))
        self._take_scheduler(scheduler)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._ddp.require_backward_grad_sync = self._at_boundary  # what `no_sync` sets
        with self._autocast():
            return self._ddp(*args, **kwargs)

    def _backward(self, loss: torch.Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def _update(self) -> bool:
        scaler, applied = self._scaler, True
        if scaler:
            scaler.unscale_(self.optimizer)
        self._norm = gradient_norm(self._parameters)
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._clip_norm, self._norm)
        if scaler:
            scale = scaler.get_scale()
            scaler.step(self.optimizer)
            scaler.update()
            applied = scaler.get_scale() >= scale
        else:
            self.optimizer.step()
        self._drop_gradients()
        return applied

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
