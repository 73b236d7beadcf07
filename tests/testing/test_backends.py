"""Both doubles run the backend that they are given, or refuse it."""

import pytest
import torch

from distctx import Backend, DeepSpeedBackend, DistributedContext, UsageError
from distctx.testing import fake_context, simulate
from tests import training


class Noting(Backend):
    def __init__(self):
        self.prepared_on = []

    def prepare(self, ctx, model, optimizer, **options):
        self.prepared_on.append(ctx.rank)
        return super().prepare(ctx, model, optimizer, **options)


class OwnGroups(Backend):
    def start(self, info, **options):
        raise AssertionError("a double cannot start it")


def train(ctx):
    return training.with_an_engine(ctx, "SGD", 0.2, 3).full_state_dict()


def train_in_main(backend):
    with DistributedContext.auto(backend=backend) as ctx:
        assert ctx.backend is ctx.node.backend is backend
        return train(ctx)


def test_simulated_ranks_train_with_the_given_backend():
    given, nested = Noting(), Noting()
    simulate(train, 2, backend=given)
    simulate(lambda ctx: train_in_main(nested), 2)
    assert given.prepared_on == nested.prepared_on == [0, 1]


def test_the_fake_trains_with_the_given_backend_and_goes_on_recording():
    given, nested = Noting(), Noting()
    with fake_context(1, 2, backend=given) as ctx:
        train(ctx)
        train_in_main(nested)
    assert given.prepared_on == nested.prepared_on == [1]
    assert [call.name for call in ctx.calls].count("prepare") == 2


def test_a_strategy_of_ones_own_gives_the_right_weights_on_threads():
    weights = simulate(train, 2, backend=training.backend("flat"))[0]
    expected, _ = training.in_one_process("SGD", 0.2, 3)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("backend", [OwnGroups(), DeepSpeedBackend(), "deepspeed"])
@pytest.mark.parametrize(
    "use",
    [
        lambda backend: simulate(train, 2, backend=backend),
        lambda backend: simulate(lambda ctx: train_in_main(backend), 2),
        lambda backend: fake_context(backend=backend),
    ],
)
def test_a_backend_that_threads_cannot_run_is_refused(use, backend):
    with pytest.raises(UsageError, match="processes=True"):
        use(backend)
