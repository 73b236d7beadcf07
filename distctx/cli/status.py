"""`distctx status`: show what the ranks of a running job are doing. This must not import torch."""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

from distctx._internal.ranks import name_ranks
from distctx.cli.tables import table
from distctx.errors import UsageError
from distctx.health.watching import status_server

# Interpreting the rows that a job's ranks have sent. These are pure functions.


Rank = dict[str, Any]
_SHARES = ("compute", "data", "waiting")
_MOST_ROWS, _MOST_STACKS = 12, 4
#: Seconds from which a wait, or a lack of progress, is too long to be a normal part of a step.
_LONG_WAIT, _LONG_STILL = 1.0, 10.0
#: Seconds that the percentages must cover. Over less, the rank that began last would look slow.
_ENOUGH_TIME = 3.0
#: The fractions of time from which the summary blames one rank, data loading, or communication.
_UNEVEN, _MUCH_DATA, _MUCH_WAITING = 0.10, 0.25, 0.50
#: The fields of a row that only the rank itself can fill in.
_OWN_FIELDS = ("updates", "updates_a_second", *_SHARES, "timed_for", "waited", "still_for", "stack")
_FIELDS = ("rank", "host", "pid", "doing", "line", *_OWN_FIELDS)


def describe_job(name: str, answer: dict[str, Any]) -> dict[str, Any]:
    """Build the description that `--json` prints, from the rows that one rank has collected."""
    rows = {row["rank"]: row for row in answer["rows"]}
    # A frozen rank sends no row, but its neighbours know its host, its pid and its last line.
    from_neighbours = {known[0]: known for row in rows.values() for known in row["neighbours"]}
    frozen = [rank for rank in range(answer["world_size"]) if rank not in rows]

    @functools.cache
    def behind(channel: str | None, number: int) -> list[int]:
        if channel is None:  # a raw torch.distributed call, which has no count
            return sorted([*frozen, *(r for r, row in rows.items() if not row["is_waiting"])])
        late = (r for r, row in rows.items() if row["counts"].get(channel, number) < number)
        return sorted([*frozen, *late])

    ranks = []
    for rank in range(answer["world_size"]):
        if row := rows.get(rank):
            channel, number = row["operation"] or (None, 0)
            awaited = behind(channel, number) if row["is_waiting"] else []
            shown = {key: row[key] for key in _FIELDS if key in row}
            ranks.append({**shown, "frozen": False, "waits_for": awaited})
        else:
            ranks.append(_frozen_rank(*from_neighbours.get(rank, (rank, None, None, ""))))
    culprit, summary = _diagnose(ranks)
    return {"job": name, "ranks": ranks, "culprit": culprit, "summary": summary}


def _frozen_process(pid: int) -> dict[str, Any]:
    """Describe a process that does not answer, and whose job is therefore unknown."""
    summary = f"Process {pid} does not answer: it is frozen, or in a long call that holds the GIL."
    ranks = [_frozen_rank(None, socket.gethostname(), pid, "")]
    return {"job": None, "ranks": ranks, "culprit": None, "summary": summary}


def report_text(job: dict[str, Any]) -> str:
    """Format a job as a table and a one-sentence summary. Ranks in the same state share a row."""
    if job["job"] is None:
        return str(job["summary"])
    groups: dict[object, list[Rank]] = {}
    for rank in job["ranks"]:
        state = (rank["rank"] == job["culprit"], rank["doing"], rank["line"])
        groups.setdefault(state, []).append(rank)
    ordered = sorted(groups.values(), key=lambda g: (g[0]["rank"] != job["culprit"], -len(g)))
    shown = sorted(ordered[:_MOST_ROWS], key=lambda group: group[0]["rank"])
    rows = [("", "host", "updates", "a second", *_SHARES, "doing", "at"), *map(_row, shown)]
    hosts = {rank["host"] for rank in job["ranks"]} - {None}
    lines = [
        f"job {job['job']}: world size {len(job['ranks'])}, hosts {len(hosts)}",
        table(rows),
    ]
    if rest := [rank["rank"] for group in ordered[_MOST_ROWS:] for rank in group]:
        lines.append(f"{name_ranks(rest)}: elsewhere; --json lists all")
    for first, *_ in [group for group in ordered if group[0]["stack"]][:_MOST_STACKS]:
        lines += [f"Stack of rank {first['rank']}:", first["stack"]]
    return "\n".join([*lines, job["summary"]])


