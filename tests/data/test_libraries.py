"""The streams of Hugging Face, WebDataset, litdata and Mosaic, and torchdata's loader."""

import functools
import random

import pytest
import torch

from distctx import CheckpointError, UsageError
from distctx.testing import fake_context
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
        with pytest.raises(UsageError, match=r"shuffle\(\) the same seed="):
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


@pytest.mark.parametrize("kind", ["WebLoader", "RandomMix"])
def test_web_datasets_inside_a_loader_or_a_mix_resume(kind, tmp_path):
    def rank(ctx):
        import webdataset

        def make(**options):
            with ctx.leader_first():
                stream = datasets.web_dataset(48, tmp_path, True, shardshuffle=6)
            if kind == "WebLoader":
                outer = webdataset.WebLoader(stream, batch_size=None)
            else:
                shifted = stream.map(lambda sample: {**sample, "number": sample["number"] + 48})
                outer = webdataset.RandomMix([stream, shifted], longest=True)
            return ctx.loader(outer, train=True, batch_size=2, **options)

        jobs.fail_on_our_warnings()
        for options in ({}, {"shard": False, "tail": "pad"}):
            length = 48 if kind == "WebLoader" else 96
            check_each_once_and_resumed(ctx, functools.partial(make, **options), length)

    jobs.run(rank, 2)


class CountsItsPasses(torch.utils.data.IterableDataset):
    """The protocol of Mosaic's `StreamingDataset`, whose package does not install beside ours."""

    def __init__(self, ctx):
        self.rank, self.size = ctx.rank, ctx.world_size
        self._shared = torch.zeros(2, dtype=torch.int64).share_memory_()

    @property
    def next_epoch(self):
        return int(self._shared[0])

    @next_epoch.setter
    def next_epoch(self, epoch):
        self._shared[0] = epoch

    def state_dict(self, num_samples, from_beginning):
        return {"epoch": self.next_epoch - 1, "sample_in_epoch": num_samples}

    def load_state_dict(self, state):
        self._shared.copy_(torch.tensor([state["epoch"], state["sample_in_epoch"]]))

    def __iter__(self):
        epoch, first = self._shared.tolist()
        self._shared.copy_(torch.tensor([epoch + 1, 0]))
        order = random.Random(epoch).sample(range(48), 48)
        return ({"number": number} for number in order[first:][self.rank :: self.size])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_counts_its_own_passes_resumes_in_a_later_epoch(workers):
    def rank(ctx):
        options = {"batch_size": 2, "shard": False, "tail": "pad", "num_workers": workers}
        check_each_once_and_resumed(
            ctx, lambda: ctx.loader(CountsItsPasses(ctx), train=True, **options), 48
        )

    jobs.run(rank, 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [4, 5])
def test_our_sampler_resumes_under_torchdata_after_any_batch_or_epoch(workers, batch_size):
    def rank(ctx):
        from torchdata.stateful_dataloader import StatefulDataLoader

        def go_on(epoch=0, state=None):
            """Yields each batch, or None after an epoch, with what resumes from there."""
            data = list(range(24))
            options = {"sampler": ctx.sampler(data), "num_workers": workers}
            loader = StatefulDataLoader(data, batch_size, **options)
            loader.load_state_dict(state or {})
            for number in range(epoch, 3):
                for batch in loader:
                    yield batch.tolist(), number, loader.state_dict()
                yield None, number + 1, loader.state_dict()

        unbroken = list(go_on())
        batches = [batch for batch, _, _ in unbroken]
        assert batches[:3] != batches[4:7]
        for done, (_, epoch, state) in enumerate(unbroken[:8], 1):
            rest = [batch for batch, _, _ in go_on(epoch, state)]
            assert list(filter(None, rest)) == list(filter(None, batches[done:])), done

    jobs.run(rank, 2)


def test_a_sampler_in_a_checkpoint_keeps_its_epoch(tmp_path):
    ctx = fake_context()
    saved, restored = ctx.sampler(range(9)), ctx.sampler(range(9))
    list(saved)
    ctx.checkpoints(tmp_path, {"sampler": saved}).save(1)
    ctx.checkpoints(tmp_path, {"sampler": restored}).restore()
    assert restored.epoch == 1 and list(restored) == list(saved)
