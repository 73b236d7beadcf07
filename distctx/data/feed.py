"""What a loader needs from its dataset, whether that is map-style or a stream."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from distctx._adapters import datasets_private, loader_private
from distctx._internal import random_state
from distctx.collectives.group import Group
from distctx.data.agreement import Agreement
from distctx.data.position import Position
from distctx.data.reader import is_stateful
from distctx.data.sampler import DataDefaults
from distctx.data.workers import END_SIGNAL, init_worker, signals_blocked, worker_key


@attrs.define
class Settings:
    """The arguments of `ctx.loader` that are not the `DataLoader`'s own.

    Attributes:
        tail: How a stream ends if ranks have unequal parts, or None if each rank ends on its own.
        seed: The loader's seed. A restored state replaces it.
        seeds_workers: False if the user has passed a `generator`, and so wants torch's seeding.
        agreement: Compares the loader with those of the other ranks.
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
        """A seed from the rank within this context, so tensor-parallel peers get the same one."""
        return random_state.derive_seed(self.seed, epoch, self.group.rank, *more)


class Feed(ABC):
    """Produces the batches of each iteration, either plain or wrapped in a `Delivery`.

    Persistent workers would keep a dataset's state from one iteration to the next, along with
    whatever they had prefetched, where no checkpoint could reach it. So a stateful dataset gets new
    workers for each iteration, and the feed carries over the state that arrived with the batches of
    the previous iteration.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        #: The state that each worker starts from, by `worker_key`.
        self._carried: dict[str, Any] = {}
        #: The subclass's record of the latest time that it read the user's sampler or stream.
        self._latest: Any = None

    @abstractmethod
    def start(
        self, loader: Any, start: Position, needs_own_workers: bool
    ) -> tuple[Iterator[Any], int | None]:
        """Return the batches from `start` on, and their number if it is known.

        Args:
            loader: Holds the dataset and the options.
            start: Where to begin.
            needs_own_workers: Whether the iteration must leave the persistent workers to another.
        """

    @abstractmethod
    def end(self, loader: Any, position: Position, ran_out: bool) -> None:
        """Keep the state that persistent workers would have after an iteration that counted."""

    @abstractmethod
    def length(self, loader: Any) -> int:
        """The number of batches in a full iteration. Raises `TypeError` if that is unknown."""

    @abstractmethod
    def extra_state(self, loader: Any, is_mid_iteration: bool) -> dict[str, Any]:
        """This rank's state that no `Delivery` brings, such as what outlasts an iteration."""

    @abstractmethod
    def load_extra_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """The inverse of `extra_state`."""

    @abstractmethod
    def seek(self, loader: Any, position: Position) -> None:
        """Move a stateful sampler or stream that is read in this process to `position`."""

    @abstractmethod
    def is_split_by_user(self, loader: Any) -> bool:
        """Whether the user has split the data by rank, so that this rank cannot read all of it."""

    def remember(self, undo: contextlib.ExitStack) -> None:
        """Have `undo` return the feed to its present state, if an iteration does not count."""
        undo.callback(setattr, self, "_latest", self._latest)

    def _start_torchs_iterator(
        self,
        loader: Any,
        start: Position,
        states: Mapping[str, Any],
        needs_own_workers: bool,
        **replaced: Any,
    ) -> Iterator[Any]:
        """Start torch's own iterator, as if the loader had the attributes in `replaced`."""
        settings = self._settings
        if settings.seeds_workers:
            loader.generator.manual_seed(settings.own_seed(start.epoch))
        signals = tuple(settings.defaults.warning_signals) if loader.num_workers else ()
        replaced["worker_init_fn"] = functools.partial(
            init_worker,
            signals=signals,
            users_init=loader.worker_init_fn,
            first=start.sources.get("last", -1) + 1,
            states=states,
            poses_as_only_one=settings.shard == "items",
        )
        # Workers learn where to resume as they start, so persistent ones cannot be used then.
        if needs_own_workers or "last" in start.sources or _carries_state(loader):
            replaced["persistent_workers"] = False
        with signals_blocked(signals):
            iterator: Iterator[Any] = loader._start_with(**replaced)
        if END_SIGNAL:
            loader_private.redirect_termination(iterator, END_SIGNAL)
        return iterator


def count_batches(loader: Any, items: int) -> int:
    """How many batches the loader makes of this many items."""
    size = int(loader.batch_size or 1)
    return items // size if loader.drop_last else -(-items // size)


def states_to_carry(loader: Any, position: Position) -> dict[str, Any]:
    """The state of each worker at `position`, if the next iteration's workers must start there."""
    keys = map(worker_key, range(loader.num_workers) if _carries_state(loader) else ())
    return {key: position.sources[key] for key in keys if key in position.sources}


def _carries_state(loader: Any) -> bool:
    """Whether the dataset has a state that the user expects workers to keep between iterations."""
    keeps_state = is_stateful(loader.dataset) and not datasets_private.is_stream(loader.dataset)
    return bool(loader.persistent_workers and keeps_state)
