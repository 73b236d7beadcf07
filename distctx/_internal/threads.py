"""Running a call on another thread, to overlap it or to be able to give up on it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from distctx._internal.clock import Clock

T = TypeVar("T")


def in_parallel(call: Callable[..., T], *args: Any, **kwargs: Any) -> Future[T]:
    """Start `call` on a new daemon thread, and return its future.

    A `ThreadPoolExecutor` would refuse work once the script has ended, when a background save may
    still be running. It would also keep the process alive for a request that is never answered.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="distctx-io", daemon=True).start()
    return future


# Waiting for a call that cannot be interrupted, such as Gloo connecting or a frozen store's reply.
#
# Such a call blocks in C++, where neither a signal nor closing a group reaches it. So it runs on
# its own thread, and the rank waits for that thread in a way that it can give up.


#: Called now and then with the seconds waited so far. It ends the wait by raising.
Check = Callable[[float], object]

_POLL = 0.1
# After giving up, wait this many seconds more, in case the call is about to end by itself.
_LINGER = 0.3


def call_abandonably(
    call: Callable[[], T], check: Check, undo: Callable[[T], object] | None = None
) -> T:
    """Run `call` on another thread and return its result. If `check` raises, abandon the thread.

    Args:
        call: The function, which may block forever.
        check: Called regularly with the seconds waited so far.
        undo: Called with the result, if one arrives after the wait was given up.
    """
    if isinstance(threading.current_thread(), _Caller):
        return call()
    caller, clock = _Caller(call, undo), Clock()
    try:
        caller.start()
        while not caller.busy.acquire(timeout=_POLL):
            check(clock.now())
    except BaseException:
        caller.wanted.put(False)
        if caller.is_alive():
            caller.join(_LINGER)
        raise
    caller.wanted.put(True)
    caller.join()
    if caller.errors:
        raise caller.errors.pop()
    result: T = caller.results.pop()
    return result


class _Caller(threading.Thread):
    """The thread that makes the call, and then waits to hear whether its result is wanted."""

    def __init__(self, call: Callable[[], Any], undo: Callable[[Any], object] | None) -> None:
        super().__init__(name="distctx-connect", daemon=True)
        self._call, self._undo = call, undo
        # A lock, because a queue's timed wait can lose its timeout when signals keep coming.
        self.busy = threading.Lock()
        self.busy.acquire()
        self.wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.results: list[Any] = []
        self.errors: list[BaseException] = []

    def run(self) -> None:
        try:
            self.results.append(self._call())
        except BaseException as error:
            self.errors.append(error)
        self.busy.release()
        if not self.wanted.get():
            self.errors.clear()
            if self.results and self._undo:
                self._undo(self.results[0])
            self.results.clear()
