"""Open MPI's mpirun. OMPI_COMM_WORLD_NODE_RANK counts within a node, so it is not used."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class OpenMpiResolver(TableResolver):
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
        # This counts the allocation's nodes, some of which may run no rank.
        nodes = env.number("OMPI_MCA_orte_num_nodes")
        if nodes and nodes <= env.values.get("world_size", 0):
            env.put("num_nodes", nodes, "OMPI_MCA_orte_num_nodes")
