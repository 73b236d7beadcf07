"""Moving tensors as bytes, once the check has told every rank their sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from distctx.transport.links import Links
from distctx.transport.packing import Spec, as_bytes

Tensors = list[torch.Tensor]


def broadcast(links: Links, tensors: Sequence[torch.Tensor], src: int) -> None:
    """Overwrite `tensors`, which must be dense, with those of `src`."""
    options = dist.BroadcastOptions()
    options.rootRank = src
    moving = [
        links.group_for(not tensor.is_cpu).broadcast([as_bytes(tensor)], options)
        for tensor in tensors
        if tensor.numel()
    ]
    for work in moving:
        work.wait()


def gather(
    links: Links, mine: Tensors, specs: Sequence[list[Spec]], dst: int | None
) -> list[Tensors]:
    """Each rank's tensors, on `dst`, or on every rank if that is None."""
    receives = dst in (None, links.rank)
    rows = {}
    for on_device, width, device in _row_layouts(links, specs):
        row = _join(mine, on_device, width, device)
        rows[on_device] = [torch.empty_like(row) for _ in specs] if receives else []
        group = links.group_for(on_device)
        if dst is None:
            group.allgather([rows[on_device]], [row]).wait()
        else:
            options = dist.GatherOptions()
            options.rootRank = dst
            group.gather([rows[on_device]] if receives else [], [row], options).wait()
    return [
        _split(links, each, {on_device: found[rank] for on_device, found in rows.items()})
        for rank, each in enumerate(specs if receives else ())
    ]


def scatter(
    links: Links, parts: Sequence[Tensors], specs: Sequence[list[Spec]], src: int
) -> Tensors:
    """This rank's tensors. Only `src` has `parts`, a list for each rank; all have `specs`."""
    options = dist.ScatterOptions()
    options.rootRank = src
    mine = {}
    for on_device, width, device in _row_layouts(links, specs):
        rows = [_join(part, on_device, width, device) for part in parts]
        mine[on_device] = torch.empty(width, dtype=torch.uint8, device=device)
        group = links.group_for(on_device)
        group.scatter([mine[on_device]], [rows] if rows else [], options).wait()
    return _split(links, specs[links.rank], mine)


def _row_layouts(
    links: Links, specs: Sequence[list[Spec]]
) -> Iterator[tuple[bool, int, torch.device]]:
    """CPU and device tensors travel apart, each rank's as one row as wide as the widest."""
    for on_device in (False, True):
        width = max(
            sum(spec.nbytes for spec in each if spec.on_device == on_device) for each in specs
        )
        if width:
            yield on_device, width, links.device if on_device else torch.device("cpu")


def _join(tensors: Tensors, on_device: bool, width: int, device: torch.device) -> torch.Tensor:
    """The bytes of the CPU tensors or of the device tensors, as one padded row."""
    parts = [as_bytes(t) for t in tensors if t.is_cpu != on_device and t.numel()]
    if padding := width - sum(map(len, parts)):
        parts.append(torch.zeros(padding, dtype=torch.uint8, device=device))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _split(links: Links, specs: list[Spec], rows: dict[bool, torch.Tensor]) -> Tensors:
    """The inverse of `_join`. `rows` has one rank's CPU row and device row."""
    tensors, used = [], {False: 0, True: 0}
    for spec in specs:
        start, size = used[spec.on_device], spec.nbytes
        if size and size == len(rows[spec.on_device]):  # the whole row, so no copy is needed
            tensor = rows[spec.on_device].view(getattr(torch, spec.dtype)).view(spec.shape)
        else:
            tensor = spec.allocate(links.device)
            if size:
                as_bytes(tensor).copy_(rows[spec.on_device][start : start + size])
        used[spec.on_device] += size
        tensors.append(tensor)
    return tensors
