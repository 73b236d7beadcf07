"""Google Vertex AI. The first two pools train; later ones are servers and evaluators."""

from collections.abc import Mapping

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading, split_port
from distctx.launch.resolver import TableResolver

_SPEC = "CLUSTER_SPEC"
_POOLS = ("workerpool0", "workerpool1")


class VertexResolver(TableResolver):
    """One process on each machine of the training pools."""

    name = "vertex"
    markers = (_SPEC,)
    job = ("CLOUD_ML_JOB_ID",)

    def refine(self, env: Reading) -> None:
        """Everything comes from the cluster's JSON description."""
        spec = env.json(_SPEC)
        try:
            workers = [
                (pool, index, address)
                for pool in _POOLS
                for index, address in enumerate(spec["cluster"].get(pool, []))
            ]
            task = (spec["task"]["type"], int(spec["task"]["index"]))
            rank = [worker[:2] for worker in workers].index(task)
            host, port = split_port(workers[0][2])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise env.refuse(
                _SPEC,
                "does not place this task in workerpool0 or workerpool1. Run the training script "
                "in those pools only.",
            ) from None
        env.put("rank", rank, _SPEC)
        env.put("world_size", len(workers), _SPEC)
        env.put("master_addr", env.host(_SPEC, host), _SPEC)
        if port:
            env.put("master_port", env.number(_SPEC, port), _SPEC)
        env.one_per_node()

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """The job has its hosts to itself, so only the port can be missing."""
        return leader.with_torchs_port(info)
