"""Sharing streams out, and resuming them. `test_cases.py` draws combinations at random."""

import itertools

import pytest
import torch

from distctx import UsageError
from distctx.testing import fake_context, simulate
from tests import jobs
from tests.data import datasets


def numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


@pytest.mark.parametrize(
    "kind",
    [datasets.SplitsAmongWorkers, datasets.ShufflesAtTheStart, datasets.ShufflesThroughABuffer],
)
def test_a_stream_is_split_once_however_it_splits_or_shuffles_itself(kind):
    def rank(ctx):
        ctx.seed(0, per_rank=True)
        loaders = [ctx.loader(kind(40), train=False, batch_size=3, num_workers=n) for n in (0, 2)]
        return [sorted(ctx.all_concat(numbers(loader))) for loader in loaders]

    assert jobs.run(rank, 2)[0] == [list(range(40))] * 2


@pytest.mark.quick
def test_no_rank_reads_anothers_hugging_face_shards():
    def rank(ctx):
        from datasets.distributed import split_dataset_by_node

        read = []
        stream = datasets.hugging_face(64, shards=8)
        counted = stream.map(lambda row: read.append(row["number"]) or row)
        own = numbers(ctx.loader(counted, train=True, batch_size=2))
        assert len(own) == 32 and sorted(set(read)) == sorted(own)
        for data in (stream, split_dataset_by_node(stream, ctx.rank, ctx.world_size)):
            loader = ctx.loader(data, train=True, batch_size=2, num_workers=2)
            assert sorted(ctx.all_concat(numbers(loader))) == list(range(64))

    jobs.run(rank, 2, {"HF_HUB_OFFLINE": 1})


@pytest.mark.parametrize(
    ("kind", "workers", "words", "shard"),
    [
        (datasets.SplitsAmongRanksAndWorkers, 0, "from rank to rank.*shard=False", False),
        (datasets.HasPrivateNoise, 0, "from rank to rank.*shard='items'", "items"),
        (datasets.HasPrivateNoise, 2, "from worker to worker.*shard='items'", "items"),
        (datasets.SplitsByWorkerId, 2, "from worker to worker.*shard='ranks'", "ranks"),
        (datasets.OnlyAsksForWorkers, 2, "alike in two workers.*shard='items'", "items"),
    ],
)
def test_one_that_cannot_be_sliced_is_refused_and_the_advice_gives_each_item_once(
    kind, workers, words, shard
):
    def rank(ctx):
        def rows(**options):
            loader = ctx.loader(kind(40, ctx), train=False, num_workers=workers, **options)
            return sorted(ctx.all_concat(numbers(loader)))

        with pytest.raises(UsageError, match=words):
            rows()
        return rows(shard=shard)

    assert jobs.run(rank, 2)[0] == list(range(40))


def test_slicing_by_items_is_also_right_for_a_stream_that_would_split_itself_among_workers():
    def rank(ctx):
        stream = datasets.SplitsAmongWorkers(20)
        return numbers(ctx.loader(stream, train=False, num_workers=2, shard="items"))

    assert sorted(itertools.chain(*jobs.run(rank, 2))) == list(range(20))


@pytest.mark.parametrize("files", [[30], [10, 10, 10], [1, 14, 2, 9, 3]])
@pytest.mark.ranks(1, 2, 4)
def test_a_training_stream_is_seen_to_its_end_in_equally_many_steps(dist_ctx, files):
    loader = dist_ctx.loader(datasets.Files(files, dist_ctx), train=True)
    steps = list(zip(*dist_ctx.all_gather(numbers(loader)), strict=True))
    rows, size = [row for step in steps for row in step], dist_ctx.world_size
    assert set(rows) == set(range(sum(files)))
    without_a_file = max(size - len(files), 0)  # such a rank repeats a batch in the first step
    assert len(steps) == -(-(sum(files) + without_a_file) // size)


@pytest.mark.ranks(2)
def test_a_dropped_tail_ends_the_pass_with_the_first_rank(dist_ctx):
    loader = dist_ctx.loader(datasets.Files([3, 5], dist_ctx), train=True, tail="drop")
    assert dist_ctx.all_concat(numbers(loader)) == [0, 1, 2, 3, 4, 5]
    assert len(dist_ctx.loader(range(5), train=True, tail="drop")) == 2
    with pytest.raises(UsageError, match="needs train=True"):
        dist_ctx.loader(range(5), train=False, tail="drop")


class Watched(datasets.KeepsItsPlace):
    """Tells where each reading of it began."""

    def __iter__(self):
        began = self.place
        for item in super().__iter__():
            yield {**item, "noise": float(began)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("listed_too", [False, True])
def test_a_stream_with_state_resumes_without_rereading(workers, listed_too, tmp_path):
    def start(ctx):
        stream = Watched(100)
        loader = ctx.loader(stream, train=True, batch_size=2, num_workers=workers)
        per_rank = {"stream": stream} if listed_too else None
        return loader, ctx.checkpoints(tmp_path, {"loader": loader}, per_rank=per_rank)

    def rank(ctx):
        loader, checkpoints = start(ctx)
        whole = []
        for step, batch in enumerate(loader, 1):
            whole.append(batch)
            if step == 11:
                checkpoints.save(step)
        loader, checkpoints = start(ctx)
        checkpoints.restore()
        rest = list(loader)
        assert numbers(rest) == numbers(whole[11:])
        return min(batch["noise"].min().item() for batch in rest)

    assert min(jobs.run(rank, 2)) >= 40


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.ranks(3)
def test_a_stream_with_a_length_gives_the_loader_one(dist_ctx, train):
    class Sized(datasets.Stream):
        def __len__(self):
            return self.length

    loader = dist_ctx.loader(Sized(20), train=train, batch_size=2)
    assert len(loader) == sum(1 for _ in loader)
    with pytest.raises(TypeError):
        len(dist_ctx.loader(datasets.Stream(20), train=train))


def test_shard_does_not_share_out_the_names_of_columns():
    ctx = fake_context(0, 2)
    with pytest.raises(UsageError, match=r"dict of columns.*zip\(\*value.values\(\)\)"):
        ctx.shard({"x": [1, 2, 3], "y": [4, 5, 6]})
    with pytest.warns(UserWarning, match="divides its keys"):
        assert list(ctx.shard({"a.txt": 1, "b.txt": 2})) == ["a.txt"]


@pytest.mark.parametrize("train", [False, True])
def test_a_stream_is_closed_as_soon_as_its_loop_is_left(train):
    """Left to the garbage collector, a Hugging Face stream can deadlock on its own thread."""
    open_iterations = []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            open_iterations.append(self)
            try:
                yield from range(20)
            finally:
                open_iterations.pop()

    def rank(ctx):
        loader = ctx.loader(Stream(), train=train)
        for count, _ in enumerate(loader):
            if count == 2:
                break
        ctx.barrier()
        assert not open_iterations

    simulate(rank, 2)
