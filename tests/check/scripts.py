"""Small training scripts for `distctx check`: some with one real mistake, and some that are right.

Each is `TEMPLATE` with a few of its parts replaced. `docs/check.md` has the results.
"""

import textwrap
from typing import NamedTuple

TEMPLATE = """\
import copy, math, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split
from distctx import DistributedContext

with DistributedContext.auto() as ctx:
    {seed}
    inputs = torch.randn(160, 8)
    data = TensorDataset(inputs, inputs[:, :3].argmax(1))
    {data}
    {reseed}
    model = {model}
    optimizer = {optimizer}
    {before}
    engine = {engine}
    loader = {loader}
    state = {{"engine": engine, "loader": loader}}
    {after}
    checkpoints = ctx.checkpoints("run", state)
    {restore}
    for epoch in {epochs}:
        {epoch}
        for x, y in {batches}:
            {forward}
            {backward}
            {edit}
            if {step}:
                {updated}
                {save}
        {closing}
"""
DEFAULTS = {
    "seed": "ctx.seed(0)",
    "reseed": "ctx.seed(0, per_rank=True)",
    "model": "nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))",
    "optimizer": "torch.optim.AdamW(model.parameters(), lr=0.01)",
    "engine": "ctx.prepare(model, optimizer)",
    "loader": "ctx.loader(data, train=True, batch_size=8)",
    "restore": "checkpoints.restore()",
    "epochs": "loader.epochs(3)",
    "batches": "loader",
    "forward": "loss = F.cross_entropy(engine(x), y)",
    "backward": "engine.backward(loss)",
    "step": "engine.step()",
    "save": "if checkpoints.due():\n    checkpoints.save(engine.updates, background=True)",
}


class Script(NamedTuple):
    """`check` is the one that must differ, and `cause` a phrase that its verdict must have."""

    parts: dict
    check: str | None = None
    cause: str = ""
    options: tuple = ()

    @property
    def code(self):
        lines = []
        for line in TEMPLATE.splitlines():
            name = line.partition("{")[2].partition("}")[0]
            if name.isidentifier():
                part = textwrap.dedent({**DEFAULTS, **self.parts}.get(name, "pass")).strip()
                indent = line[: len(line) - len(line.lstrip())]
                line = line.replace(f"{{{name}}}", part.replace("\n", f"\n{indent}"))
            else:
                line = line.format()
            lines.append(line)
        return "\n".join(lines) + "\n"


def wrong(check, cause, *options, **parts):
    return Script(parts, check, cause, options)


def right(*options, **parts):
    return Script(parts, options=options)


def with_layer(layer):
    return f"nn.Sequential(nn.Linear(8, 16), {layer}, nn.ReLU(), nn.Linear(16, 3))"


SGD = "torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
FSDP = ("--backend", "fsdp")
TOKENS = {
    "data": """
        data = [torch.randint(1, 9, (2 + n % 7,)) for n in range(160)]
        def collate(rows):
            padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
            return padded[:, :-1], padded[:, 1:]
    """,
    "model": "nn.Sequential(nn.Embedding(9, 16), nn.Tanh(), nn.Linear(16, 9))",
    "loader": "ctx.loader(data, train=True, batch_size=8, collate_fn=collate)",
    "forward": "loss = F.cross_entropy(engine(x).mT, y, ignore_index=0)",
}
VIEWS = "a, b = F.normalize(engine(x), dim=1), F.normalize(engine(x.flip(1)), dim=1)\n"
GATHERED = "loss = F.cross_entropy(a @ keys.T * 4, ctx.rank * len(a) + torch.arange(len(a)))"
SCHEDULER = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)"
AVERAGE = """
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), model.parameters()):
            mean.lerp_(weight, 0.01)
"""
DIFFUSION = """
    t, noise = torch.rand(len(x), 1), torch.randn(len(x), 3)
    loss = F.mse_loss(engine(x * (1 - t) + t * noise.sum(1, keepdim=True)), noise)
"""
NUMPY_NOISE = """
    noise = torch.tensor(np.random.randn(*x.shape)).float()
    loss = F.cross_entropy(engine(x + noise), y)
"""
PLAIN_DDP = {
    "engine": "ctx.wrap_ddp(model)",
    "after": 'state = {"model": model, "optimizer": optimizer, "loader": loader}',
    "backward": "optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    "step": "True",
    "save": "pass",
    "closing": "checkpoints.save(epoch)",
}

