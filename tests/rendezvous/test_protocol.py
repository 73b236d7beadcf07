import http.server
import os
import signal
import socket
import threading
import time

import pytest

from distctx import DistributedContext, LaunchError, RankFailure, Timeouts
from distctx.launch.resolver import port_for_job
from distctx.rendezvous import endpoint, protocol
from tests import faults, hosts, jobs

count = jobs.in_block(lambda ctx: ctx.all_reduce(1))


def ranks(*pairs):
    return [{"RANK": rank, "WORLD_SIZE": size} for rank, size in pairs]


def assert_all_refused(outcomes, words):
    for outcome in outcomes:
        assert isinstance(outcome.error, LaunchError) and words in str(outcome.error), outcome


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_starts_is_listed_in_a_warning_then_an_error(absent):
    def main():
        protocol.WARN_AFTER = 2
        jobs.announce(f"up{os.environ['RANK']}")
        for rank in present:
            jobs.wait_for(f"up{rank}")
        DistributedContext.auto(timeouts=Timeouts(startup=3)).open()

    present = [rank for rank in range(3) if rank != absent]
    outcomes = jobs.outcomes_of(main, ranks(*[(rank, 3) for rank in present]))
    assert_all_refused(outcomes, f"for rank {absent}.")
    for outcome in outcomes:
        assert outcome.output.count("DISTCTX_LAUNCHER=single") == 1


def test_a_leader_that_freezes_at_the_rendezvous_is_waited_for_only_until_startup():
    def main():
        if os.environ["RANK"] == "0":
            protocol._conflict = lambda *peers: faults.freeze()  # once rank 1 has checked in
        DistributedContext.auto(timeouts=Timeouts(startup=8)).open()

    outcomes = jobs.outcomes_of(main, ranks((0, 2), (1, 3)), but=[0])
    assert_all_refused(outcomes[1:], "rank 0 may be frozen")


def together(size):
    def main():
        jobs.announce(f"up{os.getpid()}")
        jobs.until(lambda: len(list(os.scandir(os.environ["JOB_DIR"]))) >= 2 * size)
        count()

    return main


def test_two_processes_claim_one_rank():
    outcomes = jobs.outcomes_of(together(3), ranks((0, 3), (1, 3), (1, 3)))
    assert_all_refused(outcomes, "two processes claim rank 1")


def test_two_processes_claim_rank_zero():
    assert_all_refused(jobs.outcomes_of(together(2), ranks((0, 2), (0, 2))), "rank 0")


def test_a_second_rank_zero_is_reported_to_one_that_is_slow_to_open_its_rendezvous():
    def main():
        introduce = protocol._Participant._describe_self

        def slowly(self, connection):
            jobs.announce("serving")
            time.sleep(0.3)
            return introduce(self, connection)

        protocol._Participant._describe_self = slowly
        count()

    with jobs.Job(main, ranks((0, 2))) as job:
        job.wait_for("serving")
        job.add({"RANK": 0, "WORLD_SIZE": 2})
        assert_all_refused(job.finish(), "rank 0")


def test_world_sizes_differ():
    outcomes = jobs.outcomes_of(together(2), ranks((0, 2), (1, 3)))
    assert_all_refused(outcomes, "disagree on the world size")


def test_a_latecomer_is_turned_away_from_a_running_job_which_goes_on():
    def rank(ctx):
        jobs.announce("running")
        jobs.wait_for("go on")
        return ctx.all_reduce(1)

    with jobs.Job(jobs.in_block(rank), 2) as job:
        job.wait_for("running")
        job.add({"RANK": 1, "WORLD_SIZE": 2})
        assert_all_refused(job.finish(but=(0, 1))[2:], "two processes claim rank 1")
        job.announce("go on")
        assert jobs.values(job.finish()[:2]) == [2, 2]


@pytest.mark.parametrize("talks", [False, True])
def test_the_port_is_taken_by_another_program(talks):
    with socket.create_server(("127.0.0.1", 0)) as stranger:

        def greet_both_ranks():
            for _ in range(2):
                greeted.append(stranger.accept()[0])
                greeted[-1].send(b"SSH-2.0\r\n")

        greeted = []
        if talks:
            threading.Thread(target=greet_both_ranks, daemon=True).start()
        port = stranger.getsockname()[1]
        env = {"MASTER_PORT": port, "DISTCTX_TIMEOUT_STARTUP": 60 if talks else 5}
        assert_all_refused(jobs.outcomes_of(count, 2, env), f"port {port} on 127.0.0.1 is already")


