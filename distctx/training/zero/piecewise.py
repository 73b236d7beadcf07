"""Letting the user's optimizers see one parameter at a time, though ZeRO has only flat buffers.

ZeRO steps an optimizer on one buffer for each group. A parameter without a gradient is then just
zeros in it, so it is still decayed and moved by its momentum, and all parameters share one step
count. One process does neither. So ZeRO is given this optimizer in place of the user's, and the
user's get a view of this rank's piece of each parameter.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from distctx._adapters.deepspeed_private import Piece


class _View(NamedTuple):
    """Stands for the parameter with this `id` in the user's optimizer."""

    parameter: int
    piece: Piece
    tensor: torch.Tensor


class PiecewiseOptimizer(Optimizer):
    """What ZeRO steps.

    Args:
        groups: For ZeRO: one for each of the user's groups that has anything to train, in order.
        sources: For each of `groups`, its optimizer, and the index of the group in that.

    Attributes:
        used: The `id` of each parameter that has a gradient for the next step, on any rank.
    """

    def __init__(
        self, groups: Sequence[dict[str, Any]], sources: Sequence[tuple[Optimizer, int]]
    ) -> None:
        super().__init__(groups, {})
        self.used: set[int] = set()
        self._sources = sources
        #: By the `id` of a buffer: the index of its source, and the views into it.
        self._source_of: dict[int, int] = {}
        self._views: dict[int, list[_View]] = collections.defaultdict(list)
        #: By a parameter's `id` and a name, the state that is already a view into a flat buffer.
        self._flattened: dict[tuple[int, str], torch.Tensor] = {}

    def make_views(
        self, members: Sequence[Sequence[torch.Tensor]], masters: Mapping[int, Piece]
    ) -> dict[int, Piece]:
        """Put views in the user's optimizers, for the `members` of each group.

        Returns:
            By the `id` of each parameter, its piece within its view.
        """
        pieces = {}
        for number, ((optimizer, index), parameters) in enumerate(
            zip(self._sources, members, strict=True)
        ):
            tensors = []
            for parameter in parameters:
                piece = masters[id(parameter)]
                # A rank with no piece still needs the step count, and fused kernels need data.
                tensor = piece.within(piece.buffer) if piece.length else piece.buffer.new_zeros(1)
                tensors.append(tensor)
                self._source_of[id(piece.buffer)] = number
                self._views[id(piece.buffer)].append(_View(id(parameter), piece, tensor))
                pieces[id(parameter)] = Piece(tensor, 0, piece.start, piece.length)
            optimizer.param_groups[index]["params"] = tensors
        return pieces

    def step(self, closure: Any = None) -> Any:
        """Step the views into whichever buffers ZeRO has put in the groups."""
        for buffer in [each for group in self.param_groups for each in group["params"]]:
            views = [view for view in self._views[id(buffer)] if view.parameter in self.used]
            if buffer.grad is None or not views:
                continue
            for _, piece, tensor in views:
                tensor.grad = piece.within(buffer.grad) if piece.length else tensor.new_zeros(1)
            optimizer, index = self._sources[self._source_of[id(buffer)]]
            every_group = optimizer.param_groups
            optimizer.param_groups = [every_group[index]]  # some count steps in the group itself
            try:
                optimizer.step()
            finally:
                optimizer.param_groups = every_group
                for view in views:
                    view.tensor.grad = None
            self._flatten_state_of(buffer, optimizer)

    def flatten_state(self) -> None:
        """Keep the state in flat buffers, where `safe_get_full_optimizer_state` looks for it."""
        for key, number in self._source_of.items():
            self._flatten_state_of(self._views[key][0].piece.buffer, self._sources[number][0])

    def _flatten_state_of(self, buffer: torch.Tensor, optimizer: Optimizer) -> None:
        """The user's optimizer goes on with views into them, so nothing is held twice."""
        flat = self.state[buffer]
        for parameter, piece, tensor in self._views[id(buffer)]:
            state = optimizer.state.get(tensor, {}) if piece.length else {}
            for name, value in state.items():
                if value is self._flattened.get((parameter, name)):
                    continue
                if getattr(value, "shape", None) == tensor.shape and value.dtype == buffer.dtype:
                    if name not in flat:
                        flat[name] = torch.zeros_like(buffer)
                    view = piece.within(flat[name]).copy_(value)
                    state[name] = self._flattened[parameter, name] = view
