"""Keeping what is written to the copies that FSDP gathers, which it would just free.

A forward pass may write to its weights, as a momentum teacher does. And FSDP leaves the outermost
module gathered after it, in hope of a backward pass; until that ends, `model.parameters()` yields
those copies. A write through `.data` leaves no trace, so this rank's part of a copy is copied back
where that is exact, and else compared with what it was. Both work on many tensors at once, so that
the number of kernels does not grow with the number of parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from distctx._adapters import autograd_private, dtensors
from distctx.backends.fsdp import adapter
from distctx.backends.fsdp.adapter import Unit
from distctx.training.model.forward_writes import ForwardWrites

#: Tensors are joined up to this many elements, which bounds the memory that comparing takes.
_MOST_JOINED = 2**24


class _Run(NamedTuple):
    """Local shards of one dtype and device, with the parts of the copies that match them."""

    shards: list[torch.Tensor]
    parts: list[torch.Tensor]

    def keep_changes(self, before: torch.Tensor | None = None) -> None:
        """Copy into the shards only those elements of the parts that have changed.

        Args:
            before: What the parts were, joined. By default, what gathering the shards gives.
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
    """Brings the writes to one unit's gathered parameters into its shards."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        #: This rank's part of each copy. FSDP frees and fills the same storage, so the views last.
        self._parts: list[torch.Tensor] = []
        self._writes = ForwardWrites()
        #: The parts as the last forward pass left them, and whether each copy required gradients.
        self._left: list[tuple[_Run, torch.Tensor]] = []
        self._were_trained: list[bool] = []

    def after_forward(self) -> None:
        """Keep what the forward pass has written. Call it while the unit is still gathered."""
        if adapter.is_in_backward() or not self.unit.is_gathered:
            return
        copies, shards = self.unit.gathered, self.unit.shards
        self._parts = self._parts or list(map(_own_part, shards, copies))
        exact, compared = _Run([], []), []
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
        for run in _runs(compared):
            run.keep_changes()
        if exact.shards or compared:
            self.unit.order_next_gather()

    def note_left_gathered(self) -> None:
        """Remember how the copies are now, since the user's code is about to see them."""
        if self.unit.is_gathered and self._parts:
            shards = (dtensors.local(shard).data for shard in self.unit.shards)
            runs = _runs(list(zip(shards, self._parts, strict=True)))
            self._left = [(run, _concatenated(run.parts)) for run in runs]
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
        for run, before in left:
            run.keep_changes(before)
        self.unit.order_next_gather()


def _own_part(shard: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """A view of the elements of a gathered parameter that this rank's shard has."""
    own, source = dtensors.local(shard), dtensors.local(copy).data
    if not own.numel():
        return source.new_empty(own.shape)
    return dtensors.box_of(shard).of(source, dtensors.box_of(copy))


def _runs(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[_Run]:
    """Sort pairs of a shard and its part into runs that can each be joined into one tensor."""
    open_runs: dict[Any, tuple[_Run, int]] = {}
    for shard, part in (pair for pair in pairs if pair[0].numel()):
        kind = (shard.dtype, part.dtype)
        run, size = open_runs.get(kind) or (_Run([], []), 0)
        if size and size + shard.numel() > _MOST_JOINED:
            yield run
            run, size = _Run([], []), 0
        run.shards.append(shard)
        run.parts.append(part)
        open_runs[kind] = (run, size + shard.numel())
    yield from (run for run, _ in open_runs.values())


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements of all, in one dimension. For a single contiguous tensor, that is a view."""
    return tensors[0].reshape(-1) if len(tensors) == 1 else _concatenated(tensors)


def _concatenated(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The same as a copy. The CPU's autocast would refuse the 16-bit dtype that is not its own."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
