"""Random data pipelines that are stopped and resumed, many more than the tests run."""

import collections

from tests.data import cases

COUNT = 2000
EACH_RUN = 250


def run():
    counts = collections.Counter()
    for first in range(0, COUNT, EACH_RUN):
        counts.update(cases.outcomes(range(first, first + EACH_RUN), deadline=3600))
        print(f"pipelines {first} to {first + EACH_RUN - 1} done: {dict(counts)}", flush=True)
    wrong = [outcome for outcome in counts if outcome.startswith("WRONG")]
    return {"cases": COUNT, "equal": counts["equal"], "wrong": len(wrong)}
