"""Reductions over nested values.

Numbers and small CPU tensors travel as Python numbers, in the same message that checks the call. So
they are summed in double precision, or as exact integers. All other tensors follow in a bulk
all-reduce on a process group.
"""

from __future__ import annotations

import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from distctx._adapters import dtensors
from distctx._internal import nested
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import describe_tensor
from distctx.errors import UsageError
from distctx.transport.exchange import Links
from distctx.transport.packing import dense

_SMALL = 128
_PAIRWISE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: a if a <= b or a != a else b,  # NaN wins, whichever side it is on
    "max": lambda a, b: a if a >= b or a != a else b,
}
_MERGES = {op: lambda a, b, fn=fn: list(map(fn, a, b)) for op, fn in _PAIRWISE.items()}
_ALIASES = {"avg": "mean", "product": "prod"}
_SCALARS = {
    dtype: describe_tensor(torch.empty((), dtype=dtype, device="cpu"))
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)
}


class _Unreducible(Exception):
    """Says why this rank's value cannot be reduced. Every rank raises that as a `UsageError`."""


def _parse_op(op: Any) -> str:
    """Our name for a reduction, given any of its names or torch's `ReduceOp`."""
    name = op
    if not isinstance(op, str):
        kind = getattr(op, "op", op)
        name = kind.name if isinstance(kind, dist.ReduceOp.RedOpType) else ""
    name = _ALIASES.get(name.lower(), name.lower())
    if name not in _PAIRWISE:
        raise UsageError(f"op={op!r} is not a reduction. Use one of {', '.join(_PAIRWISE)}.")
    return str(name)


@collective
def reduce(
    group: Group, value: Any, op: Any, weight: Any, dst: int | None, inplace: bool, tag: object
) -> Any:
    """Implement `ctx.reduce`, or `ctx.all_reduce` if `dst` is None."""
    op = op if type(op) is str and op in _PAIRWISE else _parse_op(op)
    if weight is not None and op != "mean":
        raise UsageError(f"weight= makes a weighted mean, but op is {op!r}. Pass op='mean'.")
    arguments = op if weight is None else "weighted mean"
    if dst is None:
        what = f"all_reduce({arguments}{', inplace' if inplace else ''})"
    else:
        what = f"reduce({arguments}, dst={dst})"

    reduction, problem = _Reduction(op, inplace), None
    try:
        what += " of " + reduction.add(value)
        if weight is not None:
            reduction.weigh(weight)
    except _Unreducible as error:
        problem = str(error)
    with Call(group, what, tag, same_line=True, same_loop=True) as call:
        numbers = call.exchange(reduction.numbers, _MERGES[op], problem)
        results = reduction.finish(group, numbers)
    return _rebuild(value, iter(results), inplace) if dst in (None, group.rank) else None


def _rebuild(value: Any, results: Iterator[Any], inplace: bool) -> Any:
    """The structure of `value`, with its leaves taken from `results` in order."""
    if isinstance(value, torch.Tensor):
        result = next(results)
        if inplace and result.data_ptr() != value.data_ptr():
            value.detach().copy_(result)
        return value if inplace else result
    if isinstance(value, Mapping):
        done = {key: _rebuild(value[key], results, inplace) for key in nested.keys_in_order(value)}
        return nested.remake(value, map(done.__getitem__, value))
    if isinstance(value, (list, tuple)):
        return nested.remake(value, [_rebuild(each, results, inplace) for each in value])
    result = next(results)
    if isinstance(result, torch.Tensor):  # it came from NumPy
        if not isinstance(value, sys.modules["numpy"].ndarray):
            return result.numpy()[()]
        if inplace:
            value[...] = result.numpy()
        return value if inplace else result.numpy()
    return result


