"""A `sampler=` or `batch_sampler=` that the user has made."""

import random

import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from distctx import CheckpointError, UsageError
from distctx.testing import fake_context
from tests import jobs

BUCKETS = [[0, 1, 2], [3, 4], [5], [6, 7], [8]]


def test_one_that_gives_all_ranks_the_same_samples_is_refused_and_the_advice_gives_each_once():
    def rows(ctx, **options):
        loader = ctx.loader(range(9), train=False, **options)
        return sorted(ctx.all_concat([row for batch in loader for row in batch.tolist()]))

    def rank(ctx):
        ctx.seed(0, per_rank=True)
        for options in (
            {"sampler": SequentialSampler(range(9))},
            {"sampler": RandomSampler(range(9))},
            {"sampler": SubsetRandomSampler(range(9))},
            {"sampler": WeightedRandomSampler([1.0] * 9, 9, replacement=False)},
            {"batch_sampler": BUCKETS},
        ):
            with pytest.raises(UsageError, match=r"same indices on every rank.*shard='sampler'"):
                rows(ctx, **options)
            assert rows(ctx, shard="sampler", **options) == list(range(9))
            assert len(rows(ctx, shard=False, **options)) == 18
        draws = WeightedRandomSampler([1.0] * 9, 9)
        assert len(rows(ctx, sampler=draws)) == 18  # each rank has its own seed
        ctx.seed(0)
        with pytest.raises(UsageError, match="same indices on every rank"):
            rows(ctx, sampler=draws)
        own = RandomSampler(range(9), generator=torch.Generator().manual_seed(ctx.rank))
        with pytest.raises(UsageError, match="indices differ by rank"):
            rows(ctx, sampler=own, shard="sampler")

    jobs.run(rank, 2)


@pytest.mark.ranks(2)
def test_whole_batches_are_shared_out_evenly_for_training_and_exactly_for_evaluation(dist_ctx):
    def batches(train):
        loader = dist_ctx.loader(range(9), train=train, batch_sampler=BUCKETS, shard="sampler")
        own = [batch.tolist() for batch in loader]
        assert len(own) == len(loader)
        return dist_ctx.all_gather(own)

    assert batches(train=False) == [BUCKETS[::2], BUCKETS[1::2]]
    assert batches(train=True) == [BUCKETS[::2], [*BUCKETS[1::2], BUCKETS[-1]]]


@pytest.mark.ranks(3)
def test_a_random_sampler_is_shared_out_whatever_the_ranks_seeds(dist_ctx):
    dist_ctx.seed(0, per_rank=True)
    sampler = WeightedRandomSampler(torch.arange(1.0, 13), 12, replacement=False)
    loader = dist_ctx.loader(range(12), train=True, batch_size=2, sampler=sampler, shard="sampler")
    first, second = (dist_ctx.all_concat(torch.cat(list(loader))).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_what_cannot_be_shared_out_is_refused():
    ctx = fake_context(0, 2)
    for options, words in [
        ({"shard": "sampler"}, "needs a sampler="),
        ({"shard": "batches"}, "is unknown"),
        ({"shard": "sampler", "sampler": DistributedSampler(range(4), 2, 0)}, "already one rank's"),
    ]:
        with pytest.raises(UsageError, match=words):
            ctx.loader(range(4), train=True, **options)


@pytest.mark.parametrize("has_generator", [False, True])
def test_one_that_shuffles_resumes_with_the_same_order(has_generator):
    def make():
        generator = torch.Generator().manual_seed(1) if has_generator else None
        sampler = SubsetRandomSampler(range(9), generator)
        return fake_context().loader(range(9), train=True, sampler=sampler)

    loader, saves = make(), []
    for _ in loader.epochs(2):
        next(iter(loader))
        saves += [(int(batch), loader.state_dict(), torch.get_rng_state()) for batch in loader]
    rows = [row for row, _, _ in saves]
    assert rows[:9] != rows[9:]
    for done, (_, state, random_state) in enumerate(saves, 1):
        loader, rest = make(), []
        loader.load_state_dict(state)
        torch.set_rng_state(random_state)
        for _ in loader.epochs(2):
            next(iter(loader))
            rest += map(int, loader)
        assert rest == rows[done:]


def test_one_whose_order_cannot_be_repeated_is_refused_when_it_resumes():
    class Private:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(10**9), 4))

    loader = fake_context().loader(range(10**9), train=True, sampler=Private())
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(CheckpointError, match=r"begins with another item.*set_epoch"):
        list(loader)
    loader.set_epoch(loader.epoch + 1)
    assert len(list(loader)) == 4


def test_a_save_says_that_batches_out_of_order_cannot_resume_exactly(tmp_path):
    def rank(ctx):
        loader = ctx.loader(range(8), train=True, num_workers=2, in_order=False)
        batches = iter(loader)
        next(batches)
        with pytest.warns(UserWarning, match="may repeat or miss samples.*in_order=False"):
            ctx.checkpoints(tmp_path, {"loader": loader}).save(1)

    jobs.run(rank, 1)
