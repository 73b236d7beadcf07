"""HPE Cray's PALS mpiexec, usually under PBS."""

from collections.abc import Mapping

import attrs

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import TableResolver


class PalsResolver(TableResolver):
    """The processes of one PALS application."""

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

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Rank 0 runs on the first host of PBS's node file."""
        if info.master_addr:
            return info
        first = next(iter(leader.hosts_in_file(environ.get("PBS_NODEFILE"))), None)
        return attrs.evolve(info, master_addr=first)
