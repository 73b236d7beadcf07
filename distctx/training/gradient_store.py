"""Keeping gradients for as long as a loop expects them, and no longer."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distctx._adapters import autograd_private, dtensors
from distctx._internal import frames
from distctx.errors import UsageError
from distctx.training import gradient_hooks
from distctx.training.optimizers import parameters_of
from distctx.training.strategy import Strategy

#: Parameters whose gradient has outlived its update, each with the hook that drops it before any
#: backward pass can add to it. Several engines may train one model, so they share this.
_left_for_others: Any = WeakIdKeyDictionary()


class GradientStore:
    """Looks after a strategy's gradients between two calls of the engine."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        #: In the middle of a window: each parameter, its gradient, and that gradient's version.
        self._held: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        # A backward pass of the user's own changes versions as an edit does. Only hooks tell the
        # two apart, and they cost time, so they are used only until a batch has had neither.
        self._suspects_edits = True
        self._watch = contextlib.ExitStack()
        self._reached: list[torch.Tensor] = []

    @property
    def were_changed(self) -> bool:
        """Whether anything but the engine has written to the gradients of an unfinished window."""
        return any(autograd_private.version(gradient) != old for _, gradient, old in self._held)

    def after_local_backward(self) -> None:
        """A batch in the middle of a window has added its gradients."""
        self._remember()
        if self._suspects_edits:
            parameters = (parameter for parameter, _, _ in self._held)
            self._watch.enter_context(gradient_hooks.noticing(parameters, self._reached.append))

    def hold(self) -> None:
        """That batch ends. Keep its gradients safe from a stray `parameter.grad = None`."""
        changed = self.were_changed
        if changed and self._suspects_edits and not self._reached:
            self._warn_of_edit()
        self._suspects_edits = changed
        self._stop_watching()
        if changed or not self._held:
            self._remember()

    def before_backward(self) -> None:
        """Put back any held gradient that was taken away, and drop those of the last update."""
        self._stop_watching()
        if self.were_changed and not any(_any_nonzero(gradient) for _, gradient, _ in self._held):
            raise UsageError(
                "the gradients were zeroed in place in the middle of a window, which would drop "
                "part of the window. The engine zeroes gradients itself, so remove that."
            )
        for parameter, gradient, _ in self._held:
            if parameter.grad is None:
                parameter.grad = gradient
        self._held = []
        if _left_for_others:
            for parameter in self._strategy._parameters():
                _drop_leftover(weakref.ref(parameter))

    def after_update(self) -> None:
        """Drop the gradients, but for those that an optimizer outside the engine may still want."""
        strategy, kept = self._strategy, []
        if strategy.exposes_gradients:
            optimized = set(map(id, parameters_of(strategy.optimizers)))
            others = (p for p in strategy.model.parameters() if id(p) not in optimized)
            kept = [(p, p.grad) for p in others if p.grad is not None and p.requires_grad]
        self.drop()
        for parameter, gradient in kept:
            reference = weakref.ref(parameter)
            _drop_leftover(reference)
            parameter.grad = gradient
            hook = functools.partial(_drop_leftover, reference)
            _left_for_others[parameter] = parameter.register_hook(hook)

    def drop(self) -> None:
        """Drop them all."""
        self._held = []
        self._stop_watching()
        if self._strategy.ctx.is_active:
            self._strategy.discard()

    def _remember(self) -> None:
        parameters = self._strategy._parameters()
        self._held = [
            (p, p.grad, autograd_private.version(p.grad)) for p in parameters if p.grad is not None
        ]

    def _stop_watching(self) -> None:
        self._watch.close()
        self._reached.clear()

    def _warn_of_edit(self) -> None:
        if self._strategy.ctx.world_size > 1 and not self._strategy._shares_every_batch:
            frames.warn(
                "gradients were edited in the middle of a window, where they hold only this rank's "
                "part. Clipping there gives other weights than on one process: give prepare "
                "clip_norm= instead."
            )


def _drop_leftover(reference: weakref.ref[Any], arriving: Any = None) -> None:
    parameter = reference()
    if parameter is not None and (hook := _left_for_others.pop(parameter, None)):
        hook.remove()
        parameter.grad = None


def _any_nonzero(gradient: torch.Tensor) -> bool:
    values = gradient.coalesce().values() if gradient.is_sparse else dtensors.local(gradient)
    return bool(values.any()) or not values.numel()  # an empty shard tells nothing
