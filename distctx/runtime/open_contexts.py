"""Which contexts are open, innermost last. This module must not load torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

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


def stack() -> list[OpenContext]:
    """The open contexts of the calling thread's rank."""
    return getattr(_thread, "stack", _process)


def innermost() -> OpenContext | None:
    """The context that was entered last, if any is open."""
    contexts = stack()
    return contexts[-1] if contexts else None


def make_thread_a_rank() -> None:
    """Give this thread a stack of its own. Any other thread shares the process's."""
    _thread.stack = []
