"""An `Engine` step beside a hand-written one that clips too, and each stage's peak memory.

It runs on a GPU where there is one.
"""

import importlib.util

import torch
from torch import nn

from benchmarks import ranks
from benchmarks.overhead import mlp
from benchmarks.timing import across_jobs, medians, peak_growth
from distctx import DeepSpeedBackend
from distctx._internal import accelerator

CLIP = 1.0
#: Single jobs differ by 5%, so the two backends that aim at 3% get more of them.
JOBS = {"ddp": 9, 1: 3, 2: 3, 3: 3, "fsdp": 9}
NAMES = {"ddp": "DDP", 1: "ZeRO 1", 2: "ZeRO 2", 3: "ZeRO 3", "fsdp": "FSDP"}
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
    return ctx.prepare(model, torch.optim.AdamW(model.parameters()), clip_norm=CLIP)


def transformer():
    """288 parameter tensors."""
    layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(24))
    return nn.Sequential(*layers)


#: Each model, the shape of a rank's batch, and the number of steps that are timed.
MODELS = {"MLP": (mlp, (256, 512), 40), "transformer": (transformer, (4, 32, 128), 12)}


def by_hand(kind, model, inputs):
    model.to(inputs.device)
    if kind in ("ddp", "fsdp"):
        model = (
            nn.parallel.DistributedDataParallel(model)
            if kind == "ddp"
            else sharded(model, inputs.device)
        )
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            model(inputs).pow(2).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()

        return step
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIP}
    config["zero_optimization"] = zero_section(kind)
    config["timers"] = {"throughput": {"enabled": False}}  # as under `prepare`
    optimizer = torch.optim.AdamW(model.parameters())
    return engine_stepper(
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], inputs
    )


def sharded(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for block in model:
        if list(block.parameters()):
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def speeds(ctx, kind):
    times = {}
    for name, (make, shape, rounds) in MODELS.items():
        inputs = torch.randn(shape, device=ctx.device)
        ours = engine_stepper(prepared(ctx, make()), inputs)
        steps = {"ours": ours, "theirs": by_hand(kind, make(), inputs)}
        timed = {who: to_its_end(step, ctx.device) for who, step in steps.items()}
        times[name] = medians(timed, rounds, 1)
    return times


def to_its_end(step, device):
    """A GPU has only queued a step when the call returns."""

    def finished():
        step()
        accelerator.synchronize(device)

    return finished


def peak_memory(ctx):
    with peak_growth() as growth:
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        step = engine_stepper(prepared(ctx, model), torch.randn(4, 1024))
        for _ in range(2):
            step()
    if ctx.device.type == "cpu":
        return growth[0] / 2**20
    return torch.get_device_module(ctx.device).max_memory_allocated() / 2**20


def backend_of(kind):
    if kind in ("ddp", "fsdp"):
        return {"ddp": "torch", "fsdp": "fsdp"}[kind]
    return DeepSpeedBackend({"zero_optimization": zero_section(kind)})


def measure(kind):
    backend, jobs = backend_of(kind), JOBS[kind]
    peer = {"ddp": "by hand", "fsdp": "FSDP2 by hand"}.get(kind, "bare DeepSpeed")
    runs = [
        ranks.run_on_gpus(lambda ctx: speeds(ctx, kind), backend=backend)[0] for _ in range(jobs)
    ]
    peak = {"peak MiB a rank": f"{max(ranks.run_on_gpus(peak_memory, backend=backend)):.0f}"}
    device_type, gpus = ranks.gpus()
    where = f", on {gpus} {device_type} GPU{'s' * (gpus > 1)}" if gpus else ""
    for name in MODELS:
        times = iter([run[name] for run in runs])
        yield {
            **across_jobs(f"{NAMES[kind]}, {name}{where}", peer, times.__next__, 1.03, jobs),
            **peak,
        }
        peak = {}


def run():
    kinds = NAMES if importlib.util.find_spec("deepspeed") else ["ddp", "fsdp"]
    return [row for kind in kinds for row in measure(kind)]
