"""`distctx run` under what a cluster does to it: signals, containers, limits and dying workers."""

import contextlib
import fcntl
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios
import textwrap
import urllib.request

import psutil
import pytest
import requests
import torch

from distctx.supervision import local
from distctx.supervision.faults import Judge, classify, death
from tests import hosts, jobs
from tests.launchers import test_slurm
from tests.launchers.conftest import need
from tests.supervision import deaths

RUN = (sys.executable, "-m", "distctx", "run")


@pytest.fixture
def run(tmp_path):
    def start(code, *options, before=(), **keywords):
        (tmp_path / "train.py").write_text(textwrap.dedent(code))
        return jobs.command(*before, *RUN, *options, "train.py", cwd=tmp_path, **keywords)

    return start


def test_a_child_that_is_spawned_returns_a_class_of_the_script(run):
    code = """
        import collections, multiprocessing
        Sample = collections.namedtuple("Sample", "x")
        if __name__ == "__main__":
            for how in ("spawn", "forkserver"):
                with multiprocessing.get_context(how).Pool(1) as pool:
                    print(pool.map_async(Sample, [how]).get(100))
    """
    assert run(code).split() == ["[Sample(x='spawn')]", "[Sample(x='forkserver')]"]


def test_a_closed_stdout_and_an_ignored_sigchld_are_as_under_python(run):
    code = """
        import os, signal, sys, distctx
        with distctx.DistributedContext.auto() as ctx:
            print("unseen")
            os.write(1, b"nor may this reach a socket\\n")
            seen = ctx.all_reduce(1), sys.stdout, signal.getsignal(signal.SIGCHLD).name
            ctx.print(*seen, file=sys.stderr)
    """
    shell = ("bash", "-c", 'trap "" CHLD; exec "$@" >&-', "bash")
    assert run(code, "-n", 2, before=shell) == "2 None SIG_IGN\n"


def test_a_reader_that_has_gone_uses_up_no_restart(run):
    shell = ("bash", "-c", '"$@" | head -1', "bash")
    output = run("while True: print('loss')", "--max-restarts", 3, before=shell)
    assert "BrokenPipeError" in output and "restart" not in output


def test_a_killed_worker_restarts_the_job_once_the_others_have_let_go_of_the_device(run):
    code = """
        import fcntl, os, torch
        attempt, device = int(os.environ["DISTCTX_RESTART_COUNT"]), open("device", "w")
        fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forked workers inherit it
        class Data(list):
            def __getitem__(self, index):
                self.append(b"x" * 100_000_000)  # which takes a while to free
                return os.kill(os.getpid(), 9) if index == 6 and attempt < 3 else index
        print(len(list(torch.utils.data.DataLoader(Data(range(8)), num_workers=2))), "batches")
    """
    output = run(code, "--max-restarts", 3)
    assert output.count("distctx run: restart") == 3 and output.endswith("8 batches\n")


def test_a_worker_that_dies_while_it_hands_over_a_batch_restarts_the_job(run):
    # The worker drops the connection that carries a batch, and dies as the error is reported.
    code = """
        import os, threading, torch
        from multiprocessing import connection
        is_first = os.environ["DISTCTX_RESTART_COUNT"] == "0"
        def hang_up(_):
            connection.deliver_challenge = lambda c, key: (c.close(), threading.Event().wait())
        batches = iter(torch.utils.data.DataLoader(
            range(8), num_workers=1, worker_init_fn=hang_up if is_first else None))
        class Lost(EOFError):
            def __str__(self):
                os.kill(batches._workers[0].pid, 9)
                os.waitid(os.P_PID, batches._workers[0].pid, os.WEXITED | os.WNOWAIT)
                return "the worker has gone"
        try:
            print(len(list(batches)), "batches")
        except EOFError as error:
            raise Lost().with_traceback(error.__traceback__) from None
    """
    output = run(code, "--max-restarts", 1)
    assert "the worker has gone" in output and output.endswith("8 batches\n")


def refused(fetch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fetch(f"http://127.0.0.1:{closed.getsockname()[1]}/")


def by_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url)


def by_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


def in_a_worker(url):
    list(torch.utils.data.DataLoader([url], None, num_workers=1, collate_fn=by_urllib))


