import re

import pytest
import torch

from distctx import CollectiveMismatch, DivergenceWarning, RankFailure
from distctx.testing import simulate

DISAGREEMENTS = {
    "operation": (lambda c: c.all_reduce(1), lambda c: c.barrier(), r"barrier\(\)"),
    "op": (lambda c: c.all_reduce(1), lambda c: c.all_reduce(1, "max"), r"all_reduce\(max\)"),
    "src": (lambda c: c.broadcast(1), lambda c: c.broadcast(1, src=1), "src=1"),
    "tag": (lambda c: c.any(1, tag="a"), lambda c: c.any(1, tag="b"), "tag='b'"),
    "group": (lambda c: c.barrier(), lambda c: c.node.barrier(), r"node\.barrier"),
    "exit": (lambda c: c.barrier(), lambda c: None, "leaving the block"),
    "shape": (
        lambda c: c.all_reduce(torch.ones(900)),
        lambda c: c.all_reduce(torch.ones(901)),
        r"float32\[901\]",
    ),
    "dtype": (
        lambda c: c.all_reduce(torch.ones(1)),
        lambda c: c.all_reduce(torch.ones(1).long()),
        "int64",
    ),
    "key": (
        lambda c: c.all_reduce({f"metric{i:02}": 1 for i in range(50)}),
        lambda c: c.all_reduce({f"metric{i:02}": 1 for i in range(50) if i != 31}),
        "metric31",
    ),
    "rows": (
        lambda c: c.all_concat(torch.ones(1, 2)),
        lambda c: c.all_concat(torch.ones(1, 3)),
        r"float32\[\*, 3\]",
    ),
    "model": (
        lambda c: c.wrap_ddp(torch.nn.Linear(2, 2)),
        lambda c: c.wrap_ddp(torch.nn.Linear(2, 3)),
        r"weight: float32\[3, 2\]",
    ),
}


@pytest.mark.filterwarnings("ignore::distctx.DivergenceWarning")
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_every_rank_raises_and_stays_failed(kind):
    usual, odd, words = DISAGREEMENTS[kind]
    seen = []

    def rank(ctx):
        try:
            (odd if ctx.rank == 1 else usual)(ctx)
        except CollectiveMismatch as error:
            seen.append(str(error))
            with pytest.raises(CollectiveMismatch):
                ctx.save({}, "never-written.pt")

    with pytest.raises(CollectiveMismatch, match=words) as caught:
        simulate(rank, 3)
    assert seen == [str(caught.value)] * (2 if kind == "exit" else 3)
    assert re.search(r"ranks 0, 2 .*test_mismatch\.py:\d+.*\n  rank 1 \(node0\)", seen[0])


def test_a_skipped_metric_warns_once_and_is_a_mismatch_by_the_exit():
    def rank(ctx):
        for _ in range(2):
            if ctx.rank != 1:
                ctx.all_reduce(1.0)
            ctx.all_reduce(2.0)

    with (
        pytest.warns(DivergenceWarning, match=r"py:\d+ in rank on rank 0, .* on rank 1") as warned,
        pytest.raises(CollectiveMismatch, match="leaving the block"),
    ):
        simulate(rank, 3)
    assert len(warned) == 3 and {each.filename for each in warned} == {__file__}


def test_saving_by_each_ranks_own_clock_needs_a_vote():
    def rank(ctx, decide):
        for step in range(4):
            if decide(ctx, step == 1 + ctx.rank % 2):
                ctx.barrier()
            ctx.all_reduce(step)
        return "done"

    with pytest.raises(CollectiveMismatch, match=r"barrier\(\)(.|\n)*ctx\.any"):
        simulate(rank, 3, args=(lambda ctx, due: due,))
    assert simulate(rank, 3, args=(lambda ctx, due: ctx.any(due),)) == ["done"] * 3


def test_an_exception_that_passes_a_finally_barrier_is_the_cause():
    seen = []

    def rank(ctx):
        try:
            try:
                {}["label"] if ctx.rank == 1 else ctx.all_reduce(1)
            finally:
                ctx.barrier()
        except RankFailure as failure:
            seen.append((failure.rank, "KeyError" in failure.remote_traceback))
            raise

    with pytest.raises(KeyError):
        simulate(rank, 3)
    assert seen == [(1, True)] * 2


class Settings:
    def __init__(self):
        self.weights = torch.ones(2)


@pytest.mark.ranks(2)
def test_assert_same_looks_inside_objects_and_at_empty_containers(dist_ctx):
    dist_ctx.assert_same([Settings(), {}])
    with pytest.raises(CollectiveMismatch, match="missing"):
        dist_ctx.assert_same({dist_ctx.rank: []})
