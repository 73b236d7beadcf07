"""Models with no optimizer, and checkpoints that leave frozen parameters out."""

import copy

import pytest
import torch
from torch import nn

from distctx import CheckpointError, UsageError, cli, read_weights
from distctx.testing import fake_context
from tests import jobs, training

KINDS = ["ddp", 2, *([3, "fsdp"] if training.HAS_FSDP else [])]


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_pass_through_a_frozen_model_that_is_sharded_like_any_other(kind):
    def rank(ctx):
        torch.manual_seed(ctx.rank)
        critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
        plain_critic, model = ctx.broadcast(copy.deepcopy(critic)), training.net()
        plain = copy.deepcopy(model)
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        frozen = ctx.prepare(critic)
        assert hasattr(critic[0].weight, "placements") == (kind in (3, "fsdp"))
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
        for x in ctx.broadcast(torch.randn(3, 2, 4, 5)):
            frozen(torch.ones(3))
            engine.backward(frozen(engine(x[ctx.rank])).square().mean())
            engine.step()
            optimizer.zero_grad()
            plain_critic(plain(x)).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(dict(engine.full_weights()), plain.state_dict())
        torch.testing.assert_close(dict(frozen.full_weights()), plain_critic.state_dict())
        assert all(parameter.grad is None for parameter in critic.parameters())
        for call in (frozen.step, lambda: frozen.backward(torch.ones(()))):
            with pytest.raises(UsageError, match="this model is frozen"):
                call()
        return critic

    for critic in jobs.run(rank, 2, backend=training.backend(kind)):
        assert all(type(p) is nn.Parameter and p.requires_grad for p in critic.parameters())


def test_a_parameter_cannot_be_both_frozen_and_trained():
    for frozen_first in (False, True):
        ctx, model = fake_context(), training.net()
        calls = [(model, training.optimizer_for(model)), (model[3],)]
        engine = ctx.prepare(*calls.pop(frozen_first))
        with pytest.raises(UsageError, match="parameters of its own"):
            ctx.prepare(*calls.pop())
        del engine


def test_a_configs_own_optimizer_still_trains_what_is_trainable():
    def rank(ctx):
        trained, frozen = (ctx.prepare(nn.Linear(2, 2).requires_grad_(on)) for on in (True, False))
        trained.backward(frozen(trained(torch.ones(2))).sum())
        return trained.step(), frozen.optimizer

    backend = training.backend(2, optimizer={"type": "Adam"})
    assert jobs.run(rank, 2, backend=backend) == [(True, None)] * 2


def with_an_adapter(ctx, folder, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 301), nn.Linear(301, 301), nn.Linear(301, 1))
    model[:2].requires_grad_(False)
    engine = ctx.prepare(model, torch.optim.AdamW(model[2].parameters()))
    return engine, ctx.checkpoints(folder, {"engine": engine}, skip_frozen=True)


@pytest.mark.parametrize("kind", ["ddp", 2, 3, *training.FSDP])
def test_an_unchanged_base_is_left_out_and_another_is_refused(kind, tmp_path):
    def rank(ctx):
        engine, checkpoints = with_an_adapter(ctx, tmp_path)
        engine.backward(engine(torch.ones(5)).sum())
        engine.step()
        with engine.editing() as model:
            model[0].bias.add_(1)  # as a momentum teacher's would be
        checkpoints.save(1)
        fresh, checkpoints = with_an_adapter(ctx, tmp_path)
        checkpoints.restore()
        torch.testing.assert_close(
            fresh.full_state_dict(), engine.full_state_dict(), rtol=0, atol=0
        )
        with pytest.raises(CheckpointError, match=r"another base model: engine/0\.weight"):
            with_an_adapter(ctx, tmp_path, seed=1)[1].restore()
        return engine.full_state_dict()

    expected = jobs.run(rank, 2, backend=training.backend(kind))[0]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 301 * 301
    engine, checkpoints = with_an_adapter(fake_context(), tmp_path)
    checkpoints.restore()
    torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="lacks 3 frozen parameters"):
        assert list(read_weights(tmp_path)) == ["0.bias", "2.weight", "2.bias"]
    assert cli.main(["export", str(tmp_path), f"{tmp_path}/out/"]) == 1
