import json
import os
import signal
import socket
import time
from types import SimpleNamespace

import pytest
import torch

from distctx.cli import status
from distctx.health.watching import status_server
from tests import jobs


def ask(job, rank=0, stacks=False):
    pid = job.processes[rank].pid
    found = [each for each in status.find_jobs(stacks) if pid in [r["pid"] for r in each["ranks"]]]
    return found[0] if found else {"ranks": [], "culprit": None, "summary": ""}


def ask_until(job, words, **options):
    return jobs.until(lambda: words in (found := ask(job, **options))["summary"] and found, words)


def read_a_slow_shard():
    jobs.announce("reading")
    jobs.wait_for("read")


def last_rank_is_late(ctx):
    ctx.barrier()
    if ctx.rank == ctx.world_size - 1:
        read_a_slow_shard()
    return ctx.all_reduce(1)


def test_it_names_the_rank_that_others_wait_for_and_only_reads():
    with jobs.Job(jobs.in_block(last_rank_is_late), 3) as job:
        job.wait_for("reading")
        found = ask_until(job, "others have waited", stacks=True)
        job.announce("read")
        assert jobs.values(job.finish()) == [3, 3, 3]
    assert found["culprit"] == 2
    assert [rank["waits_for"] for rank in found["ranks"]] == [[2], [2], []]
    assert [rank["pid"] for rank in found["ranks"]] == [each.pid for each in job.processes]
    text = status.report_text(found)
    assert "ranks 0-1" in text and "all_reduce" in text and "in read_a_slow_shard" in text
    assert text.splitlines()[-1].startswith(f"Rank 2 ({socket.gethostname()}) holds the job up")


@pytest.mark.parametrize("victim", [0, 2])
def test_it_names_a_frozen_rank(victim):
    with jobs.Job(jobs.in_block(last_rank_is_late), 3) as job:
        job.wait_for("reading")
        job.signal(signal.SIGSTOP, [victim])
        jobs.until(lambda: [r["frozen"] for r in ask(job, 1)["ranks"]].count(False) == 2)
        found = ask_until(job, f"Rank {victim} ", rank=1)
        job.signal(signal.SIGCONT, [victim])
        job.announce("read")
        assert jobs.values(job.finish()) == [3, 3, 3]
    assert "does not answer" in found["summary"] and found["ranks"][victim]["frozen"]


def test_the_command_shows_one_rank_without_loading_torch():
    with jobs.Job(jobs.in_block(last_rank_is_late), 1) as job:
        job.wait_for("reading")
        pid = job.processes[0].pid
        script = (
            f"import sys, distctx.cli; distctx.cli.main(['status', '{pid}', '--json']); "
            "assert 'torch' not in sys.modules"
        )

        def answered():
            found = json.loads(jobs.command("python", "-c", script))
            return found[0]["job"] and found

        (found,) = jobs.until(answered)
        job.signal(signal.SIGSTOP)
        ask_until(job, f"Process {pid} does not answer")
    assert [(rank["rank"], rank["pid"]) for rank in found["ranks"]] == [(0, pid)]
    assert f"with pid {pid}" in jobs.command("distctx", "status", pid, status=1)


def test_garbage_and_a_client_that_says_nothing_harm_no_job():
    with jobs.Job(jobs.in_block(last_rank_is_late), 2) as job:
        job.wait_for("reading")
        for garbage in (b"", b"\xff" * 4096, b"status", b'{"failure": 1}\n'):
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(status_server.address_of(job.processes[0].pid))
                link.sendall(garbage)
                ask_until(job, "Rank 1 ")
        job.announce("read")
        assert jobs.values(job.finish()) == [2, 2]


def test_a_client_that_comes_as_the_watchdog_stops_does_not_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr(status_server, "_LONGEST_SURVEY", None)  # so that any wait would hang
    survey = status_server.Survey(SimpleNamespace(wake=lambda: None), 0, 2, own_row=None)
    survey.close()
    assert survey.ask(stacks=False) == {"world_size": 2, "rows": []}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing():
    with jobs.Job(jobs.in_block(last_rank_is_late), 1) as job:
        job.wait_for("reading")
        address = status_server.address_of(job.processes[0].pid)

        def as_nobody():
            os.setresuid(65534, 65534, 0)
            try:
                with socket.socket(socket.AF_UNIX) as link:
                    link.settimeout(jobs.DEADLINE)
                    link.connect(address)
                    return link.recv(64), status.find_jobs(False)
            finally:
                os.setresuid(0, 0, 0)

        assert jobs.alone(as_nobody) == (b"", [])


def test_it_says_where_a_slow_ranks_time_goes():
    def rank(ctx):
        while not ctx.any(jobs.happened("seen")):
            time.sleep(0.05 * ctx.rank)

    with jobs.Job(jobs.in_block(rank), 2) as job:
        found = ask_until(job, "its extra time goes to compute")
        job.announce("seen")
        jobs.values(job.finish())
    assert found["culprit"] == 1


def test_a_job_whose_ranks_take_turns_to_wait_for_data_is_called_that():
    class Uneven(list):
        def __getitem__(self, index):
            time.sleep(0.3 if index % 4 in (0, 3) else 0)
            return torch.ones(1)

    def rank(ctx):
        model = torch.nn.Linear(1, 1)
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.0))
        for x in ctx.loader(Uneven(range(10**6)), train=True, shuffle=False):
            engine.backward(engine(x).sum())
            engine.step()

    with jobs.Job(jobs.in_block(rank), 2) as job:
        found = ask_until(job, "Loading data holds the job up")
    assert found["culprit"] is None
    assert all(0 < each["updates_a_second"] < 4 for each in found["ranks"])


@pytest.mark.parametrize(("seconds", "culprit"), [(0.0, None), (0.04, None), (10.0, 0)])
def test_no_rank_is_blamed_for_the_first_moments_of_a_job(seconds, culprit):
    def row(rank, waiting):
        return {
            "rank": rank,
            "host": "node",
            "neighbours": [],
            "operation": None,
            "is_waiting": False,
            "waited": 0.0,
            "still_for": 0.0,
            "compute": 1 - waiting,
            "data": 0.0,
            "waiting": waiting,
            "timed_for": seconds,
        }

    job = status.describe_job("a", {"world_size": 2, "rows": [row(0, 0.0), row(1, 0.9)]})
    assert job["culprit"] == culprit
    assert ("only just begun" in job["summary"]) == (culprit is None)


def test_a_thousand_ranks_fit_a_screen():
    def row(rank):
        waits = rank != 617
        return {
            "rank": rank,
            "host": f"node{rank // 8}",
            "pid": rank,
            "neighbours": [],
            "doing": "in barrier()" if waits else "running",
            "line": f"train.py:{rank % 40}",
            "counts": {"world": 8 + waits},
            "operation": ("world", 9) if waits else None,
            "is_waiting": waits,
            "waited": 30.0 * waits,
            "still_for": 30.0,
            "updates": 7,
            "updates_a_second": 0.0,
            "compute": 0.5,
            "data": 0.1,
            "waiting": 0.4,
            "timed_for": 45.0,
            "stack": None,
        }

    job = status.describe_job("a", {"world_size": 1000, "rows": list(map(row, range(1000)))})
    lines = status.report_text(job).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) < 200
    assert lines[-1].startswith("Rank 617 (node77) holds the job up")
