"""The digits `Trainer`, tested in the kit's three styles. The manual quotes this file."""

import pytest
import torch

from distctx.examples.digits import Trainer, digits
from distctx.testing import fake_context, simulate


def test_only_the_leader_writes_the_model(tmp_path):
    ctx = fake_context(rank=3, world_size=8)
    assert Trainer(ctx, digits()[0], tmp_path).fit(epochs=1)
    assert not (tmp_path / "model.pt").exists()


def test_it_saves_and_stops_when_warned(tmp_path):
    ctx = fake_context(rank=0, world_size=8)
    ctx.answer("preemption.requested", False, True)
    assert not Trainer(ctx, digits()[0], tmp_path).fit(epochs=1)
    assert [call.args for call in ctx.calls if call.name == "checkpoints.save"] == [(2,)]


def test_accuracy_does_not_depend_on_the_number_of_ranks(tmp_path):
    train, held_out = digits()

    def accuracy(ctx):
        return Trainer(ctx, train, tmp_path).accuracy(held_out)

    assert simulate(accuracy, 7) == simulate(accuracy, 1) * 7


@pytest.mark.ranks(1, 3)
def test_ranks_end_with_the_weights_that_were_saved(dist_ctx, tmp_path):
    trainer = Trainer(dist_ctx, digits()[0], tmp_path)
    trainer.fit(epochs=1)
    saved = dist_ctx.load(tmp_path / "model.pt")
    torch.testing.assert_close(trainer.engine.module.state_dict(), saved, rtol=0, atol=0)
