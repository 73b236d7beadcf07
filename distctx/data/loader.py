"""A DataLoader that shards, reshuffles and resumes."""

from __future__ import annotations

import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import attrs
import torch
from torch.utils.data import IterableDataset

from distctx._adapters import datasets_private, loader_private
from distctx._internal import frames, observer, random_state
from distctx._internal.stateful import Stateful
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.data import global_batches, stream_feed
from distctx.data.agreement import Agreement, lockstep
from distctx.data.cursor import Cursor, Turn, announce, when_handed_out
from distctx.data.feed import Feed, Settings
from distctx.data.global_batches import GlobalBatches, GlobalFeed
from distctx.data.indexed_feed import Fetches, IndexedFeed, runs_left
from distctx.data.position import (
    Pass,
    Place,
    Position,
    Role,
    check_place,
    read_place,
    shuffle_seed,
    write_place,
)
from distctx.data.reader import is_stateful
from distctx.data.sampler import DataDefaults, ShardSampler, Tail
from distctx.data.stream_feed import StreamFeed
from distctx.data.workers import Delivery
from distctx.errors import UsageError


class Loader(loader_private.PlannedLoader):
    """A `DataLoader` that shards, reshuffles each epoch, and can resume. `ctx.loader` makes one.

    Its methods communicate nothing, so one rank may call them alone.

    Attributes:
        is_filler: With `global_batch_size`, whether the latest batch only repeats one of another
            rank, because the update had none left for this rank. It has weight 0 in the update, so
            leave it out of your own metrics.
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
        tail: Tail | None,
        global_batch_size: int | None,
        options: dict[str, Any],
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        given = options.get("sampler") is not None or options.get("batch_sampler") is not None
        shuffle = options.pop("shuffle", None)
        _check_arguments(shard, shuffle, given, self._is_stream)
        _check_tail(tail, train, given)
        shard = shard if isinstance(shard, str) else bool(shard)
        if global_batch_size is not None:
            conflicts = {
                "train=False": not train,
                "an IterableDataset": self._is_stream,
                "a sampler of your own": given,
                "shard=False": not shard,
                "tail='pad'": tail == "pad",
                "in_order=False": not options.get("in_order", True),
            }
            global_batches.check_arguments(global_batch_size, batch_size, group.size, conflicts)
        seeds_workers, seed = options.get("generator") is None, defaults.seed_or(seed)
        if not self._is_stream and not given:
            tail = tail or ("drop" if options.get("drop_last") else "pad")
            shuffle = train if shuffle is None else shuffle
            options["sampler"] = ShardSampler(
                group, dataset, shuffle, seed, tail if train or not shard else "exact", bool(shard)
            )
        if seeds_workers:  # else every pass would draw from torch's global generator
            options["generator"] = torch.Generator()
        self._group, self._fetches = group, Fetches()
        super().__init__(dataset, batch_size=batch_size, **options)

        ours = self._ours = self.sampler if isinstance(self.sampler, ShardSampler) else None
        self._cursor = Cursor() if ours is None else ours.cursor
        self._cursor.is_for_training = train
        if not given or shard == "sampler":  # a sampler of the user's is this rank's already
            self._cursor.shared_among = group.members if train and shard else ()
        group.state.progress.update_listeners.add(self._cursor)
        tail = (tail or ("pad" if train and shard else None)) if self._is_stream else None
        agreement = Agreement(group) if ours is None else ours.agreement
        self._settings = Settings(
            group, defaults, train, shard, tail, seed, seeds_workers, agreement
        )
        self._feed: Feed
        self._global: GlobalBatches | None = None
        self.is_filler = False
        if self._is_stream:
            self._feed = StreamFeed(self._settings, dataset)
        elif global_batch_size and ours is not None and batch_size:
            self._global = GlobalBatches(ours, global_batch_size, batch_size)
            self._feed = GlobalFeed(self._settings, self._fetches, self._global)
        else:
            gives_batches = options.get("batch_sampler") is not None
            sampler = self.batch_sampler if gives_batches else self.sampler
            self._feed = IndexedFeed(self._settings, self._fetches, sampler, gives_batches)
        is_even = bool(tail) if ours is None else not ours.is_uneven
        self._may_be_uneven = group.size > 1 and not is_even
        #: The user's sampler's or dataset's epoch when last seen, to notice their own `set_epoch`.
        self._last_users_epoch = self._users_epoch()
        #: Inside `epochs`, its `batches`.
        self._batches_an_epoch: int | None = None
        #: How many passes are reading just now. Persistent workers can serve only one.
        self._readers = 0
        #: Under `forever`, a rank with fewer batches gets to the next epoch before the others.
        self._has_own_epoch = False
        observer.current.made_loader(self, train)

    @property
    def global_batch_size(self) -> int | None:
        """The number of samples in each update on all ranks together, if that was given."""
        return self._global.size if self._global else None

    @property
    def _limit(self) -> int | None:
        """The most batches that a pass may have."""
        limits = list(filter(None, (self._batches_an_epoch, observer.current.limit(self))))
        return min(limits) * (self._global.window if self._global else 1) if limits else None

    def __len__(self) -> int:
        length = self._feed.length(self)
        return length if self._limit is None else min(length, self._limit)

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch have been consumed, as a progress bar's starting point."""
        return self._cursor.consumed

    def epochs(self, n: int, batches: int | None = None) -> Iterator[int]:
        """Yield the epochs below `n`, from the one that was restored. Iterate the loader inside.

        The epoch moves only when the body of this loop ends, so a peek or a second pass changes
        nothing. A save during a pass resumes in that pass, even after its last batch, so the code
        that closes the epoch still runs. A save after the pass resumes at the next epoch, and so
        belongs last in the body.

        Args:
            n: The number of epochs in the whole run.
            batches: End each pass after this many batches. With `global_batch_size`, that is global
                batches, and so updates.
        """
        _check_count("n", n, least=0)
        if batches is not None:
            _check_count("batches", batches, least=1)
        return self._count_epochs(n, batches)

    def forever(self) -> Iterator[Any]:
        """Yield the batches of one epoch after another, for a loop that counts steps."""
        cursor = self._cursor
        cursor.set_explicit(True)
        self._has_own_epoch = self._may_be_uneven
        try:
            start = cursor.position()
            while True:
                generation, was_empty = cursor.generation, True
                for batch in self._pass_of_forever(start):
                    was_empty = False
                    yield batch
                    if cursor.generation != generation:  # a checkpoint was restored
                        start = cursor.position()
                        break
                else:
                    if was_empty and not start.batches:
                        raise UsageError(
                            "loader.forever() would never yield: a whole pass had no batch. Give "
                            "it more data, or a smaller batch_size."
                        )
                    start = Position(start.epoch + 1, earlier=())
        finally:
            cursor.set_explicit(False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass has the next epoch's.

        Args:
            epoch: A whole number from 0. Naming a restored epoch keeps the place in it.
        """
        self._cursor.set_epoch(epoch)
        self._last_users_epoch = self._users_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Where the next batch is, counting batches consumed and not those prefetched.

        A batch that the loop has taken for an update which is still to come is not consumed yet.
        """
        cursor = self._cursor
        position = cursor.position_to_resume()
        cursor.note_save()
        lasting = self._feed.lasting_state(self, position.batches > 0)
        if position.batches and self._ours is not None and self._ours.tail == "exact":
            lasting["left"] = (position.batches, runs_left(self, self._ours, position))
        place = Place(position, lasting, cursor.trains, cursor.opening, self._has_own_epoch)
        seed = self._settings.seed if self._ours is None else self._ours.seed
        return {**write_place(place, self._group.rank), "seed": seed, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: It stopped in mid-epoch, and the data is now split up differently.
        """
        self._check(state)
        self._settings.seed = state["seed"]
        if self._ours is not None:
            self._ours.seed = state["seed"]
        place = read_place(state, self._group.rank, self._layout())
        if batches := self._global:  # each rank has had another number of them at another size
            count = batches.count() - batches.count(place.position.samples)
            place = place._replace(position=attrs.evolve(place.position, batches=count))
        self._has_own_epoch = place.has_own_epoch
        self._feed.load_lasting_state(self, place.lasting)
        self._cursor.restore(place.position, place.trains, place.opening)
        self._feed.go_to(self, place.position)  # in case the rest of this pass is never asked for
        self._last_users_epoch = self._users_epoch()

    def __distctx_stateful__(self) -> Stateful:
        return Stateful("loader", self._state_of_all_ranks, self._check, self.load_state_dict)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._group.blocking_guard():
            yield from self._pass_in_a_guard()
            return
        cursor = self._cursor
        if not cursor.is_explicit and (asked := self._users_epoch()) != self._last_users_epoch:
            self.set_epoch(asked)  # the user has called that on their own sampler
        this = cursor.begin()
        this.undo += [self._feed.remember(), self._remember_parts()]
        try:
            # The random state that was restored has the draws of a repeated pass already.
            with random_state.preserved() if this.role is Role.REPEATED_READ else nullcontext():
                yield from self._read(this)
            self._last_users_epoch = self._users_epoch()  # a sampler of ours has moved by itself
        finally:
            when_handed_out(functools.partial(self._end, this))

    # Saving

    def _state_of_all_ranks(self) -> dict[str, Any]:
        """A checkpoint keeps only the leader's, so that must hold every rank's own part."""
        state = self.state_dict()
        if state["batches"] and self.num_workers > 1 and not getattr(self, "in_order", True):
            frames.warn(
                "a run that resumes from this save may repeat or miss samples, because "
                "in_order=False leaves unknown which batches were consumed."
            )
        call = Call(self._group, "saving a loader", patient=True)
        for part in gather_objects(call, state["ranks"]):
            state["ranks"].update(part)
        return state

    def _check(self, state: Mapping[str, Any]) -> None:
        check_place(state, self._layout())

    def _layout(self) -> dict[str, Any]:
        """What decides which samples a number of batches stands for."""
        dataset, is_stream = self.dataset, self._is_stream
        return {
            "items": None if is_stream else len(dataset),  # type: ignore[arg-type]
            "in_turns": bool(self._samples_a_step),
            "is_exact": self._ours is not None and self._ours.tail == "exact",
            "world_size": self._group.size,
            "batch_size": self.batch_size,
            "workers": self.num_workers,
            "stream_workers": self.num_workers if is_stream else None,
            "shuffle_seed": shuffle_seed(dataset) if self._settings.shard else None,
        }

    @property
    def _samples_a_step(self) -> int:
        """Samples in one batch of every rank; 0 unless the ranks take turns in one shared order."""
        if self._ours is None or self._ours.tail == "exact":
            return 0
        return (self.batch_size or 1) * self._ours.num_replicas

    # Passes

    def _count_epochs(self, n: int, batches: int | None) -> Iterator[int]:
        cursor = self._cursor
        cursor.set_explicit(True)
        self._batches_an_epoch = batches
        try:
            while self.epoch < n:
                generation = cursor.generation
                yield self.epoch
                if cursor.generation == generation:  # else a checkpoint was restored
                    cursor.next_epoch()
        finally:
            self._batches_an_epoch = None
            cursor.set_explicit(False)

    def _pass_of_forever(self, start: Position) -> Iterator[Any]:
        this = Pass(start)
        when_handed_out(functools.partial(self._cursor.follow, this))
        yield from self._read(this, is_one_of_many=True)
        self._feed.end(self, this.position, ran_out=True)

    def _pass_in_a_guard(self) -> Iterator[Any]:
        """A pass that the other ranks do not make now, and that therefore moves nothing."""
        this = Pass(self._cursor.beginning(), undo=[self._feed.remember(), self._remember_parts()])
        try:
            for number, batch in enumerate(self._read(this)):
                if number == 1 and self._settings.shard and self._group.is_alone():
                    self._refuse_part_of_the_data()
                yield batch
        finally:
            this.take_back()

    def _refuse_part_of_the_data(self) -> None:
        advice = "Run the pass on every rank, or give this one data that is not split by rank."
        if self._feed.is_split_by_user(self):
            raise UsageError(
                "only one rank makes this pass, and its sampler or stream has been split among all "
                f"of them, so it would see a part of the data. {advice}"
            )
        if self._ours is None and not self._is_stream and self._settings.shard != "sampler":
            frames.warn(
                "only one rank makes this pass, with a sampler that is taken to be its share of "
                f"the data. If the sampler is for all of it, pass shard=False. {advice}"
            )

    def _end(self, this: Pass) -> None:
        if self._cursor.end(this) and this.role is not Role.DONE:
            is_whole = this.ran_out and this.position.batches != self._limit
            self._feed.end(self, this.position, is_whole)

    def _read(self, this: Pass, is_one_of_many: bool = False) -> Iterator[Any]:
        """Hand out the batches of one pass, and tell the cursor and the other ranks of them."""
        cursor, group = self._cursor, self._group
        step = self._samples_a_step
        this.count_samples = self._global.done_after if self._global else lambda n, k: n + k * step
        note_whole = self._announce(this)
        passes = group.communicator.passes
        number = group.state.progress.counts[group.communicator.channel]
        # When a thread that prefetches runs out says nothing of where the user's loop is.
        is_logged = self._may_be_uneven and threading.get_ident() == group.state.thread
        if is_logged:
            passes.begin(number, may_be_a_peek=True)

        def run_out() -> None:
            cursor.note_second_batch(this)
            this.ran_out = True
            if this.start.batches + this.taken == self._limit:
                self._feed.go_to(self, this.position)  # back over what was prefetched
            if is_logged:
                passes.end(number, ran_out=True)
            if not is_one_of_many and this.taken:
                note_whole()

        take = functools.partial(cursor.note_batch, this)
        self._readers += 1
        try:
            for count, batch in enumerate(observer.current.batches(self, self._batches(this))):
                if type(batch) is Delivery:
                    when_handed_out(functools.partial(this.sources.update, batch.sources))
                    batch = batch.batch
                if self._global:
                    turn = self._global.turn(this.start, count)
                    when_handed_out(functools.partial(self._note_turn, this, turn, announce(turn)))
                when_handed_out(take, run_out)
                yield batch
                if not count:
                    cursor.note_second_batch(this)
                if is_logged and not count:
                    passes.begin(number, may_be_a_peek=False)
        except BaseException:
            if is_logged:
                passes.end(number, ran_out=False)
            raise
        finally:
            self._readers -= 1
        when_handed_out(run_out)

    def _note_turn(self, this: Pass, turn: Turn, is_accumulated: bool) -> None:
        self.is_filler, this.needs_accumulate = turn.is_filler, not is_accumulated

    def _announce(self, this: Pass) -> Callable[[], None]:
        """Make this pass's claims. Returns what to call if it runs out."""
        settings, ours = self._settings, self._ours
        if ours is not None and ours.num_replicas > 1:
            cuts = f", {self.global_batch_size} in batches of {self.batch_size}"
            order = ours.describe(this.start.epoch) + (cuts if self._global else "")
            this.undo.append(settings.agreement.claim_order(order))
            return settings.agreement.begin_sharded_pass(f"a pass over {len(ours.dataset)} items")
        is_split = (
            self._is_stream or settings.shard == "sampler" or self._feed.is_split_by_user(self)
        )
        if settings.shard and is_split:
            return settings.agreement.begin_sharded_pass("a pass over a stream or sampler")
        return lambda: None

    def _batches(self, this: Pass) -> Iterator[Any]:
        """The batches of a pass, each as itself or as a `Delivery`."""
        if this.role is Role.DONE:
            return iter(())
        if not this.expects_a_peek or this.role is Role.REPEATED_READ:
            return self._start(this)
        # The random state that was restored has the draws of that peek already.
        with random_state.preserved():
            batches = self._start(this)
            first = list(itertools.islice(batches, 1))
            if not first and this.start.batches:
                this.role, this.start = Role.REPEATED_PEEK, Position(this.start.epoch)
                first = list(itertools.islice(self._start(this), 1))
        return itertools.chain(first, batches)

    def _start(self, this: Pass) -> Iterator[Any]:
        start, group = this.start, self._group
        for part in self._parts_with_epochs():
            part.set_epoch(start.epoch)
        self._last_users_epoch = self._users_epoch()
        # A cycle through the feed's generators would keep a dropped loader's workers alive.
        stopwatch, proxy = group.state.progress.stopwatch, weakref.proxy(self)
        is_aside = self._readers > 1 or group.is_alone()
        batches: Iterator[Any]
        batches, this.length = stopwatch.load(self._feed.start, proxy, start, is_aside)
        if self._settings.tail and not group.blocking_guard():
            batches = Loader._ending_together(proxy, batches, this)
        if self._limit is not None:
            batches = itertools.islice(batches, max(self._limit - start.batches, 0))
        return batches

    def _ending_together(self, batches: Iterator[Delivery], this: Pass) -> Iterator[Delivery]:
        """A training stream's batches, of which all ranks get equally many."""
        group, feed = self._group, self._feed
        assert isinstance(feed, StreamFeed)
        if not this.start.batches or this.expects_a_peek:  # no vote, so that one rank may peek
            first = list(itertools.islice(batches, 1))
            if not first and this.start.batches:
                return
            if not first and group.size > 1:
                first = [Delivery(batch, {}) for batch in feed.first_of_all(self, this.start.epoch)]
            yield from first
        if group.size == 1:
            yield from batches
        elif self._settings.tail == "drop":
            yield from lockstep(group, batches)
        else:
            yield from stream_feed.until_all_run_out(group, batches)

    # The user's dataset and samplers

    def _parts(self) -> list[Any]:
        """The dataset, and any samplers that the user has made."""
        batcher = self.batch_sampler
        parts = (self.sampler, batcher, getattr(batcher, "sampler", None), self.dataset)
        return list({id(part): part for part in parts if part is not self._ours}.values())

    def _parts_with_epochs(self) -> list[Any]:
        return [part for part in self._parts() if hasattr(part, "set_epoch")]

    def _remember_parts(self) -> Callable[[], None]:
        """A function that puts the dataset and the samplers back as they are now."""
        parts = [p for p in self._parts() if is_stateful(p) and not datasets_private.is_stream(p)]
        states = [copy.deepcopy(part.state_dict()) for part in parts]
        epoch, loader = self._users_epoch(), weakref.ref(self)

        def put_back() -> None:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            if epoch is not None and (alive := loader()) is not None:
                for part in alive._parts_with_epochs():
                    part.set_epoch(epoch)
                alive._last_users_epoch = alive._users_epoch()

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
    if isinstance(shard, str) and shard not in ("sampler", "items", "ranks"):
        raise UsageError(
            f"shard={shard!r} is unknown. Use True, False, 'sampler', 'items' or 'ranks'."
        )
    if shard in ("items", "ranks") and not is_stream:
        raise UsageError(f"shard={shard!r} is for an IterableDataset. Leave it out.")
    if shard == "sampler" and not has_sampler:
        raise UsageError("shard='sampler' needs a sampler= or a batch_sampler= to share out.")


def _check_tail(tail: Any, train: bool, has_sampler: bool) -> None:
    if tail not in (None, "pad", "drop"):
        raise UsageError(f"tail={tail!r} is unknown. Use 'pad' or 'drop'.")
    if tail and (has_sampler or not train):
        raise UsageError(
            "tail= says how a pass for training ends, and needs train=True and no sampler of your "
            "own. Leave it out."
        )
