"""Every use of a private or undocumented part of DeepSpeed.

The package's dependency on DeepSpeed is bounded because of this module. Tests in tests/internal
fail when DeepSpeed changes one of these names.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distctx._internal import torch_private
from distctx._internal.environment import exported
from distctx.errors import LaunchError, UsageError

_LEFT_ON_MODULES = (
    "ds_",
    "_ds_",
    "_external_params",
    "_original_parameters",
    "all_parameters",
    "applied_pre_backward_ref_cnt",
    "pre_bwd_fn",
    "post_bwd_fn",
)
_SCALE_WINDOW = 2000
_BLOCKING = ("all_", "barrier", "broadcast", "reduce", "wait")


def load(device: torch.device) -> Any:
    """Import DeepSpeed for `device`, leaving the environment as it was."""
    # The import reads the first of these, and sets the second for good.
    chosen = {"DS_ACCELERATOR": os.environ.get("DS_ACCELERATOR") or device.type}
    kept = {name: os.environ.get(name) for name in ("PYTORCH_NVML_BASED_CUDA_CHECK",)}
    with exported({**chosen, **kept}):
        deepspeed = require("deepspeed")
        deepspeed.get_accelerator()
    # Otherwise the first start spends minutes compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # A dropped engine's finalizer imports these. The garbage collector may run it in the middle
    # of another import, which Python before 3.12 answers with a KeyError.
    for name in ("module_inject.auto_ep_comm", "utils.pin_memory"):
        importlib.import_module(f"deepspeed.{name}")
    return deepspeed


def require(name: str) -> Any:
    """Import DeepSpeed, or a package that comes with it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise LaunchError(
            f"the DeepSpeed backend needs DeepSpeed, which does not import ({error}). Install it "
            "with: pip install 'deepspeed>=0.20.3,<0.21' (distctx's 'deepspeed' extra)."
        ) from error


def attach(deepspeed: Any) -> None:
    """Have DeepSpeed use the default group, and never look for MPI."""
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False, verbose=False)


def detach() -> None:
    """Forget the groups that DeepSpeed has cached, or the next block's engine would use them."""
    if groups := sys.modules.get("deepspeed.utils.groups"):
        groups._release_process_group_references(group=None)


class _Timed:
    """Stands before DeepSpeed's backend or one of its works, and runs what may block in `timer`."""

    def __init__(self, target: Any, timer: Callable[[], Any]) -> None:
        self._target, self._timer = target, timer

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not name.startswith(_BLOCKING):
            return member

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._timer():
                result = member(*args, **kwargs)
            return _Timed(result, self._timer) if isinstance(result, dist.Work) else result

        return timed


@contextlib.contextmanager
def timing(timer: Callable[[], Any]) -> Iterator[None]:
    """Run each of DeepSpeed's collective calls, and each wait for one, inside `timer()`."""
    comm: Any = importlib.import_module("deepspeed.comm.comm")
    plain = comm.cdb
    if not isinstance(plain, _Timed):
        comm.cdb = _Timed(plain, timer)
    try:
        yield
    finally:
        comm.cdb = plain


@contextlib.contextmanager
def vouching_for(kind: type) -> Iterator[None]:
    """Keep DeepSpeed from warning that an optimizer class of ours is untested with ZeRO."""
    tested = importlib.import_module("deepspeed.runtime.zero.utils").ZERO_SUPPORTED_OPTIMIZERS
    tested.append(kind)
    try:
        yield
    finally:
        tested.remove(kind)


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Whether ZeRO-3 has taken the parameter's data, and left each rank a part."""
    return hasattr(parameter, "ds_id")


def differs_by_rank(parameter: torch.Tensor) -> bool:
    """Whether it is partitioned, or is an expert that each rank has its own of."""
    return is_partitioned(parameter) or not getattr(parameter, "allreduce", True)


def look_past_gradient(parameter: Any) -> None:
    """Have `safe_get_full_grad` read the shards, though the parameter has a placeholder `grad`."""
    vars(parameter).setdefault("_hp_grad", True)
    if is_partitioned(parameter):
        read = parameter._z3_optimizer.get_fp32_grad_for_param
        parameter.get_full_hp_grad = functools.partial(read, parameter)


def stop_looking_past_gradient(parameter: Any) -> None:
    """Undo `look_past_gradient`."""
    if vars(parameter).get("_hp_grad") is True:
        del parameter._hp_grad
    if is_partitioned(parameter):
        vars(parameter).pop("get_full_hp_grad", None)


