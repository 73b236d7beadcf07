"""A rank with no real peers: every other rank passes the same value that it does."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist

from distctx.collectives import leader
from distctx.health.rank.state import RankState
from distctx.testing.stand_in import CPU, PythonGroup, StandInContext
from distctx.transport.links import Links

P = ParamSpec("P")
T = TypeVar("T")


def connect(
    state: RankState, name: str, members: Sequence[int], resources: contextlib.ExitStack
) -> Links:
    """Links on which this rank's data stands in for every other member's."""
    mirror = _Mirror(members.index(state.rank), len(members))
    return Links(mirror.rank(), mirror.size(), CPU, mirror, mirror)


class MirroredContext(StandInContext):
    """A context with mirrored peers. In a call that has one source rank, this rank plays it."""

    def broadcast(self, value: T | None = None, *, src: int = 0, tag: object = None) -> T:
        """`value`, which is what `src` would have passed."""
        self._open("broadcast").check_rank("src", src)
        return super().broadcast(value, src=self.rank, tag=tag)

    def scatter(self, values: Sequence[T] | None = None, *, src: int = 0, tag: object = None) -> T:
        """This rank's item of `values`, or None if it is not the source and passed nothing."""
        if self._open("scatter").check_rank("src", src) != self.rank and values is None:
            values = cast("list[T]", [None] * self.world_size)
        return super().scatter(values, src=self.rank, tag=tag)

    def from_leader(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """A follower gets None, since there is no leader to run `fn`."""
        group = self._open("from_leader")
        if self.is_leader or group.blocking_guard():
            return super().from_leader(fn, *args, **kwargs)
        return cast(T, leader.from_rank(group, self.rank, "from_leader()", lambda: None))

    @property
    def _can_start_over_alone(self) -> bool:
        return True

    @property
    def _storage_rank(self) -> int:
        return self.rank


class _Mirror(PythonGroup):
    """Both the exchange and the process group."""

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
