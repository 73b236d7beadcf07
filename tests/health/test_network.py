import os
import time

import pytest

from distctx import RankFailure, Timeouts
from tests import hosts, jobs


@pytest.mark.parametrize("lost", [0, 2])
def test_a_host_that_drops_off_is_named(two_hosts, lost):
    def rank(ctx):
        assert ctx.all_reduce(1) == 3
        jobs.announce(f"joined{ctx.rank}")
        return time.sleep(600) if ctx.rank == lost else ctx.barrier()

    def main():
        hosts.move_to(two_hosts[int(os.environ["RANK"]) == lost])
        jobs.in_block(rank, timeouts=Timeouts(unreachable=4))()

    with jobs.Job(main, 3, {"MASTER_ADDR": hosts.ADDRESSES[lost == 0]}) as job:
        for each in range(3):
            job.wait_for(f"joined{each}")
        hosts.unplug(two_hosts[1])
        failures = [outcome.error for outcome in job.finish()]
    assert all(isinstance(failure, RankFailure) for failure in failures)
    for failure in failures[:lost] + failures[lost + 1 :]:
        assert (failure.rank, failure.kind) == (lost, "died") and "stopped answering" in str(
            failure
        )
