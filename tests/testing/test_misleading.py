"""What would pass on a double and be wrong in a real job."""

import pytest
import torch
import torchmetrics

import distctx
from distctx.testing import fake_context, simulate


class Trainer:
    def __init__(self, ctx):
        self.ctx = ctx

    @distctx.leader_only
    def log(self):
        return "logged"


def test_a_module_level_guard_does_not_run_for_a_fake_follower():
    assert Trainer(fake_context(rank=0, world_size=4)).log() == "logged"
    with fake_context(rank=3, world_size=4) as ctx:
        assert Trainer(ctx).log() is None
    assert Trainer(fake_context(rank=3, world_size=4)).log() is None


def test_torchmetrics_sync_across_simulated_ranks():
    def rank(ctx):
        mean = torchmetrics.MeanMetric()
        mean.update(torch.full((ctx.rank + 1,), float(ctx.rank)))
        return mean.compute().item()

    assert simulate(rank, 3) == [pytest.approx(8 / 6)] * 3
