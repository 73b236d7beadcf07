"""`simulate`: the product's own code on N threads, over real Gloo."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distctx._internal import nested, random_state, torch_private
from distctx._internal.ranks import spread
from distctx.collectives.group import Links
from distctx.context import DistributedContext
from distctx.errors import RankFailure, UsageError
from distctx.health import release, reports
from distctx.rendezvous import addresses
from distctx.runtime import open_contexts
from distctx.runtime.session import is_clean
from distctx.testing.stand_in import PythonGroup, StandInContext, StandInSession
from distctx.testing.turns import Turns
from distctx.timeouts import FOREVER, Timeouts, check_timeouts
from distctx.transport.exchange import GlooWire, new_device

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
    job = _Job(spread(world_size, nodes), check_timeouts(timeouts))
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
        self.device = new_device(addresses.gloo_interface(addresses.LOOPBACK))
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
        self.device = None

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

    def connect(self, name: str, members: Sequence[int]) -> Links:
        group = _TurnGroup(self._job, self.state.rank, name, members)
        self.resources.callback(group.close)
        return Links(group, group)


class _TurnGroup(PythonGroup):
    """Both the wire and the process group: real Gloo, entered only when all ranks are there."""

    def __init__(self, job: _Job, rank: int, name: str, members: Sequence[int]) -> None:
        super().__init__(members.index(rank), len(members))
        self._job, self._me, self._name, self._members = job, rank, name, members
        self._gloos: dict[str, Any] = {}
        self._wire = self._over_gloo(
            "connect", "making a group", lambda: GlooWire(self.rank(), self.size(), self._gloo)
        )

    def exchange(self, message: T, merge: Callable[[T, T], T]) -> T:
        run = functools.partial(self._wire.exchange, message, merge)
        return self._over_gloo("exchange", "a collective", run)

    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        def run() -> None:
            getattr(self._gloo("all", self.rank(), self.size()), name)(outputs, *arguments).wait()

        # Gloo ends the process over unequal sizes, so ranks that differ must never meet.
        first = next(t for _, t in nested.leaves((outputs, arguments)) if torch.is_tensor(t))
        what = "gradient sync" if name == "allreduce" else f"DDP's {name}"
        self._over_gloo((name, first.is_sparse or first.nbytes), what, run)

    def close(self) -> None:
        self._gloos.clear()
        del self._wire

    def _gloo(self, name: str, rank: int, size: int) -> Any:
        if name not in self._gloos:
            store = dist.PrefixStore(f"{self._name}/{name}", self._job.store)
            self._gloos[name] = torch_private.new_gloo(store, rank, size, self._job.device, FOREVER)
        return self._gloos[name]

    def _over_gloo(self, key: Any, what: str, operation: Callable[[], T]) -> T:
        turns = self._job.turns
        with turns.together(self._me, self._members, (self._name, key), what):
            try:
                return operation()
            except BaseException as error:  # the others are inside Gloo, waiting for this rank
                turns.fail(reports.raised(self._me, "this process", error))
                for gloo in self._gloos.values():
                    release.close_gloo(gloo)
                raise
