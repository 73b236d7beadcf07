"""The sampler, and the defaults that it shares with the loader."""

from __future__ import annotations

import copy
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal, get_args

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from distctx._internal.random_state import check_seed
from distctx.collectives.group import Group
from distctx.data.agreement import Agreement
from distctx.data.cursor import Cursor
from distctx.data.position import Use, block_of
from distctx.errors import CheckpointError, UsageError

# What a block's samplers and loaders start from.


class DataDefaults:
    """The settings that earlier calls on the context leave for later samplers and loaders.

    Attributes:
        warning_signals: What a scheduler may send to the whole job. Loader workers ignore these,
            because their rank needs them to finish its step.
    """

    def __init__(self) -> None:
        self.warning_signals: set[int] = {signal.SIGTERM, signal.SIGUSR1}
        self._seed = 0

    def set_seed(self, seed: int) -> None:
        """Choose the seed of samplers that are given none."""
        self._seed = seed

    def seed_or(self, given: int | None) -> int:
        """`given` if there is one, and else the seed of the last `ctx.seed`."""
        return self._seed if given is None else check_seed(given)

    def add_warning_signals(self, numbers: Iterable[int]) -> None:
        """Have workers that start from now on ignore these signals too."""
        self.warning_signals.update(numbers)


# Which indices are this rank's.


Tail = Literal["pad", "drop", "exact"]
_CHUNK = 4096
_UNEVEN = (
    "A ctx.sampler(shuffle=False) repeats no sample, so some ranks get one more than others. To\n"
    'train on it, pass tail="pad".'
)


