"""One model's gradients are never averaged with another's."""

import pytest
import torch
from torch import nn

from distctx import CollectiveMismatch
from distctx.testing import simulate
from tests import jobs, training

PAIRS = {
    "the job's and its only node's": lambda ctx: (ctx, ctx.node),
    "the job's and a split's of all ranks": lambda ctx: (ctx, ctx.split(0)),
    "the first and the fifth": lambda ctx: (ctx,) * 5,
}


@pytest.mark.parametrize("run", [simulate, jobs.run])
@pytest.mark.parametrize("pair", PAIRS)
def test_ranks_that_sync_different_models_are_told_before_they_get_a_gradient(pair, run, tmp_path):
    def rank(ctx):
        models = [each.wrap_ddp(nn.Linear(1, 1, bias=False)) for each in PAIRS[pair](ctx)]
        model, gradient = (models[-1], 100.0) if ctx.rank else (models[0], 1.0)
        try:
            model(torch.full((1,), gradient)).backward()
        finally:
            (tmp_path / str(ctx.rank)).write_text(str(model.module.weight.grad))

    with pytest.raises((CollectiveMismatch, AssertionError), match="wait for each other"):
        run(rank, 2)
    assert ["50.5" in path.read_text() for path in tmp_path.iterdir()] == [False, False]


@pytest.mark.parametrize("kind", [3, *training.FSDP])
def test_uneven_evaluation_of_a_sharded_model_says_to_gather_it(kind):
    def rank(ctx):
        model = nn.Linear(4, 4)
        # A model with no optimizer is frozen, and FSDP shards such a model under both backends.
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()) if kind == 3 else None)
        with torch.no_grad():
            for x in ctx.loader(torch.randn(9, 4), train=False, batch_size=4):
                engine(x)
        ctx.all_reduce(1)

    def main():
        return jobs.in_block(rank, backend=training.backend(kind))()

    for outcome in jobs.outcomes_of(main, 2):
        assert isinstance(outcome.error, CollectiveMismatch)
        assert str(outcome.error).count("evaluating() of each engine") == 1


def test_a_mismatch_in_a_forward_pass_of_ddp_gives_no_advice_on_sharded_models():
    def rank(ctx):
        model = ctx.wrap_ddp(nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        if ctx.rank == 1:
            model(torch.ones(1))
        ctx.barrier()

    for outcome in jobs.outcomes_of(jobs.in_block(rank), 2):
        assert isinstance(outcome.error, CollectiveMismatch)
        assert "forward pass" in str(outcome.error) and "sharded" not in str(outcome.error)


def test_a_sweep_does_not_pile_up_process_groups():
    def rank(ctx):
        kept, groups = ctx.wrap_ddp(nn.Linear(1, 1)), set()
        for _ in range(20):
            model = ctx.wrap_ddp(nn.Linear(1, 1))
            model(torch.ones(1)).backward()
            groups.add(model.process_group.group_name)
        assert kept.process_group.group_name not in groups
        return len(groups)

    assert max(jobs.run(rank, 2)) <= 4
