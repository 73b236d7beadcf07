"""Tensors whose dtype and shape do not say what their bytes mean, such as quantized weights.

Such *opaque* tensors are moved, stored and compared bit for bit, and are never cast, sharded or
scanned for NaN. A *wrapper* subclass has no memory of its own, so its inner tensors are reached
through torch's `__tensor_flatten__` protocol.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors

_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def is_wrapper(value: object) -> bool:
    """Return whether `value` is a tensor subclass that wraps other tensors, other than DTensor."""
    return hasattr(type(value), "__tensor_flatten__") and not dtensors.is_dtensor(value)


def is_opaque(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is frozen, and its class overrides `to` or torch's operators."""
    kinds = (kind for kind in type(dtensors.local(tensor)).__mro__ if _is_foreign(kind))
    own_ways = {"to", "__torch_function__", "__torch_dispatch__"}
    return any(own_ways & vars(kind).keys() for kind in kinds) and not tensor.requires_grad


def _is_foreign(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("torch", "distctx", "builtins")


def modules_with_opaque(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules that have an opaque parameter of their own."""
    named = model.named_modules()
    return {name: each for name, each in named if any(map(is_opaque, each.parameters(False)))}


def pieces(tensor: Any) -> list[torch.Tensor]:
    """Return the plain tensors that hold this rank's data of `tensor`, without copying them."""
    tensor = dtensors.local(tensor)
    if not is_wrapper(tensor):
        return [tensor]
    return [
        each for name in tensor.__tensor_flatten__()[0] for each in pieces(getattr(tensor, name))
    ]


def mapped(tensor: Any, fn: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a tensor like `tensor`, in which `fn` has been applied to each inner tensor."""
    if not is_wrapper(tensor):
        return fn(tensor)
    names, attributes = tensor.__tensor_flatten__()
    inner = {name: mapped(getattr(tensor, name), fn) for name in names}
    result: torch.Tensor = tensor.__tensor_unflatten__(
        inner, attributes, tensor.shape, tensor.stride()
    )
    return result


def has_values_of(tensor: torch.Tensor, given: torch.Tensor) -> bool:
    """Return whether `tensor` equals `given` bit for bit, once `given` is cast to its dtype."""
    own, others = pieces(tensor), pieces(given)
    if len(own) != len(others) or tensor.shape != given.shape:
        return False
    return all(map(_has_bits_of, own, others))


def _has_bits_of(tensor: torch.Tensor, given: torch.Tensor) -> bool:
    if tensor.shape != given.shape or tensor.is_meta:
        return False
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
        return True  # their bytes have no canonical order to compare in
    if tensor.is_set_to(given := given.to(tensor.device)) and tensor.dtype == given.dtype:
        return True
    return torch.equal(_bits_of(tensor), _bits_of(given.to(tensor.dtype)))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor's data in row-major order, on its device. It is copied only if need be."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Like `bytes_of`, but viewed as the widest possible integers, which compare faster."""
    data = bytes_of(tensor)
    width = next(n for n in _INTEGERS if not (len(data) % n or data.storage_offset() % n))
    return data.view(_INTEGERS[width])
