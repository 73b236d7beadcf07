"""Looking after a model's gradients between the calls of the user's loop."""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distctx._adapters import autograd_private, dtensors
from distctx.errors import UsageError
from distctx.training.model import arrivals
from distctx.training.model.gradient_access import GradientAccess
from distctx.training.options import parameters_of
from distctx.training.strategy import Strategy

# Keeping gradients for as long as a loop expects them, and no longer.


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


class HeldGradients:
    """Looks after a strategy's gradients between two calls of the engine.

    An in-place change of a gradient shows in its version. A backward pass of the user's own changes
    that just as clipping does, and only the record of arrivals can tell the two apart.
    """

    def __init__(self, strategy: Strategy, record: arrivals.Arrivals, kept: KeptGradients) -> None:
        self._strategy, self._access = strategy, strategy._gradients
        self._arrivals, self._kept = record, kept
        #: Each parameter with its gradient and that gradient's version, while any are held.
        self._held: list[tuple[torch.Tensor, torch.Tensor, int]] | None = None
        self._held_norms: torch.Tensor | None = None
        self._count_when_held = 0

    def any(self) -> bool:
        """Whether the engine's optimizers have any gradient, from whichever backward pass."""
        if not self._strategy.exposes_gradients:
            return self._strategy.has_gradients()
        optimized = parameters_of(self._strategy.optimizers)
        return any(p.grad is not None for p in optimized) or self._access.has_waiting_gradients()

    def hold(self) -> None:
        """Remember the gradients as they are, so that `change` can tell what was done to them."""
        self._count_when_held = self._arrivals.count
        pairs = self._access.gradients()
        self._held = [(p, grad, autograd_private.version(grad)) for p, grad in pairs]
        self._held_norms = self._norms_of_scaled_shards()

    def change(self) -> Change:
        """What has been done to the gradients since `hold`. Taking one away is no change."""
        if self._held is None:
            return Change.NONE
        if self._arrivals.count != self._count_when_held:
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
        self._arrivals.note_dropped()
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


# Gradients that one engine's backward pass would leave in another engine's model.
#
# A GAN's generator is trained through the discriminator, whose next update must not include that
# gradient. But a shared trunk may be meant to learn from the loss of a head's engine. So the
# gradient is dropped unless `outside_gradients="keep"` says otherwise. Where nothing has said which
# is meant, only the GAN's order is taken as clear: the model lies between the other one and its
# loss, and the other engine has called `step` before this one goes on. Any other order is an error.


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
            stack.enter_context(arrivals.noticing_gradients(own, lambda _: reached.append(True)))
            for other in others:
                theirs = [p for p in other._access.receivers() if id(p) not in own_ids]
                if other._policy == "keep":
                    stack.enter_context(arrivals.noticing_gradients(theirs, other._note_kept))
                else:
                    note = functools.partial(other._note_dropped, self, reached)
                    stack.enter_context(arrivals.blocking_gradients(theirs, note))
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
