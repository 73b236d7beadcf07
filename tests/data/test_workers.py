"""What a loader's worker processes see, and pass on."""

import gc
import multiprocessing
import signal
import subprocess
import time

import pytest

from tests import jobs
from tests.data import datasets


@pytest.mark.parametrize("kind", [datasets.TableByEpoch, datasets.ShufflesByEpoch])
@pytest.mark.quick
def test_persistent_workers_see_each_epoch(kind):
    def rank(ctx):
        def epochs(**options):
            loader = ctx.loader(kind(6), train=True, **options)
            key = "noise" if kind is datasets.TableByEpoch else "number"
            return [[batch[key].item() for batch in loader] for _ in loader.epochs(3)]

        return epochs(num_workers=1, persistent_workers=True), epochs()

    persistent, in_the_rank = jobs.run(rank, 1)[0]
    assert persistent == in_the_rank and persistent[0] != persistent[1]


@pytest.mark.parametrize("kind", [datasets.Table, datasets.Stream])
def test_peers_of_one_rank_in_a_split_get_the_same_noise(kind):
    def rank(ctx):
        loader = ctx.split(ctx.rank).loader(kind(4), train=True, num_workers=1)
        return [batch["noise"].item() for batch in loader]

    first, second = jobs.run(rank, 2)
    assert first == second and len(set(first)) == 4


class StartsPrograms(datasets.Table):
    def __getitem__(self, index):
        with subprocess.Popen(["sleep", str(jobs.DEADLINE)]) as program:
            program.terminate()
        return program.returncode


def test_a_program_that_a_worker_starts_obeys_sigterm():
    def rank(ctx):
        return int(next(iter(ctx.loader(StartsPrograms(1), train=False, num_workers=1))))

    assert jobs.run(rank, 1) == [-signal.SIGTERM]


class Hangs(datasets.Table):
    def __getitem__(self, index):
        time.sleep(index * 10 * jobs.DEADLINE)
        return index


@pytest.mark.quick
def test_a_worker_that_is_stuck_still_ends_with_its_pass():
    def rank(ctx):
        next(iter(ctx.loader(Hangs(2), train=False, num_workers=1)))
        return jobs.until(lambda: not multiprocessing.active_children(), "the worker to end")

    assert jobs.run(rank, 1) == [True]


def test_a_dropped_loader_ends_its_persistent_workers_with_no_garbage_collection():
    def rank(ctx):
        gc.disable()
        loader = ctx.loader(range(40), train=True, num_workers=1, persistent_workers=True)
        next(iter(loader))
        del loader
        # The watchdog's look at the stack can hold a frame, and so the loader, for a moment.
        return jobs.until(lambda: not multiprocessing.active_children(), "the worker to end")

    assert jobs.run(rank, 1) == [True]
