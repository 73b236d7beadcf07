"""`distctx run`, as a user types it."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch

from distctx import LaunchInfo, cli
from distctx.supervision import tasks
from tests import jobs
from tests.launchers import test_slurm
from tests.launchers.conftest import need
from tests.supervision import deaths

RUN = (sys.executable, "-m", "distctx", "run")
PLAIN_TORCH = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    if os.environ["DISTCTX_RESTART_COUNT"] == "0" and dist.get_rank() == dist.get_world_size() - 1:
        os.abort()
    dist.barrier()
    print("rank", dist.get_rank(), "of", int(total), "local", os.environ["LOCAL_WORLD_SIZE"])
"""
WAITS_FOR_SIGNALS = """
    import os, signal, subprocess, time
    got = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: got.append(number) or print("signalled"))
    print("ready")
    while not os.path.exists("enough"):
        time.sleep(0.01)
    print("got", sorted(got))
"""


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "train.py").write_text(textwrap.dedent(code))
        return tmp_path / "train.py"

    return write


def outer(name, monkeypatch):
    if name == "Slurm":
        test_slurm.use_test_cluster(monkeypatch)
    elif words := deaths.LAUNCHERS[name][0]:
        need(words[0])
    return deaths.LAUNCHERS[name][0]


@pytest.mark.quick
def test_a_script_sees_what_it_would_under_python(script, tmp_path):
    (tmp_path / "sibling.py").write_text("")
    path = script("""
        import atexit, json, os, random, sys, numpy, sibling, torch, distctx
        unclosed = open(f"unclosed{os.environ['RANK']}", "w")
        unclosed.write("flushed")
        atexit.register(print, "at exit")
        with distctx.DistributedContext.auto() as ctx:
            draws = ctx.all_gather([random.random(), numpy.random.rand(), torch.rand(()).item()])
            seen = [__name__, sys.argv, sys.path[0], ctx.launch_info.launcher]
            ctx.print(json.dumps([*seen, draws]))
    """)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    output = jobs.command(*RUN, "-n", 2, path, "-n", "5", "--help", cwd=elsewhere)
    *seen, (first, second) = json.loads(output.splitlines()[0])
    assert seen == ["__main__", [str(path), "-n", "5", "--help"], str(tmp_path), "distctx"]
    assert all(map(float.__ne__, first, second)) and output.count("at exit") == 2
    assert [each.read_text() for each in elsewhere.iterdir()] == ["flushed"] * 2


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_no_rank_writes_into_the_middle_of_anothers_line(script, stream):
    path = script(f"""
        import sys, distctx
        with distctx.DistributedContext.auto() as ctx:
            print("rank", ctx.rank, end=" ", file=sys.{stream})
            ctx.barrier()
            print("is whole", file=sys.{stream})
    """)
    output = jobs.command(*RUN, "-n", 2, path, env={"PYTHONUNBUFFERED": "1"})
    assert {"rank 0 is whole", "rank 1 is whole"} <= set(output.splitlines()), output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "no script 'absent.py'"),
        (["-m", "distctx.absent"], "no module 'distctx.absent'"),
        (["--preload", "absent", "-m", "json"], "--preload absent"),
        (["-n", "0", "x.py"], "'0' is not an integer of 1 or more"),
        (["--max-restarts", "many", "x.py"], "'many' is not an integer of 0 or more"),
    ],
)
def test_a_bad_argument_is_one_line(words, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with contextlib.suppress(SystemExit):
        assert cli.main(["run", *words])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.launcher
@pytest.mark.parametrize("launcher", deaths.LAUNCHERS)
def test_each_task_becomes_n_ranks_and_a_plain_torch_script_restarts(launcher, script, monkeypatch):
    words = (*outer(launcher, monkeypatch), *RUN, "-n", 2, "--max-restarts", 1, script(PLAIN_TORCH))
    output = jobs.command(*words, env={"GLOO_SOCKET_IFNAME": "lo"})
    size, local = {"shell": (2, 2), "Slurm": (4, 2)}.get(launcher, (4, 4))
    assert all(f"rank {rank} of {size} local {local}" in output for rank in range(size)), output
    assert output.count(f"restart 1 of 1: rank {size - 1}: it died: it was ended by SIGABRT") == 1


def test_containers_of_a_cloud_platform_become_one_job(script):
    path = script("""
        import distctx
        with distctx.DistributedContext.auto() as ctx:
            ctx.print(ctx.all_gather((ctx.rank, ctx.local_rank, ctx.node_rank)))
    """)
    with jobs.reserved_port() as port, contextlib.ExitStack() as stack:
        env = {
            "SKYPILOT_NODE_IPS": "127.0.0.1 127.0.0.1",
            "MASTER_PORT": port,
            "DISTCTX_SECRET": "s",
        }
        started = [
            stack.enter_context(
                jobs.Command(*RUN, "-n", 2, path, env={**env, "SKYPILOT_NODE_RANK": n})
            )
            for n in range(2)
        ]
        assert [task.finish() for task in started] == [0, 0], started[0].output
        assert "[(0, 0, 0), (1, 1, 0), (2, 0, 1), (3, 1, 1)]" in started[0].output


@pytest.mark.launcher
@pytest.mark.parametrize(("launcher", "backend"), [("shell", "torch"), ("MPICH", "deepspeed")])
def test_after_deaths_a_job_ends_with_the_unbroken_weights(
    launcher, backend, tmp_path, monkeypatch
):
    outer(launcher, monkeypatch)
    plan = [(1, "training", "segfault"), (0, "saving", "kill"), (0, "entering", "kill")]
    plan += [(1, "training", "freeze")] * (launcher == "shell")
    unbroken, _ = deaths.train(tmp_path / "unbroken", [], 12, backend)
    weights, restarts = deaths.train(tmp_path / "broken", plan, 12, backend, launcher)
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)
    assert restarts == len(plan)