def test_a_web_server_on_the_port_is_told_from_a_frozen_leader():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        outcomes = jobs.outcomes_of(count, ranks((1, 2)), {"MASTER_PORT": server.server_port})
    assert_all_refused(outcomes, "is already in use")


def test_a_rank_that_dials_a_frozen_leader_says_so_and_waits_for_it():
    def main():
        protocol.WARN_AFTER = 0.5
        return count()

    with jobs.Job(main, ranks((0, 2))) as job:
        jobs.until(lambda: "for rank 1" in job.output(0))
        job.signal(signal.SIGSTOP)
        job.add({"RANK": 1, "WORLD_SIZE": 2})
        jobs.until(lambda: "rank 0 may be frozen" in job.output(1))
        job.signal(signal.SIGCONT)
        assert jobs.values(job.finish()) == [2, 2]


ONE_A_NODE = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}


def on_two_hosts(names, own, **env):
    def main():
        hosts.move_to(names[int(os.environ["RANK"])])
        return own()

    told = ["localhost", hosts.ADDRESSES[0]]
    each = [{"RANK": r, "WORLD_SIZE": 2, "MASTER_ADDR": told[r]} for r in range(2)]
    return jobs.outcomes_of(main, each, env)


def test_a_leader_that_is_told_localhost_is_reached_from_other_nodes(two_hosts):
    assert jobs.values(on_two_hosts(two_hosts, count, **ONE_A_NODE)) == [2, 2]


def test_a_leader_that_listens_on_loopback_in_vain_names_the_cause(two_hosts):
    outcomes = on_two_hosts(two_hosts, count, DISTCTX_TIMEOUT_STARTUP=2)
    assert_all_refused(outcomes[:1], "cannot reach a loopback address")


def test_gloo_uses_the_rendezvous_interface_whatever_the_hosts_name_leads_to(two_hosts):
    def behind_nat():
        endpoint.own_address = lambda: "198.18.7.7"
        return jobs.in_block(lambda ctx: os.environ["GLOO_SOCKET_IFNAME"])()

    assert jobs.values(on_two_hosts(two_hosts, behind_nat, **ONE_A_NODE)) == ["wire"] * 2


def test_jobs_whose_derived_ports_collide_neither_clash_nor_join():
    by_port, first = {}, None
    for number in range(os.getpid() * 10_000, 2**63):
        if first := by_port.get(port_for_job(str(number))):
            break
        by_port[port_for_job(str(number))] = number

    def rank(ctx):
        jobs.announce(os.environ["SLURM_JOB_ID"])
        jobs.wait_for(first), jobs.wait_for(number)
        return ctx.all_gather(os.environ["SLURM_JOB_ID"]), ctx.launch_info.master_port

    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_GTIDS": "0,1", "SLURM_STEP_NODELIST": "unresolvable"}
    tasks = [{"SLURM_JOB_ID": job, "SLURM_PROCID": r} for r in (1, 0) for job in (first, number)]
    results = jobs.run(rank, tasks, {**step, "MASTER_ADDR": "", "MASTER_PORT": ""})
    assert [ids for ids, _ in results] == [[str(first)] * 2, [str(number)] * 2] * 2
    assert results[0][1] != results[1][1]


def test_the_leader_dies_while_others_wait_for_a_rank():
    def main():
        protocol.WARN_AFTER = 0.5
        count()

    with jobs.Job(main, ranks((0, 3))) as job:
        jobs.until(lambda: "for ranks 1-2" in job.output(0))
        job.add({"RANK": 1, "WORLD_SIZE": 3})
        jobs.until(lambda: "waited" in job.output(1))
        job.signal(9, [0])
        failure = job.finish()[1].error
    assert isinstance(failure, RankFailure) and (failure.rank, failure.kind) == (0, "died")


@pytest.mark.parametrize("name", ["MASTER_ADDR", "MASTER_PORT"])
def test_entering_with_no_rendezvous_address_names_the_variable(name):
    assert_all_refused(jobs.outcomes_of(count, 2, {name: ""}), f"{name} is not set")


def test_ranks_meet_over_ipv6():
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    assert jobs.run(lambda ctx: ctx.all_reduce(1), 2, {"MASTER_ADDR": " [::1]\r"}) == [2, 2]


def test_one_process_in_an_allocation_gets_a_hint():
    (outcome,) = jobs.outcomes_of(count, [{"SLURM_NTASKS": 4, "SLURM_PROCID": 0}])
    assert outcome.value == 1 and "Start the script with srun" in outcome.output
