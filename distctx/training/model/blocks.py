"""Choosing a model's *blocks*: the modules, such as layers, that are gathered one at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from torch import nn

from distctx._adapters import marks
from distctx.errors import UsageError
from distctx.training.model.wrappers import outermost_wrappers

Wrap = type | Sequence[type] | Callable[[nn.Module], bool] | None
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def as_predicate(wrap: Wrap) -> Callable[[nn.Module], bool] | None:
    """Turn the user's `wrap=` into a function that tests a module, or None for the default."""
    if wrap is None or (callable(wrap) and not isinstance(wrap, (type, nn.Module))):
        return wrap
    classes = tuple(wrap) if isinstance(wrap, (list, tuple, set, frozenset)) else (wrap,)
    if not all(isinstance(each, type) and issubclass(each, nn.Module) for each in classes):
        raise UsageError(
            f"wrap={wrap!r:.100} is neither module classes nor a function that takes a module. "
            "Pass the class of the model's layers, such as wrap=TransformerBlock."
        )
    return lambda module: isinstance(module, classes)


def choose(model: nn.Module, wanted: Callable[[nn.Module], bool] | None) -> list[nn.Module]:
    """Return the modules to shard separately from the root module, inner ones first."""
    if wanted is None:
        candidates = list(_default_blocks(model))
    else:
        candidates = [module for module in model.modules() if wanted(module)]
        if not candidates:
            raise UsageError(
                "wrap= matches no module of this model. Pass the class of the layers that should "
                "be sharded one by one."
            )
    everywhere = _uses(model)
    blocks, wrappers, outermost = {}, outermost_wrappers(model), roots(model)
    for candidate in reversed(candidates):
        # FSDP's hooks cannot be compiled, so they go outside `torch.compile` and recomputation.
        module = wrappers.get(candidate, candidate)
        inside = _uses(module)
        # A weight that is tied to one outside the module must be gathered by a common parent.
        is_closed = all(everywhere[key] == count for key, count in inside.items())
        if inside and is_closed and module not in outermost and roots(module) == [module]:
            blocks[id(module)] = module
    return list(blocks.values())


def roots(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that can be called.

    That is the model itself, unless it is a container without a `forward`, such as a `ModuleDict`.
    """
    if not isinstance(model, _CONTAINERS) or type(model).forward is not nn.Module.forward:
        return [model]
    members = (root for child in model.children() for root in roots(child))
    return [root for root in dict.fromkeys(members) if any(True for _ in root.parameters())]


def outside_roots(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that belong to none of the model's `roots`, or to more than one."""
    counts = collections.Counter(p for root in roots(model) for p in root.parameters())
    return {parameter for parameter in model.parameters() if counts[parameter] != 1}


def _default_blocks(model: nn.Module) -> Iterator[nn.Module]:
    names = marks.block_class_names(model)
    if named := [module for module in model.modules() if type(module).__name__ in names]:
        return iter(named)
    return (
        each for root in roots(model) for each in _members(root, isinstance(root, nn.Sequential))
    )


def _members(module: nn.Module, are_blocks: bool) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from _members(child, are_blocks=True)
        elif are_blocks:
            yield child
        else:
            yield from _members(child, are_blocks=isinstance(child, nn.Sequential))


def _uses(module: nn.Module) -> collections.Counter[int]:
    """How many names each parameter has within `module`."""
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
