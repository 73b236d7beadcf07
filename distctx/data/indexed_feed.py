"""Feeding a loader from a map-style dataset."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
from distctx.data.feed import Feed, Settings, count_batches, states_to_carry
from distctx.data.position import Position, slice_runs
from distctx.data.reader import Mark, Reader, Share, ending_at, is_stateful
from distctx.data.sampler import ShardSampler
from distctx.data.workers import Delivery, Fetch, collate_with_state
from distctx.errors import UsageError

#: How many indices ranks compare. It is enough that they do not draw the same ones by chance.
_COMPARED = 8
#: Samplers that draw nothing from the global generators.
_DETERMINISTIC = (list, tuple, range, SequentialSampler, DistributedSampler)


class _NextFetches:
    """The sampler that torch's iterator sees. A persistent iterator keeps it between iterations."""

    fetches: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetches)


class IndexedFeed(Feed):
    """Chooses the indices that each iteration fetches, and skips consumed ones without loading.

    A *fetch* is what torch loads in one step: a list of indices, or one index without batching.

    Args:
        settings: The loader's settings.
        sampler: The user's sampler or batch sampler, or else our `ShardSampler`.
        inner: The sampler inside a batch sampler, if there is one.
    """

    #: The epoch, the reader and the seed of the latest iteration over the user's sampler.
    _latest: tuple[int, Reader, int | None] | None

    def __init__(self, settings: Settings, sampler: Any, inner: Any = None) -> None:
        super().__init__(settings)
        self._sampler, self._next = sampler, _NextFetches()
        self._samplers = [each for each in (sampler, inner) if each is not None]
        self._divides = settings.shard == "sampler"
        if self._divides and any(isinstance(each, DistributedSampler) for each in self._samplers):
            raise UsageError(
                "shard='sampler' divides a sampler that is the same on every rank, but a "
                "DistributedSampler is already one rank's part. Leave shard= out."
            )

    def start(
        self, loader: Any, start: Position, needs_own_workers: bool
    ) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        marks: collections.deque[Mark] = collections.deque()
        if isinstance(self._sampler, ShardSampler):
            fetches, length = self._our_fetches(loader, self._sampler.effective(), start)
        else:
            randomness = self._randomness_of(start)
            fetches = self._users_fetches(loader, start, randomness["seed"], marks)
            if self._settings.shard is True and self._settings.group.size > 1:
                fetches = self._compared_with_other_ranks(fetches, randomness["seed"])
            try:
                length = self.length(loader) - start.batches
            except TypeError:
                length = None
        replaced: dict[str, Any] = {
            "sampler" if loader.batch_sampler is None else "batch_sampler": self._next
        }
        states = {}
        if loader.num_workers:
            fetches = self._for_workers(loader, fetches, start)
            if is_stateful(loader.dataset):
                replaced["collate_fn"] = functools.partial(collate_with_state, loader.collate_fn)
                states = {**self._carried, **start.sources}
        self._next.fetches = fetches
        batches = self._start_torchs_iterator(loader, start, states, needs_own_workers, **replaced)
        if not isinstance(self._sampler, ShardSampler):
            batches = _with_marks(batches, marks, randomness)
        return batches, length

    def end(self, loader: Any, position: Position, ran_out: bool) -> None:
        """See `Feed.end`."""
        self._carried.update(states_to_carry(loader, position))

    def length(self, loader: Any) -> int:
        """See `Feed.length`."""
        count, group = len(self._sampler), self._settings.group
        if self._divides and not group.is_alone():
            count, extra = divmod(count, group.size)
            if self._settings.train:
                count += bool(extra) and not self._drops_tail(loader)
            else:
                count += group.rank < extra
        return count_batches(loader, count)

    def extra_state(self, loader: Any, is_mid_iteration: bool) -> dict[str, Any]:
        """The state of the dataset in this process, and between iterations that of the sampler."""
        own: dict[str, Any] = {"carried": dict(self._carried)} if self._carried else {}
        if is_stateful(loader.dataset):
            own["dataset"] = copy.deepcopy(loader.dataset.state_dict())
        if not is_mid_iteration and self._generators():
            own.update(self._generator_states())
        if not is_mid_iteration and self._latest:
            epoch, reader, seed = self._latest
            if reader.ending:
                own["ending"] = (epoch, reader.ending, seed)
        return own

    def load_extra_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """See `Feed.load_extra_state`."""
        self._carried = dict(own.get("carried", {}))
        if "dataset" in own and is_stateful(loader.dataset):
            loader.dataset.load_state_dict(copy.deepcopy(own["dataset"]))
        if "ending" in own:
            self._new_reader(loader, *own["ending"]).repeat_ending()
        self._set_generators(own)

    def seek(self, loader: Any, position: Position) -> None:
        """See `Feed.seek`."""
        mark = position.sources.get("sampler")
        ending = ending_at(mark)
        if mark and self._generators():  # a generator gets there only by repeating its draws
            self._set_generators(position.sources)
            ending = {**self._unfinished(mark), "final": True}
        if ending:
            seed = position.sources.get("seed")
            self._new_reader(loader, position.epoch, ending, seed).repeat_ending()

    def remember(self, undo: contextlib.ExitStack) -> None:
        """See `Feed.remember`."""
        super().remember(undo)
        undo.callback(self._set_generators, self._generator_states())

    def is_split_by_user(self, loader: Any) -> bool:
        """See `Feed.is_split_by_user`."""
        return any(_is_split(each) for each in self._samplers if not isinstance(each, ShardSampler))

    def _unfinished(self, mark: Mark) -> Mark:
        """A mark up to which a sampler is read again, even if it had run out there."""
        return {**mark, "exhausted": False} if self._generators() and not mark["state"] else mark

    def _generators(self) -> list[torch.Generator]:
        """The generators that the user has given to torch's samplers."""
        found = (getattr(each, "generator", None) for each in self._samplers)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _generator_states(self) -> dict[str, Any]:
        return {"generators": [each.get_state() for each in self._generators()]}

    def _set_generators(self, saved: Mapping[str, Any]) -> None:
        for generator, state in zip(self._generators(), saved.get("generators", ()), strict=False):
            generator.set_state(state)

    def _randomness_of(self, start: Position) -> dict[str, Any]:
        """The seed and generator states from which a resumed run repeats this iteration's draws.

        The seed comes from the global generators, so the user's own seeds still decide whether
        ranks draw the same indices.
        """
        self._set_generators(start.sources)
        seed = start.sources.get("seed")
        if not (start.batches or seed or isinstance(self._samplers[-1], _DETERMINISTIC)):
            seed = random_state.derive_seed(random_state.fingerprint(), start.epoch)
        return {"seed": seed, **self._generator_states()}

    def _our_fetches(self, loader: Any, sampler: ShardSampler, start: Position) -> tuple[Any, int]:
        """The remaining fetches of our own sampler, and their number."""
        runs = [sampler.positions(start.samples)]
        if sampler.tail == "exact":
            runs = list(itertools.starmap(range, runs_left(loader, sampler, start)))
        fetches: Iterable[Any] = sampler.indices(start.epoch, runs)
        if loader.batch_size is not None:
            fetches = BatchSampler(fetches, loader.batch_size, loader.drop_last)
        return iter(fetches), count_batches(loader, sum(map(len, runs)))

    def _users_fetches(
        self, loader: Any, start: Position, seed: int | None, marks: collections.deque[Mark]
    ) -> Iterator[Any]:
        """The remaining fetches of the user's sampler.

        Prefetching reads the sampler ahead of the loop, so the sampler's position after each fetch
        is queued in `marks` until the batch arrives.
        """
        mark = start.sources.get("sampler") or (
            {"rounds": start.batches, "state": None, "initial": None} if start.batches else None
        )
        reader = self._new_reader(loader, start.epoch, mark and self._unfinished(mark), seed)
        divides = self._divides and not self._settings.group.is_alone()
        for number, items in enumerate(reader):
            if divides and not number:
                self._settings.agreement.claim(agreement.SAME_INDICES, fingerprint(items))
            own = self._own_part(loader, items) if divides else items
            if count_batches(loader, len(own)):  # which is 0 for a batch that drop_last drops
                marks.append(reader.mark)
                # With a batch sampler, batch_size is None and each item is a list of indices.
                yield own[0] if loader.batch_size is None else own

    def _new_reader(
        self, loader: Any, epoch: int, mark: Mark | None, seed: int | None = None
    ) -> Reader:
        """Begin to read the user's sampler from `mark`."""
        size, group = loader.batch_size or 1, self._settings.group
        share = Share(size, seed=seed)
        if self._divides:
            shared_seed = random_state.derive_seed(self._settings.seed, epoch)
            share = Share(size * (1 if group.is_alone() else group.size), seed=shared_seed)
        holder = next(filter(is_stateful, self._samplers), self._sampler)
        reader = Reader(self._sampler, holder, share.seed, lambda: share, mark)
        self._latest = epoch, reader, seed
        return reader

    def _own_part(self, loader: Any, items: list[Any]) -> list[Any]:
        """This rank's items of one round. For training, a short last round is padded or cut."""
        group = self._settings.group
        if self._settings.train and (extra := len(items) % group.size):
            if self._drops_tail(loader):
                items = items[:-extra]
            else:
                items = items + list(itertools.islice(itertools.cycle(items), group.size - extra))
        return items[group.rank :: group.size]

    def _drops_tail(self, loader: Any) -> bool:
        return bool(loader.drop_last or getattr(self._sampler, "drop_last", False))

    def _compared_with_other_ranks(self, fetches: Iterable[Any], seed: int | None) -> Iterator[Any]:
        """Yield `fetches`, and have the ranks check that their samplers give different indices."""
        if any(map(_is_split, self._samplers)):
            yield from fetches
            return
        claim = functools.partial(self._settings.agreement.claim, agreement.OWN_INDICES)
        population = _full_population(self._samplers[-1])
        if population is not None:
            claim(fingerprint(population))
        first: list[Any] = []
        for fetch in fetches:
            if len(first) < _COMPARED:
                first += fetch if isinstance(fetch, list) else [fetch]
                if len(first) >= _COMPARED:
                    claim(repr(first[:_COMPARED]))
            yield fetch
        # So few indices could be equal by chance if the sampler is random.
        if 0 < len(first) < _COMPARED and not seed:
            claim(repr(first))

    def _seeds(self, start: Position) -> Iterator[int | None]:
        """The seed under which a worker loads each batch."""
        settings = self._settings
        for number in itertools.count(start.batches):
            yield settings.own_seed(start.epoch, number) if settings.seeds_workers else None

    def _for_workers(self, loader: Any, fetches: Iterable[Any], start: Position) -> Iterator[Fetch]:
        sends_epoch = loader.persistent_workers and hasattr(loader.dataset, "set_epoch")
        for indices, seed in zip(fetches, self._seeds(start), strict=False):
            yield Fetch(indices, seed, start.epoch if sends_epoch else None)


