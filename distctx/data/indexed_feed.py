"""Feeding a loader from a map-style dataset."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from distctx._internal import frames, random_state
from distctx.data.feed import Feed, Settings
from distctx.data.position import Position
from distctx.data.reader import Mark, Reader, Share, ending_at, is_stateful
from distctx.data.sampler import ShardSampler
from distctx.data.workers import CollateWithState, Delivery, Fetch
from distctx.errors import UsageError

# Enough indices that ranks do not draw the same ones by chance.
_COMPARED = 8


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
        self._compared = False
        if self._shares_out and any(isinstance(p, DistributedSampler) for p in self._parts):
            raise UsageError(
                "shard='sampler' shares out a sampler that is the same on every rank, but a "
                "DistributedSampler is already one rank's. Leave shard= out."
            )

    def start(self, loader: Any, start: Position, site: str) -> tuple[Iterator[Any], int | None]:
        """See `Feed.start`."""
        marks: collections.deque[Mark] = collections.deque()
        fetches: Iterable[Any]
        if isinstance(self._sampler, ShardSampler):
            fetches, length = self._our_fetches(loader, self._sampler, start)
        else:
            fetches = self._users_fetches(loader, start, marks)
            fetches = self._compared_with_other_ranks(fetches, site)
            try:
                length = self.length(loader) - start.batches
            except TypeError:
                length = None
        replaced, states = {}, {}
        if loader.num_workers:
            fetches = self._for_workers(loader, fetches, start)
            if is_stateful(loader.dataset):
                replaced, states = {"collate_fn": CollateWithState(loader.collate_fn)}, start.own
        self._fetches.remaining = fetches
        batches = self._start_torchs_iterator(loader, start, states, **replaced)
        if not isinstance(self._sampler, ShardSampler):
            batches = _marked(batches, marks)
        return batches, length

    def length(self, loader: Any) -> int:
        """See `Feed.length`."""
        count, group = len(self._sampler), self._settings.group
        if self._shares_out:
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
        own = {}
        if is_stateful(loader.dataset):
            own["dataset"] = copy.deepcopy(loader.dataset.state_dict())
        if self._reader and self._reader.ending and not in_a_pass:
            own["ending"] = (self._reader_epoch, self._reader.ending)
        return own

    def load_lasting_state(self, loader: Any, own: Mapping[str, Any]) -> None:
        """See `Feed.load_lasting_state`."""
        if "dataset" in own and is_stateful(loader.dataset):
            loader.dataset.load_state_dict(copy.deepcopy(own["dataset"]))
        if "ending" in own:
            self._read_sampler(loader, *own["ending"]).repeat_ending()

    def go_to(self, loader: Any, place: Position) -> None:
        """See `Feed.go_to`."""
        if ending := ending_at(place.own.get("sampler")):
            self.load_lasting_state(loader, {"ending": (place.epoch, ending)})

    def why_inexact(self, loader: Any, in_a_pass: bool) -> str | None:
        """See `Feed.why_inexact`."""
        if in_a_pass and loader.num_workers > 1 and not getattr(loader, "in_order", True):
            return "in_order=False leaves unknown which batches were consumed"
        if loader.persistent_workers and is_stateful(loader.dataset):
            return "persistent workers keep the dataset's state from one epoch to the next"
        if self._order_can_be_repeated(loader):
            return None
        if any(getattr(part, "generator", None) is not None for part in self._parts):
            return "its sampler has a generator of its own, and no set_epoch or state_dict"
        if in_a_pass and not self._shares_out:
            return "its sampler has no set_epoch or state_dict, and may shuffle"
        return None

    def _order_can_be_repeated(self, loader: Any) -> bool:
        if isinstance(self._parts[-1], (list, tuple, range, SequentialSampler)):
            return True
        if self._reader and self._reader.has_state():
            return True
        parts = (*self._parts, loader.dataset)
        return is_stateful(self._keeper) or any(hasattr(part, "set_epoch") for part in parts)

    def _our_fetches(self, loader: Any, sampler: ShardSampler, start: Position) -> tuple[Any, int]:
        fetches: Any = Fetches(
            sampler.positions(start.samples), sampler.indices(start.epoch, start.samples)
        )
        if loader.batch_size is not None:
            fetches = BatchSampler(fetches, loader.batch_size, loader.drop_last)
        skip = start.batches if sampler.tail == "exact" else 0
        return itertools.islice(fetches, skip, None), len(fetches) - skip

    def _users_fetches(
        self, loader: Any, start: Position, marks: collections.deque[Mark]
    ) -> Iterator[Any]:
        """Each fetch leaves in `marks` the sampler's place after it, which runs ahead of ours."""
        mark = start.own.get("sampler") or (
            {"rounds": start.batches, "state": None, "initial": None} if start.batches else None
        )
        reader = self._read_sampler(loader, start.epoch, mark)
        unbatched = self._gives_batches or loader.batch_size is None
        for items in reader:
            own = self._own_part(loader, items) if self._shares_out else items
            is_dropped = loader.drop_last and not unbatched and len(own) < loader.batch_size
            if own and not is_dropped:
                marks.append(reader.mark)
                yield own[0] if unbatched else own

    def _read_sampler(self, loader: Any, epoch: int, mark: Mark | None) -> Reader:
        size = 1 if self._gives_batches else loader.batch_size or 1
        share = Share(size)
        if self._shares_out:
            seed = random_state.derive_seed(self._settings.seed, epoch)
            share = Share(size * self._settings.group.size, seed=seed)
        self._reader = Reader(self._sampler, self._keeper, share.seed, lambda: share, mark)
        self._reader_epoch = epoch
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

    def _compared_with_other_ranks(self, fetches: Iterable[Any], site: str) -> Iterator[Any]:
        """Warn if a sampler that was taken to be this rank's own gives all ranks the same."""
        group = self._settings.group
        first: list[Any] = []
        comparing = self._settings.shard is True and group.size > 1 and not self._compared
        for fetch in fetches:
            if comparing:
                first += fetch if isinstance(fetch, list) else [fetch]
                if len(first) >= _COMPARED:
                    self._compare(first, site)
                    comparing = False
            yield fetch
        if comparing and first:
            self._compare(first, site)

    def _compare(self, indices: list[Any], site: str) -> None:
        def conclude(same: bool) -> None:
            if same and not self._compared:
                frames.warn(
                    f"the {type(self._sampler).__name__} that was given to ctx.loader yields the "
                    "same indices on every rank, so each sample is used once a rank. To share "
                    'them out, pass shard="sampler". If this is meant, pass shard=False.'
                )
            self._compared = True

        self._settings.group.communicator.claims.doubt(site, repr(indices[:_COMPARED]), conclude)

    def _for_workers(self, loader: Any, fetches: Iterable[Any], start: Position) -> Iterator[Fetch]:
        settings = self._settings
        tells_epoch = loader.persistent_workers and hasattr(loader.dataset, "set_epoch")
        for number, indices in enumerate(fetches, start.batches):
            seed = settings.own_seed(start.epoch, number) if settings.seeds_workers else None
            yield Fetch(indices, seed, start.epoch if tells_epoch else None)


def _marked(batches: Iterator[Any], marks: collections.deque[Mark]) -> Iterator[Delivery]:
    for batch in batches:
        delivery = batch if type(batch) is Delivery else Delivery(batch, {})
        delivery.own["sampler"] = marks.popleft()
        yield delivery
