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
from distctx.data.agreement import SAME_ORDER, Agreement
from distctx.data.cursor import Cursor
from distctx.data.position import Usage, block_of
from distctx.errors import CheckpointError, UsageError

# The defaults of the samplers and loaders that are made inside one `with` block.


class DataDefaults:
    """The settings that earlier calls on the context leave for later samplers and loaders.

    Attributes:
        warning_signals: The signals that a scheduler may send to the entire job before it preempts
            it. Loader workers ignore them, because the rank needs its workers to finish its step.
    """

    def __init__(self) -> None:
        self.warning_signals: set[int] = {signal.SIGTERM, signal.SIGUSR1}
        self._seed = 0

    def set_seed(self, seed: int) -> None:
        """Choose the seed of samplers and loaders that are not given their own."""
        self._seed = seed

    def seed_or(self, given: int | None) -> int:
        """Return `given`, or the seed of the last call of `ctx.seed` if `given` is None."""
        return self._seed if given is None else check_seed(given)

    def add_warning_signals(self, numbers: Iterable[int]) -> None:
        """Have workers that start from now on ignore these signals too."""
        self.warning_signals.update(numbers)


# Choosing this rank's indices.


Tail = Literal["pad", "drop", "exact"]
_CHUNK = 4096


class ShardSampler(DistributedSampler[Any]):
    """The sampler that `ctx.sampler` returns. That method explains the arguments.

    With `shard=False`, every rank gets all of the indices.

    Attributes:
        cursor: Tracks the iterations. A loader over this sampler uses the same cursor.
        agreement: Compares each iteration's order with that of the other ranks.
    """

    #: Tells our loader that `state_dict` is not enough to resume in the middle of an epoch.
    _state_has_no_position = True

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
        # torch's __init__ is skipped, because it would fix the length of a dataset that may grow.
        self.dataset: Any = dataset
        self.shuffle, self.tail, self.drop_last = shuffle, tail, tail == "drop"
        self.rank, self.num_replicas = (group.rank, group.size) if shard else (0, 1)
        self.seed = seed
        self._group: Group | None = group
        self.cursor, self.agreement = Cursor(), Agreement(group)
        self.cursor.sharded_among = group.members if shard else ()
        group.state.progress.update_listeners.add(self.cursor)
        if tail is None and len(dataset) % self.num_replicas:
            group.state.progress.advice = (
                "A ctx.sampler(shuffle=False) repeats no sample, so some ranks get one more than "
                'others. To\ntrain on it, pass tail="pad".'
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy yields the same indices, but is not connected to the other ranks."""
        return {**vars(self), "_group": None, "agreement": None, "cursor": Cursor(self.epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take only the epoch from the cursor, whose attributes differ from release to release."""
        vars(self).update(state, cursor=Cursor())
        self.set_epoch(state["cursor"].epoch)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the running iteration, or of the next iteration if none is running."""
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
        """Whether each index is yielded once, so that some ranks may get one more than others."""
        return self.tail in (None, "exact")

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next iteration.

        You do not have to call this, because the sampler advances its epoch by itself.

        Args:
            epoch: An integer from 0.
        """
        self.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.effective().positions(0))

    def state_dict(self) -> dict[str, int]:
        """Return the epoch and the seed. The position inside an epoch is the loader's to save."""
        return {"epoch": self.epoch, "seed": self.seed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Restore the epoch and the seed.

        Args:
            state: What `state_dict` returned.
        """
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])

    def __iter__(self) -> Iterator[int]:
        return _Indices(self)

    def _iterate(self) -> Iterator[int]:
        """Yield the indices of one iteration, which counts if it runs out or sees an update.

        A `DataLoader` takes many indices for one batch, so a second index proves nothing here. It
        may also take the last ones before the first update, so every full iteration has to count.
        """
        if self._group and self._group.blocking_guard():
            yield from self.indices(self.epoch, [self.effective().positions(0)])
            return
        iteration = self.cursor.begin()
        epoch = iteration.start.epoch
        if self.agreement and self.num_replicas > 1:
            iteration.undo.callback(self.agreement.claim(SAME_ORDER, self.describe(epoch)))
        try:
            yield from self.indices(epoch, [self.positions(0)])
            iteration.usage, iteration.ran_out = Usage.TRAINED, True
        finally:
            self.cursor.end(iteration)

    def effective(self) -> ShardSampler:
        """This sampler, or an unsharded copy inside a guard that the other ranks never run."""
        if self._group is None or not self._group.is_alone():
            return self
        unsharded = copy.copy(self)
        unsharded.rank, unsharded.num_replicas = 0, 1
        return unsharded

    def positions(self, done: int) -> range:
        """This rank's positions in the epoch's order, once `done` samples have been consumed."""
        length, size = len(self.dataset), self.num_replicas
        if self.tail == "exact":
            return block_of(self.rank, size, length)
        if self.tail is None:
            return range(done + self.rank, length, size)
        left = max(length - done, 0)
        each = left // size if self.tail == "drop" else -(-left // size)
        return range(done + self.rank, done + each * size, size)

    def order(self, epoch: int) -> Callable[[range], list[int]]:
        """Return a function that maps positions in the order of `epoch` to dataset indices."""
        length, order = len(self.dataset), None
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(length, generator=generator, device="cpu")

        def indices_at(run: range) -> list[int]:
            chunk = torch.arange(run[0], run[-1] + 1, run.step, device="cpu") % length
            return (chunk if order is None else order[chunk]).tolist()

        return indices_at

    def indices(self, epoch: int, runs: Iterable[range]) -> Iterator[int]:
        """Yield the dataset indices at these runs of positions in the order of `epoch`."""
        order = self.order(epoch)
        for run in runs:
            for start in range(0, len(run), _CHUNK):
                yield from order(run[start : start + _CHUNK])

    def describe(self, epoch: int) -> str:
        """Describe everything that decides the order of `epoch` and its division among ranks."""
        order = f"seed {self.seed}, epoch {epoch}" if self.shuffle else "in order"
        return f"{len(self.dataset)} items, {order}, tail={self.tail!r}"


class _Indices(Iterator[int]):
    """One iteration over a sampler, with the state from which torchdata's loader resumes it."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler, self._rest = sampler, sampler._iterate()
        self._state = {"epoch": sampler.epoch, "taken": 0, "world_size": sampler.num_replicas}
        self._is_restored = False

    def __next__(self) -> int:
        sampler, state = self._sampler, self._state
        # The state is applied only now, since a loader drops a restored iteration that had ended.
        if self._is_restored:
            self._is_restored = False
            if state["world_size"] != sampler.num_replicas:
                raise CheckpointError(
                    f"this loader was saved in the middle of an epoch on {state['world_size']} "
                    f"ranks, and cannot resume on {sampler.num_replicas}. Use ctx.loader, which "
                    "resumes on any number of ranks."
                )
            sampler.set_epoch(state["epoch"])
            self._rest = itertools.islice(self._rest, state["taken"], None)
        index = next(self._rest)
        if not state["taken"]:
            state["epoch"] = sampler.epoch
        state["taken"] += 1
        return index

    def state_dict(self) -> dict[str, int]:
        """The epoch of this iteration, and how many indices it has yielded."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The inverse of `state_dict`. Call it before the first index is taken."""
        self._state, self._is_restored = dict(state), bool(state["taken"])
