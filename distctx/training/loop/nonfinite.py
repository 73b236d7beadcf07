"""Detecting an update whose gradient is NaN or infinite, and handling it."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, module_private
from distctx._internal import accelerator, frames
from distctx._internal.patches import Patches
from distctx._internal.ranks import name_ranks
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.training.strategy import Update

# Reading values from the device without making it wait.
#
# Reading a device tensor stops the host until the device has caught up, and the device then idles
# until the host has queued more work. So a check that is not urgent starts a copy now, and reads it
# two updates later, when it has long arrived. The delay is a fixed number of updates rather than
# "when ready". That way every rank runs the check at the same update, and the check may make
# collective calls.


_DELAY = 2


class Readbacks:
    """One engine's checks that are waiting for a value to be copied from the device to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: Each check, with the number of the update at which it is due.
        self._pending: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._updates = 0

    def request(self, value: torch.Tensor, look: Callable[[torch.Tensor], None]) -> None:
        """Call `look` with a CPU copy of `value`: at once on a CPU rank, else two updates later."""
        if self._device.type == "cpu":
            look(value)
            return
        copy = value.to("cpu", non_blocking=True)
        arrived = accelerator.mark_current_work(self._device)

        def deliver() -> None:
            arrived.synchronize()
            look(copy)

        self._pending.append((self._updates + _DELAY, deliver))

    def advance(self) -> None:
        """Count an update, and run the checks that are now due."""
        self._updates += 1
        self.flush(until=self._updates)

    def flush(self, until: float = math.inf) -> None:
        """Run the checks that are due by update `until`, which by default is all of them."""
        while self._pending and self._pending[0][0] <= until:
            _, deliver = self._pending.popleft()
            deliver()


# What all ranks do about an update whose gradient is NaN or infinite.
#
# The gradient is averaged before it is checked, so every rank reaches the same verdict without
# communicating. Only if something is wrong do the ranks exchange details, to find the cause.


_MOST_SKIPS_IN_A_ROW = 100


class NonfiniteWatch:
    """Applies one engine's `nonfinite=` policy."""

    def __init__(self, group: Group, policy: str, readbacks: Readbacks) -> None:
        self._policy = policy
        self._group, self._readbacks = group, readbacks
        self._in_a_row = 0

    def examine(self, number: int, update: Update, loss: torch.Tensor | None) -> None:
        """Warn or raise if update `number` was not finite. `loss` is this rank's loss for it."""

        def look(norm: torch.Tensor) -> None:
            if math.isfinite(norm):
                self._in_a_row = 0
            else:
                self._report(number, update, loss)

        if not update.applied:
            self._report(number, update, loss)
        elif self._policy == "apply" and update.norm is not None:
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
            return  # a scaler finds its scale by overflowing now and then, which is no fault
        parameter = next((name for _, name in notes if name), None)
        if ranks:
            cause = f"the loss was not finite on {name_ranks(ranks)}"
        else:
            cause = f"the gradient{f' of {parameter}' if parameter else ''} is not finite"
            cause += "" if loss is None else ", though every rank's loss was"
        self._in_a_row += 1

        if self._policy == "raise":
            raise FloatingPointError(
                f"update {number} was not applied: {cause}. To skip such updates, give "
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


# Protecting BatchNorm's statistics from a batch that is not finite.
#
# Skipping the update protects the weights. But the forward pass has already put NaN into the
# running mean and variance, where it would stay for good and show only during evaluation.


class RunningStatistics:
    """A backup of a model's running means and variances, from the last good update or load."""

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        ]
        self._good = [tensor.clone() for tensor in self._current()]
        # This is an intercept, because a hook would end up in a copy or a pickle of the model.
        for module in {module for module, _ in self._places}:
            patches.intercept(module, module_private.LOAD_OWN_STATE, self._on_load)
            patches.keep_out_of_copies(module)

    def remember(self) -> None:
        """Update the backup from the model."""
        autograd_private.copy_all(self._good, self._current())

    def repair(self) -> None:
        """Replace each value that is no longer finite with the backup's."""
        for current, good in zip(self._current(), self._good, strict=True):
            current.copy_(torch.where(current.isfinite(), current, good))

    def _current(self) -> list[torch.Tensor]:
        return [getattr(module, name).data for module, name in self._places]

    def _on_load(self, module: nn.Module, load: Callable[..., None], *args: Any, **kw: Any) -> None:
        load(*args, **kw)
        for (owner, name), good in zip(self._places, self._good, strict=True):
            if owner is module:
                good.copy_(getattr(module, name).data)
