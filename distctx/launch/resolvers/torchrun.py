"""torchrun, and what goes through it: `accelerate launch`, `fabric run`, Determined."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class TorchrunResolver(TableResolver):
    name = "torchrun"
    markers = ("TORCHELASTIC_RUN_ID",)
    table = {
        "rank": "RANK",
        "world_size": "WORLD_SIZE",
        "local_rank": "LOCAL_RANK",
        "local_world_size": "LOCAL_WORLD_SIZE",
        "node_rank": "GROUP_RANK",
        "num_nodes": "GROUP_WORLD_SIZE",
    }

    def refine(self, env: Reading) -> None:
        if (run := env.text("TORCHELASTIC_RUN_ID")) != "none":
            env.job_id = run
