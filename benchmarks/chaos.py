"""Random faults and healthy jobs under load, many more than the tests run."""

import collections
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import busy_cores
from tests.health import chaos

FAULTY_JOBS, HEALTHY_JOBS = 300, 100


def run():
    with ThreadPoolExecutor(4) as pool:
        counts = collections.Counter(pool.map(chaos.fault_trial, range(FAULTY_JOBS)))
        with busy_cores():
            counts.update(pool.map(chaos.healthy_trial, range(HEALTHY_JOBS)))
    return {
        "faulty jobs": FAULTY_JOBS,
        "hangs": counts["hangs"],
        "wrong culprits": counts["wrong culprits"],
        "healthy jobs under load": HEALTHY_JOBS,
        "false alarms": counts["false alarms"],
    }
