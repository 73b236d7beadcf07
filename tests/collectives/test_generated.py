"""Collectives against a one-process reference, on generated values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distctx._internal import nested
from distctx.testing import simulate

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.t() if t.dim() == 2 else t,
    "strided": lambda t: t[..., ::2] if t.dim() else t,
    "expanded": lambda t: t.expand(2, *t.shape),
    "conjugated": lambda t: t.conj(),
}


class Leaf:
    def __init__(self, dtype, shape, layout, salt):
        self.dtype, self.shape, self.layout, self.salt = dtype, shape, layout, salt

    def __repr__(self):
        return str(vars(self))

    def on(self, rank):
        generator = torch.Generator().manual_seed(self.salt * 100 + rank)
        values = torch.randint(0, 3, self.shape, generator=generator)
        if self.dtype in (int, float):
            return self.dtype(values.sum())
        values = values * (1 + 1j) if self.dtype.is_complex else values
        return LAYOUTS[self.layout](values.to(self.dtype))


def structures(dtypes):
    shapes = st.sampled_from([(), (0,), (1,), (5,), (3, 4), (20, 30), (90, 200)])
    leaves = st.builds(
        Leaf, st.sampled_from(dtypes), shapes, st.sampled_from(list(LAYOUTS)), st.integers(0, 99)
    )
    keys = st.sampled_from(["a", "b", "c d", 1, (2, 3)])
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(keys, inner, max_size=3)
        ),
        max_leaves=6,
    )


def on(structure, rank):
    return nested.map_leaves(lambda _, leaf: leaf.on(rank), structure)


def reference(leaf, op, size):
    parts = [leaf.on(rank) for rank in range(size)]
    if leaf.dtype in (int, float):
        result = getattr(torch.tensor(parts, dtype=torch.float64), op)().item()
        return result if op == "mean" else leaf.dtype(result)
    stacked = torch.stack(parts).double()
    result = getattr(stacked, {"min": "amin", "max": "amax"}.get(op, op))(0)
    if leaf.dtype in INTEGERS and op == "mean":
        return result.float()
    return result.to(torch.int64 if (leaf.dtype, op) == (torch.bool, "sum") else leaf.dtype)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "prod"])
@given(structure=structures([*INTEGERS, *FLOATS, float]), size=st.integers(1, 5))
def test_reductions_match_one_process(op, structure, size):
    def rank(ctx):
        mine = on(structure, ctx.rank)
        result = ctx.all_reduce(mine, op)
        torch.testing.assert_close(mine, on(structure, ctx.rank), rtol=0, atol=0)
        return result

    first, *rest = simulate(rank, size)
    expected = nested.map_leaves(lambda _, leaf: reference(leaf, op, size), structure)
    torch.testing.assert_close(first, expected)
    torch.testing.assert_close(rest, [first] * len(rest), rtol=0, atol=0)


@given(structure=structures([*INTEGERS, *FLOATS, torch.complex64, int]), size=st.integers(1, 5))
def test_moved_values_arrive_unchanged(structure, size):
    every = [on(structure, rank) for rank in range(size)]

    def rank(ctx):
        mine = every[ctx.rank]
        return ctx.all_gather(mine), ctx.broadcast(mine, src=size - 1), ctx.scatter(every)

    expected = [(every, every[-1], every[rank]) for rank in range(size)]
    torch.testing.assert_close(simulate(rank, size), expected, rtol=0, atol=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 500])
def test_complex_sums_and_products(dist_ctx, length):
    value = torch.full((length,), 1 + 1j)
    assert (dist_ctx.all_reduce(value.conj()) == 3 - 3j).all()
    assert (dist_ctx.all_reduce(value, "prod") == -2 + 2j).all()


@pytest.mark.ranks(2)
def test_sparse_tensors_and_parameters_travel(dist_ctx):
    value = [torch.eye(100).to_sparse(), torch.nn.Parameter(torch.ones(9000))]
    received = dist_ctx.all_gather(value)[1]
    torch.testing.assert_close(received, value)
    assert isinstance(received[1], torch.nn.Parameter)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [4, 400, 40_000])
def test_tied_tensors_are_reduced_in_place_once(dist_ctx, length):
    tied = torch.full((length,), dist_ctx.rank + 1.0)
    dist_ctx.all_reduce({"a": tied, "b": tied.detach()}, "mean", inplace=True)
    assert (tied == 1.5).all()
