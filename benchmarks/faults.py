"""Each fault on rank 1 of 3, with no supervisor: how soon the rest know, and what."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import peers, ranks
from distctx import DistributedContext, Timeouts

LIBRARIES = ("distctx", "torch", "Accelerate", "Fabric", "Ignite")
PATIENCE = 6
LIMIT = 3
TWO_HOSTS = ranks.ROOT / ".ci" / "two-hosts"
CLONE_NEWNET = 0x40000000


def calls(reduce, barrier, wrap):
    return types.SimpleNamespace(reduce=reduce, barrier=barrier, wrap=wrap)


@contextlib.contextmanager
def library(name, limit):
    """`limit` names the timeout that is scaled down, if any. The peers have only one."""
    if name == "distctx":
        with DistributedContext.auto(timeouts=Timeouts(**({limit: LIMIT} if limit else {}))) as ctx:
            yield calls(ctx.all_reduce, ctx.barrier, ctx.wrap_ddp)
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=LIMIT if limit else 1800))
    if name == "Accelerate":
        made = peers.accelerator()
        yield calls(made.reduce, made.wait_for_everyone, made.prepare)
    elif name == "Fabric":
        made = peers.fabric()
        yield calls(made.all_reduce, made.barrier, made.setup_module)
    elif name == "Ignite":
        made = peers.ignite()
        yield calls(made.all_reduce, made.barrier, made.auto_model)
    else:
        yield calls(dist.all_reduce, dist.barrier, nn.parallel.DistributedDataParallel)


def raise_an_error(lib):
    raise KeyError("label")


def signal_itself(number):
    ranks.Events().mark("fault")
    signal.raise_signal(number)


def die_with_workers(lib):
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
    next(batches)
    signal_itself(signal.SIGKILL)


def drop_off(lib):
    subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
    ranks.Events().mark("fault")
    time.sleep(600)


def at_once(action):
    """A fault that begins with `action`, and needs no preparation."""

    def fault(lib):
        ranks.Events().mark("fault")
        action(lib)

    return fault


# name: (what rank 1 does, whether the others are in backward, the target or its limit)
RUNNING = {
    "raises": (at_once(raise_an_error), True, 1),
    "is killed": (lambda lib: signal_itself(signal.SIGKILL), True, 2),
    "is killed, with loader workers": (die_with_workers, True, 2),
    "drops off the network": (drop_off, False, "unreachable"),
    "freezes": (lambda lib: signal_itself(signal.SIGSTOP), False, "unresponsive"),
    "holds the GIL": (at_once(lambda lib: ctypes.PyDLL(None).sleep(600)), False, "unresponsive"),
    "is late": (at_once(lambda lib: time.sleep(600)), False, "collective"),
    "calls another collective": (at_once(lambda lib: lib.barrier()), False, 1),
    "passes another shape": (at_once(lambda lib: lib.reduce(torch.ones(3))), False, 1),
    "leaves early": (at_once(lambda lib: None), False, 1),
    "skips a backward pass": (at_once(lambda lib: lib.reduce(torch.ones(2))), True, 3),
}
# name: (each process's rank and world size, whether the port is taken, the target or its limit)
STARTING = {
    "never starts": ([(0, 3), (2, 3)], False, "startup"),
    "starts twice": ([(0, 3), (1, 3), (1, 3)], False, 2),
    "has another world size": ([(0, 3), (1, 4), (2, 3)], False, 2),
    "(the port is taken)": ([(0, 3), (1, 3), (2, 3)], True, 2),
}


def train(name, limit, fault, in_backward):
    if "HOST" in os.environ:
        with open(f"/run/netns/{os.environ['HOST']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    with library(name, limit) as lib:
        model = lib.wrap(nn.Linear(2, 2))
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
        time.sleep(0.3)  # the last heartbeat then tells where the rank is
        if os.environ["RANK"] == "1":
            fault(lib)
        elif in_backward:
            model(torch.ones(1, 2)).sum().backward()
        else:
            lib.reduce(torch.ones(2))


def start(name, limit):
    events = ranks.Events()
    events.mark(f"up{os.getpid()}")
    events.wait_for("fault")
    with library(name, limit) as lib:
        lib.barrier()


@contextlib.contextmanager
def on_two_hosts():
    """The variables of three ranks, of which rank 1 has a network namespace to itself."""
    hosts = f"distctx{os.getpid()}"
    try:
        subprocess.run(["bash", TWO_HOSTS, "add", hosts], check=True)
        yield [
            {
                **ranks.variables(rank, 3),
                "LOCAL_RANK": rank // 2,
                "LOCAL_WORLD_SIZE": 2 - rank % 2,
                "HOST": f"{hosts}-{1 + rank % 2}",
                "MASTER_ADDR": "198.18.0.1",
                "GLOO_SOCKET_IFNAME": "wire",
            }
            for rank in range(3)
        ]
    finally:
        subprocess.run(["bash", TWO_HOSTS, "delete", hosts], check=True)


def while_running(name, limit, fault, in_backward):
    on_one_host = contextlib.nullcontext([ranks.variables(rank, 3) for rank in range(3)])
    with (
        on_two_hosts() if fault is drop_off else on_one_host as environments,
        ranks.Job(lambda: train(name, limit, fault, in_backward), environments) as job,
    ):
        return judge(job, survivors=[0, 2])


def while_starting(name, limit, pairs, is_port_taken):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = {"MASTER_PORT": stranger.getsockname()[1]} if is_port_taken else {}
        environments = [{**ranks.variables(*pair), **port} for pair in pairs]
        with ranks.Job(lambda: start(name, limit), environments) as job:
            for process in job.processes:
                job.events.wait_for(f"up{process.pid}")
            job.events.mark("fault")
            return judge(job, survivors=range(len(pairs)))


def judge(job, survivors):
    struck = job.events.wait_for("fault")
    try:
        endings = job.endings(survivors, PATIENCE)
    except TimeoutError:
        return "hangs"
    if any(each and not each.error for each in endings):
        return "no error"
    if None in endings:
        return "crashes"
    texts = [each.error for each in endings]
    clues = {"rank": r"rank 1\b(?! of)", "line": r'faults\.py(:|", line )\d+', "port": r"port \d+ "}
    told = [clue for clue, found in clues.items() if all(re.search(found, t) for t in texts)]
    return f"{max(each.at for each in endings) - struck:.2f} s, {' and '.join(told) or 'no name'}"


def row(kind, target, measure, *arguments):
    limit = target if isinstance(target, str) else None
    cells = {name: measure(name, limit, *arguments) for name in LIBRARIES}
    return {"rank 1": kind, "target": f"`{limit}`" if limit else f"{target} s", **cells}


def run():
    running = [row(k, target, while_running, *how) for k, (*how, target) in RUNNING.items()]
    return running + [
        row(k, target, while_starting, *how) for k, (*how, target) in STARTING.items()
    ]
