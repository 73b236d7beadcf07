"""What a passing fault costs with `distctx.run`, and with `torchrun --max-restarts`."""

import functools
import statistics
import time
import weakref

import psutil
import torch

import distctx
from benchmarks import ranks
from benchmarks.end_to_end import launch
from benchmarks.overhead import mlp
from benchmarks.timing import against, verdict

STEPS, WIDTH, FAULTS = 40, 512, [16, 26, 36]


def recovery(run):
    """The median time from a fault until the next step has ended."""
    gaps = []
    for fault in run.times("fault"):
        resumed = min(
            at for name, step, at in run.events if name == "end" and at > fault and step % 10 == 1
        )
        gaps.append(resumed - fault)
    return statistics.median(gaps)


def left_by_restarts():
    me, models, held = psutil.Process(), [], []

    def train(ctx):
        model = mlp(64)
        engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
        models.append(weakref.ref(model))
        engine.backward(engine(torch.ones(64)).sum())
        engine.step()
        if len(models) in (2, 52):
            time.sleep(0.5)  # a joined thread stays listed for a moment
            held.append((me.num_threads(), me.num_fds(), sum(bool(each()) for each in models)))
        ctx.barrier()
        if len(models) < 52 and len(models) % 2 == ctx.rank:
            raise ConnectionError
        ctx.barrier()

    distctx.run(train, max_restarts=51)
    return [after - before for before, after in zip(*held, strict=True)]


def run():
    job = functools.partial(launch, "distctx", "torchrun", STEPS, WIDTH, save_every=10)
    unbroken, ours, theirs = job(), job(drops=FAULTS, in_process=True), job(drops=FAULTS)
    equal = ours.has_weights_of(unbroken)
    each_rank = ranks.run_bare(left_by_restarts, 2)
    left = [max(counts) for counts in zip(*each_rank, strict=True)]
    return [
        against("from a fault to the next step", recovery(ours), "torchrun", recovery(theirs), 0.1),
        {
            "measure": "weights, beside the unbroken run's",
            "distctx": "equal" if equal else "differ",
            "target": f"equal, {verdict(equal)}",
        },
        {
            "measure": "left by 50 restarts",
            "distctx": "{} threads, {} descriptors, {} models".format(*left),
            "target": f"none, {verdict(max(left) <= 0)}",
        },
    ]
