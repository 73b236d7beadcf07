"""Reading each rank's part of a stream or a sampler."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import attrs
from torch.utils.data import get_worker_info

from distctx._internal import frames, random_state
from distctx.collectives.objects import fingerprint
from distctx.data.workers import WorkerInfo
from distctx.errors import CheckpointError, UsageError

# `ctx.shard`, and how a loader learns that its stream has called it.


T = TypeVar("T")


@attrs.define
class ShardWatch:
    """The values that a loader and `ctx.shard` exchange while a stream starts.

    Attributes:
        shared_seed: The seed for the code that produces the input of `ctx.shard`. It is the same
            for all readers.
        own_seed: This reader's seed, for the code that consumes the output of `ctx.shard`.
        reads_all: Whether this rank must get the other ranks' items too.
        was_called: Whether the stream has called `ctx.shard`, and so shards itself.
    """

    shared_seed: int
    own_seed: int
    reads_all: bool = False
    was_called: bool = False


_starting = threading.local()


@contextlib.contextmanager
def watching_for_shards(watch: ShardWatch) -> Iterator[None]:
    """Make `watch` visible to any `ctx.shard` that begins inside the `with` block."""
    outer, _starting.watch = getattr(_starting, "watch", None), watch
    try:
        yield
    finally:
        _starting.watch = outer


def shard_items(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    """Yield every n-th item, so that all ranks and their workers together get each item once."""
    if isinstance(iterable, Mapping):
        _check_mapping(iterable)
    return _shard(iterable, rank, size)


def _shard(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    worker, watch = get_worker_info(), getattr(_starting, "watch", None)
    if watch and watch.reads_all:
        rank, size = 0, 1
    index, readers = rank, size
    if isinstance(worker, WorkerInfo):
        index, readers = rank + size * worker.number, size * worker.count
    elif worker:
        index, readers = rank + size * worker.id, size * worker.num_workers
    if watch:
        watch.was_called = True
    if not watch or isinstance(iterable, Sequence):
        yield from itertools.islice(iterable, index, None, readers)
        return
    # Producing the items may shuffle them, which all readers must do alike. Consuming them may add
    # noise, which must differ between readers.
    items = iter(iterable)
    for number in itertools.count():
        random_state.seed_host(random_state.derive_seed(watch.shared_seed, number, 1))
        turn = itertools.islice(items, readers)
        own = [item for position, item in enumerate(turn) if position == index]
        if not own:
            return
        random_state.seed_host(random_state.derive_seed(watch.own_seed, number, 1))
        yield own[0]


def _check_mapping(mapping: Mapping[Any, Any]) -> None:
    def length(value: Any) -> int | None:
        if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Sized):
            return None
        return len(value) if getattr(value, "ndim", 1) else None

    advice = "For its rows, pass zip(*value.values()). For its entries, pass value.items()."
    lengths = set(map(length, mapping.values()))
    if len(lengths) == 1 and None not in lengths:
        raise UsageError(
            f"ctx.shard got a dict of columns, and would divide only their names among the ranks. "
            f"{advice}"
        )
    if mapping:
        frames.warn(f"ctx.shard got a dict, so it divides its keys among the ranks. {advice}")


# Reading a stream or a sampler so that every rank sees the same items, and a run can resume.
#
# A *reader* is a rank, or one of its workers. Readers divide a stream by each reading all of it and
# keeping every n-th item. That needs the same order everywhere, even when the stream shuffles with
# `random`, NumPy or torch. So items are read in *rounds* of one batch for each reader, and every
# round runs under a seed that all readers derive alike. The same seeds let a resumed run skip the
# rounds that it has consumed, by reading them again. If the source or its iterator has `state_dict`
# and `load_state_dict`, its position is loaded instead.


#: A reader's position, as plain data that checkpoints store. Its keys are:
#:
#: - "rounds": how many rounds have been read.
#: - "state": the source's state after those, if that is enough to resume from.
#: - "initial": the source's state at the beginning of the iteration.
#: - "exhausted": whether the source has run out.
#: - "final": whether the iteration was cut short here.
#: - "first": a fingerprint of the iteration's first item.
Mark = dict[str, Any]


class Share(NamedTuple):
    """One reader's part of each round.

    Attributes:
        size: How many items the reader gets.
        offset: The reader's number.
        readers: How many readers divide the round.
        seed: The seed from which the source's random draws derive, or None to leave the generators
            alone.
        in_runs: Whether the reader gets consecutive items, so that a round's batches are in order.
            Otherwise it gets every n-th item.
    """

    size: int
    offset: int = 0
    readers: int = 1
    seed: int | None = None
    in_runs: bool = False


def is_stateful(value: Any) -> bool:
    """Whether `value` has `state_dict` and `load_state_dict`, and can resume through them."""
    if getattr(value, "_state_has_no_position", False):
        return False
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    method = getattr(value.state_dict, "__func__", None)
    return method is None or _takes_only_self(method)


@functools.cache
def _takes_only_self(method: Callable[..., Any]) -> bool:
    """Whether we can call `method`. litdata's `state_dict` needs arguments from its own loader."""
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    return True


