"""Keeping a model's arithmetic that of autocast, though FSDP gathers it in half precision."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._internal.patches import Patches
from distctx.backends.fsdp import adapter


def of_norms(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of modules that have only vectors, such as norms. They are next to nothing.

    Autocast leaves these in their own precision, and BatchNorm fails if they are in another. So
    they are gathered in their own dtype. They are still sharded, because fused optimizers and
    `clip_grad_norm_` cannot take plain tensors beside DTensors.
    """
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if all(p.dim() == 1 and not dtensors.is_dtensor(p) for p in own):
            yield from (parameter for parameter in own if parameter.is_floating_point())


def policy(half: torch.dtype, precise: Container[int]) -> Any:
    """Gather in `half`, but for the parameters whose `id` is in `precise`, and reduce in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    options: dict[str, Any] = {"cast_forward_inputs": False}
    if adapter.has_dtype_overrides():
        options["param_dtype_override_fn"] = lambda p: p.dtype if id(p) in precise else None
    return MixedPrecisionPolicy(half, torch.float32, **options)


def keep_precise(block: nn.Module, shards: Sequence[nn.Parameter]) -> None:
    """On a torch whose `policy` cannot say so, have a block gather these in their own dtype."""
    if shards and not adapter.has_dtype_overrides():
        wanted = set(map(id, shards))
        for unit in adapter.units(block):
            for shard in (each for each in unit.shards if id(each) in wanted):
                unit.gather_in_own_dtype(shard)


class HalfPrecisionBlock:
    """Runs a block under autocast if its caller has not, since fp32 inputs would not fit it."""

    def __init__(self, device: torch.device, half: torch.dtype) -> None:
        self._device_type, self._half = device.type, half
        #: The autocast that was entered for the running call, if one was.
        self._entered: torch.autocast | None = None

    def hook(self, module: nn.Module, patches: Patches) -> None:
        """Put the hooks on the block."""
        enter, leave = map(torch.compiler.disable, (self._enter, self._leave))
        patches.add_hook(module.register_forward_pre_hook(enter))
        patches.add_hook(module.register_forward_hook(leave, always_call=True))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if not torch.is_autocast_enabled(self._device_type):
            self._entered = torch.autocast(self._device_type, self._half)
            self._entered.__enter__()

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._entered is not None:
            entered, self._entered = self._entered, None
            entered.__exit__(None, None, None)


def widen_output(
    dtype: torch.dtype, half: torch.dtype, module: nn.Module, inputs: Any, output: torch.Tensor
) -> torch.Tensor:
    """A forward hook that gives an embedding's output the `dtype` of its shards again.

    Autocast leaves embeddings alone, so all that a transformer adds to them is summed in fp32.
    """
    return output.to(dtype) if output.dtype == half else output
