"""OpenPAI. The tasks of one role are the job, and may share a host."""

from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_PLATFORM_LABELS = ("ssh", "http")


class OpenPaiResolver(TableResolver):
    name = "openpai"
    markers = ("PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX",)
    table = {"rank": "PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX"}
    job = ("PAI_JOB_NAME",)

    def refine(self, env: Reading) -> None:
        role = env.require("PAI_CURRENT_TASK_ROLE_NAME")
        env.take("world_size", f"PAI_TASK_ROLE_TASK_COUNT_{role}")
        env.take("master_addr", f"PAI_HOST_IP_{role}_0")
        if name := _port_variable(env, role):
            env.put("master_port", env.number(name, env.require(name).split(",")[0]), name)


def _port_variable(env: Reading, role: str) -> str | None:
    """The job's author chooses the port's label, so take any that is not the platform's own."""
    for prefix, suffix in ((f"PAI_PORT_LIST_{role}_0_", ""), (f"PAI_{role}_0_", "_PORT")):
        labels = {
            name.removeprefix(prefix).removesuffix(suffix): name
            for name in env.environ
            if name.startswith(prefix) and name.endswith(suffix) and env.text(name)
        }
        if own := sorted(labels.keys() - _PLATFORM_LABELS):
            return labels.get("distributed_sync_port", labels[own[0]])
    return None
