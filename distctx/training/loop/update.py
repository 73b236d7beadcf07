"""The update. `engine.step()`, `optimizer.step()` and `optimizer.step(closure)` all end here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distctx._adapters import tracing
from distctx._internal.patches import Patches
from distctx.collectives import lane
from distctx.collectives.reduce import reduce
from distctx.training.loop.nonfinite import NonfiniteWatch
from distctx.training.loop.readback import Readbacks
from distctx.training.loop.running_statistics import RunningStatistics
from distctx.training.loop.schedulers import Schedulers
from distctx.training.model import clipping
from distctx.training.model.replicas import ReplicaCheck
from distctx.training.optimizers import parameters_of
from distctx.training.options import LoopOptions, as_list, check_optimizers
from distctx.training.scope import Scope
from distctx.training.strategy import Strategy, Update


class _Skipped(Exception):
    """Ends an optimizer's step at the first evaluation of its closure, which was not finite."""


class Updater:
    """Makes one engine's updates: shared, unscaled, clipped, checked, scheduled and counted.

    Attributes:
        count: How many windows have ended.
        norm: The last update's gradient norm.
        schedulers: Those that it steps.
    """

    def __init__(
        self, scope: Scope, strategy: Strategy, patches: Patches, options: LoopOptions
    ) -> None:
        self._group, self._strategy = scope.group, strategy
        self.count = 0
        self.norm: torch.Tensor | None = None
        given = as_list(options.scheduler) or strategy.schedulers
        self.schedulers = Schedulers(given, strategy.optimizers, patches)
        self._readbacks = Readbacks(scope.group.device)
        self._nonfinite = NonfiniteWatch(scope.group, options.nonfinite, self._readbacks)
        self._skips = options.nonfinite != "apply"
        self._statistics = RunningStatistics(strategy.model, patches)
        self._replicas = ReplicaCheck(scope.group, strategy) if options.compare_weights else None
        self._optimized = len(parameters_of(strategy.optimizers))
        #: This rank's losses in the window, to say whose was not finite.
        self._losses: list[torch.Tensor] = []
        scope.exit_hooks.on_clean_exit(self._readbacks.flush)

    def note_loss(self, loss: torch.Tensor) -> None:
        """Keep a copy of a batch's loss, since a CUDA graph uses the loss's own memory again."""
        self._losses.append(loss.detach().clone())

    def forget_losses(self) -> None:
        """Note that the gradients of the losses so far are gone."""
        self._losses = []

    def note_loaded_weights(self) -> None:
        """Make the running statistics that were just loaded those to go back to after a NaN."""
        self._statistics.remember()

    def finish_checks(self) -> None:
        """Look now at whatever is still on its way from the device. Collective."""
        self._readbacks.flush()

    def check(self) -> None:
        """Refuse an update that could not be right, before anything has changed."""
        self.schedulers.refuse_extra_steps()
        strategy = self._strategy
        if (count := len(parameters_of(strategy.optimizers))) != self._optimized:
            check_optimizers(strategy.model, strategy.optimizers)  # after `add_param_group`
            self._optimized = count
        self._group.state.progress.announce_update()

    def share(self) -> None:
        """Give every rank the mean of the gradients, and the leader's buffers."""
        with torch.inference_mode(False):  # DDP may make buckets now, for later passes to fill
            self._strategy.share_gradients()
        self._strategy.share_buffers()

    def update(self, is_weightless: bool, was_zeroed: bool) -> bool:
        """Update from the window's gradients, and say whether that was applied.

        Args:
            is_weightless: Whether every batch had weight 0, so that there is nothing to apply.
            was_zeroed: Whether the loop has zeroed the gradients.
        """
        with tracing.named_range("update"):
            if is_weightless or (was_zeroed and not self._strategy.exposes_gradients):
                return self._conclude(applied=not is_weightless)
            self.share()
            with self._strategy._stepping():
                update = self._strategy.update(skip_nonfinite=self._skips)
            return self._conclude(self._examine(update))

    def update_by_closure(
        self, step: Callable[[Any], Any], evaluate: Callable[[], Any], has_gradients: bool
    ) -> tuple[bool, Any]:
        """Let the optimizer update from the evaluations that it asks for.

        Args:
            step: The optimizer's own `step`.
            evaluate: Runs the user's closure, and returns its loss.
            has_gradients: Whether the optimizer also starts from gradients that it has already.

        Returns:
            Whether the update was applied, and what `step` returned.
        """
        updates: list[Update] = []
        losses: list[Any] = [None]

        def treat_gradients() -> None:
            self.share()
            measured = clipping.clip(self._strategy._gradients, self._strategy.clip_norm)
            is_good = not self._skips or bool(measured.norm.isfinite())
            if updates and not is_good:
                raise FloatingPointError(
                    f"evaluation {len(updates) + 1} of the closure in update {self.count + 1} is "
                    "not finite, and the optimizer has moved the weights already. Restore a "
                    "checkpoint, and lower the learning rate."
                )
            updates.append(Update(is_good, measured.norm, False, measured.first_nonfinite))
            if not is_good:
                raise _Skipped

        def closure() -> Any:
            loss = evaluate()
            if loss is not None:  # an optimizer decides by it whether to evaluate again
                own = loss.detach() if isinstance(loss, torch.Tensor) else loss
                loss = reduce(self._group, own, "mean", None, None, False, "a closure's loss")
                if not self._losses:
                    self.note_loss(torch.as_tensor(own))
            losses.append(loss)
            treat_gradients()
            return loss

        with tracing.named_range("update"):
            try:
                if has_gradients:
                    treat_gradients()
                with self._strategy._stepping():
                    result = step(closure)
            except _Skipped:
                result = losses[-1]
            return self._conclude(self._examine(updates[0]) if updates else True), result

    def _examine(self, update: Update) -> bool:
        """Deal with an update that was not finite, and say whether it was applied."""
        self.norm = update.norm
        if update.applied:
            self._statistics.remember()
        else:
            self._statistics.repair()
        torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights
        self._nonfinite.examine(self.count + 1, update, self._losses)
        return update.applied

    def _conclude(self, applied: bool) -> bool:
        """Step the schedulers, count the update, and make the checks that are due."""
        if applied:
            self.schedulers.step()
        self.count += 1
        self._readbacks.advance()
        if self._replicas:
            self._replicas.after_update(self.count, self._readbacks)
        lane.after_update(self._group, self.count)
        return applied