def _frozen_rank(rank: int | None, host: str | None, pid: int | None, line: str) -> Rank:
    known = {"rank": rank, "host": host, "pid": pid, "doing": "no answer", "line": line}
    return {**known, **dict.fromkeys(_OWN_FIELDS), "frozen": True, "waits_for": []}


def _row(group: list[Rank]) -> tuple[str, ...]:
    first, hosts = group[0], {rank["host"] for rank in group}
    host = f"{len(hosts)} hosts" if len(hosts) > 1 else first["host"] or "?"
    doing, figures = first["doing"][:50], [""] * 5
    if not first["frozen"]:
        updates = [rank["updates"] for rank in group]
        least, most = min(updates), max(updates)
        figures = [str(least) if least == most else f"{least}-{most}"]
        figures.append(f"{fmean(rank['updates_a_second'] for rank in group):.3g}")
        figures += [f"{fmean(rank[share] for rank in group):.0%}" for share in _SHARES]
    if first["waits_for"]:
        doing += f", for {name_ranks(first['waits_for'])}"
    return name_ranks(rank["rank"] for rank in group), host, *figures, doing, first["line"]


def _diagnose(ranks: list[Rank]) -> tuple[int | None, str]:
    """Return the rank that holds the job up, or None, and a sentence that gives the cause."""
    if frozen := [rank for rank in ranks if rank["frozen"]]:
        more = f", nor do {len(frozen) - 1} more" if len(frozen) > 1 else ""
        return frozen[0]["rank"], (
            f"{_named(frozen[0])} does not answer{more}: it is frozen, or in a long call that "
            "holds the GIL."
        )
    # If all ranks are short of data, they take turns to wait for each other, and none is to blame.
    data = [rank["data"] for rank in ranks]
    is_known = min(rank["timed_for"] for rank in ranks) >= _ENOUGH_TIME
    if is_known and min(data) >= max(_MUCH_DATA, max(data) / 2):
        return None, f"Loading data holds the job up: it takes {fmean(data):.0%} of the time."
    waiting = [rank for rank in ranks if rank["waited"] >= _LONG_WAIT]
    awaited = {other for rank in waiting for other in rank["waits_for"]}
    longest = max(rank["waited"] for rank in ranks)
    if late := [ranks[rank] for rank in sorted(awaited) if not ranks[rank]["waited"]]:
        more = f" with {len(late) - 1} more" if len(late) > 1 else ""
        return late[0]["rank"], (
            f"{_named(late[0])} holds the job up{more}: it is {late[0]['doing']} at "
            f"{late[0]['line']}, and others have waited {longest:.0f} s for it."
        )
    if len(waiting) == len(ranks):
        return None, f"Every rank has waited {longest:.0f} s, in a slow transfer or for each other."
    if (still := min(rank["still_for"] for rank in ranks)) >= _LONG_STILL:
        return None, f"No rank has made progress for {still:.0f} s, and none waits for another."
    return _diagnose_pace(ranks)


