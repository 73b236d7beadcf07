import os
import time

import pytest

from distctx import RankFailure, Timeouts
from tests import hosts, jobs


@pytest.fixture
def two():
    try:
        with hosts.two_hosts() as names:
            yield names
    except hosts.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("lost", [0, 2])
def test_a_host_that_drops_off_is_named(two, lost):
    def rank(ctx):
        assert ctx.all_reduce(1) == 3
        jobs.announce(f"joined{ctx.rank}")
        return time.sleep(600) if ctx.rank == lost else ctx.barrier()

    def main():
        hosts.move_to(two[int(os.environ["RANK"]) == lost])
        jobs.in_block(rank, timeouts=Timeouts(unreachable=4))()

    with jobs.Job(main, 3, {"MASTER_ADDR": hosts.ADDRESSES[lost == 0]}) as job:
        for each in range(3):
            job.wait_for(f"joined{each}")
        hosts.unplug(two[1])
        failures = [outcome.error for outcome in job.finish()]
    assert all(isinstance(failure, RankFailure) for failure in failures)
    for failure in failures[:lost] + failures[lost + 1 :]:
        assert (failure.rank, failure.kind) == (lost, "died") and "stopped answering" in str(
            failure
        )
