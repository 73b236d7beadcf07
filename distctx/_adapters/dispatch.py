"""Intercepting each operator that torch runs, which needs torch's private dispatch modes."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from distctx._adapters.versions import require


def intercepting(handle: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Return a context manager inside which `handle(operator, args, kwargs)` runs each operator."""
    require("torch.utils._python_dispatch:TorchDispatchMode", "torch:ops.aten.rand.default._schema")
    base = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    def dispatch(_: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(operator, args, kwargs or {})

    members = {"__torch_dispatch__": dispatch, "supports_higher_order_operators": True}
    mode: AbstractContextManager[Any] = type("Intercepting", (base,), members)()
    return mode


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that an operator was called with, all by name."""
    names = [argument.name for argument in operator._schema.arguments]
    return {**dict(zip(names, args, strict=False)), **kwargs}
