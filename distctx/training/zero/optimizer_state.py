"""One optimizer's state under ZeRO, in the form by parameter name that every strategy shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distctx._adapters.deepspeed_private import Piece
from distctx.training.deferred import flat_part, whole
from distctx.training.named_state import NamedOptimizer, renamed_as_now
from distctx.training.zero.shards import Shards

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
        self.named, self._shards = named, shards
        own = [name for names in named.groups for name in names]
        self._held = {
            name: (parameters[name], pieces[id(parameters[name])])
            for name in own
            if id(parameters[name]) in pieces
        }

    def capture(self) -> dict[str, Any]:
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
        return self.named.describe(state)

    def load(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `capture`."""
        for group, settings in zip(self.named.optimizer.param_groups, saved["groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        self.load_tensors(renamed_as_now(saved)["state"])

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


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
