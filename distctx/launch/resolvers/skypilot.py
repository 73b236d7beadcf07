"""SkyPilot tasks."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_IPS = "SKYPILOT_NODE_IPS"


class SkyPilotResolver(TableResolver):
    name = "skypilot"
    markers = ("SKYPILOT_NODE_RANK",)
    table = {"rank": "SKYPILOT_NODE_RANK"}
    job = ("SKYPILOT_TASK_ID",)

    def refine(self, env: Reading) -> None:
        addresses = env.require(_IPS).split()
        if env.number("SKYPILOT_NUM_NODES") not in (None, len(addresses)):
            raise env.refuse(_IPS, "does not list SKYPILOT_NUM_NODES nodes. Leave both as given.")
        env.put("world_size", len(addresses), f"the length of {_IPS}")
        env.put("master_addr", env.host(_IPS, addresses[0]), _IPS)
        env.one_per_node()
