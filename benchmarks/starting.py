"""`distctx run` beside torchrun: the start and a restart. And what saving by `due()` costs."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import ranks
from benchmarks.timing import against, verdict

KILLS, RUNS, SECONDS = 3, 3, 60


def launch(launcher):
    """Seconds from the command to the first update, and from each kill to the next update."""
    with tempfile.TemporaryDirectory() as folder:
        script = (f"--max-restarts={KILLS}", "-m", "benchmarks.workload.with_kills", folder, KILLS)
        began = time.monotonic()
        ranks.run_launcher(launcher, *script)
        events = map(json.loads, Path(folder, "events").read_text().splitlines())
    times = [began, *(at for _, at in events)]
    return [update - before for before, update in zip(times[::2], times[1::2], strict=True)]


def blocked_share(ctx, folder):
    """The share of the time that goes to `due` and `save`, and the number of saves."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    checkpoints = ctx.checkpoints(folder, {"engine": engine})
    blocked, saves, began = 0.0, 0, time.monotonic()
    while ctx.all(time.monotonic() - began < SECONDS):  # which also brings the ranks together
        before = time.monotonic()
        if checkpoints.due():
            checkpoints.save(engine.updates, background=True)
            saves += 1
        blocked += time.monotonic() - before
        engine.backward(engine(torch.ones(256, 1024)).square().mean())
        engine.step()
    return blocked / (time.monotonic() - began), saves


def run():
    runs = [{name: launch(name) for name in ("distctx run", "torchrun")} for _ in range(RUNS)]
    starts, restarts = (
        [statistics.median(gap for run in runs for gap in run[name][part]) for name in runs[0]]
        for part in (slice(1), slice(1, None))
    )
    with tempfile.TemporaryDirectory() as folder:
        share, saves = ranks.run(lambda ctx: blocked_share(ctx, folder), 2)[0]
    return [
        against("from the command to the first update", starts[0], "torchrun", starts[1], 0.7),
        against("from a kill to the next update", restarts[0], "torchrun", restarts[1], 0.1),
        {
            "measure": "training that `due()` and background saves block",
            "distctx": f"{share:.2%}, with {saves} saves in {SECONDS} s",
            "target": f"1%, {verdict(share <= 0.01)}",
        },
    ]
