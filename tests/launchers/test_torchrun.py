import contextlib
import json
import signal
import sys

import psutil
import pytest

from tests import hosts, jobs
from tests.launchers.conftest import SCRIPT


def test_blocks_follow_one_another_a_death_is_named_and_a_restart_comes_back():
    with jobs.reserved_port() as port:
        options = ("--nproc-per-node=2", "--max-restarts=1", SCRIPT, "kill", 0)
        output = jobs.command(*jobs.torchrun(port, *options))
    assert output.count("block 1: torchrun 2/1") == 4
    assert "rank 1 knows that rank 0 died" in output and output.count("finished with 2") == 2


def test_each_fault_is_named_and_one_ctrl_c_ends_all_ranks():
    with (
        jobs.reserved_port() as port,
        jobs.Command(*jobs.torchrun(port, "--nproc-per-node=2", SCRIPT, "faults")) as running,
    ):
        running.wait_for("waiting for Ctrl-C", 2)
        running.process.send_signal(signal.SIGINT)
        assert running.finish() != 0 and not running.descendants()
        for error in ("RankFailure", "CollectiveMismatch", "CollectiveTimeout"):
            assert f"{error} names rank 1: True" in running.output
        assert "forcefully" not in running.output


def test_a_frozen_leader_is_named():
    with (
        jobs.reserved_port() as port,
        jobs.Command(*jobs.torchrun(port, "--nproc-per-node=2", SCRIPT, "freeze", 0)) as running,
    ):
        running.wait_for("rank 1 knows that rank 0 unresponsive")
        for process in running.descendants():  # or torchrun would take 30 s to kill it
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        assert running.finish() != 0 and not running.descendants()


@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_drops_off_is_named_even_if_its_agent_holds_the_store(two_hosts, lost):
    def node(rank):
        place = ("--nnodes=2", f"--node-rank={rank}", f"--master-addr={hosts.ADDRESSES[0]}")
        torchrun = jobs.torchrun(29500, *place, SCRIPT, "unplug", lost)
        return jobs.Command("ip", "netns", "exec", two_hosts[rank], *torchrun)

    with node(0) as first, node(1) as second:
        for each in (first, second):
            each.wait_for("joined")
        hosts.unplug(two_hosts[lost])
        (second, first)[lost].wait_for(f"knows that rank {lost} died")
        for each in (first, second):
            assert each.finish() != 0 and not each.descendants()


def test_the_deepspeed_command_starts_the_doctor():
    with jobs.reserved_port() as port:
        options = ("--num_gpus=2", f"--master_port={port}", "--master_addr=127.0.0.1")
        runner = (sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile=/nonexistent")
        env = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        output = jobs.command(*runner, *options, "--module", "distctx", "doctor", "--json", env=env)
    report, _ = json.JSONDecoder().raw_decode(output[output.index('{\n  "ok"') :])
    assert (report["ok"], report["launcher"], report["world_size"]) == (True, "env", 2)
