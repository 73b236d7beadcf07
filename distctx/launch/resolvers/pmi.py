"""MPICH, Intel MPI and MVAPICH, and anything else that sets PMI_RANK."""

from collections.abc import Mapping
from typing import ClassVar

from distctx.launch import leader, pmi_client
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import TableResolver


class BarePmiResolver(TableResolver):
    """Any launcher that speaks PMI. It is tried after those that set PMI's variables too."""

    name = "pmi"
    markers: ClassVar[tuple[str, ...]] = ("PMI_RANK", "PMI_SIZE")
    table = {
        "rank": ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID"),
        "world_size": ("PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
        "local_rank": ("MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
        "local_world_size": ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    }
    job = ("PMI_JOBID",)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Have rank 0 publish its host through the launcher's PMI socket."""
        return leader.require_leader(
            pmi_client.find_leader(info, environ, timeout),
            "mpiexec -genv MASTER_ADDR <host> -genv MASTER_PORT <port> ...",
        )


class HydraResolver(BarePmiResolver):
    """The variables that only these launchers set, so they beat a scheduler around them."""

    markers = ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")
