"""The engine over DeepSpeed, made to give the same numbers as the one over DDP."""

from __future__ import annotations

import contextlib
import copy
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distctx._internal import deepspeed_private, frames, torch_private
from distctx._internal.environment import exported
from distctx.collectives import objects
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.lane import Lane
from distctx.errors import CheckpointError, UsageError
from distctx.timeouts import backstop
from distctx.training import named_state
from distctx.training.ddp.batch_norm import stand_in_on_cpu
from distctx.training.ddp.wrapper import broadcast_buffers
from distctx.training.engine import Engine, check_optimizer, check_options, gradient_norm
from distctx.training.models import plain_name
from distctx.training.zero import config as configs
from distctx.training.zero.shards import Shards

logger = logging.getLogger("distctx")

# ZeRO hands an optimizer flat slices of many parameters. These need each one whole.
_NOT_ELEMENTWISE = ("adafactor", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap")
# Accepted so that a script needs no change. They tune DDP, and have no bearing on the result.
_DDP_TUNING = {"bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"}


class ZeroEngine(Engine):
    def __init__(
        self,
        group: Group,
        exit_hooks: Any,
        model: nn.Module,
        optimizer: Any,
        config: configs.Config | None,
        zero: int | None,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        broadcast_buffers: bool = True,
        **unused: Any,
    ) -> None:
        check_options(group, model, scheduler, clip_norm, precision)
        plan = configs.plan(
            config,
            zero,
            optimizer=optimizer,
            scheduler=scheduler,
            clip_norm=clip_norm,
            precision=precision,
            world_size=group.size,
            on_cpu=group.device.type == "cpu",
        )
        _check_fit_for_deepspeed(group, optimizer, plan, unused)
        if optimizer is not None or not plan.config.get("optimizer"):
            check_optimizer(model, optimizer, scheduler)
        super().__init__(group, model, plan.autocast, plan.window)
        self._stage, self._syncs_buffers = plan.stage, broadcast_buffers
        self._parameters = {plain_name(model, n): p for n, p in model.named_parameters()}
        with Call(group, f"prepare() with ZeRO stage {plan.stage}") as call:
            self._lane = Lane.agree_on(call)
        self._exit_hooks = exit_hooks
        stand_in_on_cpu(group, exit_hooks, model)
        born_sharded = any(hasattr(p, "ds_id") for p in model.parameters())
        if not born_sharded:
            objects.sync_params(group, model.to(group.device), 0, None)
        self._plain = _PlainModel(self.module) if plan.stage == 3 and not born_sharded else None
        self._initialize(model, optimizer, plan)
        self._take_scheduler(scheduler)

    def _initialize(self, model: nn.Module, optimizer: Any, plan: configs.Plan) -> None:
        group, names = self._group, named_state.parameter_names(model)
        deepspeed = deepspeed_private.load(group.device)
        deepspeed_private.attach(deepspeed)
        self._exit_hooks.on_any_exit(deepspeed_private.detach)
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [[names[id(p)] for p in trained]]
        if optimizer is not None:
            groups = named_state.NamedOptimizer.of(optimizer, names).groups
        known = set(torch_private.all_groups())
        # DeepSpeed takes LOCAL_RANK for the GPU's index, which is 0 where a task sees only one.
        index = group.device.index
        with (
            exported({} if index is None else {"LOCAL_RANK": str(index)}),
            self._lane.syncing("prepare()"),
        ):
            self._engine, *_ = deepspeed.initialize(
                model=model,
                optimizer=optimizer,
                model_parameters=trained if optimizer is None else None,
                config=plan.config,
                dist_init_required=False,
            )
        self._exit_hooks.on_any_exit(self._destroy)
        for made in set(torch_private.all_groups()) - known:  # these would wait 30 minutes
            torch_private.set_timeout(made, backstop(group.state.timeouts))

        wrapper = self._engine.optimizer
        self.optimizer = getattr(wrapper, "optimizer", wrapper)
        self._named = named_state.NamedOptimizer(self.optimizer, groups)
        self._shards = (
            Shards(group, wrapper, self._stage, self._parameters) if self._stage else None
        )
        self._scheduler, self._engine.lr_scheduler = self._engine.lr_scheduler, None
        self._scaler = getattr(wrapper, "torch_autocast_gradscaler", None) or getattr(
            self._engine, "torch_autocast_z0_gradscaler", None
        )
        if self._stage:
            for owned in (self.module, self.optimizer):
                named_state.held_by_zero.add(owned)
        if self._plain:
            self._plain.warn_of_empty_state()
            self._exit_hooks.on_clean_exit(self._give_weights_back)

    def _take_scheduler(self, scheduler: Any) -> None:
        if scheduler is not None:  # else keep the config's
            super()._take_scheduler(scheduler)

    def _talking(self, what: str, talks: bool) -> contextlib.AbstractContextManager[None]:
        return self._lane.syncing(what) if talks else contextlib.nullcontext()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._engine is None:  # the block has ended
            return self.module(*args, **kwargs)
        self._engine.set_gradient_accumulation_boundary(self._at_boundary)
        with self._talking("a ZeRO-3 forward pass", self._stage == 3):
            return self._engine(*args, **kwargs)

    def _backward(self, loss: torch.Tensor) -> None:
        with self._talking("gradient sync", self._stage > 1 or self._at_boundary):
            self._engine.backward(loss)
            if self._at_boundary and self._syncs_buffers:  # DeepSpeed never shares them
                broadcast_buffers(dist.group.WORLD, self.module.buffers())

    def _update(self) -> bool:
        engine, scaler = self._engine, self._scaler
        scale = scaler.get_scale() if scaler else 1.0
        if self._stage == 0:
            self._norm = gradient_norm(self._parameters.values()) / scale
        with self._talking("engine.step()", True):
            engine.step()
        if self._stage:
            self._norm = engine.get_global_grad_norm()
        self._lane.after_update()
        if not engine.was_step_applied() and not (scaler or engine.fp16_enabled()):
            logger.warning(
                "update %d was skipped: its gradients are not finite. ZeRO skips such an update, "
                "where DDP would apply it.",
                self.updates + 1,
            )
        return bool(engine.was_step_applied()) and (not scaler or scaler.get_scale() >= scale)

    def _drop_gradients(self) -> None:
        self._engine.zero_grad()
        if self._shards:
            self._shards.drop_gradients()

    def _whole_model(self) -> nn.Module:
        if self._stage < 3:
            return self.module
        if self._plain is None:
            raise UsageError(
                "a model built under deepspeed.zero.Init has no whole copy to evaluate. Run "
                "engine(x) under torch.no_grad(), over ctx.lockstep(loader)."
            )
        return self._plain.copy_with(self._gathered)

    def _gathered(self, parameter: nn.Parameter) -> torch.Tensor:
        assert self._shards
        value: torch.Tensor = named_state.whole(self._shards.weight(parameter))
        return value.to(parameter.dtype)

    def _state_by_name(self) -> dict[str, Any]:
        state = self.module.state_dict(keep_vars=True)
        return {plain_name(self.module, name): value for name, value in state.items()}

    def _weights(self) -> dict[str, Any]:
        if not (shards := self._shards):
            return super()._weights()
        state = self._state_by_name()
        once = {id(p): shards.weight(p) for p in state.values() if isinstance(p, nn.Parameter)}
        return {name: once.get(id(value), value) for name, value in state.items()}

    def _optimizer_state(self) -> dict[str, Any]:
        if self._shards:
            return self._named.describe(self._shards.optimizer_state())
        self._refuse_hidden_state()
        return super()._optimizer_state()

    def _load_tensors(self, weights: Mapping[str, Any], optimizer: Mapping[str, Any]) -> None:
        if self._shards is None:
            self._refuse_hidden_state()
            super()._load_tensors(weights, optimizer)
            return
        for name, current in self._state_by_name().items():
            value = named_state.whole(weights[name])
            if isinstance(current, nn.Parameter):
                self._shards.load_weight(current, value)
            elif name.endswith(torch_private.EXTRA_STATE):
                self.module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
            else:
                current.copy_(value)
        self._shards.load_optimizer(optimizer)

    def _refuse_hidden_state(self) -> None:
        if self._engine.optimizer is not self.optimizer:
            raise CheckpointError(
                "DeepSpeed's own fp16 and bf16 modes hide the optimizer's state at stage 0. Use "
                "a ZeRO stage from 1, or precision= in place of those config sections"
            )

    def _give_weights_back(self) -> None:
        assert self._plain
        weights = {}
        for parameter in self.module.parameters():
            value = self._gathered(parameter)
            weights[parameter] = value.cpu()  # the whole model may not fit beside the shards
        self._destroy()
        self._plain.restore(weights, self._group.device)

    def _destroy(self) -> None:
        if self._engine is not None:
            self._engine.destroy()
        named_state.held_by_zero.discard(self.module)
        self._engine = self._shards = None


def _check_fit_for_deepspeed(
    group: Group, optimizer: Any, plan: configs.Plan, options: Mapping[str, Any]
) -> None:
    if unknown := sorted(options.keys() - _DDP_TUNING):
        raise UsageError(f"DeepSpeed has no option {unknown[0]}=. Put its settings in config=.")
    if not dist.is_initialized() or group.size != dist.get_world_size():
        raise UsageError("DeepSpeed trains on all ranks of real processes. Call ctx.prepare there.")
    kinds = [kind.__name__.lower() for kind in type(optimizer).__mro__]
    if plan.stage and any(word in kind for kind in kinds for word in _NOT_ELEMENTWISE):
        raise UsageError(
            f"{type(optimizer).__name__} needs whole parameters, and ZeRO {plan.stage} would give "
            "it flat slices and wrong results. Use SGD, Adam or RMSprop, or zero=0."
        )


class _PlainModel:
    """What a model was before ZeRO-3 hooked it and emptied its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hollow = {
            id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
            for p in model.parameters()
        }
        shared = {id(buffer): buffer for buffer in model.buffers()}
        self._skeleton = copy.deepcopy(model, {**self._hollow, **shared})
        self._attributes = [(each, set(vars(each))) for each in model.parameters()]
        self._hook: Any = None

    def copy_with(self, weight_of: Any) -> nn.Module:
        memo: dict[int, Any] = {
            id(self._hollow[id(p)]): nn.Parameter(weight_of(p), p.requires_grad)
            for p in self._model.parameters()
        }
        memo.update({id(buffer): buffer for buffer in self._skeleton.buffers()})
        model = copy.deepcopy(self._skeleton, memo)
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        return model

    def warn_of_empty_state(self) -> None:
        def warn(module: nn.Module, prefix: str, keep_vars: bool) -> None:
            if not keep_vars:
                warnings.warn(
                    "under ZeRO-3 state_dict() holds empty tensors. Use engine.full_state_dict().",
                    stacklevel=frames.user_depth(),
                )

        self._hook = self._model.register_state_dict_pre_hook(warn)

    def restore(self, weights: Mapping[nn.Parameter, torch.Tensor], device: torch.device) -> None:
        self._hook.remove()
        for parameter, names in self._attributes:
            parameter.data, parameter.grad = weights[parameter], None
            for added in vars(parameter).keys() - names:
                delattr(parameter, added)
        deepspeed_private.unhook(self._model)
        try:
            self._model.to(device)
        except torch.OutOfMemoryError:
            self._model.cpu()
