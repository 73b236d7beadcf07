"""A DataLoader that shards, reshuffles and resumes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils.data import BatchSampler, IterableDataset

from distctx._internal import frames, torch_private
from distctx._internal.stateful import Stateful
from distctx.collectives.group import Group
from distctx.data import streams, workers
from distctx.data.defaults import DataDefaults
from distctx.data.epochs import Epochs
from distctx.data.sampler import ShardSampler, Tail
from distctx.errors import CheckpointError, UsageError


@attrs.frozen
class _Position:
    """Where the next batch is."""

    epoch: int = 0
    #: Batches consumed by this rank.
    batches: int = 0
    #: Samples consumed by all ranks. Lets a run resume at another world size; 0 with a user's
    #: sampler.
    samples: int = 0


@attrs.define
class _Reading:
    """How far a pass has come. `length` is how many batches it has in all, if that is known."""

    start: _Position
    length: int | None
    taken: int = 0


@attrs.define
class _Fetches:
    """The indices of the pass that is starting. A persistent iterator reads this anew each pass."""

    every: Any = None
    remaining: Iterable[Any] | None = None

    def __len__(self) -> int:
        return len(self.every)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.every if self.remaining is None else self.remaining)


class Loader(torch_private.PlannedLoader):
    """A `DataLoader` that shards, reshuffles each epoch, and can resume. `ctx.loader` makes one.

    Its methods communicate nothing, so one rank may call them alone.
    """

    def __init__(
        self,
        group: Group,
        defaults: DataDefaults,
        dataset: Any,
        train: bool,
        batch_size: int | None,
        seed: int | None,
        shard: bool,
        options: dict[str, Any],
    ) -> None:
        self._group, self._fetches = group, _Fetches()
        self._defaults, self._seed = defaults, defaults.seed_or(seed)
        self._source = dataset
        self._is_stream = isinstance(dataset, IterableDataset)
        self._in_lockstep = self._is_stream and train and shard
        shuffle = options.pop("shuffle", None)
        given = options.get("sampler") is not None or options.get("batch_sampler") is not None
        if shuffle and (given or self._is_stream):
            raise UsageError(
                "shuffle=True needs the loader's own sampler. Shuffle in yours instead."
            )
        if self._is_stream and shard:
            dataset = streams.ShardedStream(dataset, group.rank, group.size)
        elif not self._is_stream and not given:
            tail: Tail = "drop" if options.get("drop_last") else "pad"
            shuffle = train if shuffle is None else shuffle
            options["sampler"] = ShardSampler(
                group, dataset, shuffle, self._seed, tail if train or not shard else "exact", shard
            )
        self._seeds_workers = options.get("generator") is None
        if self._seeds_workers:  # else every pass would draw from torch's global generator
            options["generator"] = torch.Generator()
        self._users_worker_start = options.get("worker_init_fn")
        super().__init__(dataset, batch_size=batch_size, **options)

        self._ours = self.sampler if isinstance(self.sampler, ShardSampler) else None
        sharded = shard and group.size > 1
        self._epochs = self._ours.epochs if self._ours else Epochs(group, sharded, None)
        self._order_is_unknown = given and not (self._ours or self._users_parts())
        self._told = self._users_epoch()
        self._resume = _Position()
        #: The latest pass that was more than a peek.
        self._latest: _Reading | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next: `range(loader.epoch, epochs)`."""
        return self._epochs.next

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass has the next epoch's.

        Args:
            epoch: A whole number from 0. Naming a restored epoch keeps the place in it.
        """
        self._epochs.set(epoch)
        self._latest, self._told = None, self._users_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Where the next batch is, counting batches consumed and not those prefetched."""
        position = self._start_of(self.epoch)
        latest = self._latest
        if latest and self.epoch in (latest.start.epoch, latest.start.epoch + 1):
            start = latest.start
            samples = start.samples + latest.taken * self._samples_a_step
            position = _Position(start.epoch, start.batches + latest.taken, samples)
            if latest.taken == latest.length:
                position = _Position(start.epoch + 1)
        seed = self._ours.seed if self._ours else self._seed
        return {**attrs.asdict(position), "seed": seed, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: It stopped in mid-epoch, and the data is now split up differently.
        """
        self._check(state)
        self._resume = _Position(state["epoch"], state["batches"], state["samples"])
        self._seed = state["seed"]
        if self._ours:
            self._ours.seed = self._seed
        self.set_epoch(state["epoch"])
        if state["batches"] and self._order_is_unknown:
            frames.warn(
                "resuming in mid-epoch with a sampler that has no set_epoch. If it shuffles, the "
                "rest of this epoch has a new order, in which samples may repeat or be missed.",
            )

    def __distctx_stateful__(self) -> Stateful:
        return Stateful("loader", self.state_dict, self._check, self.load_state_dict)

    def _check(self, state: Mapping[str, Any]) -> None:
        layout = self._layout()
        matters = ["items", "in_turns"] if self._samples_a_step else list(layout)
        for key in matters if state["batches"] else ():
            if state[key] != layout[key]:
                raise CheckpointError(
                    f"the loader stopped in mid-epoch with {key}={state[key]}, and now has "
                    f"{key}={layout[key]}, so the samples already seen are unknown. Resume as "
                    "it was saved, or leave the loader out of the state to start an epoch"
                )

    def _layout(self) -> dict[str, Any]:
        return {
            "items": None if self._is_stream else len(self._source),
            "in_turns": bool(self._samples_a_step),
            "world_size": self._group.size,
            "batch_size": self.batch_size,
            "stream_workers": self.num_workers if self._is_stream else None,
        }

    @property
    def _samples_a_step(self) -> int:
        if self._ours is None or self._ours.tail == "exact":
            return 0
        return (self.batch_size or 1) * self._ours.num_replicas

    def _start_of(self, epoch: int) -> _Position:
        return self._resume if self._resume.epoch == epoch else _Position(epoch)

    def _users_parts(self) -> list[Any]:
        batcher = self.batch_sampler
        parts = (self.sampler, batcher, getattr(batcher, "sampler", None), self._source)
        unique = {id(part): part for part in parts if part is not self._ours}
        return [part for part in unique.values() if hasattr(part, "set_epoch")]

    def _users_epoch(self) -> Any:
        parts = self._users_parts()
        return next((part.epoch for part in parts if hasattr(part, "epoch")), None)

    def _plan(self, indices: Iterable[Any]) -> Iterable[Any]:
        self._fetches.every = indices
        return self._fetches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if (asked := self._users_epoch()) != self._told:  # set_epoch on the user's own sampler
            self.set_epoch(asked)
        with self._epochs.passing() as this:
            start, before = self._start_of(this.epoch), self._latest
            for part in self._users_parts():
                part.set_epoch(this.epoch)
            self._told = self._users_epoch()
            length = self._choose_fetches(start)
            self._latest = latest = _Reading(start, length)
            try:
                batches = self._start(start)
                if self._in_lockstep and not this.guarded:
                    # An epoch's first batch needs no vote, so that one rank may peek.
                    free = itertools.islice(batches, 0 if start.batches else 1)
                    batches = itertools.chain(free, streams.lockstep(self._group, batches))
                for batch in batches:
                    latest.taken += 1
                    yield batch
                    if not this.continued:
                        self._epochs.go_on(this)
                this.continued = True
                self._latest = before if this.guarded else None
            finally:
                if self._epochs.counts(this):
                    self._resume = _Position()
                elif self._latest is latest:
                    self._latest = before

    def _choose_fetches(self, start: _Position) -> int | None:
        """Plan the pass, skipping what was consumed without loading it. Returns its length."""
        if self._is_stream:
            return None
        fetches: Any = self.sampler if self.batch_sampler is None else self.batch_sampler
        skip = 0 if self._samples_a_step else start.batches
        if self._ours:
            fetches = _Fetches(
                self._ours.positions(start.samples),
                self._ours.indices(start.epoch, start.samples),
            )
            if self.batch_size is not None:
                fetches = BatchSampler(fetches, self.batch_size, self.drop_last)
        try:
            length = len(fetches) - skip
        except TypeError:
            length = None
        fetches = itertools.islice(fetches, skip, None)
        if self.num_workers and self._seeds_workers:
            stem = (self._seed, start.epoch, self._group.state.rank)
            fetches = (
                workers.Seeded(workers.derive_seed(*stem, number), indices)
                for number, indices in enumerate(fetches, start.batches)
            )
        self._fetches.remaining = fetches
        return length

    def _start(self, start: _Position) -> Iterator[Any]:
        if self._seeds_workers:
            assert self.generator
            stem = (self._seed, start.epoch, self._group.state.rank)
            self.generator.manual_seed(workers.derive_seed(*stem))
        signals = self._defaults.warning_signals if self.num_workers else ()
        self.worker_init_fn = workers.WorkerStart(tuple(signals), self._users_worker_start)
        with workers.signals_blocked(signals):
            batches = super().__iter__()
        return itertools.islice(batches, start.batches if self._is_stream else 0, None)
