"""OpenPAI. The tasks of one role are the job, and may share a host."""

from collections.abc import Mapping

from distctx.launch import leader
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_PLATFORM_LABELS = ("ssh", "http")


class OpenPaiResolver(TableResolver):
    """The tasks of this task's role."""

    name = "openpai"
    markers = ("PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX",)
    table = {"rank": "PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX"}
    job = ("PAI_JOB_NAME",)

    def refine(self, env: Reading) -> None:
        """Read the variables whose names contain the role."""
        role = env.require("PAI_CURRENT_TASK_ROLE_NAME")
        env.take("world_size", f"PAI_TASK_ROLE_TASK_COUNT_{role}")
        env.take("master_addr", f"PAI_HOST_IP_{role}_0")
        if name := _port_variable(env, role):
            env.put("master_port", env.number(name, env.require(name).split(",")[0]), name)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """The job has its hosts to itself, so only the port can be missing."""
        return leader.with_torchs_port(info)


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
