"""No launcher: one process. A launch that lost its ranks must not end up here."""

from collections.abc import Mapping

from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import EnvResolver

# What each variable is in a job of one process.
_ALONE = {
    "WORLD_SIZE": 1,
    "LOCAL_RANK": 0,
    "LOCAL_WORLD_SIZE": 1,
    "GROUP_RANK": 0,
    "NODE_RANK": 0,
}
# The variable that counts an allocation's tasks, and the command that starts them.
_ALLOCATIONS = {
    "SLURM_NTASKS": "srun",
    "SLURM_JOB_NUM_NODES": "srun",
    "LSB_DJOB_NUMPROC": "jsrun or mpirun",
    "PBS_NP": "mpiexec",
}


class SingleResolver(EnvResolver):
    """The last resort, which always matches."""

    name = "single"

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo:
        """Rank 0 of 1, unless the variables show that more were meant."""
        env = Reading(self.name, environ)
        if (env.text("DISTCTX_LAUNCHER") or "").lower() != self.name:
            _refuse_half_a_launch(env)
        return LaunchInfo(self.name, 0, 1, 0, 1, 0, 1)


def _refuse_half_a_launch(env: Reading) -> None:
    for name, alone in _ALONE.items():
        if env.number(name) not in (None, alone):
            raise env.refuse(
                name,
                "means several processes, but RANK is not set and no launcher was found. Set "
                f"RANK and WORLD_SIZE, start the script with torchrun, or unset {name}.",
            )
    for name in ("PET_NNODES", "PET_NPROC_PER_NODE"):
        most = (env.text(name) or "").rpartition(":")[2]
        if most.isdecimal() and int(most) > 1:
            raise LaunchError(
                f"{name}={env.text(name)!r} asks for several processes, but RANK is not set. "
                "Start the script with torchrun, which reads the PET_ variables."
            )


def unused_allocation(environ: Mapping[str, str], ranks: int = 1, nodes: int = 1) -> str | None:
    """A hint for a job of so many ranks and nodes that runs in an allocation made for more."""
    env = Reading("single", environ)
    running = "one process" if ranks == 1 else f"{ranks} processes on {nodes} of the nodes"
    for name, command in _ALLOCATIONS.items():
        count = env.text(name) or ""
        used = nodes if name.endswith("_NODES") else ranks
        if count.isdecimal() and int(count) > used and not env.text("DISTCTX_LAUNCHER"):
            return (
                f"running {running} although {name}={count}. Start the script with {command} "
                "to use the whole allocation, or set DISTCTX_LAUNCHER=single to say that you "
                "mean it."
            )
    return None
