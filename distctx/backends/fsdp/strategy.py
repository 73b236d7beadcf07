"""Preparing and training a model under FSDP2 and DTensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import dispatch, dtensors
from distctx._internal.ranks import name_ranks
from distctx.backends.fsdp import adapter, sharding, weights
from distctx.backends.fsdp.adapter import Unit
from distctx.backends.fsdp.weights import FSDPWeights
from distctx.collectives import objects
from distctx.collectives.call import collective
from distctx.errors import UsageError
from distctx.training.model import averaging, meta, probe
from distctx.training.model.arrivals import Arrivals, Pairs, unfrozen
from distctx.training.model.holders import Holders
from distctx.training.model.meta import Init
from distctx.training.model.replacement import Replacement, cast_state, move_state
from distctx.training.model.wrappers import unwrap
from distctx.training.options import AUTOCAST, check_optimizers, check_trainable
from distctx.training.strategy import Strategy


def initialize(model: nn.Module, init: Init, units: Sequence[Unit], holders: Holders) -> None:
    """Call `init` on each module, in the order of `Module.apply`. Collective.

    Ordinary initialization code silently goes wrong on DTensors: on the CPU every shard gets the
    same random numbers, and `weight[padding_idx].zero_()` writes to a copy. So each block is
    unsharded while `init` visits it, and each rank then keeps its part of the leader's values.
    """
    places = weights.places_in(model)
    shards_of: dict[nn.Module, list[nn.Parameter]] = {}
    for unit in units:
        shards_of.setdefault(unit.module, []).extend(unit.shards)
    in_units = {id(shard) for unit in units for shard in unit.shards}
    for parameter in model.parameters():
        if dtensors.is_dtensor(parameter) and id(parameter) not in in_units:
            shards_of.setdefault(places[id(parameter)][0][0], []).append(parameter)

    def visit(module: nn.Module) -> None:
        shards = shards_of.get(module, [])
        with weights.in_place_of(shards, places):
            for child in module.children():
                visit(child)
            # A parent may reach into blocks that are sharded again by now.
            reaches = any(map(dtensors.is_dtensor, module.parameters()))
            with _drawing_full_tensors() if reaches else contextlib.nullcontext():
                init(module)
            if shards:
                holders.share({str(i): getattr(*places[id(s)][0]) for i, s in enumerate(shards)})

    with torch.no_grad():
        visit(model)


def _drawing_full_tensors() -> contextlib.AbstractContextManager[Any]:
    """Return a context manager in which a random fill of a DTensor draws the full tensor.

    Each rank then keeps its own part of what was drawn.
    """

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not (is_random and args and dtensors.is_dtensor(args[0])):
            return operator(*args, **kwargs)
        target, own = args[0], dtensors.local(args[0])
        drawn = own.new_empty(target.shape)
        if operator(drawn, *args[1:], **kwargs) is not drawn:  # it does not work in place
            return operator(*args, **kwargs)
        own.copy_(dtensors.box_of(target).of(drawn))
        return target

    return dispatch.intercepting(handle)


_UPDATE = "an update (FSDP)"


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` or `parallelize_module` has been applied to any part of `model`."""
    has_dtensors = any(map(dtensors.is_dtensor, model.parameters()))
    return has_dtensors or bool(dtensors.sharded_modules(model))


def meshes_of_units(model: nn.Module) -> list[Any]:
    """The meshes over which `fully_shard` has sharded the parts of `model`."""
    return list(dict.fromkeys(unit.mesh for unit in adapter.units(model)))


