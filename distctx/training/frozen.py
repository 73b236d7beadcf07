"""Models that are prepared without an optimizer, such as a reference model or a teacher."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import nn

from distctx.errors import UsageError
from distctx.training.options import parameters_of
from distctx.training.strategy import Scope, Strategy

#: The attribute that marks a parameter which `freeze` has frozen.
_MARK = "_distctx_frozen"
_OWN_COPY = (
    "Give the frozen model parameters of its own, by making it with copy.deepcopy before any "
    "prepare."
)


class FrozenStrategy(Strategy):
    """The strategy for a model that is not trained, and whose full weights are on every rank."""

    _about_options = "for a model with no optimizer."

    def setup(self) -> None:
        """Move the model to the device, and broadcast the leader's weights."""
        self._take_leaders_model()

    def share_gradients(self) -> None:
        """Do nothing, because a frozen model has no gradients."""


def freeze(scope: Scope, model: nn.Module, scheduler: Any) -> None:
    """Turn off `requires_grad` on the model's parameters until the `with` block ends."""
    if scheduler is not None:
        raise UsageError(
            "prepare got a scheduler, and no optimizer. Pass the scheduler's optimizer too."
        )
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizers = (
        each for tracker in scope.engines.others(None) for each in tracker.strategy.optimizers
    )
    trained = set(map(id, parameters_of(list(optimizers))))
    if shared := [name for name, parameter in trainable.items() if id(parameter) in trained]:
        raise UsageError(
            f"prepare got no optimizer, so it would freeze {shared[0]}, which another engine "
            f"trains. {_OWN_COPY}"
        )
    for parameter in trainable.values():
        vars(parameter.requires_grad_(False))[_MARK] = True
    scope.exit_hooks.new_patches().add(functools.partial(_thaw, weakref.ref(model)))


def refuse_training(model: nn.Module) -> None:
    """Raise if `freeze` has frozen a part of this model, which would silently not be trained."""
    for name, parameter in model.named_parameters():
        if _MARK in vars(parameter) and not parameter.requires_grad:
            raise UsageError(
                f"{name} is frozen, because it also belongs to a model that was prepared with no "
                f"optimizer. {_OWN_COPY}"
            )


def _thaw(reference: weakref.ref[nn.Module]) -> None:
    model = reference()
    for parameter in model.parameters() if model is not None else ():
        if vars(parameter).pop(_MARK, False):
            parameter.requires_grad_(True)
