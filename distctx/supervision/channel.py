"""JSON messages over a socket, from a supervisor to its ranks, its guardian or other tasks."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Any


class Channel:
    """One end of a connection that carries one JSON list on each line. It works with `select`.

    Attributes:
        is_open: False once either end has been closed.
    """

    def __init__(self, link: socket.socket) -> None:
        self._link, self._unread = link, b""
        self.is_open = True

    def fileno(self) -> int:
        """The socket's descriptor."""
        return self._link.fileno()

    def send(self, *message: Any) -> None:
        """Send a message. If the other end has closed, the next `receive` notices that."""
        with contextlib.suppress(OSError):
            self._link.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, most: int = -1) -> list[list[Any]]:
        """Return the messages that have arrived, up to `most` of them. This never blocks."""
        while self.is_open:
            try:
                data = self._link.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._unread += data
            self.is_open = bool(data)
        *lines, self._unread = self._unread.split(b"\n", most)
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        """Close this end."""
        self._link.close()
        self.is_open = False