@pytest.mark.parametrize(
    ("fault", "status", "attempts"),
    [("{}['key']", 1, 1), ("sys.exit(99)", 99, 1), ("raise ConnectionError('cut')", 1, 3)],
)
def test_the_status_is_the_first_causes_and_a_bug_is_not_retried(fault, status, attempts, script):
    path = script(f"""
        import sys, distctx
        with distctx.DistributedContext.auto() as ctx:
            ctx.print("attempt")
            ctx.barrier()
            if ctx.rank == 1:
                {fault}
            ctx.barrier()
    """)
    output = jobs.command(*RUN, "-n", 2, "--max-restarts", 2, path, status=status)
    assert output.count("attempt\n") == attempts and "the job has failed: rank 1: it " in output
    assert "runpy" not in output.partition("\nTraceback")[2].partition("  |")[0]
    assert (
        attempts == 1
        or f"2 of 2 in 0.5 s: rank 1: it raised ConnectionError: cut, at {path}:7" in output
    )


@pytest.mark.parametrize(
    ("fault", "status", "attempts"),
    [
        ("raise ConnectionError", 0, 2),
        ("sys.exit(99)", 99, 1),
        ("atexit.register(os.abort)", 134, 1),
    ],
)
def test_a_flat_script_ends_as_one_with_a_block_does(fault, status, attempts, script, tmp_path):
    """With no limit on `grace`, a rank that fails and stays in its block would hang the job."""
    script(f"""
        import atexit, os, pickle, sys, distctx
        class Own: ...
        os.chdir(os.path.dirname(__file__))
        atexit.register(lambda: print("pickled", bool(pickle.dumps(Own()))))
        ctx = distctx.DistributedContext.auto().open()
        ctx.print("attempt")
        ctx.barrier()
        if ctx.rank == 1 and os.environ["DISTCTX_RESTART_COUNT"] == "0":
            {fault}
        ctx.barrier()
    """)
    words = (*RUN, "-n", 2, "--max-restarts", 1, "train.py")
    output = jobs.command(*words, status=status, cwd=tmp_path, env={"DISTCTX_TIMEOUT_GRACE": 9999})
    assert output.count("attempt\n") == attempts
    assert "pickled True" in output or status == 134  # an abort ends the exit handlers


def test_a_task_does_not_wait_for_ever_for_a_first_task_that_is_frozen(script):
    path = script("""
        import distctx
        with distctx.DistributedContext.auto() as ctx:
            print("ready")
            while True:
                ctx.barrier()
    """)
    with jobs.reserved_port() as port:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env["DISTCTX_TIMEOUT_GRACE"] = 1
        with (
            jobs.Command(*RUN, path, env={**env, "RANK": 0}) as first,
            jobs.Command(*RUN, path, env={**env, "RANK": 1}) as second,
        ):
            first.wait_for("ready"), second.wait_for("ready")
            first.process.send_signal(signal.SIGSTOP)
            for process in first.descendants():
                process.kill()
            assert second.finish() == 1 and "another task of the job" in second.output


