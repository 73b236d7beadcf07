"""Recording the batches that a rank trains on, and replaying all ranks' batches on one rank.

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

from distctx._internal import frames, nested, observer, random_state
from distctx._internal.patches import Patches
from distctx.check.noise import Noise
from distctx.check.records import CallSite, LoaderRecord, Plan, Record
from distctx.collectives.objects import fingerprint
from distctx.data.cursor import END
from distctx.data.loader import Loader
from distctx.data.workers import Delivery

_EVALUATION_BATCHES = 2
_MOST_PROBES, _PROBING_SECONDS = 2000, 1.0


class _Kept(NamedTuple):
    """A batch, with its samples as `Record.samples` has them."""

    batch: Any
    samples: bytes | None


def collate_and_keep(collate: Callable[[Any], Any], is_batched: bool, samples: Any) -> _Kept:
    """Call the script's `collate_fn`, and keep the samples along with the batch.

    `noise.py` recognizes this function by its name, and fixes the noise that is drawn inside it.
    """

    def own(_: Any, leaf: Any) -> Any:  # a view would be pickled with all of its storage
        return leaf.clone() if torch.is_tensor(leaf) else leaf

    kept = None
    if is_batched and isinstance(samples, list):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            kept = pickle.dumps(nested.map_leaves(own, samples))
    return _Kept(collate(samples), kept)


class LoaderObserver(observer.Observer):
    """The part of a `Recorder` that watches loaders, both ours and plain `DataLoader`s.

    Args:
        plan: The run's plan.

    Attributes:
        record: What the rank will report.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self.record = plan, Record(data_parallel=range(plan.ranks))
        self._noise = Noise(self.record, plan.fixes_noise)
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        #: Each training loader by its `id`, which stays unique because the loader is kept too.
        self._loaders: dict[int, tuple[Any, CallSite]] = {}
        self._pid, self._is_fetching = os.getpid(), False
        Patches().intercept(DataLoader, "__iter__", self._iterate_plain)

    def made_loader(self, loader: Any, train: bool) -> None:
        """See `Observer.made_loader`."""
        if not train:
            return
        site = self._call_site("made")
        self._loaders[id(loader)] = loader, site
        is_global = bool(getattr(loader, "global_batch_size", None))
        self.record.loaders[site] = LoaderRecord(is_global=is_global)
        if self._plan.fixes_noise and isinstance(loader, Loader):
            loader.collate_fn = _keeping(loader)

    def limit(self, loader: Any) -> int | None:
        """See `Observer.limit`."""
        if self._plan.limits is None:
            return None
        if id(loader) in self._loaders:
            return self._plan.limits.get(self._loaders[id(loader)][1])
        # Before training, the script may read a loader in full, for statistics or a vocabulary.
        has_trained = self.record.updates or any(s is not None for s in self.record.restored)
        return _EVALUATION_BATCHES if has_trained else None

    def batches(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """See `Observer.batches`."""
        if id(loader) not in self._loaders:
            return batches
        seen, site = self.record.loaders[self._loaders[id(loader)][1]], self._call_site("read")
        with contextlib.suppress(TypeError):
            seen.length = len(loader)
            if isinstance(loader.sampler, DistributedSampler):
                seen.items = len(loader.dataset)
        every = [rank.samples[site] for rank in self._plan.replays if site in rank.samples]
        if every and not seen.is_global:
            collate = loader.collate_fn if isinstance(loader, Loader) else _keeping(loader)
            batches = map(collate, _joined(every))
        return self._recorded(batches, seen, self.record.samples.setdefault(site, []))

    def probe_datasets(self) -> None:
        """Record which samples the first indices of each dataset give, if the ranks divide it."""
        for loader, site in self._loaders.values():
            seen, deadline = self.record.loaders[site], time.monotonic() + _PROBING_SECONDS
            if getattr(loader.sampler, "num_replicas", 1) == 1 or not seen.items:
                continue
            if isinstance(loader.dataset, Subset):
                seen.probes = [str(int(index)) for index in loader.dataset.indices]
                continue
            while len(seen.probes) < min(seen.items, _MOST_PROBES) and time.monotonic() < deadline:
                random_state.seed_host(0)  # so that an augmentation does not hide an equal item
                seen.probes.append(_digest_of(loader.dataset[len(seen.probes)]))

    def _iterate_plain(self, _: type, iterate: Callable[[Any], Any], loader: Any) -> Any:
        """Replaces `DataLoader.__iter__`. A loader is for training if gradients are enabled."""
        is_for_training = torch.is_grad_enabled() and not self._is_fetching
        if isinstance(loader, Loader) or os.getpid() != self._pid or not is_for_training:
            return iterate(loader)
        if id(loader) not in self._loaders:
            self.made_loader(loader, train=True)
        twin = loader
        if self._plan.fixes_noise:
            twin = copy.copy(loader)
            twin.collate_fn = _keeping(loader)
        return self.batches(loader, iterate(twin))

    def _recorded(
        self, batches: Iterator[Any], seen: LoaderRecord, kept: list[Any]
    ) -> Iterator[Any]:
        """Yield the batches as the script expects them, and move their samples into `kept`."""
        while True:
            self._is_fetching = True
            item = next(batches, END)
            self._is_fetching = False
            if item is END:
                return
            batch = item.batch if type(item) is Delivery else item
            if type(batch) is _Kept:
                kept.append(batch.samples)
                batch = batch.batch
            seen.batches += 1
            self.record.pending.batches.append(_digest_of(batch))
            self._noise.begin_batch()
            yield Delivery(batch, item.sources) if type(item) is Delivery else batch

    def _call_site(self, event: str) -> CallSite:
        # Skip libraries, since a progress bar iterates at another line on ranks where it is off.
        users = frames.user_frames(sys._getframe())
        own = next((f for f in users if not frames.is_library(f.f_code.co_filename)), None)
        line = frames.user_line(own) if own else "the script"
        self._counts[event, line] += 1
        return line, self._counts[event, line]


def _keeping(loader: Any) -> Callable[[Any], _Kept]:
    is_batched = loader.batch_size is not None or loader.batch_sampler is not None
    return functools.partial(collate_and_keep, loader.collate_fn, is_batched)


def _joined(every: list[list[bytes | None]]) -> Iterator[list[Any]]:
    """Yield the samples of all ranks for each batch. If all had the same, they come only once."""
    ranks = [[pickle.loads(each) for each in own if each is not None] for own in every]
    if len(set(map(_digest_of, ranks))) == 1:
        ranks = ranks[:1]
    for batches in itertools.zip_longest(*ranks, fillvalue=()):
        yield list(itertools.chain(*batches))


def _digest_of(batch: Any) -> str:
    """A digest of the plain values in a batch. That of another object may depend on its address."""
    plain = (torch.Tensor, str, bytes, int, float)
    leaves = [leaf for _, leaf in nested.leaves(batch)]
    return fingerprint([x for x in leaves if isinstance(x, plain) or hasattr(x, "__array__")])
