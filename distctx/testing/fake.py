"""`fake_context`: one rank of N, whose peers all pass the same value that it does."""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from distctx._internal.ranks import spread
from distctx.collectives.group import Group, Links
from distctx.context import DistributedContext
from distctx.errors import CollectiveMismatch, CollectiveTimeout, RankFailure, UsageError
from distctx.testing.stand_in import PythonGroup, StandInContext, StandInSession

T = TypeVar("T")

_UNRECORDED = ("auto", "current", "open", "close")
_METHODS = [
    name
    for name, member in vars(DistributedContext).items()
    if callable(member) and not name.startswith("_") and name not in _UNRECORDED
]
# Methods of the objects that a context hands out.
_HANDED_OUT = {
    "checkpoints": ("checkpoints.save", "checkpoints.restore"),
    "watch_preemption": ("preemption.requested",),
}
# With an answer scripted, these do not touch the disk.
_READS = ("load", "checkpoints.restore")


class RecordedCall(NamedTuple):
    #: Such as "all_reduce", "node.barrier" or "checkpoints.save".
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def fake_context(rank: int = 0, world_size: int = 1, *, nodes: int = 1) -> FakeContext:
    """An open context with no thread or socket, that records calls and can be scripted."""
    placement = spread(world_size, nodes)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise UsageError(f"rank={rank!r} is not one of {world_size}. Give 0 to {world_size - 1}.")
    return FakeContext(_Session("fake", rank, placement, None))


class FakeContext(StandInContext):
    """What `fake_context` returns. It runs the real code, so it refuses what a real one does.

    Attributes:
        calls: every call so far, each with `name`, `args` and `kwargs`.
    """

    def __init__(self, session: StandInSession) -> None:
        super().__init__(session)
        self.calls: list[RecordedCall] = []
        self._script: dict[str, collections.deque[tuple[Any, BaseException | None]]] = {}
        self._push(self._begin(), outermost=True)

    def answer(self, name: str, *results: Any) -> None:
        """Have the next calls of the method `name` return `results`, one each."""
        self._queue(name).extend((result, None) for result in results)

    def fail(self, name: str, error: BaseException) -> None:
        """Have the next call of `name` raise. A failure of the job fails the context for good."""
        self._queue(name).append((None, error))

    def _queue(self, name: str) -> collections.deque[tuple[Any, BaseException | None]]:
        known = [*_METHODS, *(each for names in _HANDED_OUT.values() for each in names)]
        if name.removeprefix("split.").removeprefix("node.") not in known:
            raise UsageError(f"{name!r} is not a method to script. Choose from {', '.join(known)}.")
        return self._script.setdefault(self._label + name, collections.deque())

    @property
    def _label(self) -> str:
        return self._group.label if self._group else ""

    def _record(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(RecordedCall(self._label + name, args, kwargs))
        script = self._script.get(self._label + name)
        if not script:
            result = method(*args, **kwargs)
            for handed in _HANDED_OUT.get(name, ()):
                attribute = handed.partition(".")[2]
                recorded = functools.partial(self._record, handed, getattr(result, attribute))
                setattr(result, attribute, recorded)
            return result
        group = self._open(name)
        group.open_links(name)
        result, error = script[0]
        if error is None and name not in _READS:
            method(*args, **kwargs)  # for what it refuses
        script.popleft()
        if isinstance(error, (RankFailure, CollectiveMismatch, CollectiveTimeout)):
            group.state.fail(error)
        if error is not None:
            raise error
        return result


def _recording(name: str) -> Callable[..., Any]:
    method = getattr(DistributedContext, name)

    @functools.wraps(method)
    def record(self: FakeContext, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(name, functools.partial(method, self), *args, **kwargs)

    return record


for _name in _METHODS:
    setattr(FakeContext, _name, _recording(_name))


class _EveryRank(Group):
    def speaks_for(self, rank: int) -> bool:
        return True


class _Session(StandInSession):
    group_type = _EveryRank

    def connect(self, name: str, members: Sequence[int]) -> Links:
        mirror = _Mirror(members.index(self.state.rank), len(members))
        return Links(mirror, mirror)


class _Mirror(PythonGroup):
    """Both the wire and the process group, with this rank's value in every other rank's place."""

    def exchange(self, message: T, merge: Callable[[T, T], T]) -> T:
        data = pickle.dumps(message)
        copies: list[T] = [pickle.loads(data) for _ in range(self.size())]
        return functools.reduce(merge, copies)

    @torch.no_grad()
    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        if name == "allreduce":
            for tensor in outputs:
                if arguments[0].reduceOp == dist.ReduceOp.SUM:
                    tensor.mul_(self.size())
                elif arguments[0].reduceOp == dist.ReduceOp.PRODUCT:
                    tensor.pow_(self.size())
        elif name == "scatter":
            outputs[0].copy_(arguments[0][0][self.rank()])
        elif name != "broadcast":
            for output in outputs[0]:
                output.copy_(arguments[0][0])
