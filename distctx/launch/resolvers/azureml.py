"""Azure ML's MPI jobs. Its PyTorch jobs set RANK and WORLD_SIZE."""

from collections.abc import Mapping

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading, split_port
from distctx.launch.resolvers.openmpi import OpenMpiResolver

_MASTERS = ("AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE")


class AzureMLResolver(OpenMpiResolver):
    """Open MPI's ranks, with the leader's host from Azure Batch."""

    name = "azureml"

    def matches(self, env: Reading) -> bool:
        """Azure's own variable must be set as well as Open MPI's."""
        return any(map(env.text, _MASTERS)) and super().matches(env)

    def refine(self, env: Reading) -> None:
        """Take the leader's host from Azure's variable."""
        super().refine(env)
        name = next(filter(env.text, _MASTERS))
        host, _ = split_port(env.require(name))  # that port belongs to Azure Batch
        env.put("master_addr", env.host(name, host), name)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """The job has its hosts to itself, so only the port can be missing."""
        return leader.with_torchs_port(info)
