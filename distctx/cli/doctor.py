"""`distctx doctor`: start the job, compare its ranks, and time its network."""

from __future__ import annotations

import json
import os
import platform
import socket
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from distctx import __version__
from distctx._internal import accelerator
from distctx._internal.ranks import name_ranks
from distctx.cli.tables import table
from distctx.context import DistributedContext
from distctx.errors import DistctxError
from distctx.launch.resolvers.general import unused_allocation
from distctx.rendezvous.keys import SECRET

_PAYLOAD = 16 * 2**20
_SETTINGS = ("NCCL_", "TORCH_NCCL_", "GLOO_", "DISTCTX_", "OMP_NUM_THREADS")
# Ranks that differ in these may fail or disagree. Other differences are only shown.
_MUST_AGREE = ("python", "torch", "distctx", "nccl", "device type")
_COLUMNS = ("rank", "host", "node", "local", "device", "python", "torch", "distctx", "nccl")
_MOST_ROWS = 32


def run(as_json: bool) -> int:
    """Print the report, and return the exit status."""
    try:
        with DistributedContext.auto() as ctx:
            report = examine(ctx)
            ctx.print(json.dumps(report, indent=2) if as_json else _text(report), flush=True)
    except DistctxError as error:
        problem = f"{type(error).__name__}: {error}"
        failed = json.dumps({"ok": False, "problems": [problem]})
        print(failed if as_json else problem, file=sys.stdout if as_json else sys.stderr)
        return 1
    return 0 if report["ok"] else 1


def examine(ctx: DistributedContext) -> dict[str, Any]:
    """Examine the job, and return the report that `--json` prints. Collective."""
    ranks = ctx.all_gather(_describe(ctx))
    differences = _differences([{**rank["versions"], **rank["settings"]} for rank in ranks])
    problems = [f"ranks differ in {name}" for name in differences if name in _MUST_AGREE]
    hint = unused_allocation(os.environ, ctx.world_size, ctx.num_nodes)
    if hint and ctx.launch_info.launcher in ("single", "distctx"):
        problems.append(hint)

    payload = torch.full((_PAYLOAD // 4,), ctx.rank + 1.0, device=ctx.device)
    dist.all_reduce(payload, group=ctx.process_group)
    if ctx.any(payload.ne(ctx.world_size * (ctx.world_size + 1) / 2).any()):
        problems.append("an all-reduce gave a wrong sum")
    one = torch.zeros(1, device=ctx.device)
    latency = _median_seconds(ctx, lambda: dist.all_reduce(one), 50)
    transfer = _median_seconds(ctx, lambda: dist.all_reduce(payload.zero_()), 5)
    return {
        "ok": not problems,
        "launcher": ctx.launch_info.launcher,
        "backend": f"{ctx.backend.name} ({dist.get_backend()})",
        "world_size": ctx.world_size,
        "num_nodes": ctx.num_nodes,
        "ranks": ranks,
        "differences": differences,
        "latency_us": round(latency * 1e6, 1) if ctx.is_distributed else None,
        "bandwidth_mb_s": round(_PAYLOAD / transfer / 1e6, 1) if ctx.is_distributed else None,
        "problems": problems,
    }


def _describe(ctx: DistributedContext) -> dict[str, Any]:
    on_gpu, module = ctx.device.type != "cpu", torch.get_device_module(ctx.device)
    versions = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "distctx": __version__,
        "nccl": accelerator.nccl_version() if "nccl" in dist.get_backend() else "-",
        "device type": ctx.device.type,
        "gpu": module.get_device_name(ctx.device) if on_gpu else "-",
    }
    return {
        "rank": ctx.rank,
        "host": socket.gethostname(),
        "node": ctx.node_rank,
        "local": ctx.local_rank,
        "device": str(ctx.device),
        "versions": versions,
        "settings": {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_SETTINGS) and name != SECRET
        },
    }


def _differences(facts: Sequence[Mapping[str, str]]) -> dict[str, dict[str, list[int]]]:
    found: dict[str, dict[str, list[int]]] = {}
    for name in sorted({name for each in facts for name in each}):
        for rank, each in enumerate(facts):
            found.setdefault(name, {}).setdefault(each.get(name, "(unset)"), []).append(rank)
    return {name: values for name, values in found.items() if len(values) > 1}


def _median_seconds(ctx: DistributedContext, action: Callable[[], object], times: int) -> float:
    durations = []
    ctx.barrier()
    for _ in range(times):
        start = time.perf_counter()
        action()
        accelerator.synchronize(ctx.device)
        durations.append(time.perf_counter() - start)
    return ctx.all_reduce(statistics.median(durations), "max")


def _text(report: Mapping[str, Any]) -> str:
    rows = [_COLUMNS] + [
        tuple(str({**rank, **rank["versions"]}[column]) for column in _COLUMNS)
        for rank in report["ranks"][:_MOST_ROWS]
    ]
    lines = [
        f"launcher {report['launcher']}, backend {report['backend']}, "
        f"world size {report['world_size']}, nodes {report['num_nodes']}",
        table(rows),
    ]
    if report["world_size"] > _MOST_ROWS:
        lines.append(f"... and {report['world_size'] - _MOST_ROWS} more; --json lists all")
    for name, values in report["differences"].items():
        sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in values.items())
        lines.append(f"differs: {name} is {sides[:400]}")
    if report["latency_us"] is not None:
        lines.append(
            f"all-reduce: {report['latency_us']:.0f} us for one number, "
            f"{report['bandwidth_mb_s']:.0f} MB/s for 16 MiB"
        )
    lines += [f"problem: {problem}" for problem in report["problems"]] or ["ok"]
    return "\n".join(lines)
