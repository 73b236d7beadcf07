"""`Strategy`: how one model's gradients, updates and state are shared among ranks."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private, dtensors
from distctx.training import named_state
from distctx.training.batch_norm import sync_over_group
from distctx.training.named_state import NamedOptimizer
from distctx.training.optimizers import CombinedOptimizer
from distctx.training.options import AUTOCAST, check_optimizers, check_trainable

if TYPE_CHECKING:
    from distctx.context import DistributedContext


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
    """

    scaler: Any = None
    schedulers: Sequence[Any] = ()
    accumulation_steps: int | None = None
    exposes_gradients = True
    #: Whether a window's gradient has the other ranks' in it from the first batch on.
    _shares_every_batch = False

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
        sync_over_group(ctx._open("prepare"), ctx._exit_hooks, model)
        self.setup()

    def setup(self) -> None:
        """Get the model and optimizers ready to train. The constructor ends with this."""
        check_optimizers(self.model, self.optimizers)
        check_trainable(self.model)
        self.model.to(self.ctx.device)
        self.share_weights()
        for optimizer in self.optimizers:
            if optimizer.state and self.ctx.device.type != "cpu":
                optimizer.load_state_dict(optimizer.state_dict())  # moves it after its parameters
        if self.precision == "fp16":
            self.scaler = torch.GradScaler(self.ctx.device.type)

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
                pass still runs. Such a batch may have several backward passes.
        """
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    @abstractmethod
    def share_gradients(self) -> None:
        """Make each gradient the mean of all ranks' gradients. Collective, before each update.

        A parameter that only some ranks used counts as zero on the others. One that no rank used
        must keep `grad` None, so that the optimizer passes over it, as it would in one process.
        """

    def share_buffers(self) -> None:
        """Give every rank the leader's buffers. Collective, before each update."""
        if buffers := list(self.model.buffers()):
            self.ctx.sync_params([buffer.data for buffer in buffers])

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Clip the shared gradient, and step the optimizers.

        Args:
            skip_nonfinite: Leave the weights alone if the gradient is NaN or infinite. When it
                is false, nothing here should wait for the device.
        """
        named = {name: p for name, p in self.model.named_parameters() if p.grad is not None}
        parameters: list[torch.Tensor] = list(named.values())
        if not parameters:
            return Update(True, torch.zeros(()))
        norms = self._norms(parameters)
        norm, names = torch.linalg.vector_norm(norms), list(named)
        factor, stepper = None, CombinedOptimizer(self.optimizers, [_carrier(norm)])
        if self.scaler:
            self.scaler.unscale_(stepper)
            norm, factor = stepper.param_groups[0]["params"][0].grad
        if self.clip_norm:
            clipping = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
            factor = clipping if factor is None else clipping * factor
        if factor is not None:
            _scale_gradients(parameters, factor)

        overflow = False
        if self.scaler:
            self.scaler.step(stepper)
            overflow = not stepper.has_stepped and self.scaler.get_scale() > 1
            self.scaler.update()
        elif not skip_nonfinite or norm.isfinite():
            stepper.step()
        return Update(stepper.has_stepped, norm, overflow, lambda: first_nonfinite(names, norms))

    def has_gradients(self) -> bool:
        """Whether any backward pass has left gradients since the last `discard`."""
        return any(parameter.grad is not None for parameter in self._parameters())

    def discard(self) -> None:
        """Drop the gradients that were gathered. It must not communicate."""
        for parameter in self.model.parameters():
            parameter.grad = None

    # Weights and state

    def whole_weights(self) -> AbstractContextManager[Any]:
        """While this is entered, the model must be whole, and what is written to it must be kept.

        All ranks enter it together. Inside, each may call the model any number of times.
        """
        return contextlib.nullcontext()

    def share_weights(self) -> None:
        """Give every rank the leader's parameters and buffers. Collective, while they are whole."""
        self.ctx.sync_params(self.model)

    def weights(self) -> dict[str, Any]:
        """The model's state under the names of the plain model, without copying it."""
        return named_state.model_state(self.model)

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

    def _parameters(self) -> Iterator[nn.Parameter]:
        """The parameters whose `grad` an optimizer reads."""
        return self.model.parameters()

    def _receivers(self) -> Iterator[nn.Parameter]:
        """The tensors that a backward pass gives gradients to."""
        return self.model.parameters()

    def _norms(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """The norm of each one's whole gradient."""
        return gradient_norms(parameters)

    def _named_optimizers(self) -> list[NamedOptimizer]:
        names = named_state.parameter_names(self.model)
        return [NamedOptimizer.of(optimizer, names) for optimizer in self.optimizers]


def gradient_norms(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm of each one's gradient, as one tensor on their device."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    return autograd_private.norms([g.coalesce().values() if g.is_sparse else g for g in gradients])


def _carrier(norm: torch.Tensor) -> torch.Tensor:
    """A stand-in parameter whose gradient is `norm` and 1, for a loss scaler to unscale."""
    carrier = norm.new_zeros(2, dtype=torch.float32)
    carrier.grad = torch.stack([norm, torch.ones_like(norm)]).float()
    return carrier


def first_nonfinite(names: Sequence[str], norms: torch.Tensor) -> str | None:
    """The name that belongs to the first norm that is NaN or infinite."""
    finite = norms.isfinite().tolist()
    return names[finite.index(False)] if False in finite else None


def _scale_gradients(parameters: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    gradients = [dtensors.local(p.grad) for p in parameters if p.grad is not None]
    if any(gradient.device != factor.device for gradient in gradients):
        factor = factor.cpu()  # some are offloaded, and one number on the CPU suits any device
    autograd_private.scale_all([g for g in gradients if not g.is_sparse], factor)
    for gradient in gradients:
        if gradient.is_sparse:
            gradient.mul_(factor)
