"""Seeded random faults, which must all be named, and healthy jobs, which must all finish."""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

from distctx import CollectiveMismatch, CollectiveTimeout, DistributedContext, RankFailure, Timeouts
from tests import faults, jobs

# Those that wait out a limit are drawn less often.
KINDS = {
    "raise": 6,
    "kill": 4,
    "kill at any time": 6,
    "branch": 4,
    "leave": 4,
    "freeze": 1,
    "late": 1,
}
LIMIT = 4


class Leave(Exception):
    pass


def work(ctx, steps, moment):
    """Calls `moment()` between every two things that a training loop does."""
    moment()
    model = ctx.wrap_ddp(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    half = ctx.split(ctx.rank % 2)
    for step in steps:
        moment()
        model(torch.randn(3, 4)).sum().backward()
        moment()
        ctx.all_reduce({"step": step, "large": torch.ones(999)})
        moment()
        half.all_gather(step)
        ctx.from_leader(time.sleep, 0.002)
        dist.all_reduce(torch.ones(1))
        ctx.barrier()


def faulty(ctx, kind, culprit, when, delay):
    moments = itertools.count()

    def leave():
        raise Leave

    fault = {
        "raise": faults.raise_key_error,
        "kill": faults.die,
        "kill at any time": threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start,
        "branch": lambda: ctx.any(True),
        "leave": leave,
        "freeze": faults.freeze,
        "late": faults.be_late,
    }[kind]
    limits = {"freeze": {"unresponsive": LIMIT}, "late": {"collective": LIMIT}}.get(kind, {})
    with DistributedContext.auto(timeouts=Timeouts(**limits)), contextlib.suppress(Leave):
        work(
            ctx, itertools.count(), lambda: (ctx.rank, next(moments)) == (culprit, when) and fault()
        )


def names(error, kind, culprit):
    if kind in ("branch", "leave"):
        call = "any()" if kind == "branch" else "leaving the block"
        rows = [row for row in str(error).splitlines() if call in row and row.startswith("  ")]
        return isinstance(error, CollectiveMismatch) and f"  rank {culprit} (" in "".join(rows)
    if kind == "late":
        return isinstance(error, CollectiveTimeout) and error.missing == [culprit]
    return isinstance(error, RankFailure) and error.rank == culprit


def fault_trial(seed):
    rng = random.Random(seed)
    (kind,), size = rng.choices(list(KINDS), list(KINDS.values())), rng.randint(2, 6)
    plan = (kind, rng.randrange(size), rng.randrange(10), rng.uniform(0, 0.05))
    culprit = plan[1]
    try:
        outcomes = jobs.outcomes_of(jobs.in_block(lambda c: faulty(c, *plan)), size, but=[culprit])
    except TimeoutError as error:
        print(seed, plan, error, file=sys.stderr)
        return "hangs"
    wrong = [
        o for rank, o in enumerate(outcomes) if rank != culprit and not names(o.error, *plan[:2])
    ]
    if wrong:
        print(seed, size, plan, wrong[0].trace, wrong[0].output, file=sys.stderr)
    return "wrong culprits" if wrong else "right"


def healthy_trial(seed):
    def rank(ctx):
        rng = random.Random(seed * 100 + ctx.rank)
        work(ctx, range(3), lambda: time.sleep(rng.choice([0] * 12 + [0.05, 0.3])))

    outcomes = jobs.outcomes_of(jobs.in_block(rank), random.Random(seed).randint(2, 6))
    alarmed = [each for each in outcomes if each.status or each.output]
    if alarmed:
        print(seed, alarmed[0], file=sys.stderr)
    return "false alarms" if alarmed else "right"


def run(faulty_jobs=300, healthy_jobs=100, at_once=4):
    with ThreadPoolExecutor(at_once) as pool, contextlib.ExitStack() as load:
        counts = collections.Counter(pool.map(fault_trial, range(faulty_jobs)))
        for _ in range(os.cpu_count()):
            load.enter_context(jobs.Command(sys.executable, "-c", "while True: pass"))
        counts.update(pool.map(healthy_trial, range(healthy_jobs)))
    return {
        "faulty jobs": faulty_jobs,
        "hangs": counts["hangs"],
        "wrong culprits": counts["wrong culprits"],
        "healthy jobs under load": healthy_jobs,
        "false alarms": counts["false alarms"],
    }
