"""Feeding a loader from an `IterableDataset`, which is called a stream here."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from distctx._adapters import datasets_private, streams
from distctx._internal import random_state
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.data import agreement
from distctx.data.feed import Feed, Settings, count_batches, states_to_carry
from distctx.data.position import Iteration, Position
from distctx.data.reader import Reader, ShardWatch, Share, ending_at, watching_for_shards
from distctx.data.workers import Delivery, worker_key
from distctx.errors import UsageError

# Ending a training stream on all ranks at once, without losing what some still have.
#
# Ranks that train must make equally many steps, but their parts of a stream may differ by entire
# files. Stopping when the first rank runs out would leave out the same rows in every epoch. So a
# rank that has run out gets batches from the others, and only the last step may repeat a batch.
#
# Which rank sends which batch depends only on how many batches each rank has left, so a resumed run
# sends the same ones.


_HAND_OVER = "the next batch of a stream"


def _until_all_run_out(group: Group, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
    """Yield a batch on every rank for as long as any rank has one. Each step is collective."""
    waiting: collections.deque[Delivery] = collections.deque()

    def count_up_to(wanted: int) -> int:
        waiting.extend(itertools.islice(deliveries, max(wanted - len(waiting), 0)))
        return min(len(waiting), wanted)

    while True:
        needy = _ranks_without_a_batch(group, bool(count_up_to(1)))
        if not needy:
            yield waiting.popleft()
            continue
        if len(needy) == group.size:
            return
        wanted = -(-group.size // (group.size - len(needy)))
        counts = objects.gather_objects(Call(group, _HAND_OVER), count_up_to(wanted))
        while sum(counts) < group.size and wanted in counts:  # some may have more
            wanted += group.size - sum(counts)
            counts = objects.gather_objects(Call(group, _HAND_OVER), count_up_to(wanted))
        yield _hand_over(group, waiting, _plan_hand_over(counts))


def _plan_hand_over(counts: list[int]) -> dict[int, tuple[int, int]]:
    """Map each rank that has no batch to the rank that gives it one, and that batch's number.

    Args:
        counts: How many batches each rank has ready. A rank trains on its own batch 0, and gives
            away a copy of that batch only when no rank has any other to spare.
    """
    givers = [rank for rank, count in enumerate(counts) if count]
    spare = [(rank, n) for n in range(1, max(counts)) for rank in givers if n < counts[rank]]
    offers = itertools.chain(spare, itertools.cycle((rank, 0) for rank in givers))
    needy = (rank for rank, count in enumerate(counts) if not count)
    return dict(zip(needy, offers, strict=False))


def _hand_over(
    group: Group, waiting: collections.deque[Delivery], gifts: dict[int, tuple[int, int]]
) -> Delivery:
    """Carry out a plan. Returns this rank's batch, with its position after all that it has used."""
    given = {taker: number for taker, (giver, number) in gifts.items() if giver == group.rank}
    used = [waiting.popleft() for _ in range(max(given.values(), default=0) + 1) if waiting]
    batch = used[0].batch if used else None
    for giver in sorted({giver for giver, _ in gifts.values()}):
        values = [used[given[rank]].batch if rank in given else None for rank in range(group.size)]
        got = objects.scatter_objects(Call(group, _HAND_OVER), values, giver)
        if group.rank in gifts and gifts[group.rank][0] == giver:
            batch = got
    return Delivery(batch, {key: value for each in used for key, value in each.sources.items()})


@collective
def _ranks_without_a_batch(group: Group, has_one: bool) -> list[int]:
    with Call(group, _HAND_OVER) as call:
        return list(call.exchange([] if has_one else [group.rank], operator.add))


# Dividing a stream among ranks and workers.


_DIFFERS_BY_WORKER = (
    "the stream differs from worker to worker, so slicing it would lose or repeat items. If it "
    "splits itself among workers, pass shard='ranks', or shard=False if it also splits itself "
    "among ranks. If all workers read the same samples in the same order, with private noise or "
    "timestamps, pass shard='items'."
)
_ALIKE_IN_WORKERS = (
    "the stream reads num_workers but begins alike in two workers, so every worker would yield the "
    "same items. If the stream does not split itself among workers, pass shard='items'. If it "
    "does, pass shard='ranks'."
)


