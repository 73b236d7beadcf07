"""Ordinary ways to wrap, hold and copy a model that is sharded."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from tests import jobs, libraries, training
from tests.export import models
from tests.export.test_export import prepared
from tests.training.small import X, close, mlp, sgd, trained_plainly

pytestmark = libraries.needs_recent_torch


@pytest.mark.parametrize("kind", ["fsdp", 3])
def test_a_sharded_lora_model_generates_between_updates(kind):
    def rank(ctx):
        plain, engine = models.build("peft"), prepared(ctx, models.build("peft"))
        prompt, count = torch.tensor([[3, 4 + ctx.rank]]), 3 + ctx.rank
        for _ in range(2):
            with engine.evaluating(gather=False) as model:
                text = model.generate(prompt, max_new_tokens=count, synced_gpus=True)
            assert torch.equal(text, plain.eval().generate(prompt, max_new_tokens=count))
            tokens = torch.arange(8)[None]
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            plain(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(plain.parameters()).step()
            plain.zero_grad()
        close(dict(engine.full_weights()), dict(plain.state_dict()))

    libraries.each(lambda: jobs.in_block(rank, backend=training.backend(kind))(), 2)


@pytest.mark.parametrize("kind", ["fsdp", 3])
def test_models_in_a_container_train_together(kind):
    def build():
        both = nn.ModuleDict({"encoder": mlp(0), "decoders": nn.ModuleList([mlp(1), mlp(2)])})
        if kind == "fsdp":
            both.decoders[1][0].weight = both.encoder[0].weight
        return both

    def loss(both, x):
        return sum(decoder(both.encoder(x)).square().mean() for decoder in both.decoders)

    def rank(ctx):
        both = build()
        engine = ctx.prepare(both, sgd(both))
        for x in X:
            engine.backward(loss(both, x[ctx.rank]))
            engine.step()
        return engine.full_state_dict()

    plain = build()
    optimizer = sgd(plain)
    for x in X:
        optimizer.zero_grad()
        loss(plain, x).backward()
        optimizer.step()
    close(jobs.run(rank, 2, backend=training.backend(kind))[0], dict(plain.state_dict()))


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 2, 3])
def test_a_prepared_copy_starts_equal_and_follows_the_model_as_its_average(kind, tmp_path):
    def rank(ctx):
        model = mlp(seed=ctx.rank)
        averaged, engine = ctx.prepare(copy.deepcopy(model)), ctx.prepare(model, sgd(model))
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine, "averaged": averaged})
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        with contextlib.ExitStack() as stack:
            for block in (averaged.editing, engine.evaluating) if kind == 3 else ():
                stack.enter_context(block())
            for mean, weight in zip(averaged.parameters(), engine.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.25)
        checkpoints.save(1)
        checkpoints.restore()
        assert hasattr(averaged.module[0].weight, "to_local") == (kind in ("fsdp", 3))
        return {name: tensor.clone() for name, tensor in averaged.full_weights()}

    before, after = mlp().state_dict(), trained_plainly(X[:1])
    expected = {name: before[name].lerp(after[name], 0.25) for name in before}
    close(jobs.run(rank, 2, backend=training.backend(kind)), [expected] * 2)


def test_mixing_a_plain_copy_with_shards_says_what_to_do():
    def rank(ctx):
        model = mlp()
        averaged = copy.deepcopy(model)
        ctx.prepare(model, sgd(model))
        averaged[0].weight.detach().add_(model[0].weight.detach())

    (outcome,) = jobs.outcomes_of(jobs.in_block(rank, backend="fsdp"), 1)
    assert type(outcome.error) is RuntimeError and "ctx.prepare(copy)" in str(outcome.error)
