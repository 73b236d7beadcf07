"""Windows of several batches: their weights, leaving them, and what a loop does in them."""

import pytest
import torch
from torch import nn

from distctx import CollectiveMismatch, UsageError
from distctx.testing import fake_context, simulate
from tests import training
from tests.training.small import (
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
def test_batches_count_by_their_tokens(kind):
    labels = torch.tensor(
        [[[0, -100, -100, -100], [1, 2, 0, 1]], [[-100] * 4, [1, -100, 2, -100]], [[-100] * 4] * 2]
    )

    def rank(ctx):
        engine, batches = (
            prepared(ctx, mlp()),
            list(zip(X[:3, ctx.rank], labels[:, ctx.rank], strict=True)),
        )
        loop = engine.accumulate(batches, 2, weight=lambda batch: (batch[1] != -100).sum())
        assert len(loop) == 3
        for x, y in loop:  # the second window has no token at all
            engine.backward(nn.functional.cross_entropy(engine(x), y))
            engine.step()
        return engine.full_state_dict()

    model = mlp()
    nn.functional.cross_entropy(model(X[:3]).flatten(0, 2), labels.flatten()).backward()
    sgd(model).step()
    close(on_two(rank, kind), model.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bad", [-1, torch.nan, "7", torch.ones(2)])
def test_a_weight_that_is_no_number_on_one_rank_is_an_error_on_all(dist_ctx, bad):
    engine = prepared(dist_ctx, mlp())
    with pytest.raises(UsageError, match="rank 1: weight= gave"):
        next(engine.accumulate(X, 2, weight=lambda batch: bad if dist_ctx.rank else 1))


def test_an_accumulation_is_an_iterator_that_can_be_gone_on_with():
    engine = prepared(fake_context(), mlp())
    loop, updated = engine.accumulate(iter(X[:4, 0]), 4), []
    assert not hasattr(loop, "__len__")

    def train(x):
        engine.backward(engine(x).square().mean())
        updated.append(engine.step())

    train(next(loop))
    for x in loop:
        train(x)
        break
    for x in loop:
        train(x)
    assert updated == [False, False, False, True]
    close(engine.full_state_dict(), trained_plainly([X[:4, 0]]))


def test_a_break_that_a_stored_enumerate_hides_is_an_error_until_the_window_is_discarded():
    engine = prepared(fake_context(), mlp())
    numbered = enumerate(engine.accumulate(X[:, 0], 3))
    for _, x in numbered:
        engine.backward(engine(x).sum())
        engine.step()
        break
    with pytest.raises(UsageError, match=r"engine\.discard\(\) first"):
        engine.backward(engine(X[0, 0]).square().mean())
    engine.discard()
    engine.backward(engine(X[0, 0]).square().mean())
    assert engine.step()
    close(engine.full_state_dict(), trained_plainly([X[0, 0]]))


def test_one_rank_cannot_discard_a_gradient_that_is_already_shared():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.backward(engine(X[0, ctx.rank]).sum())
        if ctx.rank:
            engine.discard()
        engine.step()

    with pytest.raises(CollectiveMismatch, match=r"engine\.discard\(\)"):
        simulate(rank, 2)


def test_batches_may_be_taken_with_next():
    engine, ends = prepared(fake_context(), mlp()), []
    loop = engine.accumulate(X, 3)
    for _ in X:
        engine.backward(engine(next(loop)).square().mean())
        ends.append(engine.will_update)
        engine.step()
    assert ends == [False, False, True] * 2
    close(engine.full_state_dict(), trained_plainly(X.split(3)))


def test_a_batch_taken_by_a_loop_that_ends_at_once_is_refused():
    engine = prepared(fake_context(), mlp())
    loop = engine.accumulate(X, 3)
    with pytest.raises(UsageError, match=r"Take single batches with next\(loop\)"):
        engine.backward(engine(next(iter(loop))).sum())


@every_kind
def test_a_window_whose_last_batch_is_skipped_still_makes_its_update(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for number, x in enumerate(engine.accumulate(X[:, ctx.rank], 3)):
            if number % 3 < 2:
                engine.backward(engine(x).square().mean() * 1.5)
                engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly([X[:2], X[3:5]]))


@pytest.mark.parametrize("how", ["in place", "after a pass of its own"])
def test_zeroing_that_cannot_be_ignored_is_refused(how):
    model = mlp()
    engine = prepared(fake_context(), model)
    with pytest.raises(UsageError, match="would drop part of the window"):
        for x in engine.accumulate(X, 3):
            engine.backward(engine(x).sum())
            engine.step()
            if how == "in place":
                torch._foreach_zero_([parameter.grad for parameter in model.parameters()])
            else:
                model(x).sum().backward()
                model.zero_grad()
    assert engine.updates == 0


@pytest.mark.parametrize("kind", ["ddp", 0])
def test_clipping_by_hand_is_refused_in_a_window_and_works_at_its_end(kind):
    def rank(ctx):
        def train(at_every_batch):
            engine = prepared(ctx, mlp())
            for x in engine.accumulate(X[:, ctx.rank], 3):
                engine.backward(engine(x).square().mean())
                if at_every_batch or engine.will_update:
                    nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
                engine.step()
            return engine.full_state_dict()

        with pytest.raises(UsageError, match=r"clip_norm=.*will_update"):
            train(at_every_batch=True)
        return train(at_every_batch=False)

    close(on_two(rank, kind), trained_plainly(X.split(3), clip=0.1))


def test_a_step_may_be_made_under_inference_mode():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).square().mean())
            with torch.inference_mode():
                engine.step()
        return engine.full_state_dict()

    close(on_two(rank, "ddp"), trained_plainly(X))


@pytest.mark.parametrize("kind", training.FSDP)
def test_where_every_pass_is_shared_clipping_each_batch_gives_what_one_process_does(kind):
    def train(model, backward, step, batches):
        for x in batches:
            backward(model(x).square().mean())
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            step()

    def rank(ctx):
        engine = prepared(ctx, mlp())
        train(engine, engine.backward, engine.step, engine.accumulate(X[:3, ctx.rank], 3))
        return engine.full_state_dict()

    model = mlp()
    train(model, lambda loss: (loss / 3).backward(), lambda: None, X[:3])
    sgd(model).step()
    close(on_two(rank, kind), model.state_dict())
