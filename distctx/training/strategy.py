"""`Strategy`, and what it needs of the block that it is made in."""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private, c10d_private, dtensors, marks, opaque
from distctx._adapters.module_private import TensorCache
from distctx._internal.patches import ExitHooks
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.lane import Lane
from distctx.collectives.reduce import reduce
from distctx.errors import UsageError
from distctx.training.layout import Layout
from distctx.training.model.arrivals import Arrivals, Pairs
from distctx.training.model.batch_norm import sync_over_group
from distctx.training.model.holders import Holders
from distctx.training.model.replacement import cast_parameters, leave_unread, move_state
from distctx.training.options import (
    AUTOCAST,
    DDP_TUNING,
    CombinedOptimizer,
    check_optimizers,
    check_trainable,
    parameters_of,
)
from distctx.training.state import named_state
from distctx.training.state.named_state import NamedOptimizer

if TYPE_CHECKING:
    from distctx.context import DistributedContext

T = TypeVar("T")


# What an engine and its strategy need of the block that they were made in.


@attrs.frozen
class Scope:
    """The one internal object that `prepare` hands down, so that nothing reaches into a context.

    Attributes:
        group: The ranks that train together.
        exit_hooks: What is undone when the block ends.
        engines: The rank's `Engines`, which all of its contexts share.
        group_of: Gives the group of some ranks of the job. They call it together the first time.
        new_mesh: Makes a `DeviceMesh` from a tensor of the group's ranks and the names of its axes.
        export: Writes a model's weights to a folder. See `distctx.export.collective.export`.
        ranks_on_node: How many ranks of the job share this host's memory.
    """

    group: Group
    exit_hooks: ExitHooks
    engines: Any
    group_of: Callable[[Iterable[int]], Group]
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


#: What a loop may do with its gradients, and a strategy may be unable to follow.
Action = Literal[
    "plain backward", "edit", "closure", "zero_grad", "partial zero_grad", "other optimizer", "keep"
]
_NOT_SCALED = (
    "under fp16 the gradients are scaled, so a plain backward pass or an edit of them would be off "
    "by the loss scale. Call engine.backward(loss) in place of loss.backward(). To clip, give "
    "prepare clip_norm=."
)
_NOT_PARTLY = (
    "zero_grad() cannot drop the gradients of just one optimizer under ZeRO or fp16. Call "
    "engine.discard(), or use backend='torch' and another precision."
)
_REFUSED_IN_SHARDS: dict[Action, str] = {
    "plain backward": "step() has no gradients to apply, because this backend keeps them in "
    "shards, which a plain backward pass alone does not reach. Call engine.backward(loss) in place "
    "of loss.backward().",
    "closure": "optimizer.step(closure) needs whole gradients, which this backend does not have. "
    "Use backend='torch'.",
    "zero_grad": "torch's own zero_grad() does not reach gradients that are in shards.",
    "partial zero_grad": _NOT_PARTLY,
    "other optimizer": "an optimizer that prepare was not given cannot train a prepared model, "
    "because this backend shares only the gradients of its own optimizers. Give prepare all of "
    "the model's optimizers, as a list.",
}
_REFUSED_WHEN_SCALED: dict[Action, str] = {
    "plain backward": _NOT_SCALED,
    "edit": _NOT_SCALED,
    "closure": "optimizer.step(closure) cannot be made under fp16, which may have to skip it. Use "
    "precision='bf16'.",
    "partial zero_grad": _NOT_PARTLY,
    "keep": "outside_gradients='keep' cannot work under fp16, where each engine has its own loss "
    "scale. Use precision='bf16', or put both models in one engine.",
}


