"""Azure ML's MPI jobs. Its PyTorch jobs set RANK and WORLD_SIZE."""

from distctx.launch.reading import Reading, split_port
from distctx.launch.resolvers.openmpi import OpenMpiResolver

_MASTERS = ("AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE")


class AzureMLResolver(OpenMpiResolver):
    name = "azureml"

    def matches(self, env: Reading) -> bool:
        return any(map(env.text, _MASTERS)) and super().matches(env)

    def refine(self, env: Reading) -> None:
        super().refine(env)
        name = next(filter(env.text, _MASTERS))
        host, _ = split_port(env.require(name))  # that port belongs to Azure Batch
        env.put("master_addr", env.host(name, host), name)
