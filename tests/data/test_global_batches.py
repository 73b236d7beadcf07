"""`global_batch_size`: the same training on any number of ranks."""

import functools
import random

import numpy
import pytest
import torch

from distctx import CheckpointError, UsageError
from distctx.testing import fake_context, simulate
from tests import jobs, training
from tests.data import global_cases

# 47 samples in updates of 12: the last of each epoch has 11, and its last batch has one.
CASE = global_cases.Case(3, 47, 2, 6, workers=1, loop="epochs", by_tokens=True, stages=())


def small_engine(ctx):
    model = torch.nn.Linear(1, 1)
    return ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))


def step(engine, batch):
    engine.backward(engine(batch.float()[:, None] / 20).pow(2).mean())
    return engine.step()


@pytest.mark.quick
def test_a_run_through_four_sizes_and_all_backends_ends_as_one_rank_does(tmp_path):
    def start(size, kind, folder, stop=None):
        rank = functools.partial(global_cases.train, case=CASE, folder=tmp_path / folder, stop=stop)
        return jobs.run(rank, size, backend=training.backend(kind))[0]

    expected, samples = start(1, "ddp", "unbroken")
    stages = [(4, "ddp", 2), (3, "fsdp" if training.HAS_FSDP else 2, 5), (1, 1, 7), (2, 3, None)]
    runs = [start(size, kind, "stopped", stop) for size, kind, stop in stages]
    assert sorted(each for _, seen in runs for each in seen) == sorted(samples)
    torch.testing.assert_close(runs[-1][0], expected, rtol=0, atol=1e-5)


def test_ranks_take_batches_in_turns_and_one_that_is_short_gets_a_filler():
    def rank(ctx):
        engine = small_engine(ctx)
        loader = ctx.loader(range(9), train=True, batch_size=2, global_batch_size=6, shuffle=False)
        seen = [(b.tolist(), loader.is_filler, step(engine, b)) for b in engine.accumulate(loader)]
        assert len(seen) == len(loader)
        return seen

    assert simulate(rank, 2) == [
        [([0, 1], False, False), ([4, 5], False, True), ([6, 7], False, True)],
        [([2, 3], False, False), ([0, 1], True, True), ([8], False, True)],
    ]


def test_an_update_is_that_of_its_samples_joined_into_one_batch():
    def rank(ctx, joined):
        torch.manual_seed(0)
        engine, options = small_engine(ctx), {"train": True, "shuffle": False}
        if joined:
            batches = ctx.loader(range(17), batch_size=10, **options)
        else:
            loader = ctx.loader(range(17), batch_size=2, global_batch_size=10, **options)
            batches = engine.accumulate(loader)
        return [engine.loss for batch in batches if step(engine, batch)]

    (expected,) = simulate(functools.partial(rank, joined=True), 1)
    assert simulate(functools.partial(rank, joined=False), 3) == [pytest.approx(expected)] * 3


def test_each_batch_has_its_own_noise_and_the_generators_are_put_back():
    def draw():
        return random.random(), numpy.random.rand(), float(torch.rand(()))

    def rank(ctx):
        engine, noise = small_engine(ctx), {}
        loader = ctx.loader(range(6), train=True, global_batch_size=3)
        ctx.seed(1)
        expected = draw()
        ctx.seed(1)
        for batch in engine.accumulate(loader):
            drawn = draw()
            assert noise.setdefault(int(batch), drawn) == drawn
            step(engine, batch)
        assert draw() == expected
        return noise

    (alone,), (first, second) = jobs.run(rank, 1), jobs.run(rank, 2)
    assert {**first, **second} == {**second, **first} == alone
    assert len({value for drawn in alone.values() for value in drawn}) == 18


