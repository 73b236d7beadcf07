"""The private names of FSDP2."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.torch_version import __version__ as TORCH_VERSION
from torch.utils._pytree import tree_leaves

from distctx._adapters import autograd_private, module_private
from distctx._adapters.dtensors import sharded_modules
from distctx._adapters.versions import require, require_in_source, require_of
from distctx._internal import accelerator
from distctx._internal.patches import Patches, take_out_of
from distctx.errors import UsageError

#: Called in place of one of FSDP's methods, with the unit and a function that runs that method.
Around = Callable[["Unit", Callable[[], None]], None]
_COMPOSABLE_ATTRIBUTES = "__composable_api_"
#: Where a tensor-parallel parameter keeps the layout that it has once it is gathered.
_TP_LAYOUT = ("_unsharded_dtensor_spec", "_tp_spec")
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs of FSDP's classes."""
    if TORCH_VERSION < "2.7":  # its `fully_shard` has no `ignored_params`
        raise UsageError(
            f"FSDP needs torch 2.7, and this is {TORCH_VERSION}. Upgrade, or use backend='torch'."
        )
    require(
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        "torch.distributed._composable_state:_module_state_mapping",
        f"{_FULLY_SHARD}._fsdp_state:FSDPState._lazy_init",
        f"{_FULLY_SHARD}._fsdp_state:FSDPState._register_pre_backward_hook",
        f"{_FULLY_SHARD}._fsdp_state:FSDPState._root_post_backward_final_callback",
    )
    require_in_source(f"{_FULLY_SHARD}._fully_shard", *_MARKS)
    require_in_source("torch.distributed._composable.contract", _COMPOSABLE_ATTRIBUTES)
    require_in_source(f"{_FULLY_SHARD}._fsdp_param", "self._unsharded_param", "|".join(_TP_LAYOUT))


@functools.cache
def has_dtype_overrides() -> bool:
    """Whether FSDP can be told to gather some of a unit's parameters in their own dtype."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return hasattr(MixedPrecisionPolicy(), "param_dtype_override_fn")


def units(model: nn.Module) -> list[Unit]:
    """The model's units, outer ones first."""
    found: dict[int, Unit] = {}
    for name, module in sharded_modules(model):
        check()
        state = module._get_fsdp_state()
        require_of("torch", state, "_fsdp_param_groups|_fsdp_param_group", "_is_root", "_state_ctx")
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group is not None:
                found.setdefault(id(group), Unit(name or "the model's root", module, state, group))
    return list(found.values())


