"""A model under ZeRO-3: making it whole for a while, and giving it back at the end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from distctx._adapters import deepspeed_private, module_private
from distctx._adapters.deepspeed_engine import PartitionedParameters
from distctx._internal import frames
from distctx.training.deferred import whole
from distctx.training.models import refuse_save_pretrained
from distctx.training.zero.placeholders import EmptyParameters, refuse_empty
from distctx.training.zero.shards import Shards


class PartitionedModel:
    """Takes ZeRO-3's hooks and attributes off the user's own model, and puts its weights back.

    Working on the model itself, and not on a copy, is what makes `evaluating` and `editing` behave
    as they do under DDP: every attribute is current, and whatever is changed stays changed.

    Args:
        model: The plain model.
        own_attributes: By `id`, the attributes that each parameter had before ZeRO-3.
        internals: Its DeepSpeed engine.
        shards: Where its weights are.

    Attributes:
        empty: Guards the parameters while they are empty.
        is_whole: Whether `made_whole` is entered.
    """

    def __init__(
        self,
        model: nn.Module,
        own_attributes: Mapping[int, set[str]],
        internals: PartitionedParameters,
        shards: Shards,
    ) -> None:
        self._model, self._own_attributes = model, own_attributes
        self.internals, self._shards = internals, shards
        self._parameters = list(model.parameters())
        self.empty = EmptyParameters(self._parameters)
        self.is_whole = False
        self._hooks = [model.register_state_dict_pre_hook(_warn_of_empty_state)]
        self._hooks += [
            module.register_load_state_dict_pre_hook(_refuse_loading) for module in model.modules()
        ]

    @contextlib.contextmanager
    def made_whole(self) -> Iterator[None]:
        """A plain model with whole weights, for the length of the `with`. Collective."""
        if self.is_whole:
            yield
            return
        self.internals.finish_prefetching()
        values = self._gather(self._parameters[0].device)
        before = [parameter.data for parameter in self._parameters]
        with self._without_hooks(), self._without_attributes():
            for parameter, value in zip(self._parameters, values, strict=True):
                parameter.data = value
            self.is_whole = True
            try:
                yield
            finally:
                self.is_whole = False
                self.keep_edits()
                for parameter, data in zip(self._parameters, before, strict=True):
                    parameter.grad = None  # from a pass of this rank's own, such as for saliency
                    if data.shape == parameter.shape:  # ZeRO-3 has it gathered too
                        data.copy_(parameter.data)
                    parameter.data = data

    def keep_edits(self) -> None:
        """Copy the whole weights into the shards."""
        self._shards.keep_whole_values(self._parameters)

    def give_back(self, device: torch.device) -> None:
        """Leave a plain model for good, on the CPU if it does not fit the device. Collective."""
        values = self._gather(torch.device("cpu"))  # it may not fit beside the shards
        self.remove_hooks()
        self.internals.destroy()
        self._take_attributes()
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.data, parameter.grad = value, None
        try:
            self._model.to(device)
        except torch.OutOfMemoryError:
            self._model.cpu()

    def remove_hooks(self) -> None:
        """Take off the hooks that this object has added."""
        for handle in self._hooks:
            handle.remove()

    def _gather(self, device: torch.device) -> list[torch.Tensor]:
        self._shards.adopt_writes()
        return [whole(self._shards.weight(p)).to(device, p.dtype) for p in self._parameters]

    def _without_hooks(self) -> contextlib.AbstractContextManager[None]:
        hidden = {handle.id for handle in (*self._hooks, *self.internals.module_hooks())}
        return module_private.hooks_hidden(self._model, lambda key, hook: key in hidden)

    @contextlib.contextmanager
    def _without_attributes(self) -> Iterator[None]:
        taken = self._take_attributes()
        try:
            yield
        finally:
            for owner, attributes in taken:
                vars(owner).update(attributes)

    def _take_attributes(self) -> list[tuple[Any, dict[str, Any]]]:
        taken: list[tuple[Any, dict[str, Any]]] = [
            (module, deepspeed_private.take_module_attributes(module))
            for module in self._model.modules()
        ]
        for parameter in self._parameters:
            added = vars(parameter).keys() - self._own_attributes[id(parameter)]
            taken.append((parameter, {name: vars(parameter).pop(name) for name in added}))
        return taken


def _warn_of_empty_state(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    refuse_save_pretrained(module)
    if not keep_vars and not all(map(deepspeed_private.is_whole, module.parameters())):
        frames.warn("under ZeRO-3 state_dict() holds empty tensors. Use engine.full_state_dict().")


def _refuse_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and deepspeed_private.is_released(parameter):
            refuse_empty("load_state_dict(), unlike engine.load_full_state_dict(),")
