"""Checked collectives beside the unchecked ones of raw torch, Accelerate, Fabric and Ignite."""

import torch
import torch.distributed as dist

from benchmarks import peers, ranks
from benchmarks.timing import medians, verdict


def cases(ctx):
    """(operation, target speed-up, calls in a row, contenders)"""
    from accelerate.utils import broadcast_object_list, gather_object

    accelerator, fabric, ignite = peers.accelerator(), peers.fabric(), peers.ignite()
    small = {"step": 12, "loss": 0.25, "name": "validation"}
    large = {"step": 12, "weights": [torch.ones(2**20) for _ in range(4)]}
    metrics = {f"metric{index}": torch.tensor(float(index)) for index in range(16)}
    one, big = torch.zeros(()), torch.zeros(2**22)

    def by_hand():
        stacked = torch.stack(list(metrics.values()))
        dist.all_reduce(stacked)
        return dict(zip(metrics, stacked / ctx.world_size, strict=True))

    def broadcasts(value):
        value = value if ctx.is_leader else None
        return {
            "distctx": lambda: ctx.broadcast(value),
            "torch": lambda: dist.broadcast_object_list([value]),
            "Accelerate": lambda: broadcast_object_list([value]),
            "Fabric": lambda: fabric.broadcast(value),
        }

    gathers = {
        "distctx": lambda: ctx.all_gather(small),
        "torch": lambda: dist.all_gather_object([None] * ctx.world_size, small),
        "Accelerate": lambda: gather_object([small]),
        "Ignite": lambda: ignite.all_gather(small),
    }
    means = {
        "distctx": lambda: ctx.all_reduce(metrics, "mean"),
        "Accelerate": lambda: accelerator.reduce(metrics, "mean"),
        "Fabric": lambda: fabric.all_reduce(metrics),
    }
    barriers = {
        "distctx": ctx.barrier,
        "torch": dist.barrier,
        "Accelerate": accelerator.wait_for_everyone,
        "Fabric": fabric.barrier,
        "Ignite": ignite.barrier,
    }
    numbers = {
        "distctx": lambda: ctx.all_reduce(one),
        "torch": lambda: dist.all_reduce(one),
        "Accelerate": lambda: accelerator.reduce(one),
        "Fabric": lambda: fabric.all_reduce(one),
        "Ignite": lambda: ignite.all_reduce(one),
    }
    in_place = {
        "distctx": lambda: ctx.all_reduce(big, inplace=True),
        "torch": lambda: dist.all_reduce(big),
    }
    return [
        ("all_gather, small object", 4, 10, gathers),
        ("broadcast, small object", 2, 20, broadcasts(small)),
        ("broadcast, 16 MiB object", 2, 1, broadcasts(large)),
        ("16 metrics", 8, 4, means),
        ("16 metrics, stacked by hand", 1.5, 30, {"distctx": means["distctx"], "torch": by_hand}),
        ("barrier", 1, 20, barriers),
        ("all_reduce, one number", 1, 20, numbers),
        ("all_reduce, 16 MiB in place", 1 / 1.1, 2, in_place),
    ]


def rank(ctx):
    rows = []
    for operation, target, calls, contenders in cases(ctx):
        # A sender may finish early, so the slowest rank's time counts.
        times = ctx.all_reduce(medians(contenders, 21, calls, dist.barrier), "max")
        speedup = min(time for name, time in times.items() if name != "distctx") / times["distctx"]
        row = {"operation": operation, "ranks": ctx.world_size, "speed-up": f"{speedup:.2f}"}
        row["target"] = f"{target:.2g}, {verdict(speedup >= target)}"
        rows.append({**row, **{name: f"{time * 1e6:.0f}" for name, time in times.items()}})
    return rows


def run():
    return [row for size in (2, 4) for row in ranks.run(rank, size)[0]]
