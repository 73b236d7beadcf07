"""Calls that a loop has kept from plain torch or from another library."""

import copy
import warnings

import pytest
import torch
from torch import nn

from distctx import UsageError
from distctx.testing import fake_context, simulate
from tests import jobs, training
from tests.training.small import (
    SHOWS_GRADIENTS,
    X,
    close,
    every_kind,
    mlp,
    on_two,
    prepared,
    sgd,
    trained_plainly,
)


@every_kind
def test_accelerates_loop_trains_right_with_no_engine_step(kind):
    def rank(ctx):
        model = mlp()
        optimizer = sgd(model)
        engine = ctx.prepare(model, optimizer, clip_norm=0.1)
        for x in engine.accumulate(X[:, ctx.rank], 3):
            engine.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X.split(3), clip=0.1))


@pytest.mark.parametrize("through", ["engine", "model"])
def test_a_plain_backward_and_optimizer_step_still_train_one_model(through):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.optimizer.zero_grad()
            (engine if through == "engine" else engine.module)(x).square().mean().backward()
            ctx.assert_same([parameter.grad for parameter in engine.parameters()])
            engine.optimizer.step()
        return engine.module.state_dict()

    close(simulate(rank, 2), [trained_plainly(X)] * 2)


@pytest.mark.parametrize("kind", ["ddp", 0, 1, 2])
def test_a_plain_backward_pass_beside_the_engines_counts_on_every_rank(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for step, x in enumerate(X[:, ctx.rank]):
            passes = [engine.backward, torch.Tensor.backward]
            for backward in passes if step % 2 else reversed(passes):
                backward(engine.module(x).square().mean() / 2)
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X))


@pytest.mark.ranks(2)
def test_an_optimizer_with_a_closure_sees_shared_gradients(dist_ctx):
    def fit(model, optimizer, backward, x):
        def closure():
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            backward(loss)
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return model.state_dict()

    ours, plain = mlp(), mlp()
    engine = dist_ctx.prepare(ours, torch.optim.LBFGS(ours.parameters(), max_iter=3))
    got = fit(
        ours,
        engine.optimizer,
        engine.backward,
        X[0, dist_ctx.rank],
    )
    close(
        got,
        fit(plain, torch.optim.LBFGS(plain.parameters(), max_iter=3), torch.Tensor.backward, X[0]),
        1e-4,
    )


def test_zero_grad_that_would_cut_a_window_short_names_the_fix():
    engine = prepared(fake_context(), mlp())
    for x in engine.accumulate(X[:, 0], 2):
        engine.backward(engine(x).sum())
        with pytest.raises(UsageError, match=r"remove the call.*engine\.discard"):
            engine.optimizer.zero_grad()
        break


@every_kind
def test_zero_grad_between_two_passes_of_one_batch_drops_the_first(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).sum())
            engine.module.zero_grad()
            engine.backward(engine(x).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X))


def test_an_extra_scheduler_step_names_its_line_but_skipping_ahead_and_the_state_are_plain():
    model = mlp()
    optimizer = sgd(model)
    scheduler = training.schedule(optimizer)
    plain_state = copy.deepcopy(scheduler.state_dict())
    with fake_context() as ctx, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*before `optimizer.step")
        engine = ctx.prepare(model, optimizer, scheduler=scheduler)
        assert engine.scheduler is scheduler and scheduler.state_dict() == plain_state
        assert copy.deepcopy(scheduler).state_dict() == plain_state
        scheduler.step()
        engine.backward(engine(X[0]).sum())
        engine.step()
        scheduler.step()
        with pytest.raises(UsageError, match=r"at test_user_calls\.py:\d+ .*Remove that call"):
            engine.backward(engine(X[0]).sum())
    ctx.close()
    assert not {"step", "zero_grad", "state_dict"} & {*vars(model), *vars(scheduler)}


@every_kind
def test_a_second_optimizer_finds_its_gradients_or_is_told_to_join_the_list(kind):
    def rank(ctx):
        model = mlp()
        engine, second = ctx.prepare(model, sgd(model[0])), sgd(model[2])
        for x in engine.accumulate(X[:, ctx.rank], 2):
            engine.backward(engine(x).square().mean())
            if engine.step() and kind in SHOWS_GRADIENTS:
                second.step()
            else:
                with pytest.raises(UsageError, match="as a list"):
                    second.step()
        return engine.full_state_dict()

    weights = on_two(rank, kind)
    assert kind not in SHOWS_GRADIENTS or close(weights, trained_plainly(X.split(2))) is None


@every_kind
def test_clipping_by_hand_works_or_names_clip_norm(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        if kind in SHOWS_GRADIENTS:
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        else:
            with pytest.raises(UsageError, match="clip_norm="):
                nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1], clip=0.1 if kind in SHOWS_GRADIENTS else None))


def test_a_step_that_was_bound_before_prepare_is_refused():
    model = mlp()
    optimizer = sgd(model)
    step = optimizer.step
    engine = fake_context().prepare(model, optimizer)
    for x in engine.accumulate(X, 3):
        engine.backward(engine(x).sum())
        with pytest.raises(UsageError, match="taken from the optimizer before prepare"):
            step()
        break
    close(model.state_dict(), mlp().state_dict(), 0)


@pytest.mark.parametrize("how", ["closure", "before", "after", "alone"])
def test_under_fp16_a_closure_or_a_plain_backward_pass_is_refused_before_the_update(how):
    model = mlp()
    engine = prepared(fake_context(), model, precision="fp16")
    passes = {"before": "pe", "after": "ep", "alone": "p", "closure": ""}[how]
    with pytest.raises(UsageError, match="under fp16"):
        for each in passes:
            loss = engine(X[0]).float().mean()
            loss.backward() if each == "p" else engine.backward(loss)
        engine.optimizer.step(*[lambda: engine.backward(engine(X[0]).sum())][: how == "closure"])
    close(model.state_dict(), mlp().state_dict(), 0)


def test_a_closure_that_is_not_finite_is_skipped_at_first_and_raises_later():
    model, factors = mlp(), iter([torch.nan, 1.0, torch.nan])
    optimizer = torch.optim.LBFGS(model.parameters())
    engine = fake_context().prepare(model, optimizer)

    def closure():
        optimizer.zero_grad()
        loss = model(X[0]).square().mean() * next(factors)
        loss.backward()
        return loss

    with pytest.warns(RuntimeWarning, match="update 1 was skipped"):
        optimizer.step(closure)
    close(engine.full_state_dict(), mlp().state_dict(), 0)
    with pytest.raises(FloatingPointError, match="evaluation 2 of the closure"):
        optimizer.step(closure)


@every_kind
def test_after_the_block_the_optimizer_trains_the_model_with_its_state(kind):
    def rank(ctx):
        model = mlp()
        optimizer = sgd(model)
        engine = ctx.prepare(model, optimizer)
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        return model, optimizer

    def main():
        model, optimizer = jobs.in_block(rank, backend=training.backend(kind))()
        assert not {"step", "zero_grad"} & {*vars(model), *vars(optimizer)}
        optimizer.zero_grad()
        model(X[1]).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    close(jobs.values(jobs.outcomes_of(main, 2)), [trained_plainly(X[:2])] * 2)


def test_a_plain_pass_is_not_lost_with_the_window_of_a_loop_that_was_left():
    engine = prepared(fake_context(), mlp())
    loop = engine.accumulate(X, 3)
    for x in loop:
        engine.backward(engine(x).sum())
        engine.step()
        break
    engine(X[0]).sum().backward()
    with pytest.raises(UsageError, match="a window whose loop was left"):
        engine.optimizer.step()
