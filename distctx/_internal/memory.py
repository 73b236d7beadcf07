"""How much more host memory can be allocated before the kernel kills a process."""

from __future__ import annotations

import contextlib
import math
import resource
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# The files with a group's limit and use, and its count of file pages that can be dropped.
_VERSION_2 = ("memory.max", "memory.current", "inactive_file")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available() -> int:
    """The bytes that are free on the host, or within a container's or a scheduler's limit."""
    rooms = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = _CGROUPS / controllers / path.lstrip("/")
                files = _VERSION_1 if controllers else _VERSION_2
                rooms += filter(None, (_room_in(each, *files) for each in (group, *group.parents)))
    return min(rooms)


def left_to_this_process() -> float:
    """The bytes that this process may still take under its own limits, as `ulimit` sets them."""
    used = psutil.Process().memory_info()
    pairs = ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0)))
    limits = ((resource.getrlimit(kind)[0], taken) for kind, taken in pairs)
    rooms = [limit - taken for limit, taken in limits if limit != resource.RLIM_INFINITY]
    return float(min(rooms, default=math.inf))


def _room_in(group: Path, limit: str, use: str, droppable: str) -> int | None:
    """What is left under the limit of one control group, if it has one."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int((group / use).read_text()) - int(counts[droppable])
        return max(int((group / limit).read_text()) - used, 1)
    except (OSError, ValueError, KeyError):  # no such group, or a limit of "max"
        return None
