"""Resolvers for torchrun, `distctx run`, plain variables, explicit ranks and one process."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from distctx.errors import LaunchError, UsageError
from distctx.launch import pmi
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvReader, EnvResolver, TableResolver

# Plain RANK and WORLD_SIZE: the `deepspeed` command, Kubeflow, Ray Train, wrapper scripts.


class PlainResolver(TableResolver):
    """Reads RANK and WORLD_SIZE. Whatever those leave open is taken from one of `schedulers`."""

    name = "env"
    markers = ("RANK",)
    table = {
        "rank": "RANK",
        "world_size": "WORLD_SIZE",
        "local_rank": "LOCAL_RANK",
        "local_world_size": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
        "node_rank": ("CROSS_RANK", "NODE_RANK", "PET_NODE_RANK"),
        "num_nodes": "CROSS_SIZE",
    }

    def __init__(self, schedulers: Sequence[EnvResolver]) -> None:
        self._schedulers = schedulers

    def refine(self, env: EnvReader) -> None:
        """Add what Kubeflow, or a scheduler around a wrapper script, knows."""
        pods = env.text("PET_NNODES")
        if pods and ":" not in pods:  # "1:4" is an elastic range, not a count
            env.take("num_nodes", "PET_NNODES")
        per_pod = env.text("PET_NPROC_PER_NODE") or ""
        if per_pod.isdecimal() and int(per_pod) > 1 and "local_rank" not in env.values:
            raise env.refuse(
                "PET_NPROC_PER_NODE",
                "asks for several processes in each pod, but only one was started. Start the "
                "script with torchrun.",
            )
        if not (env.text("MASTER_ADDR") and env.text("MASTER_PORT")):
            self._ask_the_scheduler(env)

    def _ask_the_scheduler(self, env: EnvReader) -> None:
        # The scheduler's tasks may be whole nodes, so their number need not equal WORLD_SIZE.
        environ = ChainMap({"WORLD_SIZE": ""}, cast(Any, env.environ))
        for scheduler in self._schedulers:
            with contextlib.suppress(LaunchError):
                if around := scheduler.resolve(environ):
                    for field in ("master_addr", "master_port"):
                        if getattr(around, field):
                            env.put(field, getattr(around, field), field.upper())
                    if around.local_world_size == around.world_size == env.values.get("world_size"):
                        env.values.setdefault("master_addr", "127.0.0.1")
                    if not env.text("MASTER_PORT"):
                        env.job_id = around.job_id
                    return

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Use the PMI socket that a wrapper script under mpiexec or Flux has passed on, if any."""
        return pmi.find_leader(info, environ, timeout)


# torchrun, and what goes through it: `accelerate launch`, `fabric run`, Determined.


NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def set_by_launcher(info: LaunchInfo, environ: Mapping[str, str]) -> set[str]:
    """Return the names of NCCL's settings that the launcher has set, rather than the user.

    torchrun sets `NCCL_ERROR_HANDLING` to "1" unless the user has set it.
    """
    is_torchruns = info.launcher == "torchrun" and environ.get(NCCL_ERROR_HANDLING) == "1"
    return {NCCL_ERROR_HANDLING} if is_torchruns else set()


class TorchrunResolver(TableResolver):
    """The workers of one torchrun job."""

    name = "torchrun"
    markers = ("TORCHELASTIC_RUN_ID",)
    table = {
        "rank": "RANK",
        "world_size": "WORLD_SIZE",
        "local_rank": "LOCAL_RANK",
        "local_world_size": "LOCAL_WORLD_SIZE",
        "node_rank": "GROUP_RANK",
        "num_nodes": "GROUP_WORLD_SIZE",
    }

    def matches(self, env: EnvReader) -> bool:
        """Match torchrun, but not `distctx run`, which sets the same variables."""
        return super().matches(env) and env.text("TORCHELASTIC_RUN_ID") != RUN_ID

    def refine(self, env: EnvReader) -> None:
        """Name the job, unless torchrun's id is its placeholder."""
        if (run := env.text("TORCHELASTIC_RUN_ID")) != "none":
            env.job_id = run


