"""The private names of DeepSpeed's engine, with a class for each way that it lays out a model."""

from __future__ import annotations

import collections
import functools
import importlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx._adapters.marks import differs_by_rank
from distctx._adapters.versions import require, require_in_source, require_of
from distctx._internal import accelerator
from distctx.backends.deepspeed.adapter import Piece, partition_of
from distctx.errors import UsageError

_SCALE_WINDOW = 2000
_GATHER = "_PartitionedParameterCoordinator__all_gather_params"
_AROUND_MODULES = (
    "pre_sub_module_forward_function",
    "post_sub_module_forward_function",
    "pre_sub_module_backward_function",
)


def internals_of(engine: Any, stage: int) -> EngineInternals:
    """The adapter for an engine of this ZeRO stage, fresh from `deepspeed.initialize`."""
    if stage == 0:
        return Unsharded(engine)
    if not type(engine.optimizer).__name__.startswith("DeepSpeedZeroOptimizer"):
        raise UsageError(
            f"this config makes DeepSpeed use its {type(engine.optimizer).__name__}, which "
            "distctx cannot drive. Use ZeRO stage 2, or drop data_types.grad_accum_dtype."
        )
    return PartitionedParameters(engine) if stage == 3 else FlatPartitions(engine)


class EngineInternals:
    """Reaches into one DeepSpeed engine, and makes it forget the model in global tables.

    Attributes:
        engine: DeepSpeed's engine.
        wrapper: DeepSpeed's optimizer, which wraps the one that does the arithmetic.
        holds_gradients: Whether DeepSpeed takes the gradients off the parameters.
        partitions_parameters: Whether it also divides the parameters among the ranks.
        reduces_every_pass: Whether every backward pass communicates, and not only a window's last.
        reduces_in_arrival_order: Whether gradients are packed as they come, so that all ranks must
            agree on that order.
    """

    holds_gradients = partitions_parameters = False
    reduces_every_pass = reduces_in_arrival_order = False

    def __init__(self, engine: Any) -> None:
        self.engine, self.wrapper = engine, engine.optimizer
        self._added_attributes: list[tuple[nn.Parameter, str]] = []
        require_of(
            "deepspeed",
            engine,
            "__del__",
            "_backward_prologue",
            "_forward_epilogue",
            "_forward_prologue",
            "_manual_backward_expected",
            "_reduce_expert_gradients",
            "_reduce_non_expert_gradients",
            "_scheduler_from_config",
            "basic_optimizer",
            "lr_scheduler",
            "module_forward_post_hook",
            "module_forward_pre_hook",
            "torch_autocast_z0_gradscaler",
        )
        require(
            "deepspeed.runtime.engine:MEMORY_OPT_ALLREDUCE_SIZE",
            "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler",
            "deepspeed.utils.debug:debug_clear_module_and_param_names",
        )
        importlib.import_module("deepspeed.utils.debug").debug_clear_module_and_param_names()

    def __del__(self) -> None:
        """Run DeepSpeed's finalizer now. Its engine is in a cycle, and would be collected later.

        The finalizer wipes the layout off the parameters. If the model were being prepared again
        just then, it would be the new engine's layout, and those parameters would never train.
        """
        self.engine.__del__()
        self._remove_added_attributes()

    def note_added_attributes(self, before: Mapping[int, set[str]]) -> None:
        """Have what DeepSpeed has put on the parameters removed with it, or they would not pickle.

        Args:
            before: By the `id` of each parameter, the attributes that it had before DeepSpeed.
        """
        parameters = self.engine.module.parameters()
        self._added_attributes = [
            (p, n) for p in parameters for n in vars(p).keys() - before[id(p)]
        ]

    def _remove_added_attributes(self) -> None:
        while self._added_attributes:
            parameter, name = self._added_attributes.pop()
            vars(parameter).pop(name, None)

    # Forward and backward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's forward pass, without the hooks that it would put on the outputs.

        Those take any backward pass through the outputs for a training step, even that of a
        gradient penalty or of another model. `backward` does their work instead.
        """
        engine = self.engine
        args, kwargs = engine._forward_prologue(args, kwargs) or (args, kwargs)
        output = engine.module(*args, **kwargs)
        engine._forward_epilogue()
        return output

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None
    ) -> None:
        """Make a backward pass. `before_reduction` runs before the last gradients are sent."""
        engine = self.engine

        def begin(gradient: torch.Tensor) -> None:
            engine._backward_prologue()
            if before_reduction:
                autograd_private.after_backward(before_reduction)

        engine.set_gradient_accumulation_boundary(last)
        loss = loss.clone()
        loss.register_hook(begin)
        engine.backward(loss)

    def take_gradient_hooks(self) -> dict[int, Callable[..., None]]:
        """Take DeepSpeed's hook off each parameter, and return them by the parameter's `id`."""
        return {}

    def reduce_gradients_so_far(self) -> None:
        """Reduce what the running backward pass has brought, as if a micro-batch had ended here."""
        engine, was_last = self.engine, self.engine.is_gradient_accumulation_boundary()
        engine.set_gradient_accumulation_boundary(False)
        engine.allreduce_gradients()
        self.wrapper.backward_prologue()
        engine.set_gradient_accumulation_boundary(was_last)

    def take_in_gradient(self, parameter: nn.Parameter) -> None:
        """Treat `parameter.grad` as if the running backward pass had just set it."""

    def drop_gradients(self) -> None:
        """Forget the gradients, also those that are held in shards."""
        self.wrapper.zero_grad()

    # The update

    def step(self, check_finite: bool) -> int | None:
        """Update. If it was skipped, return the `id` of a parameter to blame, if one is here."""
        self.engine.set_gradient_accumulation_boundary(True)
        self.engine.step()
        return None

    def replace_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Have DeepSpeed step `optimizer`, in place of the one that it was given or has built."""
        if self.wrapper is self.engine.basic_optimizer:
            self.wrapper = self.engine.optimizer = optimizer
        else:
            require_of("deepspeed", self.wrapper, "optimizer")
            self.wrapper.optimizer = optimizer

    @property
    def inner_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that does the arithmetic."""
        optimizer: torch.optim.Optimizer = self.engine.basic_optimizer
        return optimizer

    def take_scheduler(self) -> Any:
        """The scheduler that the config defined, if any, which DeepSpeed then no longer steps."""
        scheduler, self.engine.lr_scheduler = self.engine.lr_scheduler, None
        return scheduler

    def scheduler_on(self, optimizer: torch.optim.Optimizer) -> Any:
        """The config's scheduler, built anew on `optimizer`. DeepSpeed no longer steps its own."""
        self.take_scheduler()
        return self.engine._scheduler_from_config(optimizer)

    def drop_torchs_scaler(self) -> None:
        """Under fp16 autocast, leave scaling to ZeRO's own scaler, or at stage 0 to the caller."""
        self.engine.torch_autocast_z0_gradscaler = None

    def loss_scale(self) -> LossScale | None:
        """ZeRO's dynamic loss scaler, if it has one."""
        return None

    def scales_loss(self) -> bool:
        """Whether DeepSpeed multiplies the loss by a scale, fixed or not."""
        return bool(self.engine.fp16_enabled() or self.loss_scale())

    def can_lower_scale(self) -> bool:
        """Whether an overflow would be answered with a lower loss scale."""
        half = self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()
        return bool(half or self.loss_scale()) and self.wrapper.loss_scale > 1

    # Where the weights are

    def master_pieces(self, rank: int) -> dict[int, Piece]:
        """By the `id` of each trained parameter, this rank's piece of the optimizer's own copy."""
        raise NotImplementedError

    def destroy(self) -> None:
        """Take DeepSpeed's hooks and attributes off the model."""
        self.engine.destroy()
        self._remove_added_attributes()

    def _remove_forward_hooks(self) -> None:
        """Remove those whose work `forward` does, since they would get into every copy."""
        self.engine.module_forward_pre_hook.remove()
        self.engine.module_forward_post_hook.remove()


