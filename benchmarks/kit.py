"""How fast a simulated test is, and that it leaks nothing."""

import time

import psutil
import torch
import torch.distributed as dist

from benchmarks.timing import medians, verdict
from distctx.supervision.local import reserved_port
from distctx.testing import simulate


def simulated(size):
    assert simulate(lambda ctx: ctx.all_reduce(torch.ones(1)).item(), size) == [size] * size


def spawned(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=4)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def run():
    warm = medians({"simulate": lambda: simulated(4)}, 30, 1)["simulate"]
    start = time.perf_counter()
    with reserved_port() as port:
        torch.multiprocessing.spawn(spawned, (port,), nprocs=4)
    spawn = time.perf_counter() - start
    large = medians({"simulate": lambda: simulated(64)}, 3, 1)["simulate"]
    me = psutil.Process()
    threads, descriptors = me.num_threads(), me.num_fds()
    for _ in range(500):
        simulated(4)
    time.sleep(0.1)  # a joined thread stays listed for a moment
    threads, descriptors = me.num_threads() - threads, me.num_fds() - descriptors
    rows = [
        ("4 simulated ranks", f"{warm * 1e3:.0f} ms", f"100 ms, {verdict(warm < 0.1)}"),
        (
            "`torch.multiprocessing.spawn`, 4 ranks",
            f"{spawn:.1f} s, {spawn / warm:.0f} times as long",
            f"150 times, {verdict(spawn / warm >= 150)}",
        ),
        ("64 simulated ranks", f"{large:.2f} s", ""),
        (
            "left by 500 runs",
            f"{threads} threads, {descriptors} descriptors",
            f"none, {verdict(threads <= 0 and descriptors <= 0)}",
        ),
    ]
    return [dict(zip(("measure", "result", "target"), row, strict=True)) for row in rows]
