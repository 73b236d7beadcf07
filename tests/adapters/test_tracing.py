"""Training under `torch.profiler`."""

import pytest
import torch

from distctx._adapters import tracing
from tests import jobs, training

pytestmark = pytest.mark.quick


def profiled(ctx, folder):
    """The names of the ranges in a profile of a few steps, with more steps after it."""
    model = training.net()
    engine = ctx.prepare(model, training.optimizer_for(model))
    checkpoints = ctx.checkpoints(folder, {"engine": engine})

    def steps():
        for _ in range(10):
            engine.backward(training.loss_of(engine, training.data(4)))
            engine.step()
            ctx.all_reduce(1.0)

    with torch.profiler.profile() as profile:
        steps()
        checkpoints.save(1)
    steps()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("kind", ["ddp", 3, *training.FSDP])
def test_a_trace_names_collectives_syncs_updates_and_saves(kind, tmp_path):
    for names in jobs.run(lambda ctx: profiled(ctx, tmp_path), 2, backend=training.backend(kind)):
        assert {"distctx::all_reduce", "distctx::update", "distctx::save"} <= names
        assert any(name.startswith("distctx::gradient sync") for name in names)


def test_no_receive_that_outlives_a_profile_is_recorded_in_it():
    """Such a receive would write to the profile's memory once that has been freed."""

    def rank(ctx):
        for _ in range(30):
            with torch.profiler.profile() as profile:
                ctx.barrier()
            ctx.barrier()
            assert [event.name for event in profile.events() if "gloo" in event.name] == []
        with torch.profiler.profile() as profile:
            torch.ones(1).add_(1)
        return "aten::add_" in {event.name for event in profile.events()}

    assert jobs.run(rank, 2) == [True, True]


def test_with_no_profile_a_range_makes_no_object():
    assert tracing.named_range("update") is tracing.named_range("save")
