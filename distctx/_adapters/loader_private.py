"""The private names of `DataLoader` and its workers."""

from __future__ import annotations

import copy
import functools
import importlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from distctx._adapters.versions import require, require_in_source
from distctx._internal.patches import Patches

_WAIT, _HURRIED_WAIT = 5.0, 0.2


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require(
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
        "torch.utils.data._utils.worker:_worker_info",
    )
    require_in_source("torch.utils.data.dataloader", "self._iterator", "self._workers")


class AdjustableLoader(DataLoader[Any]):
    """A DataLoader that can start an iteration with some of its attributes replaced."""

    def _start_with(self, **replaced: Any) -> Iterator[Any]:
        """Create torch's own iterator, as if the loader had the `replaced` attribute values."""
        check()
        twin = copy.copy(self)
        vars(twin).update(replaced)
        iterator = DataLoader.__iter__(twin)
        self._iterator = twin._iterator
        return iterator


def time_all_loaders(patches: Patches, timer: Callable[..., Any]) -> None:
    """Route every batch that any `DataLoader` yields through `timer(fetch, iterator)`."""
    check()
    iterators = torch.utils.data.dataloader._BaseDataLoaderIter
    patches.intercept(iterators, "__next__", lambda _, fetch, iterator: timer(fetch, iterator))


def end_workers_together(patches: Patches, is_hurried: Callable[[], bool]) -> None:
    """Give all workers of a `DataLoader` one deadline to shut down. torch waits 5 s for each.

    Args:
        patches: Records the change.
        is_hurried: Says whether the job has failed, so that they need not finish their batches.
    """
    check()

    def shut_down(_: type, original: Callable[[Any], None], iterator: Any) -> None:
        deadline = time.monotonic() + (_HURRIED_WAIT if is_hurried() else _WAIT)
        for worker in getattr(iterator, "_workers", ()):
            worker.join = functools.partial(_join_by, weakref.ref(worker), deadline)
        original(iterator)  # which terminates those that are left

    iterators = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    patches.intercept(iterators, "_shutdown_workers", shut_down)


def _join_by(reference: weakref.ref[Any], deadline: float, timeout: float | None = None) -> None:
    if worker := reference():
        left = None if timeout is None else max(deadline - time.monotonic(), 0)
        type(worker).join(worker, left)


def redirect_termination(iterator: Any, number: int) -> None:
    """Have torch and multiprocessing end an iterator's workers with `number`, not SIGTERM."""
    for worker in getattr(iterator, "_workers", ()):
        worker._popen.terminate = functools.partial(
            _signal_worker, weakref.ref(worker._popen), number
        )


def _signal_worker(reference: weakref.ref[Any], number: int) -> None:
    if process := reference():
        process._send_signal(number)


def set_worker_info(info: object) -> None:
    """In a loader worker, have `get_worker_info` return `info`."""
    importlib.import_module("torch.utils.data._utils.worker")._worker_info = info  # type: ignore[attr-defined]