WRONG = {
    "a sum for a mean": wrong(
        "ranks", "is a sum", forward="loss = F.cross_entropy(engine(x), y, reduction='sum')"
    ),
    "a sum for a mean, hidden by clipping": wrong(
        "ranks",
        "is a sum",
        engine="ctx.prepare(model, optimizer, clip_norm=0.01)",
        forward="loss = (engine(x) - F.one_hot(y, 3)).pow(2).sum()",
    ),
    "a sum for a mean, under wrap_ddp": wrong(
        "ranks", "is a sum", **PLAIN_DDP, forward="loss = engine(x).pow(2).sum()"
    ),
    "a loss divided by the world size": wrong(
        "ranks", "divided by the world size", backward="engine.backward(loss / ctx.world_size)"
    ),
    "a loss multiplied by the world size": wrong(
        "ranks", "multiplied", backward="engine.backward(loss * ctx.world_size)"
    ),
    "gradients summed over the ranks again": wrong(
        "ranks",
        "summed over the ranks",
        edit="for p in model.parameters():\n    p.grad.copy_(ctx.all_reduce(p.grad))",
    ),
    "unequal token counts": wrong("ranks", "token counts", **TOKENS),
    "class weights in a mean": wrong(
        "ranks",
        "not a plain mean",
        forward="loss = F.cross_entropy(engine(x), y, weight=torch.tensor([1.0, 3.0, 9.0]))",
    ),
    "BatchNorm": wrong("ranks", "BatchNorm1d", model=with_layer("nn.BatchNorm1d(16)")),
    "only a rank's own contrastive negatives": wrong(
        "ranks",
        "negatives",
        forward=VIEWS + "loss = F.cross_entropy(a @ b.T * 4, torch.arange(len(a)))",
    ),
    "negatives gathered without their gradients": wrong(
        "ranks",
        "grad=True",
        forward=VIEWS + "keys = ctx.all_concat(b.detach())\n"
        "keys = torch.cat([keys[: ctx.rank * len(b)], b, keys[(ctx.rank + 1) * len(b) :]])\n"
        + GATHERED,
    ),
    "advantages normalized by the batch": wrong(
        "ranks",
        "statistics of the batch",
        forward="""
            advantage = (x[:, 0] - x[:, 0].mean()) / x[:, 0].std()
            loss = (F.cross_entropy(engine(x), y, reduction="none") * advantage).mean()
        """,
    ),
    "inputs normalized by the batch": wrong(
        "ranks",
        "statistics of the batch",
        forward="loss = F.cross_entropy(engine(x - x.mean(0)), y)",
    ),
    "the root of a batch's mean": wrong(
        "ranks", "not a plain mean", forward="loss = F.mse_loss(engine(x), x[:, :3]).sqrt()"
    ),
    "a split without a seed": wrong(
        "ranks",
        "without a seed",
        data="torch.seed()\ndata, held_out = random_split(data, [128, 32])",
    ),
    "a list shuffled with each rank's seed": wrong(
        "ranks",
        "without a seed",
        reseed="ctx.seed(0, per_rank=True)\ndata = list(data)\nrandom.shuffle(data)",
    ),
    "a DataLoader with no sampler": wrong(
        "ranks",
        "not divided among the ranks",
        loader="DataLoader(data, batch_size=8)",
        after='del state["loader"]',
        epochs="range(3)",
        save="pass",
    ),
    "data that is shared out twice": wrong(
        "ranks", "whole dataset", data="data = Subset(data, range(ctx.rank, 160, ctx.world_size))"
    ),
    "clipping through grad.data in mid-window": wrong(
        "ranks",
        "grad.data",
        batches="engine.accumulate(loader, 2)",
        edit="for p in model.parameters():\n    p.grad.data.clamp_(-0.02, 0.02)",
    ),
    "a head that is trained outside the engine": wrong(
        "ranks",
        "not averaged",
        after="""
            torch.manual_seed(1)
            probe = state["probe"] = nn.Linear(8, 3)
            own = state["own"] = torch.optim.SGD(probe.parameters(), lr=0.1)
        """,
        updated="own.zero_grad()\nF.cross_entropy(probe(x), y).backward()\nown.step()",
    ),
    "the same dropout on all ranks": wrong(
        "noise", "per_rank=True", reseed="pass", model=with_layer("nn.Dropout(0.3)")
    ),
    "the same diffusion noise on all ranks": wrong(
        "noise", "per_rank=True", reseed="pass", forward=DIFFUSION
    ),
    "the same seed for each rank's own generator": wrong(
        "noise",
        "your own generator",
        after='noise = torch.Generator().manual_seed(7)\nstate["own"] = {"noise": noise}',
        forward="loss = F.cross_entropy(engine(x + torch.randn(x.shape, generator=noise)), y)",
    ),
    "the same NumPy noise on all ranks": wrong(
        "noise",
        "per_rank=True",
        reseed="pass",
        forward=NUMPY_NOISE,
    ),
    "a shard's norm taken for the whole": wrong(
        "backend fsdp",
        "shard",
        *FSDP,
        optimizer=SGD,
        edit="""
            own = [p.grad for p in model.parameters()]
            own = [each.to_local() if hasattr(each, "to_local") else each for each in own]
            norm = torch.stack([each.norm() for each in own]).norm()
            for each in own:
                each.mul_((0.1 / norm).clamp(max=1))
        """,
    ),
    "an epoch loop that starts again": wrong("resume", "loader.epochs", epochs="range(3)"),
    "an epoch loop that starts again, with set_epoch": wrong(
        "resume", "loader.epochs", epochs="range(100)", epoch="loader.set_epoch(epoch)"
    ),
    "an unsaved loader": wrong("resume", "The loader", after='del state["loader"]'),
    "an unsaved scheduler": wrong(
        "resume",
        "The scheduler",
        after="scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))",
        updated="scheduler.step()",
    ),
    "an unsaved step counter": wrong(
        "resume",
        "counter",
        after="step = 0",
        backward="step += 1\nengine.backward(loss + min(step / 20, 1) * engine(x).pow(2).mean())",
    ),
    "an unsaved optimizer": wrong(
        "resume",
        "The optimizer",
        **{**PLAIN_DDP, "after": 'state = {"model": model, "loader": loader}'},
    ),
    "an unsaved average": wrong(
        "resume", "An average", after="average = copy.deepcopy(model)", updated=AVERAGE
    ),
    "an unsaved average in a dict": wrong(
        "resume",
        "An average",
        after="average = {name: w.clone() for name, w in model.state_dict().items()}",
        updated="for name, w in model.state_dict().items():\n    average[name].lerp_(w, 0.001)",
    ),
    "an unsaved generator": wrong(
        "resume",
        "the generator noise",
        after="noise = torch.Generator().manual_seed(ctx.rank)",
        forward="loss = F.cross_entropy(engine(x + torch.randn(x.shape, generator=noise)), y)",
    ),
}

