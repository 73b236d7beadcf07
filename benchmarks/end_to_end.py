"""The share of a whole job's time that goes to steps that were kept, beside Accelerate."""

import json
import math
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import ranks
from benchmarks.timing import verdict

STEPS, WIDTH, FAULTS, RUNS = 150, 1536, 3, 3
#: For each number of faults, the share of the peer's lost time to aim for.
TARGETS = {0: 0.6, FAULTS: 0.2}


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


def launch(library, starter, steps, width, drops=(), kills=(), save_every=None, in_process=False):
    """Run a script on two ranks. `starter` restarts them after a fault, unless the script does."""
    faults = len(drops) + len(kills)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"folder": folder, "steps": steps, "width": width, "save_every": save_every}
        settings.update(drops=drops, kills=kills, restarts_in_process=faults if in_process else 0)
        script = ("-m", f"benchmarks.workload.with_{library}", json.dumps(settings))
        start = time.monotonic()
        ranks.run_launcher(starter, f"--max-restarts={faults}", *script)
        wall = time.monotonic() - start
        events = list(map(json.loads, Path(folder, "events").read_text().splitlines()))
        return Run(wall, events, torch.load(Path(folder, "weights.pt")))


def best_interval():
    """The steps between the peer's saves that lose least, by Young's formula and its own times."""
    pilot = launch("accelerate", "torchrun", 12, WIDTH, save_every=1)
    gaps = zip(pilot.times("end"), pilot.times("begin")[1:], strict=False)
    save = statistics.median(begin - end for end, begin in gaps) / pilot.step_seconds()
    return round(math.sqrt(2 * save * STEPS / FAULTS))


def lost_seconds(run):
    """Those that went to no kept step."""
    return run.wall - STEPS * run.step_seconds()


def rows(faults, interval, unbroken):
    runs = {"Accelerate": [], "distctx": []}
    for seed in range(RUNS):
        # Fixed steps would favour whichever interval happens to end just before them.
        steps = random.Random(seed).sample(range(2, STEPS), faults)
        plan = {"steps": STEPS, "width": WIDTH, "drops": steps[:1], "kills": steps[1:]}
        runs["Accelerate"].append(launch("accelerate", "torchrun", **plan, save_every=interval))
        runs["distctx"].append(launch("distctx", "distctx run", **plan))
    peer = statistics.median(map(lost_seconds, runs["Accelerate"]))
    for library, each in runs.items():
        assert all(run.has_weights_of(unbroken.setdefault(library, run)) for run in each)
        median = sorted(each, key=lost_seconds)[RUNS // 2]
        lost, losses = lost_seconds(median), list(map(lost_seconds, each))
        row = {"faults": faults, "library": library}
        row["saves"] = "by `due()`" if library == "distctx" else f"every {interval} steps"
        row["wall time"] = f"{median.wall:.1f} s"
        row["a step"] = f"{median.step_seconds() * 1e3:.0f} ms"
        row["on kept steps"] = f"{1 - lost / median.wall:.0%}"
        row["lost"] = f"{lost:.1f} s ({min(losses):.1f} to {max(losses):.1f})"
        repeated = [len(run.times("end")) - STEPS for run in each]
        row["steps repeated"] = (
            f"{statistics.median(repeated)} ({min(repeated)} to {max(repeated)})"
        )
        if library == "distctx":
            row["of the peer's loss"] = f"{lost / peer:.2f}"
            row["target"] = f"{TARGETS[faults]}, {verdict(lost / peer <= TARGETS[faults])}"
        yield row


def run():
    interval, unbroken = best_interval(), {}
    return [row for faults in TARGETS for row in rows(faults, interval, unbroken)]