class Unit:
    """An FSDP unit: parameters that are all-gathered together, and reduce-scattered together.

    Attributes:
        name: The unit's name in error reports.
        module: The module whose forward pass gathers the parameters.
    """

    def __init__(self, name: str, module: nn.Module, state: Any, group: Any) -> None:
        require_of(
            "torch",
            group,
            "_all_gather_result",
            "_init_mp_dtypes",
            "_reshard_after_forward_event",
            "_to_sharded",
            "fsdp_params",
            "is_unsharded",
            "mesh_info.mesh",
            "post_backward",
            "post_forward",
            "post_forward_mesh_info",
            "unshard",
            "wait_for_unshard",
        )
        require_of("torch", group.fsdp_params[0], "mp_policy", "offload_to_cpu", "sharded_param")
        self.name, self.module, self._group = name, module, group
        self._state = state

    @property
    def mesh(self) -> Any:
        """The mesh that it is sharded over."""
        return self._group.mesh_info.mesh

    @property
    def shards(self) -> list[nn.Parameter]:
        """The sharded parameters, which optimizers hold."""
        return [each.sharded_param for each in self._group.fsdp_params]

    @property
    def gathered(self) -> list[nn.Parameter]:
        """The unsharded copies that replace the shards during a pass, once the first has run."""
        copies = (getattr(each, "_unsharded_param", None) for each in self._group.fsdp_params)
        return [copy for copy in copies if copy is not None]

    @property
    def is_gathered(self) -> bool:
        """Whether the modules have the gathered parameters just now."""
        return bool(self._group.is_unsharded)

    @property
    def is_offloaded(self) -> bool:
        """Whether the shards are kept on the CPU."""
        return any(each.offload_to_cpu for each in self._group.fsdp_params)

    def with_gradients(self) -> list[int]:
        """The indices of the parameters whose gradients are waiting to be reduced."""
        return [index for index, each in enumerate(self.gathered) if each.grad is not None]

    @property
    def has_accumulated(self) -> bool:
        """Whether backward passes without gradient sync have left gradients in another dtype."""
        name = "unsharded_accumulated_grad"  # from torch 2.16, they stay in `grad`
        return any(getattr(each, name, None) is not None for each in self._group.fsdp_params)

    def gather(self) -> None:
        """Put the gathered parameters in place. Collective."""
        self._group.unshard()
        self._group.wait_for_unshard()

    @property
    def was_interrupted(self) -> bool:
        """Whether a backward pass has raised an error, so that FSDP still waits for its end."""
        shared = self._state._state_ctx
        require_of("torch", shared, "post_backward_final_callback_queued")
        return shared.post_backward_final_callback_queued and not is_in_backward()

    def reshard(self) -> None:
        """Put the sharded parameters in place."""
        self._group._to_sharded()

    def order_next_gather(self) -> None:
        """Have the next all-gather wait for what the current stream has written to the shards.

        It runs on a stream of its own. FSDP has this event for the shards that it makes itself
        under `reshard_after_forward=<number>`, so all other units' all-gathers still overlap.
        """
        self._group._reshard_after_forward_event = accelerator.mark_current_work(
            torch.device(self.mesh.device_type)
        )

    def gather_in_own_dtype(self, shard: nn.Parameter) -> None:
        """Do what `param_dtype_override_fn` does, on a torch that does not have it yet."""
        (each,) = (each for each in self._group.fsdp_params if each.sharded_param is shard)
        require_of("torch", each, "init_dtype_attrs")
        policy = dataclasses.replace(each.mp_policy, param_dtype=None)
        initialize = each.init_dtype_attrs
        each.init_dtype_attrs = lambda units_policy: initialize(policy)

    def give_gradients_one_dtype(self) -> None:
        """Round to half precision the gradients of parameters gathered in their own dtype.

        A torch without `param_dtype_override_fn` can only reduce a unit whose gradients all have
        the same dtype.
        """
        half = self._group.fsdp_params[0].mp_policy.param_dtype
        if half is None or has_dtype_overrides():
            return
        gradients = [copy.grad for copy in self.gathered if copy.grad is not None]
        others = [each for each in gradients if each.dtype != half]
        if len({each.dtype for each in gradients}) > 1:
            rounded = [torch.empty_like(each, dtype=half) for each in others]
            autograd_private.copy_all(rounded, others)
            for gradient, values in zip(others, rounded, strict=True):
                gradient.data = values

    def tensor_parallel_layouts(self) -> dict[int, tuple[Any, Any]]:
        """By the `id` of a shard, the mesh and placements that it has once it is gathered."""
        layouts = {}
        for each in self._group.fsdp_params:
            spec = next(filter(None, (getattr(each, name, None) for name in _TP_LAYOUT)), None)
            if spec is not None:
                layouts[id(each.sharded_param)] = (spec.mesh, spec.placements)
        return layouts

    @property
    def reduces_unused(self) -> bool:
        """Whether the user has told FSDP to use zeros for gradients that this rank lacks."""
        return bool(getattr(self._group, "reduce_scatter_unused_params", False))

    def intercept(
        self, patches: Patches, gathering: Around, awaiting: Around, reducing: Around
    ) -> None:
        """Route each all-gather, each wait for one, and each gradient reduction to a handler."""
        # FSDP infers the gradients' dtypes from the parameters that are trainable when it starts.
        # If none were, it has to do so again once some are unfrozen.
        knows_dtypes = False

        def unshard(group: Any, original: Any, *args: Any, **kwargs: Any) -> None:
            if group._all_gather_result is None and not group.is_unsharded:
                gathering(self, functools.partial(original, *args, **kwargs))

        def wait_for_unshard(group: Any, original: Any) -> None:
            if group._all_gather_result is not None:
                awaiting(self, original)

        def post_backward(group: Any, original: Any, *unused: Any) -> None:
            nonlocal knows_dtypes
            if not knows_dtypes and any(shard.requires_grad for shard in self.shards):
                group._init_mp_dtypes()
                knows_dtypes = True
            reducing(self, original)

        for handler in (unshard, wait_for_unshard, post_backward):
            patches.intercept(self._group, handler.__name__, handler)

    def watch_copies(
        self, patches: Patches, after_forward: Callable[[], None], resharding: Callable[[], None]
    ) -> None:
        """Have two functions called while the gathered parameters are still there.

        Args:
            patches: Records the change.
            after_forward: Called at the end of each forward pass.
            resharding: Called just before the shards are put back, whoever asks for that.
        """
        patches.intercept(
            self._group, "post_forward", functools.partial(_call_first, after_forward)
        )
        patches.intercept(self._group, "_to_sharded", functools.partial(_call_first, resharding))

    def run_tensor_hooks(self) -> None:
        """Run the hooks of each shard on its unreduced gradient. Autograd never reaches a shard."""
        for shard, copy in zip(self.shards, self.gathered, strict=False):
            for hook in autograd_private.tensor_hooks(shard) if copy.grad is not None else ():
                if (changed := hook(copy.grad)) is not None:
                    copy.grad = changed

    def release_groups(self) -> None:
        """Stop keeping process groups alive, once they have been destroyed."""
        for info in (self._group.mesh_info, self._group.post_forward_mesh_info):
            for name, value in list(vars(info).items()) if info else ():
                if isinstance(value, dist.ProcessGroup):
                    setattr(info, name, None)

    @property
    def notes(self) -> dict[str, Any]:
        """A dict for state that should live as long as FSDP's own state of this unit."""
        notes: dict[str, Any] = vars(self._group).setdefault("_distctx", {})
        return notes


