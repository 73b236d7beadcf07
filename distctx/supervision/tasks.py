"""How the supervisors of one job find each other, and which ranks each of them starts.

A *task* is one process that an outer launcher has started, and that runs one supervisor. The tasks
hold a rendezvous just as ranks do. Each then keeps one connection to the first task, which learns
what happens to all ranks and decides for the whole job.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import attrs

from distctx._internal.clock import Clock
from distctx.errors import LaunchError
from distctx.launch.chain import AutoResolver
from distctx.launch.info import LaunchInfo
from distctx.launch.resolvers.general import RUN_ID, RUN_MARKER, set_by_launcher
from distctx.rendezvous import store
from distctx.rendezvous.endpoint import LOOPBACK, find_endpoint, keep_alive
from distctx.rendezvous.protocol import Rendezvous, greeting, join_rendezvous
from distctx.supervision.channel import Channel
from distctx.supervision.local import own_cores
from distctx.timeouts import Timeouts

#: Variables of the outer launcher, which would make distctx or torch mistake a rank for a task.
_OUTER = ("TORCHELASTIC_", "DISTCTX_LAUNCHER")
_GREETING_WAIT, _LONGEST_GREETING = 10.0, 64


@attrs.frozen
class Task:
    """One supervisor's place in the job.

    Attributes:
        info: Its rank among the tasks, with every number filled in.
        count: How many ranks each task starts.
        sharing: How many tasks run on this task's cores, including itself.
        others: In the first task, a channel to each other task. In the others, one to the first.
    """

    info: LaunchInfo
    count: int
    sharing: int
    others: list[Channel]

    @property
    def is_first(self) -> bool:
        """Whether this task starts rank 0, and decides for the whole job."""
        return self.info.rank == 0

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.info.world_size * self.count

    def ranks(self, port: int, restarts: int) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each of this task's ranks with its environment variables, named as by torchrun."""
        info, count = self.info, self.count
        for index in range(count):
            variables = {
                "RANK": info.rank * count + index,
                "WORLD_SIZE": self.world_size,
                "LOCAL_RANK": (info.local_rank or 0) * count + index,
                "LOCAL_WORLD_SIZE": (info.local_world_size or 1) * count,
                "GROUP_RANK": info.node_rank,
                "GROUP_WORLD_SIZE": info.num_nodes,
                "MASTER_ADDR": info.master_addr,
                "MASTER_PORT": port,
                RUN_MARKER: restarts,
                # Without it, Lightning and others would take their ranks from an outer launcher.
                "TORCHELASTIC_RUN_ID": RUN_ID,
                "TORCHELASTIC_RESTART_COUNT": restarts,
            }
            yield info.rank * count + index, {name: str(each) for name, each in variables.items()}

    def close(self) -> None:
        """Close the channels to the other tasks."""
        for channel in self.others:
            channel.close()


def alone(launcher: str, count: int) -> Task:
    """Return the task of a job that has only this one, with `count` ranks."""
    return Task(LaunchInfo(launcher, 0, 1, 0, 1, 0, 1, LOOPBACK), count, 1, [])


def join(info: LaunchInfo, count: int, timeouts: Timeouts) -> Task:
    """Connect to the job's other tasks, each of which is about to start `count` ranks."""
    if info.world_size == 1:
        task = alone(info.launcher, count)
    else:
        endpoint = find_endpoint(info, os.environ, timeouts.startup, AutoResolver((), None))
        rendezvous = join_rendezvous(info, endpoint, timeouts.startup, None)
        with rendezvous.listener:
            task = (_lead if info.rank == 0 else _follow)(info, count, rendezvous, timeouts)
        del rendezvous
        store.stop_serving()  # so that the supervisor has no thread when it forks
    # The ranks would take these for their own launcher's variables, or for the user's settings.
    outer = {name for name in os.environ if name.startswith(_OUTER)}
    for name in outer | set_by_launcher(info, os.environ):
        del os.environ[name]
    return task


