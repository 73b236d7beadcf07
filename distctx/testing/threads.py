"""`simulate`: the product's own code on N threads, over real Gloo."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distctx import nested, open_contexts, random_state, torch_private
from distctx.comm.group import Links
from distctx.comm.wire import GlooWire
from distctx.context import DistributedContext
from distctx.errors import RankFailure, UsageError
from distctx.health import release, reports
from distctx.lifecycle.session import is_clean
from distctx.ranks import spread
from distctx.rendezvous import addresses
from distctx.testing.stand_in import PythonGroup, StandInContext, StandInSession
from distctx.testing.turns import Turns
from distctx.timeouts import FOREVER, Timeouts

T = TypeVar("T")


def simulate(
    fn: Callable[..., T],
    world_size: int,
    *,
    nodes: int = 1,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeouts: Timeouts | None = None,
) -> list[T]:
    """Call `fn(ctx, *args, **kwargs)` on one thread a rank, and return the results by rank.

    It raises the first cause of a failure. A deadlock is a `CollectiveMismatch` at once.
    """
    __tracebackhide__ = True
    job = _Job(spread(world_size, nodes), timeouts)
    callers = random_state.capture(torch.device("cpu"))
    try:
        job.run(lambda ctx: fn(ctx, *args, **(kwargs or {})))
    finally:
        random_state.restore(callers, torch.device("cpu"))
    if job.errors:
        raise job.first_cause()
    return job.results


class _Job:
    def __init__(self, nodes: list[int], timeouts: Timeouts | None) -> None:
        self.store = dist.HashStore()
        self.interface = addresses.gloo_interface(addresses.LOOPBACK)
        self.sessions = [_Session(self, rank, nodes, timeouts) for rank in range(len(nodes))]
        self.turns = Turns([session.state for session in self.sessions])
        self.results: list[Any] = [None] * len(nodes)
        self.errors: dict[int, BaseException] = {}

    def run(self, fn: Callable[[DistributedContext], Any]) -> None:
        threads = [
            threading.Thread(target=self._rank, args=(rank, fn), name=f"rank {rank}", daemon=True)
            for rank in range(len(self.sessions))
        ]
        for thread in threads:
            thread.start()
        try:
            self.turns.start()
            for thread in threads:
                thread.join()
        except BaseException as error:  # Ctrl-C or a test's deadline: let those that wait go
            self.turns.fail(reports.raised(0, "the test", error))
            raise
        self.sessions.clear()

    def _rank(self, rank: int, fn: Callable[[DistributedContext], Any]) -> None:
        __tracebackhide__ = True
        state = self.sessions[rank].state
        state.thread, state.ambient = threading.get_ident(), None
        state.on_failure = self.turns.fail
        open_contexts.make_thread_a_rank()
        with self.turns.lifetime(rank):
            try:
                with StandInContext(self.sessions[rank]) as ctx:
                    self.results[rank] = fn(ctx)
            except BaseException as error:
                if not is_clean(error):
                    self.errors[rank] = error
        for group in self.sessions[rank].turn_groups:  # slow, so not on the rank's turn
            group.close()

    def first_cause(self) -> BaseException:
        failure = self.turns.failure
        rank = failure.rank if isinstance(failure, RankFailure) else None
        if rank not in self.errors:
            own = (r for r, error in sorted(self.errors.items()) if type(error) is type(failure))
            rank = next(own, min(self.errors))
        error = self.errors[rank]
        if "process group has not been initialized" in str(error):
            hint = UsageError(
                "simulated ranks have no default process group, so raw torch.distributed calls "
                "cannot work. Use @pytest.mark.ranks(..., processes=True) or distctx.spawn."
            )
            error, hint.__cause__ = hint, error
        notes = [*getattr(error, "__notes__", ()), f"raised on rank {rank} of {len(self.results)}"]
        error.__notes__ = notes
        return error


class _Session(StandInSession):
    def __init__(self, job: _Job, rank: int, nodes: list[int], timeouts: Timeouts | None) -> None:
        super().__init__("simulate", rank, nodes, timeouts)
        self._job = job
        self.turn_groups: list[_TurnGroup] = []

    def connect(self, name: str, members: Sequence[int]) -> Links:
        job, rank = self._job, self.state.rank
        store = dist.PrefixStore(name, job.store)
        with job.turns.together(rank, members, name, "making a group"):
            gloo = torch_private.new_gloo(
                store, members.index(rank), len(members), job.interface, FOREVER
            )
        group = _TurnGroup(_Meeting(job.turns, rank, name, members), gloo)
        self.turn_groups.append(group)
        return Links(group, group)


class _Meeting:
    def __init__(self, turns: Turns, rank: int, name: str, members: Sequence[int]) -> None:
        self.turns, self.rank, self.name, self.members = turns, rank, name, members

    def __call__(self, key: Any, what: str) -> Any:
        return self.turns.together(self.rank, self.members, (self.name, key), what)


class _TurnGroup(PythonGroup):
    """Both the wire and the process group: real Gloo, entered only when all ranks are there."""

    def __init__(self, meet: _Meeting, gloo: Any) -> None:
        super().__init__(gloo.rank(), gloo.size())
        self._meet, self._wire = meet, GlooWire(gloo)

    @property
    def bulk(self) -> _TurnGroup:
        return self

    def exchange(self, message: T, merge: Callable[[T, T], T]) -> T:
        return self._over_gloo(
            "exchange", "a collective", lambda: self._wire.exchange(message, merge)
        )

    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        # Gloo ends the process over unequal sizes, so ranks that differ must never meet.
        tensors = [t for _, t in nested.leaves((outputs, arguments)) if isinstance(t, torch.Tensor)]
        key = (name, tensors[0].is_sparse or tensors[0].nbytes)
        what = "gradient sync" if name == "allreduce" else f"DDP's {name}"
        self._over_gloo(
            key, what, lambda: getattr(self._wire.gloo, name)(outputs, *arguments).wait()
        )

    def _over_gloo(self, key: Any, what: str, operation: Callable[[], T]) -> T:
        with self._meet(key, what):
            try:
                return operation()
            except BaseException as error:  # the others are inside Gloo, waiting for this rank
                self._meet.turns.fail(reports.raised(self._meet.rank, "this process", error))
                release.close_gloo(self._wire.gloo)
                raise

    def close(self) -> None:
        del self._wire