class FSDPStrategy(Strategy):
    """Each rank holds a shard of each parameter, and a block is gathered while it computes.

    FSDP reduces gradients into the shards during every backward pass, so gradient accumulation
    never needs memory for full gradients. Parameters that FSDP does not manage are averaged after
    an accumulation window's last backward pass.

    Args:
        *args: As for `Strategy`.
        shard: Applies `fully_shard` to the plain model, given the parameters to leave alone,
            `dtype` and autocast's dtype. None if the user has sharded it.
        init: Called on each module, once it has memory.
        **options: As for `Strategy`.
    """

    _about_options = "for a sharded model. Give FSDP's own to FSDPBackend(...), or to fully_shard."

    def __init__(
        self,
        *args: Any,
        shard: Callable[..., None] | None = None,
        init: meta.Init | None = None,
        **options: Any,
    ) -> None:
        self._shard, self._init = shard, init
        super().__init__(*args, **options)

    def setup(self) -> None:
        """Shard the model if need be, give it memory, and start watching FSDP's collectives."""
        group = self._group
        self._plain = model = unwrap(self.model)
        for unit in adapter.units(model):
            unit.reshard()
        if self.optimizers:
            check_optimizers(model, self.optimizers)
        if self.optimizers and not self.holders.has_stages:
            check_trainable(model)
        empty, replacement = meta.meta_names(model), Replacement(model)
        # Only a model that arrived unsharded is known to fit, so no other is gathered at the end.
        gives_back = self._shard is not None and not empty and not is_sharded(model)
        if self._shard:
            named = self._named.named()
            apart = {named[name] for name in named.keys() - self._replicated(named).keys()}
            self._shard(model, apart, self._dtype, AUTOCAST[self.precision])
        if self._dtype:
            sharding.cast(model, self._dtype)
        self._give_memory()
        originals = replacement.finish(self.optimizers)
        cast_state(self.optimizers if self._dtype else ())
        move_state(self.optimizers)
        for optimizer in self.optimizers:
            if error := probe.error_with_dtensors(optimizer, group.device):
                raise UsageError(
                    f"{type(optimizer).__name__} cannot update sharded parameters, which are "
                    f"DTensors ({error!r:.120}). Use backend='torch' with a model that is not "
                    "sharded, or an optimizer that can, such as torchao's 8-bit ones."
                ) from error
        adapter.initialize(model)  # which adds hooks, so it comes before they are recorded

        named = self._named.named() | self._buffers.named()
        shared = {name: each for name, each in named.items() if name not in self.layout.own}
        objects.named_barrier(group, f"prepare() of the sharded {objects.describe_tensors(shared)}")
        self._weights = weights = FSDPWeights.of(self._scope, model, self._lane)
        self._steps, self._units = weights.steps, weights.units
        self._shards = [shard for unit in self._units for shard in unit.shards]
        self._shard_ids = set(map(id, self._shards))
        self._check_meshes()
        self._average_over_own_shards()
        if self._init:
            initialize(model, self._init, self._units, self.holders)
        self.share_weights()

        weights.add_optimizers(self.optimizers)
        if self._shard:
            self._scope.exit_hooks.new_patches().add(weights.leave_sharded)
            weights.refuse_saving_shards()
            if half := AUTOCAST[self.precision]:
                weights.compute_in(half)
        if gives_back:
            weights.give_back_to(originals)
        if empty:
            patches = self._scope.exit_hooks.new_patches()
            meta.EmptyGuard(model, empty, patches, self._first_of_all_ranks)
        if self.precision == "fp16" and self.optimizers:
            self.scaler = torch.GradScaler(group.device.type)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Run a backward pass. Under FSDP, every backward pass also reduces the gradients."""
        if self._weights.is_whole:
            raise UsageError(
                "FSDP cannot train inside engine.evaluating() or engine.editing(), where the "
                "model is unsharded. Leave that block first."
            )
        with self._steps.backward_pass():
            super().backward(loss, last=last)

    def share_gradients(self) -> None:
        """Finish FSDP's reductions, and average the gradients that FSDP does not manage."""
        self._steps.finish()
        self._weights.reshard()
        # A shard has zeros where this rank has not used it, as FSDP reduces all of a unit's.
        # This exchange also keeps a rank that had fewer batches from starting its next window.
        filled = self._steps.unused_here()
        unused_here = {index for index, shard in enumerate(self._shards) if id(shard) in filled}
        for index in averaging.unused_everywhere(self._lane.call(_UPDATE), unused_here):
            self._shards[index].grad = None
        unmanaged = self._unmanaged()
        for parameter in unmanaged.values():
            _settle_partial_sum(parameter)
        for group, named in self.holders.copies(unmanaged, self._group.members).items():
            averaging.average_by_hand(group, self._plain, list(named.values()), _UPDATE)

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Step the DTensors and the plain parameters in separate parameter groups."""
        self._weights.reshard()  # a forward pass since the last backward one leaves copies in place
        stack = contextlib.ExitStack()
        for optimizer in self.optimizers:
            stack.enter_context(_dtensors_apart(optimizer))
        return stack

    def discard(self) -> None:
        """Drop the gradients, also where a forward pass has left parameters gathered."""
        self._steps.drop_gradients()
        super().discard()

    def has_gradients(self) -> bool:
        """Also count the gradients that a gradient penalty has kept FSDP from reducing."""
        return super().has_gradients() or self._steps.has_unreduced_gradients()

    def parameters(self) -> list[nn.Parameter]:
        """Return the shards, even for a unit that a forward pass has left gathered."""
        left = [unit for unit in self._units if unit.is_gathered]
        shard_of = {id(c): s for u in left for c, s in zip(u.gathered, u.shards, strict=True)}
        return [shard_of.get(id(parameter), parameter) for parameter in super().parameters()]

    def receivers(self) -> list[nn.Parameter]:
        """The gathered parameters, and those that FSDP does not manage."""
        others = [
            parameter for parameter in self.parameters() if id(parameter) not in self._shard_ids
        ]
        return [*(copy for unit in self._units for copy in unit.gathered), *others]

    def local_gradients(self) -> Pairs:
        """Return the gradients that FSDP does not manage. It averages its own in every pass."""
        return [pair for pair in self.gradients() if id(pair[0]) not in self._shard_ids]

    def report_gradients(self, record: Arrivals) -> Sequence[torch.Tensor]:
        """Report the shards' gradients to `record` as they are reduced, without hooks.

        A hook on an offloaded shard would make FSDP wait for the device to deliver its gradient.
        """
        self._steps.records.add(record)
        return self._shards

    def whole_weights(self) -> contextlib.AbstractContextManager[None]:
        """Unshard the model. Tensor-parallel layers stay so, and remain collective."""
        return self._weights.made_whole()

    def weights(self) -> dict[str, Any]:
        """The shards, as DTensors."""
        self._weights.reshard()
        return super().weights()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Each rank takes its part of each tensor."""
        self._weights.reshard()
        super().load_weights(weights)

    def _unmanaged(self) -> dict[str, nn.Parameter]:
        """The parameters that FSDP does not manage, by name. Call it while no unit is gathered."""
        return {name: p for name, p in self._named.named().items() if id(p) not in self._shard_ids}

    def _check_meshes(self) -> None:
        """Refuse a unit whose gradients would be averaged over other ranks than the context's.

        Experts are sharded over other ranks than the rest, so the test is whether FSDP reaches
        every copy that the context has, and whether the largest mesh is within the context.
        """
        members = set(self._group.members)
        names = {id(parameter): name for name, parameter in self._named.named().items()}
        largest = max((unit.mesh.size() for unit in self._units), default=0)
        for unit in self._units:
            ranks, shard = set(dtensors.ranks_of(unit.mesh)), unit.shards[0]
            copies = members.intersection(self.layout.replicated_over(names[id(shard)], shard))
            if not copies <= ranks or (len(ranks) == largest > len(members)):
                raise UsageError(
                    f"{unit.name} is sharded over {name_ranks(ranks)}, but this context has "
                    f"{name_ranks(members)}. Call prepare on the context of the data-parallel "
                    "ranks: ctx.subgroup(mesh['dp']).prepare(...)."
                )

    def _average_over_own_shards(self) -> None:
        """Scale the gradients of DTensors that are sharded over the context's ranks without FSDP.

        Such a shard, as in expert parallelism, receives the sum of the gradients of all those
        ranks' batches. A hook turns that sum into the mean.
        """
        members = set(self._group.members)
        for name, parameter in self._unmanaged().items():
            if (count := len(members.intersection(self.layout.sharded_over(name, parameter)))) > 1:
                with unfrozen([parameter]):
                    hook = parameter.register_hook(functools.partial(torch.div, other=count))
                self._patches.add_hook(hook)

    def _give_memory(self) -> None:
        """Put every tensor on the device, except for shards that FSDP offloads to the CPU."""
        device, units = self._group.device, adapter.units(self._plain)
        offloads = any(unit.is_offloaded for unit in units)
        meta.allocate(self._plain, torch.device("cpu") if offloads else device)
        in_units = {id(shard) for unit in units for shard in unit.shards}
        for tensor in (*self._plain.parameters(), *self._plain.buffers()):
            if not (
                id(tensor) in in_units or dtensors.is_dtensor(tensor) or tensor.device == device
            ):
                tensor.data = tensor.data.to(device)

    @collective
    def _first_of_all_ranks(self, name: str | None) -> str | None:
        if self._weights.is_whole or not self._units:
            return name
        with self._lane.call("the first forward pass (FSDP)") as call:
            first: str | None = call.exchange(name)
        return first


def _settle_partial_sum(parameter: Any) -> None:
    """Reduce a gradient that has arrived as a partial sum, as under sequence parallelism."""
    gradient = parameter.grad
    if dtensors.is_dtensor(gradient) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(parameter.device_mesh, parameter.placements)


@contextlib.contextmanager
def _dtensors_apart(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Temporarily split each parameter group that has both DTensors and plain tensors in two.

    Fused and foreach optimizers update a group in one kernel, which cannot take both kinds. The
    user's own dict keeps the DTensors, and so gets whatever the step writes to the group.
    """
    groups = optimizer.param_groups
    with contextlib.ExitStack() as undo:
        for group in [each for each in groups if each.keys() & {"foreach", "fused"}]:
            every = group["params"]
            plain = [parameter for parameter in every if not dtensors.is_dtensor(parameter)]
            if 0 < len(plain) < len(every):
                groups.append({**group, "params": plain})
                group["params"] = list(filter(dtensors.is_dtensor, every))
                undo.callback(group.update, params=every)
                undo.callback(groups.pop)
        yield
