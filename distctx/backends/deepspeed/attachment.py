"""What DeepSpeed attaches to a model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private
from distctx._internal.patches import Patches
from distctx.backends.deepspeed import adapter, placeholders
from distctx.backends.deepspeed.engine_adapter import EngineInternals, PartitionedParameters
from distctx.backends.deepspeed.placeholders import EmptyParameters, refuse_empty
from distctx.backends.deepspeed.shards import Shards
from distctx.collectives.lane import Lane
from distctx.errors import UsageError
from distctx.health import reports
from distctx.training.model.sharded_weights import ShardedWeights
from distctx.training.state.deferred import whole
from distctx.training.state.named_state import SHARDED_STATE
from distctx.training.strategy import Scope

# Everything that DeepSpeed has attached to one model, and who keeps it alive.
#
# A sweep makes many engines in one block, and each must be freed when it is dropped. The hooks on a
# tensor are hidden from Python's garbage collector, so DeepSpeed's own would keep the model and the
# optimizer's state for good. They are therefore moved here, and the tensors get weak ones.
#
# Up to stage 2 the model is complete without DeepSpeed, so the attachment goes with its strategy.
# Under ZeRO-3 it holds the only copy of the weights, so the model's parameters refer to it as well.


class Attachment:
    """One model's DeepSpeed engine, in which DeepSpeed makes the update.

    Args:
        scope: Undoes all this when the block ends.
        model: The plain model.
        internals: Its DeepSpeed engine.

    Attributes:
        shards: Where this rank keeps its pieces of the weights.
        trained: The parameters that DeepSpeed updates.
        absent_gradients: Stand in for the gradients that DeepSpeed has taken.
        arrivals: Indices into `trained`, in the order in which they have got gradients.
        before_early_reduction: The strategy sets it during its own backward passes. Up to stage 2,
            any other pass just adds to `grad`, so one rank may make it alone.
        is_attached: False once the model has been given back.
    """

    def __init__(self, scope: Scope, model: nn.Module, internals: EngineInternals) -> None:
        self.internals = internals
        parameters = list(model.parameters())
        self.shards = Shards(scope.group, parameters, internals)
        self.trained = [p for p in parameters if id(p) in self.shards.masters]
        self.absent_gradients = placeholders.AbsentGradients(self.trained)
        self.arrivals: list[int] = []
        self._unreduced: set[int] = set()
        self.before_early_reduction: Callable[[], None] | None = None
        self.is_attached = True
        self._deepspeeds_hooks = internals.take_gradient_hooks()
        self._patches, this = scope.exit_hooks.new_patches(), weakref.ref(self)
        self._patches.add(self._destroy)
        for index, parameter in enumerate(self.trained):
            hook = functools.partial(_arrive, this, index)
            self._patches.add_hook(parameter.register_post_accumulate_grad_hook(hook))
            self._patches.add_hook(
                parameter.register_hook(functools.partial(_make_room, this, index))
            )
        scope.engines.attachments.add(self)

    @property
    def in_backward(self) -> bool:
        """Whether the running backward pass is the strategy's."""
        return self.before_early_reduction is not None

    def end(self) -> None:
        """Take DeepSpeed off the model, and leave it with its weights. That may be collective."""
        self._patches.undo()

    def take_gradient(self, index: int, parameter: torch.Tensor) -> None:
        """Hand DeepSpeed a gradient that has just arrived, if it is one of the strategy's."""
        if self.in_backward:
            self._hand_over(index, parameter)

    def refuse_if_interrupted(self) -> None:
        """Refuse to go on after a pass that has left DeepSpeed with half of its gradients."""
        if self._unreduced and self.internals.reduces_every_pass:
            raise UsageError(
                "an earlier backward pass raised an error, from which ZeRO 2 and 3 cannot recover. "
                "To skip such batches, use ZeRO 1, backend='fsdp' or backend='torch'."
            )
        self._unreduced.clear()

    def make_room(self, index: int) -> None:
        """Get ready for a gradient that is about to be added to the parameter `index`.

        DeepSpeed takes one gradient for each parameter in a pass, and reentrant recomputation or a
        gradient cache may bring several. So before a second one, it reduces all that it has.
        """
        self.absent_gradients.unmark(index)
        if index in self._unreduced and self.internals.reduces_every_pass:
            self._unreduced.clear()
            if self.before_early_reduction:
                self.before_early_reduction()
            self.internals.reduce_gradients_so_far()

    def _hand_over(self, index: int, parameter: torch.Tensor) -> None:
        self.arrivals.append(index)
        if not self._unreduced:
            autograd_private.after_outermost_backward(self._unreduced.clear)
        self._unreduced.add(index)
        if hook := self._deepspeeds_hooks.get(id(parameter)):
            hook(parameter)

    def _destroy(self) -> None:
        self.is_attached = False
        self.absent_gradients.unmark_all()
        self.internals.destroy()


