"""The streams of Hugging Face, WebDataset and litdata."""

import functools

import pytest

from distctx import CheckpointError, UsageError
from tests import jobs
from tests.data import datasets

OFFLINE = {"HF_HUB_OFFLINE": 1, "LITDATA_DISABLE_VERSION_CHECK": 1}


def numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def two_epochs_and_a_resume(make):
    """Each epoch's numbers. A resume from the middle of the second must give the rest of it."""
    loader, epochs = make(), []
    for epoch in loader.epochs(2):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            if (epoch, loader.position) == (1, 3):
                state = loader.state_dict()
    loader = make()
    loader.load_state_dict(state)
    assert [numbers(loader) for _ in loader.epochs(2)] == [numbers(epochs[1][3:])]
    return list(map(numbers, epochs))


def check_each_once_and_resumed(ctx, make, length):
    first, second = two_epochs_and_a_resume(make)
    assert first != second
    assert sorted(ctx.all_concat(first)) == sorted(ctx.all_concat(second)) == list(range(length))


def test_a_hugging_face_shuffle_with_no_seed_is_refused():
    def rank(ctx):
        def make(**seed):
            stream = datasets.hugging_face(48, shards=12).shuffle(buffer_size=8, **seed)
            return ctx.loader(stream, train=True, batch_size=4)

        ctx.seed(4)
        with pytest.raises(UsageError, match=r"shuffle\(\) one seed="):
            list(make())
        check_each_once_and_resumed(ctx, lambda: make(seed=1), 48)
        alone = make(seed=1)
        batches = iter(alone)
        next(batches)
        with pytest.raises(CheckpointError, match="shuffle_seed="):
            make().load_state_dict(alone.state_dict())

    jobs.run(rank, 2, OFFLINE)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("splits_itself", [False, True])
def test_a_shuffled_web_dataset_gives_each_sample_once_and_resumes(
    splits_itself, workers, tmp_path
):
    def rank(ctx):
        def make(**options):
            with ctx.leader_first():
                stream = datasets.web_dataset(48, tmp_path, splits_itself, **options)
            return ctx.loader(stream, train=True, batch_size=2, num_workers=workers)

        jobs.fail_on_our_warnings()
        for options in ({}, {"shardshuffle": 6}, {"shardshuffle": 6, "detshuffle": True}):
            check_each_once_and_resumed(ctx, functools.partial(make, **options), 48)

    jobs.run(rank, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resampled_web_dataset_differs_by_rank_and_epoch_and_resumes(workers, tmp_path):
    def rank(ctx):
        def make():
            with ctx.leader_first():
                stream = datasets.web_dataset(48, tmp_path, False, resampled=True).with_epoch(40)
            return ctx.loader(stream, train=True, batch_size=2, num_workers=workers)

        jobs.fail_on_our_warnings()
        return two_epochs_and_a_resume(make)

    epochs = [tuple(batches) for each_rank in jobs.run(rank, 2) for batches in each_rank]
    assert len(set(epochs)) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_litdata_stream_gives_each_sample_once_and_resumes(workers, tmp_path):
    def write():
        from litdata.streaming import Cache

        cache = Cache(str(tmp_path), chunk_size=6)
        for number in range(48):
            cache[number] = {"number": number}
        cache.done()
        cache.merge()

    def rank(ctx):
        from litdata import StreamingDataset

        def make():
            stream = StreamingDataset(str(tmp_path), shuffle=True)
            return ctx.loader(stream, train=True, batch_size=2, num_workers=workers)

        check_each_once_and_resumed(ctx, make, 48)

    jobs.run(lambda ctx: write(), 1, OFFLINE)
    jobs.run(rank, 2, OFFLINE)
