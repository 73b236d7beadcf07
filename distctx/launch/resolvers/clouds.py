"""Resolvers for the training jobs of cloud platforms."""

from __future__ import annotations

import socket
from collections.abc import Mapping

import attrs

from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvReader, TableResolver, split_port
from distctx.launch.resolvers.mpi import OpenMpiResolver


class _DedicatedHostsResolver(TableResolver):
    """A platform that names the host of rank 0, and never runs two jobs on one host."""

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Use torch's default port if nothing else gives one, since no other job can hold it."""
        if info.master_port or info.job_id:
            return info
        return attrs.evolve(info, master_port=29500)


# AWS Batch's multi-node parallel jobs.


_MAIN = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
_MAIN_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


class AwsBatchResolver(_DedicatedHostsResolver):
    """One process on each node of a multi-node parallel job."""

    name = "aws-batch"
    markers = ("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    table = {
        "rank": "AWS_BATCH_JOB_NODE_INDEX",
        "world_size": "AWS_BATCH_JOB_NUM_NODES",
        "master_addr": _MAIN_ADDRESS,
    }

    def refine(self, env: EnvReader) -> None:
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
        """Use the main node's own host name, since AWS gives its address only to other nodes."""
        if not info.master_addr and info.rank != 0:
            raise LaunchError(
                f"{_MAIN_ADDRESS} is not set, though AWS Batch gives it to every child node, so "
                f"rank {info.rank} cannot find rank 0. Pass it on to this process unchanged, or "
                "set MASTER_ADDR to the main node's address."
            )
        host = info.master_addr or socket.gethostname()
        return super().find_leader(attrs.evolve(info, master_addr=host), environ, timeout)


# Azure ML's MPI jobs. Its PyTorch jobs set RANK and WORLD_SIZE.


_MASTERS = ("AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE")


class AzureMLResolver(_DedicatedHostsResolver, OpenMpiResolver):
    """Open MPI's ranks, with the leader's host from Azure Batch."""

    name = "azureml"

    def matches(self, env: EnvReader) -> bool:
        """Azure's own variable must be set as well as Open MPI's."""
        return any(map(env.text, _MASTERS)) and super().matches(env)

    def refine(self, env: EnvReader) -> None:
        """Take the leader's host from Azure's variable."""
        super().refine(env)
        name = next(filter(env.text, _MASTERS))
        host, _ = split_port(env.require(name))  # that port belongs to Azure Batch
        env.put("master_addr", env.host(name, host), name)


# OpenPAI. The tasks of one role are the job, and may share a host.


_PLATFORM_LABELS = ("ssh", "http")


class OpenPaiResolver(_DedicatedHostsResolver):
    """The tasks of this task's role."""

    name = "openpai"
    markers = ("PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX",)
    table = {"rank": "PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX"}
    job = ("PAI_JOB_NAME",)

    def refine(self, env: EnvReader) -> None:
        """Read the variables whose names contain the role."""
        role = env.require("PAI_CURRENT_TASK_ROLE_NAME")
        env.take("world_size", f"PAI_TASK_ROLE_TASK_COUNT_{role}")
        env.take("master_addr", f"PAI_HOST_IP_{role}_0")
        if name := _port_variable(env, role):
            env.put("master_port", env.number(name, env.require(name).split(",")[0]), name)


def _port_variable(env: EnvReader, role: str) -> str | None:
    """Return the variable with rank 0's port: any whose label the job's author has chosen."""
    for prefix, suffix in ((f"PAI_PORT_LIST_{role}_0_", ""), (f"PAI_{role}_0_", "_PORT")):
        labels = {
            name.removeprefix(prefix).removesuffix(suffix): name
            for name in env.environ
            if name.startswith(prefix) and name.endswith(suffix) and env.text(name)
        }
        if own := sorted(labels.keys() - _PLATFORM_LABELS):
            return labels.get("distributed_sync_port", labels[own[0]])
    return None


# Amazon SageMaker training jobs. Its order of hosts ('algo-10' before 'algo-2') is kept.


class SageMakerResolver(_DedicatedHostsResolver):
    """One process on each host of a training job."""

    name = "sagemaker"
    markers = ("SM_HOSTS", "SM_CURRENT_HOST")
    table = {"master_port": "SM_MASTER_PORT"}
    job = ("TRAINING_JOB_NAME",)

    def refine(self, env: EnvReader) -> None:
        """The rank is this host's place in the list of hosts."""
        hosts, current = env.json("SM_HOSTS"), env.require("SM_CURRENT_HOST")
        if not isinstance(hosts, list) or current not in hosts:
            problem = f"does not list SM_CURRENT_HOST={current!r}. Leave both as given."
            raise env.refuse("SM_HOSTS", problem)
        env.put("rank", hosts.index(current), "SM_CURRENT_HOST")
        env.put("world_size", len(hosts), "SM_HOSTS")
        env.put("master_addr", env.host("SM_HOSTS", str(hosts[0])), "SM_HOSTS")
        env.take("master_addr", "SM_MASTER_ADDR")
        env.one_per_node()


# SkyPilot tasks.


_IPS = "SKYPILOT_NODE_IPS"


class SkyPilotResolver(_DedicatedHostsResolver):
    """One process on each node of a task."""

    name = "skypilot"
    markers = ("SKYPILOT_NODE_RANK",)
    table = {"rank": "SKYPILOT_NODE_RANK"}
    job = ("SKYPILOT_TASK_ID",)

    def refine(self, env: EnvReader) -> None:
        """The size and the leader come from the list of addresses."""
        addresses = env.require(_IPS).split()
        if env.number("SKYPILOT_NUM_NODES") not in (None, len(addresses)):
            raise env.refuse(_IPS, "does not list SKYPILOT_NUM_NODES nodes. Leave both as given.")
        env.put("world_size", len(addresses), f"the length of {_IPS}")
        env.put("master_addr", env.host(_IPS, addresses[0]), _IPS)
        env.one_per_node()


# Google Vertex AI. The first two pools train; later ones are servers and evaluators.


_SPEC = "CLUSTER_SPEC"
_POOLS = ("workerpool0", "workerpool1")


class VertexResolver(_DedicatedHostsResolver):
    """One process on each machine of the training pools."""

    name = "vertex"
    markers = (_SPEC,)
    job = ("CLOUD_ML_JOB_ID",)

    def refine(self, env: EnvReader) -> None:
        """Everything comes from the cluster's JSON description."""
        spec = env.json(_SPEC)
        try:
            workers = [
                (pool, index, address)
                for pool in _POOLS
                for index, address in enumerate(spec["cluster"].get(pool, []))
            ]
            task = (spec["task"]["type"], int(spec["task"]["index"]))
            rank = [worker[:2] for worker in workers].index(task)
            host, port = split_port(workers[0][2])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise env.refuse(
                _SPEC,
                "does not place this task in workerpool0 or workerpool1. Run the training script "
                "in those pools only.",
            ) from None
        env.put("rank", rank, _SPEC)
        env.put("world_size", len(workers), _SPEC)
        env.put("master_addr", env.host(_SPEC, host), _SPEC)
        if port:
            env.put("master_port", env.number(_SPEC, port), _SPEC)
        env.one_per_node()