def detach_from(scope: Scope, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """End any earlier engine over this model, which is being prepared again. Collective."""
    own = set(map(id, model.parameters()))
    for attachment in list(scope.engines.attachments):
        if attachment.is_attached and any(id(parameter) in own for parameter in attachment.trained):
            attachment.end()
    for optimizer in optimizers:
        if state := vars(optimizer).get(SHARDED_STATE):
            state.give_back()


def _arrive(reference: weakref.ref[Attachment], index: int, parameter: torch.Tensor) -> None:
    if attachment := reference():
        attachment.take_gradient(index, parameter)


def _make_room(reference: weakref.ref[Attachment], index: int, gradient: torch.Tensor) -> None:
    if attachment := reference():
        attachment.make_room(index)


# A model under ZeRO-3: watching its gathers, making it whole, and giving it back at the end.


_ADVICE = (
    "Under ZeRO-3 every forward and backward pass is collective, so all ranks must call the same\n"
    "layers in the same order. For layers that only some ranks use, use\n"
    f"backend='torch' or ZeRO 1.\n{reports.GATHER_TO_EVALUATE}"
)


class PartitionedModel(Attachment, ShardedWeights):
    """The attachment of a model whose parameters ZeRO-3 has divided among the ranks.

    Args:
        scope: Undoes all this when the block ends.
        model: The plain model.
        internals: Its DeepSpeed engine.
        lane: Where its gathers are counted.
        own_attributes: By `id`, the attributes that each parameter had before. None for a model
            that was built already partitioned, which may never fit a device, and so stays that way.

    Attributes:
        empty: Guards the parameters while they are empty.
        state_guard: The hooks that keep `state_dict()` from returning empty parameters.
        had_other_backward: Whether a pass that is not the strategy's has gone through the model.
    """

    internals: PartitionedParameters

    def __init__(
        self,
        scope: Scope,
        model: nn.Module,
        internals: PartitionedParameters,
        lane: Lane,
        own_attributes: Mapping[int, set[str]] | None,
    ) -> None:
        Attachment.__init__(self, scope, model, internals)
        ShardedWeights.__init__(self, scope, model)
        self._lane, self._parameters = lane, list(model.parameters())
        lane.advice = _ADVICE
        self._own_attributes, self._gives_back = own_attributes or {}, own_attributes is not None
        self.empty = EmptyParameters(self._parameters)
        self.state_guard = Patches()
        self.had_other_backward = False
        self._other_backward_id = -1
        #: What each parameter held before `put_in`.
        self._held_before: list[torch.Tensor] = []
        self._had_gradients = False
        self._names = {
            module: name or "the model's root"
            for name, module in model.named_modules()
            if next(module.parameters(recurse=False), None) is not None
        }
        vars(self._parameters[0])["_distctx_attachment"] = self
        internals.around_modules(self._before_forward, self._after_forward, self._before_backward)
        internals.order_gathers_after_writes(self.shards.written, scope.group.device)

        self.patches.add(self._take_attributes)
        for handle in internals.module_hooks():
            self.patches.add_hook(handle)
        self.patches.add(self.state_guard.take_off)
        # These stay on a model that a failed block leaves empty.
        for module in self._names:
            self.state_guard.add_hook(module.register_state_dict_pre_hook(_refuse_empty_state))
            self.patches.add_hook(module.register_load_state_dict_pre_hook(_refuse_loading))
        self.refuse_casts(self.patches)
        self.patches.set_attribute(model, "__reduce_ex__", _refuse_pickling)
        self.patches.add(self._unguard)
        self.empty.guard()
        self.is_offloaded = adapter.partition_of(self._parameters[0], 0).buffer.is_cpu
        if self._gives_back:
            scope.exit_hooks.new_patches().add(self.leave_sharded)

    def give_back_at_exit(self) -> None:
        """See `ShardedWeights.give_back_at_exit`. A model that was built partitioned stays so."""
        if self._gives_back:
            super().give_back_at_exit()

    def end(self) -> None:
        """Also make the model whole, unless it was built partitioned. Collective."""
        if self._gives_back:
            self.give_back(torch.device("cpu"))  # it may not fit beside the shards
        else:
            self.empty.unguard()
            super().end()

    def take_gradient(self, index: int, parameter: torch.Tensor) -> None:
        """Hand DeepSpeed the gradient of any pass, since no rank can keep a whole one."""
        if not self.in_backward:
            if self.is_whole:
                return
            if (backward_id := autograd_private.backward_id()) != self._other_backward_id:
                self._other_backward_id = backward_id
                self.internals.begin_other_backward()
        self._hand_over(index, parameter)

    def sizes(self) -> list[int]:
        """See `ShardedWeights.sizes`."""
        return [self.shards.shape(p).numel() * p.element_size() for p in self._parameters]

    def gather(self, device: torch.device) -> list[torch.Tensor]:
        """See `ShardedWeights.gather`."""
        with self.empty.unguarded():
            self.internals.finish_prefetching()
            self.shards.adopt_writes()
            return [whole(self.shards.weight(p)).to(device, p.dtype) for p in self._parameters]

    def put_in(self, values: Sequence[torch.Tensor]) -> None:
        """See `ShardedWeights.put_in`."""
        self._had_gradients = self.absent_gradients.unmark_all()
        self._held_before = [parameter.data for parameter in self._parameters]
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.data = value

    def write_back(self) -> None:
        """See `ShardedWeights.write_back`."""
        self.shards.keep_whole_values(self._parameters)
        for parameter, data in zip(self._parameters, self._held_before, strict=True):
            parameter.grad = None  # from a pass of this rank's own, such as for saliency
            if data.shape == parameter.shape:  # ZeRO-3 has it gathered too
                data.copy_(parameter.data)
            parameter.data = data
        self._held_before = []
        if self._had_gradients:
            self.absent_gradients.mark()

    def _let_go(self, values: Sequence[torch.Tensor]) -> None:
        self.empty.unguard()
        Attachment.end(self)
        super()._let_go(values)
        self._held_before = []

    def _destroy(self) -> None:
        with self.empty.unguarded():
            super()._destroy()
        vars(self._parameters[0]).pop("_distctx_attachment", None)

    def _unguard(self) -> Callable[[], None]:
        self.empty.unguard()
        return self.empty.guard

    def _take_attributes(self) -> Callable[[], None]:
        """Take off what ZeRO-3 keeps on the modules and parameters, which changes as it runs."""
        taken: list[tuple[Any, dict[str, Any]]] = [
            (module, adapter.take_module_attributes(module)) for module in self.model.modules()
        ]
        for parameter in self._parameters:
            added = vars(parameter).keys() - self._own_attributes.get(id(parameter), set())
            taken.append((parameter, {name: vars(parameter).pop(name) for name in added}))

        def put_back() -> None:
            for owner, attributes in taken:
                vars(owner).update(attributes)

        return put_back

    def _before_forward(self, module: nn.Module) -> None:
        """Check that all ranks gather the same layer, or each would get parts of the others'."""
        if module in self._names:
            self._lane.check_within_sync(f"forward pass through {self._names[module]}")

    def _after_forward(self, module: nn.Module) -> None:
        """Keep what the forward pass has written to weights that are about to be freed."""
        is_root = module is self.model
        parameters = self._parameters if is_root else adapter.gathered_for(module)
        self.shards.keep_forward_writes(parameters, module.training)
        self.empty.note_kept(parameters)

    def _before_backward(self, module: nn.Module) -> None:
        self.had_other_backward |= not self.in_backward
        if module in self._names:
            self._lane.check_within_sync(f"backward pass through {self._names[module]}")


def _refuse_empty_state(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Refuse here, and not when it is pickled, by when `torch.save` has emptied the old file."""
    if not keep_vars and not all(map(adapter.is_whole, module.parameters(recurse=False))):
        refuse_empty("state_dict(), unlike engine.full_state_dict(),")


def _refuse_pickling(protocol: int) -> None:
    refuse_empty("saving or copying the model")


def _refuse_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and adapter.is_released(parameter):
            refuse_empty("load_state_dict(), unlike engine.load_full_state_dict(),")
