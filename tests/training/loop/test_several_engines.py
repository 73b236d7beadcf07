"""Engines whose backward passes reach each other's models."""

import pytest
import torch

from distctx import UsageError
from distctx.testing import fake_context
from tests import jobs, training
from tests.training.small import X, close, every_kind, mlp, on_two, prepared, sgd, trained_plainly


@every_kind
@pytest.mark.parametrize("window", [1, 2])
def test_in_a_gan_neither_engine_keeps_the_others_gradients(kind, window):
    def rank(ctx):
        g, d = prepared(ctx, mlp(1)), prepared(ctx, mlp(2, outputs=1))
        for x, _ in zip(*(e.accumulate(X[:, ctx.rank], window) for e in (g, d)), strict=True):
            fake = g(x.flip(0))
            d.backward(d(x).sigmoid().mean())
            d.backward(-d(fake.detach()).sigmoid().mean())
            d.step()
            g.backward(d(fake).sigmoid().mean())
            g.step()
        return g.full_state_dict(), d.full_state_dict()

    g, d = mlp(1), mlp(2, outputs=1)
    optimizers = sgd(g), sgd(d)
    for step, x in enumerate(X, 1):
        fake = g(x)
        losses = (
            lambda: d(x).sigmoid().mean() - d(fake.detach()).sigmoid().mean(),  # noqa: B023
            lambda: d(fake).sigmoid().mean(),  # noqa: B023
        )
        for model, optimizer, loss in zip((d, g), reversed(optimizers), losses, strict=True):
            (loss() / window).backward(inputs=list(model.parameters()))
            if step % window == 0:
                optimizer.step()
                optimizer.zero_grad()
    close(on_two(rank, kind), (g.state_dict(), d.state_dict()))


@pytest.mark.parametrize("kind", ["ddp", 2, *training.FSDP])
@pytest.mark.parametrize("head_first", [True, False])
def test_a_trunk_learns_from_a_heads_loss_if_it_keeps_outside_gradients(kind, head_first):
    def rank(ctx):
        trunk, head = prepared(ctx, mlp(1), outside_gradients="keep"), prepared(ctx, mlp(2))
        x = X[0, ctx.rank]
        passes = [
            lambda: head.backward(head(trunk(x)).mean()),
            lambda: trunk.backward(trunk(x).mean()),
        ]
        for backward in passes if head_first else reversed(passes):
            backward()
        assert head.step() and trunk.step()
        return trunk.full_state_dict()

    trunk = mlp(1)
    (mlp(2)(trunk(X[0])).mean() + trunk(X[0]).mean()).backward()
    sgd(trunk).step()
    close(jobs.run(rank, 2, backend=training.backend(kind))[0], trunk.state_dict())


def test_two_engines_may_train_parts_of_one_model_in_turn():
    def rank(ctx):
        model = mlp()
        engines = [ctx.prepare(model, sgd(model[part])) for part in (0, 2)]
        for x, engine in zip(X[:, ctx.rank], engines * 3, strict=True):
            engine.backward(engine(x).square().mean())
            engine.step()
        return model.state_dict()

    model = mlp()
    for x, optimizer in zip(X, [sgd(model[0]), sgd(model[2])] * 3, strict=True):
        model.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    close(on_two(rank, "ddp"), model.state_dict())


def test_a_gradient_left_for_another_optimizer_does_not_join_the_next_backward_pass():
    model = mlp()
    engine = fake_context().prepare(model, sgd(model[0]))
    engine.backward(engine(X[0]).sum())
    engine.step()
    model(X[1]).mean().backward()
    close(model[2].bias.grad, torch.full((3,), 1 / 3))


def test_two_engines_may_share_a_scheduler():
    ctx, model = fake_context(), mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for engine in [ctx.prepare(model, optimizer, scheduler=scheduler) for _ in range(2)] * 2:
        engine.backward(engine(X[0]).sum())
        engine.step()
    assert scheduler.last_epoch == 4


@pytest.mark.parametrize("policy", [None, "keep", "drop"])
@pytest.mark.parametrize("steps_in_between", [False, True])
def test_an_order_that_can_mean_two_things_is_refused_until_it_is_said(steps_in_between, policy):
    ctx, expected = fake_context(), mlp(1)
    trunk, head = prepared(ctx, mlp(1), outside_gradients=policy), prepared(ctx, mlp(2))

    def train():
        head.backward(head(trunk(X[0])).mean())
        assert not steps_in_between or head.step()
        trunk.backward(trunk(X[0]).mean())
        trunk.step()

    if policy is None:
        with pytest.raises(UsageError, match=r"outside_gradients='keep'.*'drop'"):
            train()
    else:
        train()
        (mlp(2)(expected(X[0])).mean() * (policy == "keep") + expected(X[0]).mean()).backward()
        sgd(expected).step()
    close(trunk.full_state_dict(), expected.state_dict())


def test_optimizers_of_one_engine_step_together_or_not_at_all():
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[2])]
    engine = fake_context().prepare(model, optimizers)
    for x in X[:2]:
        engine.backward(engine(x).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    engine.backward(engine(X[2]).sum())
    optimizers[0].step()
    with pytest.raises(UsageError, match="only some of the engine's optimizers"):
        engine.backward(engine(X[3]).sum())
    close(model.state_dict(), trained_plainly(X[:2]))