@attrs.define(eq=False)
class _Batches(IterableDataset[Delivery]):
    """The dataset that torch sees. It yields one reader's collated batches of the user's stream.

    Attributes:
        users_stream: The user's dataset.
        rank: This rank's number among the `size` ranks that divide the stream.
        shard: The loader's argument of that name.
        reads_all: Whether this rank gets the other ranks' items too.
        seeds: The iteration's epoch, a seed that all readers share, and this rank's own seed. For
            persistent workers it is in shared memory, the only way to tell them of a new iteration.
        marks: Where each reader resumes.
        endings: For a worker with no mark, the seeds and the last mark of its previous iteration.
        is_in_runs: See `Share.in_runs`.
    """

    users_stream: Any
    rank: int
    size: int
    shard: bool | str
    reads_all: bool
    train: bool
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seeds: torch.Tensor
    marks: Mapping[str, Any]
    endings: Mapping[str, Any]
    is_in_runs: bool
    #: The reader of the latest iteration in this process.
    reader: Reader | None = None

    def __iter__(self) -> Iterator[Delivery]:
        info: Any = get_worker_info()
        worker = info.number if info else 0
        mark = self.marks.get(worker_key(worker))
        if not mark and worker_key(worker) in self.endings:
            self.repeat_ending(worker, *self.endings[worker_key(worker)])
        reader, watch, sliced = self.read(worker, self.seeds.tolist(), mark)
        resumed, rounds = reader.mark["rounds"] > 0, iter(reader)
        for number in itertools.count():
            is_watched = number == 0 or self.reads_all
            with watching_for_shards(watch) if is_watched else contextlib.nullcontext():
                items = next(rounds, None)
            if not items or (self.batch_size and self.drop_last and len(items) < self.batch_size):
                return
            if info:  # for the noise of `collate`
                random_state.seed_host(
                    random_state.derive_seed(watch.own_seed, reader.mark["rounds"], 2)
                )
            sources = {worker_key(worker): reader.mark, "last": worker}
            if self.is_in_runs:
                sources["in_runs"] = True
            if sliced and self.shard is True and not resumed and reader.mark["rounds"] == 1:
                sources["beginning"] = (reader.beginning, sliced[0])
            yield Delivery(self.collate(items if self.batch_size else items[0]), sources)

    def repeat_ending(self, worker: int, seeds: list[int], mark: Any) -> None:
        """Leave a stateful stream in the state in which an iteration with these seeds left it."""
        reader, watch, _ = self.read(worker, seeds, mark)
        with watching_for_shards(watch):
            reader.repeat_ending()

    def read(
        self, worker: int, seeds: list[int], mark: Any
    ) -> tuple[Reader, ShardWatch, list[bool]]:
        """Begin one worker's iteration at `mark`.

        Returns:
            The reader; the watch for `ctx.shard`; and a list that is filled at the first read. The
            list stays empty unless we slice the stream, and then holds one flag: whether it is
            sliced among workers as well as among ranks.
        """
        info: Any = get_worker_info()
        stream, sliced = self.users_stream, list[bool]()
        epoch, shared_seed, ranks_seed = seeds
        own_seed = random_state.derive_seed(ranks_seed, worker)
        watch = ShardWatch(shared_seed, own_seed, self.reads_all)
        slices = bool(self.shard) and not streams.splits_itself(stream)
        holder = stream
        if datasets_private.is_stream(stream):
            size = self.size if self.shard else 1
            stream, slices = datasets_private.for_rank(stream, self.rank, size, self.train), False
            # Its state leaves out the rows that are in a shuffle's buffer.
            holder = None if datasets_private.shuffle_seeds(stream) else stream
        if hasattr(stream, "set_epoch") and (info or stream is not self.users_stream):
            stream.set_epoch(epoch)
        stream = streams.with_repeatable_order(stream, shared_seed, epoch)
        if info:  # a persistent worker would otherwise keep the seed of its first iteration
            info.seed = shared_seed if slices else own_seed

        def share() -> Share:
            size = self.batch_size or 1
            if watch.was_called or not slices:
                return Share(size, seed=own_seed)
            sliced.append(bool(info) and not info.was_asked_count and self.shard != "ranks")
            if sliced[0]:
                number, count = worker * self.size + self.rank, self.size * info.count
                return Share(size, number, count, shared_seed, self.is_in_runs)
            seed = random_state.derive_seed(shared_seed, worker)
            return Share(size, self.rank, self.size, seed, self.is_in_runs)

        first_seed = shared_seed if slices else own_seed
        self.reader = Reader(
            stream, holder, first_seed, share, mark, datasets_private.is_stream(stream)
        )
        if self.shard == "items":  # the user has said that items differ each time they are read
            self.reader.beginning = None
        return self.reader, watch, sliced


