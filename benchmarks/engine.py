"""An `Engine` step beside a hand-written one, and each stage's peak memory."""

import torch
from torch import nn

from benchmarks.overhead import mlp, stepper
from benchmarks.timing import across_jobs, medians, peak_growth
from distctx import DeepSpeedBackend
from tests import jobs

BUCKETS = {"reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000}


def zero_section(stage):
    live = {"stage3_max_live_parameters": 0, "stage3_prefetch_bucket_size": 0}
    live.update(stage3_max_reuse_distance=0, sub_group_size=4_000_000)
    return {"stage": stage, **BUCKETS, **(live if stage == 3 else {})}


def engine_stepper(engine, inputs):
    def step():
        engine.backward(engine(inputs).pow(2).mean())
        engine.step()

    return step


def prepared(ctx, model):
    return ctx.prepare(model, torch.optim.AdamW(model.parameters()), nonfinite="skip")


def by_hand(stage, inputs):
    if stage is None:
        return stepper(nn.parallel.DistributedDataParallel(mlp()))
    import deepspeed

    model = mlp()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
    config["zero_optimization"] = zero_section(stage)
    optimizer = torch.optim.AdamW(model.parameters())
    return engine_stepper(
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], inputs
    )


def speed(ctx, stage):
    inputs = torch.randn(256, 512)
    ours = engine_stepper(prepared(ctx, mlp()), inputs)
    return medians({"ours": ours, "theirs": by_hand(stage, inputs)}, 50, 1)


def peak_memory(ctx):
    with peak_growth() as growth:
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        step = engine_stepper(prepared(ctx, model), torch.randn(4, 1024))
        for _ in range(2):
            step()
    return growth[0] / 2**20


def measure(stage):
    name, peer, backend = "DDP", "by hand", "torch"
    if stage is not None:
        name, peer = f"ZeRO {stage}", "bare DeepSpeed"
        backend = DeepSpeedBackend({"zero_optimization": zero_section(stage)})

    def job():
        return jobs.run(lambda ctx: speed(ctx, stage), 2, backend=backend)[0]

    peak = max(jobs.run(peak_memory, 2, backend=backend))
    return {**across_jobs(name, peer, job, 1.03), "peak MiB a rank": f"{peak:.0f}"}


def run():
    return [measure(stage) for stage in (None, 1, 2, 3)]
