"""Flux's `flux run`."""

from collections.abc import Mapping

from distctx.launch import pmi_client
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import TableResolver


class FluxResolver(TableResolver):
    """The tasks of one Flux job."""

    name = "flux"
    markers = ("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    table = {
        "rank": "FLUX_TASK_RANK",
        "world_size": "FLUX_JOB_SIZE",
        "local_rank": "FLUX_TASK_LOCAL_ID",
        "num_nodes": "FLUX_JOB_NNODES",
    }
    job = ("FLUX_JOB_ID",)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Have rank 0 publish its host through Flux's PMI socket."""
        return pmi_client.find_leader(info, environ, timeout)
