"""Reaching, measuring and clipping a model's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors, marks
from distctx._adapters.module_private import TensorCache
from distctx.collectives.group import Group
from distctx.training.model.arrivals import Arrivals

# Where a strategy keeps the gradients and the copies of its model's tensors.


class GradientAccess:
    """How the loop reaches a model's gradients. This one is for a model that every rank has whole.

    Attributes:
        is_scaled: Whether the gradients are multiplied by a loss scale until the update.
        is_shared_at_each_pass: Whether they have other ranks' in them from a window's first batch.
    """

    is_scaled = is_shared_at_each_pass = False

    def __init__(self, group: Group, model: nn.Module) -> None:
        self._group = group
        self._parameters = TensorCache(model, "parameters")

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters whose `grad` an optimizer reads. It is the same dict until they change."""
        return self._parameters.named()

    def parameters(self) -> list[nn.Parameter]:
        """The same, without their names."""
        return list(self.named_parameters().values())

    def report_to(self, arrivals: Arrivals) -> None:
        """From now on, tell `arrivals` of the gradients that it should not hook for itself."""

    def has_waiting_gradients(self) -> bool:
        """Whether a backward pass has left gradients that have not reached `parameters` yet."""
        return False

    def receivers(self) -> list[nn.Parameter]:
        """The tensors that a backward pass gives gradients to."""
        return self.parameters()

    def gradients(self) -> list[tuple[nn.Parameter, torch.Tensor]]:
        """Each parameter whose gradient the user's code can reach, with that gradient."""
        return [(p, gradient) for p in self.parameters() if (gradient := p.grad) is not None]

    def norms(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """The norm of each whole gradient, as one tensor on the device. It may be collective."""
        return autograd_private.norms(list(gradients))

    def replica_groups(self, tensor: torch.Tensor) -> Sequence[Any]:
        """The process groups along which other ranks hold this rank's part of `tensor` as well."""
        is_own = dtensors.is_dtensor(tensor) or marks.differs_by_rank(tensor)
        return [] if is_own else self.all_groups()

    def all_groups(self) -> Sequence[Any]:
        """A process group for each axis of the ranks that hold the model, if it has several."""
        return [self._group.links.process_group] if self._group.size > 1 else []

    def peer_groups(self) -> Sequence[Any]:
        """Those of `all_groups` whose ranks get the same batches, as under tensor parallelism."""
        return []


# Measuring, unscaling and clipping gradients that are whole or DTensors.


class Measured(NamedTuple):
    """The size of a model's gradient before it was clipped.

    Attributes:
        norm: That of the whole gradient, still on the device.
        norms: That of each parameter's.
        names: Those parameters' names.
    """

    norm: torch.Tensor
    norms: torch.Tensor
    names: Sequence[str]

    def first_nonfinite(self) -> str | None:
        """The first parameter whose gradient is NaN or infinite."""
        finite = self.norms.isfinite().tolist()
        return self.names[finite.index(False)] if False in finite else None


def clip_gradients(
    access: GradientAccess,
    clip_norm: float | None,
    inverse_scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Measured:
    """Measure the shared gradient, and unscale and clip it in one pass.

    Args:
        access: The model's gradients.
        clip_norm: The largest norm that the gradient may have, or None for any.
        inverse_scale: Under fp16, takes the scaled gradient's norm and returns 1 over the scale.
    """
    named = access.named_parameters().items()
    gradients = {name: gradient for name, p in named if (gradient := p.grad) is not None}
    if not gradients:
        return Measured(torch.zeros(()), torch.zeros(0), [])
    norms = access.norms(list(gradients.values()))
    norm, factor = torch.linalg.vector_norm(norms), None
    own = list(map(dtensors.local, gradients.values()))
    if inverse_scale:
        factor = inverse_scale(norm)
        norm = norm * factor
    if not norm.is_cpu and any(gradient.is_cpu for gradient in own):
        # The CPU updates offloaded parameters, so it must wait for the norm, but only this once.
        norm, factor = norm.cpu(), None if factor is None else factor.cpu()
    if clip_norm:
        shrinking = (clip_norm / (norm + 1e-6)).clamp(max=1.0)
        factor = shrinking if factor is None else shrinking * factor
    if factor is not None:
        autograd_private.scale_all(own, factor)
    return Measured(norm, norms, list(gradients))
