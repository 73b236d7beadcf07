"""State that differs between ranks comes back to each as it was."""

import copy

import pytest
import torch
from torch import nn

from distctx import CheckpointError, DivergenceWarning, read_weights
from distctx.testing import simulate
from tests import jobs, training


def one_hot(index):
    return torch.zeros(100_000).index_fill(0, torch.tensor(index), 1)


def own_state(rank):
    return {
        "tokens": 10 * rank,
        "same": torch.arange(100_000.0),
        "moved": one_hot(1021 * rank),
        "lengths": [1.0] * rank,
        "keys": {f"rank {rank}": torch.ones(1)},
        "like rank 1": min(rank, 1),
    }


@pytest.mark.ranks(3)
@pytest.mark.parametrize("background", [False, True])
def test_each_rank_gets_its_own_and_what_is_the_same_is_stored_once(dist_ctx, background, tmp_path):
    state, fresh = own_state(dist_ctx.rank), {}
    dist_ctx.checkpoints(tmp_path, {"state": state}).save(1, background=background)
    state["moved"].zero_()
    dist_ctx.checkpoints(tmp_path, {"state": fresh}).restore()
    torch.testing.assert_close(fresh, own_state(dist_ctx.rank))
    assert (tmp_path / "step-00000001" / "state.pt").stat().st_size < 4.5 * 400_000


def test_at_another_size_each_keeps_its_own_and_all_are_told(tmp_path):
    def rank(ctx):
        totals = {"tokens": 10 + ctx.rank}
        checkpoints = ctx.checkpoints(tmp_path, {"totals": totals})
        checkpoints.restore() or checkpoints.save(1)
        return totals["tokens"]

    simulate(rank, 2)
    with pytest.warns(DivergenceWarning, match="totals/tokens differed between the 2 ranks"):
        assert simulate(rank, 3) == [10, 11, 12]


def with_an_expert(ctx, seed):
    torch.manual_seed(seed + ctx.rank)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, bias=False))
    model._ddp_params_and_buffers_to_ignore = ["1.weight"]
    before = model[1].weight.detach().clone()
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    assert torch.equal(model[1].weight, before)
    return engine


@pytest.mark.parametrize("kind", ["ddp", *training.FSDP])
def test_a_ranks_own_expert_resumes_and_fits_no_other_size(kind, tmp_path):
    def step(engine):
        engine.backward(engine(torch.ones(4)).square().sum())
        engine.step()
        return engine.module[1].weight.tolist()

    def rank(ctx):
        first, second = with_an_expert(ctx, 0), with_an_expert(ctx, 9)
        step(first)
        ctx.checkpoints(tmp_path, {"engine": first}).save(1)
        ctx.checkpoints(tmp_path, {"engine": second}).restore()
        return step(first), step(second)

    (leader, resumed_leader), (other, resumed) = jobs.run(rank, 2, backend=training.backend(kind))
    assert leader == resumed_leader != other == resumed
    with pytest.raises(CheckpointError, match=r"1\.weight is trained, and differed"):
        simulate(
            lambda ctx: ctx.checkpoints(tmp_path, {"engine": with_an_expert(ctx, 0)}).restore(), 1
        )
    with pytest.warns(DivergenceWarning, match="these weights are the leader's"):
        read_weights(tmp_path)


@pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")
def test_each_stage_of_a_sharded_pipeline_comes_back(tmp_path):
    def rank(ctx):
        mesh = ctx.mesh(pp=2, dp=2)
        replicas, stage = ctx.subgroup(mesh["dp"]), mesh["pp"].get_local_rank()

        def trained(seed, name):
            torch.manual_seed(seed + stage)
            model = nn.Sequential()
            model.add_module(name, nn.Linear(4, 4))
            engine = replicas.prepare(model, torch.optim.AdamW(model.parameters()))
            engine.backward(engine(torch.rand(4)).square().sum())
            engine.step()
            return engine

        def values(engine):
            states = [each["exp_avg"] for each in engine.optimizer.state.values()]
            return copy.deepcopy([t.to_local().detach() for t in (*engine.parameters(), *states)])

        for name, background in (("same", False), (f"layer{stage}", True)):
            first, second = trained(0, name), trained(5, name)
            folder = tmp_path / str(background)
            ctx.checkpoints(folder, {"engine": first}).save(1, background=background)
            ctx.checkpoints(folder, {"engine": second}).restore()
            torch.testing.assert_close(values(second), values(first), rtol=0, atol=0)

    jobs.run(rank, 4, backend="fsdp")
