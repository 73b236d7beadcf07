"""submitit's local executor. On a cluster submitit uses srun, which is Slurm's resolver's job."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class SubmititResolver(TableResolver):
    """The tasks of one local job, which all run on this machine."""

    name = "submitit"
    markers = ("SUBMITIT_LOCAL_GLOBALID",)
    table = {
        "rank": "SUBMITIT_LOCAL_GLOBALID",
        "world_size": "SUBMITIT_LOCAL_NTASKS",
        "local_world_size": "SUBMITIT_LOCAL_NTASKS",
    }
    job = ("SUBMITIT_LOCAL_JOB_ID",)

    def matches(self, env: Reading) -> bool:
        """A Slurm job that a local task has submitted inherits these variables."""
        return super().matches(env) and env.text("SUBMITIT_EXECUTOR") in (None, "local")
