"""Amazon SageMaker training jobs. Its order of hosts ('algo-10' before 'algo-2') is kept."""

from collections.abc import Mapping

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver


class SageMakerResolver(TableResolver):
    """One process on each host of a training job."""

    name = "sagemaker"
    markers = ("SM_HOSTS", "SM_CURRENT_HOST")
    table = {"master_port": "SM_MASTER_PORT"}
    job = ("TRAINING_JOB_NAME",)

    def refine(self, env: Reading) -> None:
        """The rank is this host's place in the list of hosts."""
        hosts, current = env.json("SM_HOSTS"), env.require("SM_CURRENT_HOST")
        if not isinstance(hosts, list) or current not in hosts:
            problem = f"is no list that holds SM_CURRENT_HOST={current!r}. Leave both as given."
            raise env.refuse("SM_HOSTS", problem)
        env.put("rank", hosts.index(current), "SM_CURRENT_HOST")
        env.put("world_size", len(hosts), "SM_HOSTS")
        env.put("master_addr", env.host("SM_HOSTS", str(hosts[0])), "SM_HOSTS")
        env.take("master_addr", "SM_MASTER_ADDR")
        env.one_per_node()

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """The job has its hosts to itself, so only the port can be missing."""
        return leader.with_torchs_port(info)
