"""Open MPI's mpirun. OMPI_COMM_WORLD_NODE_RANK counts within a node, so it is not used."""

from collections.abc import Mapping

import attrs

from distctx.launch import leader, pmix_client
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class OpenMpiResolver(TableResolver):
    """The processes of one mpirun."""

    name = "openmpi"
    markers = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    table = {
        "rank": "OMPI_COMM_WORLD_RANK",
        "world_size": "OMPI_COMM_WORLD_SIZE",
        "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
        "local_world_size": "OMPI_COMM_WORLD_LOCAL_SIZE",
    }
    job = ("PMIX_NAMESPACE",)

    def refine(self, env: Reading) -> None:
        """Take the number of nodes, where it can be trusted."""
        # This counts the allocation's nodes, some of which may run no rank.
        nodes = env.number("OMPI_MCA_orte_num_nodes")
        if nodes and nodes <= env.values.get("world_size", 0):
            env.put("num_nodes", nodes, "OMPI_MCA_orte_num_nodes")

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Ask mpirun's PMIx server for rank 0's host."""
        host = info.master_addr or pmix_client.leaders_host(environ)
        return leader.require_leader(
            attrs.evolve(info, master_addr=host),
            "mpirun -x MASTER_ADDR=<host> -x MASTER_PORT=<port> ...",
        )
