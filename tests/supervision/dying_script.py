"""Trains for some steps, and in each attempt has one rank die as the first argument says."""

import ctypes
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import distctx
from distctx.checkpoint.checkpoints import Checkpoints
from distctx.checkpoint.save import Save
from distctx.runtime.connector import Connector

DEATHS, STEPS = json.loads(sys.argv[1]), int(sys.argv[2])
ATTEMPT = int(os.environ["DISTCTX_RESTART_COUNT"])
WAYS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "worker": lambda: list(torch.utils.data.DataLoader([0], num_workers=2, collate_fn=die)),
}


def die(samples):
    with open("pids", "a") as pids:
        pids.write(f"{os.getpid()}\n")
    WAYS["kill"]()


def wait_for_the_test(step):
    if ctx.is_leader:
        Path("next").write_text("1")
        os.rename("next", f"event-step-{step}")
    while not os.path.exists(f"event-go-{step}"):
        time.sleep(0.002)


def reach(place):
    if len(DEATHS) > ATTEMPT and DEATHS[ATTEMPT][:2] == [int(os.environ["RANK"]), place]:
        WAYS[DEATHS[ATTEMPT][2]]()


def reach_within(owner, method, place):
    original = getattr(owner, method)
    setattr(owner, method, lambda *args: (original(*args), reach(place))[0])


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open("pids", "a") as pids:
    pids.write(f"{os.getpid()} {os.getppid()}\n")
reach_within(Connector, "default_group", "entering")
reach_within(Checkpoints, "_fit", "restoring")
reach_within(Save, "write", "saving")
reach("starting")

with distctx.DistributedContext.auto() as ctx:
    ctx.seed(0, per_rank=True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    data = torch.randn(4 * STEPS, 4, generator=torch.Generator().manual_seed(0))
    loader = ctx.loader(data, train=True, batch_size=2)
    checkpoints = ctx.checkpoints("run", {"engine": engine, "loader": loader}, keep=1)
    first = checkpoints.restore() or 0
    reach("restoring")  # if there was nothing to restore
    for _ in loader.epochs(1):
        for x in loader:
            if "WAIT_AT_EACH_STEP" in os.environ:
                wait_for_the_test(engine.updates)
            engine.backward(engine(x).square().mean())
            if engine.updates == first + 1:
                reach("training")
            engine.step()
            if engine.updates <= first + 2:
                checkpoints.save(engine.updates, background=ATTEMPT % 2)
                checkpoints.wait()
                reach("saving")  # if this rank had nothing to write
    ctx.save(engine.full_state_dict(), "model.pt")
