"""What the launchers run: `script.py MODE`."""

import ctypes
import os
import signal
import sys

from distctx import DistributedContext, RankFailure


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


if __name__ == "__main__":
    blocks()
    if sys.argv[1] == "kill":
        kill(int(sys.argv[2]))
    if sys.argv[1] == "mpi":
        mpi = ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
        say(f"MPI says {mpi.MPI_Init(None, None)} {mpi.MPI_Finalize()}")
