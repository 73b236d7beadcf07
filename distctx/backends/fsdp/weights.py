"""The weights of a model under FSDP: unsharding them, and guarding against misuse of the shards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import dtensors, module_private
from distctx._internal import frames, nested
from distctx._internal.patches import Patches
from distctx.backends.fsdp import adapter, sharding
from distctx.backends.fsdp.unit_steps import GatheredCopies, UnitSteps
from distctx.collectives.lane import Lane
from distctx.errors import UsageError
from distctx.training.model import blocks, replacement
from distctx.training.model.replacement import move_state
from distctx.training.model.sharded_weights import ShardedWeights, all_have_room, refuse_use_of
from distctx.training.state.deferred import laid_out_like
from distctx.training.state.named_state import STAND_IN
from distctx.training.strategy import Scope

#: By a parameter's `id`, each module and attribute that holds it. A tied one has several.
Places = dict[int, list[tuple[nn.Module, str]]]


def places_in(model: nn.Module) -> Places:
    """Find the modules and attributes that hold each of the model's parameters."""
    places: Places = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return places


def put_in_places(places: Sequence[tuple[nn.Module, str]], parameter: nn.Parameter) -> None:
    """Make `parameter` the one that each of `places` holds."""
    for module, name in places:
        setattr(module, name, parameter)


@contextlib.contextmanager
def in_place_of(shards: Sequence[nn.Parameter], places: Places) -> Iterator[None]:
    """Replace the DTensors `shards` with full parameters. Only entering is collective."""
    with contextlib.ExitStack() as undo:
        for shard in shards:
            put_in_places(
                places[id(shard)], nn.Parameter(full_parameter(shard, None), shard.requires_grad)
            )
            undo.callback(put_back, shard, places[id(shard)])
        yield


def full_parameter(shard: Any, layout: tuple[Any, Any] | None) -> torch.Tensor:
    """Return a copy of the full parameter, or a DTensor with the mesh and placements `layout`."""
    value = dtensors.gathered(shard).clone()
    return value if layout is None else dtensors.distributed(value, *layout)


def put_back(shard: nn.Parameter, places: Sequence[tuple[nn.Module, str]]) -> None:
    """Put a shard in its places again, with what was written to the parameter that is there."""
    gathered = getattr(*places[0])
    shard.requires_grad_(gathered.requires_grad)
    dtensors.local(shard).detach().copy_(sharding.own_part(shard, gathered))
    put_in_places(places, shard)


# `module.compile()` also compiles a module's hooks, each as a function of its own, and under
# `fullgraph=True` a hook that cannot be compiled is an error. So our hooks on sharded modules are
# wrapped in `torch.compiler.disable`, as FSDP's own are, with none of our code outside that
# wrapper.


