"""An engine's part of a checkpoint. docs/format.md describes the format."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distctx.errors import CheckpointError
from distctx.training.loop.steps import Steps
from distctx.training.loop.window import Phase
from distctx.training.options import as_list
from distctx.training.state import named_state

logger = logging.getLogger("distctx")


def capture(steps: Steps) -> dict[str, Any]:
    """The state of the model, optimizers, schedulers and loss scaler."""
    steps.settle(needs_gradients=False)
    steps.updater.finish_checks()
    strategy, window = steps.strategy, steps.window
    is_in_its_loop = window.source is not None and window.phase is not Phase.TAKEN
    if window.has_gradients or (
        steps.has_unused_batches and is_in_its_loop and not window.role.last
    ):
        raise CheckpointError(
            "the engine is in the middle of a window, whose gradients would be lost. Save "
            "when engine.step() returns true"
        )
    if steps.has_unused_batches and not is_in_its_loop:
        logger.warning(
            "the loop was left in the middle of a window, so a resumed run will skip that "
            "window's first batches. Leave it when engine.step() returns true."
        )
    return {
        "model": strategy.weights(),
        "optimizer": _one_or_list(strategy.optimizer_states()),
        "scheduler": _one_or_list([each.state_dict() for each in steps.updater.schedulers.all]),
        "scaler": strategy.scaler and strategy.scaler.state_dict(),
        "updates": steps.updater.count,
    }


def check(steps: Steps, saved: Mapping[str, Any]) -> None:
    """Raise `CheckpointError` unless `load` can take `saved`."""
    strategy = steps.strategy
    named_state.check_weights(strategy.model, strategy.weights(), saved["model"])
    for part, own in (
        ("optimizer", strategy.optimizers),
        ("scheduler", steps.updater.schedulers.all),
    ):
        count = len(as_list(saved[part]))
        if bool(own) != bool(count):
            raise CheckpointError(f"only the {'engine' if own else 'checkpoint'} has a {part}")
        if len(own) != count:
            raise CheckpointError(f"the engine has {len(own)} {part}s, and the checkpoint {count}")
    strategy.check_optimizer_states(as_list(saved["optimizer"]))


def load(steps: Steps, saved: Mapping[str, Any]) -> None:
    """The inverse of `capture`."""
    strategy = steps.strategy
    steps.restart()
    steps.updater.count = saved["updates"]
    steps.updater.schedulers.forget_extra_steps()
    strategy.load_weights(saved["model"])
    steps.updater.note_loaded_weights()
    strategy.load_optimizer_states(as_list(saved["optimizer"]))
    for scheduler, state in zip(
        steps.updater.schedulers.all, as_list(saved["scheduler"]), strict=True
    ):
        scheduler.load_state_dict(state)
    if strategy.scaler and saved["scaler"]:
        strategy.scaler.load_state_dict(saved["scaler"])
    torch.clear_autocast_cache()


def _one_or_list(states: Sequence[Any]) -> Any:
    if len(states) > 1:
        return list(states)
    return states[0] if states else None
