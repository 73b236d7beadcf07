"""The order of things in a training step, which is the same under every strategy."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from distctx._adapters import tracing
from distctx._internal import frames
from distctx._internal.exit_hooks import ExitHooks
from distctx.collectives import lane, objects
from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.training import divergence, gradient_hooks
from distctx.training.crosstalk import Crosstalk
from distctx.training.gradient_store import GradientStore
from distctx.training.models import unwrap
from distctx.training.nonfinite import NonfiniteWatch, Policy
from distctx.training.optimizers import parameters_of
from distctx.training.options import check_optimizers
from distctx.training.readback import Readbacks
from distctx.training.running_statistics import RunningStatistics
from distctx.training.schedulers import Schedulers
from distctx.training.strategy import Strategy
from distctx.training.windows import Windows


class Steps:
    """Carries out `engine.backward` and `engine.step`.

    An update has two halves. The first changes the weights, and the second drops the gradients
    and steps the schedulers. `engine.step` does both, unless a leftover `optimizer.step()` has
    done the first one *early*.

    Attributes:
        updates: How many windows have ended.
        norm: The last update's gradient norm.
        has_trained: Whether there has been a backward pass.
        is_updating: Whether the optimizers are being stepped on the engine's behalf.
        tried_early: Whether `optimizer.step()` has been called since the last backward pass.
        updated_early: Whether that made an update, whose second half is still to come.
    """

    def __init__(
        self,
        group: Group,
        exit_hooks: ExitHooks,
        strategy: Strategy,
        schedulers: Schedulers,
        nonfinite: Policy,
    ) -> None:
        self.group, self.strategy, self.schedulers = group, strategy, schedulers
        self.updates = 0
        self.norm: torch.Tensor | None = None
        self.has_trained = self.is_updating = self.tried_early = self.updated_early = False
        self._gradients = GradientStore(strategy)
        self.windows = Windows(strategy.accumulation_steps or 1, self._gradients.drop)
        self._crosstalk = Crosstalk(group.state, strategy._receivers, self.windows)
        self._readbacks = Readbacks(group.device)
        self._nonfinite = NonfiniteWatch(group, nonfinite, self._readbacks)
        may_skip = nonfinite or strategy.scaler or not strategy.exposes_gradients
        self._statistics = RunningStatistics(strategy.model, exit_hooks) if may_skip else None
        #: The optimizers whose `step()` waits for that of the engine's other optimizers.
        self._stepped: list[Optimizer] = []
        self._losses: list[torch.Tensor] = []
        self._optimized = len(parameters_of(strategy.optimizers))
        self._shared = self._applied = self._zeroed = self._in_closure = False
        self._warned_of_precision = False
        exit_hooks.on_clean_exit(self._readbacks.flush)

    def backward(self, loss: torch.Tensor) -> None:
        """Add a batch's share of the window's gradient."""
        self.group.check_open("engine.backward")
        self._check_loss(loss)
        self._check_all_were_stepped()
        self.finish_early_update()
        self.schedulers.begin_batch()
        role = self.windows.begin_backward()
        if not self.windows.has_gradients:
            self._losses = []
        self._gradients.before_backward()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._crosstalk.during_backward())
            if role.factor:
                self._losses.append(loss.detach().clone())  # a CUDA graph uses its memory again
            else:  # the pass still runs, as the other ranks may need this one's part in it
                stack.enter_context(gradient_hooks.zeroing(self.strategy._receivers()))
                loss = loss if loss.requires_grad else loss.detach().float().requires_grad_()
            self.strategy.backward(loss if role.factor == 1 else loss * role.factor, last=role.last)
        self.windows.end_backward()
        if not role.last:
            self._gradients.after_local_backward()
        self.has_trained = True
        self._shared = self._zeroed = self.tried_early = False
        if self._in_closure:
            self.share()

    def step(self) -> bool:
        """End a batch, and say whether that ended a window with an update."""
        self.group.check_open("engine.step")
        windows = self.windows
        windows.settle()
        try:
            if windows.role.last and windows.batch_has_gradients:
                self._change_weights()
            elif windows.role.last and not self.updated_early:
                self._miss_update()
                return False
            elif not self.updated_early:
                self._gradients.hold()
                return False
            self._finish_update()
            return True
        finally:
            self.tried_early, self._stepped = False, []
            windows.end_step()
            self._crosstalk.end_batch()

    def share(self) -> None:
        """Share the gradients and buffers, unless that has been done since the last backward."""
        if not self._shared:
            with torch.inference_mode(False):  # DDP may make buckets now, for later passes to fill
                self.strategy.share_gradients()
            self.strategy.share_buffers()
            self._shared = True

    def discard(self) -> None:
        """`engine.discard`."""
        self.finish_early_update()
        windows = self.windows
        at_once = self.strategy._shares_every_batch or not self.strategy.exposes_gradients
        if windows.has_gradients and (windows.role.last or at_once):
            # They hold other ranks' gradients by now, so one rank cannot drop them alone.
            objects.meet(self.group, "engine.discard()")
        windows.discard()
        self._crosstalk.forget()
        self._stepped = []

    def settle(self) -> None:
        """Bring everything up to date for a checkpoint. Collective."""
        self.finish_early_update()
        self.windows.settle()
        self._readbacks.flush()

    def restart(self, updates: int) -> None:
        """Go on from a restored checkpoint."""
        self.windows.restart()
        self._gradients.drop()
        self._crosstalk.forget()
        self.schedulers.forget_extra_steps()
        self.updates, self._stepped = updates, []

    def note_loaded_weights(self) -> None:
        """Make the running statistics that were just loaded those to go back to after a NaN."""
        if self._statistics:
            self._statistics.remember()

    # For `Leftovers`

    @property
    def is_between_optimizers(self) -> bool:
        """Whether the loop has stepped some of the engine's optimizers, and not yet the others."""
        return bool(self._stepped)

    @property
    def window_was_added_to(self) -> bool:
        """Whether the loop has changed the gradients of an unfinished window by itself."""
        return self._gradients.were_changed

    def update_early(self, optimizer: Optimizer) -> None:
        """Answer `optimizer.step()` in a window that has gradients."""
        self.tried_early = True
        self.windows.note_optimizer_step()
        if not self.windows.role.last:
            self._gradients.hold()
        elif self.windows.batch_has_gradients:
            self._stepped.append(optimizer)
            if all(each in self._stepped for each in self.strategy.optimizers):
                self._stepped = []
                self._change_weights()
                self.updated_early = True
                self._crosstalk.end_batch()

    def finish_early_update(self) -> None:
        """Do the second half, for a loop that has no `engine.step()`."""
        if self.updated_early:
            self._finish_update()

    @contextlib.contextmanager
    def sharing_every_backward(self) -> Iterator[None]:
        """Let an optimizer make its own update, from backward passes that it asks for."""
        self.finish_early_update()
        self._in_closure = True
        try:
            yield
        finally:
            self._in_closure = False
        if self.windows.has_gradients:
            self._applied = self.updated_early = True
            self.schedulers.note_update()
            self._count_update()

    def note_zero_grad(self) -> None:
        """The user has zeroed the gradients, outside a window or in one of a single batch."""
        self._crosstalk.forget()
        self._zeroed = self.windows.has_gradients
        self._losses = []
        if not self.strategy.exposes_gradients:
            self._gradients.drop()

    def _change_weights(self) -> None:
        windows, strategy = self.windows, self.strategy
        self.schedulers.begin_batch()
        self._applied = False
        if self._zeroed:
            frames.warn(
                "this update changes nothing, because zero_grad() came between engine.backward() "
                "and engine.step(). Remove it, or call engine.discard() if you mean that."
            )
        if windows.role.weightless or (self._zeroed and not strategy.exposes_gradients):
            self._applied = self._zeroed
        else:
            self._check_new_parameters()
            self.share()
            self.is_updating = True
            try:
                with tracing.named_range("update"):
                    update = strategy.update(skip_nonfinite=self._nonfinite.policy is not None)
            finally:
                self.is_updating = False
            self.norm, self._applied = update.norm, update.applied
            if self._statistics and update.applied:
                self._statistics.remember()
            elif self._statistics:
                self._statistics.repair()
            torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights
            try:
                self._nonfinite.examine(self.updates + 1, update, self._losses)
            except FloatingPointError:
                windows.drop()
                windows.note_update()
                raise
        if self._applied:
            self.schedulers.note_update()
        self._count_update()

    def _count_update(self) -> None:
        self.updates += 1
        self.windows.note_update()
        self._readbacks.advance()
        if self.group.size > 1 and divergence.is_due(self.updates):
            model = unwrap(self.strategy.model)
            names, sums = divergence.checksums(model)
            when, reference = f"after update {self.updates}", weakref.ref(model)
            compare = functools.partial(_compare, self.group, reference, when, names)
            self._readbacks.request(sums, compare)
        lane.after_update(self.group, self.updates)

    def _finish_update(self) -> None:
        self.updated_early = False
        if self._applied:
            self._gradients.after_update()
        else:
            self._gradients.drop()
        self._crosstalk.forget()
        self.schedulers.catch_up()

    def _miss_update(self) -> None:
        if not self.windows.was_discarded:
            frames.warn(
                "engine.step() made no update, because this batch had no engine.backward(loss). "
                "Call that in place of loss.backward(); to skip a batch, skip step() too."
            )
        self.windows.drop()

    def _check_all_were_stepped(self) -> None:
        if self._stepped:
            raise UsageError(
                "the loop called step() on only some of the engine's optimizers, but an engine "
                "updates with all of them at once. To step them in turn, as in a GAN, call "
                "prepare once for each optimizer."
            )

    def _check_new_parameters(self) -> None:
        """`add_param_group` may have brought in what `prepare` would have refused."""
        count = len(parameters_of(self.strategy.optimizers))
        if count != self._optimized:
            check_optimizers(self.strategy.model, self.strategy.optimizers)
            self._optimized = count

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


def _compare(
    group: Group,
    model: weakref.ref[torch.nn.Module],
    when: str,
    names: list[str],
    sums: torch.Tensor,
) -> None:
    divergence.compare(group, model(), when, names, sums)
