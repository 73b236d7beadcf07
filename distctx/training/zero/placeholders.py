"""Tensors that refuse to be used, where ZeRO has left nothing in their place.

Under ZeRO-3 a parameter is an empty tensor between calls, and from stage 1 its gradient is None.
Clamping the one or clipping the other succeeds and does nothing, so a loop that is right under DDP
would silently train something else. While the user's code runs, these subclasses stand there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._adapters import autograd_private, deepspeed_private
from distctx._internal import nested
from distctx.errors import UsageError

_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# These end in an underscore, or give a result with a gradient, yet have no bearing on values.
_HARMLESS = ("requires_grad_", "share_memory_", "detach_", "view_as", "expand_as", "to")
_DATA: Any = torch.Tensor.data
ALIASES = (torch.Tensor.detach, _DATA.__get__)


def refuse_empty(what: str, cause: Exception | None = None) -> NoReturn:
    """Raise the error for `what` being done to a parameter that ZeRO-3 has emptied."""
    raise UsageError(
        f"{what} needs whole weights, but under ZeRO-3 parameters are empty outside their own "
        "module's passes. Do it inside `with engine.editing():` or `with "
        "engine.evaluating():`, or use ZeRO 2 or backend='torch'. Once the block has ended it is "
        "too late: call engine.export(folder) inside the block."
    ) from cause


def writes(name: str) -> bool:
    """Whether the tensor function of this name changes the values of its first argument."""
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
    return is_in_place or name in _IN_PLACE_OPERATORS


def _on_empty(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    with autograd_private.without_subclass_dispatch():
        leaves = (leaf for _, leaf in nested.leaves((args, kwargs)))
        empty = any(isinstance(x, (_EmptyParameter, _EmptyAlias)) and not x.numel() for x in leaves)
        if not empty or name in _HARMLESS:
            return func(*args, **kwargs)
        if writes(name):
            refuse_empty(f"{name}()")
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            refuse_empty(f"{name}()", error)
        if func in ALIASES:
            return result.as_subclass(_EmptyAlias)
        if isinstance(result, torch.Tensor) and result.grad_fn is not None:
            refuse_empty(f"{name}() in a loss")
        return result


class _EmptyAlias(torch.Tensor):
    """What `.data` and `.detach()` of an empty parameter give."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_empty(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_empty("saving a parameter")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse_empty("copying a parameter")


class _EmptyParameter(nn.Parameter):
    """The class of a partitioned parameter while the user's code runs."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_empty(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse_empty("copying the model")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_empty("saving the model")


class _ParameterInForward(nn.Parameter):
    """Its class during a forward pass, where checking every operation would cost too much.

    A write to an empty one then shows in its version, unless it goes through `.data`.
    """

    @property
    def data(self) -> torch.Tensor:
        """The data, which refuses to be written if there is none."""
        data: torch.Tensor = _DATA.__get__(self)
        return data if data.numel() else data.as_subclass(_EmptyAlias)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _DATA.__set__(self, value)


class EmptyParameters:
    """Switches the parameters that ZeRO-3 empties to a class that refuses to be used, and back."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = [p for p in parameters if type(p) is nn.Parameter]
        self._kind: type = nn.Parameter
        self._versions: dict[int, int] = {}

    def guard(self) -> None:
        """Have them refuse to be used, as control is going back to the user."""
        self._set_class(_EmptyParameter)

    def unguard(self) -> None:
        """Let DeepSpeed work with them, at full speed."""
        self._set_class(nn.Parameter)

    @contextlib.contextmanager
    def unguarded(self, kind: type = nn.Parameter) -> Iterator[None]:
        """Do what `unguard` does, for the length of the `with`."""
        before = self._kind
        self._set_class(kind)
        try:
            yield
        finally:
            self._set_class(before)

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """Run a forward pass, and refuse one that has written to an empty parameter."""
        self._versions = {id(p): autograd_private.version(p) for p in self._parameters}
        with self.unguarded(_ParameterInForward):
            yield
        if any(autograd_private.version(p) != self._versions[id(p)] for p in self._parameters):
            refuse_empty("a forward pass that writes to another module's parameter")

    def note_kept(self, parameters: Sequence[nn.Parameter]) -> None:
        """Note that whatever the forward pass has written to these, while whole, has been kept."""
        whole = (p for p in parameters if deepspeed_private.is_whole(p))
        self._versions.update((id(p), autograd_private.version(p)) for p in whole)

    def _set_class(self, kind: type) -> None:
        if kind is not self._kind:
            self._kind = kind
            for parameter in self._parameters:
                parameter.__class__ = kind

    def check_not_replaced(self) -> None:
        """Refuse an assignment to `.data`, which shows only now, as DeepSpeed makes its own."""
        if any(p.numel() and deepspeed_private.is_released(p) for p in self._parameters):
            refuse_empty("assigning to a parameter's .data")


class _AbsentGradient(torch.Tensor):
    """Reads as zeros, and refuses to be changed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        written = nested.leaves(args[0]) if writes(name) else ()
        if any(isinstance(leaf, cls) for _, leaf in written):
            raise UsageError(
                f"{name}() on a gradient would have no effect, because ZeRO has already moved the "
                "gradients into its shards. To clip, give prepare clip_norm=. For anything else, "
                "use backend='torch'."
            )
        with autograd_private.without_subclass_dispatch():
            result = func(*args, **(kwargs or {}))
        return result.as_subclass(cls) if func in ALIASES else result


def is_absent(gradient: torch.Tensor | None) -> bool:
    """Whether this is what `mark_gradient_absent` has put in a gradient's place."""
    return isinstance(gradient, _AbsentGradient)


def mark_gradient_absent(parameter: nn.Parameter) -> None:
    """Give one parameter a gradient that notices a loop which clips or edits all of them."""
    if parameter.grad is None:
        parameter.grad = (
            parameter.new_zeros(()).expand(parameter.shape).as_subclass(_AbsentGradient)
        )
        deepspeed_private.look_past_gradient(parameter)


def unmark_gradient(parameter: nn.Parameter) -> None:
    """Undo `mark_gradient_absent`."""
    if is_absent(parameter.grad):
        parameter.grad = None
        deepspeed_private.stop_looking_past_gradient(parameter)
