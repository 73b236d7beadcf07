"""Moving tensors as bytes, once the check has told every rank their sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from distctx.collectives.group import Group
from distctx.transport.packing import Spec, allocate, as_bytes, size_of

Tensors = list[torch.Tensor]


def broadcast(group: Group, tensors: Sequence[torch.Tensor], src: int) -> None:
    """In place. The tensors must be dense."""
    options = dist.BroadcastOptions()
    options.rootRank = src
    moving = [
        group.transport(not tensor.is_cpu).broadcast([as_bytes(tensor)], options)
        for tensor in tensors
        if tensor.numel()
    ]
    for work in moving:
        work.wait()


def gather(
    group: Group, mine: Tensors, specs: Sequence[list[Spec]], dst: int | None
) -> list[Tensors]:
    """Each rank's tensors, on `dst`, or on every rank if that is None."""
    receives = dst is None or group.speaks_for(dst)
    rows = {}
    for on_device, width, device in _lanes(group, specs):
        row = _join(mine, on_device, width, device)
        rows[on_device] = [torch.empty_like(row) for _ in specs] if receives else []
        transport = group.transport(on_device)
        if dst is None:
            transport.allgather([rows[on_device]], [row]).wait()
        else:
            options = dist.GatherOptions()
            options.rootRank = dst
            transport.gather([rows[on_device]] if receives else [], [row], options).wait()
    return [
        _split(group, each, {lane: found[rank] for lane, found in rows.items()})
        for rank, each in enumerate(specs if receives else ())
    ]


def scatter(
    group: Group, parts: Sequence[Tensors], specs: Sequence[list[Spec]], src: int
) -> Tensors:
    options = dist.ScatterOptions()
    options.rootRank = src
    mine = {}
    for on_device, width, device in _lanes(group, specs):
        rows = [_join(part, on_device, width, device) for part in parts]
        mine[on_device] = torch.empty(width, dtype=torch.uint8, device=device)
        transport = group.transport(on_device)
        transport.scatter([mine[on_device]], [rows] if rows else [], options).wait()
    return _split(group, specs[group.rank], mine)


def _lanes(group: Group, specs: Sequence[list[Spec]]) -> Iterator[tuple[bool, int, torch.device]]:
    """CPU and device tensors travel apart, each rank's as one row as wide as the widest."""
    for on_device in (False, True):
        width = max(sum(size_of(s) for s in each if s[2] == on_device) for each in specs)
        if width:
            yield on_device, width, group.device if on_device else torch.device("cpu")


def _join(tensors: Tensors, on_device: bool, width: int, device: torch.device) -> torch.Tensor:
    parts = [as_bytes(t) for t in tensors if t.is_cpu != on_device and t.numel()]
    if padding := width - sum(map(len, parts)):
        parts.append(torch.zeros(padding, dtype=torch.uint8, device=device))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _split(group: Group, specs: list[Spec], rows: dict[bool, torch.Tensor]) -> Tensors:
    tensors, used = [], {False: 0, True: 0}
    for spec in specs:
        dtype, shape, lane = spec
        size = size_of(spec)
        if size and size == len(rows[lane]):
            tensor = rows[lane].view(getattr(torch, dtype)).view(shape)
        else:
            tensor = allocate(spec, group.device)
            if size:
                as_bytes(tensor).copy_(rows[lane][used[lane] : used[lane] + size])
        used[lane] += size
        tensors.append(tensor)
    return tensors
