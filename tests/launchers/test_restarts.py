import sys

import pytest

from tests import jobs
from tests.launchers import test_mpi, test_slurm
from tests.launchers.conftest import need

pytestmark = pytest.mark.launcher
SCRIPT = """
import distctx
attempts = []

def train(ctx):
    attempts.append(None)
    ctx.barrier()  # or a slow rank might hear of the fault before it has counted the attempt
    if len(attempts) == ctx.rank + 1:
        raise ConnectionError("the data store hung up")
    total = ctx.all_reduce(len(attempts))
    ctx.print("attempts in all:", total)

distctx.run(train, max_restarts=2)
"""


@pytest.mark.parametrize("name", ["srun", "openmpi", "mpich", "torchrun"])
def test_run_restarts_under(name, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    with jobs.reserved_port() as port:
        launcher = {
            "srun": ("srun", "-N2", "-n2", sys.executable),
            "openmpi": (*test_mpi.OPEN_MPI, sys.executable),
            "mpich": (*test_mpi.MPICH, sys.executable),
            "torchrun": jobs.torchrun(port, "--nproc-per-node=2"),
        }[name]
        test_slurm.use_test_cluster(monkeypatch) if name == "srun" else need(launcher[0])
        output = jobs.command(*launcher, "train.py", cwd=tmp_path)
    assert "attempts in all: 6" in output and "restart 2 of 2: rank 1" in output
