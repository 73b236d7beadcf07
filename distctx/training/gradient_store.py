"""Keeping gradients for as long as a loop expects them, and no longer."""

from __future__ import annotations

import torch

from distctx.training.optimizers import parameters_of
from distctx.training.strategy import Strategy


class GradientStore:
    """Looks after a strategy's gradients between two calls of the engine."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._held: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._left_for_others: list[torch.Tensor] = []

    def hold(self) -> None:
        """In the middle of a window, keep them safe from a stray `parameter.grad = None`."""
        parameters = self._strategy.model.parameters()
        self._held = [(p, p.grad) for p in parameters if p.grad is not None]

    def before_backward(self) -> None:
        """Put back any held gradient that was taken away, and drop those of the last update."""
        for parameter, gradient in self._held:
            if parameter.grad is None:
                parameter.grad = gradient
        for parameter in self._left_for_others:
            parameter.grad = None
        self._held, self._left_for_others = [], []

    def after_update(self) -> None:
        """Drop the gradients, but for those that an optimizer outside the engine may still want."""
        strategy, kept = self._strategy, []
        if strategy.exposes_gradients:
            optimized = set(map(id, parameters_of(strategy.optimizers)))
            others = (p for p in strategy.model.parameters() if id(p) not in optimized)
            kept = [(p, p.grad) for p in others if p.grad is not None]
        self.drop()
        for parameter, gradient in kept:
            parameter.grad = gradient
            self._left_for_others.append(parameter)

    def drop(self) -> None:
        """Drop them all."""
        self._held, self._left_for_others = [], []
        if self._strategy.ctx.is_active:
            self._strategy.discard()
