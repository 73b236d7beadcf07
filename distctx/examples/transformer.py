"""Train a small transformer on a mesh: tensor parallelism along `tp`, and FSDP along `dp`.

python -m distctx.examples.transformer --nproc 4 --tp 2

It learns to reverse a row of digits.
"""

import argparse

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distctx
from distctx import DistributedContext

DIGITS, LENGTH, WIDTH, HEAD_WIDTH = 10, 6, 32, 8


class Block(nn.Module):
    """Attention and an MLP. It works with however many heads its weights have on this rank."""

    def __init__(self) -> None:
        super().__init__()
        self.norm_before_attention, self.norm_before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the layer to `x`, which has the shape [batch, length, width]."""
        normed = self.norm_before_attention(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        heads = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        out: torch.Tensor = x + self.down(self.up(self.norm_before_mlp(x)).relu())
        return out


class Transformer(nn.Module):
    """Two blocks between an embedding and a head."""

    def __init__(self) -> None:
        super().__init__()
        self.digit, self.position = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        """For each position, the scores of the digits."""
        x = self.digit(digits) + self.position.weight
        for block in self.blocks:
            x = block(x)
        scores: torch.Tensor = self.head(x)
        return scores


def run(ctx: DistributedContext, tp: int, steps: int) -> float:
    """Train the model, and return its accuracy on held-out rows. Every rank runs this."""
    mesh = ctx.mesh(dp=-1, tp=tp)
    dp = ctx.subgroup(mesh["dp"])  # ranks that differ only in `tp` get the same batches from it
    ctx.seed(0)
    rows, model = torch.randint(DIGITS, (4096, LENGTH)), Transformer()
    for block in model.blocks:
        by_column = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        by_row = {name: RowwiseParallel() for name in ("mix", "down")}
        parallelize_module(block, mesh["tp"], {**by_column, **by_row})
    engine = dp.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2), clip_norm=1.0)

    for digits in map(dp.to_device, dp.loader(rows[256:], train=True, batch_size=32).forever()):
        loss = nn.functional.cross_entropy(engine(digits).transpose(1, 2), digits.flip(1))
        engine.backward(loss)
        if engine.step() and engine.updates % 20 == 0:
            ctx.print(f"step {engine.updates}: loss {dp.all_reduce(loss.detach(), 'mean'):.3f}")
        if engine.updates == steps:
            break

    right = 0
    with engine.evaluating() as unsharded:
        for digits in map(dp.to_device, dp.loader(rows[:256], train=False, batch_size=64)):
            right += int(unsharded(digits).argmax(2).eq(digits.flip(1)).sum())
    accuracy = dp.all_reduce(right) / rows[:256].numel()
    ctx.print(f"accuracy {accuracy:.1%} on a mesh of {dp.world_size} x {tp}")
    return accuracy


def main() -> None:
    """Start the ranks, or join those that a launcher started."""
    parser = argparse.ArgumentParser(description="Train a small transformer on a dp x tp mesh.")
    parser.add_argument("--tp", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--nproc", type=int, help="start this many ranks, with no launcher")
    parser.add_argument("--device", help="such as cpu; the default is a GPU for each rank, if any")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed command adds it
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    options = {"backend": "fsdp", "device": args.device}
    if args.nproc is not None:
        distctx.spawn(run, args.nproc, args=(args.tp, args.steps), **options)
    else:
        with DistributedContext.auto(**options) as ctx:
            run(ctx, args.tp, args.steps)


if __name__ == "__main__":
    main()
