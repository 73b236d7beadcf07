"""The stack of open contexts, innermost last. This module must not import torch."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from distctx.errors import UsageError
from distctx.launch.chain import resolve
from distctx.launch.info import LaunchInfo


class OpenContext(Protocol):
    """The part of `DistributedContext` that the leader guards use."""

    @property
    def is_leader(self) -> bool:
        """Whether this is the context's rank 0."""

    @property
    def launch_info(self) -> LaunchInfo:
        """This process's place in the whole job."""

    @property
    def node(self) -> OpenContext:
        """The context over this node's ranks."""

    def from_leader(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on the leader, and give every rank its result."""

    def _guarding(self, name: str) -> AbstractContextManager[None]: ...


_process: list[OpenContext] = []
_thread = threading.local()
_unentered: weakref.WeakSet[OpenContext] = weakref.WeakSet()


def stack() -> list[OpenContext]:
    """Return the open contexts of the rank that the calling thread belongs to."""
    return getattr(_thread, "stack", _process)


def innermost() -> OpenContext | None:
    """The context that was entered last, if any is open."""
    contexts = stack()
    return contexts[-1] if contexts else None


def note_unentered(context: OpenContext) -> None:
    """Register a fake context, which is open without a `with` block and so is not on the stack."""
    _unentered.add(context)


def unentered_near(arguments: list[Any]) -> OpenContext | None:
    """Return the fake context that applies to a guarded call with these arguments, if any.

    A fake among the arguments or their attributes comes first. Otherwise any live fake applies.
    """
    if not _unentered:
        return None
    known = set(map(id, _unentered))
    near = (each for value in arguments for each in (value, *_attributes_of(value)))
    found = [each for each in near if id(each) in known]
    if not found and resolve().world_size > 1:
        return None  # a real launcher takes precedence over a fake that is merely alive
    if not found and any(context.launch_info.rank for context in _unentered):
        gc.collect()  # or a dead fake of another rank, from an earlier test, would skip this call
    found = found or list(_unentered)
    if len({context.launch_info.rank for context in found}) > 1:
        raise UsageError(
            "there are several test contexts with different ranks, so this leader guard cannot "
            "tell which rank it runs on. Make the call inside `with ctx:` to choose one."
        )
    return found[0] if found else None


def _attributes_of(value: Any) -> list[Any]:
    """Return an object's attribute values without running its code, as a proxy or a mock would."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [] if issubclass(type(value), (type, ModuleType)) else list(attributes.values())


def make_thread_a_rank() -> None:
    """Give this thread its own stack, as a simulated rank. Other threads share the process's."""
    _thread.stack = []
