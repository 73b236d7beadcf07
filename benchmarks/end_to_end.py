"""The share of a whole job's time that goes to steps that were kept, beside Accelerate."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import verdict
from tests import jobs

STEPS, WIDTH, FAULTS = 150, 1536, [46, 106]


class Run(NamedTuple):
    wall: float
    #: Each is a name, a step and a time.
    events: list
    weights: dict

    def times(self, event):
        return [at for name, _, at in self.events if name == event]

    def step_seconds(self):
        """The median, so that a step which a background save slows down counts as a loss."""
        begun, lengths = {}, []
        for name, step, at in self.events:
            if name == "end":
                lengths.append(at - begun[step])
            begun[step] = at
        return statistics.median(lengths)

    def has_weights_of(self, other):
        return all(torch.equal(self.weights[name], each) for name, each in other.weights.items())


def launch(library, steps, width, faults, in_process=True):
    """Run a script on two ranks. torchrun restarts them after a fault, unless the script does."""
    with tempfile.TemporaryDirectory() as folder, jobs.reserved_port() as port:
        settings = {"folder": folder, "steps": steps, "width": width, "faults": faults}
        settings["restarts_in_process"] = len(faults) if in_process else 0
        options = ("--nproc-per-node=2", f"--max-restarts={len(faults)}")
        script = ("-m", f"benchmarks.workload.with_{library}", json.dumps(settings))
        start = time.monotonic()
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        jobs.command(*jobs.torchrun(port, *options, *script), cwd=jobs.ROOT, env=env)
        wall = time.monotonic() - start
        events = list(map(json.loads, Path(folder, "events").read_text().splitlines()))
        return Run(wall, events, torch.load(Path(folder, "weights.pt")))


def losses(run):
    """Seconds that went to no kept step: in all, and between the first step and the last."""
    kept = STEPS * run.step_seconds()
    return run.wall - kept, run.times("end")[-1] - run.times("begin")[0] - kept


def run():
    rows, unbroken = [], {}
    for faults in ([], FAULTS):
        runs = {name: launch(name, STEPS, WIDTH, faults) for name in ("accelerate", "distctx")}
        for name, each in runs.items():
            assert each.has_weights_of(unbroken.setdefault(name, each))
            (lost, lost_training), (peer, peer_training) = losses(each), losses(runs["accelerate"])
            row = {"faults": len(faults), "library": name.replace("acc", "Acc")}
            row["wall time"] = f"{each.wall:.1f} s"
            row["a step"] = f"{each.step_seconds() * 1e3:.0f} ms"
            row["on kept steps"] = f"{1 - lost / each.wall:.0%}"
            row["lost"] = f"{lost:.1f} s"
            row["lost after the first step"] = f"{lost_training:.1f} s"
            if name == "distctx":
                row["lost"] += f", {lost / peer:.2f} of the peer's"
                row["lost after the first step"] += f", {lost_training / peer_training:.2f}"
                row["target"] = f"0.20, {verdict(lost / peer <= 0.2)}" if faults else ""
            rows.append(row)
    return rows
