"""HPE Cray's PALS mpiexec, usually under PBS."""

from distctx.launch.resolver import TableResolver


class PalsResolver(TableResolver):
    name = "pals"
    markers = ("PALS_RANKID",)
    table = {
        "rank": "PALS_RANKID",
        "world_size": "PMI_SIZE",
        "local_rank": "PALS_LOCAL_RANKID",
        "local_world_size": "PALS_LOCAL_SIZE",
        "node_rank": "PALS_NODEID",
    }
    job = ("PBS_JOBID", "PALS_APID")
