"""Training with a global batch, stopped in mid-epoch and resumed at other sizes.

One job plays every size, on the first ranks of a split.
"""

import dataclasses
import os
import random

import numpy
import torch
from torch import nn

EPOCHS = 2


class Sentences(torch.utils.data.Dataset):
    """Padded rows of tokens, with an augmentation that draws from all three generators."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        tokens = torch.arange(6).mul(index + 1) % 10 + 1
        tokens[random.randrange(6)] = 1 + int(numpy.random.randint(10))
        tokens[2 + index % 5 :] = 0
        return {"number": index, "tokens": tokens, "noise": torch.randn(6, 8) / 10}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.layers = nn.ModuleList(
            [nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)]
        )

    def forward(self, tokens, noise):
        return self.head(self.layers[0](self.embed(tokens) + noise))


def count_tokens(batch):
    return int((batch["tokens"] > 0).sum())


@dataclasses.dataclass(frozen=True)
class Case:
    """`stages` has each start's number of ranks and the update where it stops."""

    seed: int
    length: int
    batch_size: int
    window: int
    workers: int
    loop: str
    by_tokens: bool
    stages: tuple

    @classmethod
    def draw(cls, seed, most_ranks):
        dice = random.Random(f"global {seed}")
        batch_size, window = dice.randint(1, 3), dice.randint(most_ranks, 5)
        length = dice.randint(batch_size * window + 1, 3 * batch_size * window)
        updates = EPOCHS * -(-length // (batch_size * window))
        stops = [*sorted(dice.sample(range(1, updates), dice.randint(1, 2))), None]
        return cls(
            seed,
            length,
            batch_size,
            window,
            workers=dice.choice([0] * 12 + [1, 2]),
            loop=dice.choice(["epochs", "forever", "mapped"]),
            by_tokens=dice.random() < 0.5,
            stages=tuple((dice.randint(1, most_ranks), stop) for stop in stops),
        )


def train(ctx, case, folder, stop=None):
    """One start of the program. Returns the weights, and the samples of each update."""
    ctx.seed(case.seed)
    model = Transformer()
    torch.manual_seed(os.getpid())  # nothing below may depend on the script's own generator
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    engine = ctx.prepare(model, optimizer, clip_norm=1.0)
    size = case.batch_size * case.window
    loader = ctx.loader(
        Sentences(case.length),
        train=True,
        batch_size=case.batch_size,
        global_batch_size=size,
        num_workers=case.workers,
    )
    checkpoints = ctx.checkpoints(folder, {"engine": engine, "loader": loader})
    checkpoints.restore()
    seen, last = [], stop or EPOCHS * -(-case.length // size)
    for _ in [0] if case.loop == "forever" else loader.epochs(EPOCHS):
        batches = loader.forever() if case.loop == "forever" else loader
        if case.loop == "mapped":
            batches = ({**each, "noise": each["noise"] * torch.rand(())} for each in loader)
        for batch in engine.accumulate(batches, weight=count_tokens if case.by_tokens else None):
            if not loader.is_filler:
                seen += [(engine.updates, number) for number in batch["number"].tolist()]
            logits, tokens = engine(batch["tokens"], batch["noise"]), batch["tokens"]
            engine.backward(nn.functional.cross_entropy(logits.mT, tokens, ignore_index=0))
            if engine.step() and engine.updates == last:
                checkpoints.save(last)
                return engine.full_state_dict(), ctx.all_concat(seen)
    raise AssertionError(f"it has ended after {engine.updates} updates, and not {last}")


def check(ctx, case, folder, parts):
    """The largest distance from an unbroken run on one rank, on the leader.

    `parts` keeps the context of each size, since making one takes a while.
    """

    def start(size, *arguments):
        if size not in parts:
            parts[size] = ctx.split(ctx.rank < size)
        result = train(parts[size], case, *arguments) if ctx.rank < size else (None, [])
        ctx.barrier()
        return result

    expected, samples = start(1, f"{folder}-unbroken")
    runs = [start(size, folder, stop) for size, stop in case.stages]
    if ctx.rank:
        return 0.0
    assert sorted(each for _, seen in runs for each in seen) == sorted(samples)
    assert sorted(number for _, number in samples) == sorted([*range(case.length)] * EPOCHS)
    return max(float((runs[-1][0][name] - each).abs().max()) for name, each in expected.items())
