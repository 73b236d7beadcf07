"""Which ranks hold a model's parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from distctx._adapters import autograd_private, dtensors, marks
from distctx.collectives.group import Group


class Layout:
    """The ranks that hold one model. This one is for a model that every rank has in full."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def norms(
        self, gradients: Sequence[torch.Tensor], loss: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The norm of each full gradient, and the ranks' mean `loss` if that took an all-reduce."""
        return autograd_private.norms(list(gradients)), None

    def replica_groups(self, tensor: torch.Tensor) -> Sequence[Any]:
        """The process groups along which other ranks hold this rank's part of `tensor` as well."""
        is_own = dtensors.is_dtensor(tensor) or marks.differs_by_rank(tensor)
        return [] if is_own else self.all_groups()

    def all_groups(self) -> Sequence[Any]:
        """A process group for each axis of the ranks that hold the model, if it has several."""
        return [self._group.links.process_group] if self._group.size > 1 else []

    def peer_groups(self) -> Sequence[Any]:
        """Those of `all_groups` whose ranks get the same batches, as under tensor parallelism."""
        return []
