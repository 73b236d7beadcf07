import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, IterableDataset

from distctx import CheckpointError
from distctx.testing import fake_context
from tests import jobs


def flat(batches):
    return [int(item) for batch in batches for item in batch]


class Counting:
    def __init__(self, length):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Noisy(Counting):
    def __getitem__(self, index):
        return np.random.rand(), random.random(), torch.rand(()).item()


class Stream(IterableDataset):
    def __init__(self, ctx=None):
        self.ctx = ctx

    def __iter__(self):
        yield from self.ctx.shard(range(23)) if self.ctx else range(23)


@pytest.mark.ranks(1, 3)
def test_training_is_even_and_evaluation_exact(dist_ctx):
    dist_ctx.assert_same(len(list(dist_ctx.loader(range(10), train=True, batch_size=3))))
    dist_ctx.assert_same(len(list(dist_ctx.loader(Stream(), train=True))))
    evaluation = dist_ctx.loader(range(10), train=False, batch_size=3)
    assert dist_ctx.all_concat(flat(evaluation)) == list(range(10))
    assert flat(dist_ctx.loader(range(10), train=False, shard=False)) == list(range(10))


@given(
    length=st.integers(1, 60),
    before=st.integers(1, 4),
    after=st.integers(1, 4),
    batches=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stop=st.integers(2, 12),
)
def test_a_resumed_epoch_sees_each_remaining_sample_once(length, before, after, batches, stop):
    seen, later = [], []
    for rank in range(before):
        loader = fake_context(rank, before).loader(range(length), train=True, batch_size=batches[0])
        for number, batch in enumerate(loader, 1):
            seen += batch.tolist()
            if number == stop < len(loader):
                break
        state = loader.state_dict()
    if number == len(loader):
        assert set(seen) == set(range(length)) and (state["epoch"], state["batches"]) == (1, 0)
        seen = []
    for rank in range(after):
        data = Counting(length)
        loader = fake_context(rank, after).loader(data, train=True, batch_size=batches[1], seed=9)
        loader.load_state_dict(state)
        later.append(flat(loader))
        assert data.loaded == later[-1]
    in_order = [index for step in zip(*later, strict=True) for index in step]
    remaining = length - len(seen)
    assert sorted(seen + in_order[:remaining]) == list(range(length))
    assert len(in_order) - remaining < after


def test_the_place_survives_a_break_a_peek_and_set_epoch():
    make = lambda: fake_context(1, 2).loader(range(20), train=True, batch_size=2)  # noqa: E731
    whole, first, second = flat(make()), make(), make()
    for number, _ in enumerate(first):
        if number == 1:
            break
    second.load_state_dict(first.state_dict())
    next(iter(second))
    second.set_epoch(0)
    assert flat(second) == whole[4:] and len(flat(second)) == 10


def test_a_given_sampler_is_taken_as_sharded_and_gets_set_epoch():
    sampler = DistributedSampler(range(12), 2, 1)
    loader = fake_context(1, 2).loader(range(12), train=True, batch_size=2, sampler=sampler)
    assert flat(loader) != flat(loader) and sampler.epoch == 1
    sampler.set_epoch(7)
    expected, batches = list(sampler), iter(loader)
    assert next(batches).tolist() == expected[:2]
    state = loader.state_dict()
    loader.load_state_dict(state)
    assert flat(loader) == expected[2:]
    other = fake_context(1, 3).loader(range(12), train=True, batch_size=2, sampler=sampler)
    with pytest.raises(CheckpointError, match="world_size=2, and now has world_size=3"):
        other.load_state_dict(state)


def test_a_pass_in_a_guard_keeps_the_epoch():
    ctx = fake_context(0, 2)
    loader = ctx.loader(range(8), train=True)
    assert len(ctx.leader_only(lambda: list(loader))()) == 8 and loader.epoch == 0


def test_iterating_leaves_the_global_random_state_alone():
    before = torch.get_rng_state()
    list(fake_context().loader(range(4), train=True))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_noise_is_distinct_repeatable_and_resumable(persistent):
    def rank(ctx):
        def make():
            return ctx.loader(Noisy(8), train=True, num_workers=2, persistent_workers=persistent)

        loader, noise = make(), []
        for _ in range(2):
            for batch in loader:
                noise += torch.cat(batch).tolist()
                if len(noise) == 15:
                    state = loader.state_dict()  # the workers have prefetched the whole epoch
        resumed = make()
        resumed.load_state_dict(state)
        assert [x for batch in resumed for x in torch.cat(batch).tolist()] == noise[15:]
        return noise

    first, again = jobs.run(rank, 2), jobs.run(rank, 2)
    assert first == again and len({*first[0], *first[1]}) == 48


@pytest.mark.parametrize("shards_itself", [False, True])
def test_a_stream_gives_each_item_once_over_ranks_and_workers(shards_itself):
    def rank(ctx):
        return flat(ctx.loader(Stream(ctx if shards_itself else None), train=False, num_workers=2))

    assert sorted(flat(jobs.run(rank, 2))) == list(range(23))


@pytest.mark.ranks(2)
def test_a_stream_resumed_after_its_last_batch_stays_in_step(dist_ctx):
    loader = dist_ctx.loader(Stream(), train=True)
    for _ in loader:
        state = loader.state_dict()
    loader.load_state_dict(state)
    assert list(loader) == [] and len(list(loader)) == 12


def test_set_epoch_reaches_our_sampler_inside_a_batch_sampler():
    ctx = fake_context(0, 2)
    sampler = ctx.sampler(range(12))
    batches = torch.utils.data.BatchSampler(sampler, 2, drop_last=False)
    loader = ctx.loader(range(12), train=True, batch_sampler=batches)
    sampler.set_epoch(7)
    orders = [flat(loader), flat(loader)]
    sampler.set_epoch(7)
    assert orders == [list(sampler), list(sampler)]
