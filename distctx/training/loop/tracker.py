"""Following the user's training loop for one engine, and carrying out each of its calls.

`window.py` has the table that says which call is allowed when. This module does the work.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from distctx._adapters import autograd_private, dtensors
from distctx._internal import frames, observer, random_state
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.errors import UsageError
from distctx.training.loop.update import Updater
from distctx.training.loop.window import AFTER_STEP, Event, Phase, Window, transition
from distctx.training.model import arrivals, blocks
from distctx.training.model.arrivals import Arrivals, GradientSnapshot
from distctx.training.options import LoopOptions, parameters_of
from distctx.training.strategy import Action, Scope, Strategy

_NOT_DIVIDED = (
    "a batch of a longer or weighted window had only a plain backward pass. That does not scale "
    "the loss by the batch's weight in the accumulation window. Call engine.backward(loss) in "
    "place of loss.backward()."
)
_EDITED = (
    "gradients were edited in the middle of a window of gradient accumulation, when they do not "
    "yet include all of its batches. Clipping there gives other weights than on one process, and "
    "zeroing would drop part of the window. Give prepare clip_norm=, or edit the gradients only "
    "`if engine.will_update:`."
)
_EDITED_UNSHARED = (
    "gradients were edited while they were still only this rank's, so clipping would give other "
    "weights than on one process. A plain backward pass through a model in eval mode does not "
    "average them. Give prepare clip_norm=, call model.train(), or use engine.backward(loss)."
)
_UNEQUAL_PASSES = (
    "Each loss.backward() through a prepared model averages its gradients, so all ranks must\n"
    "call it equally often. To accumulate gradients, use engine.accumulate and engine.backward.\n"
    "For a gradient on one rank alone, use torch.autograd.grad, eval mode or a leader guard."
)
_LEFT_OVER = (
    "a plain backward pass has added to the gradients of a window whose loop was left. The "
    "gradients of that unfinished accumulation window must be dropped, and the new ones would be "
    "lost with them. Call engine.discard() or zero_grad() after leaving a loop over "
    "engine.accumulate()."
)


def refuse(strategy: Strategy, action: Action) -> None:
    """Raise `UsageError` if the strategy cannot support `action`."""
    if reason := strategy.refusal(action):
        raise UsageError(reason)


class LoopTracker:
    """Turns the loop's calls into events of one engine's accumulation window, and carries them out.

    A *plain* backward pass is one that the engine has not started, such as the user's own
    `loss.backward()` or that of a pipeline schedule.

    Attributes:
        strategy: Averages the gradients and steps the optimizers.
        window: Where the engine is in its accumulation window.
        outside: Handles the gradients that other engines' backward passes send into this model.
        updater: Makes the update.
        has_unused_batches: Whether `accumulate` has handed out batches that no update has used.
        is_in_backward: Whether the engine is running a backward pass of its own.
        is_evaluating: Whether the loop is inside `engine.evaluating()` or `engine.editing()`.
        is_superseded: Whether a later engine has some of the same parameters. That engine then
            averages the gradients of plain backward passes.
    """

    def __init__(self, scope: Scope, strategy: Strategy, options: LoopOptions) -> None:
        patches = scope.exit_hooks.new_patches()
        self.group, self.strategy, self._engines = scope.group, strategy, scope.engines
        self.window = Window(strategy.accumulation_steps or 1)
        self._arrivals = Arrivals(patches, self._note_arrival)
        #: The gradients as the engine's last backward pass left them, if the loop must not edit
        #: them before the engine's next call.
        self._snapshot: GradientSnapshot | None = None
        self._has_new_gradients = False
        self.outside = OutsideGradients(strategy, options.outside_gradients)
        self.updater = Updater(scope, strategy, self._arrivals, patches, options)
        self.has_unused_batches = False
        #: The token of the `accumulate` whose loop was left. See `settle`.
        self._left: object = None
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Whether the model is a pipeline stage that has run since the last update. It must then
        #: take part in the next update, even if it has nothing to train.
        self._stage_has_run = False
        for root in blocks.roots(strategy.model) if strategy.holders.has_stages else ():
            patches.add_hook(root.register_forward_pre_hook(torch.compiler.disable(self._note_run)))
        self._warned_of_precision = False
        self.is_in_backward = self.is_evaluating = self.is_superseded = False
        #: The ids of the running plain backward passes that have reached this model.
        self._plain_passes: set[int] = set()
        if strategy.optimizers:
            self._arrivals.leave_unhooked(strategy.report_gradients(self._arrivals))
            self._arrivals.watch(strategy.parameters())

    # The engine's own calls

    def backward(self, loss: torch.Tensor) -> None:
        """Carry out `engine.backward`: check the loop so far, and run the backward pass."""
        self.group.check_open("engine.backward")
        self._check_loss(loss)
        self.updater.schedulers.refuse_extra_steps()
        self._begin_unannounced_batch()
        transition(self.window.phase, Event.BACKWARD)  # so that an error comes before the pass
        self.outside.check()
        if kept := self._engines.kept_gradients:
            for parameter in self.strategy.parameters():
                kept.drop(parameter)
        self._refuse_changes()
        if (reason := self.strategy.refusal("edit")) and self._has_only_plain_gradients():
            raise UsageError(reason)
        self.updater.note_loss(loss, self.window.role.factor)
        self._add_gradient(loss)

    def step(self) -> bool:
        """Carry out `engine.step`, and return whether a window has ended with an update."""
        self.group.check_open("engine.step")
        self.settle()
        window = self.window
        was_stepped = window.phase in (Phase.UPDATED, Phase.PASSED)
        if not was_stepped or self._has_only_plain_passes():
            self._adopt_other_gradients()
            if window.role.last and (window.has_gradients or window.phase is Phase.ZEROED):
                self._update()
            elif window.role.last and window.phase is not Phase.DISCARDED:
                frames.warn(
                    "engine.step() made no update, because this window had no backward pass. To "
                    "skip a batch, skip step() too."
                )
            self._end_batch()
        updated = window.phase is Phase.UPDATED
        window.take(Event.ENGINE_STEP)
        if window.source is None:
            window.take(Event.NEXT_BATCH)
        return updated

    def discard(self) -> None:
        """Carry out `engine.discard`."""
        self.settle(needs_gradients=False)
        window = self.window
        if window.has_gradients or not self.group.blocking_guard():
            # The gradients may already include other ranks', so one rank cannot drop them alone.
            objects.named_barrier(self.group, "engine.discard()")
        if window.phase is Phase.TAKEN:
            self._give_up_window()
        window.take(Event.DISCARD)
        self._drop_gradients()

    def restart(self) -> None:
        """Abandon the current window, because a checkpoint is being restored."""
        self._give_up_window()
        self._drop_gradients()
        self.has_unused_batches = False

    def settle(self, needs_gradients: bool = True) -> None:
        """If the user has left a loop over `accumulate`, abandon its unfinished window now.

        Leaving the loop does not do so by itself, because another loop may continue with the same
        iterator. The window ends only when the engine is used without that iterator.

        Args:
            needs_gradients: Whether to raise if a plain backward pass has added to the window since
                the loop was left, because the caller would lose those gradients.
        """
        if self._left is not None and self._left is self.window.source:
            if needs_gradients and self._was_added_to():
                raise UsageError(_LEFT_OVER)
            self._give_up_window()

    # Called by `accumulate`

    def finish_window(self, source: object) -> None:
        """Before `source` begins a new window, finish or abandon the previous one.

        If the loop has skipped the last batch of that window, this makes its update.
        """
        window = self.window
        if window.source is not source:
            self._give_up_window()
        elif window.phase is Phase.BACKWARD:
            raise UsageError(
                "the last batch of a window had engine.backward() but no engine.step(). Call that "
                "for every batch, or call engine.discard() to go without the update."
            )
        elif window.has_gradients:
            window.take(Event.NEXT_BATCH)
            self._adopt_other_gradients()
            self._update()
            self._end_batch()

    def note_going_on(self) -> None:
        """Note that the loop has asked for another batch, so it was not left for good."""
        self._left = None

    def note_break(self, source: object, at_first_batch: bool) -> None:
        """Note that a loop over `source` was left early. Another loop may still continue it."""
        window = self.window
        if window.source is not source:
            return
        if at_first_batch and window.phase is Phase.EMPTY and window.role.length > 1:
            window.take(Event.CLOSE_UNUSED)
        elif not (at_first_batch and window.phase is Phase.CARRYING):  # as `next(iter(loop))`
            self._left = source

    def note_end(self, source: object) -> None:
        """Note that no more batches will come from `source`."""
        if self.window.source is source:
            self._give_up_window()

    # Called by `Engines`, for the loop's own calls of `optimizer.step` and `zero_grad`

    def step_optimizer(self, optimizer: Optimizer) -> None:
        """Carry out `optimizer.step()`.

        At the end of a window, this updates once the loop has called it on every optimizer.
        """
        self.settle()
        window = self.window
        if window.phase is not Phase.PARTLY_STEPPED:
            self._stepped.clear()
            self._adopt_other_gradients()
            if window.phase not in (Phase.CARRYING, Phase.BACKWARD, Phase.ZEROED):
                return
        self._stepped.add(optimizer)
        if not window.role.last:
            window.take(Event.EARLY_OPTIMIZER_STEP)
        elif all(each in self._stepped for each in self.strategy.optimizers):
            self._update()
        else:
            window.take(Event.PARTIAL_STEP)
            return
        self._end_batch()

    def step_with_closure(self, step: Callable[[Any], Any], closure: Callable[[], Any]) -> Any:
        """Carry out `optimizer.step(closure)`, whose backward passes run inside the step."""
        self._begin_unannounced_batch()
        window = self.window
        if window.phase not in AFTER_STEP:
            transition(window.phase, Event.BACKWARD)  # raises a more specific error, if one applies
        refuse(self.strategy, "closure")
        if window.role.length > 1:
            raise UsageError(
                "optimizer.step(closure) would see one batch of a longer window, and not all of "
                "them. Leave out engine.accumulate, and loop over the batches inside the closure."
            )
        if len(self.strategy.optimizers) > 1:
            raise UsageError(
                "optimizer.step(closure) steps only some of the engine's optimizers, but an engine "
                "updates with all of them at once. Call prepare once for each optimizer."
            )
        self._adopt_other_gradients()

        def evaluate() -> Any:
            window.take(Event.BEGIN_CLOSURE)
            loss = closure()
            self._adopt_other_gradients()
            window.take(Event.BEGIN_UPDATE)
            return loss if loss is None else loss * window.role.factor

        result = self._update(step, evaluate)
        self._end_batch()
        return result

    def allows_zero_grad(self) -> bool:
        """Whether `zero_grad()` should take effect. Between two batches of a window it must not."""
        self.settle(needs_gradients=False)
        window = self.window
        if window.role.length > 1:
            window.take(Event.ZERO_GRAD_IN_WINDOW)
        if not window.has_gradients or (window.phase is Phase.BACKWARD and window.role.length == 1):
            return True
        if window.phase is not Phase.PARTLY_STEPPED and self._was_added_to():
            raise UsageError(
                "zero_grad() came after a backward pass of your own in the middle of an "
                "accumulation window, and would drop part of the window with it. To get a gradient "
                "without adding to the accumulated ones, use torch.autograd.grad."
            )
        return False

    def note_zero_grad(self, of_all: bool) -> None:
        """Note that `zero_grad()` has zeroed all gradients, or only those of one optimizer."""
        # Zeroing each `grad` reaches neither ZeRO's shards nor the state of a loss scaler.
        is_out_of_reach = self.strategy.refusal("partial zero_grad")
        self._arrivals.note_settled(are_averaged=False)
        if of_all:
            self.window.take(Event.ZERO_GRAD)
            self.outside.forget()
            self.strategy.own_loss = None
        elif self.window.has_gradients:
            refuse(self.strategy, "partial zero_grad")
        if is_out_of_reach:
            self._drop_gradients()

    # The user's own backward passes

    def _note_run(self, module: torch.nn.Module, inputs: Any) -> None:
        self._stage_has_run |= torch.is_grad_enabled()

    def _note_arrival(self, parameter: torch.Tensor) -> None:
        self._has_new_gradients = True
        self.strategy.note_gradient(parameter)
        number = autograd_private.backward_id()
        if not (self.is_in_backward or number < 0 or number in self._plain_passes):
            self._plain_passes.add(number)
            autograd_private.after_outermost_backward(self._end_plain_pass_of_all)

    def _end_plain_pass_of_all(self) -> None:
        """End a plain backward pass for every engine that it has reached.

        The pass may reach the engines in any order, but all ranks must average in the same order.
        """
        for each in self._engines.others(None):
            if each._plain_passes:
                each._end_plain_pass()

    @collective
    def _end_plain_pass(self) -> None:
        """Average the gradients of a `loss.backward()` that trains the model, as DDP would.

        The loop's own clipping and loss scaler then see the same gradients on every rank. A pass
        that perhaps only one rank makes, as for a saliency map, stays local, and the next step
        averages any gradients that it has left. Of the passes that a pipeline schedule makes, only
        the last one averages.
        """
        self._plain_passes = set()
        is_other_engines = any(each.is_in_backward for each in self._engines.others(self))
        if not (self._is_due_to_average() and self.group.is_open) or is_other_engines:
            return
        is_last = autograd_private.is_last_pass_of_schedule(self.group.state.thread)
        if is_last is False:
            return
        may_be_alone = self.is_evaluating or self.group.blocking_guard()
        if is_last or (self.strategy.model.training and not may_be_alone):
            # The call's name has the update's number. Otherwise an extra pass on one rank would be
            # matched with the other ranks' next pass.
            call = Call(self.group, f"a plain backward pass for update {self.updater.count + 1}")
            call.model_advice = _UNEQUAL_PASSES
            with call:
                call.exchange()
            self.updater.average_gradients()
        elif self.group.size > 1:
            self._arrivals.local = GradientSnapshot(self.strategy.local_gradients(), by_norm=True)

    def _is_due_to_average(self) -> bool:
        """Whether a backward pass that is not this engine's own should end with averaging."""
        can_follow = not (self.is_superseded or self.strategy.refusal("plain backward"))
        return can_follow and self.window.role.last

    # The steps that those calls are made of

    def _begin_unannounced_batch(self) -> None:
        """Begin a new batch if a backward pass follows a step, and `accumulate` has not."""
        self.settle()
        window = self.window
        if window.phase not in AFTER_STEP:
            return
        if window.source is None or window.role.length == 1:
            window.take(Event.NEXT_BATCH)
        elif not window.has_gradients:  # the loop was left unnoticed, as in a stored `enumerate`
            window.return_to_plain_loop()

    def _add_gradient(self, loss: torch.Tensor | None) -> None:
        """Run a backward pass. With no `loss` it adds nothing, but still joins the collectives."""
        role = self.window.role
        self._release_snapshot()
        self._arrivals.watch(self.strategy.parameters())
        others = self._engines.others(self)
        with contextlib.ExitStack() as stack:
            self.is_in_backward = True
            stack.callback(setattr, self, "is_in_backward", False)
            if others:
                stack.enter_context(self.outside.sending([each.outside for each in others]))
            if loss is None:
                loss = torch.zeros((), device=self.group.device, requires_grad=True)
            elif not role.factor:  # the pass still runs, because other ranks may wait for it
                stack.enter_context(arrivals.zeroing_gradients(self.strategy.receivers()))
                loss = loss if loss.requires_grad else loss.detach().float().requires_grad_()
            self.strategy.backward(loss if role.factor == 1 else loss * role.factor, last=role.last)
            if role.last:
                self.updater.average_gradients()
        for other in others:
            if other.outside.has_kept and other._is_due_to_average():
                other.updater.average_gradients()
        self.window.take(Event.BACKWARD)
        self.outside.is_in_a_batch = True
        if not role.last or self.strategy.refusal("edit"):
            self._take_snapshot()

    def _has_only_plain_gradients(self) -> bool:
        """Whether the optimizers have gradients, although the window has had no backward pass."""
        window = self.window
        has_none = not window.has_gradients and window.phase is not Phase.ZEROED
        return has_none and self.strategy.has_gradients()

    def _has_only_plain_passes(self) -> bool:
        """The same, but also true for a pipeline stage that has run and produced no gradients."""
        is_idle = self._stage_has_run and not self.window.has_gradients
        return self._has_only_plain_gradients() or is_idle

    def _adopt_other_gradients(self) -> None:
        """At the end of a batch, accept or refuse gradients that `engine.backward` did not make."""
        self.outside.check()
        window = self.window
        if self.outside.has_kept and window.phase is not Phase.BACKWARD:
            self._begin_unannounced_batch()
            self._add_gradient(None)
        elif self._has_only_plain_passes():
            self._begin_unannounced_batch()
            transition(window.phase, Event.BACKWARD)
            refuse(self.strategy, "plain backward")
            if window.role.length > 1 or window.role.total_weight is not None:
                raise UsageError(_NOT_DIVIDED)
            window.take(Event.BACKWARD)
        else:
            self._refuse_changes()
            if self._was_added_to() and window.phase is Phase.CARRYING:
                raise UsageError(_NOT_DIVIDED)
            if self._was_added_to() and window.phase is Phase.BACKWARD:
                self._take_snapshot()
        if (
            window.phase is Phase.CARRYING and window.role.last
        ):  # a skipped batch has a loss of zero
            self._add_gradient(None)

    def _take_snapshot(self) -> None:
        """Remember the gradients, in order to tell later what the loop has done to them."""
        pairs = self.strategy.gradients()
        # Clipping DTensors leaves their version counters alone, so only their norms show it. Norms
        # cost a wait for the device, and such clipping is wrong only where edits are refused.
        is_strict = self.strategy.refusal("edit") is not None
        by_norm = is_strict and any(dtensors.is_dtensor(gradient) for _, gradient in pairs)
        self._snapshot = GradientSnapshot(pairs, by_norm)
        self._has_new_gradients = False

    def _release_snapshot(self) -> None:
        """Forget the snapshot, after putting back any gradient that the loop has set to None."""
        if self._snapshot:
            self._snapshot.put_back()
        self._snapshot = None

    def _was_added_to(self) -> bool:
        """Whether a backward pass of the loop's own has added to the gradients of the snapshot."""
        return self._snapshot is not None and self._has_new_gradients

    def _refuse_changes(self) -> None:
        """Raise if the loop has changed the gradients of the snapshot in a way that is wrong.

        A backward pass changes a gradient's version counter just as clipping does, so the snapshot
        counts as edited only if no gradient has arrived since it was taken.
        """
        if self._was_added_to():
            refuse(self.strategy, "edit")
        elif self._snapshot and self._snapshot.was_edited():
            raise UsageError(self.strategy.refusal("edit") or _EDITED)

    def _update(self, step: Any = None, evaluate: Any = None) -> Any:
        """End the window with its update. Every update goes through this method.

        Args:
            step: For `optimizer.step(closure)`, the optimizer's original `step`.
            evaluate: For `optimizer.step(closure)`, a function that runs the closure.

        Returns:
            What `step` has returned, if it was given.
        """
        window = self.window
        if window.phase is Phase.ZEROED and step is None:
            frames.warn(
                "this update changes nothing, because zero_grad() came between engine.backward() "
                "and engine.step(). Remove it, or call engine.discard() if you mean that."
            )
        if self._arrivals.local and self._arrivals.local.was_edited():
            raise UsageError(_EDITED_UNSHARED)
        self.updater.begin()
        self._arrivals.watch(self.strategy.parameters())
        had_gradients = window.has_gradients
        window.take(Event.BEGIN_UPDATE)
        self._release_snapshot()
        applied = False
        try:
            with observer.current.updating(self, has_closure=step is not None):
                if step is not None:
                    applied, result = self.updater.update_by_closure(step, evaluate, had_gradients)
                    return result
                with random_state.seeded(window.role.update_seed, self.group.device):
                    applied = self.updater.update(window.role.total_weight == 0)
                return None
        finally:
            window.take(Event.END_UPDATE)
            self.has_unused_batches = False
            self._drop_gradients(keep_for_other_optimizers=applied)

    def _end_batch(self) -> None:
        self.window.count_step()
        self.outside.end_batch([each.outside for each in self._engines.others(self)])

    def _give_up_window(self) -> None:
        if self.window.has_gradients:
            self._drop_gradients()
        self.window.return_to_plain_loop()
        self._left = None

    def _drop_gradients(self, keep_for_other_optimizers: bool = False) -> None:
        if self.group.is_open:
            kept = self._gradients_for_other_optimizers() if keep_for_other_optimizers else []
            self._snapshot = None
            self._arrivals.note_settled(are_averaged=False)
            self.strategy.discard()
            for parameter, gradient in kept:
                self._engines.kept_gradients.keep(parameter, gradient)
        self._stage_has_run = False
        self._plain_passes = set()  # a pass that has raised an error never reports its end
        self.outside.forget()
        self.strategy.own_loss = None

    def _gradients_for_other_optimizers(self) -> arrivals.Pairs:
        """The gradients of trainable parameters that none of the engine's optimizers holds."""
        if self.strategy.refusal("other optimizer"):
            return []
        optimized = set(map(id, parameters_of(self.strategy.optimizers)))
        others = (p for p in self.strategy.parameters() if id(p) not in optimized)
        return [(p, p.grad) for p in others if p.grad is not None and p.requires_grad]

    def _check_loss(self, loss: torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise UsageError(f"engine.backward got {got}. Pass the batch's mean loss, as a tensor.")
        if loss.dtype in (torch.float16, torch.bfloat16) and not self._warned_of_precision:
            self._warned_of_precision = True
            frames.warn(
                f"the loss is {loss.dtype}, which keeps only two or three digits. Compute it "
                "inside `with engine.autocast():`, or from output.float()."
            )


# Gradients that one engine's backward pass would leave in another engine's model.
#
# A GAN's generator is trained through the discriminator, whose next update must not include that
# gradient. But a shared trunk may be meant to learn from the loss of a head's engine. So the
# gradient is dropped unless the user passes `outside_gradients="keep"`. Without that option, only
# the order of a GAN counts as unambiguous: this model lies between the other model and its loss,
# and the other engine's `step` is called before this engine is used again. Any other order is an
# error.


class OutsideGradients:
    """Keeps or drops the gradients that another engine's backward pass sends into this model.

    Args:
        strategy: This engine's strategy.
        policy: The `outside_gradients=` that `prepare` was given.

    Attributes:
        is_in_a_batch: Whether the loop has called this engine's `backward`, and not yet its `step`.
        has_kept: Whether this batch has received a gradient from another engine, and has kept it.
    """

    def __init__(self, strategy: Strategy, policy: str | None) -> None:
        self._strategy, self._policy = strategy, policy
        self.is_in_a_batch = self.has_kept = False
        #: Each engine whose gradient was dropped without a `policy`, and whether that engine's next
        #: `step` will show that dropping it was intended.
        self._senders: weakref.WeakKeyDictionary[OutsideGradients, bool] = (
            weakref.WeakKeyDictionary()
        )

    @contextlib.contextmanager
    def sending(self, others: Sequence[OutsideGradients]) -> Iterator[None]:
        """Wrap this engine's backward pass, to keep or block what it sends to the `others`."""
        own, reached = self._strategy.receivers(), list[bool]()
        own_ids = set(map(id, own))
        with contextlib.ExitStack() as stack:
            stack.enter_context(arrivals.noticing_gradients(own, lambda _: reached.append(True)))
            for other in others:
                theirs = [p for p in other._strategy.receivers() if id(p) not in own_ids]
                if other._policy == "keep":
                    stack.enter_context(arrivals.noticing_gradients(theirs, other._note_kept))
                else:
                    note = functools.partial(other._note_dropped, self, reached)
                    stack.enter_context(arrivals.blocking_gradients(theirs, note))
            yield
        keepers = [other for other in others if other.has_kept]
        for each in (self, *keepers) if keepers else ():
            refuse(each._strategy, "keep")

    def check(self) -> None:
        """Raise if a gradient was dropped that the loop may have meant to keep."""
        if self._senders:
            raise UsageError(
                "another engine's backward pass reached this engine's model, and the order of the "
                "calls does not say whether that gradient should count. Give this model's prepare "
                "outside_gradients='keep', as for a shared trunk, or 'drop', as for a GAN."
            )

    def end_batch(self, others: Sequence[OutsideGradients]) -> None:
        """Note that the loop has called this engine's `step`."""
        self.is_in_a_batch = self.has_kept = False
        for other in others:
            if other._senders.get(self):
                del other._senders[self]

    def forget(self) -> None:
        """Note that the model's gradients were dropped, so those from outside no longer matter."""
        self._senders.clear()
        self.has_kept = False

    def _note_kept(self, parameter: torch.Tensor) -> None:
        self.has_kept = True

    def _note_dropped(self, sender: OutsideGradients, reached_sender: list[bool]) -> None:
        if self._policy is None:
            self._senders.setdefault(sender, not (reached_sender or self.is_in_a_batch))
