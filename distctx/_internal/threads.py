"""Running a call beside the caller."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_parallel(call: Callable[..., T], *args: Any, **kwargs: Any) -> Future[T]:
    """Start `call` on a thread of its own.

    A `ThreadPoolExecutor` would refuse work once the script has ended, when a background save may
    still be running, and would keep the process alive for a request that is never answered.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="distctx-io", daemon=True).start()
    return future
