"""Faults to inject, and places for the other ranks to be when they strike."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from tests import jobs


def raise_key_error():
    jobs.announce("fault")
    raise KeyError("label")


def die():
    jobs.announce("fault")
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    jobs.announce("fault")
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_gil(seconds=600):
    jobs.announce("fault")
    ctypes.PyDLL(None).sleep(seconds)


def be_late():
    jobs.announce("fault")
    time.sleep(600)


def run_an_event_loop():
    """One that has a signal handler, and so takes the wake-up descriptor."""

    async def handle_a_signal():
        handled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, handled.set)
        signal.raise_signal(signal.SIGUSR2)
        await handled.wait()

    asyncio.run(handle_a_signal())


SPOILED_STDERR = ["closed", "broken", "full"]


def spoil_stderr(how):
    if how == "closed":
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        return sys.stderr.close()
    reading, writing = os.pipe2(os.O_NONBLOCK)
    if how == "broken":
        os.close(reading)
    with contextlib.suppress(OSError):
        while os.write(writing, bytes(4096)):
            pass
    os.set_blocking(writing, True)
    return os.dup2(writing, 2)


def _swallow_everything():
    while True:
        with contextlib.suppress(Exception):
            sum(range(1000))


def places(ctx):
    """Collective. Each place waits for every rank, or for ever."""
    model, group, half = ctx.wrap_ddp(nn.Linear(2, 2)), dist.new_group(), ctx.split("all")

    def in_guard():
        with ctx.leader_first():
            time.sleep(600)

    def wait_on_work():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()

    return {
        "a context call": lambda: ctx.all_reduce(torch.ones(1000)),
        "a split's call": half.barrier,
        "a guard": in_guard,
        "backward": lambda: model(torch.ones(1, 2)).sum().backward(),
        "a raw collective": lambda: dist.all_reduce(torch.ones(1), group=group),
        "an async collective": wait_on_work,
        "sleep": lambda: time.sleep(600),
        "plain python": _swallow_everything,
        "leaving": lambda: None,
    }


PLACES = [
    "a context call",
    "a split's call",
    "a guard",
    "backward",
    "a raw collective",
    "an async collective",
    "sleep",
    "plain python",
    "leaving",
]


def strike(fault, culprits, place):
    """A rank's function: the culprits do `fault` once the others have gone to `place`."""

    def rank(ctx):
        go = places(ctx)[place]
        if ctx.rank not in culprits:
            jobs.announce(f"going{ctx.rank}")
            return go()
        for other in set(range(ctx.world_size)) - set(culprits):
            jobs.wait_for(f"going{other}")
        return fault()

    return rank
