"""The private names of DeepSpeed's engine, and of the optimizer that it has at each ZeRO stage."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx._adapters.versions import require, require_in_source, require_of
from distctx._internal import accelerator, nested
from distctx.backends.deepspeed.adapter import Piece, partition_of
from distctx.errors import UsageError

_SCALE_WINDOW = 2000
_GATHER = "_PartitionedParameterCoordinator__all_gather_params"
_AROUND_MODULES = (
    "pre_sub_module_forward_function",
    "post_sub_module_forward_function",
    "pre_sub_module_backward_function",
)


class EngineInternals:
    """Wraps the private parts of one DeepSpeed engine.

    Args:
        engine: What `deepspeed.initialize` has just returned.
        attributes: By the `id` of a parameter, the names of the attributes that it had before.
            Those that DeepSpeed has added are removed with the engine, or the parameter could not
            be pickled.

    Attributes:
        engine: DeepSpeed's engine.
        wrapper: DeepSpeed's optimizer, which wraps the optimizer that does the arithmetic.
    """

    def __init__(self, engine: Any, attributes: Mapping[int, set[str]]) -> None:
        self.engine, self.wrapper = engine, engine.optimizer
        known = (p for p in engine.module.parameters() if id(p) in attributes)
        self._added = [(p, name) for p in known for name in vars(p).keys() - attributes[id(p)]]
        self._stage = engine.zero_optimization_stage()
        require_of(
            "deepspeed",
            engine,
            "__del__",
            "_backward_prologue",
            "_forward_epilogue",
            "_forward_prologue",
            "_manual_backward_expected",
            "_scheduler_from_config",
            "basic_optimizer",
            "lr_scheduler",
            "module_forward_post_hook",
            "module_forward_pre_hook",
            "torch_autocast_z0_gradscaler",
        )
        require(
            "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler",
            "deepspeed.utils.debug:debug_clear_module_and_param_names",
        )
        if self._stage:
            _check_zero_optimizer(self.wrapper)
        if self._stage < 3:  # `forward` does their work, and they would get into every copy
            engine.module_forward_pre_hook.remove()
            engine.module_forward_post_hook.remove()
        importlib.import_module("deepspeed.utils.debug").debug_clear_module_and_param_names()

    def __del__(self) -> None:
        """Run DeepSpeed's finalizer now. Its engine is in a cycle, and would be collected later.

        The finalizer wipes the layout off the parameters. If the model were being prepared again
        just then, it would be the new engine's layout, and those parameters would never train.
        """
        self.engine.__del__()
        self._remove_added_attributes()

    def destroy(self) -> None:
        """Take DeepSpeed's hooks and attributes off the model."""
        self.engine.destroy()
        self._remove_added_attributes()

    def _remove_added_attributes(self) -> None:
        while self._added:
            parameter, name = self._added.pop()
            vars(parameter).pop(name, None)

    def masters(self, rank: int) -> dict[int, Piece]:
        """Return this rank's piece of the master weights, by the `id` of each trained parameter."""
        if self._stage == 3:
            return _partitioned_masters(self.wrapper, rank)
        return _flat_masters(self.wrapper) if self._stage else _full_masters(self.wrapper)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run DeepSpeed's forward pass, without the hooks that it would put on the outputs.

        Those hooks treat any backward pass through the outputs as a training step, even that of a
        gradient penalty or of another model. `backward` does their work instead.
        """
        engine = self.engine
        args, kwargs = engine._forward_prologue(args, kwargs) or (args, kwargs)
        output = engine.module(*args, **kwargs)
        engine._forward_epilogue()
        return output

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None = None
    ) -> None:
        """Make a backward pass. `before_reduction` runs before the last gradients are sent."""
        engine = self.engine

        def begin(gradient: torch.Tensor) -> None:
            engine._backward_prologue()
            if before_reduction:
                autograd_private.after_backward(before_reduction)

        if self._stage in (1, 2):
            # The end of the pass needs these buffers, even if the pass has reached no parameter.
            self.wrapper.setup_buckets()
        if self._stage:
            self.wrapper.clear_backward_seen_flag()
        engine.set_gradient_accumulation_boundary(last)
        loss = loss.clone()
        loss.register_hook(begin)
        engine.backward(loss)

    def reduce_gradients_so_far(self) -> None:
        """Reduce what the running backward pass has brought, as if a micro-batch had ended here."""
        engine, was_last = self.engine, self.engine.is_gradient_accumulation_boundary()
        engine.set_gradient_accumulation_boundary(False)
        engine.allreduce_gradients()
        self.wrapper.backward_prologue()
        engine.set_gradient_accumulation_boundary(was_last)

    def take_gradient_hooks(self, trained: Iterable[nn.Parameter]) -> dict[int, Callable[..., Any]]:
        """Take DeepSpeed's hook off each parameter, and return them by the parameter's `id`."""
        tables = {id(autograd_private.post_accumulate_hooks(p)): id(p) for p in trained}
        hooks = {}
        for handle in self.wrapper._grad_acc_hooks if self._stage else ():
            table = handle.hooks_dict_ref()
            hooks[tables[id(table)]] = table.pop(handle.id)
        return hooks

    def take_in_gradient(self, parameter: nn.Parameter) -> None:
        """Up to stage 2, treat `parameter.grad` as if the running backward pass had just set it."""
        for group, parameters in enumerate(self.wrapper.bit16_groups if self._stage else ()):
            if any(each is parameter for each in parameters):
                self.wrapper.process_gradients(parameter, group)

    def drop_gradients(self) -> None:
        """Drop the gradients that DeepSpeed holds, including those in its flat buffers."""
        zero = self.wrapper
        zero.zero_grad()
        if self._stage in (1, 2):
            zero._release_preflattened_grad_buffers()
            zero.averaged_gradients.clear()
            zero.all_grad_tensors.clear()
            if zero.cpu_offload:
                zero.reset_cpu_buffers()

    def step(self) -> None:
        """Update the weights, unless the gradient is not finite."""
        self.engine.set_gradient_accumulation_boundary(True)
        self.engine.step()

    def step_and_find_culprit(self, check_finite: bool) -> int | None:
        """Call `step`, and if it skips the update, say which gradient was not finite.

        Args:
            check_finite: Whether stages 1 and 2 must look for an overflow. They then scan every
                gradient, unless the gradient norm shows an overflow anyway.

        Returns:
            The `id` of a parameter whose gradient is not finite on this rank, if there is one.
            At stage 0 it is always None.
        """
        if not self._stage:
            self.step()
            return None
        zero, culprits = self.wrapper, list[int]()
        if check_finite and self._stage < 3:
            zero.check_grad_overflow |= zero.dtype == torch.bfloat16 or not zero.compute_grad_norm

        def update_scale(overflow: bool = False) -> None:  # the last call before it clears them
            held = zero.fp16_groups if self._stage == 3 else zero.params_in_partition
            for index, parameters in enumerate(held if overflow else ()):
                gradients = zero.averaged_gradients.get(index) or ()
                real = (g for g in gradients if not getattr(g, "_zero_padding", False))
                pairs = zip(parameters, real, strict=False)
                culprits.extend(id(p) for p, gradient in pairs if not gradient.isfinite().all())
            type(zero)._update_scale(zero, overflow)

        zero._update_scale = update_scale
        try:
            self.step()
        finally:
            del zero._update_scale
        return next(iter(culprits), None)

    def replace_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Have DeepSpeed step `optimizer`, in place of the one that it was given or has built."""
        if self.wrapper is self.engine.basic_optimizer:
            self.wrapper = self.engine.optimizer = optimizer
        else:
            require_of("deepspeed", self.wrapper, "optimizer")
            self.wrapper.optimizer = optimizer

    def take_optimizer_and_scheduler(self) -> tuple[torch.optim.Optimizer, Any]:
        """Return DeepSpeed's inner optimizer and its scheduler, which it then no longer steps."""
        scheduler, self.engine.lr_scheduler = self.engine.lr_scheduler, None
        return self.engine.basic_optimizer, scheduler

    def scheduler_on(self, optimizer: torch.optim.Optimizer) -> Any:
        """The config's scheduler, built anew on `optimizer`."""
        return self.engine._scheduler_from_config(optimizer)

    def drop_torchs_scaler(self) -> None:
        """Under fp16 autocast, leave scaling to ZeRO's own scaler, or at stage 0 to the caller.

        With torch's, ZeRO clips gradients that are still scaled, and never lowers the scale.
        """
        self.engine.torch_autocast_z0_gradscaler = None
        if self._stage:
            from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

            self.wrapper.torch_autocast_gradscaler = None
            self.wrapper.loss_scaler = DynamicLossScaler(
                2.0**16, _SCALE_WINDOW, 1, 1, False, raise_error_at_min_scale=False
            )
            self.wrapper.dynamic_loss_scale = True

    def loss_scale(self) -> LossScale | None:
        """ZeRO's dynamic loss scaler, if it has one."""
        is_dynamic = self._stage and self.wrapper.loss_scaler.dynamic
        return LossScale(self.wrapper.loss_scaler) if is_dynamic else None

    def can_lower_scale(self) -> bool:
        """Whether an overflow would be answered with a lower loss scale."""
        half = self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()
        return bool(half or self.loss_scale()) and self.wrapper.loss_scale > 1


