"""LSF's jsrun."""

from collections.abc import Mapping

import attrs

from distctx.launch import leader, pmix_client
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import TableResolver


class LsfResolver(TableResolver):
    """The tasks of one jsrun step."""

    name = "lsf"
    markers = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
    table = {
        "rank": "JSM_NAMESPACE_RANK",
        "world_size": "JSM_NAMESPACE_SIZE",
        "local_rank": "JSM_NAMESPACE_LOCAL_RANK",
        "local_world_size": "JSM_NAMESPACE_LOCAL_SIZE",
    }
    job = ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Ask jsrun's PMIx server for rank 0's host, or else read LSF's list of hosts."""
        host = info.master_addr or pmix_client.leaders_host(environ)
        return attrs.evolve(info, master_addr=host or _first_compute_host(info, environ))


def _first_compute_host(info: LaunchInfo, environ: Mapping[str, str]) -> str | None:
    hosts = leader.hosts_in_file(environ.get("LSB_DJOB_RANKFILE"))
    hosts = hosts or environ.get("LSB_HOSTS", "").split()
    # jsrun's launch node comes first, with one slot, and runs no rank.
    if len(hosts) > info.world_size and hosts.count(hosts[0]) == 1:
        hosts = hosts[1:]
    return hosts[0] if hosts else None
