"""The private names of `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import __version__ as TORCH_VERSION

from distctx._adapters.versions import require, require_in_source


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require(
        "torch.nn.parallel:DistributedDataParallel._build_debug_param_to_name_mapping",
        "torch.nn.parallel:DistributedDataParallel._build_params_for_reducer",
        "torch.nn.parallel:DistributedDataParallel._ddp_init_helper",
        "torch.nn.parallel:DistributedDataParallel._inside_ddp_forward",
        "torch.nn.parallel:DistributedDataParallel._remove_autograd_hooks",
        "torch.distributed:Reducer._autograd_hook",
        "torch.distributed:Reducer._rebuild_buckets",
        "torch.distributed:Reducer._set_static_graph",
    )
    require_in_source(
        "torch.nn.parallel.distributed",
        "self._comm_hooks",
        "self._has_rebuilt_buckets",
        "self.parameters_to_ignore",
        "self.require_backward_grad_sync",
        "def will_sync_module_buffers",
        "_ddp_params_and_buffers_to_ignore",
    )


def ddp_without_first_sync(module: torch.nn.Module, options: dict[str, Any]) -> Any:
    """Wrap `module` in DDP, without the broadcast of weights that DDP's constructor makes."""
    check()
    if TORCH_VERSION >= "2.7":
        return DistributedDataParallel(module, init_sync=False, **options)
    return _DDPWithoutFirstSync(module, **options)


class _DDPWithoutFirstSync(DistributedDataParallel):
    """Stands in for `init_sync=False`, which torch 2.6 lacks.

    DDP's constructor broadcasts between these two methods, and skips the ignored parameters. So all
    parameters are marked as ignored for that time.
    """

    def _build_params_for_reducer(self) -> Any:
        built = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        self.parameters_to_ignore = {name for name, _ in self.module.named_parameters()}
        return built

    def _build_debug_param_to_name_mapping(self, parameters: Any) -> Any:
        self.parameters_to_ignore = set()
        return super()._build_debug_param_to_name_mapping(parameters)  # type: ignore[no-untyped-call]


def has_comm_hook(ddp: Any) -> bool:
    """Whether a communication hook is registered on a DDP model."""
    return bool(ddp._comm_hooks)


def remove_ddp_hooks(ddp: Any) -> None:
    """Detach a DDP model's reducer from the parameters."""
    ddp._remove_autograd_hooks()


def mark_ready(ddp: Any, index: int) -> None:
    """Do what DDP's hook on its parameter `index` would do. Call it within a backward pass."""
    ddp.reducer._autograd_hook(index)


def copy_ddp(ddp: Any, memo: dict[int, Any]) -> Any:
    """Deep-copy a DDP model onto the same process group, without any communication.

    torch's own deep copy needs the default group, and DDP's constructor communicates.
    """
    twin = memo[id(ddp)] = object.__new__(type(ddp))
    memo.update({id(each): None for each in (ddp.reducer, ddp.logger)})
    memo[id(ddp.process_group)] = ddp.process_group
    vars(twin).update(copy.deepcopy({**vars(ddp), "_comm_hooks": []}, memo))
    if twin.process_group is not None and any(p.requires_grad for p in twin.parameters()):
        parameters, sparse = twin._build_params_for_reducer()
        twin._ddp_init_helper(parameters, sparse, {}, twin.static_graph)
        if twin.static_graph:
            twin.reducer._set_static_graph()
    return twin


def rebuild_buckets(ddp: Any) -> None:
    """Rebuild DDP's buckets now, with the broadcast that its next forward pass would make.

    DDP does this once, after its first gradient sync.
    """
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def compiling_for_ddp(ddp: Any) -> contextlib.AbstractContextManager[Any]:
    """Have `torch.compile` split its graph at DDP's buckets, so that communication overlaps."""
    inside: contextlib.AbstractContextManager[Any] = ddp._inside_ddp_forward()
    return inside
