"""Models that are built on the `meta` device."""

import pytest
import torch
from torch import nn

from distctx import UsageError
from distctx.testing import fake_context
from tests import jobs, training

KINDS = ["ddp", *training.FSDP]


class Model(nn.Module):
    """A padding row, tied weights, counters, and a table that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=5)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)])
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("table", torch.arange(4.0), persistent=False)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.table
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.scale


def fill_table(module):
    if isinstance(module, Model):
        module.table.copy_(torch.arange(4.0))


def fill(module):
    fill_table(module)
    if isinstance(module, Model):
        module.scale.fill_(1)
        module.layers[2].bias.normal_()  # a parent that reaches into a block
    elif hasattr(module, "reset_parameters") and getattr(module, "bias", 0) is not None:
        module.reset_parameters()


def on_meta(ctx, **options):
    with torch.device("meta"):
        model = Model()
    return ctx.prepare(model, torch.optim.Adagrad(model.parameters(), lr=0.1), **options)


def step(engine):
    engine.backward(engine(torch.arange(7)).pow(2).mean())
    engine.step()
    return engine.full_state_dict()


def filled_in_one_process():
    model = Model()
    torch.manual_seed(1)
    with torch.no_grad():
        model.apply(fill)
    return model


@pytest.mark.parametrize("kind", [*KINDS, 3])
def test_init_gives_what_it_gives_in_one_process(kind):
    def rank(ctx):
        torch.manual_seed(1 + ctx.rank * (kind != "fsdp"))
        engine = on_meta(ctx, init=fill)
        assert engine.module.head.weight is engine.module.embedding.weight
        return engine.full_state_dict(), step(engine)

    first, stepped = jobs.run(rank, 2, backend=training.backend(kind))[0]
    torch.testing.assert_close(first, filled_in_one_process().state_dict(), rtol=0, atol=0)
    assert all(value.isfinite().all() for value in stepped.values())
    assert not torch.equal(stepped["head.weight"], first["head.weight"])


@pytest.mark.parametrize("kind", KINDS)
def test_it_refuses_to_run_until_every_tensor_is_filled(kind, tmp_path):
    def rank(ctx):
        state = filled_in_one_process().state_dict()
        engine = on_meta(ctx)
        with pytest.raises(UsageError, match=r"scale was built on the meta.*load_full_state_dict"):
            step(engine)
        engine.load_full_state_dict(state)
        with pytest.raises(UsageError, match=r"table was built.*no state dict holds"):
            step(engine)
        with engine.editing() as model:
            fill_table(model)
        step(engine)
        ctx.checkpoints(tmp_path, {"engine": engine}).save(1)
        resumed = on_meta(ctx, init=fill_table)
        ctx.checkpoints(tmp_path, {"engine": resumed}).restore()
        return step(engine), step(resumed)

    torch.testing.assert_close(*jobs.run(rank, 2, backend=training.backend(kind))[0])


def test_deepspeed_needs_all_values_at_prepare():
    (outcome,) = jobs.outcomes_of(jobs.in_block(on_meta, backend="deepspeed"), 1)
    assert isinstance(outcome.error, UsageError) and "init=" in str(outcome.error)


def test_init_must_be_a_function():
    with pytest.raises(UsageError, match="not a function"):
        on_meta(fake_context(), init="xavier")
