"""The streams of Hugging Face, WebDataset and litdata."""

import pytest

from distctx import CheckpointError, UsageError
from tests import jobs
from tests.data import datasets

OFFLINE = {"HF_HUB_OFFLINE": 1, "LITDATA_DISABLE_VERSION_CHECK": 1}


def numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def check_each_once_and_resumed(ctx, make, length):
    """Two epochs, each in a new order, and a resume from the middle of the second."""
    loader, epochs = make(), []
    for epoch in loader.epochs(2):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            if (epoch, loader.position) == (1, 3):
                state = loader.state_dict()
    for batches in epochs:
        assert sorted(ctx.all_concat(numbers(batches))) == list(range(length))
    assert numbers(epochs[0]) != numbers(epochs[1])
    loader = make()
    loader.load_state_dict(state)
    assert [numbers(loader) for _ in loader.epochs(2)] == [numbers(epochs[1][3:])]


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
        def make():
            with ctx.leader_first():
                stream = datasets.web_dataset(48, tmp_path, splits_itself)
            return ctx.loader(stream, train=True, batch_size=2, num_workers=workers)

        check_each_once_and_resumed(ctx, make, 48)

    jobs.run(rank, 2)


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
