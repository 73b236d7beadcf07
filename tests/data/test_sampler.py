import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from distctx import CollectiveMismatch
from distctx.testing import fake_context, simulate


@given(
    length=st.integers(0, 40),
    size=st.integers(1, 9),
    epoch=st.integers(0, 3),
    shuffle=st.booleans(),
)
def test_pad_and_drop_are_torchs_own_and_exact_is_each_item_once(length, size, epoch, shuffle):
    exact = []
    for rank in range(size):
        ctx = fake_context(rank, size)
        for tail in ("pad", "drop"):
            ours = ctx.sampler(range(length), shuffle=shuffle, seed=7, tail=tail)
            theirs = DistributedSampler(range(length), size, rank, shuffle, 7, tail == "drop")
            ours.set_epoch(epoch), theirs.set_epoch(epoch)
            assert (len(ours), list(ours)) == (len(theirs), list(theirs))
        exact += ctx.sampler(range(length), shuffle=False, tail="exact")
    assert exact == list(range(length))


@pytest.mark.ranks(3)
def test_every_pass_has_a_new_order_that_all_ranks_share(dist_ctx):
    dist_ctx.seed(5, per_rank=True)
    sampler = dist_ctx.sampler(range(30))
    first, second = list(sampler), list(sampler)
    assert first != second and sampler.seed == 5
    assert sorted(dist_ctx.all_concat(second)) == list(range(30))
    list(itertools.islice(sampler, 3))
    assert sampler.epoch == 2
    sampler.set_epoch(0)
    assert list(sampler) == first


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("ours", [True, False])
def test_a_peek_leaves_the_epoch_and_a_gradient_sync_in_a_pass_moves_it(dist_ctx, ours):
    loader = dist_ctx.loader(range(40), train=True, batch_size=4)
    if not ours:
        loader = DataLoader(range(40), batch_size=4, sampler=dist_ctx.sampler(range(40)))
    if dist_ctx.is_leader:
        next(iter(loader))
    assert dist_ctx.all_gather(loader.sampler.epoch) == [0] * dist_ctx.world_size
    model = dist_ctx.wrap_ddp(torch.nn.Linear(1, 1))
    for _ in loader:
        model(torch.ones(1)).backward()
        break
    assert loader.sampler.epoch == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda rank: {"dataset": range(9), "seed": rank}, r"seed 0(.|\n)*seed 1(.|\n)*seed 2"),
        (lambda rank: {"dataset": range(9 + (rank == 1))}, r"rank 1 .* 10 items"),
    ],
)
def test_ranks_that_disagree_on_the_data_find_out_at_the_first_gradient_sync(options, words):
    steps = []

    def rank(ctx):
        model = ctx.wrap_ddp(torch.nn.Linear(1, 1))
        for _ in ctx.sampler(**options(ctx.rank)):
            model(torch.ones(1)).backward()
            steps.append(1)

    with pytest.raises(CollectiveMismatch, match=words):
        simulate(rank, 3)
    assert not steps


def test_an_epoch_that_drifts_is_a_mismatch():
    def rank(ctx):
        sampler = ctx.sampler(range(9))
        sampler.set_epoch(ctx.rank)
        ctx.all_gather(list(sampler))

    with pytest.raises(CollectiveMismatch, match=r"epoch 0(.|\n)*epoch 1"):
        simulate(rank, 2)


@pytest.mark.ranks(2)
def test_a_sampler_that_one_rank_makes_disturbs_no_other(dist_ctx):
    def make(length):
        return dist_ctx.sampler(range(length))

    if dist_ctx.is_leader:
        make(3)
    assert sorted(dist_ctx.all_concat(list(make(8)))) == list(range(8))


def test_a_pickled_sampler_needs_only_the_epoch_of_its_cursor():
    """The cursor in a pickle of an earlier release has other attributes than today's."""
    sampler = fake_context(1, 2).sampler(range(12))
    sampler.set_epoch(3)
    state = pickle.loads(pickle.dumps(sampler.__getstate__()))
    state["cursor"].__dict__ = {"epoch": 3}
    loaded = object.__new__(type(sampler))
    loaded.__setstate__(state)
    assert [list(loaded), list(loaded)] == [list(sampler), list(sampler)]
