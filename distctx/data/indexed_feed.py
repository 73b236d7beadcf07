"""Feeding a loader from a map-style dataset."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from distctx._internal import random_state
from distctx.collectives.objects import fingerprint
from distctx.data import agreement
from distctx.data.feed import Feed, Settings, carries_state
from distctx.data.position import Position, take
from distctx.data.reader import Mark, Reader, Share, ending_at, is_stateful
from distctx.data.sampler import ShardSampler
from distctx.data.workers import CollateWithState, Delivery, Fetch, worker_key
from distctx.errors import UsageError

# Enough indices that ranks do not draw the same ones by chance.
_COMPARED = 8
_DRAW_NOTHING = (list, tuple, range, SequentialSampler, DistributedSampler)


@attrs.define
class Fetches:
    """The indices of the pass that is starting. A persistent iterator reads this anew each pass."""

    every: Any = None
    remaining: Iterable[Any] | None = None

    def __len__(self) -> int:
        return len(self.every)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.every if self.remaining is None else self.remaining)


class IndexedFeed(Feed):
    """Plans which indices each pass fetches, skipping what was consumed without loading it.

    Args:
        settings: The loader's.
        fetches: Where torch's iterator looks for the plan.
        sampler: The user's sampler or batch sampler, or ours.
        gives_batches: Whether that yields lists of indices.
    """

    def __init__(
        self, settings: Settings, fetches: Fetches, sampler: Any, gives_batches: bool
    ) -> None:
        super().__init__(settings)
        self._fetches, self._sampler, self._gives_batches = fetches, sampler, gives_batches
        inner = getattr(sampler, "sampler", None) if gives_batches else None
        self._parts = [part for part in (sampler, inner) if part is not None]
        self._keeper = next(filter(is_stateful, self._parts), sampler)
        self._shares_out = settings.shard == "sampler"
        self._reader: Reader | None = None
        self._reader_epoch = 0
        self._reader_seed: int | None = None
        if self._shares_out and any(isinstance(p, DistributedSampler) for p in self._parts):
            raise UsageError(
                "shard='sampler' shares out a sampler that is the same on every rank, but a "
                "DistributedSampler is already one rank's. Leave shard= out."
            )

    def start(
        self, loader: Any, start: Position, is_aside: bool
    ) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        marks: collections.deque[Mark] = collections.deque()
        fetches: Iterable[Any]
        if isinstance(self._sampler, ShardSampler):
            fetches, length = self._our_fetches(loader, self._sampler.for_here(), start)
        else:
            chance = self._chance_of(start)
            fetches = self._users_fetches(loader, start, chance["seed"], marks)
            fetches = self._compared_with_other_ranks(fetches)
            try:
                length = self.length(loader) - start.batches
            except TypeError:
                length = None
        replaced, states = {}, {}
        if loader.num_workers:
            fetches = self._for_workers(loader, fetches, start)
            if is_stateful(loader.dataset):
                replaced = {"collate_fn": CollateWithState(loader.collate_fn)}
                states = {**self._carried, **start.sources}
        self._fetches.remaining = fetches
        batches = self._start_torchs_iterator(loader, start, states, is_aside, **replaced)
        if not isinstance(self._sampler, ShardSampler):
            batches = _marked(batches, marks, chance)
        return batches, length

    def end(self, loader: Any, place: Position, ran_out: bool) -> None:
        """See `Feed.end`."""
        for key in map(worker_key, range(loader.num_workers) if carries_state(loader) else ()):
            if key in place.sources:
                self._carried[key] = place.sources[key]

    def length(self, loader: Any) -> int:
        """See `Feed.length`."""
        count, group = len(self._sampler), self._settings.group
        if self._shares_out and not group.is_alone():
            count, extra = divmod(count, group.size)
            if self._settings.train:
                count += bool(extra) and not self._drops_tail(loader)
            else:
                count += group.rank < extra
        if self._gives_batches or loader.batch_size is None:
            return count
        return int(
            count // loader.batch_size if loader.drop_last else -(-count // loader.batch_size)
        )

    def lasting_state(self, loader: Any, in_a_pass: bool) -> dict[str, Any]:
        """The dataset's state in this process, and between passes the sampler's."""
        own: dict[str, Any] = {"carried": dict(self._carried)} if self._carried else {}
        if is_stateful(loader.dataset):
            own["dataset"] = copy.deepcopy(loader.dataset.state_dict())
        if not in_a_pass and self._generators():
            own["generators"] = [each.get_state() for each in self._generators()]
        if self._reader and self._reader.ending and not in_a_pass:
            own["ending"] = (self._reader_epoch, self._reader.ending, self._reader_seed)
        return own

    def load_lasting_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """See `Feed.load_lasting_state`."""
        self._carried = dict(own.get("carried", {}))
        if "dataset" in own and is_stateful(loader.dataset):
            loader.dataset.load_state_dict(copy.deepcopy(own["dataset"]))
        if "ending" in own:
            self._repeat_ending(loader, *own["ending"])
        self._set_generators(own)

    def go_to(self, loader: Any, place: Position) -> None:
        """See `Feed.go_to`."""
        mark, seed = place.sources.get("sampler"), place.sources.get("seed")
        if mark and self._generators():  # whose place is reached only by drawing again
            self._set_generators(place.sources)
            self._repeat_ending(
                loader, place.epoch, {**self._unfinished(mark), "final": True}, seed
            )
        elif ending := ending_at(mark):
            self._repeat_ending(loader, place.epoch, ending, seed)

    def remember(self) -> Callable[[], None]:
        """See `Feed.remember`."""
        reader = self._reader, self._reader_epoch, self._reader_seed
        generators = {"generators": [each.get_state() for each in self._generators()]}

        def put_back() -> None:
            self._reader, self._reader_epoch, self._reader_seed = reader
            self._set_generators(generators)

        return put_back

    def is_split_by_user(self, loader: Any) -> bool:
        """See `Feed.is_split_by_user`."""
        theirs = [part for part in self._parts if not isinstance(part, ShardSampler)]
        return any(isinstance(p, DistributedSampler) and p.num_replicas > 1 for p in theirs)

    def _repeat_ending(self, loader: Any, epoch: int, mark: Mark, seed: int | None = None) -> None:
        self._read_sampler(loader, epoch, seed, mark).repeat_ending()

    def _unfinished(self, mark: Mark) -> Mark:
        """A mark up to which a sampler is read again, even if it had run out there."""
        return {**mark, "exhausted": False} if self._generators() and not mark["state"] else mark

    def _generators(self) -> list[torch.Generator]:
        """Those that the user has given to torch's samplers."""
        found = (getattr(part, "generator", None) for part in self._parts)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _set_generators(self, saved: Mapping[str, Any]) -> None:
        for generator, state in zip(self._generators(), saved.get("generators", ()), strict=False):
            generator.set_state(state)

    def _chance_of(self, start: Position) -> dict[str, Any]:
        """What decides the draws of the user's sampler in this pass, for a resume to draw again.

        The seed comes from the global generators, so whether ranks draw the same is still for the
        user's own seeds to say.
        """
        self._set_generators(start.sources)
        seed = start.sources.get("seed")
        if not (start.batches or seed or isinstance(self._parts[-1], _DRAW_NOTHING)):
            seed = random_state.derive_seed(random_state.fingerprint(), start.epoch)
        return {"seed": seed, "generators": [each.get_state() for each in self._generators()]}

    def _our_fetches(self, loader: Any, sampler: ShardSampler, start: Position) -> tuple[Any, int]:
        runs = [sampler.positions(start.samples)]
        if sampler.tail == "exact":
            runs = list(itertools.starmap(range, runs_left(loader, sampler, start)))
        fetches: Any = Fetches(range(sum(map(len, runs))), sampler.indices(start.epoch, runs))
        if loader.batch_size is not None:
            fetches = BatchSampler(fetches, loader.batch_size, loader.drop_last)
        return iter(fetches), len(fetches)

    def _users_fetches(
        self, loader: Any, start: Position, seed: int | None, marks: collections.deque[Mark]
    ) -> Iterator[Any]:
        """Each fetch leaves in `marks` the sampler's place after it, which runs ahead of ours."""
        mark = start.sources.get("sampler") or (
            {"rounds": start.batches, "state": None, "initial": None} if start.batches else None
        )
        reader = self._read_sampler(loader, start.epoch, seed, mark and self._unfinished(mark))
        shares_out = self._shares_out and not self._settings.group.is_alone()
        unbatched = self._gives_batches or loader.batch_size is None
        for number, items in enumerate(reader):
            if shares_out and not number:
                self._settings.agreement.claim(agreement.SAME_INDICES, fingerprint(items))
            own = self._own_part(loader, items) if shares_out else items
            is_dropped = loader.drop_last and not unbatched and len(own) < loader.batch_size
            if own and not is_dropped:
                marks.append(reader.mark)
                yield own[0] if unbatched else own

    def _read_sampler(self, loader: Any, epoch: int, seed: int | None, mark: Mark | None) -> Reader:
        size, group = 1 if self._gives_batches else loader.batch_size or 1, self._settings.group
        share = Share(size, seed=seed)
        if self._shares_out:
            shared_seed = random_state.derive_seed(self._settings.seed, epoch)
            share = Share(size * (1 if group.is_alone() else group.size), seed=shared_seed)
        self._reader = Reader(self._sampler, self._keeper, share.seed, lambda: share, mark)
        self._reader_epoch, self._reader_seed = epoch, seed
        return self._reader

    def _own_part(self, loader: Any, items: list[Any]) -> list[Any]:
        """This rank's items of one round. For training, a short last round is evened out."""
        group = self._settings.group
        if self._settings.train and (extra := len(items) % group.size):
            if self._drops_tail(loader):
                items = items[:-extra]
            else:
                items = items + list(itertools.islice(itertools.cycle(items), group.size - extra))
        return items[group.rank :: group.size]

    def _drops_tail(self, loader: Any) -> bool:
        return bool(loader.drop_last or getattr(self._sampler, "drop_last", False))

    def _compared_with_other_ranks(self, fetches: Iterable[Any]) -> Iterator[Any]:
        """Have ranks check that a sampler which was taken to be each one's own is so."""
        settings, fetches = self._settings, iter(fetches)
        is_split = any(
            isinstance(p, DistributedSampler) and p.num_replicas > 1 for p in self._parts
        )
        if settings.shard is not True or settings.group.size == 1 or is_split:
            yield from fetches
            return
        population = _whole_population(self._parts[-1])
        if population is not None:
            settings.agreement.claim(agreement.OWN_INDICES, fingerprint(population))
        first: list[Any] = []
        for fetch in fetches:
            first += fetch if isinstance(fetch, list) else [fetch]
            if len(first) >= _COMPARED:
                settings.agreement.claim(agreement.OWN_INDICES, repr(first[:_COMPARED]))
                yield fetch
                yield from fetches
                return
            yield fetch
        if first and not self._reader_seed:  # so few draws could be equal by chance
            settings.agreement.claim(agreement.OWN_INDICES, repr(first))

    def _seeds(self, start: Position) -> Iterator[int | None]:
        """The seed under which a worker loads each batch."""
        settings = self._settings
        for number in itertools.count(start.batches):
            yield settings.own_seed(start.epoch, number) if settings.seeds_workers else None

    def _for_workers(self, loader: Any, fetches: Iterable[Any], start: Position) -> Iterator[Fetch]:
        tells_epoch = loader.persistent_workers and hasattr(loader.dataset, "set_epoch")
        for indices, seed in zip(fetches, self._seeds(start), strict=False):
            yield Fetch(indices, seed, start.epoch if tells_epoch else None)


