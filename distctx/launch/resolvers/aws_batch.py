"""AWS Batch's multi-node parallel jobs."""

import socket
from collections.abc import Mapping

import attrs

from distctx.errors import LaunchError
from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_MAIN = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
_MAIN_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


class AwsBatchResolver(TableResolver):
    """One process on each node of a multi-node parallel job."""

    name = "aws-batch"
    markers = ("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    table = {
        "rank": "AWS_BATCH_JOB_NODE_INDEX",
        "world_size": "AWS_BATCH_JOB_NUM_NODES",
        "master_addr": _MAIN_ADDRESS,
    }

    def refine(self, env: Reading) -> None:
        """Make the main node rank 0, and name the job."""
        # Only the main node's address is known, so it trades ranks with node 0.
        main = env.number(_MAIN) or 0
        if main and main >= env.values.get("world_size", main + 1):
            raise env.refuse(_MAIN, "is not below AWS_BATCH_JOB_NUM_NODES. Leave both as given.")
        if env.values.get("rank") in (0, main):
            env.values["rank"] = main - env.values["rank"]
        if job := env.text("AWS_BATCH_JOB_ID"):  # each node's id ends in '#<index>'
            env.job_id = f"{job.partition('#')[0]}.{env.text('AWS_BATCH_JOB_ATTEMPT') or 1}"
        env.one_per_node()

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """AWS tells only the child nodes the main node's address."""
        if not info.master_addr and info.rank != 0:
            raise LaunchError(
                f"{_MAIN_ADDRESS} is not set, though AWS Batch gives it to every child node, so "
                f"rank {info.rank} cannot find rank 0. Pass it on to this process unchanged, or "
                "set MASTER_ADDR to the main node's address."
            )
        host = info.master_addr or socket.gethostname()
        return leader.with_torchs_port(attrs.evolve(info, master_addr=host))
