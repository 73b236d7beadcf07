"""Keeping gradients for as long as a loop expects them, and no longer."""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distctx._adapters import autograd_private, dtensors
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

    def __init__(self) -> None:
        self.any = False
        #: By the `id` of each parameter, its gradient as the last pass has left it.
        self.left: dict[int, tuple[int, int]] = {}

    def note(self, parameter: torch.Tensor) -> None:
        """Note that a gradient has been added to `parameter`."""
        self.any = True
        if (gradient := parameter.grad) is not None:
            self.left[id(parameter)] = (id(gradient), autograd_private.version(gradient))


class HeldGradients:
    """Looks after a strategy's gradients between two calls of the engine.

    An in-place change of a gradient shows in its version. A backward pass of the user's own changes
    that just as clipping does, and only a hook can tell the two apart. Hooks cost time, so where
    every pass shares its gradients, they are put on only when gradients are first held.
    """

    def __init__(self, strategy: Strategy, patches: Patches, kept: KeptGradients) -> None:
        self._strategy, self._access = strategy, strategy._gradients
        self._patches, self._kept = patches, kept
        #: Each parameter with its gradient and that gradient's version, while any are held.
        self._held: list[tuple[torch.Tensor, torch.Tensor, int]] | None = None
        self._held_norms: torch.Tensor | None = None
        self._arrivals: _Arrivals | None = None
        if strategy.exposes_gradients and not self._access.is_shared_at_each_pass:
            self._listen()

    def any(self) -> bool:
        """Whether the engine's optimizers have any gradient, from whichever backward pass."""
        if not self._strategy.exposes_gradients:
            return self._strategy.has_gradients()
        optimized = parameters_of(self._strategy.optimizers)
        return any(p.grad is not None for p in optimized) or self._access.has_waiting_gradients()

    def hold(self) -> None:
        """Remember the gradients as they are, so that `change` can tell what was done to them."""
        self._listen().any = False
        pairs = self._access.gradients()
        self._held = [(p, grad, autograd_private.version(grad)) for p, grad in pairs]
        self._held_norms = self._norms_of_scaled_shards()

    @contextlib.contextmanager
    def during_another_engines_pass(self) -> Iterator[None]:
        """Take what the body does for no edit. DDP may average these gradients in it."""
        was_unchanged = self._held is not None and self.change() is Change.NONE
        yield
        if was_unchanged and self.change() is Change.EDITED:
            self.hold()

    def were_edited_before_sharing(self) -> bool:
        """Whether the loop has changed, in place, gradients that are still only this rank's."""
        if self._arrivals is None or not self._strategy._has_unshared_gradients():
            return False
        for parameter, gradient in self._access.gradients():
            identity, version = self._arrivals.left.get(id(parameter), (0, 0))
            if identity == id(gradient) and version != autograd_private.version(gradient):
                return True
        return False

    def forget_edits(self) -> None:
        """Note that the gradients were zeroed or dropped, which is no edit."""
        if self._arrivals:
            self._arrivals.left.clear()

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
        now, before = self._norms_of_scaled_shards(), self._held_norms
        is_unchanged = now is None or before is None or torch.equal(now, before)
        return Change.NONE if is_unchanged else Change.EDITED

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
        self.forget_edits()
        strategy.discard()
        for parameter, gradient in kept:
            self._kept.keep(parameter, gradient)

    def _norms_of_scaled_shards(self) -> torch.Tensor | None:
        """What shows that held DTensors were clipped, which leaves their versions as they were.

        Looking waits for the device, so it is done only where that clipping gives a wrong update.
        """
        held = (self._held or ()) if self._access.is_scaled else ()
        shards = [dtensors.local(grad) for _, grad, _ in held if dtensors.is_dtensor(grad)]
        return autograd_private.norms(shards).nan_to_num(-1) if shards else None

    def _listen(self) -> _Arrivals:
        if self._arrivals is None:
            self._arrivals = _Arrivals()
            parameters = self._access.parameters()
            with gradient_hooks.unfrozen(parameters):
                for parameter in (p for p in parameters if p.requires_grad):
                    handle = parameter.register_post_accumulate_grad_hook(self._arrivals.note)
                    self._patches.add_hook(handle)
        return self._arrivals
