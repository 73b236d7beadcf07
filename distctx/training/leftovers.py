"""Calls that a loop has kept from plain torch or from another library.

Such a loop calls `optimizer.step()` and `zero_grad()` after every batch, beside `engine.step()`.
Left alone, the first would apply one rank's part of a window, and the second would throw the
window away. So both are intercepted, and given the meaning that they have in those loops:

- `optimizer.step()` makes the engine's update if the window is complete, and else does nothing.
  With several optimizers, the update waits until each has been called.
- `zero_grad()` between two batches of a window does nothing.

An optimizer that the engine was not given cannot be intercepted, but torch has a hook for the
steps of all optimizers. There, one that would apply gradients that are not ready is refused.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distctx._internal.exit_hooks import ExitHooks
from distctx.errors import UsageError
from distctx.training.intercept import Intercept, keep_out_of_copies
from distctx.training.models import unwrap
from distctx.training.optimizers import parameters_of
from distctx.training.steps import Steps

_USE_A_LIST = "Give prepare all of the model's optimizers, as a list."
_watching: weakref.WeakSet[Leftovers] = weakref.WeakSet()


class Leftovers:
    """Intercepts the calls on one engine's optimizers and model, until the block ends."""

    def __init__(self, steps: Steps, exit_hooks: ExitHooks) -> None:
        self._steps, self._windows, self._strategy = steps, steps.windows, steps.strategy
        for optimizer in self._strategy.optimizers:
            Intercept(optimizer, "step", self._on_step, exit_hooks)
        for owner in (*self._strategy.optimizers, unwrap(self._strategy.model)):
            Intercept(owner, "zero_grad", self._on_zero_grad, exit_hooks)
        keep_out_of_copies(unwrap(self._strategy.model), exit_hooks)
        _watching.add(self)
        exit_hooks.hold(_step_hook.installed())

    def _on_step(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        steps, windows = self._steps, self._windows
        if steps.is_updating or not steps.group.is_open:
            return step(*args, **kwargs)
        windows.settle()
        if any(each is not None for each in (*args, *kwargs.values())):
            return self._step_with_closure(step, args, kwargs)
        if windows.has_gradients:
            steps.update_early(optimizer)
        elif self._strategy.exposes_gradients and not steps.updated_early:
            self._step_after_plain_backward(optimizer, step)
        elif not steps.updated_early and (not steps.has_trained or self._strategy.has_gradients()):
            raise UsageError(
                "optimizer.step() has no gradients to apply, because this backend keeps them in "
                "shards. Use engine.backward(loss) and engine.step()."
            )
        return None

    def _step_after_plain_backward(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        """After a plain `loss.backward()`, share the gradients first, as `wrap_ddp` would."""
        has_gradients = any(p.grad is not None for p in parameters_of([optimizer]))
        if has_gradients and not self._steps.group.blocking_guard():
            self._strategy.share_gradients()
        step()

    def _step_with_closure(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The closure makes backward passes in the middle of the step, as for L-BFGS."""
        if not self._strategy.exposes_gradients:
            raise UsageError(
                "optimizer.step(closure) needs whole gradients, and this backend keeps them in "
                "shards. Use backend='torch'."
            )
        with self._steps.sharing_every_backward():
            return step(*args, **kwargs)

    def _on_zero_grad(
        self, owner: object, zero_grad: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        steps, windows = self._steps, self._windows
        if steps.is_updating or not steps.group.is_open:
            zero_grad(*args, **kwargs)
            return
        windows.settle()
        if steps.is_between_optimizers:
            return  # the update is still to come, and zeroes them
        if windows.has_gradients and windows.role.length > 1:
            if steps.window_was_added_to and not windows.batch_has_gradients:
                raise UsageError(
                    "zero_grad() came after a backward pass of your own in the middle of a window, "
                    "and would drop part of the window with it. To get a gradient without adding "
                    "to the window's, use torch.autograd.grad."
                )
            if windows.batch_has_gradients and not steps.tried_early:
                raise UsageError(
                    "zero_grad() came between engine.backward() and engine.step(), and would drop "
                    "part of the window. The engine zeroes gradients itself, so remove the call. "
                    "To drop the window on purpose, call engine.discard()."
                )
            return
        zero_grad(*args, **kwargs)
        whole_model = len(self._strategy.optimizers) == 1 or not isinstance(owner, Optimizer)
        if windows.has_gradients and not whole_model and not self._strategy.exposes_gradients:
            raise UsageError(
                "zero_grad() cannot drop the gradients of just one optimizer, because this "
                "backend keeps them in shards. Call engine.discard(), or use backend='torch'."
            )
        if whole_model:
            steps.note_zero_grad()

    def check_step_of(self, optimizer: Optimizer) -> None:
        """Refuse the step of an optimizer that no engine has, if it would go wrong here."""
        steps, windows, strategy = self._steps, self._windows, self._strategy
        if not steps.group.is_open or (strategy.exposes_gradients and not windows.has_gradients):
            return
        own = set(map(id, strategy._parameters()))
        if not any(id(p) in own and p.requires_grad for p in parameters_of([optimizer])):
            return
        name = type(optimizer).__name__
        windows.settle()
        if not strategy.exposes_gradients:
            raise UsageError(
                f"{name}.step() cannot train parameters of a prepared model, because this backend "
                f"shares only the gradients of its own optimizers. {_USE_A_LIST}"
            )
        if windows.has_gradients:
            if not (windows.role.last and windows.batch_has_gradients) or strategy.scaler:
                raise UsageError(
                    f"{name}.step() would apply a prepared model's gradients before they are "
                    f"complete. {_USE_A_LIST} Or call it only after engine.step() returns true."
                )
            steps.share()

    def claims(self, optimizer: Optimizer) -> bool:
        """Whether a step of `optimizer` is this engine's own business."""
        return optimizer in self._strategy.optimizers or self._steps.is_updating


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    thread = threading.get_ident()
    watchers = [each for each in list(_watching) if each._steps.group.state.thread == thread]
    if not any(each.claims(optimizer) for each in watchers):
        for each in watchers:
            each.check_step_of(optimizer)


class _StepHook:
    """torch's hook belongs to the whole process, so all engines share one."""

    def __init__(self) -> None:
        self._users = 0
        self._handle: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the hook in place for at least the length of the `with`."""
        self._users += 1
        if self._users == 1:
            self._handle = register_optimizer_step_pre_hook(_before_any_step)
        try:
            yield
        finally:
            self._users -= 1
            if self._users == 0:
                self._handle.remove()


_step_hook = _StepHook()
