"""Random deaths of ranks under `distctx run`, in a shell, Slurm and both MPIs."""

import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.supervision import deaths

EACH_JOB, STEPS = 25, 60


def row(case):
    """A hang, a failed job or a process that is left ends the run."""
    seed, launcher, backend, folder, unbroken = case
    plan = deaths.draw(seed, EACH_JOB)
    weights, restarts = deaths.train(folder / str(seed), plan, STEPS, backend, launcher)
    is_equal = all(torch.equal(weights[name], each) for name, each in unbroken.items())
    return {
        "started by": launcher,
        "backend": backend,
        "deaths": len(plan),
        "restarts": restarts,
        "weights": "equal" if is_equal else "**differ**",
    }


def run():
    """Run it as `.ci/slurm DIR python -m benchmarks deaths`, which starts a cluster."""
    os.environ["SLURM_CONF"] = os.environ["DISTCTX_TEST_SLURM_CONF"]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(6) as pool:
        folder = Path(name)
        unbroken = {b: deaths.train(folder / b, [], STEPS, b)[0] for b in deaths.PRELOADS}
        pairs = enumerate(itertools.product(deaths.LAUNCHERS, deaths.PRELOADS))
        return list(pool.map(row, [(i, *pair, folder, unbroken[pair[1]]) for i, pair in pairs]))
