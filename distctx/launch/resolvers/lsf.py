"""LSF's jsrun."""

from distctx.launch.resolver import TableResolver


class LsfResolver(TableResolver):
    name = "lsf"
    markers = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
    table = {
        "rank": "JSM_NAMESPACE_RANK",
        "world_size": "JSM_NAMESPACE_SIZE",
        "local_rank": "JSM_NAMESPACE_LOCAL_RANK",
        "local_world_size": "JSM_NAMESPACE_LOCAL_SIZE",
    }
    job = ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")
