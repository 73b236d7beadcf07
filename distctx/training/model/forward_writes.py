"""Telling which gathered parameters a forward pass has written to, without asking the device.

Under FSDP and ZeRO-3 a forward pass sees gathered copies, which are freed afterwards. Where a copy
has its shard's dtype and device, this rank's part of it is simply copied back. Elsewhere that would
round the shard, or wait for the device, so it is done only for parameters that need it.

Most writes show in a tensor's version. One through `.data` leaves no trace, so each parameter's
values are also compared after its first two passes in training mode, and in eval mode. One that has
changed by then is taken to change in every pass. One pass would not do, as a momentum teacher
starts as a copy of its student, and so first changes in the second.
"""

from __future__ import annotations

import collections

import torch

from distctx._adapters import autograd_private

_COMPARED = 2


class ForwardWrites:
    """What is known of the writes to some parameters, which must outlive it."""

    def __init__(self) -> None:
        self._versions: dict[int, int] = {}
        self._passes: collections.Counter[tuple[int, bool]] = collections.Counter()
        self._always: set[int] = set()

    def were_made(
        self, gathered: torch.Tensor, part: torch.Tensor, shard: torch.Tensor, training: bool
    ) -> bool:
        """Whether the pass that has just ended may have written to a parameter.

        Args:
            gathered: The parameter as the pass saw it.
            part: The elements of `gathered` that are this rank's.
            shard: Where this rank keeps those.
            training: Whether the module is in training mode.
        """
        key, version = id(gathered), autograd_private.version(gathered)
        has_new_version = self._versions.get(key, version) != version
        self._versions[key] = version
        self._passes[key, training] += 1
        if self._passes[key, training] <= _COMPARED and not torch.equal(part, shard.to(part)):
            self._always.add(key)
        return has_new_version or key in self._always
