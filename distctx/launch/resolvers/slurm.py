"""Slurm's srun. Only the STEP variables describe the running tasks; the JOB ones may not."""

import re

from distctx.launch.hostlist import expand
from distctx.launch.reading import Reading
from distctx.launch.resolver import TableResolver

_INTERACTIVE_STEP = "4294967290"  # salloc's shell
_TASK_COUNT = re.compile(r"([0-9]{1,9})(\(x[0-9]+\))?")


class SlurmResolver(TableResolver):
    """The tasks of one job step."""

    name = "slurm"
    markers = ("SLURM_STEP_NUM_TASKS",)
    table = {
        "rank": "SLURM_PROCID",
        "world_size": "SLURM_STEP_NUM_TASKS",
        "local_rank": "SLURM_LOCALID",
        "node_rank": "SLURM_NODEID",
        "num_nodes": "SLURM_STEP_NUM_NODES",
    }
    job = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")

    def matches(self, env: Reading) -> bool:
        """Only a task that srun started counts: not a batch script, and not salloc's shell."""
        if not super().matches(env) or env.text("SLURM_STEP_ID") == _INTERACTIVE_STEP:
            return False
        # A batch script submitted from a step inherits that step's variables, but not its tasks.
        tasks, counts = _tasks_here(env), _task_counts(env)
        return not (tasks == [0] and counts and 1 not in counts)

    def refine(self, env: Reading) -> None:
        """Count this node's tasks, and find the node of task 0."""
        tasks, counts = _tasks_here(env), _task_counts(env)
        if tasks and counts and len(tasks) not in counts:
            raise env.refuse(
                "SLURM_GTIDS",
                "fits no node of SLURM_STEP_TASKS_PER_NODE. Leave both as srun set them.",
            )
        if tasks:
            env.put("local_world_size", len(tasks), "the length of SLURM_GTIDS")
        if leader := _leaders_node(env, tasks):
            env.put("master_addr", leader, "SLURM_STEP_NODELIST")


def _tasks_here(env: Reading) -> list[int | None]:
    listed = env.text("SLURM_GTIDS")
    return [env.number("SLURM_GTIDS", task) for task in listed.split(",")] if listed else []


def _task_counts(env: Reading) -> set[int]:
    name = "SLURM_STEP_TASKS_PER_NODE"
    counts = set()
    for part in filter(None, (env.text(name) or "").split(",")):
        if not (found := _TASK_COUNT.fullmatch(part.strip())):
            raise env.refuse(name, "is not a list like '2(x3),1'. Leave it as srun set it.")
        counts.add(int(found[1]))
    return counts


def _nodes(env: Reading, name: str) -> list[str]:
    try:
        return expand(env.text(name) or "")
    except ValueError as error:
        problem = f"is not a node list: {error}. Leave it as srun set it."
        raise env.refuse(name, problem) from None


def _leaders_node(env: Reading, tasks: list[int | None]) -> str | None:
    nodes = _nodes(env, "SLURM_STEP_NODELIST")
    if len(nodes) > 1 and (env.text("SLURM_DISTRIBUTION") or "").startswith("arbitrary"):
        return env.text("SLURMD_NODENAME") if 0 in tasks else None
    # A heterogeneous step lists its nodes by name, but numbers its tasks by component.
    for group in range(min(env.number("SLURM_HET_SIZE") or 0, 1024)):
        component = {
            node
            for spelling in ("HET", "PACK")
            for node in _nodes(env, f"SLURM_JOB_NODELIST_{spelling}_GROUP_{group}")
        }
        if first := next((node for node in nodes if node in component), None):
            return first
    return nodes[0] if nodes else None
