"""Following FSDP's units through their all-gathers and reduce-scatters.

`GatheredCopies` keeps what is written to a unit's gathered parameters. `UnitSteps` checks that all
ranks run the same collectives, and adapts FSDP's gradient reductions.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors
from distctx._internal.patches import Patches
from distctx.backends.fsdp import adapter, sharding
from distctx.backends.fsdp.adapter import Unit
from distctx.collectives.lane import Lane
from distctx.health import reports
from distctx.training.model.arrivals import Arrivals
from distctx.training.model.sharded_weights import ForwardWrites

#: Tensors are joined up to this many elements, which bounds the memory that comparing takes.
_MOST_JOINED = 2**24


class _ShardBatch(NamedTuple):
    """Local shards of one dtype and device, each with its matching part of a gathered copy."""

    shards: list[torch.Tensor]
    parts: list[torch.Tensor]

    def keep_changes(self, before: torch.Tensor | None = None) -> None:
        """Copy into the shards only those elements of the parts that have changed.

        Args:
            before: The parts' earlier values, concatenated. The default is the shards' values.
        """
        now, merged = _joined(self.parts), _joined(self.shards)
        has_changed = now != (merged.to(now) if before is None else before)
        if merged.device != now.device and not has_changed.any():
            return  # which spares offloaded shards two copies
        torch.where(has_changed.to(merged.device), now.to(merged), merged, out=merged)
        if merged.data_ptr() != self.shards[0].data_ptr():
            pieces = merged.split([shard.numel() for shard in self.shards])
            shaped = list(map(torch.Tensor.view_as, pieces, self.shards))
            autograd_private.copy_all(self.shards, shaped)


class GatheredCopies:
    """Copies writes to one unit's gathered parameters into its shards, before FSDP frees them.

    A forward pass may write to its weights, as a momentum teacher does. FSDP also leaves the
    outermost module gathered after a forward pass, since it expects a backward pass. Until that has
    ended, `model.parameters()` yields the gathered copies.

    A write through `.data` cannot be detected. So this rank's part of a copy is always copied back
    where no rounding is involved, and is otherwise compared with its earlier values. Both are done
    on many tensors at once, so that the number of kernels does not grow with the number of
    parameters.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        #: This rank's part of each copy. FSDP frees and fills the same storage, so the views last.
        self._parts: list[torch.Tensor] = []
        self._writes = ForwardWrites()
        #: The parts as the last forward pass left them, and whether each copy required gradients.
        self._left: list[tuple[_ShardBatch, torch.Tensor]] = []
        self._were_trained: list[bool] = []

    def after_forward(self) -> None:
        """Keep what the forward pass has written. Call it while the unit is still gathered."""
        if adapter.is_in_backward() or not self.unit.is_gathered:
            return
        copies, shards = self.unit.gathered, self.unit.shards
        self._parts = self._parts or list(map(sharding.own_part, shards, copies))
        exact, compared = _ShardBatch([], []), []
        for shard, copy, part in zip(shards, copies, self._parts, strict=True):
            own = dtensors.local(shard).data
            if (own.dtype, own.device) == (part.dtype, part.device):
                exact.shards.append(own)
                exact.parts.append(part)
            # A frozen parameter is the likeliest to be written now and then, as a teacher's is.
            elif (own.device == part.device and not shard.requires_grad) or self._writes.were_made(
                copy, part, own, self.unit.module.training
            ):
                compared.append((own, part))
        autograd_private.copy_all(*exact)
        for batch in _batches(compared):
            batch.keep_changes()
        if exact.shards or compared:
            self.unit.order_next_gather()

    def note_left_gathered(self) -> None:
        """Remember how the copies are now, since the user's code is about to see them."""
        if self.unit.is_gathered and self._parts:
            shards = (dtensors.local(shard).data for shard in self.unit.shards)
            batches = _batches(list(zip(shards, self._parts, strict=True)))
            self._left = [(batch, _concatenated(batch.parts)) for batch in batches]
            self._were_trained = [copy.requires_grad for copy in self.unit.gathered]

    def keep_later_changes(self) -> None:
        """Keep what was done to the copies since `note_left_gathered`, as they are to be freed."""
        left, were_trained, self._left, self._were_trained = self._left, self._were_trained, [], []
        if not (were_trained and self.unit.is_gathered):
            return
        for shard, copy, was in zip(
            self.unit.shards, self.unit.gathered, were_trained, strict=True
        ):
            if copy.requires_grad != was:
                shard.requires_grad_(copy.requires_grad)
        for batch, before in left:
            batch.keep_changes(before)
        self.unit.order_next_gather()