def runs_left(loader: Any, sampler: ShardSampler, position: Position) -> list[list[int]]:
    """With `tail="exact"`, what this rank has left to read at `position`, as runs of indices.

    That is the rest of one block, unless the iteration was resumed on another number of ranks.
    """
    block = sampler.positions(0)
    batches, runs = position.sources.get("left", (0, [[block.start, block.stop]]))
    return slice_runs(runs, (position.batches - batches) * (loader.batch_size or 1))


def _is_split(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1


def _full_population(sampler: Any) -> Any:
    """If one of torch's samplers yields every index of a known set, that set or its size.

    Two such samplers yield the same samples even if they shuffle differently.
    """
    if isinstance(sampler, SubsetRandomSampler):
        return torch.as_tensor(sampler.indices, device="cpu").sort().values
    if isinstance(sampler, (RandomSampler, WeightedRandomSampler)) and not sampler.replacement:
        count = len(sampler.data_source if isinstance(sampler, RandomSampler) else sampler.weights)
        return count if len(sampler) >= count else None
    return len(sampler) if isinstance(sampler, SequentialSampler) else None


def _with_marks(
    batches: Iterator[Any], marks: collections.deque[Mark], randomness: Mapping[str, Any]
) -> Iterator[Delivery]:
    """Attach to each batch what is needed to resume the user's sampler after it."""
    for batch in batches:
        delivery = batch if type(batch) is Delivery else Delivery(batch, {})
        delivery.sources.update(randomness, sampler=marks.popleft())
        yield delivery
