"""What the strategies over DeepSpeed have in common."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from distctx._adapters import c10d_private, dtensors, opaque
from distctx._internal.environment import exported
from distctx.backends.deepspeed.adapter import attach, detach, load, marked_as_supported, timing
from distctx.backends.deepspeed.config import Plan
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.optimizers import PiecewiseOptimizer
from distctx.collectives import objects
from distctx.errors import UsageError
from distctx.timeouts import backstop
from distctx.training.options import as_list, check_optimizers
from distctx.training.state.named_state import SHARDED_STATE
from distctx.training.strategy import Strategy


class DeepSpeedStrategy(Strategy):
    """Starts a DeepSpeed engine for the model.

    Args:
        ctx: All ranks of the job.
        model: As for `Strategy`.
        optimizers: As for `Strategy`, or none if the config defines one.
        plan: The config, reconciled with the arguments of `prepare`.
        **options: As for `Strategy`, except those that the plan decides.
    """

    _about_options = "under DeepSpeed. Put its settings in config=."

    def __init__(
        self,
        ctx: Any,
        model: Any,
        optimizers: Sequence[Optimizer],
        plan: Plan,
        **options: Any,
    ) -> None:
        self._plan, self.accumulation_steps = plan, plan.window
        if any(map(dtensors.is_dtensor, model.parameters())):
            raise UsageError(
                "this model is sharded already, which backend 'deepspeed' cannot train. Use "
                "backend='torch' or backend='fsdp'."
            )
        for name, p in model.named_parameters():
            is_cast = plan.half and p.is_floating_point() and opaque.is_opaque(p)
            if opaque.is_wrapper(p) or is_cast:
                raise UsageError(
                    f"{name} is a {type(p).__name__}, which DeepSpeed would take for plain "
                    "numbers, and so corrupt. Use backend='fsdp' or backend='torch'."
                )
        if not dist.is_initialized() or ctx.world_size != dist.get_world_size():
            raise UsageError(
                "DeepSpeed cannot train on a split, or on simulated ranks. Call prepare on the "
                "whole job's context, or use backend='fsdp'."
            )
        clip_norm = plan.config["gradient_clipping"] or None
        super().__init__(
            ctx, model, optimizers, precision=plan.autocast, clip_norm=clip_norm, **options
        )

    def setup(self) -> None:
        """End any earlier engine over this model, and start DeepSpeed."""
        trainable = (name for name, each in self.model.named_parameters() if each.requires_grad)
        if own_names := self.layout.own.intersection(trainable):
            raise UsageError(
                f"{min(own_names)} is marked as each rank's own, but DeepSpeed averages the "
                "gradients of all parameters. Use backend='torch' or backend='fsdp'."
            )
        objects.named_barrier(self._group, f"prepare() with ZeRO stage {self._plan.stage}")
        self._lane.includes_work = True  # so DeepSpeed's own calls are timed instead
        own = set(map(id, self.model.parameters()))
        for earlier in list(self._scope.engines.under_zero):
            if not own.isdisjoint(map(id, earlier.trained)):
                earlier.end()
        for optimizer in self.optimizers:
            if state := vars(optimizer).get(SHARDED_STATE):
                state.give_back()
        if self.optimizers or not self._plan.config.get("optimizer"):
            check_optimizers(self.model, self.optimizers)
        self._start()

    @abstractmethod
    def _start(self) -> None:
        """Hand the model and the optimizers to DeepSpeed."""

    def _initialize(
        self,
        optimizer: Optimizer | None,
        config: dict[str, Any],
        partition: Callable[[], None] | None = None,
    ) -> EngineInternals:
        """Call `deepspeed.initialize`, after calling `partition` if that is given.

        If `optimizer` is None, DeepSpeed builds the config's optimizer, and the strategy adopts it.
        """
        group, exit_hooks = self._group, self._scope.exit_hooks
        deepspeed = load(group.device)
        attach(deepspeed)
        exit_hooks.on_any_exit(detach)
        exit_hooks.hold(timing(group.state.progress.stopwatch.transferring))

        # DeepSpeed takes LOCAL_RANK for the GPU's index, which is 0 where a task sees only one.
        # ZeRO-3 reads it again later, and at the start Open MPI's variable must agree with it.
        agreeing = {}
        if group.device.index is not None:
            exit_hooks.hold(exported({"LOCAL_RANK": str(group.device.index)}))
            if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
                agreeing = {"OMPI_COMM_WORLD_LOCAL_RANK": str(group.device.index)}
        if group.device.type == "cpu" and "LOCAL_SIZE" not in os.environ:
            # Without it ZeRO-3 would start numactl at every step, to count the NUMA nodes.
            exit_hooks.hold(exported({"LOCAL_SIZE": os.environ.get("LOCAL_WORLD_SIZE", "1")}))
        known = set(c10d_private.all_groups())
        if partition:
            with exported(agreeing):
                partition()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.layout == torch.strided and not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()  # DeepSpeed cannot send channels_last
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        attributes = {id(parameter): set(vars(parameter)) for parameter in self.model.parameters()}
        with (
            exported(agreeing),
            marked_as_supported(PiecewiseOptimizer),
            self._lane.syncing("prepare()"),
        ):
            engine, *_ = deepspeed.initialize(
                model=self.model,
                optimizer=optimizer,
                model_parameters=trainable if optimizer is None else None,
                config=config,
                dist_init_required=False,
            )
        for made in set(c10d_private.all_groups()) - known:  # these would wait 30 minutes
            c10d_private.set_timeout(made, backstop(group.state.timeouts))

        # Stage 3 removes DeepSpeed's attributes itself, since it also has to put them back.
        internals = EngineInternals(engine, attributes if self._plan.stage < 3 else {})
        inner_optimizer, scheduler = internals.take_optimizer_and_scheduler()
        if optimizer is None:
            self.optimizers, self.schedulers = [inner_optimizer], as_list(scheduler)
        elif scheduler is not None:  # DeepSpeed has built it on our stand-in, not on these
            self.schedulers = [internals.scheduler_on(each) for each in self.optimizers]
        if self.precision == "fp16":
            internals.drop_torchs_scaler()
        return internals
