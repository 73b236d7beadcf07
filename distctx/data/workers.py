"""What a loader's worker processes do besides loading."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs

from distctx._internal.random_state import seed_host


def derive_seed(*parts: int) -> int:
    """One seed from several numbers, unrelated to that from any others."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


@attrs.frozen
class Seeded:
    """Indices that seed the worker which unpickles them, just before it loads them.

    A batch's noise then depends neither on which worker gets it nor on where a run resumed.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_give, (self.seed, self.indices)


def _seed_and_give(seed: int, indices: Any) -> Any:
    seed_host(seed)
    return indices


@contextlib.contextmanager
def signals_blocked(signals: Collection[int]) -> Iterator[None]:
    """Workers started in here inherit the blocked signals, so none is hit while it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@attrs.frozen
class WorkerStart:
    """Leave a scheduler's warning to the rank, which needs its workers to finish the step."""

    signals: Collection[int]
    users: Callable[[int], object] | None

    def __call__(self, worker: int) -> None:
        """The `worker_init_fn` of a worker, which ends by calling the user's own."""
        if hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
            threading.Thread(target=self._obey_only_the_rank, daemon=True).start()
        else:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self.users:
            self.users(worker)

    def _obey_only_the_rank(self) -> None:
        rank, parent = multiprocessing.parent_process(), os.getppid()
        while os.getppid() == parent:
            sent = signal.sigtimedwait(self.signals, 0.25)
            if sent and rank and (sent.si_signo, sent.si_pid) == (signal.SIGTERM, rank.pid):
                break
        os._exit(0)
