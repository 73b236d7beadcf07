"""Everything that DeepSpeed has attached to one model, and who keeps it alive.

A sweep makes many engines in one block, and each must be freed when it is dropped. The hooks on a
tensor are hidden from Python's garbage collector, so DeepSpeed's own would keep the model and the
optimizer's state for good. They are therefore moved here, and the tensors get weak ones.

Up to stage 2 the model is complete without DeepSpeed, so the attachment goes with its strategy.
Under ZeRO-3 it holds the only copy of the weights, so the model's parameters refer to it as well.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Mapping

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx._adapters.deepspeed_engine import EngineInternals, PartitionedParameters
from distctx._internal import frames
from distctx._internal.exit_hooks import ExitHooks
from distctx.collectives import objects
from distctx.collectives.group import Group
from distctx.training import named_state
from distctx.training.zero import placeholders
from distctx.training.zero.partitioned_model import PartitionedModel
from distctx.training.zero.shards import Shards

_live: weakref.WeakSet[Attachment] = weakref.WeakSet()


class Attachment:
    """One model's DeepSpeed engine, in which DeepSpeed makes the update.

    Args:
        group: All ranks.
        exit_hooks: Undoes all this when the block ends.
        model: The plain model.
        internals: Its DeepSpeed engine.
        stage: The ZeRO stage.
        own_attributes: By `id`, the attributes that each parameter had before. None for a model
            that was built already partitioned, which may never fit a device, and so stays that way.

    Attributes:
        trained: The parameters that DeepSpeed updates.
        arrivals: Indices into `trained`, in the order in which they have got gradients.
        in_backward: Set by the strategy during its backward passes. Up to stage 2, any other pass
            just adds to `grad`, so one rank may make it alone.
        had_other_backward: Under ZeRO-3, whether any other pass has gone through the model.
        partitioned: Under ZeRO-3, what makes the model whole.
        is_attached: False once the model has been given back.
    """

    def __init__(
        self,
        group: Group,
        exit_hooks: ExitHooks,
        model: nn.Module,
        internals: EngineInternals,
        stage: int,
        own_attributes: Mapping[int, set[str]] | None,
    ) -> None:
        self.internals, self._group, self._model, self._stage = internals, group, model, stage
        parameters = list(model.parameters())
        self.shards = Shards(group, stage, parameters, internals.master_pieces(group.rank))
        self.trained = [p for p in parameters if id(p) in self.shards.masters]
        self.arrivals: list[int] = []
        self.in_backward = False
        self.had_other_backward = False
        self.is_attached = True
        self._other_backward_id = -1
        self._deepspeeds_hooks = internals.take_gradient_hooks()
        this = weakref.ref(self)
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(_arrive, this, index))
            for index, parameter in enumerate(self.trained)
        ]
        self._handles.append(self.trained[0].register_hook(functools.partial(_make_room, this)))

        self.partitioned: PartitionedModel | None = None
        self._gives_back = stage == 3 and own_attributes is not None
        if isinstance(internals, PartitionedParameters):
            attributes = own_attributes or {id(p): set() for p in parameters}
            self.partitioned = PartitionedModel(model, attributes, internals, self.shards)
            vars(parameters[0])["_distctx_attachment"] = self
            internals.on_backward_through_a_module(self._note_backward)
        if stage:
            named_state.held_by_zero.add(model)
        if self._gives_back:
            exit_hooks.on_clean_exit(functools.partial(_give_back_if_kept, group, this))
        exit_hooks.on_any_exit(_detach, this)
        _live.add(self)

    def _take_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if not self.in_backward:
            if self.partitioned is None or self.partitioned.is_whole:
                return
            if (backward_id := autograd_private.backward_id()) != self._other_backward_id:
                self._other_backward_id = backward_id
                self.partitioned.internals.begin_other_backward()
        self.arrivals.append(index)
        if hook := self._deepspeeds_hooks.get(id(parameter)):
            hook(parameter)

    def _note_backward(self) -> None:
        self.had_other_backward |= not self.in_backward

    def detach(self, with_weights: bool) -> None:
        """Take DeepSpeed off the model. Under ZeRO-3, `with_weights` is collective."""
        if not self.is_attached:
            return
        self.is_attached = False
        for handle in self._handles:
            handle.remove()
        named_state.held_by_zero.discard(self._model)
        if self.partitioned:
            self.partitioned.empty.unguard()
            self.partitioned.remove_hooks()
        placeholders.unmark_gradient(self.trained[0])
        if self.partitioned and with_weights and self._gives_back:
            self.partitioned.give_back(self._group.device)
        else:
            self.internals.destroy()
        vars(next(self._model.parameters())).pop("_distctx_attachment", None)


def detach_from(model: nn.Module) -> None:
    """End any earlier engine over this model, which is being prepared again. Collective."""
    own = set(map(id, model.parameters()))
    for attachment in list(_live):
        if any(id(parameter) in own for parameter in attachment.trained):
            attachment.detach(with_weights=True)


def _arrive(reference: weakref.ref[Attachment], index: int, parameter: torch.Tensor) -> None:
    if attachment := reference():
        attachment._take_gradient(index, parameter)


def _make_room(reference: weakref.ref[Attachment], gradient: torch.Tensor) -> None:
    if attachment := reference():
        placeholders.unmark_gradient(attachment.trained[0])


def _detach(reference: weakref.ref[Attachment]) -> None:
    if attachment := reference():
        attachment.detach(with_weights=False)


def _give_back_if_kept(group: Group, reference: weakref.ref[Attachment]) -> None:
    """Each rank collects its garbage in its own time, so they must agree that all still have it."""
    attachment = reference()
    here = attachment is not None and attachment.is_attached
    everywhere = objects.vote(group, "giving ZeRO-3's weights back", here, every=True)
    if attachment and everywhere:
        attachment.detach(with_weights=True)
    elif here:
        del attachment
        gc.collect()
        if reference() is not None:
            frames.warn(
                "a ZeRO-3 model stays empty, because other ranks have dropped their shards of it. "
                "Keep it on every rank, or take engine.full_state_dict() first."
            )
