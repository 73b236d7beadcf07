"""Copies of a parameter that ranks hold, along every axis."""

import warnings

import pytest
import torch
from torch import nn

from distctx import CollectiveMismatch, DivergenceWarning
from distctx.testing import simulate
from tests import jobs, training
from tests.training.small import X, every_kind, mlp, prepared


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine(X[0, 0]).square().mean())
        engine.step()


@pytest.mark.ranks(3)
def test_copies_that_differ_by_rounding_get_the_leaders_values(dist_ctx):
    engine = prepared(dist_ctx, mlp())
    train(engine, 3)
    if dist_ctx.rank == 2:
        engine.module[2].bias.data[0] += 2e-7
    train(engine, 1)
    dist_ctx.assert_same(engine.module.state_dict())


def test_a_larger_difference_names_the_parameter_and_the_rank_unless_it_is_meant():
    def rank(ctx, **options):
        engine = prepared(ctx, mlp(), **options)
        engine.module[2].bias.data[0] += 0.01 * (ctx.rank == 2)
        train(engine, 2)
        return engine.updates

    with pytest.raises(CollectiveMismatch, match=r"(?s)2\.bias differs between rank 2.*usual"):
        simulate(rank, 3)
    assert simulate(lambda ctx: rank(ctx, compare_weights=False), 3) == [2] * 3


@every_kind
def test_learning_rates_that_follow_each_ranks_own_loss_are_a_mismatch(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.optimizer.param_groups[0]["lr"] /= 1 + ctx.rank
        train(engine, 1)

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2)
    assert all("CollectiveMismatch: after update 1, the learning" in o.trace for o in outcomes)


def tensor_parallel(ctx, width):
    from torch.distributed.tensor import parallel

    mesh = ctx.mesh(dp=-1, tp=width)
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 3), nn.Dropout(0.2), nn.LayerNorm(3))
    nn.init.normal_(model[3].weight)
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], plan)
    return prepared(ctx.subgroup(mesh["dp"]), model)


def layer_norm_of(engine):
    with engine.evaluating() as whole:
        weight = whole[3].weight.detach()
        return getattr(weight, "to_local", weight.clone)().tolist()


@pytest.mark.skipif(not training.HAS_FSDP, reason="needs FSDP")
def test_layers_outside_a_tensor_parallel_plan_start_equal_and_are_compared():
    def rank(ctx):
        ctx.seed(0, per_rank=True)
        engine = tensor_parallel(ctx, 2)
        ctx.assert_same(layer_norm_of(engine))
        train(engine, 4)  # with other dropout on each peer

    for outcome in jobs.outcomes_of(jobs.in_block(rank, backend="fsdp"), 2):
        assert "tensor-parallel ranks with different seeds" in outcome.trace


@pytest.mark.skipif(not training.HAS_FSDP, reason="needs FSDP")
def test_peers_on_a_wider_axis_draw_the_same_dropout_after_a_resume(tmp_path):
    def rank(ctx):
        ctx.seed(0)
        engine = tensor_parallel(ctx, ctx.world_size)
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
        checkpoints.restore()
        train(engine, 3)
        checkpoints.save(engine.updates)
        ctx.assert_same(layer_norm_of(engine))
        return engine.updates

    assert jobs.run(rank, 2, backend="fsdp") == [3] * 2
    assert jobs.run(rank, 4, backend="fsdp") == [6] * 4


def test_copies_that_differ_by_rounding_are_saved_once_and_resume_at_any_size(tmp_path):
    def rank(ctx):
        model = mlp()
        engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
        if checkpoints.restore() is None:
            train(engine, 3)
            weight = model[0].weight
            for tensor in (weight.data, engine.optimizer.state[weight]["exp_avg"]):
                tensor[ctx.rank].copy_(tensor[ctx.rank].nextafter(torch.tensor(9.0)))
            checkpoints.save(3)
        return model.state_dict()

    with warnings.catch_warnings():
        warnings.simplefilter("error", DivergenceWarning)
        saved, restored = simulate(rank, 3), simulate(rank, 2)
    torch.testing.assert_close([*saved, *restored], [saved[0]] * 5, rtol=0, atol=0)


@pytest.mark.parametrize("when", ["at the save", "at the end of the block"])
def test_a_loop_that_bypasses_its_wrapper_is_a_mismatch_unless_it_is_meant(when, tmp_path):
    model = mlp()

    def rank(ctx, **options):
        wrapped = ctx.wrap_ddp(model, **options)
        model(X[0, 0] + ctx.rank).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        if when == "at the save":
            ctx.checkpoints(tmp_path, {"model": wrapped}).save(1)

    outcomes = jobs.outcomes_of(jobs.in_block(rank), 2)
    assert jobs.all_raised(CollectiveMismatch, outcomes) and not list(tmp_path.glob("step-*"))
    assert all("calls the plain module" in outcome.trace for outcome in outcomes)
    jobs.run(lambda ctx: rank(ctx, compare_weights=False), 2)
