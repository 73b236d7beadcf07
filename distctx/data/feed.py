"""What a loader needs of its dataset, whether that has indices or is a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from distctx._adapters import loader_private
from distctx._adapters.loader_private import PlannedLoader
from distctx._internal import random_state
from distctx.collectives.group import Group
from distctx.data import worker_signals
from distctx.data.defaults import DataDefaults
from distctx.data.position import Position
from distctx.data.workers import WorkerStart


@attrs.define
class Settings:
    """The arguments of `ctx.loader` that are not the `DataLoader`'s own.

    Attributes:
        seed: A restored state replaces it.
        seeds_workers: False if the user has given a `generator`, and so wants torch's seeding.
    """

    group: Group
    defaults: DataDefaults
    train: bool
    shard: bool | str
    seed: int
    seeds_workers: bool

    def own_seed(self, epoch: int, *more: int) -> int:
        """A seed by the rank in this context, so tensor-parallel peers draw the same noise."""
        return random_state.derive_seed(self.seed, epoch, self.group.rank, *more)


class Feed(ABC):
    """Produces the batches of one pass, each as itself or as a `Delivery`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers_were_resumed = False

    @abstractmethod
    def start(self, loader: Any, start: Position, site: str) -> tuple[Iterator[Any], int | None]:
        """The batches from `start`, and their number if it is known. `site` names the loader."""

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
    def why_inexact(self, loader: Any, in_a_pass: bool) -> str | None:
        """Why a run that is saved now would resume with other samples, if it would."""

    def _start_torchs_iterator(
        self, loader: PlannedLoader, start: Position, states: Mapping[str, Any], **replaced: Any
    ) -> Iterator[Any]:
        settings = self._settings
        if settings.seeds_workers:
            assert loader.generator
            loader.generator.manual_seed(settings.own_seed(start.epoch))
        signals = tuple(settings.defaults.warning_signals) if loader.num_workers else ()
        first = _first_worker(start, loader.num_workers)
        replaced["worker_init_fn"] = WorkerStart(signals, loader.worker_init_fn, first, states)
        # Workers learn where to resume as they start, so persistent ones cannot serve.
        resumes = "last" in start.own
        new_workers, self._workers_were_resumed = resumes or self._workers_were_resumed, resumes
        with worker_signals.blocked(signals):
            iterator = loader._start_with(new_workers, **replaced)
        if worker_signals.END:
            loader_private.redirect_termination(iterator, worker_signals.END)
        return iterator


def _first_worker(start: Position, workers: int) -> int:
    """The worker whose turn it is."""
    return int(start.own.get("last", -1) + 1) % max(workers, 1)
