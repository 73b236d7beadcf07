"""Setting up a loader's worker processes, and the values that travel to and from them."""

from __future__ import annotations

import contextlib
import copy
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import attrs
from torch.utils.data import get_worker_info

from distctx._adapters import loader_private
from distctx._internal.random_state import seed_host

# Keeping a scheduler's preemption signal away from a loader's workers.
#
# A scheduler sends SIGTERM to every process of the job, but the rank needs its workers to finish
# the step. Blocking or ignoring the signal would be inherited by any program that a worker starts,
# so each worker gets a handler that does nothing. The rank then ends its workers with another
# signal.


#: None on platforms without real-time signals, where workers still exit on SIGTERM.
END_SIGNAL = signal.SIGRTMIN if sys.platform == "linux" else None


@contextlib.contextmanager
def signals_blocked(signals: Collection[int]) -> Iterator[None]:
    """Block `signals`, so that a worker which starts here gets none before it has its handlers."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, [*signals, END_SIGNAL] if END_SIGNAL and signals else []
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignore_signals(signals: Collection[int]) -> None:
    """In a worker: ignore `signals`, and exit only when the rank dies or sends `END_SIGNAL`."""
    if END_SIGNAL is None:
        return
    worker = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != worker:  # a child that the dataset has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in signals:
        signal.signal(number, handle)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_BLOCK, [END_SIGNAL])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    threading.Thread(target=_end_with_the_rank, args=(END_SIGNAL,), daemon=True).start()


def _end_with_the_rank(end: int) -> None:
    parent = os.getppid()
    while os.getppid() == parent and not signal.sigtimedwait([end], 0.25):
        pass
    os._exit(0)


# What a worker does besides loading: it takes its seed and epoch, and sends back its state.


class Delivery(NamedTuple):
    """A batch, with the state that the rank needs in order to resume after it.

    Attributes:
        batch: What the user gets.
        sources: Entries for `Position.sources`.
    """

    batch: Any
    sources: dict[str, Any]


def worker_key(number: int) -> str:
    """The key under which a rank's state holds the state of one worker."""
    return f"worker {number}"


class WorkerInfo:
    """What `get_worker_info` returns in a worker of our loader.

    torch asks its workers for batches in turn, and always begins with worker 0. If an iteration
    resumes at another worker's turn, the workers' numbers are therefore rotated.

    Attributes:
        number: This worker's number after that rotation, below `count`.
        poses_as_only_one: Whether the dataset is told that it has one worker, so that it does not
            split itself before the loader slices it.
        was_asked_count: Whether anything has read `num_workers`, as a stream must to split itself.
    """

    def __init__(
        self, number: int, count: int, seed: int, dataset: Any, poses_as_only_one: bool
    ) -> None:
        self.number, self.count, self.seed, self.dataset = number, count, seed, dataset
        self.poses_as_only_one, self.was_asked_count = poses_as_only_one, False
        self.id = 0 if poses_as_only_one else number

    @property
    def num_workers(self) -> int:
        """How many workers the rank has."""
        self.was_asked_count = not self.poses_as_only_one
        return 1 if self.poses_as_only_one else self.count

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, num_workers={self.count}, seed={self.seed})"


def init_worker(
    worker: int,
    *,
    signals: Collection[int],
    users_init: Callable[[int], object] | None,
    first: int,
    states: Mapping[str, Any],
    poses_as_only_one: bool,
) -> None:
    """The `worker_init_fn` of every worker.

    Args:
        worker: The number that torch has given to this worker.
        signals: A scheduler's preemption signals, which are meant for the rank alone.
        users_init: The user's own `worker_init_fn`.
        first: By how much the workers' numbers are rotated. See `WorkerInfo`.
        states: For a map-style dataset that is resumed, its state in each worker.
        poses_as_only_one: See `WorkerInfo`.
    """
    _ignore_signals(signals)
    info: Any = get_worker_info()
    number = (worker + first) % info.num_workers
    dataset = getattr(info.dataset, "users_stream", info.dataset)
    seed = info.seed - worker + number
    ours = WorkerInfo(number, info.num_workers, seed, dataset, poses_as_only_one)
    loader_private.set_worker_info(ours)
    if users_init:
        users_init(number)
    if worker_key(number) in states:
        dataset.load_state_dict(states[worker_key(number)])


@attrs.frozen
class Fetch:
    """Indices for a worker. Unpickling them seeds the worker, just before it loads the batch.

    Attributes:
        indices: What the worker gets from unpickling.
        seed: Makes a batch's noise independent of its worker and of where a run resumed.
        epoch: The epoch for a persistent worker, whose copy of the dataset would otherwise miss the
            rank's call of `set_epoch`.
    """

    indices: Any
    seed: int | None
    epoch: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_fetch, (self.indices, self.seed, self.epoch)


def _unpickle_fetch(indices: Any, seed: int | None, epoch: int | None) -> Any:
    info: Any = get_worker_info()
    if epoch is not None and vars(info).get("epoch") != epoch:
        info.epoch = epoch
        info.dataset.set_epoch(epoch)
    if seed is not None:
        seed_host(seed)
    return indices


def collate_with_state(collate: Callable[[Any], Any], samples: Any) -> Delivery:
    """Collate a batch, and send the state of the worker's copy of a map-style dataset with it."""
    info: Any = get_worker_info()
    state = copy.deepcopy(info.dataset.state_dict())
    return Delivery(collate(samples), {worker_key(info.id): state, "last": info.id})
