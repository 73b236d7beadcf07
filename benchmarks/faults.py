"""Each fault on rank 1 of 3, with no supervisor: how soon the rest know, and what."""

import contextlib
import os
import re
import socket
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import peers
from distctx import DistributedContext, Timeouts
from tests import faults, hosts, jobs

LIBRARIES = ("distctx", "torch", "Accelerate", "Fabric", "Ignite")
PATIENCE = 6
LIMIT = 3


def calls(reduce, barrier, wrap):
    return types.SimpleNamespace(reduce=reduce, barrier=barrier, wrap=wrap)


@contextlib.contextmanager
def library(name, limit):
    """`limit` names the timeout that is scaled down, if any. The peers have only one."""
    if name == "distctx":
        with DistributedContext.auto(timeouts=Timeouts(**({limit: LIMIT} if limit else {}))) as ctx:
            yield calls(ctx.all_reduce, ctx.barrier, ctx.wrap_ddp)
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=LIMIT if limit else 1800))
    if name == "Accelerate":
        made = peers.accelerator()
        yield calls(made.reduce, made.wait_for_everyone, made.prepare)
    elif name == "Fabric":
        made = peers.fabric()
        yield calls(made.all_reduce, made.barrier, made.setup_module)
    elif name == "Ignite":
        made = peers.ignite()
        yield calls(made.all_reduce, made.barrier, made.auto_model)
    else:
        yield calls(dist.all_reduce, dist.barrier, nn.parallel.DistributedDataParallel)


def instead(action):
    def fault(lib):
        jobs.announce("fault")
        action(lib)

    return fault


def die_with_workers(lib):
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
    next(batches)
    faults.die()


def drop_off(lib):
    hosts.unplug(os.environ["HOST"])
    faults.be_late()


# name: (what rank 1 does, whether the others are in backward, the design's seconds or its limit)
RUNNING = {
    "raises": (lambda lib: faults.raise_key_error(), True, 1),
    "is killed": (lambda lib: faults.die(), True, 2),
    "is killed, with loader workers": (die_with_workers, True, 2),
    "drops off the network": (drop_off, False, "unreachable"),
    "freezes": (lambda lib: faults.freeze(), False, "unresponsive"),
    "holds the GIL": (lambda lib: faults.hold_the_gil(), False, "unresponsive"),
    "is late": (lambda lib: faults.be_late(), False, "collective"),
    "calls another collective": (instead(lambda lib: lib.barrier()), False, 1),
    "passes another shape": (instead(lambda lib: lib.reduce(torch.ones(3))), False, 1),
    "leaves early": (instead(lambda lib: None), False, 1),
    "skips a backward pass": (instead(lambda lib: lib.reduce(torch.ones(2))), True, 3),
}
# name: (each process's rank and world size, the design's seconds or its limit)
STARTING = {
    "never starts": ([(0, 3), (2, 3)], "startup"),
    "starts twice": ([(0, 3), (1, 3), (1, 3)], 2),
    "has another world size": ([(0, 3), (1, 4), (2, 3)], 2),
    "(the port is taken)": ([(0, 3), (1, 3), (2, 3)], 2),
}


def train(name, limit, fault, in_backward):
    if "HOST" in os.environ:
        hosts.move_to(os.environ["HOST"])
    with library(name, limit) as lib:
        model = lib.wrap(nn.Linear(2, 2))
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
        time.sleep(0.3)  # the last heartbeat then tells where the rank is
        if os.environ["RANK"] == "1":
            fault(lib)
        elif in_backward:
            model(torch.ones(1, 2)).sum().backward()
        else:
            lib.reduce(torch.ones(2))


def start(name, limit):
    jobs.announce(f"up{os.getpid()}")
    jobs.wait_for("fault")
    with library(name, limit) as lib:
        lib.barrier()


def variables(rank, size):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}


def while_running(name, limit, fault, in_backward):
    ranks = [variables(rank, 3) for rank in range(3)]
    with contextlib.ExitStack() as stack:
        if fault is drop_off:
            two = stack.enter_context(hosts.two_hosts())
            for rank, own in enumerate(ranks):
                own.update(HOST=two[rank % 2], MASTER_ADDR=hosts.ADDRESSES[0])
                own.update(LOCAL_RANK=rank // 2, LOCAL_WORLD_SIZE=2 - rank % 2)
                own.update(GLOO_SOCKET_IFNAME="wire")
        job = stack.enter_context(jobs.Job(lambda: train(name, limit, fault, in_backward), ranks))
        return judge(job, but=[1])


def while_starting(name, limit, pairs):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        taken = {"MASTER_PORT": stranger.getsockname()[1]} if len(set(pairs)) == 3 else {}
        env = taken if {size for _, size in pairs} == {3} else {}
        with jobs.Job(lambda: start(name, limit), [variables(*pair) for pair in pairs], env) as job:
            jobs.until(lambda: len(list(job.dir.glob("event-up*"))) >= len(pairs))
            job.announce("fault")
            return judge(job, but=[])


def judge(job, but):
    struck = job.wait_for("fault")
    try:
        outcomes = job.finish(but, deadline=PATIENCE)
    except TimeoutError:
        return "hangs"
    survivors = [each for index, each in enumerate(outcomes) if index not in but]
    if any(each.status == 0 for each in survivors):
        return "no error"
    if any(each.at is None for each in survivors):
        return "crashes"
    texts = [str(each.error) for each in survivors]
    clues = {"rank": r"rank 1\b(?! of)", "line": r'faults\.py(:|", line )\d+', "port": r"port \d+ "}
    told = [clue for clue, found in clues.items() if all(re.search(found, t) for t in texts)]
    return f"{max(each.at for each in survivors) - struck:.2f} s, {' and '.join(told) or 'no name'}"


def row(kind, design, measure, *arguments):
    limit = design if isinstance(design, str) else None
    cells = {name: measure(name, limit, *arguments) for name in LIBRARIES}
    return {"rank 1": kind, "target": f"`{limit}`" if limit else f"{design} s", **cells}


def run():
    running = [row(k, design, while_running, *how) for k, (*how, design) in RUNNING.items()]
    return running + [
        row(k, design, while_starting, pairs) for k, (pairs, design) in STARTING.items()
    ]
