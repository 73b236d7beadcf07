"""The strategy in which DeepSpeed makes the update, from its own copy of the weights."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import module_private
from distctx._internal import frames
from distctx.backends.deepspeed import placeholders
from distctx.backends.deepspeed.attachment import Attachment
from distctx.backends.deepspeed.base import DeepSpeedStrategy
from distctx.backends.deepspeed.optimizers import ZeroOptimizers
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.training.model.averaging import unused_everywhere
from distctx.training.model.gradient_access import GradientAccess
from distctx.training.model.sharded_weights import refuse_cast
from distctx.training.model.wrappers import plain_name, unwrap
from distctx.training.state import named_state
from distctx.training.state.deferred import whole
from distctx.training.strategy import Update


class _ShardedGradients(GradientAccess):
    """The gradients of a model under ZeRO, which are in its shards but for a plain pass's."""

    is_shared_at_each_pass = True

    def __init__(self, group: Group, model: nn.Module, attachment: Attachment) -> None:
        super().__init__(group, model)
        self._are_empty = attachment.internals.partitions_parameters
        self.is_scaled = attachment.internals.scales_loss()

    def gradients(self) -> list[tuple[nn.Parameter, torch.Tensor]]:
        """See `GradientAccess.gradients`. ZeRO-3 leaves none, and a placeholder is none."""
        pairs = [] if self._are_empty else super().gradients()
        return [pair for pair in pairs if not placeholders.is_absent(pair[1])]


class ShardedStrategy(DeepSpeedStrategy):
    """ZeRO stages 1 and 2, and also stage 0 where the config casts the model to half precision."""

    exposes_gradients = False

    def _start(self) -> None:
        model = unwrap(self.model)
        self._optimizers = ZeroOptimizers(
            model, self.optimizers, self._plan, self._dtype, self.ctx.device
        )
        self._names = named_state.parameter_names(model)
        self._attachment = self._attach(model)
        self._gradients = _ShardedGradients(self._group, model, self._attachment)
        self._optimizers.bind(self._scope, self.optimizers, self._attachment)
        self.scaler = self._attachment.internals.loss_scale()
        #: The index of each trained parameter that has had a gradient since the last update.
        self._used: set[int] = set()
        self._warned_of_unused = False
        self._dtypes = self._whole_dtypes()

    def _attach(self, model: nn.Module) -> Attachment:
        """Start DeepSpeed on the model."""
        self._take_leaders_model()
        internals = self._initialize(self._optimizers.for_deepspeed, self._plan.config)
        return Attachment(self._scope, model, internals)

    # One step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model through DeepSpeed's timers and profiler."""
        attachment = self._attachment
        with self.autocast():
            call = attachment.internals.forward if attachment.is_attached else self.model
            return call(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """From stage 2, every pass sends its gradients to the ranks that keep their shards."""
        attachment = self._check_can_train()
        internals = attachment.internals
        communicates = last or internals.reduces_every_pass
        attachment.refuse_if_interrupted()
        attachment.absent_gradients.unmark_all()
        with self._working():
            self._optimizers.check_unchanged()
            if self._whole_dtypes() != self._dtypes:
                refuse_cast()
            self._note_arrivals()
            syncing = self._lane.syncing_checked if communicates else contextlib.nullcontext
            with syncing(GRADIENT_SYNC):
                attachment.before_early_reduction = functools.partial(self._check_order, False)
                try:
                    internals.backward(loss, last, functools.partial(self._before_reduction, last))
                finally:
                    attachment.before_early_reduction = None
            self._note_arrivals()
        if internals.holds_gradients:
            attachment.absent_gradients.mark()

    def share_gradients(self) -> None:
        """Learn which parameters any rank has used. The backward pass has shared the gradients."""
        attachment = self._check_can_train()
        if attachment.internals.holds_gradients and self._gradients.gradients():
            self.backward(torch.zeros((), requires_grad=True), last=True)  # after a plain one
        self._note_arrivals()
        if not attachment.internals.reduces_in_arrival_order:
            every = set(range(len(attachment.trained)))
            self._used = every - unused_everywhere(self._lane, "engine.step()", every - self._used)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Have DeepSpeed update. It skips one that is not finite, whether or not it is asked to."""
        attachment = self._check_can_train()
        internals = attachment.internals
        attachment.absent_gradients.refuse_if_replaced()
        attachment.absent_gradients.unmark_all()
        used = {id(attachment.trained[index]) for index in self._used}
        if not self._optimizers.step_only(used) and len(used) < len(attachment.trained):
            self._warn_of_unused(used)
        can_lower_scale = internals.can_lower_scale()
        with self._working(), self._lane.syncing_checked("engine.step()"):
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
        """Say whether there are any, in the shards or on the parameters."""
        return bool(self._attachment.arrivals or self._gradients.gradients())

    def discard(self) -> None:
        """Drop the gradients, also those that are in the shards."""
        if self._attachment.is_attached:
            self._attachment.absent_gradients.unmark_all()
            with self._working():
                super().discard()
                self._attachment.internals.drop_gradients()
            self._attachment.arrivals.clear()
            self._used = set()

    # Weights and state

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
            for name, current in model.state_dict(keep_vars=True).items():
                value = weights[plain_name(model, name)]
                if isinstance(current, nn.Parameter):
                    attachment.shards.load_weight(current, value)
                elif name.endswith(module_private.EXTRA_STATE):
                    model.get_submodule(name.rpartition(".")[0]).set_extra_state(whole(value))
                elif current.shape == value.shape:
                    current.copy_(whole(value))
                else:  # see `named_state.takes_any_shape`
                    current.data = whole(value).to(current.device, current.dtype, copy=True)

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
        absent = self._attachment.absent_gradients
        were_marked = absent.unmark_all()
        yield
        if were_marked:
            absent.mark()

    def _check_can_train(self) -> Attachment:
        if not self._attachment.is_attached:
            raise UsageError("this model has been prepared again. Train it with the new engine.")
        return self._attachment

    def _whole_dtypes(self) -> list[torch.dtype]:
        """Those of the trained parameters, unless ZeRO-3 has them, which refuses a cast at once."""
        attachment = self._attachment
        are_whole = not attachment.internals.partitions_parameters
        return [parameter.dtype for parameter in attachment.trained] if are_whole else []

    def _adopt_writes(self) -> None:
        if "nvme" not in self._plan.offload_devices:
            self._attachment.shards.adopt_writes()

    def _note_arrivals(self) -> None:
        self._used.update(self._attachment.arrivals)
        self._attachment.arrivals.clear()

    def _before_reduction(self, last: bool) -> None:
        """Make sure that all ranks are about to send the same parameters."""
        attachment, internals = self._attachment, self._attachment.internals
        reached = set(attachment.arrivals)
        for index, parameter in enumerate(attachment.trained):
            if index in reached:
                continue
            if parameter.grad is not None:  # from another backward pass
                attachment.arrivals.append(index)
                internals.take_in_gradient(parameter)
            elif last and not internals.reduces_in_arrival_order:
                parameter.grad = torch.zeros_like(parameter)
        self._check_order(has_ended=True)

    @collective
    def _check_order(self, has_ended: bool) -> None:
        """Compare what the ranks' backward passes have reached, and whether they have ended."""
        if not self._attachment.internals.reduces_in_arrival_order:
            return
        self._lane.end_sync()
        with Call(self._group, GRADIENT_SYNC) as call:
            order = hash((has_ended, *self._attachment.arrivals))
            agreed = call.exchange(order, lambda a, b: a if a == b else None)
        self._lane.begin_sync(GRADIENT_SYNC)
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
