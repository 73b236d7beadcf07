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

# Running the user's `init` on a sharded model, with the result that it has on a whole one.
#
# Ordinary code for initialising goes wrong on DTensors without a word: on the CPU every shard gets
# the same random numbers, and `weight[padding_idx].zero_()` writes to a copy. So each block is made
# whole while `init` visits it, and then keeps its part of the leader's values.


def initialize(model: nn.Module, init: Init, units: Sequence[Unit], holders: Holders) -> None:
    """Call `init` on each module, in the order of `Module.apply`. Collective."""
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
            with _drawing_whole() if reaches else contextlib.nullcontext():
                init(module)
            if shards:
                holders.share({str(i): getattr(*places[id(s)][0]) for i, s in enumerate(shards)})

    with torch.no_grad():
        visit(model)


def _drawing_whole() -> contextlib.AbstractContextManager[Any]:
    """Inside this, filling a DTensor at random draws the whole, and keeps this rank's part."""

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


# The strategy over FSDP2 and DTensor.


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

    FSDP reduces gradients into the shards during every backward pass, so a window never needs
    memory for whole gradients. Parameters that FSDP does not manage are averaged after the last.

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
        """Shard the model if need be, give it memory, and start watching its traffic."""
        group = self._group
        self._plain = model = unwrap(self.model)
        for unit in adapter.units(model):
            unit.reshard()
        if self.optimizers:
            check_optimizers(model, self.optimizers)
        if self.optimizers and not self.holders.has_stages:
            check_trainable(model)
        empty, replacement = meta.meta_names(model), Replacement(model)
        # Only a model that arrived whole is known to fit, and so is made whole again at the end.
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
        objects.meet(group, f"prepare() of the sharded {objects.describe_tensors(shared)}")
        self._weights = weights = FSDPWeights.of(self._scope, model, self._lane)
        self._steps, self._units = weights.steps, weights.units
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
        """Make a backward pass, every one of which also reduces the gradients."""
        if self._weights.is_whole:
            raise UsageError(
                "FSDP cannot train inside engine.evaluating() or engine.editing(). Leave that "
                "block first."
            )
        with self._steps.backward_pass():
            super().backward(loss, last=last)

    def share_gradients(self) -> None:
        """Share what the backward pass has not: the gradients that FSDP does not manage."""
        self._steps.finish()
        self._weights.reshard()
        # A shard has zeros where this rank has not used it, as FSDP reduces all of a unit's.
        # This exchange also keeps a rank that had fewer batches from starting its next window.
        shards, filled = self._weights.shards, self._steps.unused_here()
        unused_here = {index for index, shard in enumerate(shards) if id(shard) in filled}
        for index in averaging.unused_everywhere(self._lane.call(_UPDATE), unused_here):
            shards[index].grad = None
        unmanaged = self._unmanaged()
        for parameter in unmanaged.values():
            _settle_partial_sum(parameter)
        for group, named in self.holders.copies(unmanaged, self._group.members).items():
            averaging.average_by_hand(group, self._plain, list(named.values()), _UPDATE)

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Keep the DTensors apart from the parameters that FSDP does not manage."""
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
        """Also count those that a gradient penalty has kept FSDP from reducing."""
        return super().has_gradients() or self._steps.has_unreduced_gradients()

    def parameters(self) -> list[nn.Parameter]:
        """The shards, also of a unit that a forward pass has left gathered."""
        left = [unit for unit in self._units if unit.is_gathered]
        shard_of = {id(c): s for u in left for c, s in zip(u.gathered, u.shards, strict=True)}
        return [shard_of.get(id(parameter), parameter) for parameter in super().parameters()]

    def receivers(self) -> list[nn.Parameter]:
        """The gathered parameters, and those that FSDP does not manage."""
        others = [
            parameter
            for parameter in self.parameters()
            if id(parameter) not in self._weights.shard_ids
        ]
        return [*(copy for unit in self._units for copy in unit.gathered), *others]

    def local_gradients(self) -> Pairs:
        """FSDP averages its own in every pass."""
        return [pair for pair in self.gradients() if id(pair[0]) not in self._weights.shard_ids]

    def report_gradients(self, record: Arrivals) -> Sequence[torch.Tensor]:
        """A hook on an offloaded shard would make FSDP wait for the device for its gradient."""
        self._steps.records.add(record)
        return self._weights.shards

    def whole_weights(self) -> contextlib.AbstractContextManager[None]:
        """Give a plain model, but for tensor parallelism, whose ranks still work together."""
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
        return {
            name: p
            for name, p in self._named.named().items()
            if id(p) not in self._weights.shard_ids
        }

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
        """Average the gradient of each DTensor that lies along the context's ranks without FSDP.

        Such a shard, as of experts, gets the sum of the gradients of all those ranks' batches.
        """
        members = set(self._group.members)
        for name, parameter in self._unmanaged().items():
            if (count := len(members.intersection(self.layout.sharded_over(name, parameter)))) > 1:
                with unfrozen([parameter]):
                    hook = parameter.register_hook(functools.partial(torch.div, other=count))
                self._patches.add_hook(hook)

    def _give_memory(self) -> None:
        """Put every tensor on the device, but for shards that FSDP offloads to the CPU."""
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
    """Under sequence parallelism a gradient arrives as a sum that is still to be taken."""
    gradient = parameter.grad
    if dtensors.is_dtensor(gradient) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(parameter.device_mesh, parameter.placements)


@contextlib.contextmanager
def _dtensors_apart(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside this, each parameter group that has both DTensors and plain tensors is two groups.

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
