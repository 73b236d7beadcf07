"""Keeping ZeRO-3 from holding a full model's weights or gradients on a rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx.backends.deepspeed import adapter
from distctx.backends.deepspeed.config import Config
from distctx.training.model import blocks

#: The smallest buffer, in elements. A smaller one would only mean more messages.
_SMALL = 2**20


def with_small_buffers(config: Config, model: nn.Module) -> Config:
    """Return `config`, with the buffer sizes that it leaves unset fitted to the largest block.

    DeepSpeed's defaults are 5e7 to 1e9 elements, which for many models is all of their weights.
    """

    def count(module: nn.Module) -> int:
        return sum(adapter.whole_shape(p).numel() for p in module.parameters())

    block = max([_SMALL, *map(count, blocks.choose(model, None))])
    buffers = ("reduce_bucket_size", "prefetch_bucket_size", "max_reuse_distance")
    sizes = dict.fromkeys(buffers, min(block, 5 * 10**7))
    # Every module that runs prefetches another bucket, and only this stops that from running ahead.
    sizes["max_live_parameters"] = min(2 * block, 10**9)
    section = dict(config["zero_optimization"])
    for name, size in sizes.items():
        if f"stage3_{name}" not in section:
            section.setdefault(name, size)
    return {**config, "zero_optimization": section}


class _SavedCast(NamedTuple):
    """What autograd saves in place of a view of a parameter's half-precision copy."""

    parameter: nn.Parameter
    dtype: torch.dtype
    view: tuple[Any, ...]


class Recasts:
    """Has the backward pass cast weights again, so that the forward pass need not keep its casts.

    Autocast makes a half-precision copy of a gathered weight, which autograd saves. ZeRO-3 frees
    only the original, so by the end of the pass a rank would have the full model. DeepSpeed
    prevents that for `nn.Linear` alone, and not for `addmm` or a convolution.
    """

    def __init__(self, model: nn.Module) -> None:
        self._by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for module in model.modules():
            if type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
                for parameter in module.parameters(recurse=False):
                    if len(shape := adapter.whole_shape(parameter)) > 1:
                        self._by_shape.setdefault(shape, []).append(parameter)

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """Run a forward pass that is under autocast."""
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # which would hold the casts too
            if self._by_shape and torch.is_grad_enabled():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            yield

    def _pack(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, nn.Parameter):  # ZeRO-3 swaps its data, which an alias would keep
            return tensor
        base = autograd_private.base_of(tensor)
        for parameter in self._by_shape.get(base.shape, ()):
            if adapter.is_gathered(parameter) and _is_cast(base, parameter):
                view = (tensor.shape, tensor.stride(), tensor.storage_offset())
                return _SavedCast(parameter, tensor.dtype, view)
        return tensor.detach(), autograd_private.version(tensor)


def _is_cast(tensor: torch.Tensor, parameter: nn.Parameter) -> bool:
    is_alike = tensor.requires_grad == parameter.requires_grad and tensor.is_contiguous()
    if tensor.dtype == parameter.dtype or tensor.element_size() != 2 or not is_alike:
        return False
    if tensor.grad_fn is None:  # a frozen one leaves no trace in the graph
        return torch.equal(tensor, parameter.detach().to(tensor.dtype))
    sources = [getattr(node, "variable", None) for node, _ in tensor.grad_fn.next_functions]
    return tensor.grad_fn.name() == "ToCopyBackward0" and sources[0] is parameter


def _unpack(saved: Any) -> Any:
    if isinstance(saved, torch.Tensor):
        return saved
    if isinstance(saved, _SavedCast):
        return saved.parameter.detach().to(saved.dtype).as_strided(*saved.view)
    tensor, version = saved
    if autograd_private.version(tensor) != version:  # autograd leaves this check to such hooks
        raise RuntimeError(
            "a tensor that is needed for gradient computation has been modified by an inplace "
            "operation. Find it with backend='torch' and torch.autograd.set_detect_anomaly(True)."
        )
    return tensor
