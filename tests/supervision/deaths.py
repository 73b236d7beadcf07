"""A job under `distctx run` whose ranks die at random places, and what must hold of it."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from tests import jobs

SCRIPT = Path(__file__).with_name("dying_script.py")
PLACES = ("starting", "entering", "restoring", "training", "training", "saving", "saving")
OPEN_MPI = (
    *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2),
    *("--mca", "oob_tcp_if_include", "lo"),
)
#: Each gives two ranks: by one parent in a shell, and by one for each task under a launcher.
LAUNCHERS = {
    "shell": ((), ("-n", 2)),
    "Slurm": (("srun", "-N2", "-n2"), ()),
    "Open MPI": (OPEN_MPI, ()),
    "MPICH": (("mpiexec.mpich", "-iface", "lo", "-n", 2), ()),
}
PRELOADS = {
    "torch": (),
    "fsdp": ("torch.distributed.fsdp",),
    # Every start of ZeRO imports the second, which takes three seconds.
    "deepspeed": ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer"),
}


def draw(seed, count):
    """For each attempt: the rank that dies, where, and how."""
    rng, deaths = random.Random(seed), []
    for _ in range(count):
        place = rng.choice(PLACES)
        # Only the other ranks' watchdogs can tell that a rank is frozen.
        ways = ["kill"] * 5 + ["segfault"] * 4 + ["freeze"] * (place != "starting")
        ways += ["worker"] * 4 * (place == "training")
        deaths.append((rng.randrange(2), place, rng.choice(ways)))
    return deaths


def train(folder, deaths, steps, backend="torch", launcher="shell"):
    """Run the job to its end. Returns its weights, and how often it was restarted."""
    folder.mkdir(parents=True)
    outer, count = LAUNCHERS[launcher]
    preloads = [word for name in PRELOADS[backend] for word in ("--preload", name)]
    command = (sys.executable, "-m", "distctx", "run", *count, "--max-restarts", len(deaths))
    env = {"DISTCTX_BACKEND": backend, "DISTCTX_TIMEOUT_UNRESPONSIVE": 8, "DS_ACCELERATOR": "cpu"}
    words = (*outer, *command, *preloads, SCRIPT, json.dumps(deaths), steps)
    with jobs.Command(*words, cwd=folder, env=env) as job:
        assert job.finish(jobs.DEADLINE + 60 * len(deaths)) == 0, job.output
        restarts = job.output.count("distctx run: restart")
    left = [pid for pid in map(int, (folder / "pids").read_text().split()) if _runs_in(pid, folder)]
    assert not left, f"the processes {left} have outlived the command"
    return torch.load(folder / "model.pt"), restarts


def check_suspensions(folder, count):
    """Suspend and resume every process of a job as Slurm does, `count` times while it trains."""
    unbroken, _ = train(folder / "unbroken", [], 2 * count)
    words = (sys.executable, "-m", "distctx", "run", "-n", "2", SCRIPT, "[]", str(2 * count))
    env = {**os.environ, "OMP_NUM_THREADS": "1", "WAIT_AT_EACH_STEP": "1"}
    # In a process group of its own, as SIGTSTP does not stop one that a session's leader heads.
    with subprocess.Popen(words, cwd=folder, env=env, preexec_fn=os.setpgrp) as job:
        try:
            for step in range(count):
                jobs.wait_for(f"step-{2 * step}", folder)
                everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
                jobs.announce(f"go-{2 * step}", folder)
                gap = (0, 0.0001, 0.001, 0.02)[step % 4]
                for number, pause in (
                    (signal.SIGTSTP, gap),
                    (signal.SIGSTOP, 0.05),
                    (signal.SIGCONT, 0),
                ):
                    for process in everyone:
                        process.send_signal(number)
                    time.sleep(pause)
                jobs.announce(f"go-{2 * step + 1}", folder)
            assert job.wait(jobs.DEADLINE) == 0
            assert not any(map(jobs.is_running, everyone))
        finally:
            job.kill()
    torch.testing.assert_close(torch.load(folder / "model.pt"), unbroken, rtol=0, atol=0)


def _runs_in(pid, folder):
    try:
        return Path(psutil.Process(pid).cwd()) == folder
    except psutil.Error:
        return False
