"""What `spawn` and `distctx run` both need in order to start ranks on this machine."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

#: Seconds for the rest to end, when no open block will tell them of a failure.
SHORT_GRACE = 3.0


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Bound but not listening: Linux then gives the port to rank 0, and to nobody by chance."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def own_cores() -> set[int]:
    """The cores that this process may use. A scheduler may allow fewer than the machine has."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def threads_for(ranks: int) -> str:
    """OMP_NUM_THREADS for each of so many ranks on our cores, unless the user has set it."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(len(own_cores()) // ranks, 1))
