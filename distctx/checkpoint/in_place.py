"""Restoring a dict so that whatever refers to its tensors and lists sees the restored values."""

from __future__ import annotations

import collections
import logging
import sys
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._internal import nested
from distctx.errors import CheckpointError

logger = logging.getLogger("distctx")


def check(target: Mapping[Any, Any], saved: Any) -> None:
    """A tensor that is being trained cannot be replaced, so it must keep its shape."""
    stored = dict(nested.leaves(saved))
    for path, leaf in nested.leaves(target):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf:
            shape = getattr(stored.get(path), "shape", leaf.shape)
            if shape != leaf.shape:
                raise CheckpointError(
                    f"{'/'.join(map(str, path))} is {list(leaf.shape)} here, and {list(shape)} in "
                    "the checkpoint"
                )


class Restorer:
    """Writes saved values into the objects that hold their counterparts.

    An object is replaced instead where writing into it would change something else: when it has
    been written already under another key, or is a view of a model's own tensor.

    Args:
        models: The models that are restored beside the dicts.
    """

    def __init__(self, models: Collection[nn.Module]) -> None:
        self._models = models
        self._written: set[int] = set()
        self._of_models: set[int] | None = None

    def restore(
        self, name: str, target: MutableMapping[Any, Any], saved: Mapping[Any, Any]
    ) -> None:
        """Give each key of the state's dict `name` its saved value.

        Its keys are the program's variables, so one that is new since the save stays as it is.
        Those of a dict inside it, or of one that makes keys up as a `Counter` does, are data.
        """
        new = {key: value for key, value in target.items() if key not in saved}
        self._make_equal(target, saved)
        if new and not hasattr(target, "__missing__"):
            target.update(new)
            logger.info("the checkpoint's %r lacks %s, which stay as they are.", name, list(new))

    def _make_equal(self, target: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> None:
        items = {key: self._merged(target.get(key), value) for key, value in saved.items()}
        target.clear()
        target.update(items)

    def _merged(self, current: Any, saved: Any) -> Any:
        """`current` with the values of `saved`, or else `saved` itself."""
        if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
            return self._merged_tensor(current, saved)
        if type(current) is tuple is type(saved):
            return tuple(self._merged_items(current, saved))
        is_dict = isinstance(current, MutableMapping) and isinstance(saved, Mapping)
        if not (is_dict or type(current) is type(saved)) or id(current) in self._written:
            return saved
        if is_dict:
            self._make_equal(current, saved)
        elif isinstance(current, (list, collections.deque)):
            items = self._merged_items(current, saved)
            current.clear()
            current.extend(items)
        elif isinstance(current, set):
            current.clear()
            current.update(saved)
        elif _fits_in_array(current, saved):
            current[...] = saved
        else:
            return saved
        self._written.add(id(current))
        return current

    def _merged_items(self, current: Iterable[Any], saved: Collection[Any]) -> list[Any]:
        counterparts = [*current, *[None] * len(saved)]
        return [self._merged(*pair) for pair in zip(counterparts, saved, strict=False)]

    def _merged_tensor(self, current: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        is_trained = current.requires_grad and current.is_leaf
        if current.shape != saved.shape or not current.layout == saved.layout == torch.strided:
            return saved
        own = dtensors.local(current)
        is_expanded = any(
            n > 1 and not step for n, step in zip(own.shape, own.stride(), strict=True)
        )
        if not is_trained and (
            current.dtype != saved.dtype
            or current.requires_grad
            or current.is_inference()
            or is_expanded
            or own.data_ptr() in self._written
            or own.untyped_storage().data_ptr() in self._memory_of_models()
        ):
            return saved
        self._written.add(own.data_ptr())
        own.detach().copy_(dtensors.local(saved).detach())
        return current

    def _memory_of_models(self) -> set[int]:
        if self._of_models is None:
            tensors = (t for m in self._models for t in (*m.parameters(), *m.buffers()))
            plain = (dtensors.local(t) for t in tensors if not nn.parameter.is_lazy(t))
            self._of_models = {
                t.untyped_storage().data_ptr() for t in plain if t.layout == torch.strided
            }
        return self._of_models


def _fits_in_array(current: Any, saved: Any) -> bool:
    """Whether `current` is a NumPy array that `saved` can be copied into."""
    numpy = sys.modules.get("numpy")
    if not (numpy and isinstance(current, numpy.ndarray) and current.flags.writeable):
        return False
    return bool((current.shape, current.dtype) == (saved.shape, saved.dtype))