def ending_at(mark: Mark | None) -> Mark | None:
    """The `Reader.ending` of an iteration that is cut short at `mark`."""
    return {**mark, "final": True} if mark and mark["initial"] else None


def rewound(sources: dict[str, Any]) -> dict[str, Any]:
    """Turn the `Position.sources` from inside an iteration into those at its beginning."""
    kept = {key: value for key, value in sources.items() if key in ("seed", "generators")}
    for key, mark in sources.items():
        if isinstance(mark, dict) and mark.keys() >= {"rounds", "initial"}:
            kept[key] = {"rounds": 0, "state": None, "initial": mark["initial"]}
    return kept


def _without_restarting(items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items` without calling `iter()` on them, which would restart litdata's iterator."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(items)


class Reader:
    """One iteration over a stream or a sampler.

    Args:
        source: The stream or sampler.
        holder: The object that may hold the source's state. That is the source itself, or the
            sampler inside a batch sampler. With None, no state is used.
        first_seed: The seed under which the source starts, which is when most streams shuffle.
        share: Returns this reader's `Share`. It is called once the first item has been read, since
            only then is it known whether the stream splits itself.
        mark: Where to resume.
        starts_afresh: Whether every iteration begins alike, whatever state the previous one left.

    Attributes:
        beginning: A fingerprint of the iteration's first item, if that was read and can be pickled.
        exhausted: Whether the source has run out.
    """

    def __init__(
        self,
        source: Iterable[Any],
        holder: Any,
        first_seed: int | None,
        share: Callable[[], Share],
        mark: Mark | None = None,
        starts_afresh: bool = False,
    ) -> None:
        self.beginning: str | None = mark.get("first") if mark else None
        self.exhausted = bool(mark and mark.get("exhausted"))
        self._source, self._holder = source, holder
        self._first_seed, self._ask_share = first_seed, share
        self._share: Share | None = None
        self._items: Iterator[Any] = iter(())
        self._rest = self._items
        self._state_suffices = holder is not None
        self._saved = mark["state"] if mark else None
        self._rounds = mark["rounds"] if mark and self._saved else 0
        self._to_skip = mark["rounds"] if mark and not self._saved else 0
        self._initial = mark["initial"] if mark else None
        if is_stateful(holder):
            if start := (self._saved or self._initial):
                holder.load_state_dict(copy.deepcopy(start["source"]))
            if not (mark or starts_afresh):
                self._initial = {"source": copy.deepcopy(holder.state_dict())}
        self.mark: Mark = mark or {"rounds": 0, "state": None, "initial": self._initial}
        self._mark_before = self.mark
        self._final: Mark | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        """Yield this reader's items of each round. `mark` is the position after the latest."""
        try:
            while not self.exhausted:
                items = self._read_round()
                if self._to_skip:
                    self._to_skip -= 1
                elif items:
                    yield items
        finally:
            self._drop_iterator()

    @property
    def ending(self) -> Mark | None:
        """The mark from which `repeat_ending` reproduces a stateful source's present state."""
        return (self._final or self._mark_before) if self._initial else None

    def repeat_ending(self) -> None:
        """Starting from a mark that `ending` gave, leave the source as the saved iteration left it.

        If that iteration ran out, its last round is read again. Loading its last state would not be
        enough, because a source may take that state for a position to resume from.
        """
        self._final = self.mark if self.mark.get("final") else None
        if self.exhausted:
            return
        for _ in range(self._to_skip if self._final else self._to_skip + 1):
            self._read_round()
        self._drop_iterator()

    def _drop_iterator(self) -> None:
        """Let the source's iterator close now, as it does when a plain `DataLoader` is left.

        A reader outlives its iteration, and may be freed by the garbage collector on any thread.
        A Hugging Face stream deadlocks if it is closed on one of its own prefetching threads.
        """
        self._items = self._rest = iter(())

    def _read_round(self) -> list[Any]:
        with contextlib.nullcontext() if self._first_seed is None else random_state.preserved():
            head = [] if self._share else self._begin()
            share = self._share
            assert share
            if share.seed is not None:
                random_state.seed_host(random_state.derive_seed(share.seed, self._rounds))
            checks_draws = share.seed is not None and self._rounds and self._has_state()
            before = random_state.fingerprint() if checks_draws else None
            wanted, count, own = share.size * share.readers, 0, []
            items = itertools.islice(itertools.chain(head, self._rest), wanted)
            for count, item in enumerate(items, 1):
                turn = (count - 1) // share.size if share.in_runs else count - 1
                if turn % share.readers == share.offset:
                    own.append(item)
            if checks_draws and random_state.fingerprint() != before:
                self._state_suffices = False  # its state does not include its random draws
        self.exhausted = count < wanted
        self._rounds += 1
        self._mark_before = self.mark
        self.mark = {
            "rounds": self._rounds,
            "state": self._state(),
            "initial": self._initial,
            "first": self.beginning,
            "exhausted": self.exhausted,  # the state of an exhausted source may be its first one
        }
        return own

    def _begin(self) -> list[Any]:
        if self._first_seed is not None:
            random_state.seed_host(self._first_seed)
        self._items = iter(self._source)
        self._rest = _without_restarting(self._items)
        if self._saved and "iterator" in self._saved:
            self._items.load_state_dict(copy.deepcopy(self._saved["iterator"]))  # type: ignore[attr-defined]
        first = list(itertools.islice(self._rest, 1))
        if not self._saved:
            self._note_beginning(first)
        self._share = self._ask_share()
        return first

    def _note_beginning(self, first: list[Any]) -> None:
        saved = self.beginning
        try:
            self.beginning = fingerprint(first)
        except Exception:  # an item that does not pickle can still be used, only not compared
            return
        if saved and saved != self.beginning:
            raise CheckpointError(
                f"{type(self._source).__name__} begins with another item than it did in the saved "
                "run, so samples of this epoch could be repeated or missed. Seed its generators, "
                "or give it state_dict and load_state_dict. To skip to the next epoch, call "
                "loader.set_epoch(loader.epoch + 1) after the restore."
            )

    def _has_state(self) -> bool:
        """Whether the source can load its position, so that it need not be read up to there."""
        return self._state_suffices and (is_stateful(self._holder) or is_stateful(self._items))

    def _state(self) -> dict[str, Any] | None:
        # One round is quick to read again, and too few to tell whether the source draws at random.
        if (self._rounds < 2 and not self.exhausted) or not self._has_state():
            return None
        holders = {"source": self._holder, "iterator": self._items}
        return {
            name: copy.deepcopy(each.state_dict())
            for name, each in holders.items()
            if is_stateful(each)
        }
