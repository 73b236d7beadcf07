"""torchrun, and what goes through it: `accelerate launch`, `fabric run`, Determined."""

from collections.abc import Mapping

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class TorchrunResolver(TableResolver):
    """The workers of one torchrun job."""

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
        """Name the job, unless torchrun's id is its placeholder."""
        if (run := env.text("TORCHELASTIC_RUN_ID")) != "none":
            env.job_id = run


def agent_listens_on(port: int, environ: Mapping[str, str]) -> bool:
    """Whether torchrun's agent runs the store on `port`, whichever resolver read the ranks."""
    uses_agent = environ.get("TORCHELASTIC_USE_AGENT_STORE", "").strip() == "True"
    return uses_agent and environ.get("MASTER_PORT", "").strip() == str(port)
