"""Watching or changing the gradients that arrive at parameters, for one backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def _registered(
    parameters: Iterable[torch.Tensor], register: Callable[[torch.Tensor], Any]
) -> Iterator[None]:
    handles = [register(parameter) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def zeroing(parameters: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Each gradient arrives as zeros. Multiplying the loss by 0 would let NaN through."""
    return _registered(parameters, lambda p: p.register_hook(_zeros))


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def noticing(
    parameters: Iterable[torch.Tensor], notice: Callable[[torch.Tensor], None]
) -> contextlib.AbstractContextManager[None]:
    """Call `notice` with each parameter that gets a gradient."""
    return _registered(parameters, lambda p: p.register_post_accumulate_grad_hook(notice))


@contextlib.contextmanager
def blocking(parameters: Iterable[torch.Tensor], notice: Callable[[], None]) -> Iterator[None]:
    """No gradient reaches these parameters; `notice` is called for each that would have.

    Freezing them would do the same, but would change what activation checkpointing recomputes.
    """
    nodes = []

    def block(gradients: Any) -> Any:
        notice()
        return (None,)

    def register(parameter: torch.Tensor) -> Any:
        nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)  # keeps it alive
        return nodes[-1].register_prehook(block)

    with _registered(parameters, register):
        yield


@contextlib.contextmanager
def unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let frozen parameters require gradients for a moment, as hooking or reaching one needs."""
    frozen = [p for p in parameters if not p.requires_grad]
    frozen = [p for p in frozen if p.is_floating_point() or p.is_complex()]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
