"""What any `Backend` must do: all of ours, and the two that the manual writes."""

import pytest
import torch
import torch.distributed as dist

from distctx import (
    Backend,
    CollectiveMismatch,
    DeepSpeedBackend,
    FSDPBackend,
    RankFailure,
    Strategy,
    TorchBackend,
)
from distctx.testing import simulate
from tests import faults, jobs, manual, training


def from_the_manual():
    names = {"__name__": "manual"}
    exec(manual.block_with("extending.md", "distctx.Backend").code, names)
    return names["HalfPrecisionTraffic"]()


def with_the_manuals_strategy():
    return training.backend("flat")


@pytest.fixture(
    params=[
        TorchBackend,
        DeepSpeedBackend,
        *[FSDPBackend] * training.HAS_FSDP,
        from_the_manual,
        with_the_manuals_strategy,
    ]
)
def make(request):
    return request.param


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.quick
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


def test_the_contract_fails_a_strategy_that_shares_nothing():
    class Selfish(Strategy):
        def share_gradients(self):
            pass

    class SelfishBackend(Backend):
        strategy = Selfish

    def rank(ctx):
        return training.with_an_engine(ctx, "SGD", 0.2, 3, compare_weights=False).full_state_dict()

    weights = jobs.run(rank, 2, backend=SelfishBackend())[0]
    with pytest.raises(AssertionError):
        expected = training.in_one_process("SGD", 0.2, 3)[0]
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)


@pytest.mark.quick
def test_it_resumes_a_checkpoint_of_another_backend(make, tmp_path):
    def rank(ctx, stop, folder):
        return training.resumable(ctx, folder, stop, dropout=0.0)

    expected, _ = simulate(rank, 2, args=(None, tmp_path / "whole"))[0]
    simulate(rank, 2, args=(2, tmp_path / "run"))

    def main():
        return jobs.in_block(lambda ctx: rank(ctx, None, tmp_path / "run"), backend=make())()

    weights, resumed = jobs.values(jobs.outcomes_of(main, 2))[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)
    assert resumed == 2


def test_every_further_group_comes_from_the_backend():
    class Counting(TorchBackend):
        def new_group(self, ranks, **options):
            made.append(list(ranks))
            return super().new_group(ranks, **options)

    made = []

    def rank(ctx):
        ctx.split(ctx.rank == 2)
        models = [ctx.wrap_ddp(torch.nn.Linear(1, 1)) for _ in range(2)]
        return made, len(models)

    def main():
        return jobs.in_block(rank, backend=Counting())()[0]

    assert jobs.values(jobs.outcomes_of(main, 3))[0] == [[0, 1], [0, 1, 2]]


def test_further_groups_get_the_backends_options():
    def main():
        seen = []

        def create(common, options):
            seen.append(options)
            return dist.ProcessGroupGloo(common.store, common.group_rank, common.group_size)

        dist.Backend.register_backend("noting", create, extended_api=True, devices="cpu")
        backend = TorchBackend("noting", pg_options="fast")
        jobs.in_block(lambda ctx: ctx.split(ctx.rank).barrier(), backend=backend)()
        return seen

    assert jobs.values(jobs.outcomes_of(main, 2)) == [["fast", "fast"]] * 2
