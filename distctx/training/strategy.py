"""`Strategy`, and what it needs of the block that it is made in."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import c10d_private, dtensors, marks
from distctx._adapters.module_private import TensorCache
from distctx._internal.patches import ExitHooks
from distctx.collectives import objects
from distctx.collectives.group import Group
from distctx.collectives.lane import Lane
from distctx.collectives.reduce import reduce
from distctx.training.model import gradient_access
from distctx.training.model.batch_norm import sync_over_group
from distctx.training.model.gradient_access import GradientAccess
from distctx.training.model.replacement import cast_parameters, leave_unread, move_state
from distctx.training.model.wrappers import shared_buffers, shared_parameters
from distctx.training.options import AUTOCAST, CombinedOptimizer, check_optimizers, check_trainable
from distctx.training.state import named_state
from distctx.training.state.named_state import NamedOptimizer

if TYPE_CHECKING:
    from distctx.context import DistributedContext


# What an engine and its strategy need of the block that they were made in.


@attrs.frozen
class Scope:
    """The one internal object that `prepare` hands down, so that nothing reaches into a context.

    Attributes:
        group: The ranks that train together.
        exit_hooks: What is undone when the block ends.
        engines: The rank's `Engines`, which all of its contexts share.
        new_mesh: Makes a `DeviceMesh` from a tensor of the group's ranks and the names of its axes.
        export: Writes a model's weights to a folder. See `distctx.export.collective.export`.
        ranks_on_node: How many ranks of the job share this host's memory.
    """

    group: Group
    exit_hooks: ExitHooks
    engines: Any
    new_mesh: Callable[[torch.Tensor, tuple[str, ...]], Any]
    export: Callable[..., None]
    ranks_on_node: int


# `Strategy`: how one model's gradients, updates and state are shared among ranks.


@attrs.frozen
class Update:
    """What `Strategy.update` did. It must be the same on every rank.

    Attributes:
        applied: False if the weights were left alone, because the gradient was not finite.
        norm: The norm of the whole gradient before clipping. It may still be on the device.
        overflow: Whether an fp16 loss scaler skipped it, and has lowered its scale in answer.
        find_culprit: Called if the gradient was not finite, to name a parameter that is to blame.
    """

    applied: bool
    norm: torch.Tensor | None
    overflow: bool = False
    find_culprit: Callable[[], str | None] | None = None


class Strategy(ABC):
    """How one model's gradients, updates and state are shared among ranks.

    The engine keeps count of windows, checks the user's loop, and calls these methods at the
    right moments. The defaults suit a model of which every rank holds all the weights, so such a
    strategy only needs `share_gradients`. Name the class as a `Backend`'s `strategy`.

    All ranks construct it together. It moves the model to the device, and gives every rank the
    leader's weights. A subclass takes any options of its own as further keyword arguments.

    Args:
        ctx: The ranks that train the model together.
        model: The model, as `prepare` got it.
        optimizers: One or more, over the model's parameters.
        precision: "fp32", "bf16" or "fp16".
        clip_norm: The largest norm that a gradient may have, or None for any.

    Attributes:
        scaler: Scales the loss under fp16, or is None. Checkpoints hold its `state_dict`.
        schedulers: Any that the strategy made itself, for when `prepare` is given none.
        accumulation_steps: A length that every window must have, or None.
        exposes_gradients: Whether each parameter's `grad` is its whole gradient, once shared.
        own_loss: This rank's share of the window's loss so far, in fp32 on the device. The engine
            sets it before each of its backward passes. It is None before the first.
    """

    scaler: Any = None
    schedulers: Sequence[Any] = ()
    accumulation_steps: int | None = None
    exposes_gradients = True
    own_loss: torch.Tensor | None = None
    _shares_buffers = True
    #: What the parameters are still to be cast to.
    _dtype: torch.dtype | None = None

    def __init__(
        self,
        ctx: DistributedContext,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        precision: str = "fp32",
        clip_norm: float | None = None,
    ) -> None:
        self.ctx = ctx
        self.model = model
        self.optimizers = optimizers
        self.precision = precision
        self.clip_norm = clip_norm
        self._scope = scope = ctx._scope("prepare")
        self._group, self._patches = scope.group, scope.exit_hooks.new_patches()
        self._lane = Lane.open(scope.group, "prepare()")
        self._gradients = GradientAccess(scope.group, model)
        self._buffers = TensorCache(model, "buffers")
        sync_over_group(scope.group, self._patches, model)
        self.setup()
        self._gradients.is_scaled |= self.scaler is not None

    def setup(self) -> None:
        """Get the model and optimizers ready to train. The constructor ends with this."""
        check_optimizers(self.model, self.optimizers)
        check_trainable(self.model)
        self._take_leaders_model()
        move_state(self.optimizers)
        if self.precision == "fp16":
            self.scaler = torch.GradScaler(self.ctx.device.type)

    def _take_leaders_model(self) -> None:
        """Cast the model, move it to the device, and give it the leader's weights. Collective."""
        device = self.ctx.device
        if self._group.rank != 0 and self._overwrites_weights():
            leave_unread(shared_parameters(self.model).values(), device, self._dtype)
        cast_parameters(self.model, self.optimizers, self._dtype)
        self.model.to(device)
        self.share_weights()

    def _overwrites_weights(self) -> bool:
        """Whether `share_weights` is known to replace every shared parameter's values."""
        return type(self).share_weights is Strategy.share_weights

    # One step

    def autocast(self) -> AbstractContextManager[Any]:
        """The autocast that the model runs under."""
        dtype = AUTOCAST[self.precision]
        return torch.autocast(self.ctx.device.type, dtype) if dtype else contextlib.nullcontext()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model. Users may also call it directly, so training must not depend on this.

        Args:
            *args: Passed to the model.
            **kwargs: Passed to the model.
        """
        with self.autocast():
            return self.model(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Add one batch's gradient to those that were gathered since the last update.

        Args:
            loss: Already scaled to its share of this rank's window.
            last: Whether this batch ends the window, so that sharing may begin while the backward
                pass still runs. `share_gradients` then follows at once. Such a batch may have
                several backward passes.
        """
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def note_gradient(self, parameter: torch.Tensor) -> None:  # noqa: B027
        """Called within any backward pass, as soon as it has added to a parameter's `grad`.

        A strategy may begin to average that gradient here, if the pass is the window's last.

        Args:
            parameter: One of the model's. A pass may reach it several times.
        """

    @abstractmethod
    def share_gradients(self) -> None:
        """Make each gradient the mean of all ranks' gradients. Collective.

        It is called when a window's last backward pass has ended, and again if a further pass adds
        to the gradients before the update.

        A parameter that only some ranks used counts as zero on the others. One that no rank used
        must keep `grad` None, so that the optimizer passes over it, as it would in one process.
        """

    def share_buffers(self) -> None:
        """Give every rank the leader's buffers. Collective, before each update."""
        named = self._buffers.named() if self._shares_buffers else {}
        own = marks.ignored_by_ddp(self.model) if named else set()
        shared = [b for name, b in named.items() if name not in own and not dtensors.is_dtensor(b)]
        if shared:
            with self._lane.syncing("sharing buffers"):
                c10d_private.broadcast_coalesced(self._group.links.process_group, shared)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Clip the shared gradient, and step the optimizers.

        Args:
            skip_nonfinite: Leave the weights alone if the gradient is NaN or infinite. When it
                is false, nothing here should wait for the device.
        """
        if self.scaler:
            return self._update_with_scaler()
        measured = gradient_access.clip_gradients(self._gradients, self.clip_norm)
        applied = not skip_nonfinite or math.isfinite(measured.norm)
        if applied:
            for optimizer in self.optimizers:
                optimizer.step()
        return Update(applied, measured.norm, False, measured.first_nonfinite)

    def average_loss(self) -> torch.Tensor:
        """The mean of the ranks' `own_loss`, where None is zero. Collective, after `update`.

        This makes an all-reduce. A strategy can save that by sending the loss with its gradients.
        """
        own = torch.zeros((), device=self._group.device) if self.own_loss is None else self.own_loss
        mean: torch.Tensor = reduce(self._group, own, "mean", None, None, False, "engine.loss")
        return mean

    def stepping(self) -> AbstractContextManager[Any]:
        """The engine has the optimizers stepped while this is entered, also by a closure."""
        return contextlib.nullcontext()

    def has_gradients(self) -> bool:
        """Whether any backward pass has left gradients since the last `discard`."""
        return any(parameter.grad is not None for parameter in self._gradients.parameters())

    def discard(self) -> None:
        """Drop the gradients that were gathered. It must not communicate."""
        for parameter in self._gradients.parameters():
            parameter.grad = None

    # Weights and state

    def whole_weights(self) -> AbstractContextManager[Any]:
        """While this is entered, the model must be whole, and what is written to it must be kept.

        All ranks enter it together. Inside, each may call the model any number of times.
        """
        return contextlib.nullcontext()

    def share_weights(self) -> None:
        """Give every rank the leader's parameters and buffers. Collective, while they are whole."""
        buffers = shared_buffers(self.model) if self._shares_buffers else {}
        objects.sync_params(self._group, shared_parameters(self.model) | buffers, 0, None)

    def weights(self) -> dict[str, Any]:
        """The model's state under the names of the plain model, without copying it."""
        return named_state.model_state(self.model)

    def naming_weights(self) -> AbstractContextManager[Any]:
        """While this is entered, `state_dict()` may be called on the model for its names."""
        return contextlib.nullcontext()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite the model's state. Collective.

        Args:
            weights: Has the names and shapes of `weights()`.
        """
        named_state.load_model(self.model, weights)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each optimizer's state by parameter name, so that it fits any other strategy."""
        return [each.capture() for each in self._named_optimizers()]

    def check_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Raise `CheckpointError` unless `load_optimizer_states` can take them.

        Args:
            states: One for each optimizer, as `optimizer_states` of any strategy gave them.
        """
        for each, state in zip(self._named_optimizers(), states, strict=True):
            each.check(state)

    def load_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Overwrite the optimizers' state. Collective.

        Args:
            states: What `check_optimizer_states` has accepted.
        """
        for each, state in zip(self._named_optimizers(), states, strict=True):
            each.load(state)

    def _update_with_scaler(self) -> Update:
        """Update under fp16.

        The scaler would see only this rank's shards, and unscale in a pass of its own. So it gets
        one stand-in gradient: the norm, which shows it any rank's overflow, and a 1, which it turns
        into the inverse of its scale.
        """
        stand_in = torch.zeros(2, device=self._group.device)
        stepper = CombinedOptimizer(self.optimizers, [stand_in])

        def inverse_scale(norm: torch.Tensor) -> torch.Tensor:
            stand_in.grad = torch.stack([norm, torch.ones_like(norm)]).float()
            self.scaler.unscale_(stepper)
            return stand_in.grad[1]

        measured = gradient_access.clip_gradients(self._gradients, self.clip_norm, inverse_scale)
        if not measured.names:
            return Update(True, measured.norm)
        self.scaler.step(stepper)
        overflow = not stepper.has_stepped and self.scaler.get_scale() > 1
        self.scaler.update()
        return Update(stepper.has_stepped, measured.norm, overflow, measured.first_nonfinite)

    def _named_optimizers(self) -> list[NamedOptimizer]:
        names = named_state.parameter_names(self.model)
        return [NamedOptimizer.of(optimizer, names) for optimizer in self.optimizers]
