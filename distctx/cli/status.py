"""`distctx status`: asking the jobs on this host what their ranks are doing. It loads no torch."""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distctx.cli import status_report
from distctx.errors import UsageError
from distctx.health.watching import status_socket

#: Seconds to wait for the first rank to name its job, and then for the other ranks.
_FIRST_RANK_TIMEOUT, _OTHER_RANKS_TIMEOUT = 0.7, 0.15
#: Seconds to wait for one rank to send the rows of its whole job.
_ROWS_TIMEOUT = 10.0


def run(pid: int | None, as_json: bool, stacks: bool) -> int:
    """Print the status of each job, or of that which `pid` is a rank of. 1 if there is none."""
    if sys.platform != "linux":
        raise UsageError("distctx status needs Linux.")
    jobs = find_jobs(stacks)
    if pid is not None:
        here = socket.gethostname()
        jobs = [j for j in jobs if any((r["pid"], r["host"]) == (pid, here) for r in j["ranks"])]
    if as_json:
        print(json.dumps(jobs, indent=1))
    elif jobs:
        print("\n\n".join(status_report.text(job) for job in jobs))
    if not jobs:
        which = "" if pid is None else f" with pid {pid}"
        print(f"no rank of yours{which} is inside a block on this host", file=sys.stderr)
    return 0 if jobs else 1


def find_jobs(stacks: bool) -> list[dict[str, Any]]:
    """Ask one rank of each job. It answers for all of them, on every node."""
    with contextlib.ExitStack() as stack:
        links: dict[int, socket.socket | None] = {}
        for pid in status_socket.listening_pids():
            link = stack.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            try:
                link.connect(status_socket.address_of(pid))
            except BlockingIOError:  # its queue is full, since it has long been frozen
                links[pid] = None
            except OSError:
                continue
            else:
                if status_socket.is_own(link):
                    links[pid] = link
        chosen, silent = _one_for_each_job(links)
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda link: _ask(link, stacks), chosen.values()))
    named = zip(chosen, answers, strict=True)
    jobs = [status_report.job(name, answer) for name, answer in named if answer]
    here = socket.gethostname()
    listed = {rank["pid"] for job in jobs for rank in job["ranks"] if rank["host"] == here}
    return jobs + [status_report.frozen_process(pid, here) for pid in sorted(silent - listed)]


def _one_for_each_job(
    links: dict[int, socket.socket | None],
) -> tuple[dict[str, socket.socket], set[int]]:
    """By job, the link to the first rank that answered; and the processes that did not."""
    chosen: dict[str, socket.socket] = {}
    silent, deadline = set(links), time.monotonic() + _FIRST_RANK_TIMEOUT
    with selectors.DefaultSelector() as selector:
        for pid, link in links.items():
            if link:
                selector.register(link, selectors.EVENT_READ, (pid, link))
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                pid, link = key.data
                selector.unregister(link)
                silent.remove(pid)
                with contextlib.suppress(OSError):
                    job = link.recv(64).decode(errors="replace").strip()
                    if job and chosen.setdefault(job, link) is not link:
                        link.close()
                deadline = min(deadline, time.monotonic() + _OTHER_RANKS_TIMEOUT)
    return chosen, silent


def _ask(link: socket.socket, stacks: bool) -> dict[str, Any] | None:
    """None if the job has ended meanwhile."""
    request = next(text for text, has in status_socket.REQUESTS.items() if has == stacks)
    try:
        link.settimeout(_ROWS_TIMEOUT)
        link.sendall(request)
        answer: dict[str, Any] = json.load(link.makefile("rb"))
    except (OSError, ValueError):
        return None
    return answer if answer["rows"] else None
