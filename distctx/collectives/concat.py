"""Joining every rank's rows."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from distctx._internal import nested
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.collectives.reduce import reduce
from distctx.errors import UsageError
from distctx.transport.packing import dtype_name


@collective
def all_concat(group: Group, value: Any, grad: bool, tag: object) -> Any:
    """`ctx.all_concat`."""
    what = f"all_concat({'grad' if grad else ''}) of "
    tracked = grad and torch.is_grad_enabled()
    tracked = tracked and any(getattr(v, "requires_grad", False) for _, v in nested.leaves(value))
    call = Call(group, what + _describe(value, rows=False), tag, one_line=True)
    values, needs_grad = zip(*gather_objects(call, (value, tracked)), strict=True)
    if not _fit(values):
        with Call(group, what + _describe(value, rows=True), tag) as call:
            call.exchange()  # every rank saw the misfit, and this reports it
    return _join(group, value, values, any(needs_grad))


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, torch.Tensor) or bool(numpy and isinstance(value, numpy.ndarray))


def _keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nested.keys_in_order(value)
    return range(len(value)) if isinstance(value, tuple) else None


def _row(array: Any) -> str:
    dtype = dtype_name(array.dtype) if isinstance(array, torch.Tensor) else array.dtype.kind
    place = " on the device" if isinstance(array, torch.Tensor) and not array.is_cpu else ""
    return f"{dtype}[{', '.join(['*', *map(str, array.shape[1:])])}]{place}"


def _describe(value: Any, rows: bool) -> str:
    if (keys := _keys(value)) is not None:
        return "{" + ", ".join(f"{key!r}: {_describe(value[key], rows)}" for key in keys) + "}"
    return _row(value) if rows and _is_array(value) else type(value).__name__


def _filled(parts: Any) -> list[Any]:
    """A rank with no rows often cannot know their dtype and shape, so `torch.empty(0)` fits all."""
    return [part for part in parts if tuple(part.shape) != (0,)] or [parts[0]]


def _fit(values: Any) -> bool:
    """Whether every rank's rows have the same dtype and trailing dimensions."""
    if (keys := _keys(values[0])) is not None:
        return all(_fit([value[key] for value in values]) for key in keys)
    return not _is_array(values[0]) or len({_row(part) for part in _filled(values)}) == 1


def _join(group: Group, mine: Any, values: Any, grad: bool) -> Any:
    """The joined value. `mine` is this rank's, and `values` has every rank's."""
    if (keys := _keys(mine)) is not None:
        done = {key: _join(group, mine[key], [v[key] for v in values], grad) for key in keys}
        return nested.remake(mine, map(done.get, mine if isinstance(mine, Mapping) else keys))
    if isinstance(mine, list):
        return [item for value in values for item in value]
    if not _is_array(mine):
        raise UsageError(
            f"all_concat cannot join {type(mine).__name__}. Pass tensors, arrays or lists, or "
            "dicts of them; ctx.all_gather takes anything."
        )
    parts = [part if part.ndim else part.reshape(1) for part in _filled(values)]
    if not isinstance(mine, torch.Tensor):
        return sys.modules["numpy"].concatenate(parts)
    joined = torch.cat(parts).detach()
    if not grad or not (joined.is_floating_point() or joined.is_complex()):
        return joined
    start = sum(len(value) if value.ndim else 1 for value in values[: group.rank])
    # Every rank must take part in the backward pass, even one whose own rows need no gradient.
    mine = mine if mine.requires_grad else mine.detach().to(joined).requires_grad_()
    return _KeepGradient.apply(mine, (joined, start, group))


class _KeepGradient(torch.autograd.Function):
    """Ties the joined rows to this rank's own, which get the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, mine: torch.Tensor, rest: tuple[torch.Tensor, int, Group]) -> Any:
        """The joined rows, which are already known."""
        joined, ctx.start, ctx.group = rest
        ctx.shape = mine.shape
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        """This rank's rows of the summed gradient."""
        total = reduce(ctx.group, gradient, "sum", None, None, False, "all_concat backward")
        rows = ctx.shape[0] if ctx.shape else 1
        return total[ctx.start : ctx.start + rows].reshape(ctx.shape), None