def agent_listens_on(port: int, environ: Mapping[str, str]) -> bool:
    """Return whether torchrun's agent hosts the store on `port`, whichever resolver matched."""
    uses_agent = environ.get("TORCHELASTIC_USE_AGENT_STORE", "").strip() == "True"
    return uses_agent and environ.get("MASTER_PORT", "").strip() == str(port)


# The ranks that `distctx run` has started.


RUN_MARKER, RUN_ID = "DISTCTX_RESTART_COUNT", "distctx-run"


class RunResolver(TableResolver):
    """The ranks of `distctx run`. They get torchrun's variables, so plain torch scripts work."""

    name = "distctx"
    markers = (RUN_MARKER,)
    table = TorchrunResolver.table


# Ranks that the program itself knows.


class ExplicitResolver(EnvResolver):
    """A resolver for a program that knows its own rank, as under `torch.multiprocessing.spawn`.

    Args:
        rank: This process's rank, from 0.
        world_size: The number of processes.
        init_method: The address of the rendezvous, as "tcp://host:port" or "file:///path". Without
            it, the fields `master_addr` and `master_port` are used, or else the variables
            MASTER_ADDR and MASTER_PORT.
        **other_fields: Any other fields of `LaunchInfo`, such as `local_rank`.
    """

    name = "explicit"

    def __init__(
        self, rank: int, world_size: int, *, init_method: str | None = None, **other_fields: Any
    ) -> None:
        if unknown := other_fields.keys() - attrs.fields_dict(LaunchInfo).keys():
            raise UsageError(
                f"ExplicitResolver has no field {min(unknown)!r}. Choose from "
                f"{', '.join(attrs.fields_dict(LaunchInfo))}."
            )
        fields = {"launcher": self.name, **other_fields}
        self._info = LaunchInfo(rank=rank, world_size=world_size, init_method=init_method, **fields)

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo:
        """Return a `LaunchInfo` with the fields that this resolver was given.

        Args:
            environ: The environment variables. Only MASTER_ADDR and MASTER_PORT are read.
        """
        env = EnvReader(self.name, environ)
        if self._info.init_method in (None, "env://"):
            for field in ("master_addr", "master_port"):
                if getattr(self._info, field) is None:
                    env.take(field, field.upper())
        return attrs.evolve(self._info, **env.values)


# No launcher, and so one process. A launch that has lost its RANK must not end up here.


# What each variable is in a job of one process.
_SINGLE_PROCESS = {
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
        """Return rank 0 of 1, or raise if the variables show that more processes were intended."""
        env = EnvReader(self.name, environ)
        if (env.text("DISTCTX_LAUNCHER") or "").lower() != self.name:
            _refuse_partial_launch(env)
        return LaunchInfo(self.name, 0, 1, 0, 1, 0, 1)


def _refuse_partial_launch(env: EnvReader) -> None:
    for name, alone in _SINGLE_PROCESS.items():
        if env.number(name) not in (None, alone):
            raise env.refuse(
                name,
                "means several processes, but RANK is not set and no launcher was found. Set "
                f"RANK and WORLD_SIZE, start the script with torchrun, or unset {name}.",
            )
    for name in ("PET_NNODES", "PET_NPROC_PER_NODE"):
        most = (env.text(name) or "").rpartition(":")[2]
        if most.isdecimal() and int(most) > 1:
            raise env.refuse(
                name,
                "asks for several processes, but RANK is not set. Start the script with torchrun, "
                "which reads the PET_ variables.",
            )


def unused_allocation(environ: Mapping[str, str], ranks: int = 1, nodes: int = 1) -> str | None:
    """Return a hint if the job has fewer ranks or nodes than its scheduler has allocated."""
    env = EnvReader("single", environ)
    running = "one process" if ranks == 1 else f"{ranks} processes on {nodes} of the nodes"
    for name, command in _ALLOCATIONS.items():
        count = env.text(name) or ""
        used = nodes if name.endswith("_NODES") else ranks
        if count.isdecimal() and int(count) > used and not env.text("DISTCTX_LAUNCHER"):
            return (
                f"running {running} although {name}={count}. Start the script with {command} to "
                "use the whole allocation, or set DISTCTX_LAUNCHER=single if this is intended."
            )
    return None
