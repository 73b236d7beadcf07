"""Scheduling the threads of simulated ranks, and connecting them."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal import descriptors, nested, random_state
from distctx.errors import DistctxError, UsageError
from distctx.health import reports
from distctx.health.rank.state import RankState
from distctx.health.recovery import ending
from distctx.health.watching import activity
from distctx.rendezvous import endpoint
from distctx.testing.stand_in import CPU, PythonGroup
from distctx.timeouts import FOREVER
from distctx.transport.exchange import GlooExchange, Links, new_device

# Ranks as threads that take turns, in an order that is the same on every run.
#
# One rank runs at a time, with its own random state. It gives up its turn where it would wait for
# others. Once all of those have arrived, they communicate together, and then queue for their next
# turns. If no rank can run, that is a deadlock, and it is reported immediately.


class Turns:
    """Decides which of `size` ranks runs.

    Attributes:
        failure: The job's first failure, which every rank is given.
    """

    def __init__(self, size: int) -> None:
        self._states: dict[int, RankState] = {}
        self._lock = threading.RLock()
        self._gates = [threading.Semaphore(0) for _ in range(size)]
        self._running: int | None = None
        self._ready = set(range(size))
        self._communicating: set[int] = set()
        #: For each rank that waits for others, the key and the description of its operation.
        self._waiting: dict[int, tuple[Hashable, str]] = {}
        self.failure: DistctxError | None = None

    def start(self) -> None:
        """Let rank 0 begin."""
        with self._lock:
            self._pass_on()

    @contextlib.contextmanager
    def lifetime(self, state: RankState) -> Iterator[None]:
        """Wait for a rank's first turn, and pass the turn on when the rank ends."""
        self._gates[state.rank].acquire()
        with self._lock:
            self._states[state.rank] = state
            state.failure.subscribe(self.fail)
            if self.failure is not None:
                state.failure.record(self.failure)
        random_state.seed_host(state.rank)  # unseeded ranks differ, as processes do, but repeatably
        try:
            yield
        finally:
            with self._lock:
                self._running = None
                self._pass_on()

    @contextlib.contextmanager
    def together(
        self, rank: int, members: Sequence[int], key: Hashable, what: str
    ) -> Iterator[None]:
        """Run the `with` block on all `members` at once, when all have arrived with this `key`."""
        state = self._states[rank]
        state.failure.check()
        if len(members) == 1:
            yield
            return
        own_random_state = random_state.capture(CPU)
        with self._lock:
            self._running, self._waiting[rank] = None, (key, what)
            if all(each in self._waiting and self._waiting[each][0] == key for each in members):
                self._communicating.update(members)
                for member in members:
                    del self._waiting[member]
                    self._gates[member].release()
            self._pass_on()
        self._gates[rank].acquire()
        try:
            if rank not in self._communicating:
                state.failure.throw()
            yield
        finally:
            self._queue(rank)
            random_state.restore(own_random_state, CPU)

    def fail(self, failure: DistctxError) -> None:
        """Fail the job and wake the ranks that wait, as the watchdog does in a real job."""
        with self._lock:
            if self.failure is None:
                self.failure = failure
                for state in self._states.values():
                    state.failure.record(failure)
                self._ready.update(self._waiting)
                self._waiting.clear()

    def _queue(self, rank: int) -> None:
        with self._lock:
            if rank not in self._communicating:
                return  # a failure has woken the rank, and it has the turn already
            self._communicating.remove(rank)
            self._ready.add(rank)
            self._pass_on()
        self._gates[rank].acquire()

    def _pass_on(self) -> None:
        """Give the turn to the lowest rank that is ready, if no rank is running."""
        if self._running is not None or self._communicating:
            return
        if self._waiting and not self._ready:
            self.fail(self._deadlock())
        if self._ready:
            self._running = min(self._ready)
            self._ready.remove(self._running)
            self._gates[self._running].release()

    def _deadlock(self) -> DistctxError:
        statuses = [
            activity.own_status(self._states[rank], True, what)
            for rank, (_, what) in self._waiting.items()
        ]
        return reports.different_paths(reports.merge_statuses(statuses))


# The connections of simulated ranks: real Gloo, which is called only once all ranks have arrived.


T = TypeVar("T")


