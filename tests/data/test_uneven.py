"""Evaluation loops, in which ranks have different numbers of batches."""

import pytest
import torch

from distctx import CollectiveMismatch
from distctx.testing import simulate


@pytest.mark.parametrize("next_loop", ["the same loader", "another loader", "none"])
@pytest.mark.parametrize("call", ["all_concat", "all_gather", "all_reduce"])
def test_gathering_after_each_batch_fails_before_any_rows_are_mixed(call, next_loop):
    returned = []

    def evaluate(ctx, loader):
        for batch in loader:
            returned.append(getattr(ctx, call)(batch.sum(0, keepdim=True)))

    def rank(ctx):
        loader = ctx.loader(range(5), train=False, batch_size=2)
        evaluate(ctx, loader)
        if next_loop == "another loader":
            loader = ctx.loader(range(100, 104), train=False, batch_size=2)
        if next_loop != "none":
            evaluate(ctx, loader)

    with pytest.raises(CollectiveMismatch, match=r"ctx\.padded"):
        simulate(rank, 2)
    assert len(returned) == 2


@pytest.mark.ranks(2)
def test_equal_tags_are_not_compared_by_pass(dist_ctx):
    totals = [dist_ctx.all_reduce(1, tag="count") for _ in dist_ctx.loader(range(3), train=False)]
    if dist_ctx.rank == 1:
        totals.append(dist_ctx.all_reduce(0, tag="count"))
    assert totals == [2, 1]


@pytest.mark.parametrize("length", [0, 2, 7])
@pytest.mark.ranks(1, 3)
def test_padded_goes_on_until_the_last_rank_runs_out(dist_ctx, length):
    rows = []
    for batch, real in dist_ctx.padded(dist_ctx.loader(range(length), train=False, batch_size=2)):
        assert len(batch) > 0
        rows += dist_ctx.all_concat(batch if real else batch[:0]).tolist()
    assert sorted(rows) == list(range(length))


@pytest.mark.ranks(2)
def test_padded_repeats_a_ranks_own_last_batch(dist_ctx):
    own = [torch.tensor(n) for n in ([1, 2, 3], [7])[dist_ctx.rank]]
    seen = [(int(batch), real) for batch, real in dist_ctx.padded(own)]
    expected = [[(1, True), (2, True), (3, True)], [(7, True), (7, False), (7, False)]]
    assert seen == expected[dist_ctx.rank]


@pytest.mark.ranks(2)
def test_a_peek_that_the_leader_holds_after_the_loop_is_no_part_of_it(dist_ctx):
    loader = dist_ctx.loader(range(5), train=False)
    count = len(list(loader))
    if dist_ctx.is_leader:
        held = iter(loader)
        next(held)
    assert dist_ctx.all_reduce(count) == 5


@pytest.mark.parametrize("length", [0, 1, 2])
@pytest.mark.ranks(3)
def test_a_rank_whose_share_is_empty_has_made_its_pass(dist_ctx, length):
    loader = dist_ctx.loader(range(length), train=False)
    for _ in range(2):
        assert dist_ctx.all_concat([int(batch) for batch in loader]) == list(range(length))
    assert loader.epoch == loader.sampler.epoch == 2
