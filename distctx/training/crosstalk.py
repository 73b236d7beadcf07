"""Gradients that one engine's backward pass leaves in another engine's model.

A GAN's generator is trained through the discriminator, whose next update must not include that
gradient. But a shared trunk may be meant to learn from the loss of a head's engine. The order of
calls tells them apart, since `step` ends a batch: such gradients count only if the two engines are
in a batch at the same time, each having called `backward` and neither `step`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from distctx._internal import frames
from distctx.errors import UsageError
from distctx.health.state import RankState
from distctx.training import gradient_hooks
from distctx.training.windows import Windows

_every: weakref.WeakSet[Crosstalk] = weakref.WeakSet()


class Crosstalk:
    """One engine's dealings with the other engines of its rank.

    Args:
        state: This rank's, which tells its engines from those of other simulated ranks.
        parameters: Gives the tensors that receive the gradients of the engine's model.
        windows: The engine's record of its current window.
    """

    def __init__(
        self, state: RankState, parameters: Callable[[], Iterable[nn.Parameter]], windows: Windows
    ) -> None:
        self._state, self._parameters, self._windows = state, parameters, windows
        #: Other engines' backward passes that have reached this model since its own last one.
        self._received = False
        #: Those engines that are still in the batch in which they did.
        self._senders: weakref.WeakSet[Crosstalk] = weakref.WeakSet()
        #: Whether the gradients were blocked, and so cannot count after all.
        self._blocked = False
        #: This model has been seen to learn from other engines' losses.
        self._shares_losses = False
        #: Whether this engine's running backward pass has reached its own model yet.
        self._reached_own = False
        #: Whether this model feeds the sender's, as a trunk does and a discriminator does not.
        self._is_upstream = False
        _every.add(self)

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        """Settle what others have left in this model, and watch what this pass leaves in theirs."""
        if self._received:
            self._settle()
        others = self._others()
        own = set(map(id, self._parameters())) if others else set()
        self._reached_own = False
        with contextlib.ExitStack() as stack:
            if others:
                stack.enter_context(gradient_hooks.noticing(self._parameters(), self._note_own))
            for other in others:
                theirs = [p for p in other._parameters() if id(p) not in own]
                stack.enter_context(other._receiving(self, theirs))
            yield

    def end_batch(self) -> None:
        """What this engine has left in other models can no longer count."""
        for other in self._others():
            other._senders.discard(self)

    def forget(self) -> None:
        """This model's gradients are gone, and with them whatever others had left."""
        self._received = self._blocked = self._is_upstream = False
        self._senders.clear()

    def _note_own(self, parameter: torch.Tensor) -> None:
        self._reached_own = True

    def _others(self) -> list[Crosstalk]:
        if len(_every) == 1:
            return []
        return [each for each in list(_every) if each is not self and each._state is self._state]

    def _receiving(
        self, sender: Crosstalk, parameters: list[nn.Parameter]
    ) -> contextlib.AbstractContextManager[None]:
        windows = self._windows
        if windows.batch_has_gradients:
            return gradient_hooks.noticing(parameters, lambda parameter: self._keep())
        # Mixed into an unfinished window they could not be taken out again.
        block = windows.has_gradients and not self._shares_losses

        def notice(parameter: torch.Tensor | None = None) -> None:
            if not self._received:
                self._is_upstream = sender._reached_own
            self._received, self._blocked = True, block
            self._senders.add(sender)

        return (gradient_hooks.blocking if block else gradient_hooks.noticing)(parameters, notice)

    def _settle(self) -> None:
        if self._senders and self._blocked:
            raise UsageError(
                "another engine's backward pass reached this model in the middle of its window, "
                "and that engine has not called step() since. Call its step() first, or freeze "
                "this model for that pass with requires_grad_(False)."
            )
        if self._senders:
            self._keep()
        elif self._is_upstream:
            frames.warn(
                "the gradient that another engine's backward pass left in this model was dropped, "
                "because that engine has called step() since. For a shared trunk, call both "
                "backward() before either step(). For a GAN, detach the generator's output."
            )
        if not self._senders and not self._windows.has_gradients:
            self._windows.discard()
        self.forget()

    def _keep(self) -> None:
        if not self._shares_losses:
            self._shares_losses = True
            frames.warn(
                "one engine's backward pass reached another engine's model, and neither had "
                "called step() before the other's backward(), so that gradient counts towards "
                "both. If it should not, as in a GAN, call each engine's step() straight after "
                "its backward()."
            )