class _Reduction:
    """The leaves of one value, split into numbers for the exchange and tensors for the bulk."""

    def __init__(self, op: str, inplace: bool) -> None:
        self._op, self._inplace = op, inplace
        self.numbers: list[Any] = []
        #: For each leaf: where its numbers start (None for bulk), its tensor, its result's dtype.
        self._leaves: list[tuple[int | None, Any, Any]] = []
        self._weight: Any = None

    def add(self, value: Any) -> str:
        """Collect the leaves of `value`, and return a description of its structure."""
        kind = type(value)
        if kind is float or kind is int or kind is bool:
            self._leaves.append((len(self.numbers), None, None))
            self.numbers.append(int(value) if kind is bool and self._op == "sum" else value)
            return "number"
        if kind is torch.Tensor and value.dtype in _SCALARS and value.is_cpu and not value.dim():
            self._leaves.append((len(self.numbers), value, value.dtype))
            self.numbers.append(value.item())
            return _SCALARS[value.dtype]
        if isinstance(value, torch.Tensor):
            return self._add_tensor(value, torch.get_default_dtype())
        if isinstance(value, Mapping):
            items = [f"{_key(key)}: {self.add(value[key])}" for key in nested.keys_in_order(value)]
            return "{" + ", ".join(items) + "}"
        if isinstance(value, (list, tuple)):
            return "[" + ", ".join([self.add(each) for each in value]) + "]"
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            if hasattr(value, "mask"):
                raise _Unreducible(
                    "a masked array's mask would be ignored. Pass value.filled(...) with what the "
                    "masked entries should count as."
                )
            if value.dtype.kind in "biufc" and value.dtype.char not in "gG":
                plain = numpy.array(value, dtype=value.dtype.newbyteorder("=").name, order="C")
                return "numpy " + self._add_tensor(torch.from_numpy(plain), torch.float64)
        elif isinstance(value, (int, float)):
            return self.add(int(value) if isinstance(value, int) else float(value))
        elif isinstance(value, complex) and self._op not in ("min", "max"):
            self._leaves.append((len(self.numbers), None, None))
            self.numbers.append(value)
            return "number"
        raise _Unreducible(
            f"it cannot take the {self._op} of {kind.__name__} ({value!r:.60}). Pass tensors, "
            "NumPy values and numbers, or dicts, lists and tuples of them. For other values, use "
            "ctx.all_gather."
        )

    def _add_tensor(self, tensor: torch.Tensor, mean_of_integers: torch.dtype) -> str:
        dtype, text = tensor.dtype, describe_tensor(tensor)
        if dtensors.is_dtensor(tensor):
            raise _Unreducible(f"{text} is a DTensor. {dtensors.ADVICE}")
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise _Unreducible(f"{text} is not a plain dense tensor. Convert it first.")
        if dtype.is_complex and self._op in ("min", "max"):
            raise _Unreducible(f"{text} has no {self._op}. Reduce its abs() or its parts.")
        if self._op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
            dtype = mean_of_integers
        elif self._op == "sum" and dtype == torch.bool:
            dtype = torch.int64
        if self._inplace and dtype != tensor.dtype:
            raise _Unreducible(f"the {self._op} of {text} is {dtype}, so it cannot be in place.")
        if tensor.is_cpu and tensor.numel() <= _SMALL:
            self._leaves.append((len(self.numbers), tensor, dtype))
            self.numbers += tensor.detach().resolve_conj().resolve_neg().reshape(-1).tolist()
        else:
            self._leaves.append((None, tensor, dtype))
        return text

    def weigh(self, weight: Any) -> None:
        """Make the mean a weighted one. The weight itself is summed as one more number."""
        on_device = isinstance(weight, torch.Tensor) and not weight.is_cpu and weight.numel() == 1
        if on_device and all(leaf[1] is not None and not leaf[1].is_cpu for leaf in self._leaves):
            self._weight = weight.detach().reshape(())  # reading it would wait for the GPU
            return
        try:
            number = math.nan if isinstance(weight, str) else float(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise _Unreducible(
                f"weight={weight!r} is not a weight. Give one finite number, 0 or more."
            )
        self._weight = number
        self.numbers = [*(each * number if number else 0.0 for each in self.numbers), number]

    def finish(self, group: Group, numbers: list[Any]) -> list[Any]:
        """All-reduce the bulk tensors, and return each leaf's result, given the merged numbers."""
        if self._op == "mean":
            weighted = isinstance(self._weight, float) and numbers
            total = numbers[-1] if weighted else group.size
            numbers = [each / total if total else math.nan for each in numbers]
        results: list[Any] = []
        scalars: dict[torch.dtype, list[int]] = {}
        large = []
        for start, tensor, dtype in self._leaves:
            if start is None:
                large.append((len(results), tensor, dtype))
                results.append(None)
            elif tensor is None:
                results.append(numbers[start])
            elif not tensor.dim():
                scalars.setdefault(dtype, []).append(len(results))
                results.append(numbers[start])
            else:
                part = numbers[start : start + tensor.numel()]
                results.append(_tensor_of(part, dtype).reshape(tensor.shape))
        for dtype, places in scalars.items():
            values = [results[place] for place in places]
            if len(values) == 1 and dtype in _SCALARS:
                results[places[0]] = torch.tensor(values[0], dtype=dtype, device="cpu")
                continue
            for place, scalar in zip(places, _tensor_of(values, dtype).unbind(), strict=True):
                results[place] = scalar
        if large:
            places, tensors, dtypes = map(list, zip(*large, strict=True))
            done = _reduce_bulk(group.links, tensors, dtypes, self._op, self._weight, self._inplace)
            for place, result in zip(places, done, strict=True):
                results[place] = result
        return results


def _key(key: Any) -> str:
    return key if type(key) is str and key.isidentifier() else repr(key)


def _tensor_of(numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
    if numbers and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        _check_fits(min(numbers), max(numbers), dtype)
    return torch.tensor(numbers, dtype=dtype, device="cpu")


# Reducing large CPU tensors with Gloo, and device tensors with NCCL.


_TORCH_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Tensors below this size share one transfer.
_COALESCED = 1 << 16


def _check_fits(least: int, most: int, dtype: torch.dtype) -> None:
    """Refuse integer results that `dtype` would silently wrap around."""
    limits = torch.iinfo(dtype)
    if least < limits.min or most > limits.max:
        raise UsageError(
            f"the reduction gives {most if most > limits.max else least}, which {dtype} cannot "
            "hold. Convert the values to a wider dtype first."
        )


def _reduce_bulk(
    links: Links,
    tensors: list[torch.Tensor],
    dtypes: list[torch.dtype],
    op: str,
    weight: Any,
    inplace: bool,
) -> list[torch.Tensor]:
    """All-reduce each of `tensors`, and return the results.

    Args:
        links: The connections among the ranks.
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
    if op in ("min", "max"):  # whether a backend keeps a NaN depends on the order of the values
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
            _check_fits(int(result.min()), int(result.max()), dtype)
        results.append(result.to(tensor.device, dtype))
    return results


def _nan_marks(tensor: torch.Tensor, op: str) -> torch.Tensor:
    marks = tensor.isnan().to(torch.int8)
    return marks.neg_() if op == "min" else marks


def _stage(links: Links, tensor: torch.Tensor, op: str, weight: Any, inplace: bool) -> torch.Tensor:
    """Return a dense tensor that may be overwritten, in a dtype that is wide enough for sums."""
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
    options.reduceOp = _TORCH_OPS[op]  # type: ignore[assignment]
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
