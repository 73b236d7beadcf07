"""The private names of `nn.Module`, and of the wrappers that torch puts around one."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from operator import is_, methodcaller
from typing import Any

import torch

from distctx._adapters.versions import require_in_source, require_of
from distctx._internal.patches import Patches, take_out_of

#: The attribute under which torch's `checkpoint_wrapper` keeps the module that it wraps.
CHECKPOINT_WRAPPER_STEP = "_checkpoint_wrapped_module"
#: The suffix of the state dict key under which the result of `get_extra_state` is stored.
EXTRA_STATE = "_extra_state"
#: The method that `load_state_dict` calls on each module, for that module's own tensors.
LOAD_OWN_STATE = "_load_from_state_dict"
#: The method through which `to`, `half` and the like apply a function to every tensor.
CONVERT = "_apply"


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require_of(
        "torch", torch.nn.Module(), CONVERT, "_buffers", "_modules", "_parameters", LOAD_OWN_STATE
    )
    require_in_source("torch.nn.modules.module", f'"{EXTRA_STATE}"')
    require_in_source(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        f'"{CHECKPOINT_WRAPPER_STEP}"',
    )
    require_in_source("torch.compiler", "torch._dynamo")


def hook_tables(module: Any) -> list[dict[int, Any]]:
    """Return the dicts in which a module keeps its forward hooks and its state dict hooks.

    They are found by registering a hook of each kind. A hook's handle refers to its dict, and to
    the dicts that hold the hook's options under the same key.
    """
    handles = (
        module.register_forward_hook(print),
        module.register_forward_pre_hook(print),
        module.register_load_state_dict_post_hook(print),
        module.register_load_state_dict_pre_hook(print),
        module.register_state_dict_post_hook(lambda *arguments: None),
        module.register_state_dict_pre_hook(print),
    )
    for handle in handles:
        handle.remove()
    return [table() for each in handles for table in (each.hooks_dict_ref, *each.extra_dict_ref)]


def record_hooks(model: Any, patches: Patches, is_wanted: Callable[[Any], bool]) -> None:
    """Record in `patches` the model's hooks that `is_wanted` accepts, without needing handles."""
    for tables in map(hook_tables, model.modules()):
        keys = {key for table in tables for key, hook in table.items() if is_wanted(hook)}
        for table in tables:
            for key in keys & table.keys():
                patches.add(functools.partial(take_out_of, table, key))


class TensorCache:
    """Caches a model's named parameters or buffers, until the model's structure changes.

    `named_parameters` takes milliseconds for a model of a few hundred modules. Checking that each
    module's own dicts still hold the same objects takes a twentieth of that.

    Args:
        model: The model.
        kind: "parameters" or "buffers".
    """

    def __init__(self, model: torch.nn.Module, kind: str) -> None:
        self._model, self._kind = model, kind
        self._tables: list[Any] = []
        self._contents: list[Any] | None = None
        self._named: dict[str, Any] = {}
        self._listed: list[Any] = []

    def named(self) -> dict[str, Any]:
        """Return the tensors by name. The dict is the same object until the model changes."""
        contents, before = self._read_tables(), self._contents
        if before is None or len(contents) != len(before) or not all(map(is_, contents, before)):
            modules = list(self._model.modules())
            own = [m._parameters if self._kind == "parameters" else m._buffers for m in modules]
            self._tables = [*own, *(module._modules for module in modules)]
            self._contents = self._read_tables()
            self._named = dict(getattr(self._model, f"named_{self._kind}")())
            self._listed = list(self._named.values())
        return self._named

    def listed(self) -> list[Any]:
        """Return the values of `named`. The list is the same object until the model changes."""
        self.named()
        return self._listed

    def _read_tables(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(methodcaller("values"), self._tables)))


class Structure:
    """A snapshot of which modules and parameters a model has, with their names and shapes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._named = dict(model.named_parameters(remove_duplicate=False))
        self._states = {name: (p.data, p.requires_grad) for name, p in self._named.items()}
        self._modules = {
            name: (module, type(module), dict(vars(module)))
            for name, module in model.named_modules(remove_duplicate=False)
        }
        # The tables of parameters, buffers, children and hooks, which are changed in place.
        values = (value for _, _, state in self._modules.values() for value in state.values())
        self._tables = [(each, dict(each)) for each in values if isinstance(each, dict)]

    def first_change(self) -> str | None:
        """Describe the first change since the snapshot, or return None if there is none.

        Adding a module without parameters does not count, since a `forward` may create its own loss
        module.
        """
        now = dict(self._model.named_parameters(remove_duplicate=False))
        for name, parameter in self._named.items():
            if now.get(name) is not parameter:
                return f"{name} was {'replaced' if name in now else 'removed'}"
            if parameter.shape != self._states[name][0].shape:
                return f"{name} was resized to {list(parameter.shape)}"
        if added := [name for name in now if name not in self._named]:
            return f"{added[0]} was added"
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for name, (_, kind, _) in self._modules.items():
            if type(modules.get(name)) is not kind:
                return f"{name or 'the model'} was {'replaced' if name in modules else 'removed'}"
        return None

    def restore(self) -> None:
        """Put the model back as it was, except for values that were written in place."""
        for module, kind, state in self._modules.values():
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(state)
        for table, contents in self._tables:
            table.clear()
            table.update(contents)
        for name, parameter in self._named.items():
            parameter.data, parameter.requires_grad = self._states[name]


def loads_in_its_own_way(module: Any) -> bool:
    """Return whether a module has custom loading code, which may change its buffers.

    torch's own norm layers do not count, since they only add a buffer that is missing.
    """
    method = getattr(type(module), LOAD_OWN_STATE)
    return not method.__module__.startswith("torch.nn.modules.")


def only_holds_children(module: Any) -> bool:
    """Whether loading each of a module's children by itself is the same as loading the module."""
    plain = torch.nn.Module
    return (
        not (any(hook_tables(module)) or module._parameters or module._buffers)
        and getattr(type(module), LOAD_OWN_STATE) is getattr(plain, LOAD_OWN_STATE)
        and type(module).set_extra_state is plain.set_extra_state
        and all(
            type(m).load_state_dict is plain.load_state_dict for m in (module, *module.children())
        )
    )


def convert_tensors(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Apply `convert` to every parameter and buffer, in the way that `Module.to` does."""
    model._apply(convert)


def compiler_loaded() -> bool:
    """Whether anything has imported `torch.compile`'s machinery, which takes seconds."""
    return "torch._dynamo" in sys.modules


def child_of(model: Any, name: str) -> torch.nn.Module | None:
    """Return the child module `name`, or None. Unlike `getattr`, never look through a wrapper."""
    check()
    children: dict[str, torch.nn.Module] = getattr(model, "__dict__", {}).get("_modules", {})
    return children.get(name)


def behind_compile(model: Any) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped, or None."""
    if compiler_loaded():
        require_in_source("torch._dynamo.eval_frame", "self._orig_mod")
    return child_of(model, "_orig_mod")
