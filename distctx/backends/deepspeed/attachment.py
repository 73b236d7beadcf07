"""Everything that DeepSpeed has attached to one model, and who keeps it alive.

A sweep makes many engines in one block, and each must be freed when it is dropped. The hooks on a
tensor are hidden from Python's garbage collector, so DeepSpeed's own would keep the model and the
optimizer's state for good. They are therefore moved here, and the tensors get weak ones.

Up to stage 2 the model is complete without DeepSpeed, so the attachment goes with its strategy.
Under ZeRO-3 it holds the only copy of the weights, so the model's parameters refer to it as well.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private
from distctx.backends.deepspeed import placeholders
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.shards import Shards
from distctx.training.scope import Scope
from distctx.training.state.named_state import SHARDED_STATE


class Attachment:
    """One model's DeepSpeed engine, in which DeepSpeed makes the update.

    Args:
        scope: Undoes all this when the block ends.
        model: The plain model.
        internals: Its DeepSpeed engine.

    Attributes:
        shards: Where this rank keeps its pieces of the weights.
        trained: The parameters that DeepSpeed updates.
        absent_gradients: Stand in for the gradients that DeepSpeed has taken.
        arrivals: Indices into `trained`, in the order in which they have got gradients.
        in_backward: Set by the strategy during its backward passes. Up to stage 2, any other pass
            just adds to `grad`, so one rank may make it alone.
        is_attached: False once the model has been given back.
    """

    def __init__(self, scope: Scope, model: nn.Module, internals: EngineInternals) -> None:
        self.internals = internals
        parameters = list(model.parameters())
        self.shards = Shards(scope.group, parameters, internals)
        self.trained = [p for p in parameters if id(p) in self.shards.masters]
        self.absent_gradients = placeholders.AbsentGradients(self.trained)
        self.arrivals: list[int] = []
        self._unreduced: set[int] = set()
        self.in_backward = False
        self.is_attached = True
        self._deepspeeds_hooks = internals.take_gradient_hooks()
        self._patches, this = scope.exit_hooks.new_patches(), weakref.ref(self)
        self._patches.add(self._destroy)
        for index, parameter in enumerate(self.trained):
            hook = functools.partial(_arrive, this, index)
            self._patches.add_hook(parameter.register_post_accumulate_grad_hook(hook))
            self._patches.add_hook(
                parameter.register_hook(functools.partial(_make_room, this, index))
            )
        scope.engines.attachments.add(self)

    def end(self) -> None:
        """Take DeepSpeed off the model, and leave it with its weights. That may be collective."""
        self._patches.undo()

    def take_gradient(self, index: int, parameter: torch.Tensor) -> None:
        """Hand DeepSpeed a gradient that has just arrived, if it is one of the strategy's."""
        if self.in_backward:
            self._hand_over(index, parameter)

    def make_room(self, index: int) -> None:
        """Get ready for a gradient that is about to be added to the parameter `index`.

        DeepSpeed takes one gradient for each parameter in a pass, and reentrant recomputation or a
        gradient cache may bring several. So before a second one, it reduces all that it has.
        """
        self.absent_gradients.unmark(index)
        if index in self._unreduced and self.internals.reduces_every_pass:
            self._unreduced.clear()
            self.internals.reduce_gradients_so_far()

    def _hand_over(self, index: int, parameter: torch.Tensor) -> None:
        self.arrivals.append(index)
        if not self._unreduced:
            autograd_private.after_outermost_backward(self._unreduced.clear)
        self._unreduced.add(index)
        if hook := self._deepspeeds_hooks.get(id(parameter)):
            hook(parameter)

    def _destroy(self) -> None:
        self.is_attached = False
        self.absent_gradients.unmark_all()
        self.internals.destroy()


def detach_from(scope: Scope, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """End any earlier engine over this model, which is being prepared again. Collective."""
    own = set(map(id, model.parameters()))
    for attachment in list(scope.engines.attachments):
        if attachment.is_attached and any(id(parameter) in own for parameter in attachment.trained):
            attachment.end()
    for optimizer in optimizers:
        if state := vars(optimizer).get(SHARDED_STATE):
            state.give_back()


def _arrive(reference: weakref.ref[Attachment], index: int, parameter: torch.Tensor) -> None:
    if attachment := reference():
        attachment.take_gradient(index, parameter)


def _make_room(reference: weakref.ref[Attachment], index: int, gradient: torch.Tensor) -> None:
    if attachment := reference():
        attachment.make_room(index)
