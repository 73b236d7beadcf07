"""Running a function on ranks that nothing supervises, as under srun, and running a command.

The ranks fork from a server that has every library loaded, so no figure includes an import.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import cloudpickle
import torch

from distctx import DistributedContext
from distctx._internal import accelerator
from distctx.supervision import shipping
from distctx.supervision.local import reserved_port

ROOT = Path(__file__).parent.parent
DEADLINE = 1800
# Benchmarks run on the CPU whatever the machine has, unless they ask for `run_on_gpus`.
_GPUS = os.environ.setdefault("BENCHMARK_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["benchmarks.preloaded"])
#: multiprocessing loses a process's status if two threads ask for it at once.
_asking = threading.Lock()


@dataclasses.dataclass
class Ending:
    """How a rank's function has ended. `at` is on the machine's monotonic clock."""

    at: float
    value: object = None
    error: str | None = None


def wait_until(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"gave up after {seconds} s")
        time.sleep(0.005)
    return result


class Events:
    """Named moments, which the ranks of a job and its starter share through the job's folder."""

    def __init__(self, folder=None):
        self._folder = Path(folder or os.environ["JOB_FOLDER"])

    def mark(self, name):
        # A link appears together with its target, so nobody reads half of the time.
        (self._folder / name).symlink_to(repr(time.monotonic()))

    def wait_for(self, name):
        """The time at which `name` was marked."""
        wait_until((self._folder / name).is_symlink)
        return float(os.readlink(self._folder / name))


def _rank_main(pickled, environment, stem):
    os.setsid()
    os.environ.update(environment)
    with open(f"{stem}.log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    torch.set_num_threads(1)
    try:
        value = shipping.loads(pickled)()
        ending = Ending(time.monotonic(), value)
    except BaseException as error:
        ending = Ending(time.monotonic(), error=f"{type(error).__name__}: {error}")
        traceback.print_exc()
    Path(f"{stem}.ending").write_bytes(cloudpickle.dumps(ending))


def variables(rank, size):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}


class Job:
    """Runs `main()` in one process for each of `environments`. Leaving it ends them."""

    def __init__(self, main, environments):
        self._stack = contextlib.ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.events, self.processes = Events(self._folder), []
        port = self._stack.enter_context(reserved_port())
        for index, own in enumerate(environments):
            rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} if "RANK" in own else {}
            environment = {**rendezvous, "JOB_FOLDER": self._folder, **own}
            texts = {name: str(value) for name, value in environment.items()}
            arguments = (shipping.dumps(main), texts, self._folder / str(index))
            self.processes.append(_server.Process(target=_rank_main, args=arguments))
            with _asking:
                self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._stack:
            for process in self.processes:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its loader workers
            self.endings()

    def endings(self, indices=None, seconds=DEADLINE):
        """Wait for those processes, or for all. One that has died has None for its ending."""
        indices = range(len(self.processes)) if indices is None else indices

        def have_exited():
            with _asking:
                return not any(self.processes[index].is_alive() for index in indices)

        wait_until(have_exited, seconds)
        paths = (self._folder / f"{index}.ending" for index in indices)
        return [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    def output(self, index):
        return (self._folder / f"{index}.log").read_text(errors="replace")

    def values(self):
        """What each rank's function has returned. All of them must succeed."""
        endings = self.endings()
        for index, ending in enumerate(endings):
            if ending is None or ending.error:
                raise RuntimeError(f"process {index} has failed:\n{self.output(index)}")
        return [ending.value for ending in endings]


def start(function, size, **options):
    """A job that runs `function(ctx)`, in a block with these options."""

    def main():
        with DistributedContext.auto(**options) as ctx:
            return function(ctx)

    return Job(main, [variables(rank, size) for rank in range(size)])


def run(function, size, **options):
    """Each rank's `function(ctx)`."""
    with start(function, size, **options) as job:
        return job.values()


@functools.cache
def gpus():
    """The device type of this machine's GPUs, and how many of them a job of two ranks can use."""

    def look():
        kind = accelerator.present()
        return kind, min(accelerator.count(kind), 2) if kind else 0

    with Job(look, [{"CUDA_VISIBLE_DEVICES": _GPUS}]) as job:
        return job.values()[0]


def run_on_gpus(function, **options):
    """As `run` with two ranks, but on GPUs where there are any. With one, the ranks share it."""
    kind, count = gpus()
    if not count:
        return run(function, 2, **options)

    def main():
        device = f"{kind}:{int(os.environ['RANK']) % count}"
        with DistributedContext.auto(device=device, **options) as ctx:
            return function(ctx)

    environments = [{**variables(rank, 2), "CUDA_VISIBLE_DEVICES": _GPUS} for rank in range(2)]
    for rank, own in enumerate(environments if count == 1 else ()):
        # NCCL lets ranks share a card if it takes them for different hosts.
        own.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1)
    with Job(main, environments) as job:
        return job.values()


def run_bare(main, size):
    """Each rank's `main()`, with a launcher's variables and no block."""
    with Job(main, [variables(rank, size) for rank in range(size)]) as job:
        return job.values()


def run_alone(main):
    """`main()` in one fresh process, with no launcher."""
    with Job(main, [{}]) as job:
        return job.values()[0]


def run_python(*words):
    """The output of Python with these arguments, which must succeed."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, words)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **output) as process:
        try:
            printed, _ = process.communicate(timeout=DEADLINE)
        finally:
            process.terminate()  # not a kill, so that a launcher ends its ranks too
    if process.returncode:
        raise RuntimeError(f"{command} has failed:\n{printed}")
    return printed


def run_launcher(launcher, *words):
    """Run a script on two ranks, by "distctx run" or "torchrun"."""
    if launcher == "distctx run":
        return run_python("-m", "distctx", "run", "-n", 2, *words)
    with reserved_port() as port:
        rendezvous = ("--master-addr=127.0.0.1", f"--master-port={port}")
        return run_python("-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", *words)
