"""Finding the leader's host and port, where a launcher does not simply give them."""

from __future__ import annotations

import hashlib
from pathlib import Path

import attrs

from distctx._internal.terminal import logger
from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo

# A port for a job whose launcher gives none.


# Above the usual services, and below the kernel's ephemeral ports and torch's 29400 and 29500.
_FIRST_PORT, _PORT_COUNT = 15000, 14000


def port_for_job(job_id: str, attempt: int = 0) -> int:
    """The same port on every rank of a job, and probably another for any other job."""
    digest = hashlib.sha256(f"{job_id}/{attempt}".encode(errors="replace")).digest()
    return _FIRST_PORT + int.from_bytes(digest[:4], "big") % _PORT_COUNT


# What resolvers share when they look for the leader.


_TORCH_PORT = 29500


def require_leader(info: LaunchInfo, example: str | None = None) -> LaunchInfo:
    """`info`, if it says where the ranks meet. `example` shows how to set a variable on all."""
    if info.master_addr and (info.master_port or info.job_id):
        return info
    if info.master_addr:
        name, what = "MASTER_PORT", "a free port on"
    else:
        name, what = "MASTER_ADDR", "the name of"
    raise LaunchError(
        f"{name} is not set, and the {info.launcher!r} launch does not tell rank {info.rank} "
        f"where to find rank 0. Set {name} on every rank to {what} rank 0's host: "
        f"{example or f'export {name}=...'}"
    )


def with_torchs_port(info: LaunchInfo) -> LaunchInfo:
    """Where a job has its hosts to itself, torch's usual port will do if nothing else gives one."""
    if info.master_port or info.job_id:
        return info
    return attrs.evolve(info, master_port=_TORCH_PORT)


def hosts_in_file(path: str | None) -> list[str]:
    """The hosts in a scheduler's node file, or none if it cannot be read.

    That is only a warning, since the resolver may have another way to find the leader.
    """
    try:
        text = Path(path.strip()).read_text(encoding="utf-8-sig") if path else ""
    except (OSError, UnicodeError) as error:
        logger.warning("cannot read the scheduler's node file %s: %s", path, error)
        return []
    return [words[0] for line in text.splitlines() if (words := line.partition("#")[0].split())]
