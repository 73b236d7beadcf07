"""Whether a slow rank is named and no even one is, and how soon `distctx status` answers."""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import ranks
from benchmarks.timing import busy_cores, verdict

STEPS, SECONDS = 120, 0.01


def compute(seconds):
    """By processor time, since a virtual machine's cores can differ in speed by more than 20%."""
    square, end = torch.ones(64, 64), time.thread_time() + seconds
    while time.thread_time() < end:
        square @ square


def train(ctx, slow_rank):
    model = ctx.wrap_ddp(torch.nn.Linear(8, 1))
    for _ in range(STEPS):
        compute(SECONDS * (1.2 if ctx.rank == slow_rank else 1))
        model(torch.ones(8)).backward()


def warnings_of(slow_rank):
    with ranks.start(lambda ctx: train(ctx, slow_rank), 2) as job:
        job.values()
        return [line for line in job.output(0).splitlines() if "is a straggler" in line]


def status_seconds(size, frozen):
    def rank(ctx):
        ctx.barrier()
        if ctx.is_leader:
            ranks.Events().mark("up")
        time.sleep(600) if ctx.rank == size - 1 else ctx.barrier()

    samples = []
    with ranks.start(rank, size) as job:
        job.events.wait_for("up")
        if frozen:
            os.kill(job.processes[-1].pid, signal.SIGSTOP)
        for _ in range(5):
            start = time.perf_counter()
            output = ranks.run_python("-m", "distctx", "status", job.processes[0].pid)
            samples.append(time.perf_counter() - start)
            assert ("does not answer" in output) == frozen, output
    return statistics.median(samples)


def run():
    found = {seed: warnings_of(seed % 2) for seed in range(20)}
    named = sum(len(each) == 1 and f"rank {seed % 2} " in each[0] for seed, each in found.items())
    with busy_cores(), ThreadPoolExecutor(2) as pool:
        blamed = sum(map(bool, pool.map(warnings_of, [None] * 100)))
    rows = [
        ("a rank with 20% more work is named", f"{named} of 20", f"19, {verdict(named >= 19)}"),
        ("an even job on busy cores names one", f"{blamed} of 100", f"0, {verdict(not blamed)}"),
    ]
    for what, size, frozen in (
        ("1 rank", 1, False),
        ("4 ranks", 4, False),
        ("4, one frozen", 4, True),
    ):
        seconds = status_seconds(size, frozen)
        rows.append(
            (f"`distctx status`, {what}", f"{seconds:.2f} s", f"1 s, {verdict(seconds < 1)}")
        )
    return [dict(zip(("measure", "result", "target"), row, strict=True)) for row in rows]
