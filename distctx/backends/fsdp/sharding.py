"""Applying `fully_shard` to a model one block at a time, with the numerics of plain autocast.

A *block* here is a module that becomes an FSDP unit, such as a transformer layer. FSDP gathers
weights in half precision, whereas autocast leaves norms and embeddings in fp32. The first functions
in this module make up for that difference.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, dtensors, module_private, opaque
from distctx._internal import nested
from distctx._internal.patches import Patches
from distctx.backends.fsdp import adapter
from distctx.collectives import objects
from distctx.collectives.group import Group
from distctx.training.model.averaging import sparse_parameters
from distctx.training.model.blocks import outside_roots, roots
from distctx.training.model.replacement import cast_to


def parameters_of_norms(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the parameters of modules that have only vectors, such as norms. They are tiny.

    Autocast leaves these in their own precision, and BatchNorm fails if they are in another. So
    they are gathered in their own dtype. They are still sharded, because fused optimizers and
    `clip_grad_norm_` cannot take plain tensors beside DTensors.
    """
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if all(p.dim() == 1 and not dtensors.is_dtensor(p) for p in own):
            yield from (parameter for parameter in own if parameter.is_floating_point())


def mixed_precision_policy(half: torch.dtype, precise: Container[int]) -> Any:
    """Gather in `half`, except the parameters whose `id` is in `precise`, and reduce in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    options: dict[str, Any] = {"cast_forward_inputs": False}
    if adapter.has_dtype_overrides():
        options["param_dtype_override_fn"] = lambda p: p.dtype if id(p) in precise else None
    return MixedPrecisionPolicy(half, torch.float32, **options)


def keep_precise(block: nn.Module, shards: Sequence[nn.Parameter]) -> None:
    """Have a block gather `shards` in their own dtype, if torch's policy cannot express that."""
    if shards and not adapter.has_dtype_overrides():
        wanted = set(map(id, shards))
        for unit in adapter.units(block):
            for shard in (each for each in unit.shards if id(each) in wanted):
                unit.gather_in_own_dtype(shard)


def run_under_autocast(
    block: nn.Module, device: torch.device, half: torch.dtype, patches: Patches
) -> None:
    """Have a block enter autocast if its caller has not, since fp32 inputs would not fit it."""
    entered = contextlib.ExitStack()

    def enter(module: nn.Module, inputs: Any) -> None:
        if not torch.is_autocast_enabled(device.type):
            entered.enter_context(torch.autocast(device.type, half))

    leave = torch.compiler.disable(lambda module, inputs, output: entered.close())
    patches.add_hook(block.register_forward_pre_hook(torch.compiler.disable(enter)))
    patches.add_hook(block.register_forward_hook(leave, always_call=True))


def widen_output(
    dtype: torch.dtype, half: torch.dtype, module: nn.Module, inputs: Any, output: torch.Tensor
) -> torch.Tensor:
    """A forward hook that casts an embedding's output back to the `dtype` of its shards.

    Autocast leaves embeddings alone, so a transformer's residual stream is summed in fp32.
    """
    return output.to(dtype) if output.dtype == half else output


