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

from distctx._adapters import dtensors
from distctx.errors import UsageError
from distctx.training.model import arrivals
from distctx.training.options import parameters_of
from distctx.training.strategy import Action, Strategy


def refuse(strategy: Strategy, action: Action) -> None:
    """Raise the strategy's reason why the loop may not take `action`, if it has one."""
    if reason := strategy.refusal(action):
        raise UsageError(reason)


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
        self._strategy, self._arrivals, self._kept = strategy, record, kept
        self._held: arrivals.GradientSnapshot | None = None
        self._count_when_held = 0

    def hold(self) -> None:
        """Remember the gradients as they are, so that `change` can tell what was done to them."""
        self._count_when_held, pairs = self._arrivals.count, self._strategy.gradients()
        # Clipping DTensors leaves their versions, but goes wrong only where edits are refused.
        is_strict = self._strategy.refusal("edit") is not None
        by_norm = is_strict and any(dtensors.is_dtensor(gradient) for _, gradient in pairs)
        self._held = arrivals.GradientSnapshot(pairs, by_norm)

    def change(self) -> Change:
        """What has been done to the gradients since `hold`. Taking one away is no change."""
        if self._held is None:
            return Change.NONE
        if self._arrivals.count != self._count_when_held:
            return Change.ADDED_TO
        return Change.EDITED if self._held.was_edited() else Change.NONE

    def release(self) -> None:
        """Stop holding, and put back any gradient that the loop has taken away."""
        if self._held:
            self._held.put_back()
        self._held = None

    def drop_kept(self) -> None:
        """Drop the gradients that an earlier update has kept for other optimizers."""
        if self._kept:
            for parameter in self._strategy.parameters():
                self._kept.drop(parameter)

    def drop(self, keep_for_other_optimizers: bool) -> None:
        """Drop the gradients, but perhaps for those that the engine's optimizers do not have."""
        strategy, kept = self._strategy, []
        if keep_for_other_optimizers and not strategy.refusal("other optimizer"):
            optimized = set(map(id, parameters_of(strategy.optimizers)))
            others = (p for p in strategy.parameters() if id(p) not in optimized)
            kept = [(p, p.grad) for p in others if p.grad is not None and p.requires_grad]
        self._held = None
        self._arrivals.note_settled(are_averaged=False)
        strategy.discard()
        for parameter, gradient in kept:
            self._kept.keep(parameter, gradient)


# Gradients that one engine's backward pass would leave in another engine's model.
#
# A GAN's generator is trained through the discriminator, whose next update must not include that
# gradient. But a shared trunk may be meant to learn from the loss of a head's engine. So the
# gradient is dropped unless `outside_gradients="keep"` says otherwise. Where nothing has said which
# is meant, only the GAN's order is taken as clear: the model lies between the other one and its
# loss, and the other engine has called `step` before this one goes on. Any other order is an error.


class OutsideGradients:
    """Keeps or drops the gradients that another engine's backward pass sends into this model.

    Args:
        strategy: The engine's.
        policy: The user's `outside_gradients=`.

    Attributes:
        is_in_a_batch: Whether the engine has called `backward`, and not yet `step`.
        has_kept: Whether this batch has got a gradient from another engine, and has kept it.
    """

    def __init__(self, strategy: Strategy, policy: str | None) -> None:
        self._strategy, self._policy = strategy, policy
        self.is_in_a_batch = self.has_kept = False
        #: Each engine whose gradient was dropped, and whether its `step` will make that right.
        self._senders: weakref.WeakKeyDictionary[OutsideGradients, bool] = (
            weakref.WeakKeyDictionary()
        )

    @contextlib.contextmanager
    def sending(self, others: Sequence[OutsideGradients]) -> Iterator[None]:
        """Keep or block what the backward pass in the body brings to the other engines' models."""
        own, reached = self._strategy.receivers(), list[bool]()
        own_ids = set(map(id, own))
        with contextlib.ExitStack() as stack:
            stack.enter_context(arrivals.noticing_gradients(own, lambda _: reached.append(True)))
            for other in others:
                theirs = [p for p in other._strategy.receivers() if id(p) not in own_ids]
                if other._policy == "keep":
                    stack.enter_context(arrivals.noticing_gradients(theirs, other._note_kept))
                else:
                    note = functools.partial(other._note_dropped, self, reached)
                    stack.enter_context(arrivals.blocking_gradients(theirs, note))
            yield
        keepers = [other for other in others if other.has_kept]
        for each in (self, *keepers) if keepers else ():
            refuse(each._strategy, "keep")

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
