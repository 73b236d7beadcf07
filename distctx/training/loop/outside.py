"""Gradients that one engine's backward pass would leave in another engine's model.

A GAN's generator is trained through the discriminator, whose next update must not include that
gradient. But a shared trunk may be meant to learn from the loss of a head's engine. So the gradient
is dropped unless `outside_gradients="keep"` says otherwise. Where nothing has said which is meant,
only the GAN's order is taken as clear: the model lies between the other one and its loss, and the
other engine has called `step` before this one goes on. Any other order is an error.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence

import torch

from distctx.errors import UsageError
from distctx.training.model import gradient_hooks
from distctx.training.model.gradient_access import GradientAccess


class OutsideGradients:
    """One engine's dealings with the other engines of its rank.

    Args:
        access: The engine's gradients.
        policy: The user's `outside_gradients=`.

    Attributes:
        is_in_a_batch: Whether the engine has called `backward`, and not yet `step`.
        has_kept: Whether this batch has got a gradient from another engine, and has kept it.
    """

    def __init__(self, access: GradientAccess, policy: str | None) -> None:
        self._access, self._policy = access, policy
        self.is_in_a_batch = self.has_kept = False
        #: Each engine whose gradient was dropped, and whether its `step` will make that right.
        self._senders: weakref.WeakKeyDictionary[OutsideGradients, bool] = (
            weakref.WeakKeyDictionary()
        )

    @contextlib.contextmanager
    def sending(self, others: Sequence[OutsideGradients]) -> Iterator[None]:
        """Keep or block what the backward pass in the body brings to the other engines' models."""
        own, reached = self._access.receivers(), list[bool]()
        own_ids = set(map(id, own))
        with contextlib.ExitStack() as stack:
            stack.enter_context(gradient_hooks.noticing(own, lambda _: reached.append(True)))
            for other in others:
                theirs = [p for p in other._access.receivers() if id(p) not in own_ids]
                if other._policy == "keep":
                    stack.enter_context(gradient_hooks.noticing(theirs, other._note_kept))
                else:
                    note = functools.partial(other._note_dropped, self, reached)
                    stack.enter_context(gradient_hooks.blocking(theirs, note))
            yield
        keepers = [other for other in others if other.has_kept]
        if keepers and any(each._access.is_scaled for each in (self, *keepers)):
            raise UsageError(
                "outside_gradients='keep' cannot work under fp16, where each engine has its own "
                "loss scale. Use precision='bf16', or put both models in one engine."
            )

    def check(self) -> None:
        """Refuse to go on if a gradient was dropped that the loop may have meant to keep."""
        if self._senders:
            raise UsageError(
                "another engine's backward pass reached this engine's model, and the order of the "
                "calls does not say whether that gradient should count. Give this model's prepare "
                "outside_gradients='keep', as for a shared trunk, or 'drop', as for a GAN."
            )

    def end_batch(self, others: Sequence[OutsideGradients]) -> None:
        """Note that the engine has called `step`."""
        self.is_in_a_batch = self.has_kept = False
        for other in others:
            if other._senders.get(self):
                del other._senders[self]

    def forget(self) -> None:
        """Note that the model's gradients are gone, so that nothing from outside matters."""
        self._senders.clear()
        self.has_kept = False

    def _note_kept(self, parameter: torch.Tensor) -> None:
        self.has_kept = True

    def _note_dropped(self, sender: OutsideGradients, reached_sender: list[bool]) -> None:
        if self._policy is None:
            self._senders.setdefault(sender, not (reached_sender or self.is_in_a_batch))
