"""An engine's state: for a checkpoint, or whole on the leader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from distctx._adapters.module_private import EXTRA_STATE
from distctx._internal.stateful import INTERRUPTED
from distctx.collectives import leader, objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CheckpointError, UsageError
from distctx.training.loop.steps import Steps
from distctx.training.loop.window import Phase
from distctx.training.options import as_list
from distctx.training.state import named_state, parts
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied
from distctx.training.strategy import Strategy

# An engine's part of a checkpoint. docs/format.md describes the format.


def capture(steps: Steps) -> dict[str, Any]:
    """The state of the model, optimizers, schedulers and loss scaler."""
    if steps.updater.is_torn:
        raise CheckpointError(
            f"an update or a restore of the engine has been cut short, {INTERRUPTED}"
        )
    steps.settle(needs_gradients=False)
    steps.updater.finish_checks()
    strategy, window = steps.strategy, steps.window
    is_in_its_loop = window.source is not None and window.phase is not Phase.TAKEN
    if window.has_gradients or (
        steps.has_unused_batches and is_in_its_loop and not window.role.last
    ):
        raise CheckpointError(
            "the engine is in the middle of a window, whose gradients would be lost. Save "
            "when engine.step() returns true. To save when a signal comes, ask the requested() of "
            "ctx.watch_preemption() there"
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
    saved = parts.own_part(strategy.holders, saved)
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
    saved = parts.own_part(strategy.holders, saved)
    steps.restart()
    steps.updater.count, steps.updater.is_torn = saved["updates"], True
    steps.updater.schedulers.are_watched = False
    strategy.load_weights(saved["model"])
    steps.updater.note_loaded_weights()
    strategy.load_optimizer_states(as_list(saved["optimizer"]))
    for scheduler, state in zip(
        steps.updater.schedulers.all, as_list(saved["scheduler"]), strict=True
    ):
        scheduler.load_state_dict(state)
    if strategy.scaler and saved["scaler"]:
        strategy.scaler.load_state_dict(saved["scaler"])
    steps.updater.is_torn = False
    torch.clear_autocast_cache()


def _one_or_list(states: Sequence[Any]) -> Any:
    if len(states) > 1:
        return list(states)
    return states[0] if states else None


# Moving a model's whole state to the leader and back, one tensor at a time.


_LOAD = "engine.load_full_state_dict()"


def gather_full_state(group: Group, strategy: Strategy) -> dict[str, Any] | None:
    """`engine.full_state_dict`."""
    group_of_all, weights = _whole_model(group, strategy, "engine.full_state_dict()")
    objects.meet(group_of_all, "engine.full_state_dict()")

    def copy_to_leader(name: str, fetch: Callable[[], Any]) -> Any:
        value = fetch()  # every rank takes part in fetching it
        if group.rank != 0:
            return None
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    state = once_for_tied(copy_to_leader, weights)
    return state if group.rank == 0 else None


def full_state_by_tensor(group: Group, strategy: Strategy) -> Iterator[tuple[str, Any]]:
    """`engine.full_weights`."""
    group, weights = _whole_model(group, strategy, "engine.full_weights()")
    for name, fetch in weights.items():
        objects.meet(group, f"engine.full_weights() at {name}", patient=True)
        yield name, fetch()


def _whole_model(group: Group, strategy: Strategy, what: str) -> tuple[Group, dict[str, Any]]:
    """A function that fetches each entry of the model's state, and the ranks that call those.

    If the parts of the model have names in common, this rank's part stands for it.
    """
    holders, weights = strategy.holders, strategy.weights()
    if holders.colliding or not holders.names_differ:
        return group, once_for_tied(lambda _, value: functools.partial(whole, value), weights)
    fetch = functools.partial(parts.from_owner, holders, weights, what=what)
    return holders.group, {name: functools.partial(fetch, name) for name in holders.owners}


@collective
def load_full_state(group: Group, strategy: Strategy, state: Any) -> None:
    """`engine.load_full_state_dict`."""
    current = strategy.weights()
    with Call(group, _LOAD, patient=True) as call:
        are_alike = len(call.exchange({objects.fingerprint(list(current))}, set.union)) == 1
    if not are_alike:
        raise UsageError(
            f"{_LOAD} cannot fill ranks that have parameters of their own under different names. "
            "Have each rank call load_state_dict(state, strict=False) inside engine.editing()."
        )
    shapes = leader.from_rank(group, 0, _LOAD, lambda: _shapes_of(strategy, current, state))

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.zeros(shapes[name], dtype=dtype, device=group.device)
        if group.rank == 0:
            tensor.copy_(state[name].detach())
        objects.sync_params(group, tensor, 0, name)
        return tensor

    def defer(name: str, like: Any) -> Any:
        if name not in shapes:
            return strategy.ctx.broadcast(state[name] if group.rank == 0 else None)
        return Deferred(shapes[name], like.dtype, functools.partial(fetch, name, like.dtype))

    strategy.load_weights({name: defer(name, like) for name, like in current.items()})
    torch.clear_autocast_cache()


def _shapes_of(strategy: Strategy, current: Mapping[str, Any], state: Any) -> dict[str, Any]:
    """The shape of each parameter and buffer in `state`, once that is known to fit."""
    if not isinstance(state, Mapping):
        raise UsageError(f"{_LOAD} got {type(state).__name__} on the leader. Pass a state dict.")
    try:
        own = {name: state[name] for name in state if name not in strategy.holders.elsewhere}
        named_state.check_weights(strategy.model, current, own, "state dict")
    except CheckpointError as error:
        raise UsageError(f"{_LOAD} got a state that does not fit: {error}.") from None
    return {
        name: state[name].shape
        for name, like in current.items()
        if isinstance(like, (torch.Tensor, Deferred)) and not name.endswith(EXTRA_STATE)
    }
