"""Allocating a model that was built on the `meta` device, and checking that it gets initialized.

Fresh memory holds whatever was there before, often plausible numbers, and a model would silently
train from them. So the memory is filled with a marker that no real weight has, and the model
refuses to run while a tensor still holds that marker. This works for any way of initializing the
tensors, including the user's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors, module_private
from distctx._internal.patches import Patches
from distctx.errors import UsageError
from distctx.training.model.replacement import Replacement

Init = Callable[[nn.Module], object]
#: The marker for a bool tensor. torch itself writes only the bytes 0 and 1.
_MARKED_BOOL = 2


def meta_names(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that are on the `meta` device."""
    return [name for name, tensor in _tensors(model).items() if tensor.is_meta]


def allocate(model: nn.Module, device: torch.device) -> None:
    """Allocate each `meta` tensor and fill it with the marker. Other tensors keep their values."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        fresh = torch.empty_like(tensor, device=device)
        own, marker = _with_marker(dtensors.local(fresh))
        own.fill_(marker)
        return fresh

    module_private.convert_tensors(model, convert)


def fill_whole(
    model: nn.Module, optimizers: Sequence[Any], device: torch.device, init: Init | None
) -> list[str]:
    """Allocate an unsharded model and run `init` on it. Returns the tensors that were `meta`."""
    names = meta_names(model)
    if names:
        replacement = Replacement(model)
        allocate(model, device)
        replacement.finish(optimizers)
    if init:
        with torch.no_grad():
            model.apply(init)  # type: ignore[arg-type]
    return names


def first_empty(model: nn.Module, names: list[str]) -> str | None:
    """The first of `names` whose tensor, or this rank's shard of it, still holds the marker."""
    tensors = _tensors(model)
    return next((name for name in names if name in tensors and _is_marked(tensors[name])), None)


def refuse_empty(model: nn.Module, name: str | None) -> None:
    """Raise the error for the uninitialized tensor `name`. If `name` is None, do nothing."""
    if name is None:
        return
    owner, _, attribute = name.rpartition(".")
    fix = "Give prepare an init= that fills it"
    if attribute in model.get_submodule(owner).state_dict():
        fix += ". Except under DeepSpeed, engine.load_full_state_dict or a restore will also do"
    else:
        fix += "; it is a buffer that no state dict holds"
    raise UsageError(f"{name} was built on the meta device, and is still empty. {fix}.")


class EmptyGuard:
    """Makes the model's forward passes raise until all of its `meta` tensors are initialized.

    The hooks remove themselves at the first forward pass that finds no marker.

    Args:
        model: The unwrapped model.
        names: The names of its tensors that were on the `meta` device.
        patches: A record for these hooks alone, which is undone when the `with` block ends.
        agree: Takes the name of this rank's first uninitialized tensor or None, and returns a
            result that is the same on all ranks that run the forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        names: list[str],
        patches: Patches,
        agree: Callable[[str | None], str | None],
    ) -> None:
        self._model, self._names, self._agree = model, names, agree
        self._patches = patches
        # Hook every module, because `model.loss(x)` need not go through the root's `forward`.
        for module in model.modules():
            self._patches.add_hook(module.register_forward_pre_hook(self._check, prepend=True))

    def _check(self, module: nn.Module, inputs: Any) -> None:
        refuse_empty(self._model, self._agree(first_empty(self._model, self._names)))
        self._patches.undo()


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _with_marker(tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
    tensor = tensor.detach()
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8), _MARKED_BOOL
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor, torch.nan
    return tensor, torch.iinfo(tensor.dtype).max


def _is_marked(tensor: torch.Tensor) -> bool:
    own, marker = _with_marker(dtensors.local(tensor))
    if math.isnan(marker):
        return bool(own.isnan().any())
    return own.numel() > 0 and bool(own.eq(marker).all())
