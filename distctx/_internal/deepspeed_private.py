"""Loading DeepSpeed, and keeping its global state in step with the block."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from distctx._internal import torch_private
from distctx._internal.environment import exported
from distctx.errors import LaunchError

_LEFT_ON_MODULES = (
    "ds_",
    "_ds_",
    "_external_params",
    "_original_parameters",
    "pre_bwd_fn",
    "post_bwd_fn",
)


def load(device: torch.device) -> Any:
    """Import DeepSpeed for `device`, leaving the environment as it was."""
    # The import reads the first of these, and sets the second for good.
    chosen = {"DS_ACCELERATOR": os.environ.get("DS_ACCELERATOR") or device.type}
    kept = {name: os.environ.get(name) for name in ("PYTORCH_NVML_BASED_CUDA_CHECK",)}
    try:
        with exported({**chosen, **kept}):
            deepspeed = importlib.import_module("deepspeed")
            deepspeed.get_accelerator()
    except ImportError as error:
        raise LaunchError(
            f"the DeepSpeed backend needs DeepSpeed, which does not import ({error}). Install it "
            "with: pip install 'deepspeed>=0.20.3,<0.21' (distctx's 'deepspeed' extra)."
        ) from error
    # Otherwise the first start spends minutes compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def attach(deepspeed: Any) -> None:
    """Have DeepSpeed use the default group, and never look for MPI."""
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False, verbose=False)


def detach() -> None:
    """Forget the groups that DeepSpeed has cached, or the next block's engine would use them."""
    if groups := sys.modules.get("deepspeed.utils.groups"):
        groups._release_process_group_references(group=None)


def unhook(model: torch.nn.Module) -> None:
    """Remove what ZeRO-3 leaves on modules, so that the model can be prepared again."""
    for module in model.modules():
        torch_private.reset_parameter_table(module)
        for name in [name for name in vars(module) if name.startswith(_LEFT_ON_MODULES)]:
            delattr(module, name)


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Whether ZeRO-3 has taken the parameter's data, and left each rank a part."""
    return hasattr(parameter, "ds_id")
