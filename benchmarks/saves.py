"""What a save costs the training, and how that grows."""

import itertools
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks import ranks
from benchmarks.timing import against, medians, peak_growth, verdict


def model_of(mebibytes):
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(mebibytes // 16)))


def blocking(ctx, folder):
    """Seconds for which each way of saving keeps the ranks from training."""
    model, steps, pending = model_of(256), itertools.count(), []
    checkpoints = ctx.checkpoints(folder / "ours", {"model": model}, keep=1)
    for_dcp = dist.new_group(backend="gloo")

    def by_hand(path):
        if ctx.is_leader:
            with open(path, "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
        ctx.barrier()

    def with_dcp():
        where = {"checkpoint_id": folder / "dcp", "process_group": for_dcp}
        pending.append(dcp.async_save(model.state_dict(), **where))
        ctx.barrier()

    def settle():
        checkpoints.wait()
        while pending:
            pending.pop().result()
        ctx.barrier()

    contenders = {
        "background": lambda: checkpoints.save(next(steps), background=True),
        "plain": lambda: checkpoints.save(next(steps)),
        "file": lambda: (ctx.save(model.state_dict(), folder / "ours.pt"), ctx.barrier()),
        "by hand": lambda: by_hand(folder / "plain.pt"),
        "dcp": with_dcp,
    }
    times = medians(contenders, 25, 1, settle)
    settle()
    return times


def extra_memory(ctx, folder):
    model = model_of(256)
    checkpoints = ctx.checkpoints(folder, {"model": model}, keep=1)
    with peak_growth() as growth:
        for step in range(4):
            checkpoints.save(step, background=True)
        checkpoints.wait()
    return growth[0] / sum(parameter.nbytes for parameter in model.parameters())


def with_tensors(ctx, folder, count):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    engine.backward(engine(torch.ones(8)).sum())
    engine.step()
    checkpoints, steps = ctx.checkpoints(folder / str(count), {"engine": engine}), itertools.count()
    return lambda: (checkpoints.save(next(steps)), checkpoints.restore())


def restoring(ctx, folder, count):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))
    checkpoints = ctx.checkpoints(folder / str(count), {"model": model})
    checkpoints.save(1)
    return checkpoints.restore


def with_steps(ctx, folder, count):
    checkpoints = ctx.checkpoints(folder / str(count), {"progress": {}}, keep=None)
    for step in range(count):
        checkpoints.save(step)
    return lambda: (checkpoints.save(count, pin="best"), checkpoints.restore(), checkpoints.steps())


def long_list(ctx, folder):
    progress, steps = {"losses": [n / 2 + ctx.rank for n in range(200_000)]}, itertools.count()
    checkpoints = ctx.checkpoints(folder, {"progress": progress}, keep=1)
    contenders = {
        "ours": lambda: checkpoints.save(next(steps), background=True),
        "theirs": lambda: (torch.save(progress, folder / f"{ctx.rank}.pt"), ctx.barrier()),
    }
    return medians(contenders, 9, 1, checkpoints.wait)


def after_many(ctx, folder, count):
    checkpoints = ctx.checkpoints(folder / str(count), {"progress": {}}, keep=None)
    for step in range(count):
        checkpoints.save(step)
    steps = itertools.count(count)
    return lambda: checkpoints.save(next(steps))


def growth(make, what, few, target=11, **options):
    def rank(ctx, folder):
        return medians({count: make(ctx, folder, count) for count in (few, 10 * few)}, 3, 1)

    times = in_a_folder(rank, **options)[0]
    return against(f"{10 * few:,} {what}", times[10 * few], f"{few}", times[few], target)


def in_a_folder(fn, **options):
    with tempfile.TemporaryDirectory() as name:
        return ranks.run(lambda ctx: fn(ctx, Path(name)), 2, **options)


def run():
    times, copies = in_a_folder(blocking)[0], max(in_a_folder(extra_memory))
    blocked, by_hand = "a background save blocks for", "torch.save, fsync"
    whole = "tensors: save and restore"
    listed = in_a_folder(long_list)[0]
    return [
        against(blocked, times["background"], by_hand, times["by hand"], 0.15),
        against(blocked, times["background"], "dcp.async_save", times["dcp"], 1 / 3),
        against("a plain save", times["plain"], by_hand, times["by hand"], 1.15),
        against("ctx.save", times["file"], by_hand, times["by hand"], 1.15),
        {
            "measure": "memory that four background saves add",
            "distctx": f"{copies:.2f} copies",
            "target": f"one, {verdict(copies < 1.05)}",
        },
        against(
            "with 200,000 losses, it blocks for", listed["ours"], "torch.save", listed["theirs"], 2
        ),
        growth(after_many, "kept: one more save", 300, 2),
        growth(restoring, "tensors: restore", 500, 10),
        growth(with_tensors, f"{whole}, DDP", 100),
        growth(with_tensors, f"{whole}, FSDP", 40, backend="fsdp"),
        growth(with_steps, "saved steps: save, restore and list", 100),
    ]