class Unsharded(EngineInternals):
    """Stage 0. In DeepSpeed's own half-precision modes, the optimizer has a whole fp32 copy."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._remove_forward_hooks()

    def all_reduce_gradients_of(self, parameters: Iterable[nn.Parameter]) -> None:
        """Average these gradients. By itself DeepSpeed would invent any that are missing."""
        experts: dict[str, list[Any]] = collections.defaultdict(list)
        others: list[Any] = []
        for parameter in parameters:
            own = differs_by_rank(parameter)
            (experts[vars(parameter)["group_name"]] if own else others).append(parameter.grad)
        bucket = importlib.import_module("deepspeed.runtime.engine").MEMORY_OPT_ALLREDUCE_SIZE
        self.engine._reduce_non_expert_gradients(others, bucket)
        if experts:
            self.engine._reduce_expert_gradients(experts, bucket)

    def master_pieces(self, rank: int) -> dict[int, Piece]:
        """Each is whole: in a flat buffer for its group, or in a tensor of its own."""
        wrapper, pieces = self.wrapper, {}
        require_of("deepspeed", wrapper, "fp16_groups", "fp32_groups_flat|fp32_groups")
        for index, parameters in enumerate(wrapper.fp16_groups):
            offset = 0
            for number, p in enumerate(parameters):
                if hasattr(wrapper, "fp32_groups_flat"):
                    pieces[id(p)] = Piece(wrapper.fp32_groups_flat[index], offset, 0, p.numel())
                    offset += p.numel()
                else:
                    pieces[id(p)] = Piece(wrapper.fp32_groups[index][number], 0, 0, p.numel())
        return pieces


class _Zero(EngineInternals):
    """What stages 1 to 3 have in common."""

    holds_gradients = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        require_of(
            "deepspeed",
            self.wrapper,
            "_grad_acc_hooks",
            "_update_scale",
            "averaged_gradients",
            "backward_prologue",
            "clear_backward_seen_flag",
            "dynamic_loss_scale",
            "loss_scaler.dynamic",
            "torch_autocast_gradscaler",
        )

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None
    ) -> None:
        """See `EngineInternals.backward`."""
        self.wrapper.clear_backward_seen_flag()
        super().backward(loss, last, before_reduction)

    def take_gradient_hooks(self) -> dict[int, Callable[..., None]]:
        """See `EngineInternals.take_gradient_hooks`."""
        parameters = [p for each in self._trained_lists() for p in each]
        tables = {id(autograd_private.post_accumulate_hooks(p)): id(p) for p in parameters}
        hooks = {}
        for handle in self.wrapper._grad_acc_hooks:
            table = handle.hooks_dict_ref()
            hooks[tables[id(table)]] = table.pop(handle.id)
        return hooks

    def step(self, check_finite: bool) -> int | None:
        """See `EngineInternals.step`."""
        zero = self.wrapper
        culprits: list[nn.Parameter] = []

        def update_scale(overflow: bool = False) -> None:  # the last call before it clears them
            if overflow:
                culprits.extend(p for p, g in self._sharded_gradients() if not g.isfinite().all())
            type(zero)._update_scale(zero, overflow)

        zero._update_scale = update_scale
        try:
            super().step(check_finite)
        finally:
            del zero._update_scale
        return id(culprits[0]) if culprits else None

    def drop_torchs_scaler(self) -> None:
        """With torch's, ZeRO clips gradients that are still scaled, and never lowers the scale."""
        super().drop_torchs_scaler()
        scalers = importlib.import_module("deepspeed.runtime.fp16.loss_scaler")
        self.wrapper.torch_autocast_gradscaler = None
        self.wrapper.loss_scaler = scalers.DynamicLossScaler(
            2.0**16, _SCALE_WINDOW, 1, 1, False, raise_error_at_min_scale=False
        )
        self.wrapper.dynamic_loss_scale = True

    def loss_scale(self) -> LossScale | None:
        """See `EngineInternals.loss_scale`."""
        scaler = self.wrapper.loss_scaler
        return LossScale(scaler) if scaler.dynamic else None

    def _trained_lists(self) -> list[list[Any]]:
        """The trained parameters, in the groups that DeepSpeed has made of them."""
        raise NotImplementedError

    def _sharded_gradients(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Each parameter of which this rank keeps a part, with its part of the gradient."""
        raise NotImplementedError


class FlatPartitions(_Zero):
    """Stages 1 and 2. Each group is one flat buffer, of which each rank updates one run."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        zero = self.wrapper
        require_of(
            "deepspeed",
            zero,
            "_release_preflattened_grad_buffers",
            "all_grad_tensors",
            "bit16_groups",
            "check_grad_overflow",
            "compute_grad_norm",
            "cpu_offload",
            "overlap_comm",
            "params_in_partition",
            "partition_gradients",
            "process_gradients",
            "reset_cpu_buffers",
            "setup_buckets",
            "single_partition_of_fp32_groups",
        )
        require_of("deepspeed", zero.bit16_groups[0][0], "_hp_mapping")
        require_in_source(type(zero).__module__, "_zero_padding")
        self._remove_forward_hooks()
        self.reduces_in_arrival_order = bool(zero.partition_gradients or zero.overlap_comm)
        self.reduces_every_pass = self.reduces_in_arrival_order

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None
    ) -> None:
        """See `EngineInternals.backward`."""
        self.wrapper.setup_buckets()  # which it assumes, even if no parameter is reached
        super().backward(loss, last, before_reduction)

    def reduce_gradients_so_far(self) -> None:
        """Stage 1 reduces only in a window's last pass, and cannot begin anew in the middle."""
        if self.wrapper.partition_gradients:
            super().reduce_gradients_so_far()
        elif self.engine.is_gradient_accumulation_boundary():
            raise UsageError(
                "this backward pass has reached a parameter twice, and ZeRO 1 with overlap_comm "
                "has already sent its first gradient. Drop overlap_comm, or use backend='fsdp'."
            )

    def take_in_gradient(self, parameter: nn.Parameter) -> None:
        """See `EngineInternals.take_in_gradient`."""
        lists = enumerate(self._trained_lists())
        group = next(index for index, each in lists if any(p is parameter for p in each))
        self.wrapper.process_gradients(parameter, group)

    def drop_gradients(self) -> None:
        """See `EngineInternals.drop_gradients`."""
        super().drop_gradients()
        zero = self.wrapper
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
        if zero.cpu_offload:
            zero.reset_cpu_buffers()

    def step(self, check_finite: bool) -> int | None:
        """See `EngineInternals.step`."""
        zero = self.wrapper
        # Otherwise the norm shows it an overflow, and a look at each gradient would be wasted.
        if zero.dtype == torch.bfloat16 or not zero.compute_grad_norm:
            zero.check_grad_overflow |= check_finite
        return super().step(check_finite)

    def master_pieces(self, rank: int) -> dict[int, Piece]:
        """A parameter outside this rank's run has a piece of length 0."""
        pieces = {}
        buffers = self.wrapper.single_partition_of_fp32_groups
        for buffer, parameters in zip(buffers, self._trained_lists(), strict=True):
            for p in parameters:
                pieces[id(p)] = Piece(buffer, 0, 0, 0)
                if mapping := p._hp_mapping:
                    here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
                    pieces[id(p)] = Piece(buffer, here.start, there.start, there.numel)
        return pieces

    def _trained_lists(self) -> list[list[Any]]:
        return list(self.wrapper.bit16_groups)

    def _sharded_gradients(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        for index, parameters in enumerate(self.wrapper.params_in_partition):
            gradients = self.wrapper.averaged_gradients.get(index) or ()
            real = (g for g in gradients if not getattr(g, "_zero_padding", False))
            yield from zip(parameters, real, strict=False)


class PartitionedParameters(_Zero):
    """Stage 3. Each parameter is divided among the ranks, and gathered while its module runs."""

    partitions_parameters = reduces_every_pass = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        require_of(
            "deepspeed",
            self.wrapper,
            "_partition_all_parameters",
            "fp16_groups",
            "fp32_partitioned_groups_flat",
            "get_fp32_grad_for_param",
            "get_param_id",
            "grad_position",
            "parameter_offload.backward_hooks",
            "parameter_offload.forward_hooks",
            "parameter_offload.fwd_pre_hook",
            "parameter_offload.param_coordinator.wait_for_external_allgather_dependencies",
            f"parameter_offload.param_coordinator.{_GATHER}",
            *(f"parameter_offload.{name}" for name in _AROUND_MODULES),
        )
        require("deepspeed.runtime.zero.parameter_offload:FWD_MODULE_STACK")
        _hold_weakly(_running_modules(), engine.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own hooks do all of the work here."""
        return self.engine.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None
    ) -> None:
        """Also forget the modules that activation checkpointing has left in mid-recomputation.

        It stops as soon as it has what it needs, and ZeRO-3 would keep those modules for good.
        """
        running = _running_modules()
        depth = len(running)
        try:
            super().backward(loss, last, before_reduction)
        finally:
            del running[depth:]

    def begin_other_backward(self) -> None:
        """Have the running pass, which is not `backward`'s, reduced at its end."""
        self.wrapper.clear_backward_seen_flag()
        self.engine._manual_backward_expected = True
        self.engine._backward_prologue()

    def around_modules(self, *notices: Callable[[nn.Module], None]) -> None:
        """Call each of three functions with a module, just before ZeRO-3 turns to its weights.

        They are for gathering them in a forward pass, freeing them after it, and gathering them in
        a backward pass.
        """
        offload = self.wrapper.parameter_offload
        for name, notice in zip(_AROUND_MODULES, notices, strict=True):
            setattr(offload, name, functools.partial(_both, notice, getattr(offload, name)))

    def master_pieces(self, rank: int) -> dict[int, Piece]:
        """Each covers the same elements as the partition that the parameter is gathered from."""
        zero, pieces = self.wrapper, {}
        for p in (p for parameters in self._trained_lists() for p in parameters):
            group, offset, _ = zero.grad_position[zero.get_param_id(p)]
            buffer = zero.fp32_partitioned_groups_flat[group]
            pieces[id(p)] = partition_of(p, rank)._replace(buffer=buffer, offset=offset)
        return pieces

    def finish_prefetching(self) -> None:
        """Wait for gathers in flight, which would later deliver old values."""
        if any(p.ds_status.name == "INFLIGHT" for p in self.engine.module.parameters()):
            self.wrapper._partition_all_parameters()

    def order_gathers_after_writes(self, written: set[int], device: torch.device) -> None:
        """Have an all-gather wait for the current stream, if it reads what that has written.

        ZeRO-3 gathers on a stream of its own, and does not order that even after its own step,
        where only its timer waits. Ordering every gather would keep them from running ahead.

        Args:
            written: Is to hold the `id` of each parameter whose partition is written to. It is
                emptied whenever the streams have been put in order.
            device: The rank's.
        """
        coordinator = self.wrapper.parameter_offload.param_coordinator
        gather = getattr(coordinator, _GATHER)

        def gather_in_order(parameters: Collection[nn.Parameter], *args: Any) -> None:
            if not written.isdisjoint(map(id, parameters)):
                event = accelerator.mark_current_work(device)
                coordinator.wait_for_external_allgather_dependencies([event])
                written.clear()
            gather(parameters, *args)

        if device.type != "cpu":
            setattr(coordinator, _GATHER, gather_in_order)

    def module_hooks(self) -> list[Any]:
        """The handles of the hooks that ZeRO-3 has put on the model's modules."""
        offload = self.wrapper.parameter_offload
        on_root = (self.engine.module_forward_pre_hook, self.engine.module_forward_post_hook)
        handles = (*offload.forward_hooks, *offload.backward_hooks, offload.fwd_pre_hook, *on_root)
        return [handle for handle in handles if handle is not None]

    def destroy(self) -> None:
        """Also take the model off DeepSpeed's stack of running modules."""
        stack, module = _running_modules(), self.engine.module
        stack[:] = [each for each in stack if each.__dict__ is not module.__dict__]
        super().destroy()

    def _trained_lists(self) -> list[list[Any]]:
        return list(self.wrapper.fp16_groups)

    def _sharded_gradients(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        for index, parameters in enumerate(self._trained_lists()):
            gradients = self.wrapper.averaged_gradients.get(index) or ()
            yield from zip(parameters, gradients, strict=False)


class LossScale:
    """ZeRO's dynamic loss scaler, with the state dict of torch's, so each resumes the other."""

    def __init__(self, scaler: Any) -> None:
        counters = ("cur_iter", "cur_scale", "last_overflow_iter", "scale_factor", "scale_window")
        require_of("deepspeed", scaler, *counters)
        self._scaler = scaler

    def state_dict(self) -> dict[str, Any]:
        """The scale, and how many updates it has lasted."""
        scaler = self._scaler
        return {
            "scale": float(scaler.cur_scale),
            "growth_factor": scaler.scale_factor,
            "backoff_factor": 1 / scaler.scale_factor,
            "growth_interval": scaler.scale_window,
            "_growth_tracker": (scaler.cur_iter - scaler.last_overflow_iter - 1)
            % scaler.scale_window,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state_dict`."""
        scaler = self._scaler
        scaler.cur_scale = state["scale"]
        scaler.cur_iter, scaler.last_overflow_iter = state["_growth_tracker"], -1


def _both(first: Callable[..., None], second: Callable[..., None], module: nn.Module) -> None:
    first(module)
    second(module)


def _running_modules() -> list[Any]:
    """ZeRO-3's stack of the modules that are in their forward pass. It begins with each model."""
    offload = importlib.import_module("deepspeed.runtime.zero.parameter_offload")
    stack: list[Any] = offload.FWD_MODULE_STACK
    return stack


def _hold_weakly(stack: list[Any], module: nn.Module) -> None:
    def remove(proxy: object) -> None:
        stack[:] = [each for each in stack if each is not proxy]

    stack[:] = [weakref.proxy(module, remove) if each is module else each for each in stack]
