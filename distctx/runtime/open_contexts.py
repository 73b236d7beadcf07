"""Which contexts are open, innermost last."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distctx.context import DistributedContext

_process: list[DistributedContext] = []
_thread = threading.local()


def stack() -> list[DistributedContext]:
    return getattr(_thread, "stack", _process)


def innermost() -> DistributedContext | None:
    contexts = stack()
    return contexts[-1] if contexts else None


def make_thread_a_rank() -> None:
    """Give this thread a stack of its own. Any other thread shares the process's."""
    _thread.stack = []
