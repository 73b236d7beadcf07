"""`LaunchInfo`: what a launcher says about one process."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from distctx.errors import LaunchError

_LEAST = {
    "rank": 0,
    "world_size": 1,
    "local_rank": 0,
    "local_world_size": 1,
    "node_rank": 0,
    "num_nodes": 1,
    "master_port": 1,
}
# (smaller, larger, whether they may be equal)
_ORDER = (
    ("rank", "world_size", False),
    ("local_rank", "local_world_size", False),
    ("local_rank", "world_size", False),
    ("node_rank", "num_nodes", False),
    ("node_rank", "world_size", False),
    ("local_world_size", "world_size", True),
    ("num_nodes", "world_size", True),
)


def check_numbers(values: Mapping[str, Any], names: Mapping[str, str]) -> None:
    """Raise `LaunchError` for impossible ranks or sizes. `names` maps fields to their variables."""

    def shown(field: str) -> str:
        return f"{names.get(field, field)}={values[field]!r}"

    for field, least in _LEAST.items():
        value = values.get(field)
        if value is None and field not in ("rank", "world_size"):
            continue
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise LaunchError(f"{shown(field)} is not valid. Give an integer, {least} or more.")
    if (values.get("master_port") or 1) > 65535:
        raise LaunchError(f"{shown('master_port')} is not a port. Give one from 1 to 65535.")
    for small, large, may_be_equal in _ORDER:
        if values.get(small) is None or values.get(large) is None:
            continue
        most = values[large] if may_be_equal else values[large] - 1
        if values[small] > most:
            rule = "at most" if may_be_equal else "below"
            raise LaunchError(
                f"{shown(small)} must be {rule} {shown(large)}. Ranks count from 0; correct "
                "whichever is wrong."
            )


def check_init_method(url: str) -> None:
    """Raise `LaunchError` unless `url` is a valid address for a rendezvous."""
    try:
        parts = urlsplit(url)
        valid = (parts.scheme == "tcp" and parts.hostname and parts.port) or (
            parts.scheme == "file" and parts.path and parts.netloc in ("", "localhost")
        )
    except ValueError:
        valid = False
    if not valid and url != "env://":
        raise LaunchError(
            f"init_method={url!r} is not a rendezvous address. Use 'tcp://host:port' or "
            "'file:///absolute/path'."
        )


@attrs.frozen
class LaunchInfo:
    """One process's place in a job, as its launcher describes it.

    Fields that are None are worked out when a context is entered, where they are needed.

    Attributes:
        launcher: The name of the launcher that started the job, such as "torchrun" or "single".
        rank: This process's rank in the job, from 0.
        world_size: The number of processes in the job.
        local_rank: This process's rank on its node, which usually picks its GPU.
        local_world_size: The number of processes on this node.
        node_rank: The index of this node, from 0.
        num_nodes: The number of nodes.
        master_addr: The host name or address of rank 0.
        master_port: The port on which rank 0 hosts the rendezvous.
        init_method: "tcp://host:port" or "file:///path". It overrides `master_addr` and
            `master_port`.
        job_id: Distinguishes this job from others. If there is no `master_port`, a port is derived
            from it.
    """

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    init_method: str | None = None
    job_id: str | None = None

    def __attrs_post_init__(self) -> None:
        check_numbers(attrs.asdict(self), {})
        if self.init_method is not None:
            check_init_method(self.init_method)
