"""Keeping gradients for as long as a loop expects them, and no longer."""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distctx._adapters import autograd_private
from distctx._internal.patches import Patches
from distctx.training.loop import gradient_hooks
from distctx.training.optimizers import parameters_of
from distctx.training.strategy import Strategy


class Change(enum.Enum):
    """What the user's loop has done to gradients that the engine holds."""

    NONE = enum.auto()
    ADDED_TO = enum.auto()
    EDITED = enum.auto()


class KeptGradients:
    """The gradients that have outlived their update, for an optimizer that no engine has.

    Each is dropped before any backward pass can add to it. Several engines may train one model, so
    all those of a rank share this.
    """

    def __init__(self) -> None:
        self._hooks: Any = WeakIdKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return parameter in self._hooks

    def keep(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Leave `gradient` on `parameter`, until the next backward pass."""
        self.drop(parameter)
        parameter.grad = gradient
        hook = functools.partial(self._drop_on_arrival, weakref.ref(parameter))
        self._hooks[parameter] = parameter.register_hook(hook)

    def drop(self, parameter: torch.Tensor | None) -> None:
        """Drop the parameter's gradient, if it is one of these."""
        if parameter is not None and (handle := self._hooks.pop(parameter, None)):
            handle.remove()
            parameter.grad = None

    def _drop_on_arrival(self, reference: weakref.ref[Any], arriving: torch.Tensor) -> None:
        self.drop(reference())


class _Arrivals:
    """Whether a backward pass has reached any parameter. Their hooks refer to this alone."""

    any = False

    def note(self, parameter: torch.Tensor) -> None:
        """Note that a gradient has been added to `parameter`."""
        self.any = True


class HeldGradients:
    """Looks after a strategy's gradients between two calls of the engine.

    An in-place change of a gradient shows in its version. A backward pass of the user's own changes
    that just as clipping does, and only a hook can tell the two apart. Hooks cost time, so they
    are put on when gradients are first held, which a loop with one batch an update never needs.
    """

    def __init__(self, strategy: Strategy, patches: Patches, kept: KeptGradients) -> None:
        self._strategy, self._access = strategy, strategy._gradients
        self._patches, self._kept = patches, kept
        #: Each parameter with its gradient and that gradient's version, while any are held.
        self._held: list[tuple[torch.Tensor, torch.Tensor, int]] | None = None
        self._arrivals: _Arrivals | None = None

    def any(self) -> bool:
        """Whether the engine's optimizers have any gradient, from whichever backward pass."""
        if not self._strategy.exposes_gradients:
            return self._strategy.has_gradients()
        optimized = parameters_of(self._strategy.optimizers)
        return any(p.grad is not None for p in optimized) or self._access.has_waiting_gradients()

    def hold(self) -> None:
        """Remember the gradients as they are, so that `change` can tell what was done to them."""
        if self._arrivals is None:
            self._arrivals = _Arrivals()
            parameters = self._access.parameters()
            with gradient_hooks.unfrozen(parameters):
                for parameter in (p for p in parameters if p.requires_grad):
                    handle = parameter.register_post_accumulate_grad_hook(self._arrivals.note)
                    self._patches.add_hook(handle)
        self._arrivals.any = False
        pairs = self._access.gradients()
        self._held = [(p, grad, autograd_private.version(grad)) for p, grad in pairs]

    def change(self) -> Change:
        """What has been done to the gradients since `hold`. Taking one away is no change."""
        if self._held is None or self._arrivals is None:
            return Change.NONE
        if self._arrivals.any:
            return Change.ADDED_TO
        for parameter, gradient, version in self._held:
            was_replaced = parameter.grad is not gradient and parameter.grad is not None
            if was_replaced or autograd_private.version(gradient) != version:
                return Change.EDITED
        return Change.NONE

    def release(self) -> None:
        """Stop holding, and put back any gradient that a stray `parameter.grad = None` took."""
        for parameter, gradient, _ in self._held or ():
            if parameter.grad is None:
                parameter.grad = gradient
        self._held = None

    def drop_kept(self) -> None:
        """Drop the gradients that an earlier update has kept for other optimizers."""
        if self._kept:
            for parameter in self._access.parameters():
                self._kept.drop(parameter)

    def drop(self, keep_for_other_optimizers: bool) -> None:
        """Drop the gradients, but perhaps for those that the engine's optimizers do not have."""
        strategy, kept = self._strategy, []
        if keep_for_other_optimizers and strategy.exposes_gradients:
            optimized = set(map(id, parameters_of(strategy.optimizers)))
            others = (p for p in self._access.parameters() if id(p) not in optimized)
            kept = [(p, p.grad) for p in others if p.grad is not None and p.requires_grad]
        self._held = None
        strategy.discard()
        for parameter, gradient in kept:
            self._kept.keep(parameter, gradient)
