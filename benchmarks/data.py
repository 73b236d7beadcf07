"""Saving, loading batches, and resuming late in a long epoch."""

import itertools
import os
import resource
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.timing import against, medians, verdict
from distctx.testing import fake_context
from tests import jobs


def saving(ctx):
    model, steps = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))), itertools.count()
    with tempfile.TemporaryDirectory() as name:
        checkpoints = ctx.checkpoints(name, {"model": model}, keep=1)

        def plain():
            with open(Path(name, "plain.pt"), "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())

        contenders = {
            "checkpoints.save": lambda: checkpoints.save(next(steps)),
            "ctx.save": lambda: ctx.save(model.state_dict(), Path(name, "ours.pt")),
            "plain": plain,
        }
        times = medians(contenders, 15, 1)
    plain_time = times.pop("plain")
    return [
        against(f"{k}, 128 MiB", v, "torch.save, fsync", plain_time, 1.1) for k, v in times.items()
    ]


def loading(ctx):
    data = TensorDataset(torch.randn(20_000, 64), torch.arange(20_000))
    ours = ctx.loader(data, train=True, batch_size=32)
    plain = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
    times = medians(
        {"ours": lambda: sum(1 for _ in ours), "plain": lambda: sum(1 for _ in plain)}, 21, 1
    )
    return against("an epoch of 625 batches", times["ours"], "DataLoader", times["plain"], 1.03)


class Counted:
    def __init__(self, length):
        self.length, self.loaded = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded += 1
        return index


def resuming(length):
    data = Counted(length)
    loader = fake_context(1, 2).loader(data, train=True, batch_size=50)
    done = length * 9 // 10
    loader.load_state_dict({**loader.state_dict(), "samples": done, "batches": done // 100})
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    next(iter(loader))
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "measure": f"first batch, 90% into {length:,} samples",
        "distctx": f"{took * 1e3:.0f} ms, {(peak - before) / 1024:.0f} MiB",
        "target": f"no skipped sample loaded, {verdict(data.loaded == 50)}",
    }


def run():
    rows = [*jobs.run(saving, 1)[0], jobs.run(loading, 1)[0]]
    return rows + [jobs.alone(lambda n=n: resuming(n)) for n in (10**6, 10**7)]
