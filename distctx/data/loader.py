"""A DataLoader that shards, reshuffles and resumes."""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import attrs
import torch
from torch.utils.data import IterableDataset

from distctx._adapters import datasets_private, loader_private
from distctx._internal import frames, random_state
from distctx._internal.read_ahead import when_handed_out
from distctx._internal.stateful import Stateful
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.data import uneven
from distctx.data.defaults import DataDefaults
from distctx.data.epochs import Epochs, Pass
from distctx.data.feed import Feed, Settings
from distctx.data.indexed_feed import Fetches, IndexedFeed
from distctx.data.position import Position, Reading, Tracker
from distctx.data.reader import is_stateful
from distctx.data.sampler import ShardSampler, Tail
from distctx.data.stream_feed import StreamFeed
from distctx.data.workers import Delivery
from distctx.errors import CheckpointError, UsageError


class Loader(loader_private.PlannedLoader):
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
        shard: bool | str,
        options: dict[str, Any],
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        given = options.get("sampler") is not None or options.get("batch_sampler") is not None
        shuffle = options.pop("shuffle", None)
        _check_arguments(shard, shuffle, given, self._is_stream)
        shard = shard if shard == "sampler" else bool(shard)
        seeds_workers = options.get("generator") is None
        self._settings = Settings(
            group, defaults, train, shard, defaults.seed_or(seed), seeds_workers
        )
        if not self._is_stream and not given:
            tail: Tail = "drop" if options.get("drop_last") else "pad"
            options["sampler"] = ShardSampler(
                group,
                dataset,
                train if shuffle is None else shuffle,
                self._settings.seed,
                tail if train or not shard else "exact",
                bool(shard),
            )
        if seeds_workers:  # else every pass would draw from torch's global generator
            options["generator"] = torch.Generator()
        self._group, self._fetches = group, Fetches()
        super().__init__(dataset, batch_size=batch_size, **options)

        self._ours = self.sampler if isinstance(self.sampler, ShardSampler) else None
        self._feed: Feed = StreamFeed(self._settings)
        if not self._is_stream:
            gives_batches = options.get("batch_sampler") is not None
            sampler = self.batch_sampler if gives_batches else self.sampler
            self._feed = IndexedFeed(self._settings, self._fetches, sampler, gives_batches)
        sharded = bool(shard) and group.size > 1
        self._epochs = self._ours.epochs if self._ours else Epochs(group, sharded, None)
        self._tracker = Tracker(self._epochs)
        self._in_lockstep = self._is_stream and train and bool(shard)
        self._may_be_uneven = group.size > 1 and not (self._samples_a_step or self._in_lockstep)
        self._order_is_unknown = given and not (self._ours or self._parts_with_epochs())
        #: The user's sampler's or dataset's epoch when last seen, to notice their own `set_epoch`.
        self._last_users_epoch = self._users_epoch()
        #: Inside `epochs`, the most batches that a pass may have.
        self._limit: int | None = None
        self._warned_of_inexact = False
        #: Under `forever`, a rank with fewer batches gets to the next epoch before the others.
        self._has_own_epoch = False

    def __len__(self) -> int:
        length = self._feed.length(self)
        return length if self._limit is None else min(length, self._limit)

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._epochs.next

    @property
    def position(self) -> int:
        """How many batches of this epoch have been consumed, as a progress bar's starting point."""
        return self._tracker.consumed

    def epochs(self, n: int, batches: int | None = None) -> Iterator[int]:
        """Yield the epochs below `n`, from the one that was restored. Iterate the loader inside.

        The epoch moves only when the body of this loop ends, so a peek or a second pass changes
        nothing. A save during a pass resumes in that pass, even after its last batch, so the code
        that closes the epoch still runs. A save after the pass resumes at the next epoch, and so
        belongs last in the body.

        Args:
            n: The number of epochs in the whole run.
            batches: End each pass after this many batches.
        """
        _check_count("n", n, least=0)
        if batches is not None:
            _check_count("batches", batches, least=1)
        return self._count_epochs(n, batches)

    def forever(self) -> Iterator[Any]:
        """Yield the batches of one epoch after another, for a loop that counts steps."""
        tracker = self._tracker
        tracker.hold_epoch()
        self._has_own_epoch = self._may_be_uneven
        try:
            start = tracker.position()
            while True:
                generation, was_empty = tracker.generation, True
                for batch in self._pass_of_forever(start):
                    was_empty = False
                    yield batch
                    if tracker.generation != generation:  # a checkpoint was restored
                        start = tracker.position()
                        break
                else:
                    if was_empty and not start.batches:
                        raise UsageError(
                            "loader.forever() would never yield: a whole pass had no batch. Give "
                            "it more data, or a smaller batch_size."
                        )
                    start = Position(start.epoch + 1, peeks=0)
        finally:
            tracker.release_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass has the next epoch's.

        Args:
            epoch: A whole number from 0. Naming a restored epoch keeps the place in it.
        """
        if not (self._tracker.is_explicit and epoch == self.epoch):
            self._tracker.move_to(epoch)
        self._last_users_epoch = self._users_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Where the next batch is, counting batches consumed and not those prefetched."""
        position = self._tracker.position()
        self._tracker.note_save()
        own = {**position.own, **self._feed.lasting_state(self, position.batches > 0)}
        if self._has_own_epoch:
            own["place"] = (position.epoch, position.batches)
        return {
            **attrs.asdict(position, filter=lambda field, _: field.name != "own"),
            "seed": self._ours.seed if self._ours else self._settings.seed,
            "skips_closing_code": self._tracker.skips_closing_code,
            "workers": self.num_workers,
            "ranks": {self._group.rank: own},
            **self._layout(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: It stopped in mid-epoch, and the data is now split up differently.
        """
        self._check(state)
        self._settings.seed = state["seed"]
        if self._ours:
            self._ours.seed = state["seed"]
        same_readers = (state["world_size"], state.get("workers")) == (
            self._group.size,
            self.num_workers,
        )
        own = dict(state["ranks"].get(self._group.rank, {})) if same_readers else {}
        self._feed.load_lasting_state(self, own)
        self._has_own_epoch = "place" in own
        epoch, batches = own.pop("place", (state["epoch"], state["batches"]))
        own = {key: value for key, value in own.items() if key not in ("dataset", "ending")}
        place = Position(
            epoch,
            batches,
            state["samples"],
            state.get("passes", 0),
            state.get("peeks"),
            own,
        )
        self._tracker.move_to(place.epoch, place)
        self._feed.go_to(self, place)  # in case the rest of this pass is never asked for
        self._last_users_epoch = self._users_epoch()
        if state.get("skips_closing_code"):
            frames.warn(
                f"the loader was saved at the last batch of epoch {place.epoch - 1}, and resumes "
                "at the next, so any code that closes an epoch is skipped once. To have it run, "
                "write the loop as `for epoch in loader.epochs(n):`."
            )
        if (
            place.batches
            and self._order_is_unknown
            and self._feed.why_inexact(self, in_a_pass=True)
        ):
            frames.warn(
                "resuming in mid-epoch with a sampler that has no set_epoch. If it shuffles, the "
                "rest of this epoch has a new order, in which samples may repeat or be missed."
            )

    def __distctx_stateful__(self) -> Stateful:
        return Stateful("loader", self._state_of_all_ranks, self._check, self.load_state_dict)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._pass_in_epochs() if self._tracker.is_explicit else self._plain_pass()

    # Saving

    def _state_of_all_ranks(self) -> dict[str, Any]:
        """A checkpoint keeps only the leader's, so that must hold every rank's own part."""
        state = self.state_dict()
        reason = self._feed.why_inexact(self, state["batches"] > 0)
        if reason and not self._warned_of_inexact:
            self._warned_of_inexact = True
            frames.warn(
                f"a run that resumes from this save may repeat or miss samples, because {reason}."
            )
        if self._ours is None or self._has_own_epoch or hasattr(self.dataset, "state_dict"):
            call = Call(self._group, "saving a loader", patient=True)
            for part in gather_objects(call, state["ranks"]):
                state["ranks"].update(part)
        return state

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
            "items": None if self._is_stream else len(self.dataset),  # type: ignore[arg-type]
            "in_turns": bool(self._samples_a_step),
            "world_size": self._group.size,
            "batch_size": self.batch_size,
            "stream_workers": self.num_workers if self._is_stream else None,
        }

    @property
    def _samples_a_step(self) -> int:
        """Samples in one batch of every rank; 0 unless the ranks take turns in one shared order."""
        if self._ours is None or self._ours.tail == "exact":
            return 0
        return (self.batch_size or 1) * self._ours.num_replicas

    # The three kinds of loop

    def _count_epochs(self, n: int, batches: int | None) -> Iterator[int]:
        tracker = self._tracker
        tracker.hold_epoch()
        self._limit = batches
        try:
            while self.epoch < n:
                generation = tracker.generation
                yield self.epoch
                if tracker.generation == generation:  # else a checkpoint was restored
                    if self.epoch + 1 < n:
                        tracker.warn_if_saved_after_break()
                    tracker.move_to(self.epoch + 1, Position())
        finally:
            self._limit = None
            tracker.release_epoch()

    def _pass_in_epochs(self) -> Iterator[Any]:
        tracker = self._tracker
        tracker.end_open_peek()
        nested = tracker.is_inside_a_pass
        with self._epochs.passing() as this:
            if nested or this.guarded:
                with tracker.not_following():
                    yield from self._read(self._reading(Position(this.epoch), this))
                return
            start = tracker.next_explicit_start()
            reading = self._reading(start or Position(this.epoch), this)
            reading.undo = self._keep_users_state()
            tracker.begin(reading)
            batches = self._read(reading) if start else iter(())
            try:
                # The random state that was restored already has the draws of earlier peeks.
                with random_state.preserved() if tracker.expects_a_peek else nullcontext():
                    first = list(itertools.islice(batches, 1))
                if not first and tracker.expects_a_peek:
                    this.continued = False
                    yield from self._peek_again(reading)
                    return
                reading.ran_out |= start is None
                yield from first
                yield from batches
            finally:
                when_handed_out(functools.partial(tracker.end_explicit, reading))

    def _peek_again(self, reading: Reading) -> Iterator[Any]:
        """The resumed pass is empty, but the run that was saved had peeked at a batch here."""
        reading.ran_out = False
        fresh = self._reading(Position(reading.start.epoch), reading.this)
        with random_state.preserved():
            first = list(itertools.islice(self._read(fresh), 1))
        yield from first
        raise UsageError(
            "the run that was saved peeked at a batch before this epoch's pass, and this one does "
            "not. Peek in every epoch or in none, or before the loop over loader.epochs()."
        )

    def _pass_of_forever(self, start: Position) -> Iterator[Any]:
        tracker = self._tracker
        with self._epochs.passing(start.epoch) as this:
            reading = self._reading(start, this)
            when_handed_out(functools.partial(tracker.follow_forever, reading))
            yield from self._read(reading)

    def _plain_pass(self) -> Iterator[Any]:
        tracker = self._tracker
        asked = self._users_epoch()
        if asked != self._last_users_epoch:  # set_epoch on the user's own sampler
            self.set_epoch(asked)
        with self._epochs.passing() as this:
            start, generation = tracker.start_of(this.epoch), tracker.generation
            reading = self._reading(attrs.evolve(start, peeks=None), this)
            tracker.begin(reading)
            try:
                yield from self._read(reading)
                if start.peeks is not None and start.batches and not reading.taken:
                    # `epochs` has yet to close this epoch, so this is a peek before that loop.
                    this.continued = reading.ran_out = False
                    yield from self._read(self._reading(Position(this.epoch), this))
            finally:
                when_handed_out(functools.partial(tracker.end_plain, reading, generation))

    def _reading(self, start: Position, this: Pass) -> Reading:
        return Reading(start, self._samples_a_step, this)

    def _read(self, reading: Reading) -> Iterator[Any]:
        """The batches of one pass, which `reading` counts."""
        start, this = reading.start, reading.this
        for part in self._parts_with_epochs():
            part.set_epoch(start.epoch)
        self._last_users_epoch = self._users_epoch()
        # A cycle through the feed's generators would keep a dropped loader's workers alive.
        stopwatch, proxy = self._group.state.progress.stopwatch, weakref.proxy(self)
        batches, reading.length = stopwatch.load(self._feed.start, proxy, start, self._epochs.site)
        if self._in_lockstep and not this.guarded:
            # An epoch's first batch needs no vote, so that one rank may peek.
            free = itertools.islice(batches, 0 if start.batches else 1)
            batches = itertools.chain(free, uneven.lockstep(self._group, batches))
        if self._limit is not None:
            batches = itertools.islice(batches, max(self._limit - start.batches, 0))

        communicator, take = self._group.communicator, reading.take
        identity = (self._epochs.site, self._group.state.progress.counts[communicator.channel])
        if self._may_be_uneven:
            communicator.passes.begin(identity)

        def end(ran_out: bool) -> None:
            if ran_out:
                reading.ran_out = this.continued = True
                if start.batches + reading.taken == self._limit:
                    self._feed.go_to(self, reading.position)  # back over what was prefetched
            if self._may_be_uneven:
                communicator.passes.end(identity, ran_out)

        run_out = functools.partial(end, ran_out=True)
        try:
            for batch in batches:
                if type(batch) is Delivery:
                    when_handed_out(functools.partial(reading.own.update, batch.own))
                    batch = batch.batch
                if not this.continued:
                    self._epochs.ignore_traffic_so_far(this)
                when_handed_out(take, run_out)
                yield batch
                if not this.continued:
                    self._epochs.go_on(this)
                    if not (this.guarded or self._tracker.is_explicit):
                        self._tracker.warn_if_saved_after_break()
        except BaseException:
            end(ran_out=False)
            raise
        this.continued = True
        when_handed_out(run_out)

    def _parts(self) -> list[Any]:
        """The dataset, and any samplers that the user has made."""
        batcher = self.batch_sampler
        parts = (self.sampler, batcher, getattr(batcher, "sampler", None), self.dataset)
        return list({id(part): part for part in parts if part is not self._ours}.values())

    def _parts_with_epochs(self) -> list[Any]:
        return [part for part in self._parts() if hasattr(part, "set_epoch")]

    def _keep_users_state(self) -> Callable[[], None]:
        """A function that puts the dataset and the samplers back as they are now."""
        parts = [p for p in self._parts() if is_stateful(p) and not datasets_private.is_stream(p)]
        states = [copy.deepcopy(part.state_dict()) for part in parts]

        def put_back() -> None:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

        return put_back

    def _users_epoch(self) -> Any:
        parts = self._parts_with_epochs()
        return next((part.epoch for part in parts if hasattr(part, "epoch")), None)

    def _plan(self, indices: Iterable[Any]) -> Iterable[Any]:
        self._fetches.every = indices
        return self._fetches


def _check_count(name: str, value: int, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"epochs got {name}={value!r}. Give a whole number from {least}.")


def _check_arguments(shard: Any, shuffle: Any, has_sampler: bool, is_stream: bool) -> None:
    if shuffle and (has_sampler or is_stream):
        raise UsageError("shuffle=True needs the loader's own sampler. Shuffle in yours instead.")
    if isinstance(shard, str) and shard != "sampler":
        raise UsageError(f"shard={shard!r} is unknown. Use True, False or 'sampler'.")
    if shard == "sampler" and not has_sampler:
        raise UsageError("shard='sampler' needs a sampler= or a batch_sampler= to share out.")
