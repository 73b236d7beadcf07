"""Making an optimizer update, and stepping the learning-rate schedulers after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from distctx._adapters import dtensors, tracing
from distctx._internal import frames
from distctx._internal.patches import Patches
from distctx.collectives import lane
from distctx.collectives.reduce import reduce
from distctx.errors import UsageError
from distctx.training.loop.nonfinite import NonfiniteWatch, Readbacks, RunningStatistics
from distctx.training.model import replicas
from distctx.training.model.arrivals import Arrivals
from distctx.training.options import (
    LoopOptions,
    as_list,
    check_optimizers,
    check_schedulers,
    parameters_of,
)
from distctx.training.strategy import Scope, Strategy, Update

# The learning-rate schedulers that an engine steps.


class SchedulerSteps:
    """Records where the user's loop on one rank calls `step()` on an engine's scheduler.

    It intercepts the method on the scheduler's class. An intercept on the object would end up in
    the scheduler's `state_dict`, which holds all of its attributes.

    Attributes:
        lines: By the `id` of each watched scheduler, the first line of the user's code that has
            stepped it, or None.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches, self._classes = patches, set[type]()
        self.lines: dict[int, str | None] = {}

    def watch(self, scheduler: Any) -> None:
        """Forget the scheduler's steps so far, and record the next one."""
        self.lines[id(scheduler)] = None
        if (kind := type(scheduler)) not in self._classes and hasattr(kind, "step"):
            self._classes.add(kind)
            self._patches.intercept(kind, "step", self._on_step)

    def _on_step(self, kind: type, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.lines.get(id(args[0]), "") is None:
            self.lines[id(args[0])] = frames.user_line()
        return step(*args, **kwargs)


class Schedulers:
    """Steps each scheduler once per update, and refuses a loop that also steps it.

    The loop's own call cannot be ignored, because it may mean "once an epoch". It cannot be refused
    on the spot either, because training may be over. So the call is recorded, and the engine raises
    at its next batch.

    Args:
        given: Schedulers, or functions that make a scheduler from an optimizer. A single function
            is called with each optimizer. Otherwise there must be one entry for each optimizer.
        optimizers: The engine's optimizers.
        steps: This rank's record of scheduler steps.

    Attributes:
        all: The schedulers.
    """

    def __init__(
        self, given: Sequence[Any], optimizers: Sequence[Optimizer], steps: SchedulerSteps
    ) -> None:
        if not all(hasattr(each, "step") for each in given):
            given = list(given) * len(optimizers) if len(given) == 1 else given
            if len(given) != len(optimizers):
                raise UsageError(
                    f"prepare got {len(given)} schedulers for {len(optimizers)} optimizers, and "
                    "some are functions. Pass one function, or one for each optimizer."
                )
            given = [
                each if hasattr(each, "step") else each(optimizer)
                for each, optimizer in zip(given, optimizers, strict=True)
            ]
            check_schedulers(given, ())
        self.all, self._steps = list(given), steps
        #: False until the first batch, and again after a restore. During that time the user may
        #: step a scheduler to fast-forward it.
        self.are_watched = False
        for scheduler in self.all:
            steps.watch(scheduler)

    def refuse_extra_steps(self) -> None:
        """Raise if the loop has stepped one of the schedulers itself."""
        for scheduler in self.all:
            if self.are_watched and (line := self._steps.lines[id(scheduler)]):
                raise UsageError(
                    f"scheduler.step() was called at {line}, but the engine steps its scheduler at "
                    "each update, so the schedule would run too fast. Remove that call, or step "
                    "the scheduler yourself and do not give it to prepare."
                )
            self._steps.watch(scheduler)
        self.are_watched = True

    def step(self) -> None:
        """Step each scheduler."""
        for scheduler in self.all:
            self._steps.lines[id(scheduler)] = ""  # so that this step is not recorded
            scheduler.step()
            self._steps.watch(scheduler)


# The update. `engine.step()`, `optimizer.step()` and `optimizer.step(closure)` all end here.


#: Replicas are compared after updates 1, 2, 4 and so on, and at this interval.
_COMPARE_EVERY = 32


class _Skipped(Exception):
    """Aborts `optimizer.step(closure)` if the first gradient is not finite. It carries the loss."""


class Updater:
    """Makes one engine's updates: it averages, unscales, clips, checks, applies and counts them.

    Attributes:
        count: The number of updates so far, including those that were skipped.
        norm: The last update's gradient norm.
        loss: The last update's loss, averaged over all ranks. It is None if `engine.backward` made
            none of its backward passes.
        schedulers: The schedulers that it steps.
        readbacks: The checks that are still waiting for a value from the device. Flushing them is
            collective.
        compares: Whether it compares the ranks' replicas of the weights, and keeps them equal.
        is_torn: Whether an update or a restore has begun to change the state, and has not finished.
    """

    def __init__(
        self,
        scope: Scope,
        strategy: Strategy,
        arrivals: Arrivals,
        patches: Patches,
        options: LoopOptions,
    ) -> None:
        self._group, self._strategy, self._arrivals = scope.group, strategy, arrivals
        self.count, self.is_torn = 0, False
        self.norm: torch.Tensor | None = None
        self.loss: torch.Tensor | None = None
        given = as_list(options.scheduler) or strategy.schedulers
        self.schedulers = Schedulers(given, strategy.optimizers, scope.engines.scheduler_steps)
        self.readbacks = Readbacks(scope.group.device)
        self._nonfinite = NonfiniteWatch(strategy.holders.group, options.nonfinite, self.readbacks)
        self._skips = options.nonfinite != "apply"
        self._statistics = RunningStatistics(strategy.model, patches)
        self.compares = options.compare_weights and strategy.holders.stage.size > 1
        #: Whether weights were loaded since the last update, so that the next one compares them.
        self._were_loaded = False
        #: The ranks outside the data-parallel group that hold a part of the model. Each must get
        #: the same batches as some rank of the group.
        self._others = frozenset(strategy.layout.ranks).difference(scope.group.members)
        self._optimized = len(parameters_of(strategy.optimizers))
        scope.exit_hooks.on_clean_exit(self.readbacks.flush)

    def note_loss(self, loss: torch.Tensor, factor: float) -> None:
        """Add `loss * factor` to the window's loss. With a factor of 0, even NaN adds nothing."""
        value = dtensors.gathered(loss.detach()) if dtensors.is_dtensor(loss) else loss.detach()
        value = value.reshape(()).to(self._group.device, torch.float32, non_blocking=True)
        # This also makes a copy, which is needed because a CUDA graph reuses the loss's memory.
        share = value * factor if factor else torch.zeros_like(value)
        so_far = self._strategy.own_loss
        self._strategy.own_loss = share if so_far is None else so_far + share

    def note_loaded_weights(self) -> None:
        """Remember the loaded BatchNorm statistics, and compare the replicas at the next update."""
        self._statistics.remember()
        self._were_loaded = True

    def begin(self) -> None:
        """Raise if the coming update would be wrong. If it would not, it has now begun."""
        self.schedulers.refuse_extra_steps()
        strategy = self._strategy
        if (count := len(parameters_of(strategy.optimizers))) != self._optimized:
            check_optimizers(strategy.model, strategy.optimizers)  # after `add_param_group`
            self._optimized = count
        # From here on the loaders count their batches as used, though the weights are still the
        # old ones. A save from a signal handler would then lose those batches.
        self.is_torn = True
        self._group.state.progress.announce_update(self._others)

    def average_gradients(self) -> None:
        """Average the gradients over the ranks."""
        with torch.inference_mode(False):  # DDP may make buckets now, for later passes to fill
            self._strategy.share_gradients()
            if self.compares and len(self._strategy.layout.peers) > 1:
                when = f"in update {self.count + 1}" if self._is_due(self.count + 1) else None
                replicas.average_along_peers(self._strategy, when)
        self._arrivals.note_settled(are_averaged=True)

    def share(self) -> None:
        """Average the gradients unless that is done already, and broadcast the leader's buffers."""
        if not self._arrivals.are_averaged:
            self.average_gradients()
        self._strategy.share_buffers()

    def update(self, is_weightless: bool) -> bool:
        """Update from the window's gradients, and return whether the update was applied.

        Args:
            is_weightless: Whether every batch had weight 0, so that there is nothing to apply.
        """
        with tracing.named_range("update"):
            if is_weightless:
                self.loss = None
                return self._conclude(applied=False)
            self.share()
            with self._strategy.stepping():
                update = self._strategy.update(skip_nonfinite=self._skips)
            self._take_loss()
            return self._conclude(self._examine(update, self._strategy.own_loss))

    def update_by_closure(
        self, step: Callable[[Any], Any], evaluate: Callable[[], Any], has_gradients: bool
    ) -> tuple[bool, Any]:
        """Update through `optimizer.step(closure)`, averaging and clipping at each evaluation.

        Args:
            step: The optimizer's original `step`.
            evaluate: Runs the user's closure, and returns its loss.
            has_gradients: Whether there are gradients already, which the optimizer may use too.

        Returns:
            Whether the update was applied, and what `step` returned.
        """
        updates: list[Update] = []
        own_losses = [] if self._strategy.own_loss is None else [self._strategy.own_loss]
        self.loss = None

        def average_and_clip(loss: Any) -> None:
            self.share()
            update = self._strategy.clip_gradients(skip_nonfinite=self._skips)
            if not updates:  # `engine.loss` is the loss before the weights have moved
                self._take_loss()
            elif not update.applied:
                raise FloatingPointError(
                    f"evaluation {len(updates) + 1} of the closure in update {self.count + 1} is "
                    "not finite, and the optimizer has moved the weights already. Restore a "
                    "checkpoint, and lower the learning rate."
                )
            updates.append(update)
            if not update.applied:
                raise _Skipped(loss)

        def closure() -> Any:
            loss = evaluate()
            if loss is not None:  # all ranks must decide alike whether to evaluate again
                own = loss.detach() if isinstance(loss, torch.Tensor) else loss
                loss = reduce(self._group, own, "mean", None, None, False, "a closure's loss")
                own_losses.append(torch.as_tensor(own).clone())
            elif self._strategy.own_loss is not None:
                own_losses.append(self._strategy.own_loss)
            average_and_clip(loss)
            return loss

        with tracing.named_range("update"):
            try:
                if has_gradients:
                    average_and_clip(None)
                with self._strategy.stepping():
                    result = step(closure)
            except _Skipped as skipped:
                result = skipped.args[0]
            applied = not updates or self._examine(updates[0], next(iter(own_losses), None))
            return self._conclude(applied), result

    def _is_due(self, number: int) -> bool:
        """Whether the replicas are compared at the update with this number."""
        is_regular = number.bit_count() == 1 or number % _COMPARE_EVERY == 0
        return self.compares and (self._were_loaded or is_regular)

    def _take_loss(self) -> None:
        # Every rank takes part, because it cannot know whether the others have a loss.
        mean = self._strategy.average_loss()
        self.loss = None if self._strategy.own_loss is None else mean

    def _examine(self, update: Update, own_loss: torch.Tensor | None) -> bool:
        """Report an update that was not finite, and return whether the update was applied."""
        self.norm = update.norm
        if update.applied:
            self._statistics.remember()
        else:
            self._statistics.repair()
        torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights
        try:
            self._nonfinite.examine(self.count + 1, update, own_loss)
        except Exception:
            # Whoever catches the error of `nonfinite="raise"` may save the untouched weights.
            self.is_torn = update.applied
            raise
        return update.applied

    def _conclude(self, applied: bool) -> bool:
        """Step the schedulers, count the update, and make the checks that are due."""
        if applied:
            self.schedulers.step()
        self.count += 1
        self.is_torn = False
        self.readbacks.advance()
        if self._is_due(self.count):
            replicas.compare(self._strategy, f"after update {self.count}", self.readbacks)
        self._were_loaded = False
        lane.after_update(self._group, self.count)
        return applied