def _lead(info: LaunchInfo, count: int, rendezvous: Rendezvous, timeouts: Timeouts) -> Task:
    """Accept a connection and a description from each task, and send all descriptions back."""
    channels: dict[int, Channel] = {}
    descriptions, clock = {0: _describe_task(info, count)}, Clock()
    while len(descriptions) < info.world_size:
        _check_time(clock, timeouts)
        if wait([rendezvous.listener], 0.5):
            link = rendezvous.listener.accept()[0]
            if (rank := _authenticate(link, rendezvous.token, info.world_size)) is None:
                link.close()
            else:
                channels[rank] = _channel(link, timeouts)
                descriptions[rank] = _next_message(channels[rank], timeouts)
    in_order = [descriptions[rank] for rank in range(info.world_size)]
    for channel in channels.values():
        channel.send(in_order, rendezvous.ip)
    return _make_task(info, in_order, rendezvous.ip, list(channels.values()))


def _follow(info: LaunchInfo, count: int, rendezvous: Rendezvous, timeouts: Timeouts) -> Task:
    leader = rendezvous.peer(0)
    try:
        link = socket.create_connection((leader.ip, leader.port), timeouts.unreachable)
        link.sendall(greeting(rendezvous.token, info.rank))
    except OSError as error:
        raise LaunchError(
            f"task {info.rank} cannot reach the first task: {error}. Check that no firewall blocks "
            "connections between the nodes."
        ) from None
    channel = _channel(link, timeouts)
    channel.send(*_describe_task(info, count))
    descriptions, address = _next_message(channel, timeouts)
    return _make_task(info, descriptions, address, [channel])


def _describe_task(info: LaunchInfo, count: int) -> list[Any]:
    """Return this task's number of ranks, its node, and the first of its cores."""
    host = _name_of_this_node() if info.node_rank is None else info.node_rank
    return [count, host, min(own_cores())]


def _name_of_this_node() -> str:
    """Return a name that tasks share if they share a loopback interface. Host names may repeat."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


def _make_task(
    info: LaunchInfo, descriptions: list[Any], address: str, others: list[Channel]
) -> Task:
    counts, hosts, first_cores = zip(*descriptions, strict=True)
    if len(set(counts)) > 1:
        raise LaunchError(
            f"the tasks were given different values of -n: {sorted(set(counts))}. Give every task "
            "the same one."
        )
    nodes = list(dict.fromkeys(hosts))
    here = [rank for rank, host in enumerate(hosts) if host == hosts[info.rank]]
    place = (here.index(info.rank), len(here), nodes.index(hosts[info.rank]), len(nodes))
    sharing = sum(first_cores[rank] == first_cores[info.rank] for rank in here)
    return Task(
        LaunchInfo(info.launcher, info.rank, len(hosts), *place, address),
        counts[0],
        sharing,
        others,
    )


def _authenticate(link: socket.socket, token: str, size: int) -> int | None:
    """Return the rank of the task that has connected, or None if it does not know the token."""
    line, wanted = b"", {greeting(token, rank): rank for rank in range(1, size)}
    link.settimeout(_GREETING_WAIT)
    with contextlib.suppress(OSError):
        while not line.endswith(b"\n") and len(line) < _LONGEST_GREETING and (byte := link.recv(1)):
            line += byte
    return wanted.get(line)


def _channel(link: socket.socket, timeouts: Timeouts) -> Channel:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(link, timeouts.unreachable)
    return Channel(link)


def _next_message(channel: Channel, timeouts: Timeouts) -> list[Any]:
    clock = Clock()
    while not (messages := channel.receive(most=1)):
        if not channel.is_open:
            raise LaunchError(
                "another task has ended while the job was starting. Its output should say why."
            )
        _check_time(clock, timeouts)
        wait([channel], 0.5)  # type: ignore[list-item]
    return messages[0]


def _check_time(clock: Clock, timeouts: Timeouts) -> None:
    if clock.now() > timeouts.startup:
        raise LaunchError(
            "a task stopped answering after the rendezvous, before any rank had started. Check "
            "the output and the node of each task."
        )
