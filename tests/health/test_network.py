"""Two hosts, as network namespaces that the test makes and removes."""

import ctypes
import os
import subprocess
import time

import pytest

from distctx import RankFailure, Timeouts
from tests import jobs

CLONE_NEWNET = 0x40000000


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=60)


@pytest.fixture
def hosts():
    names, made = [f"distctx{os.getpid()}{side}" for side in "ab"], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "addr", "add", f"198.18.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_host_that_drops_off_is_named(hosts, lost):
    def rank(ctx):
        assert ctx.all_reduce(1) == 3
        jobs.announce(f"joined{ctx.rank}")
        return time.sleep(600) if ctx.rank == lost else ctx.barrier()

    def main():
        host = hosts[int(os.environ["RANK"]) == lost]
        with open(f"/run/netns/{host}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        jobs.in_block(rank, timeouts=Timeouts(unreachable=4))()

    with jobs.Job(main, 3, {"MASTER_ADDR": f"198.18.0.{1 + (lost == 0)}"}) as job:
        for each in range(3):
            job.wait_for(f"joined{each}")
        ip("-n", hosts[1], "link", "set", "wire", "down")
        outcomes = job.finish()
    assert all(isinstance(outcome.error, RankFailure) for outcome in outcomes)
    for failure in (outcome.error for rank, outcome in enumerate(outcomes) if rank != lost):
        assert (failure.rank, failure.kind) == (lost, "died") and "stopped answering" in str(
            failure
        )
