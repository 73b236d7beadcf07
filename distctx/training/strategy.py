"""`Strategy`: how one model's gradients, updates and state are synchronized across ranks."""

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


@attrs.frozen
class Scope:
    """What an engine and its strategy need from the open `with` block.

    `prepare` hands this object down, so that no code here has to reach into a context.

    Attributes:
        group: The ranks that train together.
        exit_hooks: Undoes changes when the `with` block ends.
        engines: This rank's `Engines`, which all of its contexts share.
        group_of: Returns the group of the given ranks of the job. The first call for a set of ranks
            is collective among them.
        new_mesh: Makes a `DeviceMesh` from a tensor of the group's ranks and the names of its axes.
        export: Writes a model's weights to a folder. See `distctx.export.collective.export`.
        ranks_on_node: The number of ranks of the job that share this host's memory.
    """

    group: Group
    exit_hooks: ExitHooks
    engines: Any
    group_of: Callable[[Iterable[int]], Group]
    new_mesh: Callable[[torch.Tensor, tuple[str, ...]], Any]
    export: Callable[..., None]
    ranks_on_node: int


@attrs.frozen
class Update:
    """The result of `Strategy.update`. It must be the same on every rank.

    Attributes:
        applied: False if the weights were left unchanged, because the gradient was not finite.
        norm: The norm of the full gradient before clipping. It may still be on the device.
        overflow: Whether an fp16 loss scaler has skipped the update, and has lowered its scale.
        find_culprit: Returns the name of a parameter whose gradient is not finite, or None. The
            engine calls it only to report an update that was not finite.
    """

    applied: bool
    norm: torch.Tensor | None
    overflow: bool = False
    find_culprit: Callable[[], str | None] | None = None


#: What a loop may do with its gradients that some strategies cannot support.
Action = Literal[
    "plain backward", "edit", "closure", "zero_grad", "partial zero_grad", "other optimizer", "keep"
]
_NOT_SCALED = (
    "under fp16 the gradients are scaled, so a plain loss.backward() or an edit of the gradients "
    "would be off by the loss scale. Call engine.backward(loss) in place of loss.backward(). To "
    "clip, give prepare clip_norm=."
)
_NOT_PARTLY = (
    "zero_grad() cannot drop the gradients of just one optimizer under ZeRO or fp16. Call "
    "engine.discard(), or use backend='torch' and another precision."
)
_REFUSED_IN_SHARDS: dict[Action, str] = {
    "plain backward": (
        "step() has no gradients to apply. This backend keeps its gradients in shards, which a "
        "plain loss.backward() does not fill by itself. Call engine.backward(loss) in place of "
        "loss.backward()."
    ),
    "closure": (
        "optimizer.step(closure) needs full gradients, but this backend keeps only a shard of "
        "them on each rank. Use backend='torch'."
    ),
    "zero_grad": "torch's own zero_grad() does not reach gradients that are in shards.",
    "partial zero_grad": _NOT_PARTLY,
    "other optimizer": "an optimizer that prepare was not given cannot train a prepared model, "
    "because this backend shares only the gradients of its own optimizers. Give prepare all of "
    "the model's optimizers, as a list.",
}
_REFUSED_WHEN_SCALED: dict[Action, str] = {
    "plain backward": _NOT_SCALED,
    "edit": _NOT_SCALED,
    "closure": (
        "optimizer.step(closure) cannot be made under fp16, because the loss scaler may have to "
        "skip the step. Use precision='bf16'."
    ),
    "partial zero_grad": _NOT_PARTLY,
    "keep": "outside_gradients='keep' cannot work under fp16, where each engine has its own loss "
    "scale. Use precision='bf16', or put both models in one engine.",
}


