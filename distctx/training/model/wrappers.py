"""Seeing through a model's wrappers, and walking over its inputs and outputs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from distctx._adapters import module_private
from distctx._internal import nested

T = TypeVar("T")
_RECOMPUTED = module_private.CHECKPOINT_WRAPPER_STEP
# The wrapper classes, by name so that none of them has to be imported.
_WRAPPERS = {
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torch.nn.parallel.data_parallel.DataParallel",
    "distctx.training.engine.Engine",
    "deepspeed.runtime.engine.DeepSpeedEngine",
}


def _inside(model: Any) -> nn.Module | None:
    if any(f"{kind.__module__}.{kind.__name__}" in _WRAPPERS for kind in type(model).__mro__):
        return cast(nn.Module, model.module)
    return module_private.behind_compile(model)


def unwrap(model: Any) -> nn.Module:
    """The module inside any number of wrappers, such as DDP, `torch.compile` or an engine."""
    while (inner := _inside(model)) is not None:
        model = inner
    return cast(nn.Module, model)


def outermost_wrappers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map each module inside a `torch.compile` or `checkpoint_wrapper` to its outermost wrapper."""
    outermost: dict[nn.Module, nn.Module] = {}
    for module in model.modules():  # parents come first
        inside = (
            module_private.behind_compile(module),
            module_private.child_of(module, _RECOMPUTED),
        )
        outermost.update(
            {each: outermost.get(module, module) for each in inside if each is not None}
        )
    return outermost


def plain_name(model: nn.Module, name: str) -> str:
    """A parameter's or buffer's name without the prefixes that wrappers add, at any depth."""
    kept: list[str] = []
    module: nn.Module | None = model
    for part in without_recomputation(name).split("."):
        while (inner := module_private.child_of(module, _RECOMPUTED)) is not None:
            module = inner
        child = module_private.child_of(module, part)
        if child is None or child is not _inside(module):
            kept.append(part)
        module = child
    return ".".join(kept)


def without_recomputation(name: str) -> str:
    """A name without the prefix of torch's `checkpoint_wrapper`, as it appears in a state dict."""
    return name.replace(f"{_RECOMPUTED}.", "")


def to_device(batch: T, device: torch.device) -> T:
    """Return `batch` in the same kinds of containers, with every tensor moved to `device`."""

    def move(path: nested.Path, leaf: Any) -> Any:
        movable = isinstance(leaf, (torch.Tensor, PackedSequence))
        return leaf.to(device, non_blocking=device.type != "cpu") if movable else leaf

    return cast(T, nested.map_leaves(move, batch, whole=PackedSequence))


def hook_outputs(output: Any, hook: Callable[[torch.Tensor], None]) -> bool:
    """Register `hook` on each tensor in `output` that has a `grad_fn`. False if there is none."""
    is_plain = type(output) is torch.Tensor  # the usual case, which needs no search
    leaves = [output] if is_plain else [leaf for _, leaf in nested.leaves(output)]
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.grad_fn is not None]
    for tensor in tensors:
        tensor.register_hook(hook)
    return bool(tensors)
