"""Each fault on rank 1 of 3, with no supervisor: how soon the rest know, and what."""

import os
import re
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import peers
from distctx import DistributedContext, Timeouts
from tests import faults, jobs

PATIENCE = 6
LIMIT = 3


def library(name, limit):
    """A namespace of `reduce`, `barrier` and `wrap`."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=limit))
    if name == "Accelerate":
        made = peers.accelerator()
        calls = (made.reduce, made.wait_for_everyone, made.prepare)
    elif name == "Fabric":
        made = peers.fabric()
        calls = (made.all_reduce, made.barrier, made.setup_module)
    elif name == "Ignite":
        made = peers.ignite()
        calls = (made.all_reduce, made.barrier, made.auto_model)
    else:
        calls = (dist.all_reduce, dist.barrier, nn.parallel.DistributedDataParallel)
    return namespace(*calls)


def namespace(reduce, barrier, wrap):
    return types.SimpleNamespace(reduce=reduce, barrier=barrier, wrap=wrap)


def instead(action):
    def fault(lib):
        jobs.announce("fault")
        action(lib)

    return fault


# name: (what rank 1 does, whether the others are in backward, the design's seconds)
FAULTS = {
    "raises": (lambda lib: faults.raise_key_error(), True, 1),
    "is killed": (lambda lib: faults.die(), True, 2),
    "freezes": (lambda lib: faults.freeze(), False, LIMIT),
    "is late": (lambda lib: faults.be_late(), False, LIMIT),
    "calls another collective": (instead(lambda lib: lib.barrier()), False, 1),
    "passes another shape": (instead(lambda lib: lib.reduce(torch.ones(3))), False, 1),
    "leaves early": (instead(lambda lib: None), False, 1),
    "skips a backward pass": (instead(lambda lib: lib.reduce(torch.ones(2))), True, 3),
}


def script(lib, fault, in_backward):
    model = lib.wrap(nn.Linear(2, 2))
    for _ in range(3):
        model(torch.ones(1, 2)).sum().backward()
    time.sleep(0.3)  # the last heartbeat then tells where the rank is
    if os.environ["RANK"] == "1":
        return fault(lib)
    return model(torch.ones(1, 2)).sum().backward() if in_backward else lib.reduce(torch.ones(2))


def main(name, kind):
    fault, in_backward, _ = FAULTS[kind]
    limit = LIMIT if kind in ("freezes", "is late") else 1800
    if name != "distctx":
        script(library(name, limit), fault, in_backward)
        return
    limits = Timeouts(unresponsive=limit) if kind == "freezes" else Timeouts(collective=limit)
    with DistributedContext.auto(timeouts=limits) as ctx:
        script(namespace(ctx.all_reduce, ctx.barrier, ctx.wrap_ddp), fault, in_backward)


def measure(name, kind):
    ranks = [{"RANK": r, "LOCAL_RANK": r, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3} for r in range(3)]
    with jobs.Job(lambda: main(name, kind), ranks) as job:
        struck = job.wait_for("fault")
        try:
            survivors = job.finish(but=[1], deadline=PATIENCE)[::2]
        except TimeoutError:
            return "hangs"
    if any(each.status == 0 for each in survivors):
        return "no error"
    if any(each.at is None for each in survivors):
        return "crashes"
    texts = [str(each.error) for each in survivors]
    names_rank = all(re.search(r"rank 1\b", text) for text in texts)
    names_line = all(re.search(r'faults\.py(:|", line )\d+', text) for text in texts)
    told = "rank and line" if names_rank and names_line else "rank" if names_rank else "no name"
    return f"{max(each.at for each in survivors) - struck:.2f} s, {told}"


def run():
    libraries = ("distctx", "torch", "Accelerate", "Fabric", "Ignite")
    return [
        {
            "rank 1": kind,
            "design": f"{seconds} s",
            **{name: measure(name, kind) for name in libraries},
        }
        for kind, (_, _, seconds) in FAULTS.items()
    ]
