"""Which address and interface of this host its peers can reach."""

import os
import socket
from ipaddress import ip_address

import psutil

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