class Strategy(ABC):
    """Defines how one model's gradients, updates and state are synchronized across ranks.

    The engine counts accumulation windows, checks the user's loop, and calls the methods of its
    strategy at the right moments. The default methods suit a model whose full weights are on every
    rank, so a strategy for such a model only has to define `share_gradients`. To use your subclass,
    make it the `strategy` attribute of a `Backend`.

    All ranks construct the strategy together. The constructor moves the model to the device, and
    broadcasts the leader's weights. If your subclass has options of its own, accept them as further
    keyword arguments, and users can pass them to `prepare`.

    Args:
        ctx: The data-parallel ranks, which train the model on different batches.
        model: The model that was passed to `prepare`.
        optimizers: One or more optimizers over the model's parameters.
        precision: "fp32", "bf16" or "fp16". The last two mean autocast, and "fp16" also scales the
            loss.
        clip_norm: The norm to which gradients are clipped, or None for no clipping.
        dtype: The dtype to cast the parameters to, or None to keep theirs.
        broadcast_buffers: Whether every rank gets the leader's buffers at each update.
        **tuning: Options that only tune DDP, such as `bucket_cap_mb`. They are accepted and
            ignored, so that a script can keep them under another backend. Any other option is an
            error.

    Attributes:
        layout: The `Layout` that `make_layout` has returned.
        holders: Runs the collectives that depend on the layout, such as the gradient norm's.
        scaler: The loss scaler under fp16, and else None. Checkpoints hold its `state_dict`.
        schedulers: Schedulers that the strategy has made itself. The engine steps them if `prepare`
            was given none.
        accumulation_steps: The number of batches that every accumulation window must have, or None
            if the strategy allows any.
        exposes_gradients: Whether each parameter's `grad` holds its full gradient after
            `share_gradients`. Set it to False if the gradients are kept elsewhere, as under ZeRO.
        own_loss: This rank's weighted loss over the current window so far, in fp32 on the device.
            The engine sets it before each of its backward passes, and it is None before the first.
    """

    scaler: Any = None
    schedulers: Sequence[Any] = ()
    accumulation_steps: int | None = None
    exposes_gradients = True
    own_loss: torch.Tensor | None = None
    #: The average of `own_loss` over the ranks, if another reduction has already computed it.
    _mean_loss: torch.Tensor | None = None
    #: Whether the loss is scaled even though there is no `scaler`.
    _has_fixed_scale = False
    #: The end of the error message for an unknown option.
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
        """Return the `Layout` of which ranks hold each parameter. Called once, before `setup`."""
        return Layout(self.ctx, self.model)

    def setup(self) -> None:
        """Get the model and the optimizers ready to train. The constructor calls it once."""
        check_optimizers(self.model, self.optimizers)
        if not self.holders.has_stages:
            check_trainable(self.model)
        self._take_leaders_model()
        move_state(self.optimizers)
        if self.precision == "fp16":
            self.scaler = torch.GradScaler(self.ctx.device.type)

    @collective
    def _move_quantized_layers(self) -> None:
        """Move quantized layers to the device, and raise if one differs between the ranks.

        Only such a layer's own `to` method knows about the scales and tables that go with its
        weights. Those cannot be broadcast from the leader either, so every rank must have built or
        loaded the same layer.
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
        """Cast the model, move it to the device, and broadcast the leader's weights. Collective."""
        device = self.ctx.device
        if self._group.rank != 0 and self._overwrites_weights():
            leave_unread(self._replicated(self._named.named()).values(), device, self._dtype)
        cast_parameters(self.model, self.optimizers, self._dtype)
        self.model.to(device)
        self.share_weights()

    def _replicated(self, named: Mapping[str, T]) -> dict[str, T]:
        """The tensors in `named` that are replicated on all ranks of `ctx`."""
        replicas = {name: self.layout.replicated_over(name, each) for name, each in named.items()}
        enough = {each for each in set(replicas.values()) if set(each) >= set(self._group.members)}
        own = self.layout.own  # if `ctx` has just one rank, these look replicated too
        return {n: each for n, each in named.items() if replicas[n] in enough and n not in own}

    def _overwrites_weights(self) -> bool:
        """Whether `share_weights` is known to overwrite every replicated parameter."""
        return type(self).share_weights is Strategy.share_weights

    # One step

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context that the model runs under."""
        dtype = AUTOCAST[self.precision]
        return torch.autocast(self.ctx.device.type, dtype) if dtype else contextlib.nullcontext()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model under autocast, as `engine(x)` does.

        Users may also call the model directly, so training must not depend on this method.

        Args:
            *args: Passed to the model.
            **kwargs: Passed to the model.
        """
        with self.autocast():
            return self.model(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Run one batch's backward pass, adding to the gradients since the last update.

        Args:
            loss: The batch's loss, already multiplied by the batch's weight in the accumulation
                window.
            last: Whether this batch is the last of the window. If so, you may begin to average
                gradients while the backward pass still runs, and the engine calls `share_gradients`
                straight afterwards. Note that the last batch may have several backward passes.
        """
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def note_gradient(self, parameter: torch.Tensor) -> None:  # noqa: B027
        """Called during any backward pass, as soon as it has added to a parameter's `grad`.

        If this is the last backward pass of the window, you may begin to average that gradient
        here. The default does nothing.

        Args:
            parameter: One of the model's parameters. A backward pass may reach it several times.
        """

    @abstractmethod
    def share_gradients(self) -> None:
        """Replace each gradient with its average over the ranks. Collective.

        The engine calls it when the last backward pass of an accumulation window has ended, and
        again if a further pass adds to the gradients before the update.

        Leave out the parameters that `layout` does not replicate over the ranks of `ctx`. If only
        some ranks have used a parameter, its gradient counts as zero on the others. If no rank has
        used it, its `grad` must stay None, so that the optimizer skips it as it would in a single
        process.
        """

    def share_buffers(self) -> None:
        """Broadcast the leader's buffers to every rank, before each update. Collective."""
        named = self._replicated(self._buffers.named()) if self._shares_buffers else {}
        if shared := [buffer for buffer in named.values() if not dtensors.is_dtensor(buffer)]:
            with self._lane.syncing("sharing buffers"):
                c10d_private.broadcast_coalesced(self._group.links.process_group, shared)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Clip the averaged gradients, and step the optimizers.

        Args:
            skip_nonfinite: Whether to leave the weights unchanged if the gradient is NaN or
                infinite. If it is False, avoid anything that waits for the device.

        Returns:
            Whether the update was applied, and the gradient's norm.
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
        """Compute the norm of the averaged gradients, and unscale and clip them. Collective.

        Args:
            skip_nonfinite: Whether a gradient that is NaN or infinite should give a result with
                `applied=False`. Finding that out waits for the device.
            inverse_scale: Under fp16, a function that takes the norm of the scaled gradients, and
                returns 1 divided by the loss scale.

        Returns:
            The result for `update`. The caller must step the optimizers if its `applied` is true.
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
        """Return the average of `own_loss` over the ranks. Collective, and called after `update`.

        A rank whose `own_loss` is None counts as zero. This takes an all-reduce of its own, unless
        the loss has already been reduced together with the gradients or with their norm.
        """
        mean, self._mean_loss = self._mean_loss, None
        if mean is None:
            device = self._group.device
            own = torch.zeros((), device=device) if self.own_loss is None else self.own_loss
            mean = reduce(self._group, own, "mean", None, None, False, "engine.loss")
        return mean

    def stepping(self) -> AbstractContextManager[Any]:
        """Return a context that the engine enters around `update` and `optimizer.step(closure)`."""
        return contextlib.nullcontext()

    def discard(self) -> None:
        """Drop the accumulated gradients. This must not communicate with other ranks."""
        for parameter in self.parameters():
            parameter.grad = None

    # What the engine asks, to check the user's loop

    def refusal(self, action: Action) -> str | None:
        """Return the error message for an action that this strategy cannot support, or None.

        Args:
            action: What the user's loop is doing. "plain backward" is a batch whose only backward
                pass is `loss.backward()`. "edit" is a change to `grad` before the update. "closure"
                is `optimizer.step(closure)`. "zero_grad" is torch's own `zero_grad()`; if you
                refuse it and "partial zero_grad", the engine calls `discard` in its place. "partial
                zero_grad" is `zero_grad()` on one of several optimizers. "other optimizer" is the
                `step()` of an optimizer that `prepare` was not given. "keep" is the option
                `outside_gradients="keep"`.
        """
        if not self.exposes_gradients and action in _REFUSED_IN_SHARDS:
            return _REFUSED_IN_SHARDS[action]
        return _REFUSED_WHEN_SCALED.get(action) if self.scaler or self._has_fixed_scale else None

    def has_gradients(self) -> bool:
        """Whether a backward pass has left gradients for the optimizers since `discard`."""
        return any(parameter.grad is not None for parameter in parameters_of(self.optimizers))

    def parameters(self) -> list[nn.Parameter]:
        """Return the model's parameters, as the optimizers hold them. Do not modify the list."""
        return self._named.listed()

    def receivers(self) -> list[nn.Parameter]:
        """Return the tensors into which a backward pass accumulates gradients.

        By default these are the `parameters`. Under FSDP they are the unsharded copies of them.
        """
        return self.parameters()

    def gradients(self) -> Pairs:
        """Return a `(parameter, gradient)` pair for each gradient that user code can reach."""
        return [(p, gradient) for p in self.parameters() if (gradient := p.grad) is not None]

    def local_gradients(self) -> Pairs:
        """Return the pairs of `gradients` that stay local to this rank until `share_gradients`."""
        return self.gradients()

    def report_gradients(self, record: Arrivals) -> Sequence[torch.Tensor]:
        """Return the parameters on which the engine must not register its gradient hook.

        By default there are none. For any that you return, you must report the gradients yourself.

        Args:
            record: Call `record.note(parameter)` whenever such a parameter has received a gradient.
        """
        return ()

    # Weights and state

    def whole_weights(self) -> AbstractContextManager[Any]:
        """Return a context inside which the model has its full, unsharded weights.

        All ranks enter it together. Inside, each rank may call the model any number of times.
        Whatever is written to the weights there must be kept when the context exits.
        """
        return contextlib.nullcontext()

    def share_weights(self) -> None:
        """Broadcast each replicated tensor from the first rank that holds it. Collective.

        It is called during `setup`, and inside `whole_weights` at the end of `engine.editing()`.
        """
        buffers = self._buffers.named() if self._shares_buffers else {}
        self.holders.share(self._named.named() | buffers)

    def weights(self) -> dict[str, Any]:
        """Return the state dict under the names of the unwrapped model, without copying tensors."""
        return named_state.model_state(self.model)

    def naming_weights(self) -> AbstractContextManager[Any]:
        """Return a context inside which the model's `state_dict()` may be called for its keys."""
        return contextlib.nullcontext()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load a state dict into the model. Collective.

        Args:
            weights: A state dict with the same names and shapes as the result of `weights()`.
        """
        named_state.load_model(self.model, weights)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Return each optimizer's state by parameter name, so that any strategy can load it."""
        return [each.capture() for each in self._named_optimizers()]

    def check_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Raise `CheckpointError` unless `load_optimizer_states` can load these states.

        Args:
            states: One state for each optimizer, from the `optimizer_states` of any strategy.
        """
        for each, state in zip(self._named_optimizers(), states, strict=True):
            each.check(state)

    def load_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Load a saved state into each optimizer. Collective.

        Args:
            states: The states that `check_optimizer_states` has accepted.
        """
        for each, state in zip(self._named_optimizers(), states, strict=True):
            each.load(state)

    def _update_with_scaler(self) -> Update:
        """Update under fp16.

        Given the real gradients, the scaler would see only this rank's shards, and would unscale
        them separately from the clipping. So it gets one stand-in gradient of two elements. The
        first is the norm, which shows the scaler an overflow on any rank. The second is a 1, which
        unscaling turns into the inverse of the scale.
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