RIGHT = {
    "the template": right(*FSDP, "--backend", "deepspeed"),
    "no seed at all": right(seed="pass", reseed="pass", model=with_layer("nn.Dropout(0.3)")),
    "a learning rate scaled by the world size": right(
        optimizer="torch.optim.SGD(model.parameters(), lr=0.05 * ctx.world_size)"
    ),
    "a batch divided by the world size": right(
        loader="ctx.loader(data, train=True, batch_size=16 // ctx.world_size)"
    ),
    "a window divided by the world size": right(
        batches="engine.accumulate(loader, 4 // ctx.world_size)"
    ),
    "a sum divided by the fixed batch size": right(
        forward="loss = F.cross_entropy(engine(x), y, reduction='sum') / 8"
    ),
    "a sum over all ranks' samples": right(
        forward="loss = F.cross_entropy(engine(x), y, reduction='sum') * ctx.world_size"
    ),
    "token weights": right(
        **TOKENS, batches="engine.accumulate(loader, 2, weight=lambda b: b[1].ne(0).sum())"
    ),
    "token counts reduced by hand": right(
        **{
            **TOKENS,
            "forward": """
                total = F.cross_entropy(engine(x).mT, y, ignore_index=0, reduction="sum")
                loss = total / ctx.all_reduce(y.ne(0).sum().float(), "mean")
            """,
        }
    ),
    "gathered negatives": right(forward=VIEWS + "keys = ctx.all_concat(b, grad=True)\n" + GATHERED),
    "BatchNorm with a global batch": right(
        model=with_layer("nn.BatchNorm1d(16), nn.Dropout(0.2)"),
        reseed="pass",
        loader="ctx.loader(data, train=True, batch_size=8, global_batch_size=24)",
        batches="engine.accumulate(loader)",
    ),
    "frozen BatchNorm": right(model=with_layer("nn.BatchNorm1d(16)"), before="model[1].eval()"),
    "dropout and attention": right(
        *FSDP,
        model="nn.Sequential(nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, "
        "batch_first=True), nn.Flatten(), nn.Linear(8, 3))",
    ),
    "diffusion noise for each rank": right(forward=DIFFUSION),
    "layer drop that all ranks share": right(
        reseed="pass", forward="loss = F.cross_entropy(engine(x) * (0.5 + torch.rand(())), y)"
    ),
    "a random projection that all ranks share": right(
        reseed="pass", forward="loss = F.cross_entropy(engine(x @ torch.randn(8, 8)), y)"
    ),
    "mixup": right(
        forward="""
            share, other = np.random.beta(1, 1), torch.randperm(len(x))
            scores = engine(share * x + (1 - share) * x[other])
            loss = share * F.cross_entropy(scores, y)
            loss += (1 - share) * F.cross_entropy(scores, y[other])
        """
    ),
    "NumPy noise for each rank": right(forward=NUMPY_NOISE),
    "augmentation in workers and in the collate function": right(
        data="""
            class Noisy(TensorDataset):
                def __getitem__(self, index):
                    x, y = super().__getitem__(index)
                    return x + random.random(), y
            def collate(rows):
                x, y = torch.utils.data.default_collate(rows)
                return x * torch.bernoulli(torch.full_like(x, 0.9)), y
            data = Noisy(*data.tensors)
        """,
        loader="ctx.loader(data, train=True, batch_size=8, num_workers=1, collate_fn=collate)",
    ),
    "a progress bar on the leader alone": right(
        after="from tqdm import tqdm", batches="tqdm(loader, disable=not ctx.is_leader)"
    ),
    "a stream": right(
        data="""
            class Stream(torch.utils.data.IterableDataset):
                def __iter__(self, rows=data):
                    return iter(rows)
            data = Stream()
        """
    ),
    "a batch that each rank slices itself": right(
        loader="ctx.loader(data, train=True, batch_size=16, shard=False)",
        forward="""
            x, y = x.chunk(ctx.world_size)[ctx.rank], y.chunk(ctx.world_size)[ctx.rank]
            loss = F.cross_entropy(engine(x), y)
        """,
    ),
    "bf16 and clipping": right(
        *FSDP, engine="ctx.prepare(model, optimizer, precision='bf16', clip_norm=0.1)"
    ),
    "fp16": right(engine="ctx.prepare(model, optimizer, precision='fp16')"),
    "a learning rate at the edge of chaos": right(
        optimizer="torch.optim.SGD(model.parameters(), lr=1.5, momentum=0.9)"
    ),
    "a plain backward pass and the script's own clipping": right(
        *FSDP, backward="loss.backward()", edit="nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
    ),
    "a schedule by the loader's length": right(
        after="""
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 3 * len(loader))
            state["scheduler"] = scheduler
        """,
        updated="scheduler.step()",
    ),
    "a saved average, and a copy of the best weights": right(
        after='average = state["average"] = copy.deepcopy(model)',
        updated=AVERAGE,
        epoch="best = copy.deepcopy(model.state_dict())",
    ),
    "an evaluation that counts its samples": right(
        after="held_out = ctx.loader(data, train=False, batch_size=8)",
        closing="assert ctx.all_reduce(sum(len(y) for x, y in held_out)) == 160",
    ),
    "wrap_ddp and a plain optimizer": right(**PLAIN_DDP),
    "torch's own sampler, and a save by hand": right(
        loader="DataLoader(data, 8, sampler=DistributedSampler(data, ctx.world_size, ctx.rank))",
        after="""
            del state["loader"]
            import os
            saved = torch.load("last.pt") if os.path.exists("last.pt") else {"epoch": 0}
            if saved["epoch"]:
                model.load_state_dict(saved["model"])
        """,
        optimizer="torch.optim.SGD(model.parameters(), lr=0.1)",
        restore="pass",
        save="pass",
        epochs='range(saved["epoch"], 3)',
        epoch="loader.sampler.set_epoch(epoch)",
        data="data = Subset(data, range(48))",
        closing="""
            ctx.save({"epoch": epoch + 1, "model": model.state_dict()}, "last.pt")
            ctx.barrier()
        """,
    ),
    "a save only on preemption": right(
        after="preemption = ctx.watch_preemption()",
        save="""
            if preemption.requested():
                checkpoints.save(engine.updates)
                raise SystemExit(99)
        """,
    ),
    "LBFGS": right(
        optimizer="torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)",
        forward="""
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(engine(x), y)
                loss.backward()
                return loss
        """,
        backward="optimizer.step(closure)",
        step="True",
    ),
}
