"""Which contexts are open, innermost last. This module must not load torch."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from distctx._internal import frames
from distctx.errors import UsageError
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

    Several may be alive, some only waiting for the garbage collector. So it is the one that is
    among the call's arguments or their attributes, or else among the variables of its callers.
    """
    if not _unentered:
        return None
    known = {id(context): context for context in _unentered}
    callers = (list(frame.f_locals.values()) for frame in frames.user_frames(sys._getframe()))
    for values in itertools.chain([arguments], callers):
        inner = (each for value in values for each in _attributes_of(value))
        found = [known[id(each)] for each in itertools.chain(values, inner) if id(each) in known]
        if len({context.launch_info.rank for context in found}) > 1:
            raise UsageError(
                "several test contexts are in reach, so this guard cannot tell whose rank counts. "
                "Make the call inside `with ctx:`."
            )
        if found:
            return found[0]
    return None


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
