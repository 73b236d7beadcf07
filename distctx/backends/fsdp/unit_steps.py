"""Watching the all-gathers and reduce-scatters that FSDP makes for one model.

Each is a step in the model's lane, so ranks that gather different blocks, or of which one has run
out of batches, get a `CollectiveMismatch` before any data is mixed.

This also makes a gradient penalty work. FSDP frees a block's weights once a backward pass has gone
through it, but a pass with `create_graph=True` leaves a graph that needs them again. So from such
a pass until the next ordinary one has ended, the blocks are *held*: none is freed or reduced.

Ranks may use different parameters of one block, as with experts. FSDP would then reduce tensors of
different sizes, so each rank takes zeros for the gradients that it lacks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx._internal.patches import Patches
from distctx.backends.fsdp import adapter
from distctx.backends.fsdp.adapter import Unit
from distctx.collectives.lane import Lane
from distctx.health import reports

_ADVICE = (
    "Under FSDP every forward and backward pass is collective, so all ranks must run the same\n"
    "blocks. If they have different numbers of batches, use ctx.padded(...) or ctx.lockstep(...).\n"
    "For experts that only some ranks use, have FSDPBackend(wrap=...) keep them in one block\n"
    f"with what all ranks call.\n{reports.GATHER_TO_EVALUATE}"
)


class UnitSteps:
    """One model's steps.

    Args:
        lane: Where they are counted.
        model: The plain model.
        units: Its units.
        patches: Records what is intercepted in them.
    """

    def __init__(self, lane: Lane, model: nn.Module, units: list[Unit], patches: Patches) -> None:
        self.units, self._lane, self._model = units, lane, model
        lane.advice = _ADVICE
        self._holding = False
        #: By `id`, the shards that have got zeros in this window, and those that got a gradient.
        self._filled: dict[int, nn.Parameter] = {}
        self._reached: set[int] = set()
        for unit in units:
            unit.intercept(patches, self._gather, self._await, self._reduce)

    def step(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Count and check the body as one step of this model."""
        return self._lane.syncing_checked(what)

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
                adapter.finish_backward(self._model)

    def drop_gradients(self) -> None:
        """Forget the gradients that have not been reduced yet."""
        self._filled, self._reached = {}, set()
        if not self._holding:
            return
        for unit in self.units:
            for parameter in unit.gathered:
                parameter.grad = None

    def unused_here(self) -> list[nn.Parameter]:
        """The shards to whose gradient this rank has added nothing but zeros of ours."""
        return [shard for key, shard in self._filled.items() if key not in self._reached]

    def _finish_if_it_left_gradients(self) -> None:
        if any(unit.is_gathered and unit.with_gradients() for unit in self.units):
            self.finish()

    def _gather(self, unit: Unit, gather: Callable[[], None]) -> None:
        direction = "backward" if adapter.is_in_backward() else "forward"
        with self.step(f"{direction} pass through {unit.name} (FSDP)"):
            gather()

    def _await(self, unit: Unit, wait: Callable[[], None]) -> None:
        """Wait for an all-gather, which on a GPU has run on a stream of its own until now."""
        group = self._lane.group
        if group.device.type == "cpu":
            wait()
            return
        with group.state.progress.stopwatch.transferring():
            wait()

    def _reduce(self, unit: Unit, reduce: Callable[[], None]) -> None:
        self._holding |= torch.is_grad_enabled()  # inside a backward pass, that is `create_graph`
        if self._holding:
            if not torch.is_grad_enabled():  # an ordinary pass, after which the loop may clip
                autograd_private.after_backward(self._finish_if_it_left_gradients)
            return
        used = unit.with_gradients()
        if not (used or unit.reduces_unused):
            reduce()
            return
        unit.run_tensor_hooks()
        for shard, copy in zip(unit.shards, unit.gathered, strict=False):
            if copy.grad is not None:
                self._reached.add(id(shard))
            elif copy.requires_grad:
                copy.grad, self._filled[id(shard)] = torch.zeros_like(copy), shard
        unit.give_gradients_one_dtype()
        with self.step(f"gradient sync of {unit.name} (FSDP)"):
            reduce()