def _check_zero_optimizer(zero: Any) -> None:
    if not type(zero).__name__.startswith("DeepSpeedZeroOptimizer"):
        raise UsageError(
            f"this config makes DeepSpeed use its {type(zero).__name__}, which distctx cannot "
            "drive. Use ZeRO stage 2, or drop data_types.grad_accum_dtype."
        )
    require_of(
        "deepspeed",
        zero,
        "_grad_acc_hooks",
        "_update_scale",
        "averaged_gradients",
        "backward_prologue",
        "clear_backward_seen_flag",
        "dynamic_loss_scale",
        "loss_scaler.dynamic",
        "torch_autocast_gradscaler",
    )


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


def _full_masters(wrapper: Any) -> dict[int, Piece]:
    """Find the fp32 master weights at stage 0, under DeepSpeed's own half-precision modes.

    Every rank has a full copy of each parameter, either in a flat buffer or in its own tensor.
    """
    require_of("deepspeed", wrapper, "fp16_groups", "fp32_groups_flat|fp32_groups")
    pieces = {}
    for index, parameters in enumerate(wrapper.fp16_groups):
        offset = 0
        for number, p in enumerate(parameters):
            if hasattr(wrapper, "fp32_groups_flat"):
                pieces[id(p)] = Piece(wrapper.fp32_groups_flat[index], offset, 0, p.numel())
                offset += p.numel()
            else:
                pieces[id(p)] = Piece(wrapper.fp32_groups[index][number], 0, 0, p.numel())
    return pieces