class Strategy(ABC):
    """How one model's gradients, updates and state are shared among ranks.

    The engine keeps count of windows, checks the user's loop, and calls these methods at the
    right moments. The defaults suit a model of which every rank holds all the weights, so such a
    strategy only needs `share_gradients`. Name the class as a `Backend`'s `strategy`.

    All ranks construct it together. It moves the model to the device, and gives every rank the
    leader's weights. A subclass takes any options of its own as further keyword arguments.

    Args:
        ctx: The ranks that train the model on different batches.
        model: The model, as `prepare` got it.
        optimizers: One or more, over the model's parameters.
        precision: "fp32", "bf16" or "fp16".
        clip_norm: The largest norm that a gradient may have, or None for any.
        dtype: What to cast the parameters to, or None.
        broadcast_buffers: Whether every rank gets the leader's buffers at each update.
        **tuning: Options that only tune DDP, and that a script need not drop for another backend.

    Attributes:
        layout: What `make_layout` has returned.
        holders: The engine's means of acting on that layout.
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
    #: The mean of `own_loss` over the ranks, once it has come with another reduction.
    _mean_loss: torch.Tensor | None = None
    #: Whether the loss is scaled even though there is no `scaler`.
    _has_fixed_scale = False
    #: How the error for an unknown option ends.
    _about_options = "for this strategy."

    def __init__(
        self,
        ctx: DistributedContext,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        precision: str = "fp32",
        clip_norm: float | None = None,
        dtype: torch.dtype | None = None,
        broadcast_buffers: bool = True,
        **tuning: Any,
    ) -> None:
        if unknown := tuning.keys() - DDP_TUNING:
            raise UsageError(f"prepare has no option {min(unknown)}= {self._about_options}")
        self._dtype, self._shares_buffers = dtype, broadcast_buffers
        self.ctx = ctx
        self.model = model
        self.optimizers = optimizers
        self.precision = precision
        self.clip_norm = clip_norm
        self._scope = scope = ctx._scope("prepare")
        self._group, self._patches = scope.group, scope.exit_hooks.new_patches()
        self._lane = Lane.open(scope.group, "prepare()")
        self.layout = self.make_layout()
        self.holders = Holders(self.layout, scope.group_of)
        self._move_quantized_layers()
        self._named, self._buffers = TensorCache(model, "parameters"), TensorCache(model, "buffers")
        sync_over_group(scope.group, self._patches, model)
        self.setup()
        self.holders.survey(model, self.weights)

    def make_layout(self) -> Layout:
        """Say which ranks hold each parameter. It is called once, before `setup`."""
        return Layout(self.ctx, self.model)

    def setup(self) -> None:
        """Get the model and optimizers ready to train. The constructor ends with this."""
        check_optimizers(self.model, self.optimizers)
        if not self.holders.has_stages:
            check_trainable(self.model)
        self._take_leaders_model()
        move_state(self.optimizers)
        if self.precision == "fp16":
            self.scaler = torch.GradScaler(self.ctx.device.type)

    @collective
    def _move_quantized_layers(self) -> None:
        """Move the layers that have opaque parameters, and refuse any that differ by rank.

        Only such a layer's own `to` knows of the scales and tables that go with its weights. Nor
        could those be given the leader's values, so ranks must have built or loaded the same.
        """
        described = {}
        for prefix, module in opaque.modules_with_opaque(self.model).items():
            named = dict(module.named_parameters())
            if not any(p.is_meta or marks.is_partitioned(p) for p in named.values()):
                state = module.to(self.ctx.device).state_dict()
                if self.layout.own.isdisjoint(f"{prefix}.{name}" for name in named):
                    others = state.keys() - named.keys() - dict(module.named_buffers()).keys()
                    described[prefix] = objects.fingerprint({key: state[key] for key in others})
        if described:
            with Call(self._group, "prepare() of a quantized model") as call:
                every = call.exchange(set(described.items()), set.union)
            if differing := [name for name, text in every if described.get(name) != text]:
                raise UsageError(
                    f"the quantized layer {min(differing)} differs between the ranks, and only a "
                    "part of it can be copied from the leader. Load the same weights on every "
                    "rank, or call ctx.seed before you build the model."
                )

    def _take_leaders_model(self) -> None:
        """Cast the model, move it to the device, and give it the leader's weights. Collective."""
        device = self.ctx.device
        if self._group.rank != 0 and self._overwrites_weights():
            leave_unread(self._replicated(self._named.named()).values(), device, self._dtype)
        cast_parameters(self.model, self.optimizers, self._dtype)
        self.model.to(device)
        self.share_weights()

    def _replicated(self, named: Mapping[str, T]) -> dict[str, T]:
        """Those of the model's tensors of which all ranks of `ctx` have the same values."""
        replicas = {name: self.layout.replicated_over(name, each) for name, each in named.items()}
        enough = {each for each in set(replicas.values()) if set(each) >= set(self._group.members)}
        own = self.layout.own  # which the replicas do not show if `ctx` has just one rank
        return {n: each for n, each in named.items() if replicas[n] in enough and n not in own}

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

        Leave out the parameters that `layout` does not replicate over the ranks of `ctx`. One that
        only some ranks used counts as zero on the others. One that no rank used must keep `grad`
        None, so that the optimizer passes over it, as it would in one process.
        """

    def share_buffers(self) -> None:
        """Give every rank the leader's buffers. Collective, before each update."""
        named = self._replicated(self._buffers.named()) if self._shares_buffers else {}
        if shared := [buffer for buffer in named.values() if not dtensors.is_dtensor(buffer)]:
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
        update = self.clip_gradients(skip_nonfinite=skip_nonfinite)
        for optimizer in self.optimizers if update.applied else ():
            optimizer.step()
        return update

    def clip_gradients(
        self,
        *,
        skip_nonfinite: bool,
        inverse_scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> Update:
        """Measure the averaged gradient, and unscale and clip it in one pass. Collective.

        Args:
            skip_nonfinite: As for `update`.
            inverse_scale: Under fp16, is given the scaled norm, and returns 1 over the scale.

        Returns:
            What the update will have done, once the optimizers are stepped if it is `applied`.
        """
        named = {name: p for name, p in self._named.named().items() if p.grad is not None}
        if not (named or self.holders.is_divided):
            return Update(True, torch.zeros(()))
        own, factor = [dtensors.local(parameter.grad) for parameter in named.values()], None
        norms = autograd_private.norms(own) if own else torch.zeros(0, device=self._group.device)
        norm, mean_loss = self.holders.total_norm(named, norms, self.own_loss)
        self._mean_loss = self._mean_loss if mean_loss is None else mean_loss
        if inverse_scale:
            factor = inverse_scale(norm)
            norm = norm * factor
        if not norm.is_cpu and any(gradient.is_cpu for gradient in own):
            # The CPU updates offloaded parameters, so it must wait for the norm, but only once.
            norm, factor = norm.cpu(), None if factor is None else factor.cpu()
        if self.clip_norm:
            shrinking = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
            factor = shrinking if factor is None else shrinking * factor
        if factor is not None:
            autograd_private.scale_all(own, factor)
        culprit = functools.partial(_first_nonfinite, list(named), norms)
        return Update(not skip_nonfinite or math.isfinite(norm), norm, False, culprit)

    def average_loss(self) -> torch.Tensor:
        """The mean of the ranks' `own_loss`, where None is zero. Collective, after `update`.

        This makes an all-reduce, unless the loss has travelled with the gradients or their norm.
        """
        mean, self._mean_loss = self._mean_loss, None
        if mean is None:
            device = self._group.device
            own = torch.zeros((), device=device) if self.own_loss is None else self.own_loss
            mean = reduce(self._group, own, "mean", None, None, False, "engine.loss")
        return mean

    def stepping(self) -> AbstractContextManager[Any]:
        """The engine has the optimizers stepped while this is entered, also by a closure."""
        return contextlib.nullcontext()

    def discard(self) -> None:
        """Drop the gradients that were gathered. It must not communicate."""
        for parameter in self.parameters():
            parameter.grad = None

    # What the engine asks, to check the user's loop

    def refusal(self, action: Action) -> str | None:
        """Why the loop may not do something with these gradients, or None if it may.

        Args:
            action: "plain backward" is a batch whose only pass is `loss.backward()`, and "edit" is
                a change of `grad` before the update. "closure" is `optimizer.step(closure)`.
                "zero_grad" is torch's own, without which the engine calls `discard`, and "partial
                zero_grad" is that of one of several optimizers. "other optimizer" is the step of
                one that `prepare` was not given, and "keep" is `outside_gradients="keep"`.
        """
        if not self.exposes_gradients and action in _REFUSED_IN_SHARDS:
            return _REFUSED_IN_SHARDS[action]
        return _REFUSED_WHEN_SCALED.get(action) if self.scaler or self._has_fixed_scale else None

    def has_gradients(self) -> bool:
        """Whether any backward pass has left gradients for the optimizers since `discard`."""
        return any(parameter.grad is not None for parameter in parameters_of(self.optimizers))

    def parameters(self) -> list[nn.Parameter]:
        """The model's parameters, as optimizers hold them. Do not change the list."""
        return self._named.listed()

    def receivers(self) -> list[nn.Parameter]:
        """The tensors that a backward pass gives gradients to, which may stand in for those."""
        return self.parameters()

    def gradients(self) -> Pairs:
        """Each parameter whose gradient the user's code can reach, with that gradient."""
        return [(p, gradient) for p in self.parameters() if (gradient := p.grad) is not None]

    def local_gradients(self) -> Pairs:
        """Those of `gradients` that are only this rank's until `share_gradients` is called."""
        return self.gradients()

    def report_gradients(self, record: Arrivals) -> Sequence[torch.Tensor]:
        """Return the parameters that must have no hook. By default there are none.

        Args:
            record: Call its `note(parameter)` whenever one of those has got a gradient.
        """
        return ()

    # Weights and state

    def whole_weights(self) -> AbstractContextManager[Any]:
        """While this is entered, the model must be whole, and what is written to it must be kept.

        All ranks enter it together. Inside, each may call the model any number of times.
        """
        return contextlib.nullcontext()

    def share_weights(self) -> None:
        """Give every copy of a tensor the first rank's values. Collective, while they are whole."""
        buffers = self._buffers.named() if self._shares_buffers else {}
        self.holders.share(self._named.named() | buffers)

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

        update = self.clip_gradients(skip_nonfinite=False, inverse_scale=inverse_scale)
        if stand_in.grad is None:  # there are no gradients
            return update
        self.scaler.step(stepper)
        overflow = not stepper.has_stepped and self.scaler.get_scale() > 1
        self.scaler.update()
        return attrs.evolve(update, applied=stepper.has_stepped, overflow=overflow)

    def _named_optimizers(self) -> list[NamedOptimizer]:
        names = named_state.parameter_names(self.model)
        return [NamedOptimizer.of(optimizer, names) for optimizer in self.optimizers]


def _first_nonfinite(names: Sequence[str], norms: torch.Tensor) -> str | None:
    finite = norms.isfinite().tolist()
    return names[finite.index(False)] if False in finite else None
