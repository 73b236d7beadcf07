"""Keeping what is written to the copies that FSDP gathers, which it would just free.

A forward pass may write to its weights, as a momentum teacher does. And FSDP leaves the outermost
block gathered after it, in hope of a backward pass; until that ends, `model.parameters()` yields
those copies. A write through `.data` leaves no trace, so this rank's part is simply copied back.
"""

from __future__ import annotations

import torch

from distctx._adapters import autograd_private, dtensors, fsdp_private
from distctx._adapters.fsdp_private import Unit
from distctx.collectives.call import eager


class GatheredCopies:
    """Brings the writes to one unit's gathered parameters into its shards."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        #: This rank's part of each copy. FSDP frees and fills the same storage, so the views last.
        self._parts: list[torch.Tensor] = []
        self._versions: list[int] = []
        #: The parts as the last forward pass left them, and whether each copy required gradients.
        self._left: list[tuple[torch.Tensor, bool]] = []

    @eager
    def after_forward(self) -> None:
        """Keep what the forward pass has written. Call it while the unit is still gathered."""
        if fsdp_private.is_in_backward() or not self.unit.is_gathered:
            return
        copies, shards = self.unit.gathered, self.unit.shards
        if not self._parts:
            self._parts = list(map(_own_part, shards, copies))
            self._versions = list(map(autograd_private.version, copies))
        targets, sources = [], []
        for index, (shard, part) in enumerate(zip(shards, self._parts, strict=True)):
            own = dtensors.local(shard).data
            if (own.dtype, own.device) == (part.dtype, part.device):
                targets.append(own)
                sources.append(part)
            # Comparing costs more than copying, so it is for those that are likely to be written.
            elif (version := autograd_private.version(copies[index])) != self._versions[index] or (
                own.device == part.device and not shard.requires_grad
            ):
                self._versions[index] = version
                _keep_changes(own, part, own.to(part))
        autograd_private.copy_all(targets, sources)

    def note_left_gathered(self) -> None:
        """Remember how the copies are now, since the user's code is about to see them."""
        if self.unit.is_gathered and self._parts:
            pairs = zip(self._parts, self.unit.gathered, strict=True)
            self._left = [(part.clone(), copy.requires_grad) for part, copy in pairs]

    @eager
    def keep_later_changes(self) -> None:
        """Keep what was done to the copies since `note_left_gathered`, as they are to be freed."""
        left, self._left = self._left, []
        if not self.unit.is_gathered:
            return
        for shard, copy, part, (before, was_trained) in zip(
            self.unit.shards, self.unit.gathered, self._parts, left, strict=False
        ):
            if copy.requires_grad != was_trained:
                shard.requires_grad_(copy.requires_grad)
            _keep_changes(dtensors.local(shard).data, part, before)


def _own_part(shard: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """A view of the elements of a gathered parameter that this rank's shard has."""
    own, source = dtensors.local(shard), dtensors.local(copy).data
    if not own.numel():
        return source.new_empty(own.shape)
    return dtensors.box_of(shard).of(source, dtensors.box_of(copy))


def _keep_changes(own: torch.Tensor, part: torch.Tensor, before: torch.Tensor) -> None:
    """Copy into `own` only those elements of `part` that differ from `before`."""
    torch.where((part != before).to(own.device), part.to(own), own, out=own)