def _flat_masters(zero: Any) -> dict[int, Piece]:
    """Find this rank's pieces of the master weights at stages 1 and 2. Some may be empty.

    Each parameter group is one flat buffer, of which each rank updates a contiguous range.
    """
    require_of(
        "deepspeed",
        zero,
        "_release_preflattened_grad_buffers",
        "all_grad_tensors",
        "bit16_groups",
        "check_grad_overflow",
        "compute_grad_norm",
        "cpu_offload",
        "params_in_partition",
        "process_gradients",
        "reset_cpu_buffers",
        "setup_buckets",
        "single_partition_of_fp32_groups",
    )
    require_of("deepspeed", zero.bit16_groups[0][0], "_hp_mapping")
    require_in_source(type(zero).__module__, "_zero_padding")
    pieces = {}
    buffers = zero.single_partition_of_fp32_groups
    for buffer, parameters in zip(buffers, zero.bit16_groups, strict=True):
        for p in parameters:
            pieces[id(p)] = Piece(buffer, 0, 0, 0)
            if mapping := p._hp_mapping:
                here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
                pieces[id(p)] = Piece(buffer, here.start, there.start, there.numel)
    return pieces


# The functions below are for stage 3, where a parameter is gathered only while its module runs.


def _partitioned_masters(zero: Any, rank: int) -> dict[int, Piece]:
    """Find the master weights at stage 3, which match this rank's partitions."""
    require_of(
        "deepspeed",
        zero,
        "_partition_all_parameters",
        "fp16_groups",
        "fp32_partitioned_groups_flat",
        "get_fp32_grad_for_param",
        "grad_position",
        "parameter_offload.backward_hooks",
        "parameter_offload.forward_hooks",
        "parameter_offload.fwd_pre_hook",
        "parameter_offload.param_coordinator.wait_for_external_allgather_dependencies",
        f"parameter_offload.param_coordinator.{_GATHER}",
        *(f"parameter_offload.{name}" for name in _AROUND_MODULES),
    )
    pieces = {}
    for p in (p for parameters in zero.fp16_groups for p in parameters):
        group, offset, _ = zero.grad_position[p.ds_id]
        buffer = zero.fp32_partitioned_groups_flat[group]
        pieces[id(p)] = partition_of(p, rank)._replace(buffer=buffer, offset=offset)
    return pieces


