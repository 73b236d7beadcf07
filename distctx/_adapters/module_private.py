"""The private names of `nn.Module`, and of the wrappers that torch puts around one."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from distctx._adapters.versions import require_in_source, require_of

#: The child in which torch's `checkpoint_wrapper` keeps the module that it wraps.
CHECKPOINT_WRAPPER_STEP = "_checkpoint_wrapped_module"
#: How the key of what `get_extra_state` returns ends, in a state dict.
EXTRA_STATE = "_extra_state"
#: The method that `load_state_dict` calls on each module, for that module's own tensors.
LOAD_OWN_STATE = "_load_from_state_dict"


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require_of(
        "torch",
        torch.nn.Module(),
        "_apply",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_modules",
        "_parameters",
        "_state_dict_pre_hooks",
        LOAD_OWN_STATE,
    )
    require_in_source("torch.nn.modules.module", f'"{EXTRA_STATE}"')
    require_in_source(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        f'"{CHECKPOINT_WRAPPER_STEP}"',
    )
    require_in_source("torch.compiler", "torch._dynamo")


def hook_tables(module: Any) -> list[dict[int, Any]]:
    """A module's hooks on its forward pass and its state dict, by the ids of their handles."""
    on_loading = [module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks]
    on_forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*on_forward, module._state_dict_pre_hooks, *on_loading]


@contextlib.contextmanager
def hooks_hidden(
    model: torch.nn.Module, hides: Callable[[int, Any], bool], for_good: bool = False
) -> Iterator[None]:
    """Take some hooks off all modules. `hides` is given the id of a hook's handle, and the hook."""
    tables = [table for module in model.modules() for table in hook_tables(module)]
    before = [dict(table) for table in tables]
    hidden = {key for table in before for key, hook in table.items() if hides(key, hook)}
    for table in tables:
        for key in hidden.intersection(table):
            del table[key]
    try:
        yield
    finally:  # in their old order, with any that the user has added or removed meanwhile
        for table, old in () if for_good else zip(tables, before, strict=True):
            hooks = {key: hook for key, hook in old.items() if key in hidden or key in table}
            hooks.update(table)
            table.clear()
            table.update(hooks)


def convert_tensors(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with any function of a parameter or buffer."""
    model._apply(convert)


def compiler_loaded() -> bool:
    """Whether anything has imported `torch.compile`'s machinery, which takes seconds."""
    return "torch._dynamo" in sys.modules


def child_of(model: Any, name: str) -> torch.nn.Module | None:
    """Unlike `getattr`, this never looks through a wrapper."""
    check()
    children: dict[str, torch.nn.Module] = getattr(model, "__dict__", {}).get("_modules", {})
    return children.get(name)


def behind_compile(model: Any) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped, or None."""
    if compiler_loaded():
        _check_compiler()
    return child_of(model, "_orig_mod")


@functools.cache
def _check_compiler() -> None:
    require_in_source("torch._dynamo.eval_frame", "self._orig_mod")


def reset_parameter_table(module: Any) -> dict[str, Any]:
    """Give a module a plain dict of parameters. Updating its `vars` with the result undoes it."""
    before, module._parameters = module._parameters, dict(dict.items(module._parameters))
    return {"_parameters": before}
