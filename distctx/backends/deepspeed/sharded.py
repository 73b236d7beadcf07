"""The strategy for the ZeRO stages at which DeepSpeed updates its own copy of the weights."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, module_private
from distctx._internal import frames, nested
from distctx.backends.deepspeed import placeholders
from distctx.backends.deepspeed.base import DeepSpeedStrategy
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.optimizers import ZeroOptimizers
from distctx.backends.deepspeed.shards import Shards
from distctx.collectives.call import Call, collective
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.training.model.arrivals import Pairs
from distctx.training.model.averaging import unused_everywhere
from distctx.training.model.sharded_weights import refuse_cast
from distctx.training.model.wrappers import plain_name, unwrap
from distctx.training.state import named_state
from distctx.training.state.deferred import whole
from distctx.training.strategy import Update


class ShardedStrategy(DeepSpeedStrategy):
    """DeepSpeed keeps *master* weights, and makes the update. Stage 3 has a subclass.

    At stage 0 with DeepSpeed's own half precision, every rank has a full fp32 copy. At stages 1 and
    2, every rank has the full model and one range of each parameter group's master weights. Stage 1
    averages all gradients at the end of an accumulation window's last backward pass. Stage 2, and
    stage 1 with `overlap_comm`, pack gradients into buckets as they arrive in every backward pass,
    so all ranks must receive them in the same order.

    A sweep creates many engines in one `with` block, and each must be freed when it is dropped.
    Python's garbage collector cannot see the hooks on a tensor, so DeepSpeed's hooks would keep the
    model and the optimizer's state alive forever. They are therefore kept here, and `note_gradient`
    calls them.

    Attributes:
        trained: The parameters that DeepSpeed updates. The list is empty after `end`.
    """

    exposes_gradients = False

    def _start(self) -> None:
        model, this = unwrap(self.model), weakref.ref(self)
        self._optimizers = ZeroOptimizers(
            model, self.optimizers, self._plan, self._dtype, self.ctx.device
        )
        self._names = named_state.parameter_names(model)
        self._internals = internals = self._start_deepspeed(model)
        parameters, masters = list(model.parameters()), internals.masters(self._group.rank)
        #: Whether every backward pass communicates, and not only a window's last.
        self._reduces_every_pass = self._plan.stage > 1 or (
            self._plan.stage == 1 and bool(internals.engine.zero_overlap_comm())
        )
        self._shards = Shards(self._group, parameters, masters, self._plan.stage)
        self.trained = [parameter for parameter in parameters if id(parameter) in masters]
        self._indices = {id(parameter): index for index, parameter in enumerate(self.trained)}
        self._deepspeeds_hooks = internals.take_gradient_hooks(self.trained)
        self._absent = placeholders.AbsentGradients(self.trained if self._plan.stage else [])
        #: Indices into `trained`: in the order in which DeepSpeed has got their gradients since
        #: the last update, and those of the running pass that it has not reduced yet.
        self._arrived: list[int] = []
        self._unreduced: set[int] = set()
        self._is_in_backward = self._has_other_gradients = self._warned_of_unused = False
        self._dtypes = self._trained_dtypes()

        self._attached = self._scope.exit_hooks.new_patches()
        self._attached.add(self._destroy)
        for index, parameter in enumerate(self.trained):
            hook = functools.partial(_before_arrival, this, index)
            self._attached.add_hook(parameter.register_hook(hook))
        self._scope.engines.under_zero.add(self)
        self._optimizers.bind(self._scope, self.optimizers, internals, self._shards)
        self.scaler = internals.loss_scale()
        self._has_fixed_scale = internals.engine.fp16_enabled()

    def _start_deepspeed(self, model: nn.Module) -> EngineInternals:
        self._take_leaders_model()
        return self._initialize(self._optimizers.for_deepspeed, self._plan.config)

    def end(self) -> None:
        """Detach DeepSpeed from the model, which keeps its weights. This may be collective."""
        self._attached.undo()

    def _destroy(self) -> None:
        self._absent.unmark_all()
        self.trained, self._indices = [], {}
        self._internals.destroy()

    # One step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model through DeepSpeed's timers and profiler."""
        with self.autocast():
            return (self._internals.forward if self.trained else self.model)(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """From stage 2, every pass sends its gradients to the ranks that keep their shards."""
        self._check_can_train()
        if self._unreduced and self._reduces_every_pass:
            raise UsageError(
                "an earlier backward pass raised an error, from which ZeRO 2 and 3 cannot recover. "
                "To skip such batches, use ZeRO 1, backend='fsdp' or backend='torch'."
            )
        self._unreduced.clear()
        self._absent.unmark_all()
        communicates = last or self._reduces_every_pass
        syncing = self._lane.syncing_checked if communicates else contextlib.nullcontext
        with self._working():
            self._optimizers.check_unchanged()
            if self._trained_dtypes() != self._dtypes:
                refuse_cast()
            with syncing(GRADIENT_SYNC):
                self._is_in_backward, self._has_other_gradients = True, False
                try:
                    self._run_backward(loss, last)
                finally:
                    self._is_in_backward = False
        self._absent.mark()

    def _run_backward(self, loss: torch.Tensor, last: bool) -> None:
        before_reduction = functools.partial(self._before_reduction, len(self._arrived), last)
        self._internals.backward(loss, last, before_reduction)

    def _before_reduction(self, arrived_earlier: int, last: bool) -> None:
        """Deal with the parameters that the backward pass has not reached, before it is reduced."""
        reached = set(self._arrived[arrived_earlier:])
        for index, parameter in enumerate(self.trained):
            if index in reached:
                continue
            if parameter.grad is not None:  # from another backward pass
                self._arrived.append(index)
                self._internals.take_in_gradient(parameter)
            elif last and not self._reduces_every_pass:  # all ranks must send the same
                parameter.grad = torch.zeros_like(parameter)
        if self._reduces_every_pass:
            self._check_order(has_ended=True)

    def note_gradient(self, parameter: torch.Tensor) -> None:
        """Hand DeepSpeed a gradient from `backward`. Others stay in `grad` until that is called."""
        if self._is_in_backward:
            self._hand_over(parameter)
            return
        self._has_other_gradients = True
        # Hide it, since it is only a part of the gradient. But a backward pass in eval mode or on
        # one rank alone is made to inspect its gradients, so those stay visible.
        if self._plan.stage and self.model.training and not self._group.blocking_guard():
            self._absent.hide(self._indices.get(id(parameter)))

    def _hand_over(self, parameter: torch.Tensor) -> None:
        if (index := self._indices.get(id(parameter))) is None:
            return
        self._arrived.append(index)
        if not self._unreduced:
            autograd_private.after_outermost_backward(self._unreduced.clear)
        self._unreduced.add(index)
        if hook := self._deepspeeds_hooks.get(id(parameter)):
            hook(parameter)

    def _reduce_early(self) -> None:
        """Have DeepSpeed reduce the gradients that the running backward pass has produced so far.

        Stage 1 reduces only in a window's last backward pass, and cannot restart in the middle.
        """
        if self._plan.stage < 3:
            self._check_order(has_ended=False)
        if self._plan.stage > 1:
            self._internals.reduce_gradients_so_far()
        elif self._internals.engine.is_gradient_accumulation_boundary():
            raise UsageError(
                "this backward pass has reached a parameter twice, and ZeRO 1 with overlap_comm "
                "has already sent its first gradient. Drop overlap_comm, or use backend='fsdp'."
            )

    @collective
    def _check_order(self, has_ended: bool) -> None:
        """Check that all ranks' backward passes reached the same parameters in one order."""
        self._lane.end_sync()
        with Call(self._group, GRADIENT_SYNC) as call:
            order = hash((has_ended, *self._arrived))
            agreed = call.exchange(order, lambda a, b: a if a == b else None)
        self._lane.begin_sync(GRADIENT_SYNC)
        if agreed is None:
            raise UsageError(
                "the ranks used different parameters in this batch, or in a different order, and "
                f"ZeRO-{self._plan.stage} would mix up their gradients. Use backend='torch', or "
                "ZeRO 1 without overlap_comm."
            )

    def share_gradients(self) -> None:
        """Average what a plain backward pass has added, and agree on which parameters were used.

        `backward` has averaged the other gradients already. A parameter counts as used if it has
        had a gradient on any rank.
        """
        self._check_can_train()
        if self._has_other_gradients:
            self.backward(torch.zeros((), requires_grad=True), last=True)
        if self._plan.stage == 3 or not self._reduces_every_pass:  # else `_check_order` has done so
            every = set(range(len(self.trained)))
            unused_here = every.difference(self._arrived)
            unused = unused_everywhere(self._lane.call("engine.step()"), unused_here)
            self._arrived = list(every - unused)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Have DeepSpeed update the weights. It skips a non-finite update even if not asked to."""
        self._check_can_train()
        self._absent.refuse_if_replaced()
        self._absent.unmark_all()
        if not self._arrived:  # the loop has zeroed them
            return Update(True, torch.zeros(()))
        engine, used = self._internals.engine, {id(self.trained[i]) for i in self._arrived}
        if self._optimizers.piecewise:
            self._optimizers.piecewise.used = used
        elif len(used) < len(self.trained) and not self._warned_of_unused:
            self._warned_of_unused = True
            name = next(self._names[id(p)] for p in self.trained if id(p) not in used)
            frames.warn(
                f"{name} has no gradient, but with this config DeepSpeed takes that for zero, so "
                "weight decay and momentum still move it. To prevent that, freeze it before "
                "prepare, or use backend='torch'."
            )
        can_lower_scale = self._internals.can_lower_scale()
        with self._working(), self._lane.syncing_checked("engine.step()"):
            self._adopt_writes()
            culprit = self._names.get(self._internals.step_and_find_culprit(skip_nonfinite) or 0)
            self._shards.note_update()
        applied = bool(engine.was_step_applied())
        norm = engine.get_global_grad_norm() if applied else math.inf
        if norm is not None:
            norm = torch.as_tensor(norm)
            norm = torch.where(norm < 0, math.inf, norm)  # DeepSpeed's mark for "not finite"
        return Update(applied, norm, can_lower_scale and not applied, lambda: culprit)

    def has_gradients(self) -> bool:
        """Return whether there are any gradients, in the shards or on the parameters."""
        return bool(self._arrived or self._absent.hides_any() or self.gradients())

    def gradients(self) -> Pairs:
        """Return the real gradients, without placeholders. ZeRO-3 leaves none on the parameters."""
        pairs = super().gradients() if self._plan.stage < 3 else ()
        return [pair for pair in pairs if not placeholders.is_absent(pair[1])]

    def discard(self) -> None:
        """Drop the gradients, also those that are in the shards."""
        if self.trained:
            self._absent.unmark_all()
            with self._working():
                super().discard()
                self._internals.drop_gradients()
            self._arrived, self._has_other_gradients = [], False

    # Weights and state

    def weights(self) -> dict[str, Any]:
        """Return the weights. Those of which this rank has only a piece are fetched on demand."""
        if not self.trained:
            return super().weights()
        with self._working():
            self._adopt_writes()
            return named_state.model_state(self.model, self._shards.weight)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load the weights one tensor at a time, so that a rank never holds more in full."""
        model = self.model
        if not self.trained:
            super().load_weights(weights)
            return
        with self._working():
            others = {}
            for name, current in model.state_dict(keep_vars=True).items():
                value = weights[plain_name(model, name)]
                if isinstance(current, nn.Parameter):
                    self._shards.load_weight(current, value)
                    continue
                others[name] = value = nested.map_leaves(lambda _, each: whole(each), value)
                if name.endswith(module_private.EXTRA_STATE):
                    model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
                elif current.shape == value.shape:
                    current.copy_(value)
                else:  # see `named_state.buffers_of_any_shape`
                    current.data = value.to(current.device, current.dtype, copy=True)
            named_state.check_loaded(model.state_dict(keep_vars=True), others)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Return each optimizer's state, whose tensors are fetched from the shards on demand."""
        return [each.capture() for each in self._optimizers.states()]

    def check_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Check the states against the names that the parameters had before ZeRO replaced them."""
        for each, state in zip(self._optimizers.states(), states, strict=True):
            each.named.check(state)

    def load_optimizer_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Load the states, of which each rank keeps its own pieces."""
        for each, state in zip(self._optimizers.states(), states, strict=True):
            each.load(state)
        if self._optimizers.piecewise:
            self._optimizers.piecewise.flatten_state()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Take away the placeholders, which are for the user's code, and not for DeepSpeed."""
        were_marked = self._absent.unmark_all()
        yield
        if were_marked:
            self._absent.mark()

    def _check_can_train(self) -> None:
        if not self.trained:
            raise UsageError("this model has been prepared again. Train it with the new engine.")

    def _trained_dtypes(self) -> list[torch.dtype]:
        """Return the dtypes by which to notice a cast. ZeRO-3 refuses a cast at once instead."""
        return [parameter.dtype for parameter in self.trained if self._plan.stage < 3]

    def _adopt_writes(self) -> None:
        if "nvme" not in self._plan.offload_devices:
            self._shards.adopt_writes()


def _before_arrival(this: weakref.ref[ShardedStrategy], index: int, gradient: Any) -> None:
    """Get ready for a gradient that is about to be added to the trained parameter `index`.

    DeepSpeed takes one gradient for each parameter in a pass, and reentrant recomputation or a
    gradient cache may bring several. So before a second one, it reduces all that it has.
    """
    if strategy := this():
        strategy._absent.unmark(index)
        if index in strategy._unreduced and strategy._reduces_every_pass:
            strategy._unreduced.clear()
            strategy._reduce_early()
