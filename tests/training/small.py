"""A small model, and the one plain process that loops over it are compared with."""

import pytest
import torch
from torch import nn

from distctx.testing import simulate
from tests import jobs, training

SHOWS_GRADIENTS = ("ddp", 0, "fsdp")
every_kind = pytest.mark.parametrize("kind", training.KINDS)
#: By step, rank, row and feature.
X = torch.randn(6, 2, 4, 3, generator=torch.Generator().manual_seed(1))


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def mlp(seed=0, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def prepared(ctx, model, **options):
    return ctx.prepare(model, sgd(model), **options)


def trained_plainly(windows, model=None, clip=None):
    model = model or mlp()
    optimizer = sgd(model)
    for window in windows:
        optimizer.zero_grad()
        model(window).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
    return model.state_dict()


def on_two(rank, kind):
    """The leader's result."""
    if kind == "ddp":
        return simulate(rank, 2)[0]
    return jobs.run(rank, 2, backend=training.backend(kind))[0]
