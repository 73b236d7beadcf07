"""Kill a job at random moments of its saves, and see what restores."""

import itertools
import random
import signal
import tempfile
import time
from pathlib import Path

import torch

from distctx.testing import fake_context
from distctx.training.deferred import Deferred
from tests import jobs

SIZE = 500_000


def keep_saving(ctx, folder, sharded):
    state = {}
    checkpoints = ctx.checkpoints(folder, {"state": state}, keep=1)
    for step in itertools.count(1):
        weights = torch.full((SIZE,), float(step))
        state["weights"] = Deferred((SIZE,), torch.float32, weights.clone) if sharded else weights
        checkpoints.save(step)
        if ctx.is_leader:
            (folder / f"finished-{step}").touch()
            jobs.announce("saving")


def trial(rng):
    sharded = rng.random() < 0.5
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with jobs.Job(jobs.in_block(lambda ctx: keep_saving(ctx, folder, sharded)), 2) as job:
            job.wait_for("saving")
            time.sleep(rng.uniform(0, 0.08))
            job.signal(signal.SIGKILL, rng.choice([[0], [1], [0, 1]]))
            job.finish()
        finished = max(int(path.name.split("-")[1]) for path in folder.glob("finished-*"))
        state = {}
        step = fake_context(0, 2).checkpoints(folder, {"state": state}).restore()
        whole = step is not None and step >= finished and bool((state["weights"] == step).all())
        return whole, any(folder.glob(".*.unfinished"))


def run(count=200):
    rng = random.Random(0)
    trials = [trial(rng) for _ in range(count)]
    return {
        "kills": count,
        "left a partial directory": sum(partial for _, partial in trials),
        "lost": sum(not whole for whole, _ in trials),
    }
