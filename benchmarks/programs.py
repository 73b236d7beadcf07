"""Random training programs beside one plain process, many more than the tests run."""

import collections
import tempfile
from pathlib import Path

from tests import jobs, training
from tests.training import programs

COUNT = 2000
EACH_JOB = 250
NAMES = {"ddp": "DDP", "flat": "the manual's own", **{stage: f"ZeRO {stage}" for stage in range(4)}}


def outcomes(kind, seeds):
    """A wrong weight or an unlisted error ends the run, with the program that caused it."""
    with tempfile.TemporaryDirectory() as folder:

        def rank(ctx):
            return [programs.run(ctx, kind, seed, Path(folder)) for seed in seeds]

        def main():
            return jobs.in_block(rank, backend=training.backend(kind))()

        return jobs.values(jobs.outcomes_of(main, 2, deadline=1800))[0]


def run():
    rows = []
    for kind, name in NAMES.items():
        counts = collections.Counter()
        for first in range(0, COUNT, EACH_JOB):
            counts.update(outcomes(kind, range(first, first + EACH_JOB)))
        equal = counts.pop(None)
        refused = ", ".join(f"{words} ({count})" for words, count in counts.most_common())
        rows.append({"strategy": name, "equal to the end": equal, "refused in time": refused})
    return rows
