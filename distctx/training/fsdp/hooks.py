"""Hooks that make a sharded model behave, outside its passes, as a whole one does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._adapters import dtensors, fsdp_private, module_private
from distctx._adapters.fsdp_private import Unit
from distctx.collectives.call import eager
from distctx.errors import UsageError
from distctx.training.deferred import laid_out_like
from distctx.training.fsdp.whole import LeftGathered
from distctx.training.models import refuse_save_pretrained


class ModelHooks:
    """The hooks on one model.

    Attributes:
        left_gathered: Reshards what a forward pass has left gathered.
    """

    def __init__(self, model: nn.Module, units: Sequence[Unit]) -> None:
        self.left_gathered = LeftGathered(units)
        self._model = model
        self._handles = [
            model.register_forward_pre_hook(self._before_forward, prepend=True),
            model.register_forward_hook(self._after_forward),
        ]
        self._sharded: list[nn.Module] = []
        if units:
            self._handles.append(model.register_state_dict_pre_hook(refuse_save_pretrained))
            self._sharded = [module for _, module in fsdp_private.sharded_modules(model)]
        self._refuse_copies()
        of_root = {id(shard) for unit in units if unit.module is model for shard in unit.shards}
        for name, module in model.named_modules():
            own = dict(module.named_parameters(recurse=False))
            if any(map(dtensors.is_dtensor, own.values())):
                self._handles.append(module.register_load_state_dict_pre_hook(_take_own_part))
            if module is not model and (shards := of_root.intersection(map(id, own.values()))):
                check = functools.partial(_refuse_outside_forward, name, shards)
                self._handles.append(module.register_forward_pre_hook(check))

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the hooks off for a while, so that a copy of the model gets none."""
        ours = {handle.id for handle in self._handles}
        self._allow_copies()
        try:
            with module_private.hooks_hidden(self._model, lambda key, hook: key in ours):
                yield
        finally:
            self._refuse_copies()

    def remove(self) -> None:
        """Take the hooks off."""
        for handle in self._handles:
            handle.remove()
        self._allow_copies()
        self._sharded = []

    def _refuse_copies(self) -> None:
        """FSDP's class refuses too, but does not say what to do. `deepcopy` asks the instance."""
        for module in self._sharded:
            vars(module)["__deepcopy__"] = _refuse_copy

    def _allow_copies(self) -> None:
        for module in self._sharded:
            vars(module).pop("__deepcopy__", None)

    @eager
    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if not fsdp_private.is_in_backward():  # or it is being recomputed
            self.left_gathered.reshard()

    @eager
    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if fsdp_private.is_in_backward():
            return
        if torch.is_grad_enabled():
            self.left_gathered.note_forward()
        else:
            self.left_gathered.reshard()


def _refuse_copy(memo: dict[int, Any]) -> NoReturn:
    raise UsageError(
        "copying the model needs whole weights, but FSDP has sharded it. Copy it before prepare, "
        "or inside `with engine.evaluating():` on all ranks."
    )


def _take_own_part(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` take whole tensors."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = laid_out_like(state[prefix + name], parameter)


def _refuse_outside_forward(name: str, shards: set[int], module: nn.Module, inputs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if shards.intersection(map(id, module.parameters(recurse=False))):
        raise UsageError(
            f"{name} needs whole weights, but FSDP gathers them only when the model itself is "
            "called. Go through model(...) or engine(...), or use `with engine.evaluating():`. For "
            "another method, call torch.distributed.fsdp.register_fsdp_forward_method."
        )
