"""Resolvers for the launchers of batch schedulers: Slurm, submitit, LSF and Flux."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping

import attrs

from distctx.launch import pmi
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvReader, TableResolver, hosts_in_file

# Slurm's node lists, such as 'gpu[08-10,12],a[1-2]b[3-4]'.


MOST_HOSTS = 100_000

_HOSTLIST_ENTRY = re.compile(r"(?:[\w.:-]|\[[^\[\]]*\])+", re.ASCII)
_HOSTLIST_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_hostlist(text: str) -> list[str]:
    """Return every host, in order. Raises ValueError if the list is malformed or too long."""
    if stray := _HOSTLIST_ENTRY.sub("", text).replace(",", "").strip():
        raise ValueError(f"{stray[0]!r} is out of place")
    hosts: list[str] = []
    for entry in _HOSTLIST_ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry)
        groups = [[_span(each) for each in group.split(",")] for group in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if len(hosts) + count > MOST_HOSTS:
            raise ValueError(f"it names more than {MOST_HOSTS} hosts")
        choices = [[part] for part in parts]
        choices[1::2] = [
            [str(number).zfill(width) for numbers, width in group for number in numbers]
            for group in groups
        ]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _span(text: str) -> tuple[range, int]:
    found = _HOSTLIST_RANGE.fullmatch(text.strip())
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not (found and numbers):
        raise ValueError(f"{text!r} is not an ascending range of numbers")
    return numbers, len(found[1])


# Slurm's srun. Only the STEP variables describe the running tasks; the JOB ones may not.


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

    def matches(self, env: EnvReader) -> bool:
        """Only a task that srun started counts: not a batch script, and not salloc's shell."""
        if not super().matches(env) or env.text("SLURM_STEP_ID") == _INTERACTIVE_STEP:
            return False
        # A batch script submitted from a step inherits that step's variables, but not its tasks.
        tasks, counts = _tasks_here(env), _task_counts(env)
        return not (tasks == [0] and counts and 1 not in counts)

    def refine(self, env: EnvReader) -> None:
        """Count this node's tasks, and find the node of task 0."""
        tasks, counts = _tasks_here(env), _task_counts(env)
        if tasks and counts and len(tasks) not in counts:
            raise env.refuse(
                "SLURM_GTIDS",
                "does not match SLURM_STEP_TASKS_PER_NODE. Leave both as srun set them.",
            )
        if tasks:
            env.put("local_world_size", len(tasks), "the length of SLURM_GTIDS")
        if leader := _leaders_node(env, tasks):
            env.put("master_addr", leader, "SLURM_STEP_NODELIST")


def _tasks_here(env: EnvReader) -> list[int | None]:
    listed = env.text("SLURM_GTIDS")
    return [env.number("SLURM_GTIDS", task) for task in listed.split(",")] if listed else []


def _task_counts(env: EnvReader) -> set[int]:
    name = "SLURM_STEP_TASKS_PER_NODE"
    counts = set()
    for part in filter(None, (env.text(name) or "").split(",")):
        if not (found := _TASK_COUNT.fullmatch(part.strip())):
            raise env.refuse(name, "is not a list like '2(x3),1'. Leave it as srun set it.")
        counts.add(int(found[1]))
    return counts


def _nodes(env: EnvReader, name: str) -> list[str]:
    try:
        return expand_hostlist(env.text(name) or "")
    except ValueError as error:
        problem = f"is not a node list: {error}. Leave it as srun set it."
        raise env.refuse(name, problem) from None


def _leaders_node(env: EnvReader, tasks: list[int | None]) -> str | None:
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


# submitit's local executor. On a cluster submitit uses srun, which is Slurm's resolver's job.


class SubmititResolver(TableResolver):
    """The tasks of one local job, which all run on this machine."""

    name = "submitit"
    markers = ("SUBMITIT_LOCAL_GLOBALID",)
    table = {
        "rank": "SUBMITIT_LOCAL_GLOBALID",
        "world_size": "SUBMITIT_LOCAL_NTASKS",
        "local_world_size": "SUBMITIT_LOCAL_NTASKS",
    }
    job = ("SUBMITIT_LOCAL_JOB_ID",)

    def matches(self, env: EnvReader) -> bool:
        """Do not match a Slurm job that a local task submitted, which inherits these variables."""
        return super().matches(env) and env.text("SUBMITIT_EXECUTOR") in (None, "local")


# LSF's jsrun.


class LsfResolver(TableResolver):
    """The tasks of one jsrun step."""

    name = "lsf"
    markers = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
    table = {
        "rank": "JSM_NAMESPACE_RANK",
        "world_size": "JSM_NAMESPACE_SIZE",
        "local_rank": "JSM_NAMESPACE_LOCAL_RANK",
        "local_world_size": "JSM_NAMESPACE_LOCAL_SIZE",
    }
    job = ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Ask jsrun's PMIx server for rank 0's host, or else read LSF's list of hosts."""
        host = info.master_addr or pmi.leaders_host_from_pmix(environ)
        return attrs.evolve(info, master_addr=host or _first_compute_host(info, environ))


def _first_compute_host(info: LaunchInfo, environ: Mapping[str, str]) -> str | None:
    hosts = hosts_in_file(environ.get("LSB_DJOB_RANKFILE"))
    hosts = hosts or environ.get("LSB_HOSTS", "").split()
    # jsrun's launch node comes first, with one slot, and runs no rank.
    if len(hosts) > info.world_size and hosts.count(hosts[0]) == 1:
        hosts = hosts[1:]
    return hosts[0] if hosts else None


# Flux's `flux run`.


class FluxResolver(TableResolver):
    """The tasks of one Flux job."""

    name = "flux"
    markers = ("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    table = {
        "rank": "FLUX_TASK_RANK",
        "world_size": "FLUX_JOB_SIZE",
        "local_rank": "FLUX_TASK_LOCAL_ID",
        "num_nodes": "FLUX_JOB_NNODES",
    }
    job = ("FLUX_JOB_ID",)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Have rank 0 publish its host through Flux's PMI socket."""
        return pmi.find_leader(info, environ, timeout)
