"""Tensors that refuse to be used, where ZeRO has left nothing in their place.

Under ZeRO-3 a parameter is an empty tensor between calls, and from stage 1 its gradient is None.
Clamping the one or clipping the other succeeds and does nothing, so a loop that is right under DDP
would silently train something else. While the user's code runs, these subclasses stand there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._adapters import autograd_private, deepspeed_private
from distctx._internal import nested
from distctx.errors import UsageError

_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# These end in an underscore, or give a result with a gradient, yet have no bearing on values.
_HARMLESS = ("requires_grad_", "share_memory_", "detach_", "view_as", "expand_as", "to")
_ALIASES = (torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


def refuse_empty(what: str, cause: Exception | None = None) -> NoReturn:
    """Raise the error for `what` being done to a parameter that ZeRO-3 has emptied."""
    raise UsageError(
        f"{what} needs whole weights, but under ZeRO-3 parameters are empty outside the forward "
        "and backward passes. Do it inside `with engine.editing():` or `with "
        "engine.evaluating():`, or use ZeRO 2 or backend='torch'."
    ) from cause


def _writes(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _on_empty(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    with autograd_private.without_subclass_dispatch():
        leaves = (leaf for _, leaf in nested.leaves((args, kwargs)))
        empty = any(isinstance(x, (_EmptyParameter, _EmptyAlias)) and not x.numel() for x in leaves)
        if not empty or name in _HARMLESS:
            return func(*args, **kwargs)
        if _writes(name):
            refuse_empty(f"{name}()")
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            refuse_empty(f"{name}()", error)
        if func in _ALIASES:
            return result.as_subclass(_EmptyAlias)
        if isinstance(result, torch.Tensor) and result.grad_fn is not None:
            refuse_empty(f"{name}() in a loss")
        return result


class _EmptyAlias(torch.Tensor):
    """What `.data` and `.detach()` of an empty parameter give."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_empty(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.empty(0, dtype=self.dtype).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)


class _EmptyParameter(nn.Parameter):
    """The class of a partitioned parameter while the user's code runs."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_empty(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse_empty("copying the model")


class EmptyParameters:
    """Switches the parameters that ZeRO-3 empties to a class that refuses to be used, and back."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = [p for p in parameters if type(p) is nn.Parameter]

    def guard(self) -> None:
        """Control is going back to the user."""
        for parameter in self._parameters:
            parameter.__class__ = _EmptyParameter

    def unguard(self) -> None:
        """DeepSpeed is about to work with them, at full speed."""
        for parameter in self._parameters:
            parameter.__class__ = nn.Parameter

    def check_not_replaced(self) -> None:
        """DeepSpeed assigns to `.data` itself, so the user's assignment shows only afterwards."""
        if any(p.numel() and deepspeed_private.is_released(p) for p in self._parameters):
            refuse_empty("assigning to a parameter's .data")


class _AbsentGradient(torch.Tensor):
    """Reads as zeros, and refuses to be changed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        written = nested.leaves(args[0]) if _writes(name) and name not in _HARMLESS else ()
        if any(isinstance(leaf, cls) for _, leaf in written):
            raise UsageError(
                f"{name}() on a gradient would have no effect, because ZeRO has already moved the "
                "gradients into its shards. To clip, give prepare clip_norm=. For anything else, "
                "use backend='torch'."
            )
        with autograd_private.without_subclass_dispatch():
            result = func(*args, **(kwargs or {}))
        return result.as_subclass(cls) if func in _ALIASES else result


def mark_gradient_absent(parameter: nn.Parameter) -> None:
    """Give one parameter a gradient that notices a loop which clips or edits all of them."""
    if parameter.grad is None:
        parameter.grad = (
            parameter.new_zeros(()).expand(parameter.shape).as_subclass(_AbsentGradient)
        )
        deepspeed_private.look_past_gradient(parameter)


def unmark_gradient(parameter: nn.Parameter) -> None:
    """Undo `mark_gradient_absent`."""
    if isinstance(parameter.grad, _AbsentGradient):
        parameter.grad = None
        deepspeed_private.stop_looking_past_gradient(parameter)
