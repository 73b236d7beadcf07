import dataclasses

import numpy as np
import pytest
import torch

from distctx import CollectiveMismatch, UsageError
from distctx.testing import simulate


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    names: list
    hidden: object = None


@pytest.mark.ranks(2)
def test_dataclasses_join_by_field(dist_ctx):
    rank = dist_ctx.rank
    joined = dist_ctx.all_concat(Output(torch.full((rank + 1,), rank), [f"r{rank}"] * (rank + 1)))
    assert joined.logits.tolist() == [0, 1, 1]
    assert (joined.names, joined.hidden) == (["r0", "r1", "r1"], None)


@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.ranks(2)
def test_pad_fills_other_dimensions_to_the_longest(dist_ctx, library):
    tokens = library.ones((1, 1 + 2 * dist_ctx.rank), dtype=library.int64)
    joined = dist_ctx.all_concat({"tokens": tokens}, pad=-100)["tokens"]
    assert joined.tolist() == [[1, -100, -100], [1, 1, 1]] and joined.dtype == library.int64
    with pytest.raises(UsageError, match="not a number"):
        dist_ctx.all_concat(tokens, pad="zero")


@pytest.mark.ranks(2)
def test_padded_rows_get_their_gradient(dist_ctx):
    own = torch.ones(1, 1 + dist_ctx.rank, requires_grad=True)
    joined = dist_ctx.all_concat(own, grad=True, pad=0)
    (joined * torch.tensor([[1.0, 2], [3, 4]])).sum().backward()
    assert own.grad.tolist() == [[[2.0]], [[6.0, 8.0]]][dist_ctx.rank]


def test_rows_that_do_not_fit_are_told_of_pad():
    with pytest.raises(CollectiveMismatch, match="pad=0") as caught:
        simulate(lambda ctx: ctx.all_concat(torch.ones(1, 2 + ctx.rank)), 2)
    assert "ctx.any" not in str(caught.value)


@pytest.mark.ranks(2)
def test_a_mask_is_kept_compared_or_refused(dist_ctx):
    masked = np.ma.array([1.0, 2.0], mask=[dist_ctx.rank, False])
    assert dist_ctx.all_concat(masked).tolist() == [1.0, 2.0, None, 2.0]
    with pytest.raises(CollectiveMismatch):
        dist_ctx.assert_same(masked)
    with pytest.raises(UsageError, match="filled"):
        dist_ctx.all_reduce(masked)
