"""The connections of simulated ranks: real Gloo, entered only once all ranks are there."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal import nested
from distctx.health import reports
from distctx.health.rank.state import RankState
from distctx.health.recovery import release
from distctx.rendezvous import addresses
from distctx.testing.stand_in import CPU, PythonGroup
from distctx.testing.turns import Turns
from distctx.timeouts import FOREVER
from distctx.transport.exchange import GlooExchange, new_device
from distctx.transport.links import Links

T = TypeVar("T")


class ThreadNetwork:
    """What the ranks of one simulated job share: a store, a Gloo device and their turns."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self.store = dist.HashStore()
        self.device = new_device(addresses.gloo_interface(addresses.LOOPBACK))
        self._retired: dict[int, list[Any]] = collections.defaultdict(list)

    def connect(
        self, state: RankState, name: str, members: Sequence[int], resources: contextlib.ExitStack
    ) -> Links:
        """One rank's links to `members`. As with processes, each lane has its own group."""
        gloos = _Gloos(self, state.rank, name, members)
        resources.callback(gloos.close)
        exchange = _Exchange(gloos)
        resources.callback(exchange.close)
        lane_group = functools.cache(lambda lane: _Group(gloos, lane))
        return Links(gloos.rank, gloos.size, CPU, exchange, lane_group(0), lane_group=lane_group)

    def retire(self, rank: int, gloos: Iterable[Any]) -> None:
        """Keep groups that `rank` has finished with, until `destroy_retired`."""
        self._retired[rank] += gloos

    def destroy_retired(self, rank: int) -> None:
        """Call this outside the rank's turn, so that all ranks' connections close side by side."""
        with release.dropping_meanwhile(self._retired.pop(rank, [])):
            pass

    def close(self) -> None:
        """End the device's thread, even though a traceback may keep this object."""
        self.device = None


class _Gloos:
    """One rank's Gloo groups among one set of members."""

    def __init__(self, network: ThreadNetwork, rank: int, name: str, members: Sequence[int]):
        self.rank, self.size = members.index(rank), len(members)
        self._network, self._rank_in_job, self._name, self._members = network, rank, name, members
        self._made: dict[str, Any] = {}

    def get(self, name: str, rank: int, size: int) -> Any:
        """The group of this name, connected on first use."""
        if name not in self._made:
            store = dist.PrefixStore(f"{self._name}/{name}", self._network.store)
            device = self._network.device
            self._made[name] = c10d_private.new_gloo(store, rank, size, device, FOREVER)
        return self._made[name]

    def together(self, key: Hashable, what: str, operation: Callable[[], T]) -> T:
        """Run `operation` once every member has come with an equal `key`."""
        turns = self._network.turns
        with turns.together(self._rank_in_job, self._members, (self._name, key), what):
            try:
                return operation()
            except BaseException as error:  # the others are inside Gloo, waiting for this rank
                turns.fail(reports.raised(self._rank_in_job, "this process", error))
                for gloo in self._made.values():
                    release.close_gloo(gloo)
                raise

    def close(self) -> None:
        """Give the groups up."""
        self._network.retire(self._rank_in_job, self._made.values())
        self._made.clear()


class _Exchange:
    """The product's own exchange, run in turns."""

    def __init__(self, gloos: _Gloos) -> None:
        self._gloos = gloos
        connect = functools.partial(GlooExchange, gloos.rank, gloos.size, gloos.get)
        self._exchange = gloos.together("connect", "making a group", connect)

    def merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        """See `Exchange`."""
        run = functools.partial(self._exchange.merge_all, message, merge)
        return self._gloos.together("exchange", "a collective", run)

    def close(self) -> None:
        """Let its groups go."""
        del self._exchange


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

        # Gloo ends the process over unequal sizes, so ranks that differ must never meet.
        first = next(t for _, t in nested.leaves((outputs, arguments)) if torch.is_tensor(t))
        what = "gradient sync" if name == "allreduce" else f"DDP's {name}"
        self._gloos.together((self._lane, name, first.is_sparse or first.nbytes), what, run)
