"""Making an update, and stepping the schedulers after it."""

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
    """Notes where the user's loop on one rank steps a scheduler itself.

    It intercepts the method on the scheduler's class. On the object, the intercept would be in its
    `state_dict`, which is all of its attributes.

    Attributes:
        lines: For each scheduler that an engine is training with, by its `id`, the first line that
            has stepped it, or None.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches, self._classes = patches, set[type]()
        self.lines: dict[int, str | None] = {}

    def watch(self, scheduler: Any) -> None:
        """Forget the steps so far, and note the next."""
        self.lines[id(scheduler)] = None
        if (kind := type(scheduler)) not in self._classes and hasattr(kind, "step"):
            self._classes.add(kind)
            self._patches.intercept(kind, "step", self._on_step)

    def _on_step(self, kind: type, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.lines.get(id(args[0]), "") is None:
            self.lines[id(args[0])] = frames.user_line()
        return step(*args, **kwargs)


class Schedulers:
    """Steps each scheduler once for each update, and refuses a loop that steps it as well.

    Such a call cannot be ignored, as it may mean "once an epoch". Nor can it be refused on the
    spot, as training may be over. So it is noted, and the engine's next batch is refused.

    Args:
        given: Schedulers, or functions that make one from an optimizer.
        optimizers: The engine's. A lone function is called with each, and else each with its own.
        steps: The rank's.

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
        #: False until the first batch, and the first after a restore. Until then steps skip ahead.
        self.are_watched = False
        for scheduler in self.all:
            steps.watch(scheduler)

    def refuse_extra_steps(self) -> None:
        """Refuse to train on after an extra step."""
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
        """Step each of them."""
        for scheduler in self.all:
            self._steps.lines[id(scheduler)] = ""  # so that this one is not noted
            scheduler.step()
            self._steps.watch(scheduler)


# The update. `engine.step()`, `optimizer.step()` and `optimizer.step(closure)` all end here.


#: Replicas are compared after updates 1, 2, 4 and so on, and at this interval.
_COMPARE_EVERY = 32


class _Skipped(Exception):
    """Ends an optimizer's step at the first evaluation of its closure, which was not finite."""


class Updater:
    """Makes one engine's updates: shared, unscaled, clipped, checked, scheduled and counted.

    Attributes:
        count: How many windows have ended.
        norm: The last update's gradient norm.
        loss: Its loss, as the mean over all ranks, or None if `engine.backward` had no part in it.
        schedulers: Those that it steps.
        compares: Whether it keeps the copies of the weights equal.
        is_torn: Whether an update or a load has begun to change the state, and has not finished.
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
        #: Whether weights have been loaded, after which the next update compares them too.
        self._were_loaded = False
        #: The ranks that must get the same batches as some rank of the group does.
        self._others = frozenset(strategy.layout.ranks).difference(scope.group.members)
        self._optimized = len(parameters_of(strategy.optimizers))
        scope.exit_hooks.on_clean_exit(self.readbacks.flush)

    def note_loss(self, loss: torch.Tensor, factor: float) -> None:
        """Add a batch's share to the window's loss. With a factor of 0, even NaN adds nothing."""
        value = dtensors.gathered(loss.detach()) if dtensors.is_dtensor(loss) else loss.detach()
        value = value.reshape(()).to(self._group.device, torch.float32, non_blocking=True)
        # This also makes a copy, as it must: a CUDA graph uses the loss's own memory again.
        share = value * factor if factor else torch.zeros_like(value)
        so_far = self._strategy.own_loss
        self._strategy.own_loss = share if so_far is None else so_far + share

    def note_loaded_weights(self) -> None:
        """Make the running statistics that were just loaded those to go back to after a NaN."""
        self._statistics.remember()
        self._were_loaded = True

    def check(self) -> None:
        """Refuse an update that could not be right, before anything has changed."""
        self.schedulers.refuse_extra_steps()
        strategy = self._strategy
        if (count := len(parameters_of(strategy.optimizers))) != self._optimized:
            check_optimizers(strategy.model, strategy.optimizers)  # after `add_param_group`
            self._optimized = count
        self._group.state.progress.announce_update(self._others)

    def average_gradients(self) -> None:
        """Give every rank the mean of the gradients."""
        with torch.inference_mode(False):  # DDP may make buckets now, for later passes to fill
            self._strategy.share_gradients()
            if self.compares and len(self._strategy.layout.peers) > 1:
                when = f"in update {self.count + 1}" if self._is_due(self.count + 1) else None
                replicas.average_along_peers(self._strategy, when)
        self._arrivals.note_settled(are_averaged=True)

    def share(self) -> None:
        """Average whatever no backward pass has, and give every rank the leader's buffers."""
        if not self._arrivals.are_averaged:
            self.average_gradients()
        self._strategy.share_buffers()

    def update(self, is_weightless: bool) -> bool:
        """Update from the window's gradients, and say whether that was applied.

        Args:
            is_weightless: Whether every batch had weight 0, so that there is nothing to apply.
        """
        with tracing.named_range("update"):
            if is_weightless:
                self.loss = None
                return self._conclude(applied=False)
            self.share()
            self.is_torn = True
            with self._strategy.stepping():
                update = self._strategy.update(skip_nonfinite=self._skips)
            self.is_torn = update.applied
            self._take_loss()
            return self._conclude(self._examine(update, self._strategy.own_loss))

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
        own_losses = [] if self._strategy.own_loss is None else [self._strategy.own_loss]
        self.loss = None

        def average_and_clip(loss: Any) -> None:
            self.share()
            update = self._strategy.clip_gradients(skip_nonfinite=self._skips)
            if not updates:  # the loss is that of the weights which the update began with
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
            if loss is not None:  # an optimizer decides by it whether to evaluate again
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
                self.is_torn = True
                with self._strategy.stepping():
                    result = step(closure)
            except _Skipped as skipped:
                result, self.is_torn = skipped.args[0], False
            applied = not updates or self._examine(updates[0], next(iter(own_losses), None))
            return self._conclude(applied), result

    def _is_due(self, number: int) -> bool:
        """Whether the ranks' copies are compared at this update."""
        is_regular = number.bit_count() == 1 or number % _COMPARE_EVERY == 0
        return self.compares and (self._were_loaded or is_regular)

    def _take_loss(self) -> None:
        # Every rank takes part, since one cannot know whether the others have a loss.
        mean = self._strategy.average_loss()
        self.loss = None if self._strategy.own_loss is None else mean

    def _examine(self, update: Update, own_loss: torch.Tensor | None) -> bool:
        """Deal with an update that was not finite, and say whether it was applied."""
        self.norm = update.norm
        if update.applied:
            self._statistics.remember()
        else:
            self._statistics.repair()
        torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights
        self._nonfinite.examine(self.count + 1, update, own_loss)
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