def is_released(parameter: Any) -> bool:
    """Whether ZeRO-3 believes that this rank does not have the parameter's data just now."""
    return is_partitioned(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


def is_whole(parameter: Any) -> bool:
    """Whether this rank has all of the parameter's data: it is neither released nor on its way."""
    return not is_partitioned(parameter) or parameter.ds_status.name == "AVAILABLE"


def stays_whole(parameter: Any) -> bool:
    """Whether ZeRO-3 keeps this small parameter gathered from one update to the next."""
    return bool(parameter.ds_persist)


def whole_shape(parameter: Any) -> torch.Size:
    """The shape that the parameter has when it is not partitioned."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


class Piece(NamedTuple):
    """The part of one parameter that this rank keeps in a flat buffer.

    Attributes:
        buffer: Holds the pieces of many parameters, end to end.
        offset: Where this piece begins in `buffer`.
        start: Where it begins in the flattened parameter.
        length: Its number of elements, which may be 0.
    """

    buffer: torch.Tensor
    offset: int
    start: int
    length: int

    def within(self, like_buffer: torch.Tensor) -> torch.Tensor:
        """A view of the piece in `buffer`, or in a tensor that is laid out like it."""
        return like_buffer.detach().view(-1)[self.offset : self.offset + self.length]

    def of(self, like_parameter: torch.Tensor) -> torch.Tensor:
        """The piece of the whole parameter, or of a tensor of that shape."""
        return like_parameter.detach().reshape(-1)[self.start : self.start + self.length]


def partition_of(parameter: Any, rank: int) -> Piece:
    """What ZeRO-3 gathers this rank's part of the parameter from."""
    size = parameter.ds_tensor.numel()
    start = min(rank * size, parameter.ds_numel)
    return Piece(parameter.ds_tensor, 0, start, min(size, parameter.ds_numel - start))


class EngineInternals:
    """Reaches into one DeepSpeed engine, and makes it forget the model in global tables.

    Args:
        engine: Fresh from `deepspeed.initialize`.
        stage: Its ZeRO stage.

    Attributes:
        wrapper: DeepSpeed's optimizer, which wraps the one that does the arithmetic.
    """

    def __init__(self, engine: Any, stage: int) -> None:
        self.engine, self.wrapper, self._stage = engine, engine.optimizer, stage
        if stage and not hasattr(self.wrapper, "_grad_acc_hooks"):
            raise UsageError(
                f"this config makes DeepSpeed use its {type(self.wrapper).__name__}, which "
                "distctx cannot drive. Use ZeRO stage 2, or drop data_types.grad_accum_dtype."
            )
        importlib.import_module("deepspeed.utils.debug").debug_clear_module_and_param_names()
        if stage == 3:
            _hold_weakly(_zero3().FWD_MODULE_STACK, engine.module)
        else:  # `forward` does their work; on the model they would get into every copy of it
            engine.module_forward_pre_hook.remove()
            engine.module_forward_post_hook.remove()

    def __del__(self) -> None:
        """Run DeepSpeed's finalizer now. Its engine is in a cycle, and would be collected later.

        The finalizer wipes the layout off the parameters. If the model were being prepared again
        just then, it would be the new engine's layout, and those parameters would never train.
        """
        self.engine.__del__()

    # Forward and backward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's forward pass, without the hooks that it would put on the outputs.

        Those take any backward pass through the outputs for a training step, even that of a
        gradient penalty or of another model. `backward` does their work instead.
        """
        engine = self.engine
        if self._stage == 3:
            return engine.module(*args, **kwargs)
        args, kwargs = engine._forward_prologue(args, kwargs) or (args, kwargs)
        output = engine.module(*args, **kwargs)
        engine._forward_epilogue()
        return output

    def backward(
        self, loss: torch.Tensor, last: bool, before_reduction: Callable[[], None] | None
    ) -> None:
        """A backward pass. `before_reduction` runs before the last gradients are sent."""
        engine = self.engine

        def begin(gradient: torch.Tensor) -> None:
            engine._backward_prologue()
            if before_reduction:
                torch_private.after_backward(before_reduction)

        engine.set_gradient_accumulation_boundary(last)
        if self._stage:
            self.wrapper.clear_backward_seen_flag()
        if self._stage in (1, 2):
            self.wrapper.setup_buckets()  # which it assumes, even if no parameter is reached
        loss = loss.clone()
        loss.register_hook(begin)
        engine.backward(loss)

    def begin_other_backward(self) -> None:
        """Under ZeRO-3, have the running pass, which is not `backward`'s, reduced at its end."""
        self.wrapper.clear_backward_seen_flag()
        self.engine._manual_backward_expected = True
        self.engine._backward_prologue()

    def on_backward_through_a_module(self, notice: Callable[[], None]) -> None:
        """Under ZeRO-3, call `notice` whenever any backward pass gathers a module's weights."""
        offload = self.wrapper.parameter_offload
        gather = offload.pre_sub_module_backward_function

        def notice_and_gather(module: nn.Module) -> None:
            notice()
            gather(module)

        offload.pre_sub_module_backward_function = notice_and_gather

    def take_gradient_hooks(self) -> dict[int, Callable[..., None]]:
        """Take DeepSpeed's hook off each parameter, and return them by the parameter's `id`."""
        parameters = [p for each in self._trained_lists() for p in each]
        tables = {id(torch_private.post_accumulate_hooks(p)): id(p) for p in parameters}
        hooks = {}
        for handle in self.wrapper._grad_acc_hooks:
            table = handle.hooks_dict_ref()
            hooks[tables[id(table)]] = table.pop(handle.id)
        return hooks

    @property
    def reduces_in_arrival_order(self) -> bool:
        """Whether stage 1 or 2 packs gradients as they come, so that all ranks must agree on it."""
        return self._stage in (1, 2) and (
            self.wrapper.partition_gradients or self.wrapper.overlap_comm
        )

    def take_in_gradient(self, parameter: nn.Parameter) -> None:
        """At stage 1 or 2, treat `parameter.grad` as if this backward pass had just set it."""
        lists = enumerate(self._trained_lists())
        group = next(index for index, each in lists if any(p is parameter for p in each))
        self.wrapper.process_gradients(parameter, group)

    def all_reduce_gradients_of(self, parameters: Iterable[nn.Parameter]) -> None:
        """At stage 0, average these gradients. By itself it would invent any that are missing."""
        engine = self.engine
        experts: dict[str, list[Any]] = collections.defaultdict(list)
        others: list[Any] = []
        for parameter in parameters:
            own = differs_by_rank(parameter)
            (experts[vars(parameter)["group_name"]] if own else others).append(parameter.grad)
        bucket = importlib.import_module("deepspeed.runtime.engine").MEMORY_OPT_ALLREDUCE_SIZE
        engine._reduce_non_expert_gradients(others, bucket)
        if experts:
            engine._reduce_expert_gradients(experts, bucket)

    def drop_gradients(self) -> None:
        """Forget the gradients that are held in shards."""
        zero = self.wrapper
        zero.zero_grad()
        if self._stage in (1, 2):
            zero._release_preflattened_grad_buffers()
            zero.averaged_gradients.clear()
            zero.all_grad_tensors.clear()
            if zero.cpu_offload:
                zero.reset_cpu_buffers()

    # The update

    def step(self, check_finite: bool) -> int | None:
        """Update. If it was skipped, return the `id` of a parameter to blame, if one is here."""
        zero = self.wrapper
        culprits: list[nn.Parameter] = []
        if self._stage in (1, 2):
            zero.check_grad_overflow |= check_finite

        def update_scale(overflow: bool = False) -> None:  # the last call before it clears them
            if overflow and self._stage:
                culprits.extend(p for p, g in self._sharded_gradients() if not g.isfinite().all())
            type(zero)._update_scale(zero, overflow)

        self.engine.set_gradient_accumulation_boundary(True)
        zero._update_scale = update_scale
        try:
            self.engine.step()
        finally:
            del zero._update_scale
        return id(culprits[0]) if culprits else None

    def _sharded_gradients(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        zero = self.wrapper
        lists = zero.fp16_groups if self._stage == 3 else zero.params_in_partition
        for index, parameters in enumerate(lists):
            gradients = zero.averaged_gradients.get(index) or ()
            real = (g for g in gradients if not getattr(g, "_zero_padding", False))
            yield from zip(parameters, real, strict=False)

    def replace_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Have DeepSpeed step `optimizer`, in place of the one that it was given or has built."""
        if self.wrapper is self.engine.basic_optimizer:
            self.wrapper = self.engine.optimizer = optimizer
        else:
            self.wrapper.optimizer = optimizer

    @property
    def inner_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that does the arithmetic."""
        optimizer: torch.optim.Optimizer = getattr(self.wrapper, "optimizer", self.wrapper)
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
        """Under fp16 autocast, leave scaling to ZeRO's own scaler, or at stage 0 to the caller.

        With torch's, ZeRO clips gradients that are still scaled, and never lowers the scale.
        """
        self.engine.torch_autocast_z0_gradscaler = None
        if self._stage:
            scalers = importlib.import_module("deepspeed.runtime.fp16.loss_scaler")
            self.wrapper.torch_autocast_gradscaler = None
            self.wrapper.loss_scaler = scalers.DynamicLossScaler(
                2.0**16, _SCALE_WINDOW, 1, 1, False, raise_error_at_min_scale=False
            )
            self.wrapper.dynamic_loss_scale = True

    def loss_scale(self) -> LossScale | None:
        """ZeRO's dynamic loss scaler, if it has one."""
        scaler = getattr(self.wrapper, "loss_scaler", None)
        return LossScale(scaler) if getattr(scaler, "dynamic", False) else None

    def can_lower_scale(self) -> bool:
        """Whether an overflow would be answered with a lower loss scale."""
        half = self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()
        return bool(half or self.loss_scale()) and self.wrapper.loss_scale > 1

    # Where the weights are

    def master_pieces(self, rank: int) -> dict[int, Piece]:
        """By the `id` of each trained parameter, this rank's piece of the optimizer's own copy."""
        zero, pieces = self.wrapper, {}
        for index, parameters in enumerate(self._trained_lists()):
            offset = 0
            for number, p in enumerate(parameters):
                if self._stage == 3:
                    group, offset, _ = zero.grad_position[zero.get_param_id(p)]
                    buffer = zero.fp32_partitioned_groups_flat[group]
                    piece = partition_of(p, rank)._replace(buffer=buffer, offset=offset)
                elif self._stage:
                    piece = _mapped_piece(
                        zero.single_partition_of_fp32_groups[index], p._hp_mapping
                    )
                elif hasattr(zero, "fp32_groups_flat"):
                    piece = Piece(zero.fp32_groups_flat[index], offset, 0, p.numel())
                    offset += p.numel()
                else:
                    piece = Piece(zero.fp32_groups[index][number], 0, 0, p.numel())
                pieces[id(p)] = piece
        return pieces

    def _trained_lists(self) -> list[list[Any]]:
        name = "bit16_groups" if self._stage in (1, 2) else "fp16_groups"
        return list(getattr(self.wrapper, name))

    def finish_prefetching(self) -> None:
        """Under ZeRO-3, wait for gathers in flight, which would later deliver old values."""
        if any(p.ds_status.name == "INFLIGHT" for p in self.engine.module.parameters()):
            self.wrapper._partition_all_parameters()

    def module_hooks(self) -> list[Any]:
        """The handles of the hooks that ZeRO-3 has put on the model's modules."""
        offload = self.wrapper.parameter_offload
        on_root = (self.engine.module_forward_pre_hook, self.engine.module_forward_post_hook)
        handles = (*offload.forward_hooks, *offload.backward_hooks, offload.fwd_pre_hook, *on_root)
        return [handle for handle in handles if handle is not None]

    def destroy(self) -> None:
        """Take DeepSpeed's hooks off the model."""
        if self._stage == 3:
            stack, module = _zero3().FWD_MODULE_STACK, self.engine.module
            stack[:] = [each for each in stack if each.__dict__ is not module.__dict__]
        self.engine.destroy()


class LossScale:
    """ZeRO's dynamic loss scaler, with the state dict of torch's, so each resumes the other."""

    def __init__(self, scaler: Any) -> None:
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


def take_module_attributes(module: nn.Module) -> dict[str, Any]:
    """Remove what ZeRO-3 keeps on a module. `vars(module).update` puts it back."""
    names = [name for name in vars(module) if name.startswith(_LEFT_ON_MODULES)]
    taken = {name: vars(module).pop(name) for name in names}
    return {**taken, **torch_private.reset_parameter_table(module)}


def _mapped_piece(buffer: torch.Tensor, mapping: Any) -> Piece:
    if mapping is None:
        return Piece(buffer, 0, 0, 0)
    here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
    return Piece(buffer, here.start, there.start, there.numel)


def _zero3() -> Any:
    return importlib.import_module("deepspeed.runtime.zero.parameter_offload")


def _hold_weakly(stack: list[Any], module: nn.Module) -> None:
    def remove(proxy: object) -> None:
        stack[:] = [each for each in stack if each is not proxy]

    stack[:] = [weakref.proxy(module, remove) if each is module else each for each in stack]
