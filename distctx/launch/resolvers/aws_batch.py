"""AWS Batch's multi-node parallel jobs."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_MAIN = "AWS_BATCH_JOB_MAIN_NODE_INDEX"


class AwsBatchResolver(TableResolver):
    name = "aws-batch"
    markers = ("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    table = {
        "rank": "AWS_BATCH_JOB_NODE_INDEX",
        "world_size": "AWS_BATCH_JOB_NUM_NODES",
        "master_addr": "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS",
    }

    def refine(self, env: Reading) -> None:
        # Only the main node's address is known, so it trades ranks with node 0.
        main = env.number(_MAIN) or 0
        if main and main >= env.values.get("world_size", main + 1):
            raise env.refuse(_MAIN, "is not below AWS_BATCH_JOB_NUM_NODES. Leave both as given.")
        if env.values.get("rank") in (0, main):
            env.values["rank"] = main - env.values["rank"]
        if job := env.text("AWS_BATCH_JOB_ID"):  # each node's id ends in '#<index>'
            env.job_id = f"{job.partition('#')[0]}.{env.text('AWS_BATCH_JOB_ATTEMPT') or 1}"
        env.one_per_node()