def runs_left(loader: Any, sampler: ShardSampler, place: Position) -> list[list[int]]:
    """What is left at `place` of this rank's exact share, as the start and stop of each run.

    That is the rest of one block, unless the iteration has been resumed on other ranks.
    """
    block = sampler.positions(0)
    batches, runs = place.sources.get("left", (0, [[block.start, block.stop]]))
    return take(runs, (place.batches - batches) * (loader.batch_size or 1))


def _whole_population(sampler: Any) -> Any:
    """For a sampler of torch's that yields all of some indices, in whichever order, those."""
    if isinstance(sampler, SubsetRandomSampler):
        return torch.as_tensor(sampler.indices, device="cpu").sort().values
    if isinstance(sampler, (RandomSampler, WeightedRandomSampler)) and not sampler.replacement:
        count = len(sampler.data_source if isinstance(sampler, RandomSampler) else sampler.weights)
        return count if len(sampler) >= count else None
    return len(sampler) if isinstance(sampler, SequentialSampler) else None


def _marked(
    batches: Iterator[Any], marks: collections.deque[Mark], chance: Mapping[str, Any]
) -> Iterator[Delivery]:
    for batch in batches:
        delivery = batch if type(batch) is Delivery else Delivery(batch, {})
        delivery.sources.update(chance, sampler=marks.popleft())
        yield delivery
