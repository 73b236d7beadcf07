"""Letting the user's optimizers see one parameter at a time, though ZeRO has only flat buffers.

ZeRO steps an optimizer on one buffer for each group. A parameter without a gradient is then just
zeros in it, so it is still decayed and moved by its momentum, and all parameters share one step
count. One process does neither. So ZeRO is given this optimizer in place of the user's, and the
user's get a view of this rank's piece of each parameter.

Such a view is ZeRO's master copy, from which only an update refreshes the model. So between updates
it has a class that passes any write on, such as that of a schedule-free optimizer's `eval()`.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from distctx._adapters import autograd_private
from distctx._internal import nested
from distctx.backends.deepspeed import adapter, placeholders
from distctx.backends.deepspeed.adapter import Piece
from distctx.backends.deepspeed.shards import Shards


class _WatchedPiece(torch.Tensor):
    """A view in the user's optimizer, between two updates. Writing to one is collective."""

    #: The parameter that it stands for, and where the pieces of that are.
    owner: tuple[torch.nn.Parameter, Shards]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_write = placeholders.writes(getattr(func, "__name__", ""))
        written = (leaf for _, leaf in nested.leaves(args[0] if is_write else ()))
        owners = [leaf.owner for leaf in written if isinstance(leaf, cls)]
        with autograd_private.without_subclass_dispatch():
            for parameter, shards in owners:
                shards.adopt_write(parameter)
            result = func(*args, **(kwargs or {}))
            for parameter, shards in owners:
                shards.publish(parameter)
        if func in placeholders.ALIASES:
            result = result.as_subclass(cls)
            result.owner = args[0].owner
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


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

    def make_views(self, members: Sequence[Sequence[Any]], shards: Shards) -> dict[int, Piece]:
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
                piece = shards.masters[id(parameter)]
                # A rank with no piece still needs the step count, and fused kernels need data.
                tensor = piece.within(piece.buffer) if piece.length else piece.buffer.new_zeros(1)
                tensor.owner, tensor.__class__ = (parameter, shards), _WatchedPiece  # type: ignore[attr-defined]
                tensors.append(tensor)
                self._source_of[id(piece.buffer)] = number
                self._views[id(piece.buffer)].append(_View(id(parameter), piece, tensor))
                pieces[id(parameter)] = Piece(tensor, 0, piece.start, piece.length)
            optimizer.param_groups[index]["params"] = tensors
        return pieces

    def step(self, closure: Any = None) -> Any:
        """Step the views into whichever buffers ZeRO has put in the groups."""
        every = [view.tensor for views in self._views.values() for view in views]
        for tensor in every:
            tensor.__class__ = torch.Tensor
        try:
            for buffer in [each for group in self.param_groups for each in group["params"]]:
                self._step_buffer(buffer)
        finally:
            for tensor in every:
                tensor.__class__ = _WatchedPiece

    def _step_buffer(self, buffer: torch.Tensor) -> None:
        views = [view for view in self._views[id(buffer)] if view.parameter in self.used]
        if buffer.grad is None or not views:
            return
        optimizer, index = self._sources[self._source_of[id(buffer)]]
        if not adapter.counts_on_last_parameter(optimizer):
            self._step_views(views, buffer.grad.view(-1), optimizer, index)
        else:
            by_count = collections.defaultdict(list)
            for view in views:
                by_count[int(optimizer.state[view.tensor].get("step", 0))].append(view)
            for count, alike in by_count.items():
                self._step_views(alike, buffer.grad.view(-1), optimizer, index)
                for view in alike:
                    optimizer.state[view.tensor]["step"] = count + 1
        self._flatten_state_of(buffer, optimizer)

    def _step_views(
        self, views: Sequence[_View], gradient: torch.Tensor, optimizer: Optimizer, index: int
    ) -> None:
        """Step these views, which are in the group `index` of `optimizer`, and no others."""
        for _, (_, offset, _, length), tensor in views:
            tensor.grad = gradient[offset : offset + length] if length else tensor.new_zeros(1)
        every_group = optimizer.param_groups
        optimizer.param_groups = [every_group[index]]  # some count steps in the group itself
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = every_group
            for view in views:
                view.tensor.grad = None

    def flatten_state(self) -> None:
        """Keep the state in flat buffers, where `safe_get_full_optimizer_state` looks for it."""
        for key, number in self._source_of.items():
            self._flatten_state_of(self._views[key][0].piece.buffer, self._sources[number][0])

    def _flatten_state_of(self, buffer: torch.Tensor, optimizer: Optimizer) -> None:
        """Move the state into flat buffers, and leave views of them, so nothing is held twice."""
        flat = self.state[buffer]
        for parameter, piece, tensor in self._views[id(buffer)]:
            state = optimizer.state.get(tensor, {}) if piece.length else {}
            for name, value in state.items():
                if value is self._flattened.get((parameter, name)):
                    continue
                if getattr(value, "shape", None) == (piece.length,) and value.dtype == buffer.dtype:
                    if name not in flat:
                        flat[name] = torch.zeros_like(buffer)
                    view = piece.within(flat[name]).copy_(value)
                    state[name] = self._flattened[parameter, name] = view