def _call_first(
    notice: Callable[[], None], group: Any, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    notice()
    return original(*args, **kwargs)


def initialize(model: nn.Module) -> None:
    """Run FSDP's lazy initialization now, so that no inner module takes itself for the root."""
    for _, module in sharded_modules(model):
        module._get_fsdp_state()._lazy_init()


def hook_hidden_outputs(module: Any, inputs: Any, output: Any) -> None:
    """A forward hook that tells FSDP about output tensors inside custom objects.

    FSDP gathers a module again when a gradient reaches its outputs, but looks for those only in
    lists, dicts and the like.
    """
    if not isinstance(output, torch.Tensor) and (hidden := _tensors_in_objects(output, depth=3)):
        module._get_fsdp_state()._register_pre_backward_hook(hidden)


def _tensors_in_objects(value: Any, depth: int) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value) if depth else ():
        if hasattr(leaf, "__dict__") and not isinstance(leaf, (torch.Tensor, nn.Module, type)):
            inside = list(vars(leaf).values())
            found += [each for each in tree_leaves(inside) if getattr(each, "grad_fn", None)]
            found += _tensors_in_objects(inside, depth - 1)
    return found


@torch.no_grad()
def finish_backward(model: nn.Module) -> None:
    """Reduce whatever gradients are left, and reshard, as at the end of a backward pass."""
    for _, module in sharded_modules(model):
        state = module._get_fsdp_state()
        if state._is_root:
            # From torch 2.16 a backward pass decides this as it begins, and the callback needs it.
            if getattr(state._state_ctx, "manual_backward_finalization_active", False) is None:
                state._state_ctx.manual_backward_finalization_active = False
            state._root_post_backward_final_callback()


def record_changes(model: nn.Module, patches: Patches) -> None:
    """Record the classes, attributes and hooks that FSDP has given the modules."""
    modules = [module for _, module in sharded_modules(model)]
    states = {id(module._get_fsdp_state()) for module in modules}

    def is_fsdps(hook: Any) -> bool:
        hook = getattr(hook, "hook", hook)  # torch wraps a hook on loading
        inside = getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        return inside or id(getattr(hook, "__self__", None)) in states

    registry = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    module_private.record_hooks(model, patches, is_fsdps)
    for module in model.modules():
        # If the marks stayed, transformers' `generate` would wait for all ranks.
        for name in vars(module):
            if name in _MARKS or name.startswith(_COMPOSABLE_ATTRIBUTES):
                patches.add(functools.partial(take_out_of, vars(module), name))
    for module in modules:
        patches.add_class(module, type(module).__mro__[2])
        patches.add(functools.partial(_unregister, registry, module))


def _unregister(registry: Any, module: nn.Module) -> Callable[[], None]:
    """Take a module out of torch's table of those that are sharded, so it can be sharded again."""
    return functools.partial(registry.__setitem__, module, registry.pop(module))


def is_in_backward() -> bool:
    """Whether the calling thread is running a backward pass."""
    return autograd_private.backward_id() != -1
