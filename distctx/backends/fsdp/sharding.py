"""Sharding a model one block at a time."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors, marks, module_private
from distctx._internal import nested
from distctx.backends.fsdp import half_precision
from distctx.collectives import objects
from distctx.collectives.group import Group
from distctx.training.model.averaging import sparse_parameters
from distctx.training.model.casting import cast_to


def shard(
    group: Group,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    options: Mapping[str, Any],
    dtype: torch.dtype | None,
    half: torch.dtype | None,
) -> None:
    """Apply `fully_shard` to each block and the root, with the leader's weights. Collective.

    Only one block at a time is whole on the device. The given weights may be a mapped file, so only
    the leader reads them, and no rank writes them: each written page would become its own.

    Args:
        group: The ranks that train the model.
        model: The plain model.
        blocks: What `blocks.choose` has returned.
        options: For `fully_shard`.
        dtype: What the parameters are going to be cast to, if anything.
        half: What autocast computes in, if anything.
    """
    from torch.distributed.fsdp import fully_shard

    own = marks.ignored_by_ddp(model)
    # FSDP can shard none of these, so every rank keeps them whole.
    left_whole: set[torch.Tensor] = {
        p
        for name, p in model.named_parameters()
        if name in own or not (p.dim() and p.is_floating_point())
    }
    left_whole.update(sparse_parameters(model), options.get("ignored_params") or ())
    is_double = any(cast_to(p, dtype) == torch.float64 for p in model.parameters())
    precise: dict[int, torch.dtype] = {}
    if half and "mp_policy" not in options and not is_double:  # which autocast leaves alone
        precise = {id(p): cast_to(p, dtype) for p in half_precision.of_norms(model)}
        options = {**options, "mp_policy": half_precision.policy(half, precise)}
    seen: set[torch.Tensor] = set()
    for module in (*blocks, model):
        fresh = {n: p for n, p in module.named_parameters() if not (p in seen or p in left_whole)}
        left_whole.update(() if dtype else _of_other_dtypes(list(fresh.values())))
        if left_whole:
            options = {**options, "ignored_params": set(left_whole)}
        plain = {
            name: p
            for name, p in fresh.items()
            if not (p in left_whole or dtensors.is_dtensor(p) or p.is_meta)
        }
        objects.meet(group, f"prepare() of {objects.describe_tensors(plain)}", patient=True)
        for parameter in plain.values():
            parameter.data = _on_device(group, parameter.data)
        norms = {name: p for name, p in fresh.items() if id(p) in precise}
        for parameter in norms.values():  # FSDP notes now which dtype is their own
            parameter.data = parameter.data.to(precise[id(parameter)])
        if module is not model:
            module.register_forward_hook(torch.compiler.disable(copy_views))
        fully_shard(module, **options)
        half_precision.keep_precise(module, [module.get_parameter(name) for name in norms])
        for name, parameter in plain.items():
            _take_leaders_part(group, parameter, module.get_parameter(name))
        seen.update(module.parameters())
    for tensor in left_whole:
        if not dtensors.is_dtensor(tensor):
            tensor.data = tensor.data.clone()


def _on_device(group: Group, given: torch.Tensor) -> torch.Tensor:
    """The leader's values. Other ranks just make room for those, and so never read their own."""
    if group.rank == 0:
        return given.to(group.device).contiguous()
    return torch.empty(given.shape, dtype=given.dtype, device=group.device)


def _take_leaders_part(group: Group, given: nn.Parameter, shard: nn.Parameter) -> None:
    """Fill a shard from the leader's `given` parameter, and let go of this rank's. Collective."""
    values, given.data = given.data, given.data.new_empty(0)
    objects.sync_params(group, values, 0, None)
    if (own := dtensors.local(shard).detach()).numel():
        own.copy_(dtensors.box_of(shard).of(values))


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters of a sharded model, each shard by itself."""
    floats = {id(parameter) for parameter in model.parameters() if parameter.is_floating_point()}
    module_private.convert_tensors(model, lambda t: t.to(dtype) if id(t) in floats else t)


def _of_other_dtypes(parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    """FSDP reduces a block's gradients in one dtype. These are trained in another than most."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in trained if p.dtype != sizes.most_common(1)[0][0]]


def copy_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP hooks a block's output, and an in-place change to a view would lose that hook."""

    def copy(path: nested.Path, leaf: Any) -> Any:
        is_tracked = isinstance(leaf, torch.Tensor) and leaf.requires_grad
        return leaf.clone() if is_tracked and autograd_private.is_view(leaf) else leaf

    return nested.map_leaves(copy, output)
