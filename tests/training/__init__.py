"""One small training run, to compare across backends, world sizes and interruptions."""

import torch
from torch import nn

from distctx import DeepSpeedBackend
from tests import manual

HAS_FSDP = torch.__version__ >= "2.7"
FSDP = ["fsdp"] if HAS_FSDP else []
# Small models stay gathered under ZeRO-3's defaults, which would hide its traps.
NOTHING_CACHED = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
}
SMALL_BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
KINDS = ["ddp", 0, 1, 2, 3, *FSDP]


def backend(kind, **config):
    if kind == "ddp":
        return "torch"
    if kind == "fsdp":
        return "fsdp"
    if kind == "flat":
        names = {"__name__": "manual"}
        exec(manual.block_with("extending.md", "(Strategy)").code, names)
        return names["OneAllReduceBackend"]()
    zero = {"stage": kind, **SMALL_BUCKETS, **(NOTHING_CACHED if kind == 3 else {})}
    return DeepSpeedBackend({"zero_optimization": zero, **config})


def net(dropout=0.0, norm=False):
    """Odd sizes, a frozen bias and a tied weight."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 7),
        nn.BatchNorm1d(7) if norm else nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(7, 7),
        nn.Tanh(),
        nn.Linear(7, 7),
        nn.Linear(7, 3),
    )
    model[0].bias.requires_grad_(False)
    model[5].weight = model[3].weight
    return model


def optimizer_for(model, name="SGD"):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    if name == "SGD":
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    return getattr(torch.optim, name)(groups, lr=0.01)


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def data(count=56):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(1))


def loss_of(model, batch):
    return (model(batch[:, :5]).float() - batch[:, 5:]).pow(2).mean()


def in_one_process(name, clip, window):
    """Plain torch: seven batches of eight, so that the last window is short."""
    model = net()
    optimizer = optimizer_for(model, name)
    scheduler = schedule(optimizer)
    for batch in data().split(8 * window):
        loss_of(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model.state_dict(), norm.item()


def with_an_engine(ctx, name, clip, window, **options):
    model = net()
    optimizer = optimizer_for(model, name)
    engine = ctx.prepare(model, optimizer, scheduler=schedule(optimizer), clip_norm=clip, **options)
    mine = [batch[ctx.rank :: ctx.world_size] for batch in ctx.to_device(data()).split(8)]
    for batch in engine.accumulate(mine, window):
        engine.backward(loss_of(engine, batch))
        engine.step()
    return engine


def resumable(ctx, folder, stop=None, dropout=0.3, batch=2, epochs=2):
    """Train until update `stop`, from wherever `folder` says. Returns the weights, and where."""
    model = net(dropout)
    optimizer = optimizer_for(model, "AdamW")
    engine = ctx.prepare(model, optimizer, scheduler=schedule(optimizer), clip_norm=1.0)
    ctx.seed(3, per_rank=True)
    loader = ctx.loader(data(20), train=True, batch_size=batch)
    checkpoints = ctx.checkpoints(folder, {"engine": engine, "loader": loader})
    resumed = checkpoints.restore()
    for _ in range(loader.epoch, epochs):
        for each in engine.accumulate(loader, 2):
            engine.backward(loss_of(engine, ctx.to_device(each)))
            if engine.step() and engine.updates == stop:
                checkpoints.save(stop)
                return None
    return engine.full_state_dict(), resumed
