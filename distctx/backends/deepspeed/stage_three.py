"""ZeRO stage 3, where the parameters are divided among the ranks too."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, marks, module_private
from distctx._internal.patches import Patches
from distctx.backends.deepspeed import adapter, engine_adapter
from distctx.backends.deepspeed.config import Config
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.memory import Recasts, with_small_buffers
from distctx.backends.deepspeed.placeholders import EmptyParameters, refuse_empty
from distctx.backends.deepspeed.sharded import ShardedStrategy
from distctx.collectives import objects
from distctx.errors import UsageError
from distctx.health import reports
from distctx.training.model.replacement import cast_to
from distctx.training.model.sharded_weights import ShardedWeights
from distctx.training.state.deferred import whole

_ADVICE = (
    "Under ZeRO-3 every forward and backward pass is collective, so all ranks must call the same\n"
    "layers in the same order. For layers that only some ranks use, use\n"
    f"backend='torch' or ZeRO 1.\n{reports.GATHER_TO_EVALUATE}"
)


class StageThreeStrategy(ShardedStrategy, ShardedWeights):
    """Each parameter is empty, except while its module runs or the model is gathered.

    This object holds the only copy of the weights, so the model's parameters keep it alive, even
    after its engine has been dropped.
    """

    def _start(self) -> None:
        if any(module_private.behind_compile(each) is not None for each in self.model.modules()):
            raise UsageError(
                "ZeRO-3 cannot take what torch.compile returns. Call model.compile(), or that "
                "method of each layer, or use ZeRO 2, backend='fsdp' or backend='torch'."
            )
        ShardedWeights.__init__(self, self._scope, self.model)
        self._parameters = parameters = list(self.model.parameters())
        #: False for a model that was built partitioned, which may never fit a device.
        self._gives_back = not any(map(marks.is_partitioned, parameters))
        self._own_attributes = {id(p): set(vars(p)) for p in parameters if self._gives_back}
        self._empty, self._state_guard = EmptyParameters(parameters), Patches()
        super()._start()
        self._recasts = Recasts(self.model) if self.precision != "fp32" else None
        #: The id of the last backward pass that `backward` did not start, and whether there has
        #: been such a pass since `backward` was last called.
        self._other_backward_id, self._had_other_backward = -1, False
        #: What each parameter held before `put_in`, and whether it had a gradient's placeholder.
        self._held_before: list[torch.Tensor] = []
        self._had_gradients = False
        self.is_offloaded = adapter.partition_of(parameters[0], 0).buffer.is_cpu
        self._watch_model()
        if self._gives_back:
            self._scope.exit_hooks.new_patches().add(self.leave_sharded)
            # Exit hooks run last first, and the optimizer's state must follow the model.
            self.give_back_at_exit()

    def _start_deepspeed(self, model: nn.Module) -> EngineInternals:
        config, dtype = with_small_buffers(self._plan.config, model), self._dtype
        if not self._gives_back and any(cast_to(p, dtype) != p.dtype for p in self._parameters):
            raise UsageError(
                "zero.Init has partitioned this model already, so prepare cannot cast it. Give "
                "zero.Init the dtype instead."
            )
        partition = functools.partial(self._partition, model, config) if self._gives_back else None
        return self._initialize(self._optimizers.for_deepspeed, config, partition)

    def _partition(self, model: nn.Module, config: Config) -> None:
        """Give each rank its part of the leader's parameters, with only one at a time in full.

        By itself, DeepSpeed would move the full model to the device and write to all of it. The
        given weights may be a memory-mapped file. So only the leader reads them, and no rank writes
        to them, which would make that rank a private copy of each written page.
        """
        group, device = self._group, self.ctx.device
        named = dict(model.named_parameters())
        objects.named_barrier(
            group, f"prepare() of {objects.describe_tensors(named)}", patient=True
        )

        def staged() -> Iterator[nn.Parameter]:
            for p in named.values():
                dtype = cast_to(p, self._plan.half or self._dtype)
                given, p.data = p.data, torch.empty(p.shape, dtype=dtype, device=device)
                if group.rank == 0:
                    p.data.copy_(given)
                yield p

        with self._lane.syncing("prepare()"):
            adapter.partition(staged(), config)
        model.to(device)
        self.holders.share(self._buffers.named() if self._shares_buffers else {})

    def _watch_model(self) -> None:
        """Follow ZeRO-3's gathers, and have the model refuse whatever needs its full weights."""
        model, zero, patches = self.model, self._internals.wrapper, self.patches
        self._lane.advice = _ADVICE
        self._module_names = {
            module: name or "the model's root"
            for name, module in model.named_modules()
            if next(module.parameters(recurse=False), None) is not None
        }
        vars(self._parameters[0])["_distctx_strategy"] = self
        self._attached.add(engine_adapter.hold_weakly(model))
        engine_adapter.around_modules(
            zero, self._before_forward, self._after_forward, self._before_backward
        )
        engine_adapter.order_gathers_after_writes(zero, self._shards.written, self._group.device)

        patches.add(self._take_attributes)
        for handle in engine_adapter.module_hooks(self._internals.engine):
            patches.add_hook(handle)
        # These guards stay on a model that a failed `with` block leaves empty.
        patches.add(self._state_guard.take_off)
        for module in self._module_names:
            self._state_guard.add_hook(module.register_state_dict_pre_hook(_refuse_empty_state))
            patches.add_hook(module.register_load_state_dict_pre_hook(_refuse_loading))
            if not type(module).__module__.startswith("torch."):
                hook = torch.compiler.disable(engine_adapter.hook_dataclass_output)
                patches.add_hook(module.register_forward_hook(hook))
        self.refuse_casts(patches)
        patches.set_attribute(model, "__reduce_ex__", _refuse_pickling)
        patches.add(self._empty.unguard)
        self._empty.guard()

    # One step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model. That gathers weights, so it counts as a sync."""
        with self.autocast():
            if not self.trained or self.is_whole:
                return self.model(*args, **kwargs)
            syncing = self._lane.syncing_checked("a ZeRO-3 forward pass")
            recasting = self._recasts.in_forward() if self._recasts else contextlib.nullcontext()
            with self._working(), syncing, self._empty.in_forward(), recasting:
                return self.model(*args, **kwargs)

    def _before_forward(self, module: nn.Module) -> None:
        """Check that all ranks gather the same layer, or each would get parts of the others'."""
        if module in self._module_names:
            self._lane.check_within_sync(f"forward pass through {self._module_names[module]}")

    def _after_forward(self, module: nn.Module) -> None:
        """Keep what the forward pass has written to weights that are about to be freed."""
        parameters = self._parameters if module is self.model else adapter.gathered_for(module)
        self._shards.keep_gathered_values(parameters, training=module.training)
        self._empty.note_kept(parameters)

    def _before_backward(self, module: nn.Module) -> None:
        self._had_other_backward |= not self._is_in_backward
        if module in self._module_names:
            self._lane.check_within_sync(f"backward pass through {self._module_names[module]}")

    def _run_backward(self, loss: torch.Tensor, last: bool) -> None:
        """Run the backward pass, and explain the error that a second pass through one graph causes.

        ZeRO-3 gathers a graph's weights for only one backward pass.
        """
        had_other_backward, self._had_other_backward = self._had_other_backward, False
        try:
            with engine_adapter.forgetting_recomputed_modules():
                self._internals.backward(loss, last)
        except RuntimeError as error:
            is_other = reports.is_symptom(error) or isinstance(error, torch.OutOfMemoryError)
            if is_other or not had_other_backward:
                raise
            raise UsageError(
                "ZeRO-3 cannot make two backward passes through one forward pass, as a gradient "
                "penalty does. Use ZeRO 2, or backend='torch'."
            ) from error

    def note_gradient(self, parameter: torch.Tensor) -> None:
        """Hand DeepSpeed the gradient of any pass, since no rank can keep a full one."""
        if self.is_whole or not self.trained:
            return
        if not self._is_in_backward and self._other_backward_id != autograd_private.backward_id():
            self._other_backward_id = autograd_private.backward_id()
            engine_adapter.begin_other_backward(self._internals.engine)
        self._hand_over(parameter)

    def _check_can_train(self) -> None:
        if self.is_whole:
            raise UsageError(
                "ZeRO-3 cannot train inside engine.evaluating() or engine.editing(), where the "
                "model is unsharded. Leave that block first, or use backend='torch'."
            )
        super()._check_can_train()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._empty.unguarded(), super()._working():
            if not self.is_whole:
                self._empty.check_not_replaced()
            yield

    # The weights

    def whole_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Gather the weights into the model."""
        if not self.trained:
            return contextlib.nullcontext()
        with self._working():  # which refuses an assignment to `.data` that was made meanwhile
            return self.made_whole()

    def naming_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Allow `state_dict()`, which is otherwise refused because its tensors are empty."""
        return self._state_guard.suspended()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Also wait for any gather in flight, which would deliver the old values."""
        if self.trained and not self.is_whole:
            with self._working():
                engine_adapter.finish_prefetching(self._internals.wrapper, self._parameters)
        super().load_weights(weights)

    def _adopt_writes(self) -> None:
        if self.is_whole:
            self._shards.keep_gathered_values(self._parameters)
        super()._adopt_writes()

    def sizes(self) -> list[int]:
        """See `ShardedWeights.sizes`."""
        return [self._shards.shape(p).numel() * p.element_size() for p in self._parameters]

    def gather(self, device: torch.device) -> list[torch.Tensor]:
        """See `ShardedWeights.gather`."""
        with self._empty.unguarded():
            engine_adapter.finish_prefetching(self._internals.wrapper, self._parameters)
            self._shards.adopt_writes()
            return [whole(self._shards.weight(p)).to(device, p.dtype) for p in self._parameters]

    def put_in(self, values: Sequence[torch.Tensor]) -> None:
        """See `ShardedWeights.put_in`."""
        self._had_gradients = self._absent.unmark_all()
        self._held_before = [parameter.data for parameter in self._parameters]
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.data = value

    def write_back(self) -> None:
        """See `ShardedWeights.write_back`."""
        self._shards.keep_gathered_values(self._parameters)
        for parameter, data in zip(self._parameters, self._held_before, strict=True):
            parameter.grad = None  # from a pass of this rank's own, such as for saliency
            if data.shape == parameter.shape:  # ZeRO-3 has it gathered too
                data.copy_(parameter.data)
            parameter.data = data
        self._held_before = []
        if self._had_gradients:
            self._absent.mark()

    # Giving the model back

    def end(self) -> None:
        """Also gather the model, unless it was built partitioned. Collective."""
        if self._gives_back:
            self.give_back(torch.device("cpu"))  # it may not fit beside the shards
        else:
            self._empty.unguard()
            super().end()

    def _let_go(self, values: Sequence[torch.Tensor]) -> None:
        self._empty.unguard()
        super().end()
        super()._let_go(values)
        self._held_before = []

    def _destroy(self) -> None:
        with self._empty.unguarded():
            super()._destroy()
        vars(self._parameters[0]).pop("_distctx_strategy", None)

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


def _refuse_empty_state(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Refuse `state_dict()` itself. Once it is being pickled, `torch.save` has emptied its file."""
    if not keep_vars and not all(map(adapter.is_gathered, module.parameters(recurse=False))):
        refuse_empty("state_dict(), unlike engine.full_state_dict(),")


def _refuse_pickling(protocol: int) -> None:
    refuse_empty("saving or copying the model")


def _refuse_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and adapter.is_released(parameter):
            refuse_empty("load_state_dict(), unlike engine.load_full_state_dict(),")
