"""`fake_context`: one rank of N, whose peers all pass the same value that it does."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from distctx._internal.ranks import spread
from distctx.backends.base import Backend
from distctx.context import DistributedContext
from distctx.errors import CollectiveMismatch, CollectiveTimeout, RankFailure, UsageError
from distctx.runtime import open_contexts
from distctx.testing import mirror
from distctx.testing.stand_in import StandInSession, backend_for_doubles, new_state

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
# With an answer scripted, these do not touch the disk.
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
    """An open context for one rank of many, with no thread or socket.

    Its peers pass whatever it passes, so `all_reduce(1)` is the world size.

    Args:
        rank: The rank that it plays.
        world_size: The number of ranks that it pretends there are.
        nodes: How many nodes they are spread over.
        backend: What `ctx.prepare` trains with. One that starts process groups in its own way, as
            DeepSpeed does, needs real processes and is refused.
    """
    placement = spread(world_size, nodes)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise UsageError(f"rank={rank!r} is not one of {world_size}. Give 0 to {world_size - 1}.")
    session = StandInSession("fake", new_state(rank, placement, None), placement, mirror.connect)
    return FakeContext(session, backend_for_doubles(backend))


class FakeContext(mirror.MirroredContext):
    """What `fake_context` returns. It runs the real code, so it refuses what a real one does.

    Attributes:
        calls: every call so far, each with `name`, `args` and `kwargs`.
    """

    def __init__(self, session: StandInSession, backend: Backend) -> None:
        super().__init__(session, backend)
        self.calls: list[RecordedCall] = []
        self._script: dict[str, collections.deque[tuple[Any, BaseException | None]]] = {}
        self._push(self._begin(), outermost=True)
        open_contexts.note_unentered(self)

    def answer(self, name: str, *results: Any) -> None:
        """Script what the next calls of a method return.

        Args:
            name: The method, such as "all_reduce" or "preemption.requested".
            *results: One for each call. After the last, calls give their usual result again.
        """
        self._queue(name).extend((result, None) for result in results)

    def fail(self, name: str, error: BaseException) -> None:
        """Have the next call of a method raise.

        Args:
            name: The method, such as "barrier" or "checkpoints.save".
            error: What it raises. A failure of the job, such as `RankFailure`, stays for good.
        """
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
    method = getattr(mirror.MirroredContext, name)

    @functools.wraps(getattr(DistributedContext, name))
    def record(self: FakeContext, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(name, functools.partial(method, self), *args, **kwargs)

    return record


for _name in _METHODS:
    setattr(FakeContext, _name, _recording(_name))
