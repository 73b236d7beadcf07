"""What any `Backend` must do: both of ours, and the one that the manual writes."""

import pytest
import torch
import torch.distributed as dist

from distctx import CollectiveMismatch, DeepSpeedBackend, RankFailure, TorchBackend
from tests import faults, jobs, manual, training


def from_the_manual():
    names = {"__name__": "manual"}
    exec(manual.block_with("extending.md", "distctx.Backend").code, names)
    return names["HalfPrecisionTraffic"]()


@pytest.fixture(params=[TorchBackend, DeepSpeedBackend, from_the_manual])
def make(request):
    return request.param


@pytest.mark.parametrize("size", [1, 2])
def test_it_starts_trains_and_stops_twice(make, size):
    def rank(ctx):
        assert ctx.process_group is dist.group.WORLD and isinstance(ctx.backend.name, str)
        assert ctx.all_gather(ctx.split(ctx.rank).all_reduce(1)) == [1] * size
        return ctx.broadcast(training.with_an_engine(ctx, "SGD", 0.2, 3).full_state_dict())

    def main():
        before = jobs.environment()
        results = [jobs.in_block(rank, backend=make())() for _ in range(2)]
        assert not dist.is_initialized() and jobs.environment() == before
        return results

    env = {"PATH": "/nonexistent"}  # no compiler, and no MPI
    results = jobs.values(jobs.outcomes_of(main, 2 if size == 2 else [{}], env))[0]
    expected = training.in_one_process("SGD", 0.2, 3)[0]
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("fault", "error"), [(faults.raise_key_error, RankFailure), (lambda: None, CollectiveMismatch)]
)
def test_a_fault_inside_the_engine_frees_the_rest_for_a_new_block(make, fault, error):
    def rank(ctx):
        model = training.net()
        engine = ctx.prepare(model, training.optimizer_for(model))
        for step in range(9):
            if (ctx.rank, step) == (1, 3):
                return fault()
            engine.backward(training.loss_of(engine, training.data(4)))
            engine.step()
        return None

    def main():
        with pytest.raises((error, KeyError)) as caught:
            jobs.in_block(rank, backend=make())()
        again = jobs.in_block(lambda c: training.with_an_engine(c, "SGD", None, 1), backend=make())
        return caught.value, again().updates

    failure, updates = jobs.values(jobs.outcomes_of(main, 2))[0]
    assert isinstance(failure, error) and "rank 1 (" in str(failure) and updates == 7
