"""Feeding a loader from an `IterableDataset`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from distctx._adapters import datasets_private
from distctx._internal import frames, random_state
from distctx.collectives.same import fingerprint
from distctx.data import shard
from distctx.data.feed import Feed, Settings
from distctx.data.position import Position
from distctx.data.reader import Reader, Share, ending_at, is_stateful
from distctx.data.workers import Delivery, worker_key

_SPLIT_IT = "Have it yield from ctx.shard(items), or split it yourself and pass shard=False."


@attrs.define(eq=False)
class _Batches(IterableDataset[Delivery]):
    """What torch iterates: one reader's batches of the user's stream, already collated.

    Attributes:
        users_stream: The dataset.
        rank: This rank, among `size` that share the stream out.
        seeds: The pass's epoch, a seed that all readers share, this rank's own, and how many passes
            of the epoch have run out. It is in shared memory, which is the only way to tell a
            persistent worker of a new pass.
        marks: Where each reader goes on from.
    """

    users_stream: Any
    rank: int
    size: int
    shards: bool
    train: bool
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seeds: torch.Tensor
    marks: Mapping[str, Any]
    #: The latest pass in this process.
    reader: Reader | None = None
    _read_under: list[int] | None = None

    def __iter__(self) -> Iterator[Delivery]:
        info: Any = get_worker_info()
        worker = info.id if info else 0
        if info and self.reader and self._read_under == self.seeds.tolist():
            self.reader.rewind()  # the last pass was a peek, which took each worker elsewhere
        self._read_under = self.seeds.tolist()
        reader, watch, sliced = self.read(worker, self.marks.get(worker_key(worker)))
        resumed, rounds = reader.mark["rounds"] > 0, iter(reader)
        with shard.watching(watch):
            first = list(itertools.islice(rounds, 1))
        for items in itertools.chain(first, rounds):
            if self.batch_size and self.drop_last and len(items) < self.batch_size:
                return
            if info:  # for the noise of `collate`
                random_state.seed_host(
                    random_state.derive_seed(watch.own_seed, reader.mark["rounds"], 2)
                )
            own = {worker_key(worker): reader.mark, "last": worker}
            if sliced and not resumed and reader.mark["rounds"] == 1:
                own["beginning"] = (_fingerprint(reader.first), sliced[0])
            yield Delivery(self.collate(items if self.batch_size else items[0]), own)

    def read(self, worker: int, mark: Any) -> tuple[Reader, shard.Watch, list[bool]]:
        """Begin one worker's pass, from `mark`.

        Returns:
            The reader; the watch for `ctx.shard`; and a list that is filled at the first read. The
            list stays empty unless we slice the stream, and then holds one flag: whether it is
            sliced among workers as well as among ranks.
        """
        info: Any = get_worker_info()
        stream, sliced = self.users_stream, list[bool]()
        epoch, shared_seed, ranks_seed, _ = self.seeds.tolist()
        watch = shard.Watch(shared_seed, random_state.derive_seed(ranks_seed, worker))
        keeper, slices = stream, self.shards
        if datasets_private.is_stream(stream):
            size = self.size if self.shards else 1
            stream, slices = datasets_private.for_rank(stream, self.rank, size, self.train), False
            keeper = stream if datasets_private.state_is_whole(stream) else None
        if hasattr(stream, "set_epoch") and (info or stream is not self.users_stream):
            stream.set_epoch(epoch)
        if info:  # a persistent worker would else keep the seed of its first pass
            info.seed = shared_seed if slices else watch.own_seed

        def share() -> Share:
            size = self.batch_size or 1
            if watch.was_called or not slices:
                return Share(size, seed=watch.own_seed)
            sliced.append(bool(info) and not info.was_asked_count)
            if sliced[0]:
                return Share(
                    size, worker * self.size + self.rank, self.size * info.count, shared_seed
                )
            return Share(size, self.rank, self.size, random_state.derive_seed(shared_seed, worker))

        first_seed = shared_seed if slices else watch.own_seed
        self.reader = Reader(
            stream, keeper, first_seed, share, mark, datasets_private.is_stream(stream)
        )
        return self.reader, watch, sliced


class StreamFeed(Feed):
    """Shares a stream out among ranks and workers, as far as it does not do so itself."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._seeds = torch.zeros(4, dtype=torch.int64, device="cpu")
        self._latest: _Batches | None = None
        self._warned = False

    def start(self, loader: Any, start: Position, site: str) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        if isinstance(loader.dataset, IterDataPipe) and not self._settings.shard:
            batches = self._start_torchs_iterator(loader, start, {})  # torch splits it by itself
            return itertools.islice(batches, start.batches, None), None
        seed = start.own.get("seed") or self._ranks_seed(loader, start.epoch)
        self._latest = self._batches(loader, start, seed)
        replaced = {"dataset": self._latest, "batch_sampler": None, "collate_fn": _as_it_is}
        batches = self._start_torchs_iterator(loader, start, {}, **replaced)
        deliveries = self._checked(batches, seed, f"{site} {start.epoch}")
        # A state that was saved by another rank, or by 0.1.0, has only the count.
        return itertools.islice(deliveries, 0 if "last" in start.own else start.batches, None), None

    def length(self, loader: Any) -> int:
        """Exact for a stream that we slice, and as good as torch's own guess for any other."""
        items, settings = len(loader.dataset), self._settings
        size, workers = settings.group.size if settings.shard else 1, max(loader.num_workers, 1)
        rank = size - 1 if settings.train or not settings.shard else settings.group.rank
        counts = [
            len(range(worker * size + rank, items, size * workers)) for worker in range(workers)
        ]
        batch = loader.batch_size or 1
        return sum(count // batch if loader.drop_last else -(-count // batch) for count in counts)

    def lasting_state(self, loader: Any, in_a_pass: bool) -> dict[str, Any]:
        """Between passes, what a stream that is read in this process has kept of the last."""
        latest = self._latest
        if in_a_pass or not (latest and latest.reader):
            return {}
        epoch, _, seed, _ = latest.seeds.tolist()
        return {"ending": (epoch, seed, latest.reader.ending)} if latest.reader.ending else {}

    def load_lasting_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """See `Feed.load_lasting_state`."""
        if "ending" in own:
            epoch, seed, mark = own["ending"]
            if hasattr(loader.dataset, "set_epoch"):
                loader.dataset.set_epoch(epoch)
            self._latest = self._batches(loader, Position(epoch), seed)
            reader, watch, _ = self._latest.read(0, mark)
            with shard.watching(watch):
                reader.repeat_ending()

    def go_to(self, loader: Any, place: Position) -> None:
        """See `Feed.go_to`."""
        ending = ending_at(place.own.get(worker_key(0)))
        if ending and not loader.num_workers:
            self.load_lasting_state(loader, {"ending": (place.epoch, place.own["seed"], ending)})

    def why_inexact(self, loader: Any, in_a_pass: bool) -> str | None:
        """See `Feed.why_inexact`."""
        keeps_state = is_stateful(loader.dataset) and not datasets_private.is_stream(loader.dataset)
        if loader.persistent_workers and keeps_state:
            return "persistent workers keep the stream's state from one epoch to the next"
        return None

    def _ranks_seed(self, loader: Any, epoch: int) -> int:
        if self._settings.shard or (loader.num_workers and self._settings.seeds_workers):
            return self._settings.own_seed(epoch)
        # Whether ranks draw the same is then for the user's own seeds to say.
        if loader.num_workers:
            return int(torch.randint(1, 2**56, (), generator=loader.generator))
        return random_state.derive_seed(random_state.fingerprint(), epoch)

    def _batches(self, loader: Any, start: Position, seed: int) -> _Batches:
        settings = self._settings
        seeds = [
            start.epoch,
            random_state.derive_seed(settings.seed, start.epoch),
            seed,
            start.passes,
        ]
        shared = torch.tensor(seeds, device="cpu")
        if loader.persistent_workers:
            shared = self._seeds.share_memory_().copy_(shared)
        return _Batches(
            loader.dataset,
            settings.group.rank,
            settings.group.size,
            bool(settings.shard),
            settings.train,
            loader.batch_size,
            loader.drop_last,
            loader.collate_fn,
            shared,
            start.own,
        )

    def _checked(self, batches: Iterator[Delivery], seed: int, key: str) -> Iterator[Delivery]:
        """Slicing is right only if all readers see the same stream, so compare how it begins."""
        beginnings = []
        for delivery in batches:
            delivery.own["seed"] = seed
            beginning, among_workers = delivery.own.pop("beginning", (None, False))
            if beginning:
                self._compare_with_other_ranks(f"{key} {delivery.own['last']}", beginning)
                beginnings.append(beginning)
                if among_workers and len(set(beginnings)) > 1:
                    self._warn("differs from worker to worker", _SPLIT_IT)
                elif not among_workers and len(set(beginnings)) < len(beginnings):
                    self._warn("reads num_workers, yet begins alike in two workers", _SPLIT_IT)
            yield delivery

    def _compare_with_other_ranks(self, key: str, beginning: str) -> None:
        def conclude(same: bool) -> None:
            if not same:
                advice = "If it splits itself by rank, pass shard=False."
                self._warn("differs from rank to rank", advice)

        self._settings.group.communicator.claims.doubt(key, beginning, conclude)

    def _warn(self, problem: str, advice: str) -> None:
        if not self._warned:
            self._warned = True
            frames.warn(
                f"the stream {problem}, so the loader cannot slice it: items would be lost or "
                f"repeated. {advice}"
            )


def _as_it_is(delivery: Delivery) -> Delivery:
    return delivery


def _fingerprint(first: list[Any]) -> str | None:
    try:
        return fingerprint(first)
    except Exception:  # an item that does not pickle can still be used, only not compared
        return None