@pytest.mark.parametrize(("cores", "sharing"), [((0, 0), 2), ((0, 8), 1)])
def test_cores_are_divided_only_among_tasks_that_share_them(cores, sharing):
    descriptions = [[1, "host", first] for first in cores]
    assert (
        tasks._make_task(LaunchInfo("env", 1, 2), descriptions, "127.0.0.1", []).sharing == sharing
    )


def test_each_signal_reaches_every_rank_once_however_it_was_sent(script, tmp_path):
    with jobs.Command(*RUN, "-n", 2, script(WAITS_FOR_SIGNALS), cwd=tmp_path) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(signal.SIGTERM)
        job.wait_for("signalled", 2)
        os.killpg(job.process.pid, signal.SIGINT)  # as a terminal does
        job.wait_for("signalled", 4)
        for process in (*job.descendants(), job.process):  # as Slurm does
            process.send_signal(signal.SIGUSR1)
        job.wait_for("signalled", 6)
        job.process.send_signal(signal.SIGTERM)  # whatever the parent passes on comes before this
        job.wait_for("signalled", 8)
        (tmp_path / "enough").touch()
        assert job.finish() == 0 and job.output.count("got [2, 10, 15, 15]") == 2, job.output


def test_nothing_outlives_a_command_that_is_killed(script):
    path = script("""
        import subprocess, time
        subprocess.Popen(["sleep", "600"])
        print("ready")
        time.sleep(600)
    """)
    with jobs.Command(*RUN, "-n", 2, path) as job:
        job.wait_for("ready", 2)
        assert len(job.descendants()) == 5
        job.process.kill()
        jobs.until(lambda: not job.descendants(), "all processes to end")


def test_a_breakpoint_on_the_leader_reads_the_terminal(script):
    path = script("""
        import sys, distctx
        with distctx.DistributedContext.auto() as ctx:
            if ctx.is_leader:
                breakpoint()
            ctx.barrier()
    """)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(["setsid", "--ctty", "--wait", *RUN, "-n", "2", path], **streams)
    try:
        os.set_blocking(ours, False)
        seen = bytearray()

        def shows(text):
            with contextlib.suppress(BlockingIOError):
                seen.extend(os.read(ours, 4096))
            return text in seen

        jobs.until(lambda: shows(b"(Pdb)"), "the debugger")
        os.write(ours, b"p ctx.world_size * 21, sys.stdin.isatty()\ncontinue\n")
        jobs.until(lambda: shows(b"(42, True)"), "its answer")
        assert process.wait(jobs.DEADLINE) == 0
    finally:
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(process.pid).children():
                each.kill()
        process.kill()
        process.wait()
        os.close(ours), os.close(theirs)


def test_ranks_that_leave_a_node_of_the_allocation_unused_are_told():
    words = (sys.executable, "-m", "distctx", "doctor", "-n", 2)
    output = jobs.command(*words, env={"SLURM_JOB_NUM_NODES": 2}, status=1)
    assert "2 processes on 1 of the nodes although SLURM_JOB_NUM_NODES=2" in output


def test_doctor_starts_its_own_ranks_and_shows_no_secret():
    words = (sys.executable, "-m", "distctx", "doctor", "-n", 2, "--json")
    output = jobs.command(*words, env={"DISTCTX_SECRET": "hunter2"})
    assert len(json.loads(output)["ranks"]) == 2 and "hunter2" not in output


@pytest.mark.quick
def test_a_job_prints_nothing_of_its_own_and_every_process_runs_exit_handlers(script, tmp_path):
    """With CUDA's torch, Triton would report whatever is still frozen at the exit as leaked."""
    (tmp_path / "library.py").write_text("import atexit; atexit.register(print, 'bye')")
    words = (*RUN, "-n", 2, "--preload", "library", script("print('hi')"))
    assert sorted(jobs.command(*words).split()) == ["bye"] * 3 + ["hi"] * 2