def _diagnose_pace(ranks: list[Rank]) -> tuple[int | None, str]:
    """Like `_diagnose`, for a job whose ranks are all making progress."""
    if min(rank["timed_for"] for rank in ranks) < _ENOUGH_TIME:
        return None, "The job has only just begun, so its pace is not known yet."
    slowest = min(ranks, key=lambda rank: rank["waiting"])
    others = [rank for rank in ranks if rank is not slowest] or ranks
    usual = {share: fmean(rank[share] for rank in others) for share in _SHARES}
    if (excess := usual["waiting"] - slowest["waiting"]) >= _UNEVEN:
        cause = "loading data" if slowest["data"] - usual["data"] > excess / 2 else "compute"
        return slowest["rank"], (
            f"{_named(slowest)} holds the job up: the others wait {usual['waiting']:.0%} of the "
            f"time, and its extra time goes to {cause}."
        )
    if usual["data"] >= _MUCH_DATA:
        return None, f"Loading data holds the job up: it takes {usual['data']:.0%} of the time."
    if usual["waiting"] >= _MUCH_WAITING:
        return None, f"Communication holds the job up: it takes {usual['waiting']:.0%} of the time."
    return None, f"Nothing holds the job up: ranks compute {usual['compute']:.0%} of the time."


def _named(rank: Rank) -> str:
    return f"Rank {rank['rank']}" + (f" ({rank['host']})" if rank["host"] else "")


# Asking the jobs on this host what their ranks are doing.


#: Seconds to wait for a rank to name its job, before it counts as frozen.
_NAME_TIMEOUT = 0.6
#: Seconds to wait for one rank to send the rows of its whole job.
_ROWS_TIMEOUT = 10.0


def run(pid: int | None, as_json: bool, stacks: bool) -> int:
    """Print the status of each job, or only of the job that has the rank `pid`.

    Returns:
        The exit status, which is 1 if there is no such job.
    """
    if sys.platform != "linux":
        raise UsageError("distctx status only works on Linux.")
    jobs = find_jobs(stacks)
    if pid is not None:
        here = socket.gethostname()
        jobs = [j for j in jobs if any((r["pid"], r["host"]) == (pid, here) for r in j["ranks"])]
    if as_json:
        print(json.dumps(jobs, indent=1))
    elif jobs:
        print("\n\n".join(report_text(job) for job in jobs))
    if not jobs:
        which = "" if pid is None else f" with pid {pid}"
        print(
            f"none of your processes{which} on this host has an open distctx context",
            file=sys.stderr,
        )
    return 0 if jobs else 1


def find_jobs(stacks: bool) -> list[dict[str, Any]]:
    """Describe each of this user's jobs that has a rank on this host.

    All of those ranks are contacted at once, because any of them may be frozen. The first rank of
    each job to respond then answers for the whole job, on every node.
    """
    pids, here = status_server.listening_pids(), socket.gethostname()
    ask = functools.partial(_ask, stacks=stacks, first_of_job={})
    with ThreadPoolExecutor(len(pids) or 1) as pool:
        found = {pid: job for pid, job in zip(pids, pool.map(ask, pids), strict=True) if job}
    jobs = [job for job in found.values() if job["job"]]
    listed = {rank["pid"] for job in jobs for rank in job["ranks"] if rank["host"] == here}
    return jobs + [job for pid, job in found.items() if not job["job"] and pid not in listed]


def _ask(pid: int, stacks: bool, first_of_job: dict[str, int]) -> dict[str, Any] | None:
    """Describe the job of the rank `pid`, or only that process if it does not respond.

    Args:
        pid: The process to ask.
        stacks: Whether to ask for the ranks' stacks.
        first_of_job: For each job, the process that responded first. All threads share this.

    Returns:
        None if the job has ended meanwhile, or if another of its ranks responded first.
    """
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError, ValueError):
        link.settimeout(_NAME_TIMEOUT)
        try:
            link.connect(status_server.address_of(pid))
            name = link.recv(64).decode().strip() if status_server.is_own(link) else ""
        except (BlockingIOError, TimeoutError):  # the first means that its queue has filled up
            return _frozen_process(pid)
        if name and first_of_job.setdefault(name, pid) == pid:
            link.settimeout(_ROWS_TIMEOUT)
            link.sendall(status_server.STACKS if stacks else status_server.STATUS)
            answer = json.load(link.makefile("rb"))
            return describe_job(name, answer) if answer["rows"] else None
    return None
