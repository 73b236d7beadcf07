"""The private names of DeepSpeed's package and of its parameters.

`engine_adapter` has those of its engine. The dependency on DeepSpeed is bounded because of both.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters.marks import is_partitioned
from distctx._adapters.versions import require, require_in_source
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
_BLOCKING = ("all_", "barrier", "broadcast", "reduce", "wait")


@functools.cache
def check() -> None:
    """Refuse a DeepSpeed that lacks what this module needs."""
    require(
        "deepspeed.comm.comm:cdb",
        "deepspeed.module_inject.auto_ep_comm",
        "deepspeed.ops:__compatible_ops__",
        "deepspeed.runtime.zero.utils:ZERO_SUPPORTED_OPTIMIZERS",
        "deepspeed.utils.groups:_release_process_group_references",
        "deepspeed.utils.pin_memory",
    )
    require_in_source(
        "deepspeed.runtime.zero.partition_parameters",
        *(f"param.ds_{name}" for name in ("id", "numel", "persist", "shape", "status", "tensor")),
        "NOT_AVAILABLE",
        "INFLIGHT",
        "_external_params",
        "_parameters",
    )
    require_in_source("deepspeed.runtime.zero.parameter_offload", "pre_bwd_fn", "post_bwd_fn")
    require_in_source("deepspeed.moe.experts", "param.allreduce")
    require_in_source("deepspeed.utils.tensor_fragment", "_hp_grad", "_z3_optimizer")


def load(device: torch.device) -> Any:
    """Import DeepSpeed for `device`, leaving the environment as it was."""
    # The import reads the first of these variables, and would leave the second one set.
    chosen = {"DS_ACCELERATOR": os.environ.get("DS_ACCELERATOR") or device.type}
    kept = {name: os.environ.get(name) for name in ("PYTORCH_NVML_BASED_CUDA_CHECK",)}
    with exported({**chosen, **kept}):
        deepspeed = import_package("deepspeed")
        deepspeed.get_accelerator()
    check()
    # Otherwise the first start spends minutes compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # A dropped engine's finalizer imports these. The garbage collector may run it in the middle
    # of another import, which Python before 3.12 answers with a KeyError.
    for name in ("module_inject.auto_ep_comm", "utils.pin_memory"):
        importlib.import_module(f"deepspeed.{name}")
    return deepspeed


def import_package(name: str) -> Any:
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
        with contextlib.suppress(UsageError):  # the start has already raised this error
            check()
            groups._release_process_group_references(group=None)


class _TimingProxy:
    """A proxy for DeepSpeed's communication backend or a `Work`, which times blocking calls."""

    def __init__(self, target: Any, timer: Callable[[], Any]) -> None:
        self._target, self._timer = target, timer

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not name.startswith(_BLOCKING):
            return member

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._timer():
                result = member(*args, **kwargs)
            return _TimingProxy(result, self._timer) if isinstance(result, dist.Work) else result

        return timed


@contextlib.contextmanager
def timing(timer: Callable[[], Any]) -> Iterator[None]:
    """Run each of DeepSpeed's collective calls, and each wait for one, inside `timer()`."""
    comm: Any = importlib.import_module("deepspeed.comm.comm")
    plain = comm.cdb
    if not isinstance(plain, _TimingProxy):
        comm.cdb = _TimingProxy(plain, timer)
    try:
        yield
    finally:
        comm.cdb = plain


@contextlib.contextmanager
def marked_as_supported(kind: type) -> Iterator[None]:
    """Keep DeepSpeed from warning that an optimizer class of ours is untested with ZeRO."""
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    ZERO_SUPPORTED_OPTIMIZERS.append(kind)
    try:
        yield
    finally:
        ZERO_SUPPORTED_OPTIMIZERS.remove(kind)


def partition(parameters: Iterator[nn.Parameter], config: dict[str, Any]) -> None:
    """Partition the leader's values of each parameter, before the next is taken. Collective."""
    require_in_source(
        "deepspeed.runtime.zero.partition_parameters",
        "self._convert_to_zero_parameters(module.parameters(",
    )

    class OneAtATime(nn.Module):
        def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
            return parameters

    importlib.import_module("deepspeed").zero.Init(OneAtATime(), config_dict_or_path=config)


def counts_on_last_parameter(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether this is FusedAdam, which keeps one step count on a group's last parameter.

    That is right for DeepSpeed's single flat buffer, but not when a group has a piece of each
    parameter.
    """
    kind = getattr(sys.modules.get("deepspeed.ops.adam"), "FusedAdam", ())
    return isinstance(optimizer, kind)


def expose_sharded_gradient(parameter: Any) -> None:
    """Have `safe_get_full_grad` read the shards, though the parameter has a placeholder `grad`."""
    vars(parameter).setdefault("_hp_grad", True)
    if is_partitioned(parameter):
        read = parameter._z3_optimizer.get_fp32_grad_for_param
        parameter.get_full_hp_grad = functools.partial(read, parameter)


def stop_exposing_sharded_gradient(parameter: Any) -> None:
    """Undo `expose_sharded_gradient`."""
    if vars(parameter).get("_hp_grad") is True:
        del parameter._hp_grad
    if is_partitioned(parameter):
        vars(parameter).pop("get_full_hp_grad", None)


def is_released(parameter: Any) -> bool:
    """Return whether ZeRO-3 considers the parameter's full data to be freed on this rank."""
    return is_partitioned(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


def is_gathered(parameter: Any) -> bool:
    """Return whether this rank has the parameter's full data, with no all-gather in flight."""
    return not is_partitioned(parameter) or parameter.ds_status.name == "AVAILABLE"


def is_in_flight(parameter: Any) -> bool:
    """Return whether the parameter is being gathered. It may have its shape, but not its values."""
    return not (is_released(parameter) or is_gathered(parameter))


def gathered_for(module: Any) -> list[nn.Parameter]:
    """The parameters that ZeRO-3 gathers for a module's forward pass: its own, and any it uses."""
    external = vars(module).get("_external_params", {})
    return [p for p in (*dict.values(module._parameters), *external.values()) if p is not None]


def is_persistent(parameter: Any) -> bool:
    """Return whether ZeRO-3 keeps this small parameter gathered between updates."""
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
        """Return the piece's elements in the full parameter, or in a tensor of that shape."""
        return like_parameter.detach().reshape(-1)[self.start : self.start + self.length]


def partition_of(parameter: Any, rank: int) -> Piece:
    """Return the piece of a parameter that `rank` contributes to ZeRO-3's all-gathers."""
    size = parameter.ds_tensor.numel()
    start = min(rank * size, parameter.ds_numel)
    return Piece(parameter.ds_tensor, 0, start, min(size, parameter.ds_numel - start))


def take_module_attributes(module: Any) -> dict[str, Any]:
    """Remove what ZeRO-3 keeps on a module. `vars(module).update` puts it back."""
    names = [name for name in vars(module) if name.startswith(_LEFT_ON_MODULES)]
    taken = {name: vars(module).pop(name) for name in names}
    taken["_parameters"] = module._parameters  # ZeRO-3's own subclass of dict
    module._parameters = dict(dict.items(module._parameters))
    return taken
