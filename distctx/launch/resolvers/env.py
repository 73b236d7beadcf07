"""Plain RANK and WORLD_SIZE: the `deepspeed` command, Kubeflow, Ray Train, wrapper scripts."""

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, cast

from distctx.errors import LaunchError
from distctx.launch import pmi_client
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import EnvResolver, TableResolver


class PlainResolver(TableResolver):
    """Ranks from torch's own variables. `schedulers` are asked for what those leave out."""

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

    def refine(self, env: Reading) -> None:
        """Add what Kubeflow, or a scheduler around a wrapper script, knows."""
        self._kubeflow(env)
        if not (env.text("MASTER_ADDR") and env.text("MASTER_PORT")):
            self._ask_the_scheduler(env)

    def _kubeflow(self, env: Reading) -> None:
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

    def _ask_the_scheduler(self, env: Reading) -> None:
        # Its tasks may be whole nodes, so their number need not be WORLD_SIZE.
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
        """A wrapper script under mpiexec or Flux leaves their PMI socket to us."""
        return pmi_client.find_leader(info, environ, timeout)