def shard(
    group: Group,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    apart: set[torch.Tensor],
    options: Mapping[str, Any],
    dtype: torch.dtype | None,
    half: torch.dtype | None,
) -> None:
    """Apply `fully_shard` to each block and each root, with the leader's weights. Collective.

    Only one block at a time is unsharded on the device. The given weights may be a memory-mapped
    file. So only the leader reads them, and no rank writes to them, which would make that rank a
    private copy of each written page.

    Args:
        group: The ranks that train the model.
        model: The plain model.
        blocks: What `blocks.choose` has returned.
        apart: The parameters that are not the same on all of the ranks.
        options: For `fully_shard`.
        dtype: What the parameters are going to be cast to, if anything.
        half: What autocast computes in, if anything.
    """
    from torch.distributed.fsdp import fully_shard

    # FSDP can shard none of these, so every rank keeps them as they are.
    unsharded = apart | {p for p in model.parameters() if not (p.dim() and p.is_floating_point())}
    unsharded.update(sparse_parameters(model), options.get("ignored_params") or ())
    unsharded.update(outside_roots(model), filter(opaque.is_opaque, model.parameters()))
    is_double = any(cast_to(p, dtype) == torch.float64 for p in model.parameters())
    precise: dict[int, torch.dtype] = {}
    if half and "mp_policy" not in options and not is_double:  # which autocast leaves alone
        precise = {id(p): cast_to(p, dtype) for p in parameters_of_norms(model)}
        options = {**options, "mp_policy": mixed_precision_policy(half, precise)}
    seen: set[torch.Tensor] = set()
    for module in (*blocks, *roots(model)):
        fresh = {n: p for n, p in module.named_parameters() if not (p in seen or p in unsharded)}
        unsharded.update(() if dtype else _of_other_dtypes(list(fresh.values())))
        if unsharded:
            options = {**options, "ignored_params": set(unsharded)}
        plain = {
            name: p
            for name, p in fresh.items()
            if not (p in unsharded or dtensors.is_dtensor(p) or p.is_meta)
        }
        objects.named_barrier(
            group, f"prepare() of {objects.describe_tensors(plain)}", patient=True
        )
        for parameter in plain.values():
            parameter.data = _on_device(group, parameter.data)
        norms = {name: p for name, p in fresh.items() if id(p) in precise}
        for parameter in norms.values():  # FSDP notes now which dtype is their own
            parameter.data = parameter.data.to(precise[id(parameter)])
        if module in blocks:
            module.register_forward_hook(torch.compiler.disable(copy_views))
        fully_shard(module, **options)
        keep_precise(module, [module.get_parameter(name) for name in norms])
        for name, parameter in plain.items():
            _take_leaders_part(group, parameter, module.get_parameter(name))
        seen.update(module.parameters())
    for tensor in unsharded:
        if not (dtensors.is_dtensor(tensor) or opaque.is_wrapper(tensor)):
            tensor.data = tensor.data.clone()


def _on_device(group: Group, given: torch.Tensor) -> torch.Tensor:
    """Move the leader's values to the device. Other ranks allocate room, and read nothing."""
    if group.rank == 0:
        return given.to(group.device).contiguous()
    return torch.empty(given.shape, dtype=given.dtype, device=group.device)


def _take_leaders_part(group: Group, given: nn.Parameter, shard: nn.Parameter) -> None:
    """Fill a shard from the leader's `given` parameter, and free this rank's. Collective."""
    values, given.data = given.data, given.data.new_empty(0)
    objects.sync_params(group, values, 0, None)
    dtensors.local(shard).detach().copy_(own_part(shard, values))


def own_part(shard: torch.Tensor, gathered: torch.Tensor) -> torch.Tensor:
    """Return a view of the elements of a gathered parameter that belong to this rank's shard."""
    own, source = dtensors.local(shard), dtensors.local(gathered).data
    if not own.numel():
        return source.new_empty(own.shape)
    return dtensors.box_of(shard).of(source, dtensors.box_of(gathered))


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters of a sharded model, each shard by itself."""
    floats = {
        id(parameter) for parameter in model.parameters() if cast_to(parameter, dtype) == dtype
    }
    module_private.convert_tensors(model, lambda t: t.to(dtype) if id(t) in floats else t)


def _of_other_dtypes(parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    """Return the trainable parameters that are not of the block's predominant dtype.

    They cannot be sharded, since FSDP reduces all gradients of a block in one dtype.
    """
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in trained if p.dtype != sizes.most_common(1)[0][0]]


def copy_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that clones any output that is a view.

    FSDP puts a hook on a block's output, and an in-place change to a view would lose that hook.
    """

    def copy(path: nested.Path, leaf: Any) -> Any:
        is_tracked = isinstance(leaf, torch.Tensor) and leaf.requires_grad
        return leaf.clone() if is_tracked and autograd_private.base_of(leaf) is not leaf else leaf

    return nested.map_leaves(copy, output)
