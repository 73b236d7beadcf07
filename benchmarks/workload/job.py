"""What both scripts share: the model, the data, the faults and the record of steps."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

SETTINGS = json.loads(sys.argv[1])
FOLDER, STEPS, WIDTH = Path(SETTINGS["folder"]), SETTINGS["steps"], SETTINGS["width"]
BATCH, SAVE_EVERY = 256, SETTINGS["save_every"]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    return model, torch.optim.AdamW(model.parameters())


class Samples(torch.utils.data.Dataset):
    """One epoch of `STEPS` batches for each rank."""

    def __init__(self):
        self.rows = torch.randn(1021, WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return STEPS * BATCH * SIZE

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]


def loss_of(model, batch):
    return (model(batch) - batch).pow(2).mean()


def note(event, step):
    with (FOLDER / "events").open("a") as file:
        file.write(json.dumps([event, step, time.monotonic()]) + "\n")


def begin(step):
    """Rank 1 loses its connection to the data store or is killed, once at each chosen step."""
    mark = FOLDER / f"fault-{step}"
    if RANK == 1 and step in SETTINGS["drops"] + SETTINGS["kills"] and not mark.exists():
        mark.touch()
        note("fault", step)
        if step in SETTINGS["kills"]:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionResetError("the data store hung up")
    if RANK == 0:
        note("begin", step)


def end(step):
    if RANK == 0:
        note("end", step)


def keep(model):
    if RANK == 0:
        torch.save(model.state_dict(), FOLDER / "weights.pt")
