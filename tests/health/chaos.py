"""Seeded random faults, which must all be named, and healthy jobs, which must all finish."""

import contextlib
import itertools
import os
import random
import re
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

from distctx import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistributedContext,
    RankFailure,
    Timeouts,
    TorchBackend,
)
from tests import faults, jobs
from tests.gpu import pretend

# Those that wait out a limit are drawn less often.
KINDS = {
    "raise": 6,
    "kill": 4,
    "kill at any time": 6,
    "branch": 4,
    "leave": 4,
    "freeze": 1,
    "late": 1,
    "nested block": 2,
    "syntax error": 2,
    "raise, with no stderr": 1,
    "raise, and abort blocks": 1,
    "Ctrl-C after asyncio": 1,
    "late on the card": 1,
}
LIMITS = {
    "freeze": {"unresponsive": 4},
    "late": {"collective": 4},
    "late on the card": {"collective": 4},
}
MISMATCHED_CALLS = {"branch": "any()", "leave": "a nested one", "nested block": "a nested one"}


class Leave(Exception):
    pass


class AbortBlocks(TorchBackend):
    def abort(self):
        time.sleep(600)


def press_ctrl_c_in_a_deadlock():
    faults.run_an_event_loop()
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    dist.recv(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())


def wait_on_the_card(ctx, culprit):
    if ctx.rank == culprit:
        faults.be_late()
    pretend.queue.hang_at_next_collective()
    total = torch.ones(1, device=ctx.device)
    dist.all_reduce(total)
    total.item()


def work(ctx, steps, moment):
    """Calls `moment()` between every two things that a training loop does."""
    moment()
    model = ctx.wrap_ddp(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    half = ctx.split(ctx.rank % 2)
    for step in steps:
        moment()
        model(torch.randn(3, 4, device=ctx.device)).sum().backward()
        moment()
        ctx.all_reduce({"step": step, "large": torch.ones(999)})
        moment()
        half.all_gather(step)
        ctx.from_leader(time.sleep, 0.002)
        dist.all_reduce(torch.ones(1, device=ctx.device))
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
        "nested block": lambda: DistributedContext.auto().open().close(),
        "syntax error": lambda: compile("1 +", "config.py", "exec"),
        "raise, with no stderr": faults.raise_key_error,
        "raise, and abort blocks": faults.raise_key_error,
        "Ctrl-C after asyncio": press_ctrl_c_in_a_deadlock,
        "late on the card": None,
    }[kind]

    def moment():
        if (ctx.rank, next(moments)) == (culprit, when):
            fault()

    if kind == "raise, with no stderr":
        faults.spoil_stderr(faults.SPOILED_STDERR[(when + ctx.rank) % 2])
    limits = Timeouts(**LIMITS[kind]) if kind in LIMITS else None
    with DistributedContext.auto(timeouts=limits), contextlib.suppress(Leave):
        if kind == "late on the card":
            wait_on_the_card(ctx, culprit)
        work(ctx, itertools.count(), moment)


def job_with(kind, *plan):
    def main():
        options = {}
        if kind == "late on the card":
            pretend.install()
            options = {"device": "card:0"}
        if kind == "raise, and abort blocks":
            options = {"backend": AbortBlocks(), "timeouts": Timeouts(grace=2)}
        jobs.in_block(lambda ctx: faulty(ctx, kind, *plan), **options)()

    return main


def names(outcome, kind, culprit):
    error = outcome.error
    if kind == "raise, and abort blocks":  # the process is ended, so the report is printed
        return outcome.status == 1 and f"RankFailure: rank {culprit} (" in outcome.output
    if call := MISMATCHED_CALLS.get(kind):
        rows = [row for row in str(error).splitlines() if call in row and row.startswith("  ")]
        return isinstance(error, CollectiveMismatch) and f"  rank {culprit} (" in "".join(rows)
    if kind.startswith("late"):
        return isinstance(error, CollectiveTimeout) and error.missing == [culprit]
    if kind == "syntax error" and "raised SyntaxError" not in str(error):
        return False
    return isinstance(error, RankFailure) and error.rank == culprit


def fault_trial(seed):
    rng = random.Random(seed)
    (kind,), size = rng.choices(list(KINDS), list(KINDS.values())), rng.randint(2, 6)
    plan = (kind, rng.randrange(size), rng.randrange(10), rng.uniform(0, 0.05))
    culprit = plan[1]
    try:
        outcomes = jobs.outcomes_of(job_with(*plan), size, but=[culprit])
    except TimeoutError as error:
        print(seed, plan, error, file=sys.stderr)
        return "hangs"
    wrong = [o for rank, o in enumerate(outcomes) if rank != culprit and not names(o, *plan[:2])]
    if wrong:
        print(seed, size, plan, wrong[0].trace, wrong[0].output, file=sys.stderr)
    return "wrong culprits" if wrong else "right"


def healthy_trial(seed):
    def rank(ctx):
        rng = random.Random(seed * 100 + ctx.rank)
        if seed % 4 == 0:
            faults.run_an_event_loop()
        work(ctx, range(3), lambda: time.sleep(rng.choice([0] * 12 + [0.05, 0.3])))

    def main():
        on_a_card = seed % 10 == 1 and pretend.AVAILABLE
        if on_a_card:
            pretend.install()
        jobs.in_block(rank, device="card:0" if on_a_card else None)()

    outcomes = jobs.outcomes_of(main, random.Random(seed).randint(2, 6))
    # torch's DDP remarks that it has no timer for the pretend device.
    alarmed = [o for o in outcomes if o.status or re.sub(r".*Time stats are .*\n", "", o.output)]
    if alarmed:
        print(seed, alarmed[0], file=sys.stderr)
    return "false alarms" if alarmed else "right"
