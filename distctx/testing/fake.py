"""`fake_context`: one rank of a job, whose other ranks do not exist."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import attrs
import torch
import torch.distributed as dist

from distctx._internal.ranks import spread
from distctx.backends.base import Backend
from distctx.collectives import leader
from distctx.context import DistributedContext
from distctx.errors import CollectiveMismatch, CollectiveTimeout, RankFailure, UsageError
from distctx.health.rank.state import RankState
from distctx.runtime import open_contexts
from distctx.testing.stand_in import (
    CPU,
    PythonGroup,
    StandInContext,
    StandInSession,
    choose_test_backend,
    new_state,
)
from distctx.training.strategy import Scope
from distctx.transport.exchange import Links

# Communication with no real peers: every other rank is taken to pass the same value as this one.


P = ParamSpec("P")
T = TypeVar("T")


def _connect_to_mirror(
    state: RankState, name: str, members: Sequence[int], resources: contextlib.ExitStack
) -> Links:
    """Links on which this rank's data stands in for every other member's."""
    mirror = _Mirror(members.index(state.rank), len(members))
    return Links(mirror.rank(), mirror.size(), CPU, mirror, mirror)


class _Mirror(PythonGroup):
    """Acts as both the exchange and the process group."""

    def merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        """Merge one copy of `message` for each rank."""
        data = pickle.dumps(message)
        copies: list[T] = [pickle.loads(data) for _ in range(self.size())]
        return functools.reduce(merge, copies)

    @torch.no_grad()
    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        """Work out what the operation gives when all ranks have equal inputs."""
        if name == "allreduce":
            for tensor in outputs:
                if arguments[0].reduceOp == dist.ReduceOp.SUM:
                    tensor.mul_(self.size())
                elif arguments[0].reduceOp == dist.ReduceOp.PRODUCT:
                    tensor.pow_(self.size())
        elif name == "scatter":
            outputs[0].copy_(arguments[0][0][self.rank()])
        elif name in ("allgather", "gather") and outputs:
            for output in outputs[0]:
                output.copy_(arguments[0][0])


# The context, which records its calls and can be told what they return.


_UNRECORDED = ("auto", "current", "open", "close")
_METHODS = [
    name
    for name, member in vars(DistributedContext).items()
    if callable(member) and not name.startswith("_") and name not in _UNRECORDED
]
# Methods of the objects that a context hands out.
_HANDED_OUT = {
    "checkpoints": tuple(f"checkpoints.{name}" for name in ("save", "restore", "wait", "steps")),
    "watch_preemption": ("preemption.requested", "preemption.request"),
}
# If one of these has a scripted answer, it does not read the disk.
_READS = ("load", "checkpoints.restore", "checkpoints.steps")


class RecordedCall(NamedTuple):
    """One call that a fake has seen."""

    #: Such as "all_reduce", "node.barrier" or "checkpoints.save".
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def fake_context(
    rank: int = 0, world_size: int = 1, *, nodes: int = 1, backend: Backend | str | None = None
) -> FakeContext:
    """Return an open context for one rank of many, which uses no thread or socket.

    The other ranks are taken to pass the same values as this one, so `all_reduce(1)` returns the
    world size.

    Args:
        rank: The rank that the context plays.
        world_size: The number of ranks that the job pretends to have.
        nodes: How many nodes those ranks are spread over.
        backend: The backend that `ctx.prepare` trains with. A backend that starts process groups in
            its own way, as DeepSpeed does, needs real processes and is refused.
    """
    placement = spread(world_size, nodes)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise UsageError(
            f"rank={rank!r} does not exist among {world_size} ranks. Pass 0 to {world_size - 1}."
        )
    session = StandInSession(
        "fake", new_state(rank, placement, None), placement, _connect_to_mirror
    )
    return FakeContext(session, choose_test_backend(backend))


class FakeContext(StandInContext):
    """What `fake_context` returns. It runs the real code, so it raises the same usage errors.

    In a call that has one source rank, such as `broadcast`, this rank plays the source.

    Attributes:
        calls: Every call so far, each with `name`, `args` and `kwargs`.
    """

    def __init__(self, session: StandInSession, backend: Backend) -> None:
        super().__init__(session, backend)
        self.calls: list[RecordedCall] = []
        self._script: dict[str, collections.deque[tuple[Any, BaseException | None]]] = {}
        self._push(self._begin(), outermost=True)
        open_contexts.note_unentered(self)

    def answer(self, name: str, *results: Any) -> None:
        """Choose what the next calls of a method return.

        Args:
            name: The method, such as "all_reduce" or "preemption.requested".
            *results: One result for each call. After the last, calls give their usual result again.
        """
        self._queue(name).extend((result, None) for result in results)

    def fail(self, name: str, error: BaseException) -> None:
        """Make the next call of a method raise an error.

        Args:
            name: The method, such as "barrier" or "checkpoints.save".
            error: The exception to raise. If it is a failure of the job, such as `RankFailure`,
                later collective calls raise it too.
        """
        self._queue(name).append((None, error))

    def broadcast(self, value: T | None = None, *, src: int = 0, tag: object = None) -> T:
        """Return `value`, as if `src` had passed it."""
        self._open("broadcast").check_rank("src", src)
        return super().broadcast(value, src=self.rank, tag=tag)

    def scatter(self, values: Sequence[T] | None = None, *, src: int = 0, tag: object = None) -> T:
        """Return this rank's item of `values`, or None if it is not `src` and passed no values."""
        if self._open("scatter").check_rank("src", src) != self.rank and values is None:
            values = cast("list[T]", [None] * self.world_size)
        return super().scatter(values, src=self.rank, tag=tag)

    def from_leader(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """On a rank other than the leader, return None, since there is no leader to run `fn`."""
        group = self._open("from_leader")
        if self.is_leader or group.blocking_guard():
            return super().from_leader(fn, *args, **kwargs)
        return cast(T, leader.from_rank(group, self.rank, "from_leader()", lambda: None))

    def _scope(self, what: str) -> Scope:
        """On a rank other than the leader, an export does nothing, since no leader collects it."""
        scope = super()._scope(what)
        return scope if self.is_leader else attrs.evolve(scope, export=lambda *arguments: None)

    @property
    def _can_start_over_alone(self) -> bool:
        return True

    @property
    def _storage_rank(self) -> int:
        return self.rank

    def _queue(self, name: str) -> collections.deque[tuple[Any, BaseException | None]]:
        known = [*_METHODS, *(each for names in _HANDED_OUT.values() for each in names)]
        if name.removeprefix("split.").removeprefix("node.") not in known:
            raise UsageError(
                f"{name!r} is not a method that can be scripted. Choose from {', '.join(known)}."
            )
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
        group.check_open(name)
        result, error = script[0]
        if error is None and name not in _READS:
            method(*args, **kwargs)  # so that it still refuses bad arguments
        script.popleft()
        if isinstance(error, (RankFailure, CollectiveMismatch, CollectiveTimeout)):
            group.state.failure.record(error)
        if error is not None:
            raise error
        return result


def _recording(name: str) -> Callable[..., Any]:
    """Wrap a method of `FakeContext`, so that its calls are recorded and can be scripted."""
    method = getattr(FakeContext, name)

    @functools.wraps(getattr(DistributedContext, name))
    def record(self: FakeContext, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(name, functools.partial(method, self), *args, **kwargs)

    return record


for _name in _METHODS:
    setattr(FakeContext, _name, _recording(_name))
