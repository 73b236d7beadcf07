"""Reducing large tensors with Gloo, and device tensors with NCCL."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from distctx.errors import UsageError
from distctx.transport.links import Links
from distctx.transport.packing import dense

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
