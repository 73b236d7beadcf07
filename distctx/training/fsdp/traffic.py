"""Watching the all-gathers and reduce-scatters that FSDP makes for one model.

Each is a step in the model's lane, so ranks that gather different blocks, or of which one has run
out of batches, get a `CollectiveMismatch` before any data is mixed.

This also makes a gradient penalty work. FSDP frees a block's weights once a backward pass has gone
through it, but a pass with `create_graph=True` leaves a graph that needs them again. So from such
a pass until the next ordinary one has ended, the blocks are *held*: none is freed or reduced.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from distctx._adapters import fsdp_private
from distctx._adapters.fsdp_private import Unit
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.lane import Lane

_ADVICE = (
    "Under FSDP every forward and backward pass is collective, so all ranks must run the same\n"
    "blocks and use the same parameters. If they have different numbers of batches, use\n"
    "ctx.padded(...) or ctx.lockstep(...). To run the model on some ranks, use engine.evaluating()."
)


class Traffic:
    """One model's steps. All engines over that model share it.

    Attributes:
        units: The model's units.
    """

    def __init__(self, lane: Lane, model: nn.Module, units: list[Unit]) -> None:
        self.units, self._lane, self._model = units, lane, model
        self._holding = False
        for unit in units:
            unit.intercept(self._gather, self._await, self._reduce)
            unit.notes["traffic"] = self

    @classmethod
    @collective
    def of(cls, group: Group, model: nn.Module, description: str) -> Traffic:
        """The model's, made if need be. Collective: ranks must agree on `description`."""
        units = fsdp_private.units(model)
        with Call(group, description) as call:
            lane = Lane.agree_on(call)
        known: Traffic | None = units[0].notes.get("traffic") if units else None
        if known and known._lane.group.communicator is group.communicator:
            return known
        return cls(lane, model, units)

    def step(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Count and check the body as one step of this model."""
        return self._lane.syncing_checked(what, _ADVICE)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wrap an ordinary backward pass."""
        if self._holding:
            for unit in self.units:
                unit.gather()  # a forward pass since the penalty's has freed it
        yield
        self.finish()

    def finish(self) -> None:
        """Reduce the gradients of blocks that were held, or that FSDP did not see a pass reach."""
        if self._holding or any(u.is_gathered and u.with_gradients() for u in self.units):
            self._holding = False
            with torch.no_grad():
                fsdp_private.finish_backward(self._model)

    def drop_gradients(self) -> None:
        """Forget the gradients that have not been reduced yet."""
        if not self._holding:
            return
        for unit in self.units:
            for parameter in unit.gathered:
                parameter.grad = None

    def close(self) -> None:
        """Leave FSDP to itself."""
        for unit in self.units:
            unit.stop_intercepting()
            unit.notes.pop("traffic", None)

    def _gather(self, unit: Unit, gather: Callable[[], None]) -> None:
        direction = "backward" if fsdp_private.is_in_backward() else "forward"
        with self.step(f"{direction} pass through {unit.name} (FSDP)"):
            gather()

    def _await(self, unit: Unit, wait: Callable[[], None]) -> None:
        """On a GPU the all-gather ran on a stream of its own, and only now holds up the work."""
        group = self._lane.group
        if group.device.type == "cpu":
            wait()
            return
        with group.state.progress.stopwatch.transferring():
            wait()

    def _reduce(self, unit: Unit, reduce: Callable[[], None]) -> None:
        self._holding |= torch.is_grad_enabled()  # inside a backward pass, that is `create_graph`
        if self._holding:
            return
        used = unit.with_gradients()
        if not used:
            reduce()
            return
        unit.run_tensor_hooks()
        which = "" if len(used) == len(unit.shards) else f", parameters {used}"
        with self.step(f"gradient sync of {unit.name}{which} (FSDP)"):
            reduce()