def _batches(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[_ShardBatch]:
    """Sort pairs of a shard and its part into batches that can each be joined into one tensor."""
    open_batches: dict[Any, tuple[_ShardBatch, int]] = {}
    for shard, part in (pair for pair in pairs if pair[0].numel()):
        kind = (shard.dtype, part.dtype)
        batch, size = open_batches.get(kind) or (_ShardBatch([], []), 0)
        if size and size + shard.numel() > _MOST_JOINED:
            yield batch
            batch, size = _ShardBatch([], []), 0
        batch.shards.append(shard)
        batch.parts.append(part)
        open_batches[kind] = (batch, size + shard.numel())
    yield from (batch for batch, _ in open_batches.values())


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Flatten and concatenate tensors. For a single contiguous tensor, the result is a view."""
    return tensors[0].reshape(-1) if len(tensors) == 1 else _concatenated(tensors)


def _concatenated(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Like `_joined`, but always copy. CPU autocast would reject the other 16-bit dtype."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat([tensor.reshape(-1) for tensor in tensors])


#: The attribute that marks the zeros which stand in for a missing gradient, with their version.
_FILLER = "_distctx_filler"
_ADVICE = (
    "Under FSDP every forward and backward pass is collective, so all ranks must run the same\n"
    f"layers.\n{reports.GATHER_TO_EVALUATE}\n"
    "If ranks train on different numbers of batches, use ctx.padded(...) or ctx.lockstep(...).\n"
    "If only some ranks use an expert, choose FSDPBackend(wrap=...) so that it is sharded\n"
    "together with a module that all ranks call."
)


class UnitSteps:
    """Watches the all-gathers and reduce-scatters that FSDP makes for one model.

    Each of them is counted as a step in the model's lane. If ranks gather different blocks, or one
    has run out of batches, they get a `CollectiveMismatch` before any data is mixed up.

    This class also makes a gradient penalty work. FSDP frees a block's weights once a backward pass
    has gone through it, but a pass with `create_graph=True` leaves a graph that needs them again.
    So from such a pass until the end of the next ordinary one, the blocks are *held*: none is freed
    or reduced.

    Ranks may use different parameters of one block, as in a mixture of experts. FSDP would then
    reduce tensors of different sizes, so each rank fills in zeros for the gradients that it lacks.

    Args:
        lane: Counts and checks the collectives.
        model: The plain model.
        units: The model's units.
        patches: Records the methods that are intercepted in the units.

    Attributes:
        records: One for each engine that trains the model. Each is told of every reduced gradient.
    """

    def __init__(self, lane: Lane, model: nn.Module, units: list[Unit], patches: Patches) -> None:
        self._units, self._lane, self._model = units, lane, model
        lane.advice = _ADVICE
        self.records: weakref.WeakSet[Arrivals] = weakref.WeakSet()
        self._holding = False
        #: The `id`s of the shards that got zeros in this window, and of those that got a gradient.
        self._filled: set[int] = set()
        self._reached: set[int] = set()
        for unit in units:
            unit.intercept(patches, self._gather, self._await, self._reduce)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wrap an ordinary backward pass."""
        if self._holding:
            for unit in self._units:
                unit.gather()  # a forward pass since the penalty's has freed it
        yield
        self.finish()

    def has_unreduced_gradients(self) -> bool:
        """Whether a backward pass has left gradients that have not reached the shards yet."""
        return any(unit.is_gathered and unit.with_gradients() for unit in self._units)

    def is_kept_gathered(self) -> bool:
        """Whether FSDP has been told to keep gradients unreduced, and their parameters gathered."""
        return not self._holding and self.has_unreduced_gradients()

    def finish(self) -> None:
        """Reduce the gradients of blocks that were held, or that FSDP did not see a pass reach."""
        if self._holding or self.has_unreduced_gradients():
            self._holding = False
            adapter.finish_backward(self._model)

    def drop_gradients(self) -> None:
        """Forget the gradients that have not been reduced yet."""
        self._filled, self._reached = set(), set()
        was_interrupted = any(unit.was_interrupted for unit in self._units)
        for unit in self._units if self._holding or was_interrupted else ():
            for parameter in unit.gathered:
                parameter.grad = None
        if was_interrupted:  # or FSDP would go on computing with the weights that it has gathered
            self._holding = False
            adapter.finish_backward(self._model)

    def unused_here(self) -> set[int]:
        """Return the `id`s of the shards for which this rank has contributed only filler zeros."""
        return self._filled - self._reached

    def _finish_if_it_left_gradients(self) -> None:
        if self.has_unreduced_gradients():
            self.finish()

    def _gather(self, unit: Unit, gather: Callable[[], None]) -> None:
        direction = "backward" if adapter.is_in_backward() else "forward"
        with self._lane.syncing_checked(f"{direction} pass through {unit.name} (FSDP)"):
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
        # A pipeline schedule reduces outside of any backward pass, where gradients are enabled too.
        self._holding |= torch.is_grad_enabled() and adapter.is_in_backward()
        if self._holding:
            if not torch.is_grad_enabled():  # an ordinary pass, after which the loop may clip
                autograd_private.after_backward(self._finish_if_it_left_gradients)
            return
        if not (unit.with_gradients() or unit.has_accumulated or unit.reduces_unused):
            reduce()
            return
        unit.run_tensor_hooks()
        for shard, copy in zip(unit.shards, unit.gathered, strict=False):
            if copy.grad is None and copy.requires_grad:
                copy.grad = torch.zeros_like(copy)
                self._filled.add(id(shard))
            elif copy.grad is not None and not _is_filler(copy.grad):
                self._reached.add(id(shard))
        unit.give_gradients_one_dtype()
        with self._lane.syncing_checked(f"gradient sync of {unit.name} (FSDP)"):
            reduce()
        # If FSDP is told not to sync, the zeros are still there after the next pass. They are
        # marked only now, because FSDP may have replaced them with a copy in another dtype.
        for shard, copy in zip(unit.shards, unit.gathered, strict=False) if self._filled else ():
            if copy.grad is not None and id(shard) not in self._reached:
                vars(copy.grad)[_FILLER] = autograd_private.version(copy.grad)
        for record in self.records:
            for shard in (each for each in unit.shards if each.grad is not None):
                record.note(shard)


def _is_filler(gradient: torch.Tensor) -> bool:
    """Whether these are zeros that stand in for a missing gradient, with nothing added since."""
    return vars(gradient).get(_FILLER) == autograd_private.version(gradient)
