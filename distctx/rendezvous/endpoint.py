"""Choosing the addresses at which the ranks meet."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

import attrs
import psutil

from distctx.launch.chain import find_leader
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvResolver, port_for_job
from distctx.launch.resolvers.general import agent_listens_on

# Which address and interface of this host its peers can reach.


LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """By spelling alone: a real name may lead to loopback here and to this host elsewhere."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def look_up(host: str) -> list[str]:
    """The host's addresses, IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted({str(entry[4][0]) for entry in found}, key=lambda ip: (":" in ip, ip))


def own_address() -> str:
    """The address that this host's name leads to."""
    return next(iter(look_up(socket.gethostname())), LOOPBACK)


def route_to(ip: str) -> str:
    """This host's address on the way to `ip`. Nothing is sent."""
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])


def listen(host: str | None, port: int) -> socket.socket:
    """A listener on `host`, or on every interface."""
    if host is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    return socket.create_server((host or "", port), family=_family(host or ""), backlog=4096)


def free_port() -> int:
    """A port that nothing was listening on just now."""
    with listen(LOOPBACK, 0) as listener:
        return int(listener.getsockname()[1])


def gloo_interface(ip: str) -> str | None:
    """The interface that has the address `ip`, for Gloo to use; None if it cannot be told.

    Gloo would take the address of the host's name. Many systems map that to loopback, and behind
    NAT it cannot be bound, which Gloo also answers with loopback.
    """
    wanted = LOOPBACK if is_loopback(ip) else ip
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == wanted for each in addresses):
            return str(name)
    return None


def keep_alive(link: socket.socket, limit: float) -> None:
    """Have the kernel give up on a host in `limit` seconds. A frozen process's kernel answers."""
    if limit > 86_400 or os.uname().sysname != "Linux":
        return
    interval = max(int(limit / 6), 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, max(int(limit / interval) - 2, 1))


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


# Deciding where the ranks meet.


_PORTS_TO_TRY = 4


@attrs.frozen
class Endpoint:
    """Where the store is.

    Attributes:
        path: A file that all ranks can write to. With one, `ports` do not count.
        host: The leader's host, or with a file this one.
        ports: The leader takes the first of these that is free, and the rest try each in turn.
        job_id: Tells this job's store from another's on one of the same ports.
        hosted: Whether torchrun's agent runs the store, and not rank 0.
        spans_nodes: Whether some ranks may be on other hosts, even if `host` is loopback.
    """

    path: str | None = None
    host: str = LOOPBACK
    ports: tuple[int, ...] = ()
    job_id: str | None = None
    hosted: bool = False
    spans_nodes: bool = False

    @property
    def is_local(self) -> bool:
        """Whether only this host need be listened to.

        Kubeflow's older operator tells rank 0 "localhost", and the other ranks its real name.
        """
        return is_loopback(self.host) and not self.spans_nodes

    def __str__(self) -> str:
        return self.path or f"{self.host}:{self.ports[0]}"


def find_endpoint(
    info: LaunchInfo,
    environ: Mapping[str, str],
    timeout: float,
    resolver: EnvResolver | None = None,
) -> Endpoint:
    """Where the job of `info` meets. Whatever `info` leaves open is asked of its resolver."""
    url = urlsplit(info.init_method or "")
    if url.scheme == "file":
        return at_open_store(info, path=unquote(url.path))
    host, port = url.hostname or info.master_addr, url.port or info.master_port
    one_node = _has_one_node(info)
    if one_node and not (host and is_loopback(host)):
        host = LOOPBACK  # a node's name need not resolve, and may lead to a public address
    spans_nodes = not one_node and bool(info.num_nodes or info.local_world_size)
    if host and port and agent_listens_on(port, environ):
        return Endpoint(host=host, ports=(port,), hosted=True, spans_nodes=spans_nodes)

    info = attrs.evolve(info, master_addr=host, master_port=port)
    if not (host and port):
        info = find_leader(resolver, info, environ, timeout)
    assert info.master_addr

    # A port that was made up from the job's id may be taken, so it has alternatives.
    if info.job_id and info.master_port in (None, port_for_job(info.job_id)):
        ports = tuple(port_for_job(info.job_id, attempt) for attempt in range(_PORTS_TO_TRY))
    else:
        assert info.master_port
        ports = (info.master_port,)
    return Endpoint(host=info.master_addr, ports=ports, job_id=info.job_id, spans_nodes=spans_nodes)


def at_open_store(info: LaunchInfo, path: str | None = None) -> Endpoint:
    """The endpoint of a store that nobody listens for: a file, or else an adopted group's."""
    if _has_one_node(info):
        return Endpoint(path, job_id=info.job_id if path else None)
    known = look_up(info.master_addr) if info.master_addr and not path else []
    host = known[0] if known else own_address()
    is_loopback_by_choice = bool(known) and is_loopback(info.master_addr or "")
    spans_nodes = bool(info.num_nodes or info.local_world_size) or not is_loopback_by_choice
    return Endpoint(path, host, job_id=info.job_id if path else None, spans_nodes=spans_nodes)


def _has_one_node(info: LaunchInfo) -> bool:
    return info.local_world_size == info.world_size or info.num_nodes == 1
