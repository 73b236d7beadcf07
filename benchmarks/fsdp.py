"""FSDP: the time until a mismatch is reported, and the memory that a rank needs."""

import tempfile

import torch
from torch import nn

from benchmarks import ranks
from benchmarks.engine import engine_stepper, prepared
from benchmarks.overhead import mlp
from benchmarks.timing import peak_growth, verdict

MIB = 2**20
BLOCKS, WIDTH, RANKS = 16, 2048, 4


def accelerates_kind():
    """What Accelerate makes of being asked for FSDP2 on this machine."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    try:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        return Accelerator(cpu=True, fsdp_plugin=plugin).distributed_type.name
    except (RuntimeError, ValueError) as error:
        return type(error).__name__


def beside_accelerate():
    kind = ranks.run_bare(accelerates_kind, 2)[0]
    assert kind != "FSDP", "Accelerate now runs FSDP2 on the CPU, so time it"
    return {"measure": "a step", "beside": f"Accelerate: no FSDP2 on the CPU ({kind})"}


def mismatch():
    def rank(ctx):
        step = engine_stepper(prepared(ctx, mlp()), torch.randn(4, 512))
        for _ in range(5 - ctx.rank):
            step()
        ranks.Events().mark(f"ended{ctx.rank}")
        ctx.barrier()

    with ranks.start(rank, 2, backend="fsdp") as job:
        endings, began = job.endings(), job.events.wait_for("ended1")
    took = max(each.at for each in endings) - began
    named = all(str(each.error).startswith("CollectiveMismatch") for each in endings)
    return {
        "measure": "unequal batch counts, until every rank has its error",
        "distctx": f"{took:.2f} s",
        "target": f"3 s, {verdict(named and took < 3)}",
    }


def on_meta(ctx, width=WIDTH):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(BLOCKS)))
    reset = lambda module: isinstance(module, nn.Linear) and module.reset_parameters()  # noqa: E731
    return ctx.prepare(model, torch.optim.AdamW(model.parameters()), init=reset)


def memory(ctx, folder):
    """Each growth, with the bytes of state that it is measured against."""
    small = on_meta(ctx, 8)  # loads the code, which is no part of the state
    engine_stepper(small, torch.randn(2, 8))()
    warm_up = ctx.checkpoints(f"{folder}/small", {"engine": small})
    warm_up.save(1), warm_up.restore()

    weights = BLOCKS * (WIDTH + 1) * WIDTH * 4
    with peak_growth() as building:
        engine = on_meta(ctx)
    engine_stepper(engine, torch.randn(2, WIDTH))()
    with peak_growth() as saving:
        ctx.checkpoints(f"{folder}/run", {"engine": engine}).save(1)
    with peak_growth() as restoring:
        ctx.checkpoints(f"{folder}/run", {"engine": on_meta(ctx)}).restore()
    return {
        "building on `meta`": (ctx.all_reduce(building[0], "max"), weights),
        "saving": (ctx.all_reduce(saving[0], "max"), 3 * weights),
        "building on `meta` and restoring": (ctx.all_reduce(restoring[0], "max"), 3 * weights),
    }


def memory_rows():
    with tempfile.TemporaryDirectory() as folder:
        measured = ranks.run(lambda ctx: memory(ctx, folder), RANKS, backend="fsdp")[0]
    for what, (growth, state) in measured.items():
        limit = 1.5 * state / RANKS + (WIDTH + 1) * WIDTH * 4
        yield {
            "measure": f"peak growth of a rank of {RANKS}, {what}",
            "distctx": f"{growth / MIB:.0f} MiB",
            "beside": f"all state: {state / MIB:.0f} MiB",
            "target": f"{limit / MIB:.0f} MiB, {verdict(growth < limit)}",
        }


def run():
    return [beside_accelerate(), mismatch(), *memory_rows()]
