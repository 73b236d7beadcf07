"""Trains a small model, notes each update, and has rank 1 killed in each of the first attempts."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import distctx

FOLDER, KILLS = Path(sys.argv[1]), int(sys.argv[2])


def note(event):
    with (FOLDER / "events").open("a") as file:
        file.write(json.dumps([event, time.monotonic()]) + "\n")


with distctx.DistributedContext.auto() as ctx:
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    checkpoints = ctx.checkpoints(FOLDER / "run", {"engine": engine})
    checkpoints.restore()
    engine.backward(engine(torch.ones(8, 512)).square().mean())
    engine.step()
    ctx.from_leader(note, "update")
    checkpoints.save(engine.updates)
    if ctx.rank == 1 and engine.updates <= KILLS:
        note("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    ctx.barrier()
