"""Flux's `flux run`."""

from distctx.launch.resolver import TableResolver


class FluxResolver(TableResolver):
    name = "flux"
    markers = ("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    table = {
        "rank": "FLUX_TASK_RANK",
        "world_size": "FLUX_JOB_SIZE",
        "local_rank": "FLUX_TASK_LOCAL_ID",
        "num_nodes": "FLUX_JOB_NNODES",
    }
    job = ("FLUX_JOB_ID",)
