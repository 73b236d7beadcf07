"""Choosing the address of the rendezvous, and the interfaces that this host listens on."""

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
    """Judge by spelling alone, since a real name may resolve to loopback only on its own host."""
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
    """Return the address that this host's name resolves to."""
    return next(iter(look_up(socket.gethostname())), LOOPBACK)


def route_to(ip: str) -> str:
    """Return the local address that this host would use to reach `ip`. Nothing is sent."""
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])


def listen(host: str | None, port: int) -> socket.socket:
    """Return a socket that listens on `host`, or on every interface if that is None."""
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
    """Return the name of the interface that has the address `ip`, or None if there is none.

    By default Gloo uses the address of the host's name. Many systems map that name to loopback.
    Behind NAT the address cannot be bound, and Gloo then falls back to loopback too.
    """
    wanted = LOOPBACK if is_loopback(ip) else ip
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == wanted for each in addresses):
            return str(name)
    return None


def keep_alive(link: socket.socket, limit: float) -> None:
    """Have the kernel close `link` once the other host has been unreachable for `limit` seconds.

    This does not detect a frozen process, whose kernel still answers.
    """
    if limit > 86_400 or os.uname().sysname != "Linux":
        return
    interval = max(int(limit / 6), 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, max(int(limit / interval) - 2, 1))


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


# The address of the rendezvous.


_PORTS_TO_TRY = 4


@attrs.frozen
class Endpoint:
    """Where the rendezvous store is.

    Attributes:
        path: The file of a `FileStore`. If it is set, `ports` is ignored.
        host: The host of rank 0, or this host if the store is a file.
        ports: Rank 0 takes the first of these that is free, and the other ranks try each in turn.
        job_id: Distinguishes this job's store from another job's on one of the same ports.
        hosted: Whether torchrun's agent hosts the store, instead of rank 0.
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
        """Whether all ranks are on this host, so that it is enough to listen on loopback.

        A loopback `host` does not prove that: Kubeflow's older operator gives rank 0 "localhost",
        and the other ranks its real name.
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
    """Return the job's rendezvous endpoint. If `info` has no address, the resolver is asked."""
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

    # A port that was derived from the job's id may be taken, so it has alternatives.
    if info.job_id and info.master_port in (None, port_for_job(info.job_id)):
        ports = tuple(port_for_job(info.job_id, attempt) for attempt in range(_PORTS_TO_TRY))
    else:
        assert info.master_port
        ports = (info.master_port,)
    return Endpoint(host=info.master_addr, ports=ports, job_id=info.job_id, spans_nodes=spans_nodes)


def at_open_store(info: LaunchInfo, path: str | None = None) -> Endpoint:
    """Return the endpoint of a store that needs no server: a file, or an adopted group's store."""
    if _has_one_node(info):
        return Endpoint(path, job_id=info.job_id if path else None)
    known = look_up(info.master_addr) if info.master_addr and not path else []
    host = known[0] if known else own_address()
    is_loopback_by_choice = bool(known) and is_loopback(info.master_addr or "")
    spans_nodes = bool(info.num_nodes or info.local_world_size) or not is_loopback_by_choice
    return Endpoint(path, host, job_id=info.job_id if path else None, spans_nodes=spans_nodes)


def _has_one_node(info: LaunchInfo) -> bool:
    return info.local_world_size == info.world_size or info.num_nodes == 1
