"""Hosting and connecting to the rendezvous store, and waiting on it without risking a hang."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import attrs
import torch.distributed as dist
from torch.torch_version import __version__ as TORCH_VERSION

from distctx._adapters import c10d_private
from distctx._internal import forks
from distctx._internal.clock import polls
from distctx._internal.threads import Check, call_abandonably
from distctx.errors import LaunchError
from distctx.rendezvous.endpoint import (
    LOOPBACK,
    Endpoint,
    gloo_interface,
    is_loopback,
    listen,
    look_up,
)
from distctx.rendezvous.keys import Key

_REQUEST_TIMEOUT = timedelta(minutes=5)

# A server outlives its `with` block, so that the next block cannot race with its shutdown. Each is
# listed by its address and port, together with the descriptor on which it listens.
_servers: dict[tuple[str | None, int], tuple[dist.Store, int]] = {}


def _forget_servers() -> None:
    """In a forked child, let go of the ports, but leave the parent's servers running."""
    for server, descriptor in _servers.values():
        forks.abandon(server)
        os.close(descriptor)
    _servers.clear()


os.register_at_fork(after_in_child=_forget_servers)


@attrs.frozen
class Connection:
    """An open store, and where it was reached."""

    store: dist.Store
    #: The address that the store was reached at, or this host's where there is none.
    ip: str
    port: int | None = None


class NotAStore(Exception):
    """Something listens on the port, but it is not a `TCPStore`."""


class NoAnswer(NotAStore):
    """Something listens on the port but does not answer: a frozen store, or another program."""


def serve(endpoint: Endpoint) -> Connection:
    """Run the store on the first of the endpoint's ports that is free."""
    ip = next(iter(look_up(endpoint.host)), LOOPBACK)
    # If the name resolves to loopback, or to no address of this host, we cannot tell which
    # interface the other ranks will use. Then listen on all of them.
    is_own = gloo_interface(ip) is not None and not is_loopback(ip)
    bind = ip if endpoint.is_local or is_own else None
    for port in endpoint.ports:
        if (bind, port) not in _servers:
            try:
                descriptor = listen(bind, port).detach()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise LaunchError(
                    f"rank 0 cannot listen on {endpoint}: {error}. Choose another MASTER_PORT."
                ) from None
            _servers[bind, port] = (_server(bind or LOOPBACK, port, descriptor), descriptor)
        return Connection(_servers[bind, port][0], ip, port)
    raise port_taken(endpoint)


def stop_serving() -> None:
    """Drop this process's stores. Their threads end once nothing else refers to them."""
    _servers.clear()


def _server(host: str, port: int, descriptor: int) -> dist.Store:
    """Serve on our own socket. torch's would listen on every interface, and stay open in forks."""
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_REQUEST_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=descriptor,
        use_libuv=TORCH_VERSION >= "2.9",  # an older one refuses a socket
    )


def port_taken(endpoint: Endpoint) -> LaunchError:
    """The error for a port on which something else listens."""
    return LaunchError(
        f"port {endpoint.ports[0]} on {endpoint.host} is already in use, by another program, "
        "another job or a second rank 0. Set MASTER_PORT to a free port, and give each process "
        "its own RANK."
    )


def connect_to_store(host: str, port: int, patience: float) -> Connection | None:
    """Connect to the store, or return None if nothing listens there yet.

    torch's client would hang if another program held the port, so this pings the port first.
    """
    for ip in look_up(host):
        try:
            link = socket.create_connection((ip, port), timeout=1)
        except OSError:
            continue
        with link:
            if link.getsockname() == link.getpeername():  # TCP lets a socket connect to itself
                return None
            link.settimeout(patience)
            try:
                answer = _ping(link)
            except TimeoutError:
                raise NoAnswer from None
            except OSError:
                return None
        if not answer:
            return None
        if answer != c10d_private.STORE_PONG:
            raise NotAStore
        # This timeout also bounds the retries, should the store have gone since the ping.
        store = dist.TCPStore(ip, port, timeout=timedelta(seconds=patience))
        store.set_timeout(_REQUEST_TIMEOUT)
        return Connection(store, ip, port)
    return None


