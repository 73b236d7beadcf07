"""Finding the values that show a ruined model, so that its checkpoint replaces no good one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch


class Watched(NamedTuple):
    """A parameter or buffer, or a part of one.

    Attributes:
        name: What a warning calls it.
        values: What is saved of it.
        is_trained: If not, it may be an attention mask, whose infinities are meant.
    """

    name: str
    values: torch.Tensor
    is_trained: bool


def first_not_finite(tensors: Iterable[Watched]) -> str | None:
    """The name of the first that holds NaN, or that is trained and holds infinity."""
    for name, tensor, is_trained in tensors:
        if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
            continue
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        if not values.is_floating_point():
            continue
        values = values.float() if values.element_size() == 1 else values
        if values.sum().isfinite():  # the quickest look, which a large sum can fail by overflowing
            continue
        extremes = torch.stack([values.amin(), values.amax()])
        if extremes.isnan().any() or (is_trained and extremes.isinf().any()):
            return name
    return None
