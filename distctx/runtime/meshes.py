"""Checking the arguments of `ctx.mesh` and `ctx.subgroup`, and turning them into ranks."""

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
    """Refuse simulated ranks: torch looks up a mesh's groups in one table for each process."""
    if group.links.process_group not in c10d_private.all_groups():
        raise UsageError(
            f"{what} needs real processes. Use @pytest.mark.ranks(..., processes=True) or "
            "distctx.spawn."
        )


def layout_of(group: Group, axes: Mapping[str, Any]) -> torch.Tensor:
    """Return the group's ranks as a tensor, in the shape that `axes` gives."""
    sizes = list(axes.values())
    given = ", ".join(f"{name}={size!r}" for name, size in axes.items())
    are_sizes = all(type(size) is int and (size > 0 or size == -1) for size in sizes)
    if not sizes or not are_sizes or sizes.count(-1) > 1:
        raise UsageError(
            f"mesh({given}) does not describe a mesh. Give each axis a name and a size above 0, as "
            "in ctx.mesh(dp=-1, tp=2). One size may be -1, and is then inferred."
        )
    fixed = abs(math.prod(sizes))
    if group.size % fixed or (-1 not in sizes and fixed != group.size):
        wanted = f"a multiple of {fixed}" if -1 in sizes else fixed
        raise UsageError(
            f"mesh({given}) needs {wanted} ranks, and there are {group.size}. Change the sizes or "
            "the number of ranks."
        )
    return torch.tensor(group.members, device="cpu").view(sizes)


def members_of(ranks: Any, own_rank: int) -> list[int] | str:
    """Return the ranks of a mesh or process group, or a message if it is no use to `own_rank`."""
    if isinstance(ranks, dist.ProcessGroup):
        members = dist.get_process_group_ranks(ranks)
    elif hasattr(ranks, "mesh_dim_names"):
        members = ranks.mesh.flatten().tolist()
    else:
        return (
            f"it was given {ranks!r:.60}. Pass a DeviceMesh or a ProcessGroup that has this rank."
        )
    return members if own_rank in members else "that mesh does not have this rank."
