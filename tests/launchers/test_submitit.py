import sys

import pytest

from distctx import resolve
from tests import jobs

SCRIPT = """
import submitit
from distctx import DistributedContext

def task():
    with DistributedContext.auto() as ctx:
        return ctx.launch_info.launcher, ctx.local_rank, ctx.all_reduce(1)

executor = submitit.LocalExecutor("logs")
executor.update_parameters(tasks_per_node=2, timeout_min=4)
print(executor.submit(task).results())
"""


def test_the_local_executors_tasks_are_one_job(tmp_path):
    pytest.importorskip("submitit")
    output = jobs.command(sys.executable, "-c", SCRIPT, cwd=tmp_path)
    assert "[('submitit', 0, 2), ('submitit', 1, 2)]" in output


def test_a_slurm_job_that_a_local_task_submitted_is_slurms():
    inherited = {"SUBMITIT_LOCAL_GLOBALID": "0", "SUBMITIT_LOCAL_NTASKS": "1"}
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
    assert resolve({**inherited, **step, "SUBMITIT_EXECUTOR": "slurm"}).launcher == "slurm"
    assert resolve({**inherited, **step, "SUBMITIT_EXECUTOR": "local"}).launcher == "submitit"
