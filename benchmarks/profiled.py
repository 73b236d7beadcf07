"""Jobs that train under `torch.profiler`, and go on after it. Each must exit cleanly."""

import functools
import tempfile

from benchmarks.timing import verdict
from tests import jobs, training
from tests.adapters.test_tracing import profiled

JOBS = 50


def row(name, kind):
    clean = 0
    for _ in range(JOBS):
        with tempfile.TemporaryDirectory() as folder:
            rank = functools.partial(profiled, folder=folder)
            outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2)
        clean += all(outcome.status == 0 for outcome in outcomes)
    return {"backend": name, "jobs": JOBS, "clean exits": clean, "target": verdict(clean == JOBS)}


def run():
    return [row(*each) for each in (("DDP", "ddp"), ("ZeRO-3", 3), ("FSDP", "fsdp"))]
