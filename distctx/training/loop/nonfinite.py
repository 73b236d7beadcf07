"""What all ranks do about an update whose gradient is NaN or infinite.

The gradient is shared before it is looked at, so every rank sees the same, with no communication.
Only when something is wrong do they compare notes, to find where it came from.
"""

from __future__ import annotations

import math

import torch

from distctx._internal import frames
from distctx._internal.ranks import name_ranks
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.training.loop.readback import Readbacks
from distctx.training.strategy import Update

_MOST_SKIPS_IN_A_ROW = 100


class NonfiniteWatch:
    """Applies one engine's `nonfinite=` policy."""

    def __init__(self, group: Group, policy: str, readbacks: Readbacks) -> None:
        self.policy = policy
        self._group, self._readbacks = group, readbacks
        self._in_a_row = 0

    def examine(self, number: int, update: Update, loss: torch.Tensor | None) -> None:
        """Warn or raise if update `number` was not finite. `loss` is this rank's, for it."""

        def look(norm: torch.Tensor) -> None:
            if math.isfinite(norm):
                self._in_a_row = 0
            else:
                self._report(number, update, loss)

        if not update.applied:
            self._report(number, update, loss)
        elif self.policy == "apply" and update.norm is not None:
            self._readbacks.request(update.norm, look)
        else:
            self._in_a_row = 0

    def _report(self, number: int, update: Update, loss: torch.Tensor | None) -> None:
        if update.applied and self._in_a_row:
            return  # the weights were ruined by an earlier update, which was reported
        culprit = update.find_culprit() if update.find_culprit else None
        own = (loss is not None and not loss.isfinite().all(), culprit)
        notes = gather_objects(Call(self._group, f"examining update {number}"), own)
        ranks = [rank for rank, (bad, _) in zip(self._group.members, notes, strict=True) if bad]
        if update.overflow and not ranks:
            return  # the loss scale was too high, which is how a scaler finds its level
        parameter = next((name for _, name in notes if name), None)
        if ranks:
            cause = f"the loss was not finite on {name_ranks(ranks)}"
        else:
            cause = f"the gradient{f' of {parameter}' if parameter else ''} is not finite"
            cause += "" if loss is None else ", though every rank's loss was"
        self._in_a_row += 1

        if self.policy == "raise":
            raise FloatingPointError(
                f"update {number} was not applied: {cause}. To pass over such updates, give "
                "prepare nonfinite='skip'."
            )
        if not update.applied and self._in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{self._in_a_row} updates in a row were skipped, the last being update {number}: "
                f"{cause}. Training has stopped; look at the data and the learning rate."
            )
        if update.applied:
            frames.warn(
                f"update {number} was applied and has ruined the weights: {cause}. To prevent "
                "this, leave out nonfinite='apply'.",
                RuntimeWarning,
            )
        else:
            frames.warn(f"update {number} was skipped: {cause}.", RuntimeWarning)
