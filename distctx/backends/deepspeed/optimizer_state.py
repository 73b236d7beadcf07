"""One optimizer's state under ZeRO, in the form by parameter name that every strategy shares."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._internal import nested
from distctx._internal.patches import Patches
from distctx.backends.deepspeed.adapter import Piece
from distctx.backends.deepspeed.shards import Shards
from distctx.errors import UsageError
from distctx.training.model.casting import move_state
from distctx.training.model.sharded_weights import all_have_room, refuse_use_of
from distctx.training.scope import Scope
from distctx.training.state.deferred import Deferred, flat_part, whole
from distctx.training.state.named_state import (
    SHARDED_STATE,
    NamedOptimizer,
    saved_settings,
    upgraded,
)

# State that is one number for a whole parameter, which a 0-d parameter's shape would not show.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class ShardedOptimizerState:
    """Reads and writes the state of one optimizer, of which this rank has only pieces.

    Args:
        named: The optimizer, with the names that its parameters had before ZeRO replaced them.
        parameters: The model's, by name.
        pieces: By `id`, each trained parameter's piece of the tensor that the optimizer steps.
        shards: Joins the pieces.
    """

    def __init__(
        self,
        named: NamedOptimizer,
        parameters: Mapping[str, nn.Parameter],
        pieces: Mapping[int, Piece],
        shards: Shards,
    ) -> None:
        self.named, self._parameters, self._shards = named, parameters, shards
        self._refusals = Patches()
        own = [name for names in named.groups for name in names]
        self._held = {
            name: (parameters[name], pieces[id(parameters[name])])
            for name in own
            if id(parameters[name]) in pieces
        }

    def give_back_at_exit(self, scope: Scope) -> None:
        """Stay with the optimizer, which may outlive its engine, until the block ends."""
        optimizer = self.named.optimizer
        vars(optimizer)[SHARDED_STATE] = self
        self._refusals.add_hook(optimizer.register_state_dict_pre_hook(_refuse_state_dict))
        self._refusals.add_hook(optimizer.register_load_state_dict_pre_hook(_refuse_state_dict))
        reference = weakref.ref(optimizer)
        scope.exit_hooks.on_clean_exit(functools.partial(_give_back_if_kept, scope, reference))
        scope.exit_hooks.on_any_exit(_refuse_if_left, reference)

    def whole_sizes(self) -> list[int]:
        """The bytes that each of the state's tensors has when it is whole."""
        leaves = (leaf for _, leaf in nested.leaves(self._by_name()))
        return [leaf.nbytes for leaf in leaves if isinstance(leaf, Deferred)]

    @property
    def home(self) -> torch.device:
        """Where the state is given back: where the model's parameters are by then."""
        return next(iter(self._parameters.values())).device

    def give_back(self) -> None:
        """Have the optimizer hold the model's own parameters again, and whole state. Collective."""
        optimizer, saved = self.named.optimizer, self._by_name()
        del vars(optimizer)[SHARDED_STATE]
        self._refusals.undo()
        optimizer.state.clear()
        for group, names in zip(optimizer.param_groups, self.named.groups, strict=False):
            group["params"] = [self._parameters[name] for name in names]
        for name, state in saved.items():
            parameter = self._parameters[name]
            for key, value in state.items():
                if isinstance(value, Deferred):
                    state[key] = value.fetch().to(parameter.device, parameter.dtype)
            optimizer.state[parameter] = state
        move_state([optimizer])

    def capture(self) -> dict[str, Any]:
        """The optimizer's part of a checkpoint."""
        return self.named.describe(self._by_name())

    def _by_name(self) -> dict[str, dict[str, Any]]:
        """The state, with each tensor that has a value for each weight left to be fetched."""
        state = {}
        for name, (parameter, piece) in self._held.items():
            if own := self.named.optimizer.state.get(piece.buffer):
                state[name] = {
                    key: self._shards.deferred(parameter, piece, value)
                    if getattr(value, "shape", None) == piece.buffer.shape
                    else _copy(value)
                    for key, value in own.items()
                }
        return state

    def load(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `capture`."""
        for group, settings in zip(self.named.optimizer.param_groups, saved["groups"], strict=True):
            group.update(saved_settings(settings))
        self.load_tensors(upgraded(saved)["state"])

    def load_tensors(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the state of every parameter with what `saved` has under its name."""
        optimizer = self.named.optimizer
        on_device = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        optimizer.state.clear()
        for name, (parameter, piece) in self._held.items():
            for key, value in saved.get(name, {}).items():
                own, shape = optimizer.state[piece.buffer], getattr(value, "shape", None)
                if shape == self._shards.shape(parameter) and (shape or key not in _COUNTERS):
                    if key not in own:
                        own[key] = torch.zeros_like(piece.buffer)
                    piece.within(own[key]).copy_(flat_part(value, piece.start, piece.length))
                elif key != "step" or value >= own.get(key, 0):  # a shared buffer has one count
                    own[key] = _copy(whole(value))
                    if key == "step" and type(optimizer).__module__.startswith("torch."):
                        own[key] = torch.as_tensor(own[key], dtype=torch.float32)  # from an int
                    if on_device and torch.is_tensor(own[key]):
                        own[key] = own[key].to(piece.buffer.device)


def _refuse_state_dict(*arguments: object) -> NoReturn:
    raise UsageError(
        "under ZeRO an optimizer has only this rank's slice of its state, so its state_dict() "
        "would not resume a run. Save and restore the engine with ctx.checkpoints, or load a "
        "state dict into the optimizer before prepare."
    )


def _give_back_if_kept(scope: Scope, reference: weakref.ref[Optimizer]) -> None:
    optimizer = reference()
    state = vars(optimizer).get(SHARDED_STATE) if optimizer else None
    sizes, home = (state.whole_sizes(), state.home) if state else (None, scope.group.device)
    if all_have_room(scope, sizes, home):
        assert state
        state.give_back()


def _refuse_if_left(reference: weakref.ref[Optimizer]) -> None:
    optimizer = reference()
    if optimizer and (state := vars(optimizer).pop(SHARDED_STATE, None)):
        state._refusals.undo()
        refuse_use_of(optimizer)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
