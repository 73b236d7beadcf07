"""SkyPilot tasks."""

from collections.abc import Mapping

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_IPS = "SKYPILOT_NODE_IPS"


class SkyPilotResolver(TableResolver):
    """One process on each node of a task."""

    name = "skypilot"
    markers = ("SKYPILOT_NODE_RANK",)
    table = {"rank": "SKYPILOT_NODE_RANK"}
    job = ("SKYPILOT_TASK_ID",)

    def refine(self, env: Reading) -> None:
        """The size and the leader come from the list of addresses."""
        addresses = env.require(_IPS).split()
        if env.number("SKYPILOT_NUM_NODES") not in (None, len(addresses)):
            raise env.refuse(_IPS, "does not list SKYPILOT_NUM_NODES nodes. Leave both as given.")
        env.put("world_size", len(addresses), f"the length of {_IPS}")
        env.put("master_addr", env.host(_IPS, addresses[0]), _IPS)
        env.one_per_node()

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """The job has its hosts to itself, so only the port can be missing."""
        return leader.with_torchs_port(info)
