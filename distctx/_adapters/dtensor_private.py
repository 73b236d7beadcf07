"""The private names of `DTensor` and `DeviceMesh`."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.torch_version import __version__ as TORCH_VERSION

from distctx._adapters.versions import missing, require, require_of


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local()` at a hundredth of its cost, and outside autograd."""
    try:
        local: torch.Tensor = dtensor._local_tensor
    except AttributeError:
        raise missing("torch", "DTensor._local_tensor") from None
    return local


def root_mesh(mesh: Any) -> Any:
    """The mesh that `mesh` was sliced from, or itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    require("torch.distributed.device_mesh:_mesh_resources.get_root_mesh")
    meshes: Any = importlib.import_module("torch.distributed.device_mesh")
    return meshes._mesh_resources.get_root_mesh(mesh)


@contextlib.contextmanager
def releasing(mesh: Any) -> Iterator[None]:
    """Have a mesh let go of its groups at the end. DTensor's caches would keep both for good."""
    require(
        "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator"
        ".propagate_op_sharding.cache.cache_clear"
    )
    if TORCH_VERSION >= "2.13":  # older releases have neither, or got them one by one
        require_of("torch", mesh, "_pg_registry")
        require("torch._C:_clear_DTensor_sharding_propagator_cache")
    try:
        yield
    finally:
        getattr(mesh, "_pg_registry", {}).clear()
        dispatcher = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher
        dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
