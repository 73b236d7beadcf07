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
    """What a loader and `ctx.shard` tell each other while a stream starts.

    Attributes:
        shared_seed: The same for all readers, for the code that feeds `ctx.shard`.
        own_seed: This reader's, for the code that takes its items.
        reads_all: Whether this rank is to get the other ranks' items too.
        was_called: Whether the stream shards itself.
    """

    shared_seed: int
    own_seed: int
    reads_all: bool = False
    was_called: bool = False


_starting = threading.local()


@contextlib.contextmanager
def watching_for_shards(watch: ShardWatch) -> Iterator[None]:
    """Let `watch` hear of any `ctx.shard` that begins in the body."""
    outer, _starting.watch = getattr(_starting, "watch", None), watch
    try:
        yield
    finally:
        _starting.watch = outer


def shard_items(iterable: Iterable[T], rank: int, size: int) -> Iterator[T]:
    """Every n-th item, so that all ranks and their loader workers together get each once."""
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
    # Producing items may shuffle, which all must do alike. Using them may add noise, which not.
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
            f"ctx.shard got a dict of columns, and would share out their names. {advice}"
        )
    if mapping:
        frames.warn(f"ctx.shard got a dict, and shares out its keys. {advice}")


# Reading a stream or a sampler so that every rank sees the same, and a run can resume.
#
# Ranks share a stream out by each reading all of it and keeping every n-th item. That needs the
# same order everywhere, also when the stream shuffles with `random`, NumPy or torch. So items are
# read in *rounds*, one batch for each reader, and every round runs under a seed that all readers
# derive alike. The same seeds let a resumed run read past the rounds that it has had. A source that
# has `state_dict` and `load_state_dict`, on itself or on its iterator, is told its place instead.


#: A reader's place, as plain data: its "rounds", the source's "state" after them if that is
#: enough to go on from, its "initial" state, and whether it is "exhausted". It is "final"
#: if the pass was cut short there. "first" is a fingerprint of the pass's first item.
Mark = dict[str, Any]


class Share(NamedTuple):
    """One reader's part of a round: item `offset` of every `readers`, `size` times.

    Attributes:
        seed: What the source's random draws derive from, or None to leave the generators alone.
        in_runs: Whether its items follow each other instead, so that a round's batches are in
            order.
    """

    size: int
    offset: int = 0
    readers: int = 1
    seed: int | None = None
    in_runs: bool = False


def is_stateful(value: Any) -> bool:
    """Whether `value` follows torch's protocol for saving its state, with its place in that."""
    if getattr(value, "_state_has_no_place", False):
        return False
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    method = getattr(value.state_dict, "__func__", None)
    return method is None or _takes_only_self(method)


@functools.cache
def _takes_only_self(method: Callable[..., Any]) -> bool:
    """False for litdata's `state_dict`, which only its own loader can call."""
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    return True


def ending_at(mark: Mark | None) -> Mark | None:
    """The `Reader.ending` of a pass that is cut short at `mark`."""
    return {**mark, "final": True} if mark and mark["initial"] else None


def rewound(sources: dict[str, Any]) -> dict[str, Any]:
    """`Position.sources` from within a pass, as they were when that pass began."""
    kept = {key: value for key, value in sources.items() if key in ("seed", "generators")}
    for key, mark in sources.items():
        if isinstance(mark, dict) and mark.keys() >= {"rounds", "initial"}:
            kept[key] = {"rounds": 0, "state": None, "initial": mark["initial"]}
    return kept