def with_a_bug_in_the_handler(url):
    try:
        by_urllib(url)
    except OSError:
        {}["status"]


@pytest.mark.parametrize("fetch", [by_requests, by_urllib, in_a_worker, with_a_bug_in_the_handler])
def test_a_refused_connection_is_transient_whichever_library_wraps_it(fetch):
    def main():
        with pytest.raises((OSError, KeyError)) as caught:
            refused(fetch)
        return classify(caught.value).is_transient

    assert jobs.alone(main) == (fetch is not with_a_bug_in_the_handler)


def test_the_leaders_work_after_the_block_outlasts_another_ranks_exit(run):
    code = """
        import sys, time, distctx
        from distctx.supervision.local import SHORT_GRACE
        with distctx.DistributedContext.auto() as ctx:
            pass
        if not ctx.is_leader:
            sys.exit(3)
        time.sleep(SHORT_GRACE + 2)
        print("uploaded")
    """
    assert "uploaded" in run(code, "-n", 2, status=3)


def test_an_error_after_the_block_frees_a_rank_that_waits_in_a_group_of_the_scripts_own(run):
    code = """
        import distctx, torch.distributed as dist
        dist.init_process_group("gloo")
        with distctx.DistributedContext.auto() as ctx:
            pass
        dist.barrier() if ctx.is_leader else {}["key"]
    """
    output = run(code, "-n", 2, status=1, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert output.count("Traceback") == 1 and "KeyError: 'key'" in output.splitlines()[-1]


def test_a_rank_that_fails_after_its_block_ends_the_job_once_another_needs_it():
    judge = Judge(2, may_restart=False, patience=10)
    judge.note_entering(1)
    judge.note_end(1, death(3), now=0, completed=1)
    assert judge.verdict(now=1000) is None
    judge.note_entering(2)
    assert judge.verdict(now=1000).status == 3


def test_suspended_jobs_run_on_and_end_with_the_unbroken_weights(tmp_path):
    deaths.check_suspensions(tmp_path, 12)


def test_ctrl_z_stops_the_ranks_and_they_go_on_with_the_command(tmp_path):
    (tmp_path / "train.py").write_text("import time; print('ready', flush=True); time.sleep(600)")
    words = (*RUN, "-n", "2", tmp_path / "train.py")
    with subprocess.Popen(words, stdout=subprocess.PIPE, preexec_fn=os.setpgrp) as job:
        try:
            job.stdout.readline(), job.stdout.readline()
            parent = psutil.Process(job.pid)
            everyone = [parent, *sorted(parent.children(), key=psutil.Process.create_time)[1:]]
            for number, status in [(signal.SIGTSTP, "stopped"), (signal.SIGCONT, "sleeping")] * 2:
                job.send_signal(number)
                jobs.until(lambda s=status: {each.status() for each in everyone} == {s}, status)
        finally:
            job.kill()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a PID namespace")
def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm_while_it_starts(run, tmp_path):
    need("unshare")
    container = ("unshare", "--pid", "--fork", "--kill-child")
    # LLVM's OpenMP looks itself up in /proc by its id, so give it a container's own if we may.
    with jobs.Command(*container, "--mount-proc", "true") as probe:
        container += ("--mount-proc",) if probe.finish() == 0 else ()
    code = """
        import os, subprocess, time
        orphan = int(subprocess.check_output("sleep 0.1 >&- & echo $!", shell=True))
        while True:
            os.kill(orphan, 0)  # which a zombie allows
            time.sleep(0.01)
    """
    assert "ProcessLookupError" in run(code, before=container, status=1)
    (tmp_path / "slow.py").write_text("import time; print('importing'); time.sleep(600)")
    with jobs.Command(*container, *RUN, "--preload", "slow", "train.py", cwd=tmp_path) as job:
        job.wait_for("importing")
        psutil.Process(job.process.pid).children()[0].terminate()
        assert job.finish() == 143


@pytest.mark.launcher
def test_under_srun_lightning_takes_its_ranks_from_the_command(run, monkeypatch):
    code = """
        import distctx, lightning_fabric
        with distctx.DistributedContext.auto() as ctx:
            fabric = lightning_fabric.Fabric(strategy="ddp", accelerator="cpu", devices=2)
            print(fabric.global_rank, "of", fabric.world_size, "under", ctx.launch_info.launcher)
    """
    test_slurm.use_test_cluster(monkeypatch)
    output = run(code, "-n", 2, before=("srun", "-N1", "-n1"))
    assert "0 of 2 under distctx" in output and "1 of 2 under distctx" in output


def test_a_preload_that_starts_the_driver_is_refused(run, tmp_path):
    (tmp_path / "library.py").write_text(
        "import os, torch\npid = os.getpid()\n"
        "torch.cuda._is_in_bad_fork = lambda: os.getpid() != pid"
    )
    assert "--preload library starts CUDA" in run("", "--preload", "library", status=1)


def test_nodes_of_one_name_make_one_job_and_need_a_shared_home_or_a_secret(two_hosts, tmp_path):
    (tmp_path / "train.py").write_text(
        "import distctx\nwith distctx.DistributedContext.auto() as ctx:\n"
        "    print(ctx.all_reduce(1), 'ranks on', ctx.num_nodes)"
    )
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts.ADDRESSES[0], "MASTER_PORT": 29500}

    def start(*homes):
        with contextlib.ExitStack() as stack:
            tasks = []
            for rank, (host, home) in enumerate(zip(two_hosts, homes, strict=True)):
                words = ("ip", "netns", "exec", host, *RUN, tmp_path / "train.py")
                own = {**env, "RANK": rank, "HOME": tmp_path / home}
                tasks.append(stack.enter_context(jobs.Command(*words, env=own)))
            return [(task.finish(), task.output) for task in tasks]

    for status, output in start("shared", "shared"):
        assert status == 0 and output.endswith("2 ranks on 2\n"), output
    for status, output in start("one", "other"):
        assert status == 1 and "Set DISTCTX_SECRET" in output.splitlines()[-1], output


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "50000 100000"}, 0.5),
        ({"job/cpu.max": "25000 100000", "job/step/cpu.max": "max 100000"}, 0.25),
        ({"cpu/cpu.cfs_quota_us": "75000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.75),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_limit_counts_as_its_cores(files, cores, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert local.usable_cores(tmp_path) == (cores or len(local.own_cores()))


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_ranks_that_are_confined_to_one_core_are_told(run):
    one_core = ("taskset", "-c", min(local.own_cores()))
    assert "--cpus-per-task" in run("", "-n", 2, before=one_core)


def test_the_port_is_reserved_on_every_address():
    with local.reserved_port() as port, socket.socket() as other, pytest.raises(OSError):
        other.bind(("127.0.0.2", port))


def test_a_job_starts_with_over_1024_descriptors_open(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    (tmp_path / "many.py").write_text(
        "import os, resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1110, 4096))\n"
        "kept = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]"
    )
    words = (*RUN, "--preload", "many", "train.py")
    with jobs.reserved_port() as port:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with (
            jobs.Command(*words, env={**env, "RANK": 0}, cwd=tmp_path) as first,
            jobs.Command(*words, env={**env, "RANK": 1}, cwd=tmp_path) as second,
        ):
            assert (first.finish(), second.finish(), second.output) == (0, 0, "ran\n")


def test_slow_calls_show_a_bar_on_the_leaders_terminal_and_a_warning_clears_its_line(tmp_path):
    code = """
        import time, torch, distctx
        from distctx._internal import terminal
        terminal._DELAY, terminal._REDRAW = 0.05, 0.01
        class Slow(torch.nn.Linear):
            def to(self, *args):
                return time.sleep(0.5) or self
            def state_dict(self, *args, **kwargs):
                return time.sleep(0.5) or super().state_dict(*args, **kwargs)
        with distctx.DistributedContext.auto() as ctx:
            model = Slow(1, 1)
            engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
            checkpoints = ctx.checkpoints("run", {"engine": engine})
            checkpoints.save(1)
            checkpoints.restore()
            terminal.logger.warning("careful")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(code))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    shown = bytearray()
    with subprocess.Popen([sys.executable, "train.py"], stderr=theirs, cwd=tmp_path) as job:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert job.returncode == 0, shown
    for text in (b"preparing the model: ", b"saving step 1: ", b"restoring: ", b"\r\x1b[Kcareful"):
        assert text in shown
