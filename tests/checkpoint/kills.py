"""Kill a job at random moments of its saves, or take its store away, and see what restores."""

import itertools
import random
import secrets
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from distctx import CheckpointError, Timeouts
from distctx.checkpoint.locations import open_storage
from distctx.testing import fake_context
from distctx.training.state.deferred import Deferred
from tests import jobs

SIZE = 200_000


def keep_saving(ctx, location, sharded, background):
    """Says which step is known to be committed, and goes on after a store's error."""
    state = {}
    checkpoints = ctx.checkpoints(location, {"state": state}, keep=1)
    for step in itertools.count(1):
        weights = torch.full((SIZE,), float(step))
        state["weights"] = Deferred((SIZE,), torch.float32, weights.clone) if sharded else weights
        try:
            checkpoints.save(step, background=background)
            checkpoints.wait()
        except CheckpointError:
            jobs.announce("refused")
            if ctx.any(jobs.happened("enough")):
                return
        else:
            jobs.announce(f"committed-{step}")
            jobs.announce("saving")


def survives(location, job):
    """Whether all that was committed restores, and whether a save was caught in the middle."""
    events = [path.name for path in job.dir.glob("event-committed-*") if not path.suffix]
    committed = max(int(name.rpartition("-")[2]) for name in events)

    def restore():
        state = {}
        step = fake_context(0, 2).checkpoints(location, {"state": state}).restore()
        whole = step is not None and step >= committed and bool((state["weights"] == step).all())
        return whole, any(
            name.endswith("unfinished") for name in open_storage(location, {}).names()
        )

    return jobs.alone(restore, job.environment)


def trial(server, seed, strike):
    rng = random.Random(seed)
    sharded, background = seed % 2, seed // 2 % 2
    with tempfile.TemporaryDirectory() as location:
        if server:
            location = server.make_bucket(f"kills-{secrets.token_hex(6)}") + "/run"
        main = jobs.in_block(
            lambda ctx: keep_saving(ctx, location, sharded, background),
            timeouts=Timeouts(unreachable=3),
        )
        with jobs.Job(main, 2, server.environment if server else {}) as job:
            job.wait_for("saving")  # on a busy machine, the first saves may miss the short limit
            time.sleep(rng.uniform(0, 0.3 if server else 0.05))
            strike(job, rng)
            return survives(location, job)


def counted(results):
    return {
        "left an unfinished folder": sum(unfinished for _, unfinished in results),
        "lost": sum(not whole for whole, _ in results),
    }


def killing(server, count):
    def kill(job, rng):
        job.signal(signal.SIGKILL, rng.choice([[0], [1], [0, 1]]))
        job.finish()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: trial(server, seed, kill), range(count)))
    return counted(results)


def outages(server, count):
    def take_away(job, rng):
        with rng.choice([server.down, server.frozen])():
            job.announce("enough")
            jobs.values(job.finish())

    return counted([trial(server, seed, take_away) for seed in range(count)])
