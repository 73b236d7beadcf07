"""A watchdog's connections to its neighbours, of which it has only a few however large the job is.

A rank connects to (*dials*) each neighbour, and from then on only the neighbour sends on that
connection. So a failure report always arrives before the close that follows it, and the only thing
that a rank ever reads from a caller is its greeting.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import math
import selectors
import socket
from collections.abc import Callable, Container, Iterator, Sequence

import attrs

from distctx.health.watching import messages
from distctx.health.watching.messages import ConnectionLost, Heartbeat, Message
from distctx.rendezvous import endpoint
from distctx.rendezvous.protocol import Peer, greeting

NO_HEARTBEAT = Heartbeat({}, {}, 0, "")


@attrs.define
class Neighbour:
    """A rank whose heartbeats this rank listens to.

    Attributes:
        peer: Which rank it is, and where it listens.
        heard_at: When its last message arrived.
        heartbeat: Its latest heartbeat, or `NO_HEARTBEAT` before the first.
        dead_at: If the connection failed before the first heartbeat, the time from which the rank
            counts as dead.
        host_gone: Whether that connection failed because the host did not answer.
    """

    peer: Peer
    heard_at: float
    heartbeat: Heartbeat = NO_HEARTBEAT
    dead_at: float = math.inf
    host_gone: bool = False


_LONGEST_GREETING = 64
_MOST_CALLERS = 64
_MOST_BACKLOG = 1 << 16


def neighbours(members: Sequence[int], rank: int) -> set[int]:
    """The ranks that `rank` watches: its neighbours in a binary tree and in a ring.

    The tree spreads a message in log N hops, and the ring carries it around any one frozen rank.
    """
    index, size = members.index(rank), len(members)
    tree = (max(index - 1, 0) // 2, 2 * index + 1, 2 * index + 2)
    ring = ((index - 1) % size, (index + 1) % size)
    return {members[other] for other in (*tree, *ring) if other < size} - {rank}


@attrs.define(eq=False)
class _Link:
    """One connection, with the bytes that are waiting in each direction."""

    socket: socket.socket
    #: Known from the start if we dialled, and from the greeting if they did.
    rank: int | None
    dialled: bool
    unread: bytes = b""
    unsent: bytes = b""


class Network:
    """One watchdog's sockets, none of which ever blocks. Only `wake` is for other threads.

    Args:
        listener: The socket that neighbours connect to, or None in a job of one rank.
        token: The secret from the rendezvous, which a caller must know.
        rank: This rank.
        unreachable: Seconds after which a host that does not answer counts as gone.
    """

    def __init__(
        self, listener: socket.socket | None, token: str, rank: int, unreachable: float
    ) -> None:
        self._listener, self._token, self._rank = listener, token, rank
        self._unreachable = unreachable
        self._links: list[_Link] = []
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._selector = selectors.PollSelector()  # epoll's set would be shared with forks
        self._wake_writer.setblocking(False)
        for each in filter(None, (listener, self._wake_reader)):
            each.setblocking(False)
            self._selector.register(each, selectors.EVENT_READ)
        #: A byte written here ends a `poll`. Python writes the number of each signal to it.
        self.wake_descriptor = self._wake_writer.fileno()
        #: Only `benchmarks/scale.py` reads this.
        self.bytes_sent = 0

    @property
    def audience(self) -> set[int]:
        """The ranks that listen to this one."""
        return {link.rank for link in self._links if not link.dialled and link.rank is not None}

    def wake(self) -> None:
        """Make the current `poll` return at once, or else the next one."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def dial(self, peer: Peer) -> None:
        """Start listening to `peer`."""
        link = socket.socket(socket.AF_INET6 if ":" in peer.ip else socket.AF_INET)
        link.setblocking(False)
        endpoint.keep_alive(link, self._unreachable)
        link.connect_ex((peer.ip, peer.port))
        self._add(_Link(link, peer.rank, True, unsent=greeting(self._token, self._rank)))

    def publish(
        self, message: Message, to: Container[int] | None = None, droppable: bool = False
    ) -> None:
        """Send `message` to the audience.

        Args:
            message: What to send.
            to: Only these ranks get it, if given.
            droppable: Leave out a rank that has stopped reading, so that no backlog grows.
        """
        data = messages.encode(message)
        for link in self._links:
            if link.dialled or link.rank is None or (to is not None and link.rank not in to):
                continue
            if not droppable or len(link.unsent) < _MOST_BACKLOG:
                link.unsent += data
                self._flush(link)

    def poll(
        self, timeout: float, on_signal: Callable[[int], None]
    ) -> Iterator[tuple[int, Message | ConnectionLost]]:
        """Wait up to `timeout` seconds, and yield the sender and content of each message."""
        for key, events in self._selector.select(timeout):
            if key.fileobj is self._wake_reader:
                for number in filter(None, self._wake_reader.recv(4096)):
                    on_signal(number)
            elif key.fileobj is self._listener:
                self._accept()
            elif key.data in self._links:
                if events & selectors.EVENT_READ:
                    yield from self._read(key.data)
                else:
                    self._flush(key.data)

    def close(self) -> None:
        """Close every socket."""
        for each in filter(None, (*(link.socket for link in self._links), self._listener)):
            each.close()
        self._wake_reader.close()
        self._wake_writer.close()

    def _add(self, link: _Link) -> None:
        self._links.append(link)
        self._selector.register(link.socket, _interest(link), link)

    def _drop(self, link: _Link) -> None:
        self._links.remove(link)
        self._selector.unregister(link.socket)
        link.socket.close()

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):
            caller, _ = self._listener.accept()
            caller.setblocking(False)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._add(_Link(caller, None, False))
        for link in [link for link in self._links if link.rank is None][:-_MOST_CALLERS]:
            self._drop(link)

    def _flush(self, link: _Link) -> None:
        try:
            sent = link.socket.send(link.unsent)
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(link.unsent)  # the next read reports the broken connection
        self.bytes_sent += sent
        link.unsent = link.unsent[sent:]
        self._selector.modify(link.socket, _interest(link), link)

    def _read(self, link: _Link) -> Iterator[tuple[int, Message | ConnectionLost]]:
        host_gone = False
        try:
            data = link.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError as error:
            data, host_gone = b"", error.errno not in (errno.ECONNRESET, errno.ECONNREFUSED)
        link.unread += data
        if link.dialled:
            assert link.rank is not None
            *lines, link.unread = link.unread.split(b"\n")
            if not data:
                self._drop(link)
                yield link.rank, ConnectionLost(host_gone)
            for line in lines:
                yield link.rank, messages.decode(line)
        elif not data or link.rank is not None or len(link.unread) > _LONGEST_GREETING:
            self._drop(link)
        elif link.unread.endswith(b"\n"):
            token, _, rank = link.unread.decode("latin-1").partition(" ")
            if hmac.compare_digest(token.encode(), self._token.encode()):
                link.rank = int(rank)
            else:
                self._drop(link)


def _interest(link: _Link) -> int:
    return selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0)