def _ping(link: socket.socket) -> bytes:
    link.sendall(c10d_private.STORE_PING)
    try:
        return link.recv(16)
    except TimeoutError:
        # A web server waits for the rest of the request. Only a live program reacts to its end.
        link.shutdown(socket.SHUT_WR)
        if not (answer := link.recv(16)):
            raise NotAStore from None
        return answer


def open_file(path: str, ip: str) -> Connection:
    """Open a store in a file that all ranks share. `ip` is this host's address."""
    try:
        open(path, "ab").close()  # torch would wait minutes for a missing directory
    except OSError as error:
        raise LaunchError(
            f"cannot open the rendezvous file {path}: {error.strerror}. Give init_method a path in "
            "a directory that every rank can write to."
        ) from None
    return Connection(dist.FileStore(path, -1), ip)


def peek(store: dist.Store, key: str) -> bytes | None:
    """Return the value of `key`, or None if it is not set yet. Unlike `get`, this does not wait."""
    if isinstance(store, PollingStore):
        return store.peek(key)
    return store.get(key) if store.check([key]) else None


class PollingStore(dist.Store):
    """A wrapper around a store, whose waits can be cancelled, unlike those of torch's stores.

    Args:
        store: The store that requests are passed on to.
        check: Called at every request, and regularly during a wait. It cancels the wait by raising.
        signer: If given, it signs each value that is set, and an unsigned value counts as not set.
    """

    def __init__(self, store: dist.Store, check: Check, signer: Key | None = None) -> None:
        super().__init__()
        self._store: Any = store
        self._check, self._signer = check, signer

    def _signed(self, key: str, value: bytes | str) -> bytes | str:
        data = value.encode() if isinstance(value, str) else value
        return self._signer.sign(key, data) if self._signer else value

    def _verified(self, key: str, value: bytes | None) -> bytes | None:
        is_count = value is not None and value.removeprefix(b"-").isdigit()  # as `add` leaves it
        return (
            self._signer.verified(key, value) if self._signer and value and not is_count else value
        )

    def _ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        self._check(0)
        return call_abandonably(lambda: request(*arguments), self._check)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Poll until all of `keys` are set."""
        for waited in polls():
            if self._ask(self._store.check, keys):
                return
            if timeout and waited > timeout.total_seconds():
                raise dist.DistStoreError(f"timed out after {timeout} waiting for {keys}")

    def get(self, key: str) -> Any:
        """The value of `key`, once it is set."""
        return next(value for _ in polls() if (value := self.peek(key)) is not None)

    def peek(self, key: str) -> bytes | None:
        """The value of `key`, or None if it is not set yet."""
        return self._verified(key, self._ask(peek, self._store, key))

    def set(self, key: str, value: Any) -> None:
        """Set `key` to `value`."""
        self._ask(self._store.set, key, self._signed(key, value))

    def add(self, key: str, value: int) -> Any:
        """Add `value` to the counter at `key`, and return the sum."""
        return self._ask(self._store.add, key, value)

    def check(self, keys: list[str]) -> Any:
        """Whether all of `keys` are set."""
        return self._ask(self._store.check, keys)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> Any:
        """Set `key` if it has the expected value, and return what it then has."""
        expected = expected_value and self._signed(key, expected_value)  # empty stands for absent
        found = self._ask(self._store.compare_set, key, expected, self._signed(key, desired_value))
        return self._verified(key, found) or b""

    def delete_key(self, key: str) -> Any:
        """Remove `key`, and say whether it was there."""
        return self._ask(self._store.delete_key, key)

    def num_keys(self) -> Any:
        """How many keys are set."""
        return self._ask(self._store.num_keys)

    def clone(self) -> PollingStore:
        """Return this same store, which is safe to share between threads."""
        return self
