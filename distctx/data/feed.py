"""What a loader needs of its dataset, whether that has indices or is a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from distctx._adapters import datasets_private, loader_private
from distctx._adapters.loader_private import PlannedLoader
from distctx._internal import random_state
from distctx.collectives.group import Group
from distctx.data.agreement import Agreement
from distctx.data.position import Position
from distctx.data.reader import is_stateful
from distctx.data.sampler import DataDefaults
from distctx.data.workers import END_SIGNAL, WorkerStart, signals_blocked


@attrs.define
class Settings:
    """The arguments of `ctx.loader` that are not the `DataLoader`'s own.

    Attributes:
        tail: How a stream's uneven end is dealt with, or None if each rank ends on its own.
        seed: A restored state replaces it.
        seeds_workers: False if the user has given a `generator`, and so wants torch's seeding.
        agreement: Compares the loader with the other ranks'.
    """

    group: Group
    defaults: DataDefaults
    train: bool
    shard: bool | str
    tail: str | None
    seed: int
    seeds_workers: bool
    agreement: Agreement

    def own_seed(self, epoch: int, *more: int) -> int:
        """A seed by the rank in this context, so tensor-parallel peers draw the same noise."""
        return random_state.derive_seed(self.seed, epoch, self.group.rank, *more)


class Feed(ABC):
    """Produces the batches of one pass, each as itself or as a `Delivery`.

    Persistent workers would keep a dataset's state from one pass to the next, with whatever they
    had prefetched, where no checkpoint could get at it. So for a dataset that has a state, each
    pass has new workers, and the feed carries the state that the last pass's batches brought.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._carried: dict[str, Any] = {}

    @abstractmethod
    def start(
        self, loader: Any, start: Position, is_aside: bool
    ) -> tuple[Iterator[Any], int | None]:
        """The batches from `start`, and their number if it is known.

        Args:
            loader: Has the dataset and the options.
            start: Where to begin.
            is_aside: Whether the pass must leave the persistent workers to another.
        """

    @abstractmethod
    def end(self, loader: Any, place: Position, ran_out: bool) -> None:
        """Keep what persistent workers would have kept of a counted pass that ended at `place`."""

    @abstractmethod
    def length(self, loader: Any) -> int:
        """The number of batches in a whole pass. Raises `TypeError` if that is unknown."""

    @abstractmethod
    def lasting_state(self, loader: Any, in_a_pass: bool) -> dict[str, Any]:
        """This rank's state that no `Delivery` brings, such as what outlasts a pass."""

    @abstractmethod
    def load_lasting_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """The inverse of `lasting_state`."""

    @abstractmethod
    def go_to(self, loader: Any, place: Position) -> None:
        """Leave a source with state of its own, that is read in this process, at `place`."""

    @abstractmethod
    def remember(self) -> Callable[[], None]:
        """A function that makes the feed as it is now, after a pass that is to move nothing."""

    @abstractmethod
    def is_split_by_user(self, loader: Any) -> bool:
        """Whether the data is known to be only this rank's part, in a way that cannot be undone."""

    def _start_torchs_iterator(
        self,
        loader: PlannedLoader,
        start: Position,
        states: Mapping[str, Any],
        is_aside: bool,
        **replaced: Any,
    ) -> Iterator[Any]:
        settings = self._settings
        if settings.seeds_workers:
            assert loader.generator
            loader.generator.manual_seed(settings.own_seed(start.epoch))
        signals = tuple(settings.defaults.warning_signals) if loader.num_workers else ()
        first = _first_worker(start, loader.num_workers)
        replaced["worker_init_fn"] = WorkerStart(
            signals, loader.worker_init_fn, first, states, settings.shard == "items"
        )
        # Workers learn where to resume as they start, so persistent ones cannot serve.
        if is_aside or "last" in start.sources or carries_state(loader):
            replaced["persistent_workers"] = False
        with signals_blocked(signals):
            iterator = loader._start_with(**replaced)
        if END_SIGNAL:
            loader_private.redirect_termination(iterator, END_SIGNAL)
        return iterator


def carries_state(loader: Any) -> bool:
    """Whether the dataset has a state that the user expects workers to keep between passes."""
    keeps_state = is_stateful(loader.dataset) and not datasets_private.is_stream(loader.dataset)
    return bool(loader.persistent_workers and keeps_state)


def _first_worker(start: Position, workers: int) -> int:
    """The worker whose turn it is."""
    return int(start.sources.get("last", -1) + 1) % max(workers, 1)
