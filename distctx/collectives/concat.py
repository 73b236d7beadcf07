"""`ctx.all_concat`: concatenate the rows of all ranks."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import torch

from distctx._internal import nested
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.collectives.reduce import reduce
from distctx.errors import UsageError
from distctx.transport.packing import dtype_name

_SAME_ROWS = (
    "Every rank's rows must have the same dtype, and may differ only in the first dimension.\n"
    "To pad the other dimensions to the longest, pass pad=0 or another value."
)


@collective
def all_concat(group: Group, value: Any, grad: bool, tag: object, pad: Any = None) -> Any:
    """Implement `ctx.all_concat`."""
    if pad is not None and not isinstance(pad, numbers.Number):
        raise UsageError(f"pad={pad!r} is not a number. Give the value to fill with, such as 0.")
    options = ["grad"] if grad else []
    if pad is not None:
        options.append(f"pad={pad}")
    what = f"all_concat({', '.join(options)}) of "
    tracked = grad and torch.is_grad_enabled()
    tracked = tracked and any(getattr(v, "requires_grad", False) for _, v in nested.leaves(value))
    call = Call(group, what + _describe(value), tag, same_line=True, same_loop=True)
    values, needs_grad = zip(*gather_objects(call, (value, tracked)), strict=True)
    if not _fit(values, pad is not None):
        with Call(group, what + _describe(value, rows=True), tag, advice=_SAME_ROWS) as call:
            call.exchange()  # every rank saw that the rows differ, and this reports how
    return _join(group, value, values, any(needs_grad), pad)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, torch.Tensor) or bool(numpy and isinstance(value, numpy.ndarray))


def _fields(value: Any) -> dict[Any, Any] | None:
    """The fields of a dict, tuple or dataclass, which are joined separately. A list holds rows."""
    children = None if isinstance(value, list) else nested.children(value)
    return None if children is None else dict(children)


def _row(array: Any, padded: bool = False) -> str:
    dtype = dtype_name(array.dtype) if isinstance(array, torch.Tensor) else array.dtype.kind
    place = " on the device" if isinstance(array, torch.Tensor) and not array.is_cpu else ""
    sizes = ["*" if padded else str(size) for size in array.shape[1:]]
    return f"{dtype}[{', '.join(['*', *sizes])}]{place}"


def _describe(value: Any, rows: bool = False) -> str:
    if (fields := _fields(value)) is not None:
        keys = nested.keys_in_order(fields)
        return "{" + ", ".join(f"{key!r}: {_describe(fields[key], rows)}" for key in keys) + "}"
    return _row(value) if rows and _is_array(value) else type(value).__name__


def _filled(parts: Any) -> list[Any]:
    """Leave out parts like `torch.empty(0)`: a rank with no rows may not know their shape."""
    return [part for part in parts if tuple(part.shape) != (0,)] or [parts[0]]


def _by_field(values: Any) -> dict[Any, list[Any]]:
    """For each field, every rank's value of it."""
    every = [_fields(value) or {} for value in values]
    return {key: [fields[key] for fields in every] for key in nested.keys_in_order(every[0])}


def _fit(values: Any, padded: bool) -> bool:
    """Whether every rank's rows have the same dtype and trailing dimensions."""
    if _fields(values[0]) is not None:
        return all(_fit(parts, padded) for parts in _by_field(values).values())
    return not _is_array(values[0]) or len({_row(part, padded) for part in _filled(values)}) == 1


def _join(group: Group, mine: Any, values: Any, grad: bool, pad: Any) -> Any:
    """Concatenate `values`, which holds every rank's value. `mine` is this rank's original."""
    if (fields := _fields(mine)) is not None:
        done = {
            key: None if fields[key] is None else _join(group, fields[key], parts, grad, pad)
            for key, parts in _by_field(values).items()
        }
        return nested.remake(mine, map(done.get, fields))
    if isinstance(mine, list):
        return [item for value in values for item in value]
    if not _is_array(mine):
        raise UsageError(
            f"all_concat cannot join {type(mine).__name__}. Pass tensors, arrays or lists, or "
            "dicts or dataclasses of them. For other values, use ctx.all_gather."
        )
    parts = [part if part.ndim else part.reshape(1) for part in _filled(values)]
    if pad is not None:
        row = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        parts = [_padded(part, row, pad) for part in parts]
    if not isinstance(mine, torch.Tensor):
        numpy = sys.modules["numpy"]
        return (numpy.ma if hasattr(mine, "mask") else numpy).concatenate(parts)
    joined = torch.cat(parts).detach()
    if not grad or not (joined.is_floating_point() or joined.is_complex()):
        return joined
    start = sum(len(value) if value.ndim else 1 for value in values[: group.rank])
    # Every rank must take part in the backward pass, even one whose own rows need no gradient.
    mine = mine if mine.requires_grad else mine.detach().to(joined).requires_grad_()
    return _KeepGradient.apply(mine, (joined, start, group))


def _padded(part: Any, row: list[int], pad: Any) -> Any:
    shape = (len(part), *row)
    if isinstance(part, torch.Tensor):
        larger = part.new_full(shape, pad)
    else:
        numpy = sys.modules["numpy"]
        larger = numpy.full(shape, pad, part.dtype)
        larger = numpy.ma.array(larger) if hasattr(part, "mask") else larger
    larger[tuple(map(slice, part.shape))] = part
    return larger


class _KeepGradient(torch.autograd.Function):
    """Connects the joined rows to this rank's own, which get the sum of all ranks' gradients."""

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
        own = total[(slice(ctx.start, ctx.start + rows), *map(slice, ctx.shape[1:]))]
        return own.reshape(ctx.shape), None
