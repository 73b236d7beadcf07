"""Random training programs beside one plain process, many more than the tests run."""

import collections
import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import jobs, training
from tests.training import programs

COUNT = 2000
EACH_JOB = 500
NAMES = {"ddp": "DDP", "flat": "the manual's own", "fsdp": "FSDP"}
NAMES.update({stage: f"ZeRO {stage}" for stage in range(4)})


def outcomes(kind, seeds):
    """A wrong weight or an unlisted error ends the run, with the program that caused it."""
    with tempfile.TemporaryDirectory() as folder:

        def rank(ctx):
            results = []
            for seed in seeds:
                results.append(programs.run(ctx, kind, seed, Path(folder)))
                if len(results) == 10:
                    gc.freeze()  # all is imported by now, and DeepSpeed collects at every start
            return results

        def main():
            return jobs.in_block(rank, backend=training.backend(kind))()

        ended = jobs.outcomes_of(main, 2, deadline=3600)
    for outcome in ended:  # at once, as the pool raises only when its other rows are done
        print(outcome.trace, end="", file=sys.stderr, flush=True)
    results = jobs.values(ended)[0]
    print(f"{NAMES[kind]}: programs {seeds[0]} to {seeds[-1]} done", flush=True)
    return results


def row(kind):
    counts = collections.Counter()
    for first in range(0, COUNT, EACH_JOB):
        counts.update(outcomes(kind, range(first, first + EACH_JOB)))
    equal = counts.pop(None)
    refused = ", ".join(f"{words} ({count})" for words, count in counts.most_common())
    return {"strategy": NAMES[kind], "equal to the end": equal, "refused in time": refused}


def run():
    with ThreadPoolExecutor(2) as pool:  # the slowest first
        return list(pool.map(row, reversed(NAMES)))[::-1]
