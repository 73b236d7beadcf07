"""What the context costs a job that is healthy."""

import os
import socket
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import ranks
from benchmarks.timing import across_jobs, against, medians, verdict
from distctx import DistributedContext

COLLECTIVES, IDLE_SECONDS = 1_000_000, 60


def mlp(width=512):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.ReLU())))


def stepper(model, batch=256):
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(batch, 512)

    def step():
        model(inputs).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def store_is_up():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0


def timed_block(ours, size):
    events = ranks.Events()
    events.mark(f"up{os.environ['RANK']}")
    for rank in range(size):
        events.wait_for(f"up{rank}")
    start = time.perf_counter()
    if ours:
        DistributedContext.auto().open().close()
    else:
        while os.environ["RANK"] != "0" and not store_is_up():
            time.sleep(0.001)  # or torch would back off for up to a second
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    return time.perf_counter() - start


def entering(size):
    samples = {True: [], False: []}
    for ours in [True, False] * 15:
        times = ranks.run_bare(lambda ours=ours: timed_block(ours, size), size)
        samples[ours].append(max(times))
    ours, raw = statistics.median(samples[True]), statistics.median(samples[False])
    return against(f"entering and leaving, {size} ranks", ours, "raw torch", raw, 2)


def ddp_step(ctx):
    steps = {"ours": stepper(ctx.wrap_ddp(mlp()))}
    steps["theirs"] = stepper(nn.parallel.DistributedDataParallel(mlp()))
    return medians(steps, 50, 1)


def idle(ctx):
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    share = ctx.all_reduce((time.process_time() - before) / IDLE_SECONDS, "max")
    target = f"0.5%, {verdict(share < 0.005)}"
    return {"measure": "idle rank, 4 ranks", "distctx": f"{share:.2%} of a core", "target": target}


def memory(ctx):
    sizes = []
    for count in (20_000, COLLECTIVES):
        for step in range(count // 2):
            ctx.all_reduce({"loss": 0.5})
            ctx.all_gather(step)
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    growth = ctx.all_reduce(sizes[1] - sizes[0], "max")
    return {
        "measure": f"memory over {COLLECTIVES:,} collectives",
        "distctx": f"{growth:+.1f} MiB",
        "target": f"flat, {verdict(growth < 2)}",
    }


def run():
    step = across_jobs("DDP step", "raw DDP", lambda: ranks.run(ddp_step, 2)[0], 1.03)
    rows = [entering(2), entering(4), step, ranks.run(idle, 4)[0]]
    return [*rows, ranks.run(memory, 2)[0]]
