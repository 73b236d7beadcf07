"""The strategy over FSDP2 and DTensor."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters import dtensors, fsdp_private, module_private
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.training import meta
from distctx.training.fsdp import blocks, whole
from distctx.training.fsdp.hooks import ModelHooks
from distctx.training.fsdp.initialize import initialize
from distctx.training.fsdp.layout import Layout
from distctx.training.fsdp.traffic import Traffic
from distctx.training.models import shared_buffers, shared_parameters, unwrap
from distctx.training.options import DDP_TUNING, check_optimizers, check_trainable
from distctx.training.replacement import Replacement
from distctx.training.sparse import average_sparse_gradients, sparse_parameters
from distctx.training.strategy import Strategy


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` or `parallelize_module` has been applied to any part of `model`."""
    has_dtensors = any(map(dtensors.is_dtensor, model.parameters()))
    return has_dtensors or bool(fsdp_private.sharded_modules(model))


class FSDPStrategy(Strategy):
    """Each rank holds a shard of each parameter, and a block is gathered while it computes.

    FSDP reduces gradients into the shards during every backward pass, so a window never needs
    memory for whole gradients. Parameters that FSDP does not manage are averaged at the update.

    Args:
        *args: As for `Strategy`.
        shard: Applies `fully_shard` to the plain model. None if the user has sharded it.
        init: Called on each module, once it has memory.
        broadcast_buffers: Whether every rank gets the leader's buffers at each update.
        **options: `Strategy`'s own, and those that only tune DDP.
    """

    _shares_every_batch = True

    def __init__(
        self,
        *args: Any,
        precision: str = "fp32",
        clip_norm: float | None = None,
        shard: Callable[[nn.Module], None] | None = None,
        init: meta.Init | None = None,
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() - DDP_TUNING):
            raise UsageError(
                f"prepare has no option {unknown[0]}= for a sharded model. Give FSDP's own to "
                "FSDPBackend(...), or to fully_shard."
            )
        self._shard, self._init, self._shares_buffers = shard, init, broadcast_buffers
        self._is_whole = False
        super().__init__(*args, precision=precision, clip_norm=clip_norm)

    def setup(self) -> None:
        """Shard the model if need be, give it memory, and start watching its traffic."""
        self._group = group = self.ctx._open("prepare")
        self._plain = model = unwrap(self.model)
        for unit in fsdp_private.units(model):
            unit.reshard()
        check_optimizers(model, self.optimizers)
        check_trainable(model)
        empty, replacement = meta.meta_names(model), Replacement(model)
        # Only a model that arrived whole is known to fit, and so is made whole again at the end.
        gives_back = self._shard is not None and not empty and not is_sharded(model)
        if self._shard:
            self._shard(model)
        self._give_memory()
        replacement.finish(self.optimizers)

        shared = shared_parameters(model) | shared_buffers(model)
        description = f"prepare() of the sharded {objects.describe_tensors(shared)}"
        self._traffic = Traffic.of(group, model, description)
        self._units = self._traffic.units
        self._layout = Layout(group, model, self._units)
        self._in_units = {id(shard) for unit in self._units for shard in unit.shards}
        if self._init:
            initialize(model, self._init, self._units, self._layout)
        self.share_weights()
        fsdp_private.initialize(model)
        self._attach(empty, gives_back)
        if self.precision == "fp16":
            self.scaler = torch.GradScaler(group.device.type)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Every backward pass also reduces the gradients."""
        if self._is_whole:
            raise UsageError(
                "FSDP cannot train inside engine.evaluating() or engine.editing(). Leave that "
                "block first."
            )
        with self._traffic.backward_pass():
            super().backward(loss, last=last)

    def share_gradients(self) -> None:
        """Mostly done already. Left are the gradients of parameters that FSDP does not manage."""
        self._traffic.finish()
        self._hooks.left_gathered.reshard()
        with self._traffic.step("an update (FSDP)"):
            pass  # only the check: a rank that had fewer batches must not start its next window
        shared = shared_parameters(self._plain).values()
        sparse = set(map(id, sparse_parameters(self._plain)))
        average_sparse_gradients(self._group, [p for p in shared if id(p) in sparse])
        handled = self._in_units | sparse
        if others := [p for p in shared if id(p) not in handled]:
            self._average(others)
        if self._layout.has_outer_axes:
            for parameter in self._plain.parameters():
                _settle_partial_sum(parameter)

    def share_buffers(self) -> None:
        """All that are not DTensors."""
        named = shared_buffers(self._plain)
        buffers = [b.data for b in named.values() if not dtensors.is_dtensor(b)]
        if buffers and self._shares_buffers:
            objects.sync_params(self._group, buffers, 0, None)

    def discard(self) -> None:
        """Also when a forward pass has left some parameters gathered."""
        self._traffic.drop_gradients()
        for parameter in self._parameters():
            parameter.grad = None

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[None]:
        """A plain model, but for tensor parallelism, whose ranks still work together."""
        if self._is_whole:
            yield
            return
        self._hooks.left_gathered.reshard()
        shards = [shard for unit in self._units for shard in unit.shards]
        layouts = {k: v for u in self._units for k, v in u.tensor_parallel_layouts().items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hooks.hidden())
            stack.enter_context(fsdp_private.hidden(self._plain))
            stack.enter_context(whole.in_place_of(shards, whole.places_in(self._plain), layouts))
            self._is_whole = True
            stack.callback(setattr, self, "_is_whole", False)
            yield

    def share_weights(self) -> None:
        """Also makes the replicas of a shard alike, as hybrid sharding has them."""
        buffers = shared_buffers(self._plain) if self._shares_buffers else {}
        self._layout.share([*shared_parameters(self._plain).values(), *buffers.values()])

    def weights(self) -> dict[str, Any]:
        """The shards, as DTensors."""
        self._hooks.left_gathered.reshard()
        return super().weights()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Each rank takes its part of each tensor."""
        self._hooks.left_gathered.reshard()
        super().load_weights(weights)

    def _parameters(self) -> Iterator[nn.Parameter]:
        gathered = {id(p) for unit in self._units if unit.is_gathered for p in unit.gathered}
        if gathered:
            yield from (shard for u in self._units if u.is_gathered for shard in u.shards)
        yield from (p for p in self._plain.parameters() if id(p) not in gathered)

    def _receivers(self) -> Iterator[nn.Parameter]:
        gathered = {id(p): p for unit in self._units for p in unit.gathered}
        yield from gathered.values()
        known = self._in_units.union(gathered)
        yield from (p for p in self._plain.parameters() if id(p) not in known)

    def _norms(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        _one_at_a_time_if_mixed(self.optimizers)
        with self._traffic.step("the gradient's norm (FSDP)"):
            return self._layout.norms([p.grad for p in parameters if p.grad is not None])

    def _give_memory(self) -> None:
        """Shards that FSDP has offloaded stay on the CPU."""
        device, units = self._group.device, fsdp_private.units(self._plain)
        offloads = any(unit.is_offloaded for unit in units)
        meta.allocate(self._plain, torch.device("cpu") if offloads else device)
        in_units = {id(shard) for unit in units for shard in unit.shards}
        for tensor in (*self._plain.parameters(), *self._plain.buffers()):
            if id(tensor) not in in_units and not dtensors.is_dtensor(tensor):
                tensor.data = tensor.data.to(device)

    def _attach(self, empty: list[str], gives_back: bool) -> None:
        """Hook the model, and have that undone when the block ends."""
        model, exit_hooks = self._plain, self.ctx._exit_hooks
        notes = self._units[0].notes if self._units else {}
        if "hooks" not in notes:
            notes["hooks"] = ModelHooks(model, self._units)
        self._hooks: ModelHooks = notes["hooks"]
        exit_hooks.on_any_exit(_detach, weakref.ref(model))
        if self._shard:
            exit_hooks.on_any_exit(_let_groups_go, weakref.ref(model))
        if empty:
            meta.EmptyGuard(model, empty, self._first_of_all_ranks)
        if gives_back:
            exit_hooks.on_clean_exit(functools.partial(_give_back, self._group, weakref.ref(model)))

    @collective
    def _first_of_all_ranks(self, name: str | None) -> str | None:
        if self._is_whole or not self._units:
            return name
        with Call(self._group, "the first forward pass (FSDP)") as call:
            first: str | None = call.exchange(name)
        return first

    @collective
    def _average(self, parameters: list[nn.Parameter]) -> None:
        """One that only some ranks have used counts as zero on the others."""
        with Call(self._group, "engine.step()") as call:
            own = {index for index, p in enumerate(parameters) if p.grad is not None}
            used = [parameters[index] for index in sorted(call.exchange(own, operator.or_))]
            for parameter in used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                _settle_partial_sum(parameter)
            gradients = [dtensors.local(p.grad) for p in used if p.grad is not None]
            if gradients and self._group.size > 1:
                flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
                dist.all_reduce(flat.div_(self._group.size), group=self._group.links.process_group)
                parts = flat.split([gradient.numel() for gradient in gradients])
                for gradient, part in zip(gradients, parts, strict=True):
                    gradient.copy_(part.view(gradient.shape))


def _settle_partial_sum(parameter: Any) -> None:
    """Under sequence parallelism a gradient arrives as a sum that is still to be taken."""
    gradient = parameter.grad
    if dtensors.is_dtensor(gradient) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(parameter.device_mesh, parameter.placements)


def _one_at_a_time_if_mixed(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """On a GPU torch updates a group in one kernel, which cannot mix DTensors and plain tensors."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        undecided = group.get("foreach", False) is None and not group.get("fused")
        if undecided and len(set(map(dtensors.is_dtensor, group["params"]))) > 1:
            group["foreach"] = False


def _detach(reference: weakref.ref[nn.Module]) -> None:
    model = reference()
    units = [] if model is None else fsdp_private.units(model)
    notes = units[0].notes if units else {}
    if hooks := notes.pop("hooks", None):
        hooks.left_gathered.reshard()
        hooks.remove()
    if traffic := notes.get("traffic"):
        traffic.close()


def _let_groups_go(reference: weakref.ref[nn.Module]) -> None:
    if (model := reference()) is not None:
        for unit in fsdp_private.units(model):
            unit.let_groups_go()


def _give_back(group: Group, reference: weakref.ref[nn.Module]) -> None:
    """Leave a plain model with whole weights, as under any other backend, if all still have it."""
    model = reference()
    if not objects.vote(group, "giving FSDP's weights back", model is not None, every=True):
        return
    assert model is not None
    _detach(reference)
    places = whole.places_in(model)
    for shard in [shard for unit in fsdp_private.units(model) for shard in unit.shards]:
        value = dtensors.gathered(shard).to("cpu", copy=True)
        whole.put(places[id(shard)], nn.Parameter(value, shard.requires_grad))
    _let_groups_go(reference)
    with (
        module_private.hooks_hidden(
            model, lambda _, hook: hook is blocks.copy_views, for_good=True
        ),
        fsdp_private.hidden(model, for_good=True),
    ):
        pass  # entering has removed them
    try:
        model.to(group.device)
    except torch.OutOfMemoryError:
        model.cpu()