def _without_restarting(items: Iterator[Any]) -> Iterator[Any]:
    """An iterator that is its own stream, as litdata's is, starts again at each `iter()` of it."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(items)


class Reader:
    """One pass over `source`.

    Args:
        source: The stream or sampler.
        keeper: What may hold its state: itself, or the sampler inside a batch sampler.
        first_seed: What its start runs under, which is where most streams shuffle.
        share: Says how to share it out. It is asked once the first item has been read, since only
            then is it known whether the stream splits itself.
        mark: Where to go on from.
        starts_afresh: Whether every pass begins alike, whatever state the last one left.

    Attributes:
        beginning: A fingerprint of the first item of the pass, if that was read and pickles.
        exhausted: Whether the source has run out.
    """

    def __init__(
        self,
        source: Iterable[Any],
        keeper: Any,
        first_seed: int | None,
        share: Callable[[], Share],
        mark: Mark | None = None,
        starts_afresh: bool = False,
    ) -> None:
        self.beginning: str | None = mark.get("first") if mark else None
        self.exhausted = bool(mark and mark.get("exhausted"))
        self._source, self._keeper = source, keeper
        self._first_seed, self._ask_share = first_seed, share
        self._share: Share | None = None
        self._items: Iterator[Any] = iter(())
        self._rest = self._items
        self._state_suffices = keeper is not None
        self._saved = mark["state"] if mark else None
        self._rounds = mark["rounds"] if mark and self._saved else 0
        self._to_skip = mark["rounds"] if mark and not self._saved else 0
        self._initial = mark["initial"] if mark else None
        if is_stateful(keeper):
            if start := (self._saved or self._initial):
                keeper.load_state_dict(copy.deepcopy(start["source"]))
            if not (mark or starts_afresh):
                self._initial = {"source": copy.deepcopy(keeper.state_dict())}
        self.mark: Mark = mark or {"rounds": 0, "state": None, "initial": self._initial}
        self._mark_before = self.mark
        self._final: Mark | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        """This reader's items of each round. `mark` is the place after the latest."""
        while not self.exhausted:
            items = self._read_round()
            if self._to_skip:
                self._to_skip -= 1
            elif items:
                yield items

    @property
    def ending(self) -> Mark | None:
        """How to leave the source as it is now, if it has state that outlasts a pass."""
        return (self._final or self._mark_before) if self._initial else None

    def repeat_ending(self) -> None:
        """From the mark of `ending`, leave the source as the pass that was saved left it.

        A pass that ran out has its last round read again. Its last state alone would not do: a
        source may take that for a place to resume from.
        """
        self._final = self.mark if self.mark.get("final") else None
        if self.exhausted:
            return
        for _ in range(self._to_skip if self._final else self._to_skip + 1):
            self._read_round()

    def _read_round(self) -> list[Any]:
        with contextlib.ExitStack() as stack:
            if self._first_seed is not None:
                stack.enter_context(random_state.preserved())
            head = [] if self._share else self._begin()
            share = self._share
            assert share
            if share.seed is not None:
                random_state.seed_host(random_state.derive_seed(share.seed, self._rounds))
            watches = share.seed is not None and self._rounds and self.has_state()
            before = random_state.fingerprint() if watches else None
            wanted, count, own = share.size * share.readers, 0, []
            items = itertools.islice(itertools.chain(head, self._rest), wanted)
            for count, item in enumerate(items, 1):
                turn = (count - 1) // share.size if share.in_runs else count - 1
                if turn % share.readers == share.offset:
                    own.append(item)
            if watches and random_state.fingerprint() != before:
                self._state_suffices = False  # its draws so far are in no state of its own
        self.exhausted = count < wanted
        self._rounds += 1
        self._mark_before = self.mark
        self.mark = {
            "rounds": self._rounds,
            "state": self._state(),
            "initial": self._initial,
            "first": self.beginning,
            "exhausted": self.exhausted,  # its state may then say that it is back at the start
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
                f"{type(self._source).__name__} begins with another item than in the run that was "
                "saved, so samples of this epoch could repeat or be missed. Give its generators a "
                "seed, or give it state_dict and load_state_dict. To go on with the next epoch, "
                "call loader.set_epoch(loader.epoch + 1) after the restore."
            )

    def has_state(self) -> bool:
        """Whether the source can be told its place, with no need to read up to it."""
        return self._state_suffices and (is_stateful(self._keeper) or is_stateful(self._items))

    def _state(self) -> dict[str, Any] | None:
        # One round is quick to read again, and too few to tell whether the source draws at random.
        if (self._rounds < 2 and not self.exhausted) or not self.has_state():
            return None
        holders = {"source": self._keeper, "iterator": self._items}
        return {
            name: copy.deepcopy(each.state_dict())
            for name, each in holders.items()
            if is_stateful(each)
        }
