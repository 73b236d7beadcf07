"""Handling the `optimizer.step()` and `zero_grad()` calls of a loop written for plain torch.

Such a loop makes both calls after every batch. Left alone, `step()` would apply a part of an
accumulation window, unclipped and unchecked, and `zero_grad()` would throw the window's gradients
away. So both are intercepted, and become events of the engine's window.

An optimizer that no engine was given cannot be intercepted, but torch has a global hook for the
steps of all optimizers. That hook refuses a step that would apply incomplete gradients.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from distctx._adapters import autograd_private
from distctx._internal.patches import ExitHooks
from distctx.collectives.call import eager
from distctx.errors import UsageError
from distctx.training.loop.tracker import LoopTracker, refuse
from distctx.training.loop.update import SchedulerSteps
from distctx.training.loop.window import Phase
from distctx.training.model.wrappers import unwrap
from distctx.training.options import parameters_of

_USE_A_LIST = "Give prepare all of the model's optimizers, as a list."


class KeptGradients(WeakIdKeyDictionary):
    """The gradients that stay after an update, for an optimizer that `prepare` was not given.

    It maps each parameter to a hook, which drops the kept gradient before a backward pass can add
    to it. Several engines may train one model, so all engines of a rank share this object.
    """

    def keep(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Leave `gradient` on `parameter` until the next backward pass."""
        self.drop(parameter)
        parameter.grad = gradient
        reference = weakref.ref(parameter)
        self[parameter] = parameter.register_hook(lambda _: self.drop(reference()))

    def drop(self, parameter: torch.Tensor | None) -> None:
        """Set the parameter's gradient to None, if it is a kept one."""
        if parameter is not None and parameter in self:
            self[parameter].remove()
            del self[parameter]
            parameter.grad = None


class Engines:
    """All engines of one rank. It routes the calls on their optimizers and models to them.

    Create it on the rank's own thread, before the collective calls of the first `prepare`.
    Simulated ranks share torch's table of hooks, which must not change while another rank is
    waiting inside a hook.

    Attributes:
        kept_gradients: The gradients that are kept for optimizers which no engine has.
        scheduler_steps: Records where the loop steps an engine's scheduler itself.
        under_zero: The ZeRO strategies that keep master weights. One of ZeRO-3 may outlive its
            engine.
    """

    def __init__(self, exit_hooks: ExitHooks) -> None:
        self.kept_gradients = KeptGradients()
        self.under_zero: weakref.WeakSet[Any] = weakref.WeakSet()
        self._engines: list[weakref.ref[LoopTracker]] = []
        self._thread = threading.get_ident()
        self._patches = exit_hooks.new_patches()
        self.scheduler_steps = SchedulerSteps(self._patches)
        hook = functools.partial(_before_any_step, weakref.ref(self))
        self._patches.add_hook(register_optimizer_step_pre_hook(hook))

    def add(self, tracker: LoopTracker) -> None:
        """Intercept the calls on a new engine's optimizers and model, until the block ends."""
        own = set(map(id, tracker.strategy.parameters()))
        # An earlier engine may be garbage that only some ranks have collected so far.
        for earlier in self.others(None):
            if not own.isdisjoint(map(id, earlier.strategy.parameters())):
                earlier.is_superseded = True
        self._engines = [*(each for each in self._engines if each()), weakref.ref(tracker)]
        model = unwrap(tracker.strategy.model)
        for optimizer in tracker.strategy.optimizers:
            self._patches.intercept(optimizer, "step", self._on_step)
            autograd_private.leave_unscaling_to_the_scaler(optimizer, self._patches)
        for owner in (*tracker.strategy.optimizers, model):
            self._patches.intercept(owner, "zero_grad", self._on_zero_grad)
        self._patches.keep_out_of_copies(model)

    def others(self, tracker: LoopTracker | None) -> list[LoopTracker]:
        """The trackers of all live engines except `tracker`, in the order of their creation."""
        alive = (reference() for reference in self._engines)
        return [each for each in alive if each is not None and each is not tracker]

    def _listening(self) -> list[LoopTracker]:
        """All engines. During an update or after the `with` block, none: calls then go to torch."""
        every = self.others(None)
        if any(each.window.phase is Phase.UPDATING or not each.group.is_open for each in every):
            return []
        return every

    def _owners(self, target: Optimizer | nn.Module) -> list[LoopTracker]:
        """The engines that handle a call on `target`."""
        every = self._listening()
        if isinstance(target, Optimizer):
            return [each for each in every if target in each.strategy.optimizers]
        return [each for each in every if unwrap(each.strategy.model) is target]

    @eager
    def _on_step(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        owners = self._owners(optimizer)
        if not owners:
            return step(*args, **kwargs)
        tracker = next((each for each in owners if each.window.has_gradients), owners[-1])
        tracker.group.check_open("optimizer.step()")
        closure = kwargs.pop("closure", args[0] if args else None)
        if any(each is not None for each in (*args[1:], *kwargs.values())) or not (
            closure is None or callable(closure)
        ):
            raise UsageError(
                "optimizer.step() got an argument that is not a closure, and the engine would make "
                "the update without it. Set it on the optimizer, or train with ctx.wrap_ddp."
            )
        if closure is None:
            return tracker.step_optimizer(optimizer)
        return tracker.step_with_closure(step, closure)

    def _on_zero_grad(
        self, target: Any, zero_grad: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        owners = self._owners(target)
        if all([tracker.allows_zero_grad() for tracker in owners]):  # noqa: C419
            if not any(tracker.strategy.refusal("zero_grad") for tracker in owners):
                zero_grad(*args, **kwargs)
            for tracker in owners:
                of_all = len(tracker.strategy.optimizers) == 1 or not isinstance(target, Optimizer)
                tracker.note_zero_grad(of_all)

    def _check_step_of(self, optimizer: Optimizer) -> None:
        """Raise if an optimizer step that has not come through an engine would go wrong."""
        every = self._listening()
        if any(optimizer in each.strategy.optimizers for each in every):
            raise UsageError(
                "this step() method was taken from the optimizer before prepare, so it would "
                "update without the engine's clipping, checks and gradient accumulation. Call "
                "optimizer.step() itself, or engine.step()."
            )
        for tracker in every:
            own = set(map(id, tracker.strategy.parameters()))
            trained = [p for p in parameters_of([optimizer]) if id(p) in own and p.requires_grad]
            if trained:
                self._get_gradients_ready(tracker, type(optimizer).__name__, trained)

    def _get_gradients_ready(self, tracker: LoopTracker, name: str, trained: list[Any]) -> None:
        """Average the gradients that another optimizer will apply, or raise if incomplete."""
        strategy, window = tracker.strategy, tracker.window
        tracker.settle()
        refuse(strategy, "other optimizer")
        is_last = window.role.last and window.phase is Phase.BACKWARD
        is_complete = is_last and not strategy.refusal("edit")
        if window.has_gradients and not is_complete:
            raise UsageError(
                f"{name}.step() would apply a prepared model's gradients before they are "
                f"complete. {_USE_A_LIST} Or call it only after engine.step() returns true."
            )
        are_new = any(p.grad is not None and p not in self.kept_gradients for p in trained)
        if window.has_gradients or (are_new and not tracker.group.blocking_guard()):
            tracker.updater.share()


def _before_any_step(
    reference: weakref.ref[Engines], optimizer: Optimizer, args: Any, kwargs: Any
) -> None:
    engines = reference()
    if engines is not None and engines._thread == threading.get_ident():
        engines._check_step_of(optimizer)
