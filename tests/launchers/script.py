"""What the launchers run: `script.py MODE`."""

import ctypes
import os
import signal
import sys
import time

from distctx import DistctxError, DistributedContext, RankFailure, Timeouts


def say(text):
    os.write(1, f"{text}\n".encode())


def blocks():
    for number in range(2):
        with DistributedContext.auto() as ctx:
            say(f"block {number}: {ctx.launch_info.launcher} {ctx.all_reduce(1)}/{ctx.num_nodes}")


def kill(victim):
    try:
        with DistributedContext.auto() as ctx:
            ctx.barrier()
            if ctx.rank == victim and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            say(f"finished with {ctx.all_reduce(1)}")
    except RankFailure as failure:
        say(f"rank {ctx.rank} knows that rank {failure.rank} {failure.kind}")
        raise


def lose(how, victim):
    """The victim freezes, or sleeps while the test cuts its host off."""
    timeouts = Timeouts(unresponsive=5) if how == "freeze" else Timeouts(unreachable=4)
    try:
        with DistributedContext.auto(timeouts=timeouts) as ctx:
            ctx.barrier()
            say("joined")
            if ctx.rank == victim:
                os.kill(os.getpid(), signal.SIGSTOP) if how == "freeze" else time.sleep(600)
            ctx.barrier()
    except RankFailure as failure:
        say(f"rank {ctx.rank} knows that rank {failure.rank} {failure.kind}")
        raise


def faults():
    """Each fault of rank 1 in a block of its own. Prints what rank 0 is told."""
    import torch

    for fault in (lambda ctx: {}["label"], lambda ctx: ctx.any(1), lambda ctx: time.sleep(600)):
        try:
            with DistributedContext.auto() as ctx:
                model = ctx.wrap_ddp(torch.nn.Linear(1, 1))
                with DistributedContext.auto(timeouts=Timeouts(collective=5)):
                    fault(ctx) if ctx.rank == 1 else model(torch.ones(1)).backward()
        except (DistctxError, KeyError) as error:
            if ctx.is_leader:
                say(f"{type(error).__name__} names rank 1: {'rank 1 (' in str(error)}")
    with DistributedContext.auto() as ctx:
        say("waiting for Ctrl-C")
        time.sleep(600) if ctx.rank == 1 else ctx.barrier()


if __name__ == "__main__":
    blocks()
    if sys.argv[1] == "kill":
        kill(int(sys.argv[2]))
    if sys.argv[1] in ("freeze", "unplug"):
        lose(sys.argv[1], int(sys.argv[2]))
    if sys.argv[1] == "faults":
        faults()
    if sys.argv[1] == "mpi":
        mpi = ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
        say(f"MPI says {mpi.MPI_Init(None, None)} {mpi.MPI_Finalize()}")
