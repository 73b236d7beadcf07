"""Entering a block as a real process."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from distctx._internal import forks, torch_private
from distctx._internal.abandonable import aside
from distctx._internal.environment import exported
from distctx.backends.base import Backend
from distctx.collectives.call import Call
from distctx.collectives.group import Links, channel_name
from distctx.errors import LaunchError
from distctx.health import interrupt, release
from distctx.health.state import RankState
from distctx.health.watchdog import Watchdog
from distctx.launch.chain import ask
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.single import unused_allocation
from distctx.rendezvous import addresses, placement
from distctx.rendezvous.endpoint import Venue, find_venue
from distctx.rendezvous.meeting import meet
from distctx.rendezvous.store import Connection, PollingStore
from distctx.runtime.session import Session, is_clean
from distctx.timeouts import FOREVER, Timeouts, backstop
from distctx.transport.exchange import GlooWire, new_device

logger = logging.getLogger("distctx")


_open: weakref.WeakSet[ProcessSession] = weakref.WeakSet()


@forks.in_every_child
def _disown_sessions() -> None:
    for session in _open:
        session.disown()


def enter(
    resolver: EnvResolver, backend: Backend, device: torch.device | None, timeouts: Timeouts
) -> ProcessSession:
    adopting = dist.is_initialized()
    info = _adopted_info(resolver) if adopting else ask(resolver, os.environ)
    if info is None:
        raise LaunchError(
            f"the {resolver.name!r} resolver does not recognise this environment. Start the job "
            "with that launcher, or use DistributedContext.auto()."
        )
    if info.launcher == "single" and (hint := unused_allocation(os.environ)):
        logger.warning(hint)
    session = ProcessSession(RankState(info.rank, timeouts), info, backend, adopting)
    try:
        session.start(device)
    except BaseException as error:
        session.leave(error if not is_clean(error) else RuntimeError(repr(error)), outermost=True)
        raise
    return session


def _adopted_info(resolver: EnvResolver) -> LaunchInfo:
    """The group that exists is the truth; the launcher adds to it only where it agrees."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with contextlib.suppress(LaunchError):
        if (info := ask(resolver, os.environ)) and (info.rank, info.world_size) == (rank, size):
            return info
    return LaunchInfo("adopted", rank, size)