def test_a_save_inside_the_loop_keeps_the_scripts_own_random_state(tmp_path):
    def rank(ctx, stop):
        ctx.seed(stop)
        engine = small_engine(ctx)
        loader = ctx.loader(range(8), train=True, global_batch_size=2, seed=0)
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine, "loader": loader})
        checkpoints.restore()
        for batch in engine.accumulate(loader):
            if step(engine, batch) and engine.updates == stop:
                checkpoints.save(stop)
                break
        return float(torch.rand(()))

    first, second = (jobs.run(functools.partial(rank, stop=stop), 1) for stop in (1, 3))
    assert first == second


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"global_batch_size": 7}, "not a multiple"),
        ({"global_batch_size": 0}, "not a multiple"),
        ({"global_batch_size": 2}, "each of the 2 ranks needs one"),
        ({"train": False}, "train=False"),
        ({"shard": False}, "shard=False"),
        ({"sampler": range(4)}, "a sampler of your own"),
    ],
)
def test_a_global_batch_that_cannot_be_kept_is_refused(options, words):
    options = {"train": True, "batch_size": 2, "global_batch_size": 4, **options}
    with fake_context(world_size=2) as ctx, pytest.raises(UsageError, match=words):
        ctx.loader(range(8), **options)


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda engine, loader: loader, "engine.accumulate"),
        (lambda engine, loader: engine.accumulate(loader, 2), "Leave steps= out"),
        (lambda engine, loader: engine.accumulate(list(loader)), "needs steps="),
        (lambda engine, loader: engine.accumulate(b for b in loader if b[0] % 2), "weight= of 0"),
    ],
)
def test_a_loop_that_would_depend_on_the_size_is_refused_on_one_rank_too(wrap, words):
    with fake_context() as ctx, pytest.raises(UsageError, match=words):
        engine = small_engine(ctx)
        loader = ctx.loader(range(8), train=True, global_batch_size=2, shuffle=False)
        for batch in wrap(engine, loader):
            step(engine, batch)


def test_a_sampler_that_does_not_shuffle_repeats_nothing():
    def rank(ctx):
        return list(ctx.sampler(range(3), shuffle=False))

    assert simulate(rank, 2) == [[0, 2], [1]]


def test_training_on_unequal_shares_of_a_sampler_names_the_way_out():
    def rank(ctx):
        engine = small_engine(ctx)
        for index in ctx.sampler(range(3), shuffle=False):
            step(engine, torch.tensor([index]))
        ctx.barrier()

    for outcome in jobs.outcomes_of(jobs.in_block(rank), 2):
        assert "tail='pad'" in str(outcome.error).replace('"', "'")


@pytest.mark.parametrize("sizes", [(2, 3, 1), (3, 2, 4), (1, 4, 2)])
def test_an_evaluation_loader_resumes_at_other_sizes_and_gives_each_sample_once(sizes, tmp_path):
    def rank(ctx, stop):
        loader, seen = ctx.loader(range(29), train=False, batch_size=2), []
        checkpoints = ctx.checkpoints(tmp_path, {"loader": loader})
        checkpoints.restore()
        for _ in loader.epochs(1):
            for count, (batch, is_real) in enumerate(ctx.padded(loader), 1):
                seen += ctx.all_concat(batch.tolist() if is_real else [])
                if stop and count == 2:
                    checkpoints.save(stop)
                    return seen
        return seen

    starts = zip(sizes, (1, 2, None), strict=True)
    seen = [simulate(functools.partial(rank, stop=stop), size)[0] for size, stop in starts]
    assert sorted(number for each in seen for number in each) == list(range(29))


def test_an_evaluation_loader_of_other_data_is_refused():
    with fake_context() as ctx:
        loader = ctx.loader(range(9), train=False)
        batches = iter(loader)
        next(batches), next(batches)
        with pytest.raises(CheckpointError, match="9"):
            ctx.loader(range(7), train=False).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_results_are_in_order_when_gathered_at_each_step(workers):
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(23))

    def rank(ctx):
        loader, seen = ctx.loader(Numbers(), train=False, batch_size=3, num_workers=workers), []
        for batch, is_real in ctx.padded(loader):
            seen += ctx.all_concat(batch.tolist() if is_real else [])
        return seen

    assert jobs.run(rank, 2) == [list(range(23))] * 2
