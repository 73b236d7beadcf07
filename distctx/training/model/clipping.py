"""Measuring, unscaling and clipping gradients that are whole or DTensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from distctx._adapters import autograd_private, dtensors
from distctx.training.model.gradient_access import GradientAccess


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


def clip(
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