class ProcessSession(Session):
    def __init__(self, state: RankState, info: LaunchInfo, backend: Backend, adopting: bool):
        super().__init__(state)
        self.info, self._backend, self._adopting = info, backend, adopting
        self.device = torch.device("cpu")
        self.watchdog: Watchdog | None = None
        self._gloos: list[Any] = []
        self._backend_started = False
        self._address: tuple[str | None, int | None] = (None, None)

    def start(self, wanted: torch.device | None) -> None:
        state, everyone = self.state, range(self.info.world_size)
        _open.add(self)
        self.resources.callback(_open.discard, self)
        self.resources.callback(self._stop_backend)
        self.resources.callback(self._gloos.clear)
        state.open_channel(channel_name(everyone), everyone)
        store, interface = self._meet()
        self._plain_store, self._store = store, PollingStore(store, state.pause)
        if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
            self.resources.enter_context(exported({"GLOO_SOCKET_IFNAME": interface}))

        name = channel_name(everyone)
        self.links[name] = Links(self._new_wire(name, everyone), None)
        self.world = self.group("", everyone)
        self._take_seat(wanted)
        self._export_place()
        with Call(self.world, f"entering the block with backend {self._backend.name!r}") as call:
            call.exchange()
            group = self._start_backend(self._backend_store)
            self._attach(self.links[name], name, everyone, group)
            group.allreduce([torch.zeros(1, device=self.device)]).wait()
            self.node_of(self.world)
        logger.info(self._summary())

    def connect(self, name: str, members: Sequence[int]) -> Links:
        wire = self._new_wire(name, members)
        return self._attach(Links(wire, None), name, members, self._new_subgroup(name, members))

    def _new_subgroup(self, name: str, members: Sequence[int]) -> dist.ProcessGroup:
        store, timeout = self._backend_store, backstop(self.state.timeouts)

        def make() -> dist.ProcessGroup:
            return torch_private.new_subgroup(f"distctx-{name}", members, store, timeout)

        # NCCL needs the thread whose current device is set.
        group = (
            aside(make, self.state.pause, release.destroy) if self.device.type == "cpu" else make()
        )
        if self._adopting:
            self.resources.callback(release.destroy, group)
        return group

    def disown(self) -> None:
        """In a forked child: close what would hide the parent's death, and touch nothing else."""
        self.state.forked = True
        forks.abandon(self, *self._gloos, *self.links.values(), *torch_private.all_groups())
        if self.watchdog:
            with contextlib.suppress(ValueError):
                signal.set_wakeup_fd(-1)
            self.watchdog.mesh.close()

    @property
    def _backend_store(self) -> dist.Store:
        # NCCL's threads use their store to the end, when Python may no longer run.
        return self._store if self.device.type == "cpu" else self._plain_store

    def _meet(self) -> tuple[dist.Store, str | None]:
        info, state = self.info, self.state
        if info.world_size == 1:
            self._address = (info.master_addr or addresses.LOOPBACK, info.master_port)
            return dist.HashStore(), addresses.gloo_interface(addresses.LOOPBACK)
        adopted = None
        if self._adopting:
            known = addresses.look_up(info.master_addr) if info.master_addr else []
            ip = next(iter(known), None) or addresses.own_address()
            venue, adopted = Venue(), Connection(torch_private.default_store(), ip)
        else:
            venue = find_venue(info, os.environ, state.timeouts.startup)
        meeting = meet(info, venue, state.timeouts.startup, adopted)
        port = meeting.connection.port
        self._address = (venue.host, port) if port else (info.master_addr, info.master_port)

        world = channel_name(range(info.world_size))
        self.watchdog = watchdog = Watchdog(state, meeting, world, self._release)
        self.resources.callback(watchdog.mesh.close)
        supervised = info.launcher == "torchrun"
        self.resources.enter_context(
            interrupt.receiving(state, watchdog.mesh.wake_descriptor, supervised)
        )
        watchdog.start()
        self.resources.callback(watchdog.stop)
        return meeting.store, addresses.gloo_interface(meeting.ip)

    def _new_wire(self, name: str, members: Sequence[int]) -> GlooWire:
        if self.watchdog:
            self.watchdog.watch(members)
        connect = functools.partial(self._new_gloo, name)
        return GlooWire(members.index(self.state.rank), len(members), connect)

    def _new_gloo(self, group: str, name: str, rank: int, size: int) -> Any:
        if not self._gloos:
            device = new_device(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
        else:
            (device,) = torch_private.gloo_devices(self._gloos[0])
        store = dist.PrefixStore(f"{group}/{name}", self._store)
        make = functools.partial(torch_private.new_gloo, store, rank, size, device, FOREVER)
        gloo = aside(make, self.state.pause)
        self._gloos.append(gloo)
        self.state.check()  # the watchdog may have broken the others before this one was listed
        return gloo

    def _attach(
        self, links: Links, name: str, members: Sequence[int], group: dist.ProcessGroup
    ) -> Links:
        links.process_group = group
        if torch_private.gloo_behind(group) is None:
            make = functools.partial(self._new_gloo, name, "bulk", group.rank(), group.size())
            links.cpu_group = functools.cache(make)
        else:  # Gloo ends the process when transfers of different sizes meet in one group
            links.lane_group = functools.cache(lambda n: self._new_subgroup(f"{name}-{n}", members))
        return links

    def _take_seat(self, wanted: torch.device | None) -> None:
        info, state = self.info, self.state
        gpus = placement.count_gpus(wanted)
        seat = placement.Seat(state.host, info.node_rank, info.local_rank, placement.only_gpu(gpus))
        with Call(self.world, "entering the block") as call:
            seats, leaders_address = call.exchange(
                ([seat], self._leaders_address()), lambda a, b: (a[0] + b[0], a[1])
            )
        self.nodes = nodes = placement.number_nodes(seats)
        here = [rank for rank, node in enumerate(nodes) if node == nodes[info.rank]]
        local_rank = here.index(info.rank) if info.local_rank is None else info.local_rank
        self.device = placement.choose_device(wanted, gpus, local_rank, [seats[r] for r in here])
        self.world.device = self.device
        host, port = self._address if all(self._address) else leaders_address
        self.info = attrs.evolve(
            info,
            local_rank=local_rank,
            local_world_size=info.local_world_size or max(len(here), local_rank + 1),
            node_rank=nodes[info.rank],
            num_nodes=max(nodes) + 1,
            master_addr=host,
            master_port=port,
        )
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            if self.watchdog:
                self.watchdog.on_gpu = True

    def _leaders_address(self) -> tuple[str, int] | None:
        """For MASTER_ADDR and MASTER_PORT, where the ranks met at a file or not at all."""
        host, port = self._address
        return (
            (host or self.state.host, port or addresses.free_port()) if not self.info.rank else None
        )

    def _export_place(self) -> None:
        names = (
            "rank",
            "world_size",
            "local_rank",
            "local_world_size",
            "master_addr",
            "master_port",
        )
        values = {name.upper(): str(getattr(self.info, name)) for name in names}
        self.resources.enter_context(exported(values))

    def _start_backend(self, store: dist.Store) -> dist.ProcessGroup:
        if self._adopting:
            assert dist.group.WORLD
            return dist.group.WORLD
        hook = sys.excepthook
        self._backend_started = True
        try:
            group = self._backend.start(
                self.info,
                store=dist.PrefixStore("backend", store),
                device=self.device,
                timeout=backstop(self.state.timeouts),
            )
        finally:
            sys.excepthook = hook  # torch wraps it, once more at each start
        return group

    def _release(self) -> None:
        for gloo in list(self._gloos):
            release.close_gloo(gloo)
        self._backend.abort()

    def _stop_backend(self) -> None:
        if self._backend_started:
            self._backend.stop()
            torch_private.forget_failed_start()

    def _summary(self) -> str:
        info, transport = self.info, dist.get_backend() if dist.is_initialized() else "its own"
        if "nccl" in transport:
            transport += " " + ".".join(map(str, torch.cuda.nccl.version()))
        return (
            f"rank {info.rank} of {info.world_size} on {self.state.host}, {self.device}: launcher "
            f"{info.launcher}, backend {self._backend.name} ({transport}), node {info.node_rank} "
            f"of {info.num_nodes}{', adopted the existing process group' if self._adopting else ''}"
        )