class StreamFeed(Feed):
    """Divides a stream among ranks and workers, to the extent that it does not do so itself."""

    def __init__(self, settings: Settings, stream: Any) -> None:
        super().__init__(settings)
        self._seeds = torch.zeros(3, dtype=torch.int64, device="cpu")
        is_a_split = dist.is_initialized() and dist.get_world_size() != settings.group.size
        if settings.shard and is_a_split and streams.splits_itself(stream):
            raise UsageError(
                f"{type(stream).__name__} splits itself among all ranks of the job, and this "
                "context has only some of them. Split it by ctx.rank, and pass shard=False."
            )

    def start(
        self, loader: Any, start: Position, needs_own_workers: bool
    ) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        settings = self._settings
        if isinstance(loader.dataset, IterDataPipe) and not settings.shard:
            batches = self._start_torchs_iterator(
                loader, start, {}, needs_own_workers
            )  # torch splits it
            skipped = itertools.islice(batches, start.batches, None)
            return (Delivery(batch, {}) for batch in skipped), None
        if settings.shard and datasets_private.is_stream(loader.dataset):
            for seed in datasets_private.shuffle_seeds(loader.dataset):
                settings.agreement.claim(agreement.SAME_SHUFFLE, seed)
        self._latest, deliveries = self._read(
            loader, start, needs_own_workers, settings.group.is_alone()
        )
        # A state that another rank or release 0.1.0 has saved holds only the number of batches.
        skip = 0 if "last" in start.sources else start.batches
        return itertools.islice(deliveries, skip, None), None

    def ending_together(
        self, loader: Any, batches: Iterator[Delivery], iteration: Iteration
    ) -> Iterator[Delivery]:
        """Yield the batches of a training stream, so that all ranks get equally many."""
        group, start = self._settings.group, iteration.start
        # The first batch involves no collective call, so that one rank may read it alone.
        if not start.batches or iteration.may_be_single_batch:
            first = list(itertools.islice(batches, 1))
            if not first and start.batches:
                return
            if not first and group.size > 1:
                first = self._first_of_all(loader, start.epoch)
            yield from first
        if group.size == 1:
            yield from batches
        elif self._settings.tail == "drop":
            yield from agreement.lockstep(group, batches)
        else:
            yield from _until_all_run_out(group, batches)

    def _first_of_all(self, loader: Any, epoch: int) -> list[Delivery]:
        """The first batch of the unsharded stream, if any, for a rank that has none of its own."""
        if self.is_split_by_user(loader) or not self._settings.shard:
            raise UsageError(
                f"rank {self._settings.group.rank}'s part of the stream has no batch at all, so it "
                "cannot make the first step with the other ranks. Give the stream at least one "
                "file for each rank."
            )
        _, deliveries = self._read(loader, Position(epoch), needs_own_workers=True, reads_all=True)
        return [Delivery(delivery.batch, {}) for delivery in itertools.islice(deliveries, 1)]

    def end(self, loader: Any, position: Position, ran_out: bool) -> None:
        """See `Feed.end`."""
        for key, mark in states_to_carry(loader, position).items():
            seeds = self._seeds_of(position.epoch, position.sources["seed"])
            self._carried[key] = (seeds, mark if ran_out else ending_at(mark))

    def is_split_by_user(self, loader: Any) -> bool:
        """See `Feed.is_split_by_user`."""
        if datasets_private.is_stream(loader.dataset):
            return datasets_private.is_split(loader.dataset)
        return streams.splits_itself(loader.dataset)

    def length(self, loader: Any) -> int:
        """The length is exact for a stream that we slice, and otherwise is only an estimate."""
        items, settings = len(loader.dataset), self._settings
        group, workers = settings.group, max(loader.num_workers, 1)
        is_sliced = settings.shard and not group.is_alone()
        size = group.size if is_sliced and not streams.splits_itself(loader.dataset) else 1

        def batches_of(rank: int) -> int:
            if settings.shard and not streams.splits_itself(loader.dataset) and not settings.train:
                return len(range(rank, count_batches(loader, items), size))
            firsts = range(rank, size * workers, size)
            counts = [len(range(first, items, size * workers)) for first in firsts]
            return sum(count_batches(loader, count) for count in counts)

        if settings.tail == "pad":
            return -(-sum(map(batches_of, range(size))) // size)
        return batches_of(size - 1 if settings.tail == "drop" else group.rank % size)

    def extra_state(self, loader: Any, is_mid_iteration: bool) -> dict[str, Any]:
        """The state of the workers, and between iterations that of a stream in this process."""
        own: dict[str, Any] = {"carried": dict(self._carried)} if self._carried else {}
        latest = self._latest
        if not is_mid_iteration and latest and latest.reader and latest.reader.ending:
            epoch, _, seed = latest.seeds.tolist()
            own["ending"] = (epoch, seed, latest.reader.ending)
        return own

    def load_extra_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """See `Feed.load_extra_state`."""
        self._carried = dict(own.get("carried", {}))
        if "ending" in own:
            self._repeat_ending(loader, *own["ending"])

    def seek(self, loader: Any, position: Position) -> None:
        """See `Feed.seek`."""
        ending = ending_at(position.sources.get(worker_key(0)))
        if ending and not loader.num_workers:
            self._repeat_ending(loader, position.epoch, position.sources["seed"], ending)

    def _repeat_ending(self, loader: Any, epoch: int, seed: int, mark: Any) -> None:
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        self._latest = self._batches(loader, Position(epoch), seed, reads_all=False)
        self._latest.repeat_ending(0, self._seeds_of(epoch, seed), mark)

    def _read(
        self, loader: Any, start: Position, needs_own_workers: bool, reads_all: bool
    ) -> tuple[_Batches, Iterator[Delivery]]:
        streams.set_next_epoch(loader.dataset, start.epoch)
        seed = start.sources.get("seed") or self._ranks_seed(loader, start.epoch)
        source = self._batches(loader, start, seed, reads_all)
        if loader.persistent_workers and not needs_own_workers:
            source.seeds = self._seeds.share_memory_().copy_(source.seeds)
        replaced = {"dataset": source, "batch_sampler": None, "collate_fn": _as_it_is}
        batches = self._start_torchs_iterator(loader, start, {}, needs_own_workers, **replaced)
        return source, self._checked(batches, seed, compares_ranks=not reads_all)

    def _ranks_seed(self, loader: Any, epoch: int) -> int:
        if self._settings.shard or (loader.num_workers and self._settings.seeds_workers):
            return self._settings.own_seed(epoch)
        # Otherwise the user's own seeds decide whether ranks draw the same values.
        if loader.num_workers:
            return int(torch.randint(1, 2**56, (), generator=loader.generator))
        return random_state.derive_seed(random_state.fingerprint(), epoch)

    def _seeds_of(self, epoch: int, ranks_seed: int) -> list[int]:
        return [epoch, random_state.derive_seed(self._settings.seed, epoch), ranks_seed]

    def _batches(self, loader: Any, start: Position, seed: int, reads_all: bool) -> _Batches:
        settings = self._settings
        return _Batches(
            loader.dataset,
            0 if reads_all else settings.group.rank,
            1 if reads_all else settings.group.size,
            settings.shard,
            reads_all,
            settings.train,
            loader.batch_size,
            loader.drop_last,
            loader.collate_fn,
            torch.tensor(self._seeds_of(start.epoch, seed), device="cpu"),
            start.sources,
            dict(self._carried),
            # An iteration that an earlier release has saved continues in the order that it had.
            not settings.train and ("in_runs" in start.sources or not start.batches),
        )

    def _checked(
        self, batches: Iterator[Delivery], seed: int, compares_ranks: bool
    ) -> Iterator[Delivery]:
        """Compare the readers' first items, since slicing is right only if all see one stream."""
        beginnings, claims = [], contextlib.ExitStack()
        for delivery in batches:
            delivery.sources["seed"] = seed
            beginning, among_workers = delivery.sources.pop("beginning", (None, False))
            if beginning:
                beginnings.append(beginning)
                if len(set(beginnings)) != (1 if among_workers else len(beginnings)):
                    claims.close()  # so that the same fault is not reported again
                    raise UsageError(_DIFFERS_BY_WORKER if among_workers else _ALIKE_IN_WORKERS)
                if compares_ranks:
                    rule = agreement.SAME_ITEMS._replace(part=delivery.sources["last"])
                    claims.callback(self._settings.agreement.claim(rule, beginning))
            yield delivery


def _as_it_is(delivery: Delivery) -> Delivery:
    """The `collate_fn` that torch gets, since `_Batches` has already collated each batch."""
    return delivery