class ThreadNetwork:
    """What the ranks of one simulated job share: a store, a Gloo device and their turns."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self.store = dist.HashStore()
        self.device = new_device(endpoint.gloo_interface(endpoint.LOOPBACK))
        self._has_room: dict[str, bool] = {}
        self._lock = threading.Lock()
        self._retired: dict[int, list[Any]] = collections.defaultdict(list)

    def connect(
        self, state: RankState, name: str, members: Sequence[int], resources: contextlib.ExitStack
    ) -> Links:
        """One rank's links to `members`. As with processes, each lane has its own group."""
        self.make_room(name, len(members) * len(members).bit_length())
        gloos = _Gloos(self, state.rank, name, members)
        resources.callback(gloos.close)
        gloos.connect()
        lane_group = functools.cache(lambda lane: _Group(gloos, lane))
        return Links(gloos.rank, gloos.size, CPU, gloos, lane_group(0), lane_group=lane_group)

    def make_room(self, name: str, count: int) -> None:
        """Refuse connections for which there are too few descriptors, as Gloo would abort.

        The first rank to arrive decides for all. A rank that was refused alone would leave the
        others waiting inside Gloo.
        """
        with self._lock:
            if name not in self._has_room:
                self._has_room[name] = descriptors.make_room(count)
        if not self._has_room[name]:
            raise UsageError(
                f"simulate has too few file descriptors left to connect its ranks, and needs "
                f"{count} more. Use fewer ranks, or raise `ulimit -Hn`."
            )

    def retire(self, rank: int, gloos: Iterable[Any]) -> None:
        """Keep groups that `rank` has finished with, until `destroy_retired`."""
        self._retired[rank] += gloos

    def destroy_retired(self, rank: int) -> None:
        """Destroy those groups. Call this outside the rank's turn, so ranks do it in parallel."""
        with ending.dropping_meanwhile(self._retired.pop(rank, [])):
            pass

    def close(self) -> None:
        """End the device's thread, even though a traceback may keep this object."""
        self.device = None


class _Gloos:
    """One rank's Gloo groups among one set of members, and its `Exchange` over them."""

    def __init__(self, network: ThreadNetwork, rank: int, name: str, members: Sequence[int]):
        self.rank, self.size = members.index(rank), len(members)
        self._network, self._rank_in_job, self._name, self._members = network, rank, name, members
        self._made: dict[str, Any] = {}
        self._exchange: Any = None

    def connect(self) -> None:
        """Connect the exchange, together with the other members."""
        connect = functools.partial(GlooExchange, self.rank, self.size, self.get)
        self._exchange = self.together("connect", "making a group", connect)

    def merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        """See `Exchange`."""
        run: Callable[[], T] = functools.partial(self._exchange.merge_all, message, merge)
        return self.together("exchange", "a collective", run)

    def get(self, name: str, rank: int, size: int) -> Any:
        """The group of this name, connected on first use."""
        if name not in self._made:
            store = dist.PrefixStore(f"{self._name}/{name}", self._network.store)
            device = self._network.device
            if size == self.size:  # `ThreadNetwork.connect` has made room for the exchange's pairs
                self._network.make_room(f"{self._name}/{name}", size * size)
            self._made[name] = c10d_private.new_gloo(store, rank, size, device, FOREVER)
        return self._made[name]

    def together(self, key: Hashable, what: str, operation: Callable[[], T]) -> T:
        """Run `operation` once every member has arrived with an equal `key`."""
        turns = self._network.turns
        with turns.together(self._rank_in_job, self._members, (self._name, key), what):
            try:
                return operation()
            except BaseException as error:  # the others are inside Gloo, waiting for this rank
                turns.fail(reports.raised(self._rank_in_job, "this process", error))
                for gloo in self._made.values():
                    ending.close_gloo(gloo)
                raise

    def close(self) -> None:
        """Release the groups, for the network to destroy later."""
        self._exchange = None
        self._network.retire(self._rank_in_job, self._made.values())
        self._made.clear()


class _Group(PythonGroup):
    """One lane's process group. Turns keep lanes apart, so they can all share one Gloo group."""

    def __init__(self, gloos: _Gloos, lane: int) -> None:
        super().__init__(gloos.rank, gloos.size)
        self._gloos, self._lane = gloos, lane

    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        """Run the operation on Gloo."""

        def run() -> None:
            gloo = self._gloos.get("all", self.rank(), self.size())
            getattr(gloo, name)(outputs, *arguments).wait()

        # Gloo aborts the process if sizes are unequal, so the size is part of the key.
        first = next(t for _, t in nested.leaves((outputs, arguments)) if torch.is_tensor(t))
        what = "gradient sync" if name == "allreduce" else f"DDP's {name}"
        self._gloos.together((self._lane, name, first.is_sparse or first.nbytes), what, run)
