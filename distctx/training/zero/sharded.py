"""The strategy in which DeepSpeed makes the update, from its own copy of the weights."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import deepspeed_private, module_private
from distctx._internal import frames
from distctx.collectives.call import Call, collective
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.health import reports
from distctx.training import named_state
from distctx.training.deferred import whole
from distctx.training.models import plain_name, unwrap
from distctx.training.strategy import Update
from distctx.training.zero import placeholders
from distctx.training.zero.attachment import Attachment
from distctx.training.zero.base import DeepSpeedStrategy
from distctx.training.zero.optimizers import ZeroOptimizers


class ShardedStrategy(DeepSpeedStrategy):
    """ZeRO stages 1 to 3, and also stage 0 where the config casts the model to half precision."""

    exposes_gradients = False

    def setup(self) -> None:
        """Hand the model and the optimizers to DeepSpeed."""
        model, plan = unwrap(self.model), self._plan
        if plan.stage == 3 and module_private.behind_compile(self.model) is not None:
            raise UsageError(
                "ZeRO-3 cannot take what torch.compile(model) returns. Call model.compile() and "
                "pass the model itself, or use ZeRO 2 or backend='torch'."
            )
        self._optimizers = ZeroOptimizers(model, self.optimizers, plan)
        self._names = named_state.parameter_names(model)
        own_attributes = None
        if not any(map(deepspeed_private.is_partitioned, model.parameters())):
            own_attributes = {id(p): set(vars(p)) for p in model.parameters()}
            model.to(self.ctx.device)
            self.share_weights()
        internals = self._initialize(self._optimizers.for_deepspeed, plan.config)
        self._attachment = Attachment(
            self._group, self.ctx._exit_hooks, model, internals, plan.stage, own_attributes
        )
        self._optimizers.bind(self.optimizers, self._attachment)
        self.scaler = internals.loss_scale()
        #: A bit for each trained parameter that has had a gradient since the last update.
        self._used = 0
        self._warned_of_unused = False
        with self._working():
            pass  # leaving puts the placeholders on ZeRO-3's parameters

    # One step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Under ZeRO-3 this gathers weights, so it counts as a sync."""
        attachment, partitioned = self._attachment, self._attachment.partitioned
        with self.autocast():
            if not attachment.is_attached or (partitioned and partitioned.is_whole):
                return self.model(*args, **kwargs)
            if not partitioned:
                return attachment.internals.forward(*args, **kwargs)
            with self._working(), self._lane.syncing("a ZeRO-3 forward pass"):
                return attachment.internals.forward(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """From stage 2, every pass sends its gradients to the ranks that keep their shards."""
        attachment = self._check_can_train()
        internals = attachment.internals
        communicates = last or internals.reduces_every_pass
        with self._working():
            self._optimizers.check_unchanged()
            self._note_arrivals()
            with self._lane.syncing(GRADIENT_SYNC) if communicates else contextlib.nullcontext():
                attachment.in_backward = True
                try:
                    internals.backward(loss, last, functools.partial(self._before_reduction, last))
                except RuntimeError as error:
                    _explain_second_pass(attachment, error)
                    raise
                finally:
                    attachment.in_backward = attachment.had_other_backward = False
            self._note_arrivals()
            if last and internals.holds_gradients:
                placeholders.mark_gradient_absent(attachment.trained[0])

    def share_gradients(self) -> None:
        """The backward pass has done that. Left is to learn which parameters any rank used."""
        attachment = self._check_can_train()
        with self._working():
            if self._plan.stage in (1, 2) and any(p.grad is not None for p in attachment.trained):
                self.backward(torch.zeros((), requires_grad=True), last=True)  # after a plain one
            self._note_arrivals()
        if not attachment.internals.reduces_in_arrival_order:
            self._used = self._used_anywhere(self._used)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """DeepSpeed skips an update that is not finite, whether or not it is asked to."""
        attachment = self._check_can_train()
        internals = attachment.internals
        used = {id(p) for index, p in enumerate(attachment.trained) if self._used >> index & 1}
        if not self._optimizers.step_only(used) and len(used) < len(attachment.trained):
            self._warn_of_unused(used)
        can_lower_scale = internals.can_lower_scale()
        with self._working(), self._lane.syncing("engine.step()"):
            self._adopt_writes()
            culprit = internals.step(check_finite=skip_nonfinite)
            attachment.shards.note_update()
        applied, name = bool(internals.engine.was_step_applied()), self._names.get(culprit or 0)
        norm = internals.engine.get_global_grad_norm() if applied else math.inf
        if norm is not None:
            norm = torch.as_tensor(norm)
            norm = torch.where(norm < 0, math.inf, norm)  # DeepSpeed's mark for "not finite"
        return Update(applied, norm, can_lower_scale and not applied, lambda: name)

    def has_gradients(self) -> bool:
        """Under ZeRO-3 even a plain backward pass moves them into the shards."""
        return bool(self._attachment.arrivals) or super().has_gradients()

    def discard(self) -> None:
        """Also those that are in the shards."""
        if self._attachment.is_attached:
            with self._working():
                super().discard()
                self._attachment.internals.drop_gradients()
            self._attachment.arrivals.clear()
            self._used = 0

    # Weights and state

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Under ZeRO-3, gather them into the model."""
        partitioned = self._attachment.partitioned
        if partitioned and self._attachment.is_attached:
            with self._working(), partitioned.made_whole():
                yield
        else:
            yield

    def weights(self) -> dict[str, Any]:
        """Those that this rank does not hold whole are left to be fetched."""
        if not self._attachment.is_attached:
            return super().weights()
        with self._working():
            self._adopt_writes()
            return named_state.model_state(self.model, self._attachment.shards.weight)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """One tensor at a time, so that a rank never holds more."""
        model, attachment = self.model, self._attachment
        if not attachment.is_attached:
            super().load_weights(weights)
            return
        with self._working():
            if attachment.partitioned and not attachment.partitioned.is_whole:
                attachment.partitioned.internals.finish_prefetching()
            for name, current in model.state_dict(keep_vars=True).items():
                value = weights[plain_name(model, name)]
                if isinstance(current, nn.Parameter):
                    attachment.shards.load_weight(current, value)
                elif name.endswith(module_private.EXTRA_STATE):
                    model.get_submodule(name.rpartition(".")[0]).set_extra_state(whole(value))
                else:
                    current.copy_(whole(value))

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each tensor is left to be fetched from the shards."""
        return [each.capture() for each in self._optimizers.states()]

    def check_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """By the names that the parameters had before ZeRO replaced them."""
        for each, state in zip(self._optimizers.states(), states, strict=True):
            each.named.check(state)

    def load_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Each rank keeps its own pieces."""
        for each, state in zip(self._optimizers.states(), states, strict=True):
            each.load(state)
        self._optimizers.note_loaded()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Take away the placeholders, which are for the user's code, and not for DeepSpeed."""
        partitioned = self._attachment.partitioned
        if partitioned is None or partitioned.is_whole:
            placeholders.unmark_gradient(self._attachment.trained[0])
            yield
            return
        partitioned.empty.unguard()
        try:
            placeholders.unmark_gradient(self._attachment.trained[0])
            partitioned.empty.check_not_replaced()
            yield
        finally:
            partitioned.empty.guard()

    def _check_can_train(self) -> Attachment:
        attachment = self._attachment
        if not attachment.is_attached:
            raise UsageError("this model has been prepared again. Train it with the new engine.")
        if attachment.partitioned and attachment.partitioned.is_whole:
            raise UsageError(
                "ZeRO-3 cannot train inside engine.evaluating() or engine.editing(). Leave that "
                "block first, or use backend='torch'."
            )
        return attachment

    def _adopt_writes(self) -> None:
        partitioned = self._attachment.partitioned
        if partitioned and partitioned.is_whole:
            partitioned.keep_edits()
        if "nvme" not in self._plan.offload_devices:
            self._attachment.shards.adopt_writes()

    def _note_arrivals(self) -> None:
        for index in self._attachment.arrivals:
            self._used |= 1 << index
        self._attachment.arrivals.clear()

    def _before_reduction(self, last: bool) -> None:
        """Up to stage 2, make sure that all ranks are about to send the same parameters."""
        attachment, internals = self._attachment, self._attachment.internals
        if self._plan.stage == 3:
            return
        reached = set(attachment.arrivals)
        for index, parameter in enumerate(attachment.trained):
            if index not in reached and parameter.grad is not None:  # from another backward pass
                attachment.arrivals.append(index)
                internals.take_in_gradient(parameter)
            elif index not in reached and last and not internals.reduces_in_arrival_order:
                parameter.grad = torch.zeros_like(parameter)
        if internals.reduces_in_arrival_order:
            self._lane.end_sync()
            self._check_same_order(attachment.arrivals)
            self._lane.begin_sync(GRADIENT_SYNC)

    @collective
    def _check_same_order(self, order: list[int]) -> None:
        with Call(self._group, GRADIENT_SYNC) as call:
            agreed = call.exchange(hash(tuple(order)), lambda a, b: a if a == b else None)
        if agreed is None:
            raise UsageError(
                "the ranks used different parameters in this batch, or in a different order, and "
                f"ZeRO-{self._plan.stage} would mix up their gradients. Use backend='torch', or "
                "ZeRO 1 without overlap_comm."
            )

    def _warn_of_unused(self, used: set[int]) -> None:
        if not self._warned_of_unused:
            self._warned_of_unused = True
            name = next(self._names[id(p)] for p in self._attachment.trained if id(p) not in used)
            frames.warn(
                f"{name} has no gradient, but with this config DeepSpeed takes that for zero, so "
                "weight decay and momentum still move it. To prevent that, freeze it before "
                "prepare, or use backend='torch'."
            )


def _explain_second_pass(attachment: Attachment, error: RuntimeError) -> None:
    """ZeRO-3 gathers weights for only one backward pass through a graph, so a second finds none."""
    if attachment.had_other_backward and not (
        reports.is_symptom(error) or isinstance(error, torch.OutOfMemoryError)
    ):
        raise UsageError(
            "ZeRO-3 cannot make two backward passes through one forward pass, as a gradient "
            "penalty does. Use ZeRO 2, or backend='torch'."
        ) from error
