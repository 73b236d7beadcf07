"""Random data pipelines that are stopped and resumed, many more than the tests run."""

import collections
from concurrent.futures import ThreadPoolExecutor

from tests.data import cases

COUNT = 2000
EACH_RUN = 250


def outcomes(first):
    found = cases.outcomes(range(first, first + EACH_RUN), deadline=3600)
    print(f"pipelines {first} and on are done: {dict(collections.Counter(found))}", flush=True)
    return found


def run():
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(outcomes, range(0, COUNT, EACH_RUN))
        counts = collections.Counter(outcome for found in runs for outcome in found)
    wrong = [outcome for outcome in counts if outcome.startswith("WRONG")]
    return {"cases": COUNT, "equal": counts["equal"], "wrong": len(wrong)}
