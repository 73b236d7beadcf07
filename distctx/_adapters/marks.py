"""The attributes by which users and libraries mark a model and its parameters.

A model may carry any of them under any backend, so they belong to no backend's own adapter.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from distctx._adapters.versions import require_in_source


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    """Return the names of the parameters and buffers that the user has told DDP to ignore."""
    require_in_source("torch.nn.parallel.distributed", "_ddp_params_and_buffers_to_ignore")
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def block_class_names(model: torch.nn.Module) -> set[str]:
    """The names of the classes that transformers says must stay together on one device."""
    listed = (getattr(module, "_no_split_modules", None) or () for module in model.modules())
    return {name for names in listed for name in names}


def mesh_of_transformers(model: torch.nn.Module) -> Any:
    """Return the mesh over which transformers' `distributed_config=` sharded the model, if any."""
    if "transformers.distributed.mixin" in sys.modules:
        require_in_source("transformers.distributed.mixin", "model._device_mesh")
    meshes = (vars(module).get("_device_mesh") for module in model.modules())
    return next((mesh for mesh in meshes if hasattr(mesh, "mesh_dim_names")), None)


def declared_ties(model: torch.nn.Module) -> dict[str, str]:
    """Map the name of each tied weight to the name of its source, as transformers declares them."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def kept_in_fp32(model: torch.nn.Module) -> dict[str, list[str]]:
    """For bf16 and fp16, list the name fragments that transformers or diffusers keep in fp32."""
    always: set[str] = set()
    in_fp16: set[str] = set()
    for module in model.modules():
        listed = getattr(module, "_keep_in_fp32_modules", None) or ()
        strict = getattr(module, "_keep_in_fp32_modules_strict", listed)  # diffusers has one list
        always.update(strict or ())
        in_fp16.update(listed)
    return {str(torch.bfloat16): sorted(always), str(torch.float16): sorted(always | in_fp16)}


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Return whether ZeRO-3 has partitioned the parameter across the ranks."""
    return hasattr(parameter, "ds_id")


def differs_by_rank(parameter: torch.Tensor) -> bool:
    """Return whether ZeRO-3 partitions the parameter, or it belongs to a DeepSpeed MoE expert."""
    return is_partitioned(parameter) or not getattr(parameter, "allreduce", True)
