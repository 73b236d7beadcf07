"""Moving and reducing large tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from distctx.errors import UsageError
from distctx.transport.exchange import Links
from distctx.transport.packing import Spec, as_bytes, dense

# Moving tensors as bytes, once the check has told every rank their sizes.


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


# Reducing large tensors with Gloo, and device tensors with NCCL.


_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Tensors below this size share one transfer.
_COALESCED = 1 << 16


def check_fits(least: int, most: int, dtype: torch.dtype) -> None:
    """Refuse integer results that `dtype` would silently wrap around."""
    limits = torch.iinfo(dtype)
    if least < limits.min or most > limits.max:
        raise UsageError(
            f"the reduction gives {most if most > limits.max else least}, which {dtype} cannot "
            "hold. Convert the values to a wider dtype first."
        )


def reduce(
    links: Links,
    tensors: list[torch.Tensor],
    dtypes: list[torch.dtype],
    op: str,
    weight: Any,
    inplace: bool,
) -> list[torch.Tensor]:
    """Each tensor reduced over all ranks.

    Args:
        links: The ranks.
        tensors: This rank's values.
        dtypes: The dtype of each result.
        op: "sum", "mean", "prod", "min" or "max".
        weight: This rank's weight in a mean, or None.
        inplace: Whether `tensors` may be overwritten.
    """
    # Tied weights would be reduced twice in place, so they go through copies.
    owners = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    shared = Counter(owners)
    staged = [
        _stage(links, tensor, op, weight, inplace and shared[owner] == 1)
        for tensor, owner in zip(tensors, owners, strict=True)
    ]
    count, extras = len(staged), []
    if op in ("min", "max"):  # the backends drop a NaN or keep it, by the order it is met in
        extras = [_nan_marks(each, op) for each in staged if each.is_floating_point()]
    elif weight is not None:
        precise = torch.float64 if staged[0].is_cpu else torch.float32
        extras = [torch.zeros((), dtype=precise, device=staged[0].device).add_(weight)]
    _all_reduce(links, staged + extras, op)

    results, marks = [], iter(extras)
    for result, tensor, dtype in zip(staged[:count], tensors, dtypes, strict=True):
        if op == "mean":
            result.div_(links.size if weight is None else extras[0].to(result.device))
        elif op in ("min", "max") and result.is_floating_point():
            result.masked_fill_(next(marks) != 0, torch.nan)
        elif result.is_cpu and result.dtype == torch.int64 != dtype != torch.bool:
            check_fits(int(result.min()), int(result.max()), dtype)
        results.append(result.to(tensor.device, dtype))
    return results


def _nan_marks(tensor: torch.Tensor, op: str) -> torch.Tensor:
    marks = tensor.isnan().to(torch.int8)
    return marks.neg_() if op == "min" else marks


def _stage(links: Links, tensor: torch.Tensor, op: str, weight: Any, inplace: bool) -> torch.Tensor:
    """A dense tensor that may be overwritten, of a dtype wide enough to add up in."""
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float64 if op == "mean" else torch.int64
    elif dtype.itemsize < (2 if inplace and (op, dtype) != ("mean", torch.float16) else 4):
        dtype = torch.float32
    device = tensor.device if tensor.is_cpu else links.device
    staged = dense(tensor).to(device, dtype)
    if not inplace and staged.data_ptr() == tensor.data_ptr():
        staged = staged.clone()
    if isinstance(weight, torch.Tensor):
        staged.mul_(weight).masked_fill_(weight == 0, 0)
    elif weight is not None:
        staged.mul_(weight) if weight else staged.zero_()
    return staged


def _all_reduce(links: Links, tensors: list[torch.Tensor], op: str) -> None:
    batches: dict[object, list[torch.Tensor]] = {}
    for index, tensor in enumerate(tensors):
        key = (tensor.dtype, tensor.is_cpu) if tensor.nbytes < _COALESCED else index
        batches.setdefault(key, []).append(tensor)
    options = dist.AllreduceOptions()
    options.reduceOp = _OPS[op]  # type: ignore[assignment]
    for batch in batches.values():
        joined = batch[0] if len(batch) == 1 else torch.cat([each.view(-1) for each in batch])
        group = links.group_for(not joined.is_cpu)
        real = torch.view_as_real(joined) if joined.is_complex() else joined
        if joined.is_complex() and op == "prod":
            factors = [torch.empty_like(real) for _ in range(links.size)]
            group.allgather([factors], [real]).wait()
            joined.copy_(torch.view_as_complex(torch.stack(factors)).prod(0))
        elif joined.numel():
            group.allreduce([real], options).wait()
        if len(batch) > 1:
            for each, part in zip(batch, joined.split([t.numel() for t in batch]), strict=True):
                each.view(-1).copy_(part)
