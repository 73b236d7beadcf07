"""Tensors that raise an error when they are used, in the places where ZeRO has left nothing.

Under ZeRO-3 a parameter is an empty tensor between calls, and from stage 1 its gradient is None.
Clamping an empty parameter succeeds and does nothing, and a loop over gradients skips those that
are None. So code that is right under DDP would silently train something else. To prevent that,
these tensor subclasses take their place while the user's code runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distctx._adapters import autograd_private
from distctx._internal import nested
from distctx.backends.deepspeed import adapter
from distctx.errors import UsageError

_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# These end in an underscore, or give a result with a gradient, yet have no bearing on values.
_HARMLESS = ("requires_grad_", "share_memory_", "detach_", "view_as", "expand_as", "to")
# These give a tensor's values in another form than a tensor.
_AS_NUMBERS = (
    "__array__",
    "__bool__",
    "__complex__",
    "__contains__",
    "__float__",
    "__int__",
    "allclose",
    "equal",
    "is_nonzero",
    "item",
    "numpy",
    "tolist",
)
_DATA: Any = torch.Tensor.data
ALIASES = (torch.Tensor.detach, _DATA.__get__)


def refuse_empty(what: str, cause: Exception | None = None) -> NoReturn:
    """Raise the error for `what` being done to a parameter that ZeRO-3 has emptied."""
    raise UsageError(
        f"{what} needs full weights, but under ZeRO-3 parameters are empty outside their own "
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
        empty = any(isinstance(x, _EmptyAlias) and not x.numel() for x in leaves)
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
    """An empty tensor that refuses to be used, such as `.data` of a partitioned parameter."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_empty(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_empty("saving a parameter")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse_empty("copying a parameter")


class _EmptyParameter(_EmptyAlias, nn.Parameter):
    """The class of a partitioned parameter while the user's code runs."""


class _ParameterInForward(nn.Parameter):
    """The class of a partitioned parameter during a forward pass, where checks must be cheap.

    A write to an empty parameter shows afterwards in its version counter, unless it goes through
    `.data`. So only that property is guarded.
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
        """Have the parameters refuse to be used, because the user's code is about to run."""
        self._set_class(_EmptyParameter)

    def unguard(self) -> Callable[[], None]:
        """Make them plain parameters for DeepSpeed, and return a function that guards them."""
        self._set_class(nn.Parameter)
        return self.guard

    @contextlib.contextmanager
    def unguarded(self, kind: type = nn.Parameter) -> Iterator[None]:
        """Give the parameters the class `kind` until the `with` block ends."""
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
        """Accept the forward pass's writes to those of `parameters` that are gathered."""
        whole = (p for p in parameters if adapter.is_gathered(p))
        self._versions.update((id(p), autograd_private.version(p)) for p in whole)

    def _set_class(self, kind: type) -> None:
        if kind is not self._kind:
            self._kind = kind
            for parameter in self._parameters:
                parameter.__class__ = kind

    def check_not_replaced(self) -> None:
        """Refuse an earlier assignment to `.data`. It cannot be blocked, as DeepSpeed does it."""
        if any(p.numel() and adapter.is_released(p) for p in self._parameters):
            refuse_empty("assigning to a parameter's .data")


class _AbsentGradient(torch.Tensor):
    """Has a gradient's shape, dtype and device, and refuses all that needs its values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        what = f"{name.strip('_')}() on a gradient"
        if writes(name) or name in _AS_NUMBERS:
            refuse_gradient(what)
        with autograd_private.without_subclass_dispatch():
            result = func(*args, **(kwargs or {}))
            # Anything but a tensor only describes it. `torch.compile` asks many such questions.
            if not any(isinstance(leaf, torch.Tensor) for _, leaf in nested.leaves(result)):
                return result
            if name == "__get__" or name in _HARMLESS or func in ALIASES:
                return autograd_private.detached_as(result, cls)
        return refuse_gradient(what)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that ZeRO has moved into its shards>"


def refuse_gradient(what: str) -> NoReturn:
    """Raise the error for `what` being done to a gradient that is in ZeRO's shards."""
    raise UsageError(
        f"{what} would have no effect or a wrong result, because ZeRO has already moved the "
        "gradients into its shards. To clip, give prepare clip_norm=, and to log the norm, read "
        "engine.grad_norm. For anything else, use backend='fsdp'."
    )


def is_absent(gradient: torch.Tensor | None) -> bool:
    """Whether this is what `AbsentGradients` has put in a gradient's place."""
    return isinstance(gradient, _AbsentGradient)


class AbsentGradients:
    """Gives parameters a gradient that refuses to be used, from a backward pass to the update.

    Args:
        parameters: Those that ZeRO trains.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        #: By index: the placeholders, which are reused, and the gradient that each one in use
        #: hides.
        self._placeholders: dict[int, torch.Tensor] = {}
        self._marked: dict[int, torch.Tensor | None] = {}

    def mark(self) -> None:
        """Give a placeholder to each parameter that has no gradient."""
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is None:
                self.hide(index)

    def hide(self, index: int | None) -> None:
        """Give one parameter a placeholder, until `unmark` puts back any gradient that it has."""
        if index is None:
            return
        parameter, placeholder = self._parameters[index], self._placeholders.get(index)
        # ZeRO-3 may have gathered or emptied the parameter since.
        if placeholder is None or _kind_of(placeholder) != _kind_of(parameter):
            zeros = parameter.new_zeros(()).expand(parameter.shape)
            placeholder = autograd_private.detached_as(zeros, _AbsentGradient)
        self._marked[index] = parameter.grad
        parameter.grad = self._placeholders[index] = placeholder
        adapter.expose_sharded_gradient(parameter)

    def unmark(self, index: int) -> None:
        """Make room for a real gradient of one parameter."""
        if index in self._marked:
            hidden, parameter = self._marked.pop(index), self._parameters[index]
            if is_absent(parameter.grad):
                parameter.grad = hidden
            adapter.stop_exposing_sharded_gradient(parameter)

    def hides_any(self) -> bool:
        """Whether a real gradient is behind any placeholder that the loop has left in place."""
        hiding = (index for index, hidden in self._marked.items() if hidden is not None)
        return any(is_absent(self._parameters[index].grad) for index in hiding)

    def unmark_all(self) -> bool:
        """Take all placeholders away, and say whether there were any."""
        marked = list(self._marked)
        for index in marked:
            self.unmark(index)
        return bool(marked)

    def refuse_if_replaced(self) -> None:
        """Refuse to update if the loop has set a gradient to None, or to a tensor of its own."""
        if not all(is_absent(self._parameters[index].grad) for index in self._marked):
            refuse_gradient("setting a parameter's grad")


def _kind_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    with autograd_private.without_subclass_dispatch():
        return tensor.shape, tensor.dtype, tensor.device