class FSDPWeights(ShardedWeights):
    """One model's units, with the hooks that make it behave like an unsharded model where it can.

    All engines over the model share this object. Tensor-parallel parameters stay tensor-parallel
    when the model is unsharded.

    Attributes:
        units: The model's units, outer ones first.
        steps: Watches the units' all-gathers and reductions.
    """

    def __init__(self, scope: Scope, model: nn.Module, lane: Lane) -> None:
        super().__init__(scope, model)
        self.units = adapter.units(model)
        self._shards = [shard for unit in self.units for shard in unit.shards]
        self._shard_ids = set(map(id, self._shards))
        self.is_offloaded = any(unit.is_offloaded for unit in self.units)
        self._copies = [GatheredCopies(unit) for unit in self.units]
        self._places: Places = {}
        #: The parameters that the shards have replaced, and the optimizers that hold the shards.
        self._originals: Mapping[int, nn.Parameter] = {}
        self._optimizers: list[weakref.ref[Optimizer]] = []
        # FSDP's own changes remain if the model stays sharded after the `with` block. Ours do not.
        adapter.record_changes(model, self.patches)
        module_private.record_hooks(
            model, self.patches, lambda hook: inspect.unwrap(hook) is sharding.copy_views
        )
        self._ours = Patches()
        self.patches.add(self._ours.take_off)
        self.steps = UnitSteps(lane, model, self.units, self._ours)
        self._hook_model()
        scope.exit_hooks.new_patches().add(self._detach)

    @classmethod
    def of(cls, scope: Scope, model: nn.Module, lane: Lane) -> FSDPWeights:
        """Reuse the object of an earlier engine over this model and these ranks, or create one."""
        units = adapter.units(model)
        notes = units[0].notes if units else {}
        known: FSDPWeights | None = notes.get("weights")
        if known is None or known._group.communicator is not scope.group.communicator:
            if known:
                known._detach()
            known = notes["weights"] = cls(scope, model, lane)
        return known

    def give_back_to(self, originals: Mapping[int, nn.Parameter]) -> None:
        """Have a clean exit put the weights into the parameters that the shards have replaced."""
        self._originals = originals
        self.give_back_at_exit()

    def add_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Note optimizers that hold the shards, so that they follow the model at the exit."""
        known = [reference() for reference in self._optimizers]
        self._optimizers += [weakref.ref(each) for each in optimizers if each not in known]

    def reshard(self) -> None:
        """Put the shards back where a forward pass has left the gathered parameters."""
        for unit in self.units:
            if unit.is_gathered:
                unit.reshard()

    def gather(self, device: torch.device) -> list[torch.Tensor]:
        """See `ShardedWeights.gather`."""
        self.reshard()
        layouts = {k: v for unit in self.units for k, v in unit.tensor_parallel_layouts().items()}
        return [full_parameter(shard, layouts.get(id(shard))).to(device) for shard in self._shards]

    def put_in(self, values: Sequence[torch.Tensor]) -> None:
        """See `ShardedWeights.put_in`."""
        self._places = places_in(self.model)
        for shard, value in zip(self._shards, values, strict=True):
            stand_in = nn.Parameter(value, shard.requires_grad)
            put_in_places(self._places[id(shard)], stand_in)
            vars(shard)[STAND_IN] = id(stand_in)  # the optimizer's state is saved under its name

    def write_back(self) -> None:
        """See `ShardedWeights.write_back`."""
        for shard in self._shards:
            del vars(shard)[STAND_IN]
            put_back(shard, self._places[id(shard)])

    def give_back(self, device: torch.device) -> None:
        """Also point the optimizers at the full parameters, and gather their state."""
        super().give_back(device)
        self._release_groups()
        for reference in self._optimizers:
            optimizer = reference()
            if all_have_room(
                self._scope, _sizes_of_state(optimizer) if optimizer else None, device
            ):
                assert optimizer
                replacement.point_at(optimizer, self._originals)
                move_state([optimizer])
            elif optimizer:
                refuse_use_of(optimizer)

    def compute_in(self, half: torch.dtype) -> None:
        """Have a model whose weights are gathered in `half` compute as under autocast alone."""
        for module in {unit.module for unit in self.units}:
            sharding.run_under_autocast(module, self._group.device, half, self._ours)
        for module in self.model.modules():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
                widen = functools.partial(sharding.widen_output, module.weight.dtype, half)
                self._ours.add_hook(module.register_forward_hook(widen))

    def refuse_saving_shards(self) -> None:
        """Have `torch.save` refuse a shard of this model, which would look like the full tensor.

        The check is on the DTensor class, so that it also covers copies and the optimizer's state.
        Any other pickling works as in plain torch, whose `async_save` sends shards to another
        process.
        """
        if self._shards:
            self._ours.intercept(type(self._shards[0]), "__reduce_ex__", self._pickle_unless_shard)

    def _pickle_unless_shard(
        self, kind: type, reduce: Callable[..., Any], tensor: Any, protocol: int
    ) -> Any:
        is_saved_part = dtensors.is_split(tensor) and frames.is_called_by(torch.serialization.save)
        if is_saved_part and any(
            tensor.device_mesh == getattr(shard, "device_mesh", None) for shard in self._shards
        ):
            raise UsageError(
                "saving this tensor needs full weights, but under FSDP it holds only "
                "this rank's shard. On all ranks, call ctx.save(engine.full_state_dict(), path) "
                "for the model, or use ctx.checkpoints for a whole run."
            )
        return reduce(tensor, protocol)

    def leave_sharded(self) -> None:
        """See `ShardedWeights.leave_sharded`."""
        self._release_groups()
        super().leave_sharded()

    def sizes(self) -> list[int]:
        """See `ShardedWeights.sizes`."""
        return [shard.numel() * shard.element_size() for shard in self._shards]

    def _release_groups(self) -> None:
        """Stop keeping the block's process groups alive."""
        for unit in self.units:
            unit.release_groups()

    def _let_go(self, values: Sequence[torch.Tensor]) -> None:
        super()._let_go(values)
        for shard, value in zip(self._shards, values, strict=True):
            original = replacement.revive(self._originals[id(shard)], value, shard.requires_grad)
            put_in_places(self._places[id(shard)], original)

    def _detach(self) -> None:
        """Remove our own hooks and patches, and leave FSDP's in place."""
        self.reshard()
        self._ours.undo()
        if self.units:
            self.units[0].notes.pop("weights", None)

    def _hook_model(self) -> None:
        model, patches = self.model, self._ours
        before, after, hook_hidden_outputs = map(
            torch.compiler.disable,
            (self._before_forward, self._after_forward, adapter.hook_hidden_outputs),
        )
        for root in blocks.roots(model):
            patches.add_hook(root.register_forward_pre_hook(before, prepend=True))
            patches.add_hook(root.register_forward_hook(after))
        self.refuse_casts(patches)
        for copies in self._copies:
            copies.unit.watch_copies(patches, copies.after_forward, copies.keep_later_changes)
        for _, module in dtensors.sharded_modules(model):
            # FSDP's class refuses too, but does not say what to do. `deepcopy` asks the instance.
            patches.set_attribute(module, "__deepcopy__", _refuse_copy)
            patches.add_hook(module.register_forward_hook(hook_hidden_outputs))
        of_units = {unit.module for unit in self.units}
        for module in model.modules():
            if any(map(dtensors.is_dtensor, module.parameters(recurse=False))):
                patches.add_hook(module.register_load_state_dict_pre_hook(_take_own_part))
            if module not in of_units and self._has_shards(module, recurse=False):
                patches.add_hook(module.register_forward_pre_hook(self._refuse_outside_forward))
            if hasattr(type(module), "save_pretrained") and self._has_shards(module, recurse=True):
                patches.intercept(module, "save_pretrained", _refuse_save_pretrained)

    def _has_shards(self, module: nn.Module, recurse: bool) -> bool:
        return not self._shard_ids.isdisjoint(map(id, module.parameters(recurse)))

    def _refuse_outside_forward(self, module: nn.Module, inputs: Any) -> None:
        """A forward pre-hook that deals with a layer being called while its unit is still sharded.

        In inference the unit is gathered here, since a layer may be reached by another route, as
        when `generate` bypasses a PEFT model's `forward`. In training that is an error.

        This hook is compiled with the layers. It is the same function for every module, or Dynamo
        would compile each layer anew.
        """
        if torch.compiler.is_compiling() or not self._has_shards(module, recurse=False):
            return
        if not (torch.is_grad_enabled() or module.training):
            own = set(map(id, module.parameters(recurse=False)))
            for unit in (each for each in self.units if not own.isdisjoint(map(id, each.shards))):
                unit.gather()
        else:
            name = next(name for name, each in self.model.named_modules() if each is module)
            raise UsageError(
                f"{name} needs full weights, but FSDP gathers them only when the model itself, "
                "or the block that has it, is called. Go through model(...) or engine(...), or use "
                "`with engine.evaluating():`. For another method, call "
                "torch.distributed.fsdp.register_fsdp_forward_method."
            )

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        # Not if it is being recomputed, or is kept gathered for a schedule's next micro-batch.
        if not (adapter.is_in_backward() or self.steps.is_kept_gathered()):
            self.reshard()

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if adapter.is_in_backward():
            return
        if not torch.is_grad_enabled():
            self.reshard()
        for copies in self._copies:
            copies.note_left_gathered()


def _sizes_of_state(optimizer: Optimizer) -> list[int]:
    leaves = (leaf for _, leaf in nested.leaves(list(optimizer.state.values())))
    return [leaf.numel() * leaf.element_size() for leaf in leaves if dtensors.is_dtensor(leaf)]


def _refuse_copy(memo: dict[int, Any]) -> NoReturn:
    raise UsageError(
        "copying the model needs full weights, but FSDP has sharded it. Copy it before prepare, "
        "or inside `with engine.evaluating():` on all ranks."
    )


def _refuse_save_pretrained(
    module: nn.Module, save: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    """Refuse `save_pretrained`, which would write shards, or start a collective on one rank."""
    if kw.get("state_dict") is None:
        raise UsageError(
            "save_pretrained needs full weights, but this model is sharded. Call "
            "engine.export(folder) on all ranks, or call it inside `with engine.evaluating():`."
        )
    return save(*args, **kw)


def _take_own_part(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` take full tensors, of which each rank keeps its own part."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = laid_out_like(state[prefix + name], parameter)