def begin_other_backward(engine: Any) -> None:
    """Have DeepSpeed reduce a backward pass that `EngineInternals.backward` did not start."""
    engine.optimizer.clear_backward_seen_flag()
    engine._manual_backward_expected = True
    engine._backward_prologue()


def around_modules(zero: Any, *notices: Callable[[nn.Module], None]) -> None:
    """Have three functions called with a module, just before ZeRO-3 acts on its weights.

    The first is called before a forward pass gathers them, the second before they are freed after
    that pass, and the third before a backward pass gathers them.
    """
    offload = zero.parameter_offload
    both = torch.compiler.disable(_both)  # a compiled layer would trace into them
    for name, notice in zip(_AROUND_MODULES, notices, strict=True):
        setattr(offload, name, functools.partial(both, notice, getattr(offload, name)))


def _both(first: Callable[..., None], second: Callable[..., None], module: nn.Module) -> None:
    first(module)
    second(module)


def hook_dataclass_output(module: Any, inputs: Any, output: Any) -> Any:
    """A forward hook that has ZeRO-3 gather the module again when a gradient reaches a dataclass.

    By itself it looks for a module's outputs only in lists, tuples and dicts.
    """
    parts = output if isinstance(output, (list, tuple)) else [output]
    if not any(dataclasses.is_dataclass(each) and not isinstance(each, dict) for each in parts):
        return None
    require_of("deepspeed", module, "pre_bwd_fn")
    return nested.map_leaves(
        lambda _, leaf: module.pre_bwd_fn.apply(leaf) if torch.is_tensor(leaf) else leaf, output
    )


def finish_prefetching(zero: Any, parameters: Sequence[Any]) -> None:
    """Wait for gathers in flight, which would later deliver old values."""
    if any(p.ds_status.name == "INFLIGHT" for p in parameters):
        zero._partition_all_parameters()


def order_gathers_after_writes(zero: Any, written: set[int], device: torch.device) -> None:
    """Have an all-gather wait for the current stream, if that has written to its partitions.

    ZeRO-3 gathers on a stream of its own, which does not even wait for ZeRO's own optimizer step.
    Only its throughput timer hides that race. Making every all-gather wait would prevent
    prefetching.

    Args:
        zero: DeepSpeed's optimizer.
        written: A set to which the caller adds the `id` of each parameter whose partition it writes
            to. It is emptied whenever an all-gather has been made to wait.
        device: This rank's device.
    """
    coordinator = zero.parameter_offload.param_coordinator
    gather = getattr(coordinator, _GATHER)

    def gather_in_order(parameters: Collection[nn.Parameter], *args: Any) -> None:
        if not written.isdisjoint(map(id, parameters)):
            event = accelerator.mark_current_work(device)
            coordinator.wait_for_external_allgather_dependencies([event])
            written.clear()
        gather(parameters, *args)

    if device.type != "cpu":
        setattr(coordinator, _GATHER, gather_in_order)


def module_hooks(engine: Any) -> list[Any]:
    """The handles of the hooks that ZeRO-3 has put on the model's modules."""
    offload = engine.optimizer.parameter_offload
    on_root = (engine.module_forward_pre_hook, engine.module_forward_post_hook)
    handles = (*offload.forward_hooks, *offload.backward_hooks, offload.fwd_pre_hook, *on_root)
    return [handle for handle in handles if handle is not None]


def hold_weakly(model: nn.Module) -> Callable[[], None]:
    """Have ZeRO-3's stack of running modules, which lists each model, hold `model` weakly.

    Returns:
        A function that removes the model from the stack.
    """
    require("deepspeed.runtime.zero.parameter_offload:FWD_MODULE_STACK")
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    def remove(*dead: object) -> None:
        FWD_MODULE_STACK[:] = [each for each in FWD_MODULE_STACK if each is not proxy]

    proxy = weakref.proxy(model, remove)
    FWD_MODULE_STACK[:] = [proxy if each is model else each for each in FWD_MODULE_STACK]
    return remove


@contextlib.contextmanager
def forgetting_recomputed_modules() -> Iterator[None]:
    """After a backward pass, remove the modules that it has left on ZeRO-3's stack of running ones.

    Activation checkpointing stops a recomputation as soon as it has what it needs, and ZeRO-3 would
    keep the interrupted modules forever.
    """
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    depth = len(FWD_MODULE_STACK)
    try:
        yield
    finally:
        del FWD_MODULE_STACK[depth:]
