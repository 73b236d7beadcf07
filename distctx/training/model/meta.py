"""Giving memory to a model that was built on the `meta` device, and seeing that it gets values.

Fresh memory holds whatever was there before, often plausible numbers, and a model would train from
them without a word. So it is filled with a marker that no weight has, and the model refuses to run
while a tensor still has it. That notices every way of filling one, the user's own included.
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
# A byte that is neither true nor false, as torch writes them.
_MARKED_BOOL = 2


def meta_names(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that have no memory."""
    return [name for name, tensor in _tensors(model).items() if tensor.is_meta]


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give each tensor that has no memory some, marked as empty. The others keep their values."""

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
    """Give memory to a model that is not sharded, and run `init`. Returns `meta_names`."""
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
    """The first of these tensors that is still marked, as far as this rank holds it."""
    tensors = _tensors(model)
    return next((name for name in names if name in tensors and _is_marked(tensors[name])), None)


def refuse_empty(model: nn.Module, name: str | None) -> None:
    """Raise the error for the tensor `name` being empty. With None, do nothing."""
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
    """Refuses the model's forward passes, until the first at which no tensor is empty.

    Args:
        model: The plain model.
        names: Its tensors that had no memory.
        patches: A record of its own, which takes the hooks off at the latest as the block ends.
        agree: Turns this rank's first empty tensor into that of all ranks that run the pass.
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
        # On the blocks too, since `model.loss(x)` need not go through the root's `forward`.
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
