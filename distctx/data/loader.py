"""A DataLoader that shards, reshuffles and resumes."""

from __future__ import annotations

import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import attrs
import torch
from torch.utils.data import IterableDataset

from distctx._adapters import datasets_private, loader_private
from distctx._internal import frames, observer, random_state
from distctx._internal.stateful import Stateful
from distctx.collectives.call import Call
from distctx.collectives.claims import IterationLog
from distctx.collectives.group import Group
from distctx.collectives.objects import fingerprint, gather_objects
from distctx.data import global_batches
from distctx.data.agreement import SAME_ORDER, Agreement
from distctx.data.cursor import Cursor, Turn, check_count, report_turn, when_handed_out
from distctx.data.feed import Feed, Settings
from distctx.data.global_batches import GlobalFeed
from distctx.data.indexed_feed import IndexedFeed, runs_left
from distctx.data.position import (
    Iteration,
    Position,
    Role,
    check_position,
    read_position,
    write_position,
)
from distctx.data.reader import is_stateful
from distctx.data.sampler import DataDefaults, ShardSampler, Tail
from distctx.data.stream_feed import StreamFeed
from distctx.data.workers import Delivery
from distctx.errors import UsageError


class Loader(loader_private.AdjustableLoader):
    """A `DataLoader` that shards, reshuffles each epoch, and can resume. `ctx.loader` makes one.

    Its methods do not communicate with other ranks, so one rank may call them alone.

    Attributes:
        is_filler: With `global_batch_size`, whether the latest batch only repeats a batch of
            another rank, because the update had none left for this rank. Such a batch has weight 0
            in the update, so leave it out of your own metrics.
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
        batch_sampler = options.get("batch_sampler")
        has_sampler = options.get("sampler") is not None or batch_sampler is not None
        shuffle = options.pop("shuffle", None)
        _check_arguments(train, shuffle, shard, tail, has_sampler, self._is_stream)
        shard = shard if isinstance(shard, str) else bool(shard)
        if global_batch_size is not None:
            conflicts = {
                "train=False": not train,
                "an IterableDataset": self._is_stream,
                "a sampler of your own": has_sampler,
                "shard=False": not shard,
                "tail='pad'": tail == "pad",
                "in_order=False": not options.get("in_order", True),
            }
            global_batches.check_arguments(global_batch_size, batch_size, group.size, conflicts)
        seeds_workers, seed = options.get("generator") is None, defaults.seed_or(seed)
        if not self._is_stream and not has_sampler:
            tail = tail or ("drop" if options.get("drop_last") else "pad")
            shuffle = train if shuffle is None else shuffle
            options["sampler"] = ShardSampler(
                group, dataset, shuffle, seed, tail if train or not shard else "exact", bool(shard)
            )
        if seeds_workers:  # otherwise every iteration would draw from torch's global generator
            options["generator"] = torch.Generator()
        self._group = group
        super().__init__(dataset, batch_size=batch_size, **options)

        ours = self._ours = self.sampler if isinstance(self.sampler, ShardSampler) else None
        self._cursor = Cursor() if ours is None else ours.cursor
        self._cursor.is_for_training = train
        if not has_sampler or shard == "sampler":  # otherwise the user has divided the data
            self._cursor.sharded_among = group.members if train and shard else ()
        group.state.progress.update_listeners.add(self._cursor)
        tail = (tail or ("pad" if train and shard else None)) if self._is_stream else None
        agreement = Agreement(group) if ours is None else ours.agreement
        settings = self._settings = Settings(
            group, defaults, train, shard, tail, seed, seeds_workers, agreement
        )
        self._feed: Feed
        self._global: GlobalFeed | None = None
        self.is_filler = False
        if self._is_stream:
            self._feed = StreamFeed(settings, dataset)
        elif global_batch_size and ours is not None and batch_size:
            self._feed = self._global = GlobalFeed(settings, ours, global_batch_size, batch_size)
        else:
            sampler = self.sampler if batch_sampler is None else batch_sampler
            self._feed = IndexedFeed(settings, sampler, getattr(batch_sampler, "sampler", None))
        is_even = bool(tail) if ours is None else not ours.is_uneven
        self._may_be_uneven = group.size > 1 and not is_even
        #: The last known epoch of the user's sampler or dataset, to notice a `set_epoch` on those.
        self._last_users_epoch = self._users_epoch()
        #: Inside `epochs`, its argument `batches`.
        self._batches_per_epoch: int | None = None
        #: How many iterations are open. Persistent workers can serve only one at a time.
        self._open_iterations = 0
        #: Under `forever`, a rank with fewer batches reaches the next epoch before the others.
        self._has_own_epoch = False
        observer.current.made_loader(self, train)

    @property
    def global_batch_size(self) -> int | None:
        """The number of samples in each update on all ranks together, or None if it is not set."""
        return self._global.size if self._global else None

    @property
    def _limit(self) -> int | None:
        """The most batches that an iteration may have."""
        limits = list(filter(None, (self._batches_per_epoch, observer.current.limit(self))))
        return min(limits) * (self._global.window if self._global else 1) if limits else None

    def __len__(self) -> int:
        length = self._feed.length(self)
        return length if self._limit is None else min(length, self._limit)

    @property
    def epoch(self) -> int:
        """The epoch of the running iteration, or of the next iteration if none is running."""
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch have been consumed. A progress bar can start from it."""
        return self._cursor.consumed

    def epochs(self, n: int, batches: int | None = None) -> Iterator[int]:
        """Yield the epoch numbers below `n`, starting from the epoch that was restored.

        Iterate over the loader inside this loop. The epoch advances only when the body of the loop
        ends, so you can read a single batch or iterate a second time without changing the order.

        If you save while iterating over the loader, the run resumes inside that iteration. This
        holds even after its last batch, so the code at the end of the epoch still runs. If you save
        after the iteration, the run resumes at the next epoch, so put such a save last in the body.

        Args:
            n: The number of epochs in the entire run, including those before a resume.
            batches: End each iteration after this many batches. With `global_batch_size`, this
                counts global batches, and therefore updates.
        """
        check_count("n", n, least=0)
        if batches is not None:
            check_count("batches", batches, least=1)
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
                iteration = Iteration(start)
                when_handed_out(functools.partial(cursor.follow, iteration))
                for batch in self._read(iteration, is_in_forever=True):
                    was_empty = False
                    yield batch
                    if cursor.generation != generation:  # a checkpoint was restored
                        start = cursor.position()
                        break
                else:
                    self._feed.end(self, iteration.position, ran_out=True)
                    if was_empty and not start.batches:
                        raise UsageError(
                            "loader.forever() would never yield, because an entire epoch had no "
                            "batch. Give the loader more data, or a smaller batch_size."
                        )
                    start = Position(start.epoch + 1, earlier=())
        finally:
            cursor.set_explicit(False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next iteration.

        You do not have to call this, because the loader advances its epoch by itself.

        Args:
            epoch: An integer from 0. If it is the epoch that a checkpoint has restored, the loader
                keeps its position in that epoch.
        """
        self._cursor.set_epoch(epoch)
        self._last_users_epoch = self._users_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, which counts consumed batches and not prefetched ones.

        A batch that the loop has taken for an update which is still to come does not count as
        consumed yet.
        """
        cursor = self._cursor
        position = cursor.position_to_resume()
        cursor.note_save()
        extra = self._feed.extra_state(self, position.batches > 0)
        if position.batches and self._ours is not None and self._ours.tail == "exact":
            extra["left"] = (position.batches, runs_left(self, self._ours, position))
        if self._has_own_epoch:
            extra["place"] = (position.epoch, position.batches)
        state = write_position(position, extra, cursor.preamble, self._group.rank)
        seed = self._settings.seed if self._ours is None else self._ours.seed
        return {**state, "trains": cursor.has_trained, "seed": seed, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from a saved position.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: The state was saved in the middle of an epoch, and the data is now
                divided in a way that leaves unknown which samples were seen.
        """
        self._check(state)
        self._settings.seed = state["seed"]
        if self._ours is not None:
            self._ours.seed = state["seed"]
        position, own, preamble = read_position(state, self._group.rank, self._layout())
        if self._global:  # at another world size, the same samples make another number of batches
            count = self._global.count() - self._global.count(position.samples)
            position = attrs.evolve(position, batches=count)
        self._has_own_epoch = "place" in own
        self._feed.load_extra_state(self, own)
        self._cursor.restore(position, state.get("trains", False), preamble)
        self._feed.seek(self, position)  # in case the rest of this iteration is never asked for
        self._last_users_epoch = self._users_epoch()

    def __distctx_stateful__(self) -> Stateful:
        return Stateful("loader", self._state_of_all_ranks, self._check, self.load_state_dict)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._group.blocking_guard():
            yield from self._iterate_in_a_guard()
            return
        cursor = self._cursor
        if not cursor.is_explicit and (asked := self._users_epoch()) != self._last_users_epoch:
            self.set_epoch(asked)  # the user has called `set_epoch` on their own sampler
        iteration = cursor.begin()
        self._remember(iteration.undo)
        try:
            # The restored random state already includes the draws of a repeated iteration.
            with (
                random_state.preserved() if iteration.role is Role.REPEATED_READ else nullcontext()
            ):
                yield from self._read(iteration)
            # A `ShardSampler` inside a batch sampler has advanced its own epoch.
            self._last_users_epoch = self._users_epoch()
        finally:
            when_handed_out(functools.partial(self._end, iteration))

    # Saving

    def _state_of_all_ranks(self) -> dict[str, Any]:
        """The state with every rank's own part, because a checkpoint keeps only the leader's."""
        state = self.state_dict()
        if state["batches"] and self.num_workers > 1 and not getattr(self, "in_order", True):
            frames.warn(
                "a run that resumes from this save may repeat or miss samples, because with "
                "in_order=False the loader cannot tell which batches were consumed."
            )
        call = Call(self._group, "saving a loader", patient=True)
        for part in gather_objects(call, state["ranks"]):
            state["ranks"].update(part)
        return state

    def _check(self, state: Mapping[str, Any]) -> None:
        check_position(state, self._layout())

    def _layout(self) -> dict[str, Any]:
        """The settings that decide which samples a number of batches stands for."""
        dataset, is_stream = self.dataset, self._is_stream
        # A Hugging Face stream that is shuffled without a seed has another seed in each run.
        has_seeds = self._settings.shard and datasets_private.is_stream(dataset)
        seeds = datasets_private.shuffle_seeds(dataset) if has_seeds else []
        return {
            "items": None if is_stream else len(dataset),  # type: ignore[arg-type]
            "in_turns": bool(self._samples_per_step),
            "is_exact": self._ours is not None and self._ours.tail == "exact",
            "world_size": self._group.size,
            "batch_size": self.batch_size,
            "workers": self.num_workers,
            "stream_workers": self.num_workers if is_stream else None,
            "shuffle_seed": fingerprint(seeds) if seeds else None,
        }

    @property
    def _samples_per_step(self) -> int:
        """The samples in one batch of every rank, or 0 unless ranks take turns in one order."""
        if self._ours is None or self._ours.tail == "exact":
            return 0
        return (self.batch_size or 1) * self._ours.num_replicas

    # Iterating

    def _count_epochs(self, n: int, batches: int | None) -> Iterator[int]:
        cursor = self._cursor
        cursor.set_explicit(True)
        self._batches_per_epoch = batches
        try:
            while self.epoch < n:
                generation = cursor.generation
                yield self.epoch
                if cursor.generation == generation:  # otherwise a checkpoint was restored
                    cursor.next_epoch()
        finally:
            self._batches_per_epoch = None
            cursor.set_explicit(False)

    def _iterate_in_a_guard(self) -> Iterator[Any]:
        """An iteration that the other ranks do not make now. It leaves the position unchanged."""
        iteration = Iteration(self._cursor.beginning())
        with iteration.undo:
            self._remember(iteration.undo)
            for number, batch in enumerate(self._read(iteration)):
                if number == 1 and self._settings.shard and self._group.is_alone():
                    self._check_sees_all_data()
                yield batch

    def _check_sees_all_data(self) -> None:
        """Raise or warn if a rank that iterates alone gets only its own part of the data."""
        advice = "Iterate on every rank, or give this loader data that is not split by rank."
        if self._feed.is_split_by_user(self):
            raise UsageError(
                "only one rank iterates over this loader, but its sampler or stream has been split "
                f"among all ranks, so it would see a part of the data. {advice}"
            )
        if self._ours is None and not self._is_stream and self._settings.shard != "sampler":
            frames.warn(
                "only one rank iterates over this loader, and its sampler is assumed to yield only "
                f"that rank's part of the data. If it yields all of it, pass shard=False. {advice}"
            )

    def _end(self, iteration: Iteration) -> None:
        if self._cursor.end(iteration) and iteration.role is not Role.FINISHED:
            is_complete = iteration.ran_out and iteration.position.batches != self._limit
            self._feed.end(self, iteration.position, is_complete)

    def _read(self, iteration: Iteration, is_in_forever: bool = False) -> Iterator[Any]:
        """Yield the batches of one iteration, and tell the cursor and the other ranks of them."""
        cursor, group = self._cursor, self._group
        step = self._samples_per_step
        iteration.count_samples = (
            self._global.samples_after if self._global else lambda done, taken: done + taken * step
        )
        note_read_to_end = self._make_claims(iteration)
        # The log detects a collective call inside a loop of uneven length. A thread that prefetches
        # says nothing about where the user's loop is, so it writes to a log that nobody reads.
        is_logged = self._may_be_uneven and threading.get_ident() == group.state.thread
        log = group.communicator.passes if is_logged else IterationLog()
        number = group.state.progress.counts[group.communicator.channel]
        log.begin(number, may_stop_early=True)

        def run_out() -> None:
            cursor.note_second_batch(iteration)
            iteration.ran_out = True
            if iteration.start.batches + iteration.taken == self._limit:
                self._feed.seek(self, iteration.position)  # back over what was prefetched
            log.end(number, ran_out=True)
            if not is_in_forever and iteration.taken:
                note_read_to_end()

        take = functools.partial(cursor.note_batch, iteration)
        self._open_iterations += 1
        try:
            for count, batch in enumerate(observer.current.batches(self, self._batches(iteration))):
                if type(batch) is Delivery:
                    when_handed_out(functools.partial(iteration.sources.update, batch.sources))
                    batch = batch.batch
                if self._global:
                    turn = self._global.turn(iteration.start, count)
                    when_handed_out(
                        functools.partial(self._note_turn, iteration, turn, report_turn(turn))
                    )
                when_handed_out(take, run_out)
                yield batch
                if not count:
                    cursor.note_second_batch(iteration)
                    log.begin(number, may_stop_early=False)
        except BaseException:
            log.end(number, ran_out=False)
            raise
        finally:
            self._open_iterations -= 1
        when_handed_out(run_out)

    def _note_turn(self, iteration: Iteration, turn: Turn, is_accumulated: bool) -> None:
        self.is_filler, iteration.needs_accumulate = turn.is_filler, not is_accumulated

    def _make_claims(self, iteration: Iteration) -> Callable[[], None]:
        """Make the claims that ranks compare, and return what to call if the iteration runs out."""
        settings, ours = self._settings, self._ours
        if ours is not None and ours.num_replicas > 1:
            sizes = f", {self.global_batch_size} in batches of {self.batch_size}"
            order = ours.describe(iteration.start.epoch) + (sizes if self._global else "")
            iteration.undo.callback(settings.agreement.claim(SAME_ORDER, order))
            return settings.agreement.begin_reading(f"an iteration over {len(ours.dataset)} items")
        is_split = (
            self._is_stream or settings.shard == "sampler" or self._feed.is_split_by_user(self)
        )
        if settings.shard and is_split:
            return settings.agreement.begin_reading("an iteration over a stream or sampler")
        return lambda: None

    def _batches(self, iteration: Iteration) -> Iterator[Any]:
        """The batches of an iteration, either plain or wrapped in a `Delivery`."""
        if iteration.role is Role.FINISHED:
            return iter(())
        if not iteration.may_be_single_batch or iteration.role is Role.REPEATED_READ:
            return self._start(iteration)
        # The restored random state already includes the draws of that single batch.
        with random_state.preserved():
            batches = self._start(iteration)
            first = list(itertools.islice(batches, 1))
            if not first and iteration.start.batches:
                iteration.role = Role.REPEATED_SINGLE_BATCH
                iteration.start = Position(iteration.start.epoch)
                first = list(itertools.islice(self._start(iteration), 1))
        return itertools.chain(first, batches)

    def _start(self, iteration: Iteration) -> Iterator[Any]:
        start, group, feed = iteration.start, self._group, self._feed
        self._set_users_epoch(start.epoch)
        # A reference cycle through the feed's generators would keep a dropped loader's workers.
        stopwatch, proxy = group.state.progress.stopwatch, weakref.proxy(self)
        needs_own_workers = self._open_iterations > 1 or group.is_alone()
        batches: Iterator[Any]
        batches, iteration.length = stopwatch.load(feed.start, proxy, start, needs_own_workers)
        if isinstance(feed, StreamFeed) and self._settings.tail and not group.blocking_guard():
            batches = feed.ending_together(proxy, batches, iteration)
        if self._limit is not None:
            batches = itertools.islice(batches, max(self._limit - start.batches, 0))
        return batches

    # The user's dataset and samplers

    def _users_objects(self) -> list[Any]:
        """The dataset, and any samplers that the user has made."""
        batcher = self.batch_sampler
        found = (self.sampler, batcher, getattr(batcher, "sampler", None), self.dataset)
        return list({id(each): each for each in found if each is not self._ours}.values())

    def _users_epoch(self) -> Any:
        """The epoch of the first of those objects that has `set_epoch` and an `epoch`."""
        settable = (each for each in self._users_objects() if hasattr(each, "set_epoch"))
        return next((each.epoch for each in settable if hasattr(each, "epoch")), None)

    def _set_users_epoch(self, epoch: int) -> None:
        for each in self._users_objects():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        self._last_users_epoch = self._users_epoch()

    def _remember(self, undo: ExitStack) -> None:
        """Have `undo` return the feed, the dataset and the samplers to their present state."""
        epoch, loader = self._users_epoch(), weakref.ref(self)

        def restore_epoch() -> None:
            if epoch is not None and (alive := loader()) is not None:
                alive._set_users_epoch(epoch)

        self._feed.remember(undo)
        undo.callback(restore_epoch)
        for each in self._users_objects():
            if is_stateful(each) and not datasets_private.is_stream(each):
                undo.callback(each.load_state_dict, copy.deepcopy(each.state_dict()))


def _check_arguments(
    train: bool, shuffle: Any, shard: Any, tail: Any, has_sampler: bool, is_stream: bool
) -> None:
    if shuffle and (has_sampler or is_stream):
        raise UsageError(
            "shuffle=True cannot be combined with your own sampler or with an IterableDataset. "
            "Shuffle in the sampler or the dataset instead."
        )
    if isinstance(shard, str) and shard not in ("sampler", "items", "ranks"):
        raise UsageError(
            f"shard={shard!r} is unknown. Use True, False, 'sampler', 'items' or 'ranks'."
        )
    if shard in ("items", "ranks") and not is_stream:
        raise UsageError(f"shard={shard!r} applies only to an IterableDataset. Leave it out.")
    if shard == "sampler" and not has_sampler:
        raise UsageError(
            "shard='sampler' needs a sampler= or a batch_sampler= to divide among the ranks."
        )
    if tail not in (None, "pad", "drop"):
        raise UsageError(f"tail={tail!r} is unknown. Use 'pad' or 'drop'.")
    if tail and (has_sampler or not train):
        raise UsageError(
            "tail= says how a training epoch ends, so it needs train=True and cannot be combined "
            "with your own sampler. Leave it out."
        )
