"""A `sampler=` or `batch_sampler=` that the user has made."""

import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from distctx import UsageError
from distctx.testing import fake_context
from tests import jobs

BUCKETS = [[0, 1, 2], [3, 4], [5], [6, 7], [8]]


@pytest.mark.parametrize("kind", ["sampler", "batch_sampler"])
def test_one_that_gives_all_ranks_the_same_is_reported(kind):
    def rank(ctx):
        ctx.seed(0)
        own = WeightedRandomSampler([1.0] * 9, 9) if kind == "sampler" else BUCKETS
        with pytest.warns(UserWarning, match='same indices on every rank.*shard="sampler"'):
            ctx.all_gather(list(ctx.loader(range(9), train=True, **{kind: own})))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ctx.all_gather(list(ctx.loader(range(9), train=True, shard=False, **{kind: own})))
            ctx.seed(0, per_rank=True)
            ctx.all_gather(list(ctx.loader(range(9), train=True, sampler=RandomSampler(range(9)))))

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


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": RandomSampler(range(8))}, "no set_epoch or state_dict"),
        ({"num_workers": 2, "in_order": False}, "in_order=False"),
    ],
)
def test_what_cannot_resume_exactly_says_so_at_the_save(options, words, tmp_path):
    def rank(ctx):
        loader = ctx.loader(range(8), train=True, **options)
        batches = iter(loader)
        next(batches)
        with pytest.warns(UserWarning, match=f"may repeat or miss samples.*{words}"):
            ctx.checkpoints(tmp_path, {"loader": loader}).save(1)

    jobs.run(rank, 1)
