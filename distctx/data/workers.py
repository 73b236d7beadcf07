"""A loader's worker processes."""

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

# Keeping a scheduler's warning away from a loader's workers.
#
# A scheduler sends SIGTERM to every process of the job, but the rank needs its workers to finish
# the step. Blocking or ignoring the signal would be inherited by any program that a worker starts,
# so each worker gets a handler that does nothing. The rank then ends its workers with another
# signal.


#: None where there are no real-time signals. Workers there obey SIGTERM as ever.
END_SIGNAL = signal.SIGRTMIN if sys.platform == "linux" else None


@contextlib.contextmanager
def signals_blocked(signals: Collection[int]) -> Iterator[None]:
    """Workers that start in here begin with the signals blocked, so none is hit too early."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, [*signals, END_SIGNAL] if END_SIGNAL and signals else []
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_signals(signals: Collection[int]) -> None:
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


# What a loader's worker processes do besides loading.


class Delivery(NamedTuple):
    """A batch, with what the rank must remember if it is to resume after it.

    Attributes:
        batch: What the user gets.
        sources: Entries for `Position.sources`.
    """

    batch: Any
    sources: dict[str, Any]


def worker_key(number: int) -> str:
    """The entry of the rank's own state that belongs to one worker."""
    return f"worker {number}"


class WorkerInfo:
    """What `get_worker_info` gives in a worker of ours.

    torch asks its workers for batches in turn, always beginning with the first. In a pass that is
    resumed at another's turn, they therefore trade numbers.

    Attributes:
        number: This worker's, among `count`.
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


@attrs.frozen
class WorkerStart:
    """The `worker_init_fn` of every worker.

    Attributes:
        signals: A scheduler's warnings, which are for the rank alone.
        users_init: The user's own `worker_init_fn`.
        first: The number that the first worker takes.
        states: For a map-style dataset that is resumed, its state in each worker.
        poses_as_only_one: See `WorkerInfo`.
    """

    signals: Collection[int]
    users_init: Callable[[int], object] | None
    first: int
    states: Mapping[str, Any]
    poses_as_only_one: bool

    def __call__(self, worker: int) -> None:
        """Set the worker up."""
        ignore_signals(self.signals)
        info = get_worker_info()
        assert info
        number = (worker + self.first) % info.num_workers
        dataset: Any = getattr(info.dataset, "users_stream", info.dataset)
        seed = info.seed - worker + number
        ours = WorkerInfo(number, info.num_workers, seed, dataset, self.poses_as_only_one)
        loader_private.set_worker_info(ours)
        if self.users_init:
            self.users_init(number)
        if worker_key(number) in self.states:
            dataset.load_state_dict(self.states[worker_key(number)])


@attrs.frozen
class Fetch:
    """Indices that prepare the worker which unpickles them, just before it loads them.

    Attributes:
        indices: What the worker gets.
        seed: Makes a batch's noise depend neither on its worker nor on where a run resumed.
        epoch: For a persistent worker, whose copy of the dataset `set_epoch` would not reach.
    """

    indices: Any
    seed: int | None
    epoch: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_and_give, (self.indices, self.seed, self.epoch)


def _prepare_and_give(indices: Any, seed: int | None, epoch: int | None) -> Any:
    info: Any = get_worker_info()
    if epoch is not None and vars(info).get("epoch") != epoch:
        info.epoch = epoch
        info.dataset.set_epoch(epoch)
    if seed is not None:
        seed_host(seed)
    return indices


@attrs.frozen
class CollateWithState:
    """Sends the state of the worker's copy of a map-style dataset along with each batch."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Delivery:
        """The batch, with the state after it."""
        info: Any = get_worker_info()
        state = copy.deepcopy(info.dataset.state_dict())
        return Delivery(self.collate(samples), {worker_key(info.id): state, "last": info.id})
