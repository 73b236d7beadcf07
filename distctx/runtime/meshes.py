"""Reading the arguments of `ctx.mesh` and `ctx.subgroup`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx.collectives.group import Group
from distctx.errors import UsageError


def need_real_groups(group: Group, what: str) -> None:
    """torch looks a mesh's groups up in a table, of which a process has only one."""
    if group.links.process_group not in c10d_private.all_groups():
        raise UsageError(
            f"{what} needs real processes. Use @pytest.mark.ranks(..., processes=True) or "
            "distctx.spawn."
        )


def lay_out(group: Group, axes: Mapping[str, Any]) -> torch.Tensor:
    """The group's ranks, in the shape that `axes` gives."""
    sizes = list(axes.values())
    given = ", ".join(f"{name}={size!r}" for name, size in axes.items())
    are_sizes = all(type(size) is int and (size > 0 or size == -1) for size in sizes)
    if not sizes or not are_sizes or sizes.count(-1) > 1:
        raise UsageError(
            f"mesh({given}) is no mesh. Give each axis a name and a size, of which one may be -1 "
            "for the rest, as in ctx.mesh(dp=-1, tp=2)."
        )
    fixed = abs(math.prod(sizes))
    if group.size % fixed or (-1 not in sizes and fixed != group.size):
        wanted = f"a multiple of {fixed}" if -1 in sizes else fixed
        raise UsageError(f"mesh({given}) needs {wanted} ranks, and there are {group.size}.")
    return torch.tensor(group.members, device="cpu").view(sizes)


def members_of(ranks: Any, own_rank: int) -> list[int] | str:
    """The ranks of a mesh or a process group that has `own_rank`, or else what is wrong with it."""
    if isinstance(ranks, dist.ProcessGroup):
        members = dist.get_process_group_ranks(ranks)
    elif hasattr(ranks, "mesh_dim_names"):
        members = ranks.mesh.flatten().tolist()
    else:
        return (
            f"it was given {ranks!r:.60}. Pass a DeviceMesh or a ProcessGroup that has this rank."
        )
    return members if own_rank in members else "that mesh does not have this rank."
