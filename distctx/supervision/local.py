"""The ports and CPU cores that `spawn` and `distctx run` give to the ranks on this machine."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

#: Seconds for ranks to end by themselves, when they have no open context to report a failure.
SHORT_GRACE = 3.0


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free port, and reserve it for rank 0.

    The socket is bound but does not listen. Linux then lets rank 0 bind the same port, but never
    hands it to a process that asks for any free one.
    """
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind(("", 0))  # on every address, since rank 0 may listen on any
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def own_cores() -> set[int]:
    """The cores that this process may use. A scheduler may allow fewer than the machine has."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> float:
    """Return how many cores' worth of CPU time this process may use.

    A container sees all of the host's cores, so its cgroup's quota counts too.
    """
    limits = [float(len(own_cores()))]
    with contextlib.suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        # With version 2 of cgroups, any ancestor may have the limit.
        files = [[f"{each}/cpu.max"] for each in (own, *own.parents)]
        for names in [*files, ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]:
            with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
                texts = ((root / "sys/fs/cgroup" / name).read_text() for name in names)
                quota, period = map(int, " ".join(texts).split())
                limits += [quota / period] if quota > 0 else []
    return min(limits)


def too_few_cores(ranks: int) -> str | None:
    """Return a warning if the ranks may use too few cores, though the machine has enough."""
    cores = usable_cores()
    if not cores < ranks <= (os.cpu_count() or 1):
        return None
    return (
        f"{ranks} ranks and their loader workers share {cores:g} of this machine's "
        f"{os.cpu_count()} cores, which will slow them down. Ask for more: --cpus-per-task for "
        "sbatch and srun, --bind-to none for mpirun, or a higher CPU limit for a container."
    )


def threads_for(ranks: int) -> str:
    """Return OMP_NUM_THREADS for each of `ranks` ranks that share our cores, unless it is set."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(int(usable_cores() // ranks), 1))
