"""`engine.loss`. The random programs check it too, after each of their updates."""

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from distctx.testing import fake_context
from tests import jobs, training
from tests.training.small import X, every_kind, mlp, on_two, prepared


@every_kind
def test_it_is_the_loss_of_one_big_batch_and_one_rank_may_read_it(kind):
    batches = [[X[0, 0], X[1, 0, :1], X[2, 0, :0]], [X[0, 1, :0], X[1, 1, :0], X[2, 1, :3]]]

    def rank(ctx):
        engine = prepared(ctx, mlp())
        before = engine.loss
        for x in engine.accumulate(batches[ctx.rank], 3, weight=len):
            engine.backward(engine(x).square().mean())  # which is NaN for an empty batch
            engine.step()
        return (before, engine.loss) if ctx.is_leader else None

    expected = mlp()(torch.cat([*batches[0], *batches[1]])).square().mean().item()
    assert on_two(rank, kind) == (None, pytest.approx(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"comm_hook": fp16_compress_hook},
        {"gradient_as_bucket_view": True},
        {"dtype": torch.bfloat16},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_is_neither_rounded_nor_overwritten_with_the_gradients(options):
    def rank(ctx):
        engine, seen = prepared(ctx, model := mlp(), **options), []
        for update in range(3):
            nothing = 0 * model(X[0, 0].to(model[0].weight.dtype)).float().sum()
            engine.backward(nothing + 100_001 + 2 * ctx.rank + update)
            seen.append(engine.loss)
            engine.step()
        return seen

    assert jobs.run(rank, 2) == [[None, 100_002, 100_003]] * 2


@pytest.mark.skipif(not training.HAS_FSDP, reason="needs FSDP2")
def test_tensor_parallel_peers_count_once():
    from tests.training.test_fsdp import tensor_parallel

    def rank(ctx):
        dp, model = tensor_parallel(ctx)
        engine = prepared(dp, model)
        engine.backward(0 * training.loss_of(engine, training.data()[:4]) + 1 + 2 * dp.rank)
        engine.step()
        return engine.loss

    assert jobs.run(rank, 4, backend="fsdp") == [2] * 4


def test_it_is_none_after_an_update_of_plain_passes():
    engine = prepared(fake_context(), model := mlp())
    engine.backward(loss := model(X[0]).sum())
    engine.step()
    assert engine.loss == loss.item()
    model(X[0]).sum().backward()
    engine.step()
    assert engine.loss is None