class ShardSampler(DistributedSampler[Any]):
    """What `ctx.sampler` returns, which explains the arguments. Without `shard`, all of the data.

    Attributes:
        cursor: Follows the passes. A loader over this sampler shares it.
        agreement: Compares them with the other ranks'.
    """

    #: Tells a loader of ours that `state_dict` is not enough to resume a pass.
    _state_has_no_place = True

    def __init__(
        self,
        group: Group,
        dataset: Sized,
        shuffle: bool,
        seed: int,
        tail: Tail | None,
        shard: bool = True,
    ) -> None:
        if tail not in (None, *get_args(Tail)):
            raise UsageError(f"tail={tail!r} is unknown. Use 'pad', 'drop' or 'exact'.")
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UsageError(
                f"{type(dataset).__name__} has no indices to sample. Use ctx.shard for a stream."
            )
        # Not through torch's __init__, which would fix the length before a dataset has grown.
        self.dataset: Any = dataset
        self.shuffle, self.tail, self.drop_last = shuffle, tail, tail == "drop"
        self.rank, self.num_replicas = (group.rank, group.size) if shard else (0, 1)
        self.seed = seed
        self._group: Group | None = group
        self.cursor, self.agreement = Cursor(), Agreement(group)
        self.cursor.shared_among = group.members if shard else ()
        group.state.progress.update_listeners.add(self.cursor)
        if tail is None and len(dataset) % self.num_replicas:
            group.state.progress.advice = _UNEVEN

    def __getstate__(self) -> dict[str, Any]:
        """A copy yields the same indices, and knows no other rank."""
        cursor = Cursor()
        cursor.set_epoch(self.epoch)
        return {**vars(self), "_group": None, "agreement": None, "cursor": cursor}

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the running pass, or else of the next."""
        return self.cursor.epoch

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """How many indices this rank gets."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """How many indices all ranks get together."""
        return len(self.dataset) if self.is_uneven else len(self) * self.num_replicas

    @property
    def is_uneven(self) -> bool:
        """Whether it yields each index once, so that some ranks may get one more than others."""
        return self.tail in (None, "exact")

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass has the next epoch's."""
        self.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.for_here().positions(0))

    def state_dict(self) -> dict[str, int]:
        """The epoch and the seed. The place in an epoch is for the loader to keep."""
        return {"epoch": self.epoch, "seed": self.seed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The inverse of `state_dict`."""
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])

    def __iter__(self) -> Iterator[int]:
        return _Indices(self)

    def _one_pass(self) -> Iterator[int]:
        """A pass counts if it runs out or sees an update.

        A `DataLoader` takes many indices for one batch, so a second index proves nothing here. It
        may also take the last ones before the first update, so every whole pass has to count.
        """
        if self._group and self._group.blocking_guard():
            yield from self.indices(self.epoch, [self.for_here().positions(0)])
            return
        this = self.cursor.begin()
        if self.agreement and self.num_replicas > 1:
            this.undo.append(self.agreement.claim_order(self.describe(this.start.epoch)))
        try:
            yield from self.indices(this.start.epoch, [self.positions(0)])
            this.use, this.ran_out = Use.TRAINED, True
        finally:
            self.cursor.end(this)

    def for_here(self) -> ShardSampler:
        """This sampler, or in a guard that the other ranks never run, one of all of the data."""
        if self._group is None or not self._group.is_alone():
            return self
        whole = copy.copy(self)
        whole.rank, whole.num_replicas = 0, 1
        return whole

    def positions(self, done: int) -> range:
        """This rank's places in the epoch's order, when all ranks together have used `done`."""
        length, size = len(self.dataset), self.num_replicas
        if self.tail == "exact":
            return block_of(self.rank, size, length)
        if self.tail is None:
            return range(done + self.rank, length, size)
        left = max(length - done, 0)
        each = left // size if self.tail == "drop" else -(-left // size)
        return range(done + self.rank, done + each * size, size)

    def order(self, epoch: int) -> Callable[[range], list[int]]:
        """A function that gives the dataset's indices at some places in the order of `epoch`."""
        length, order = len(self.dataset), None
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(length, generator=generator, device="cpu")

        def indices_at(places: range) -> list[int]:
            chunk = torch.arange(places[0], places[-1] + 1, places.step, device="cpu") % length
            return (chunk if order is None else order[chunk]).tolist()

        return indices_at

    def indices(self, epoch: int, runs: Iterable[range]) -> Iterator[int]:
        """The dataset's indices at these runs of places in the order of `epoch`."""
        order = self.order(epoch)
        for run in runs:
            for start in range(0, len(run), _CHUNK):
                yield from order(run[start : start + _CHUNK])

    def describe(self, epoch: int) -> str:
        """All that decides the order of `epoch`, and how it is shared out."""
        order = f"seed {self.seed}, epoch {epoch}" if self.shuffle else "in order"
        return f"{len(self.dataset)} items, {order}, tail={self.tail!r}"


class _Indices(Iterator[int]):
    """One pass over a sampler, with the state by which torchdata's loader resumes it."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler, self._rest = sampler, sampler._one_pass()
        self._state = {"epoch": sampler.epoch, "taken": 0, "world_size": sampler.num_replicas}
        self._is_restored = False

    def __next__(self) -> int:
        sampler, state = self._sampler, self._state
        if self._is_restored:  # only now, since a loader drops a restored pass that had ended
            self._is_restored = False
            if state["taken"] and state["world_size"] != sampler.num_replicas:
                raise CheckpointError(
                    f"this loader stopped in mid-epoch on {state['world_size']} ranks, and cannot "
                    f"go on with {sampler.num_replicas}. ctx.loader resumes on any number."
                )
            sampler.set_epoch(state["epoch"])
            self._rest = itertools.islice(self._rest, state["taken"], None)
        index = next(self._rest)
        if not state["taken"]:
            state["epoch"] = sampler.epoch
        state["taken"] += 1
        return index

    def state_dict(self) -> dict[str, int]:
        """Which pass this is, and how far it has come."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The inverse of `state_dict`, before the first index is taken."""
        self._state, self._is_restored = dict(state), bool(state["taken"])
