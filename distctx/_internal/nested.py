"""Walking nested dicts, lists, tuples and dataclasses, such as batches, metrics and states."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

Path = tuple[Any, ...]


def remake(like: Any, values: Iterable[Any]) -> Any:
    """A container of the same kind and keys as `like`, holding `values`."""
    kind = type(like)
    if isinstance(like, Mapping):
        items = dict(zip(like, values, strict=True))
        if kind is dict or not isinstance(like, MutableMapping):
            return items
        twin = copy.copy(like)  # keeps a default factory, or a state dict's metadata
        if hasattr(like, "__dict__"):  # a wrapper must not write into the original's dict
            vars(twin).update({k: copy.copy(v) for k, v in vars(like).items() if type(v) is dict})
        for key, child in items.items():
            twin[key] = child
        return twin
    if isinstance(like, (list, tuple)):
        return kind(*values) if hasattr(like, "_fields") else kind(list(values))
    twin = copy.copy(like)
    for field, child in zip(dataclasses.fields(like), values, strict=True):
        object.__setattr__(twin, field.name, child)
    return twin


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Each key with its child, or None if `value` is a leaf."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def keys_in_order(mapping: Mapping[Any, Any]) -> list[Any]:
    """Return the keys in an order that is the same on every rank, however they were inserted."""
    return sorted(mapping, key=repr)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys that lead to it."""
    inside = children(value)
    if inside is None:
        yield path, value
    else:
        for key, child in inside:
            yield from leaves(child, (*path, key))


def map_leaves(
    fn: Callable[[Path, Any], Any], value: Any, path: Path = (), whole: type | tuple[()] = ()
) -> Any:
    """Return `value` with each leaf replaced by `fn(path, leaf)`.

    A container is not copied if none of its leaves change. Instances of `whole` count as leaves.
    """
    inside = None if isinstance(value, whole) else children(value)
    if inside is None:
        return fn(path, value)
    pairs = [(child, map_leaves(fn, child, (*path, key), whole)) for key, child in inside]
    return value if all(a is b for a, b in pairs) else remake(value, [new for _, new in pairs])
