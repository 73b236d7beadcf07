"""Noting the batches that a rank trains on, and giving one rank those of another run.

Batches are joined before they are collated. Each is kept as its list of samples, and the script's
own `collate_fn` then makes one batch of all ranks' lists, so that padding and layout are its own.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from distctx._internal import frames, nested, random_state
from distctx._internal.patches import Patches
from distctx.check.records import Feed, Place, Plan, Record
from distctx.collectives.objects import fingerprint
from distctx.data.loader import Loader
from distctx.data.workers import Delivery

_EVALUATION_BATCHES = 2
_MOST_PROBES, _PROBING_SECONDS = 2000, 1.0


class _Kept(NamedTuple):
    """A batch, with its samples as `Record.samples` has them."""

    batch: Any
    samples: bytes | None


def collate_and_keep(collate: Callable[[Any], Any], is_batched: bool, samples: Any) -> _Kept:
    """Stands in for a `collate_fn`. `noise` knows it by its name, and tames what it draws."""

    def own(_: Any, leaf: Any) -> Any:  # or a row would be pickled with all of its table
        return leaf.clone() if torch.is_tensor(leaf) else leaf

    kept = None
    if is_batched and isinstance(samples, list):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            kept = pickle.dumps(nested.map_leaves(own, samples))
    return _Kept(collate(samples), kept)


class Feeding:
    """Watches a rank's loaders, both ours and plain `DataLoader`s.

    Args:
        plan: The run's.
        record: The rank's.
        on_batch: Is given the digest of each training batch.
    """

    def __init__(self, plan: Plan, record: Record, on_batch: Callable[[str], None]) -> None:
        self._plan, self._record, self._on_batch = plan, record, on_batch
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        #: Each training loader by its `id`, which stays unique as the loader is kept too.
        self._loaders: dict[int, tuple[Any, Place]] = {}
        self._pid, self._is_fetching = os.getpid(), False
        Patches().intercept(DataLoader, "__iter__", self._iterate_plain)

    def add(self, loader: Any) -> None:
        """Take a loader to be for training."""
        place = self._place("made")
        self._loaders[id(loader)] = loader, place
        is_global = bool(getattr(loader, "global_batch_size", None))
        self._record.feeds[place] = Feed(is_global=is_global)
        if self._plan.is_tamed and isinstance(loader, Loader):
            loader.collate_fn = _keeping(loader)

    def limit(self, loader: Any) -> int | None:
        """See `Observer.limit`."""
        if self._plan.limits is None:
            return None
        if id(loader) in self._loaders:
            return self._plan.limits.get(self._loaders[id(loader)][1])
        # Before training, it may be read for statistics or a vocabulary.
        has_trained = self._record.updates or any(s is not None for s in self._record.restored)
        return _EVALUATION_BATCHES if has_trained else None

    def batches(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """See `Observer.batches`."""
        if id(loader) not in self._loaders:
            return batches
        feed, place = self._record.feeds[self._loaders[id(loader)][1]], self._place("read")
        with contextlib.suppress(TypeError):
            feed.length = len(loader)
            if isinstance(loader.sampler, DistributedSampler):
                feed.items = len(loader.dataset)
        every = [rank.samples[place] for rank in self._plan.like if place in rank.samples]
        if every and not feed.is_global:
            collate = loader.collate_fn if isinstance(loader, Loader) else _keeping(loader)
            batches = map(collate, _joined(every))
        return self._noted(batches, feed, self._record.samples.setdefault(place, []))

    def probe_datasets(self) -> None:
        """Note what the first indices of each dataset stand for, if the ranks share it out."""
        for loader, place in self._loaders.values():
            feed, deadline = self._record.feeds[place], time.monotonic() + _PROBING_SECONDS
            if getattr(loader.sampler, "num_replicas", 1) == 1 or not feed.items:
                continue
            if isinstance(loader.dataset, Subset):
                feed.probes = [str(int(index)) for index in loader.dataset.indices]
                continue
            while len(feed.probes) < min(feed.items, _MOST_PROBES) and time.monotonic() < deadline:
                random_state.seed_host(0)  # so that an augmentation does not hide an equal item
                feed.probes.append(_digest_of(loader.dataset[len(feed.probes)]))

    def _iterate_plain(self, _: type, iterate: Callable[[Any], Any], loader: Any) -> Any:
        is_for_training = torch.is_grad_enabled() and not self._is_fetching
        if isinstance(loader, Loader) or os.getpid() != self._pid or not is_for_training:
            return iterate(loader)
        if id(loader) not in self._loaders:
            self.add(loader)
        twin = copy.copy(loader) if self._plan.is_tamed else loader
        if self._plan.is_tamed:
            twin.collate_fn = _keeping(loader)
        return self.batches(loader, iterate(twin))

    def _noted(self, batches: Iterator[Any], feed: Feed, kept: list[Any]) -> Iterator[Any]:
        while True:
            self._is_fetching = True
            fetched = list(itertools.islice(batches, 1))
            self._is_fetching = False
            if not fetched:
                return
            (item,) = fetched
            batch = item.batch if type(item) is Delivery else item
            if type(batch) is _Kept:
                kept.append(batch.samples)
                batch = batch.batch
            feed.batches += 1
            self._on_batch(_digest_of(batch))
            yield Delivery(batch, item.sources) if type(item) is Delivery else batch

    def _place(self, event: str) -> Place:
        # Not a library's line, since a progress bar has another on the ranks where it is off.
        users = frames.user_frames(sys._getframe())
        own = next((f for f in users if not frames.is_library(f.f_code.co_filename)), None)
        line = frames.user_line(own) if own else "the script"
        self._counts[event, line] += 1
        return line, self._counts[event, line]


def _keeping(loader: Any) -> Callable[[Any], _Kept]:
    is_batched = loader.batch_size is not None or loader.batch_sampler is not None
    return functools.partial(collate_and_keep, loader.collate_fn, is_batched)


def _joined(every: list[list[bytes | None]]) -> Iterator[list[Any]]:
    """The samples of all ranks, for each batch. If all ranks have the same, those count once."""
    ranks = [[pickle.loads(each) for each in own if each is not None] for own in every]
    if len(set(map(_digest_of, ranks))) == 1:
        ranks = ranks[:1]
    for batches in itertools.zip_longest(*ranks, fillvalue=()):
        yield list(itertools.chain(*batches))


def _digest_of(batch: Any) -> str:
    """Other objects may show their address, or compare by it."""
    plain = (torch.Tensor, str, bytes, int, float)
    leaves = [leaf for _, leaf in nested.leaves(batch)]
    return fingerprint([x for x in leaves if isinstance(x, plain) or hasattr(x, "__array__")])
