"""Which contexts are open, innermost last. This module must not load torch."""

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
    """As much of `DistributedContext` as the leader guards need."""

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
    """The open contexts of the calling thread's rank."""
    return getattr(_thread, "stack", _process)


def innermost() -> OpenContext | None:
    """The context that was entered last, if any is open."""
    contexts = stack()
    return contexts[-1] if contexts else None


def note_unentered(context: OpenContext) -> None:
    """Note a context that is open without a `with`, and so is on no stack."""
    _unentered.add(context)


def unentered_near(arguments: list[Any]) -> OpenContext | None:
    """The context of `note_unentered` that a call concerns, if any.

    It is the one among the call's arguments or their attributes, or else whichever is alive.
    """
    if not _unentered:
        return None
    known = set(map(id, _unentered))
    near = (each for value in arguments for each in (value, *_attributes_of(value)))
    found = [each for each in near if id(each) in known]
    if not found and resolve().world_size > 1:
        return None  # a launcher's word counts for more than a fake that is merely alive
    if not found and any(context.launch_info.rank for context in _unentered):
        gc.collect()  # a follower that an earlier test has dropped must not silence this call
    found = found or list(_unentered)
    if len({context.launch_info.rank for context in found}) > 1:
        raise UsageError(
            "several test contexts are in reach, so this guard cannot tell whose rank counts. "
            "Make the call inside `with ctx:`."
        )
    return found[0] if found else None


def _attributes_of(value: Any) -> list[Any]:
    """Without asking the object, since a proxy or a mock would answer with code of its own."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [] if issubclass(type(value), (type, ModuleType)) else list(attributes.values())


def make_thread_a_rank() -> None:
    """Give this thread a stack of its own. Any other thread shares the process's."""
    _thread.stack = []
