"""Train a small CNN on scikit-learn's digits, under any launcher.

python -m distctx.examples.digits --nproc 2
torchrun --nproc-per-node 2 -m distctx.examples.digits
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

import distctx
from distctx import DistributedContext

BATCH = 64  # the global batch size, summed over all ranks


def digits() -> tuple[TensorDataset, TensorDataset]:
    """Return 1,437 images to train on, and a held-out set of every fifth image."""
    data = load_digits()
    images, labels = torch.tensor(data.images).float().unsqueeze(1) / 16, torch.tensor(data.target)
    held = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held], labels[~held]), TensorDataset(images[held], labels[held])


def cnn() -> nn.Module:
    """Two convolutions and a linear layer, for 8 by 8 images."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(512, 10),
    )


class Trainer:
    """Trains on `data`, and keeps its checkpoints and the final model in `out`."""

    def __init__(self, ctx: DistributedContext, data: TensorDataset, out: Path) -> None:
        self.ctx, self.out = ctx, out
        # Each rank draws its own dropout masks. `prepare` gives all ranks the leader's weights.
        ctx.seed(0, per_rank=True)
        model = cnn()
        self.engine = ctx.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
        self.loader = ctx.loader(data, train=True, batch_size=max(BATCH // ctx.world_size, 1))
        self.checkpoints = ctx.checkpoints(out, {"engine": self.engine, "loader": self.loader})

    def fit(self, epochs: int) -> bool:
        """Train from the last checkpoint on. Returns False if the job was told to stop early."""
        ctx, engine = self.ctx, self.engine
        preemption = ctx.watch_preemption()
        if step := self.checkpoints.restore():
            ctx.print(f"resumed at step {step}")
        remaining, done = self.loader.epochs(epochs), self.loader.epoch
        for _ in tqdm(remaining, total=epochs, initial=done, disable=not ctx.is_leader):
            for images, labels in map(ctx.to_device, self.loader):
                engine.backward(nn.functional.cross_entropy(engine(images), labels))
                engine.step()
                if preemption.requested():
                    self.checkpoints.save(engine.updates)
                    ctx.print(f"stopped at step {engine.updates}; run again to resume")
                    return False
                if self.checkpoints.due():
                    self.checkpoints.save(engine.updates, background=True)
        self.checkpoints.save(engine.updates)
        ctx.save(engine.full_state_dict(), self.out / "model.pt")
        return True

    def accuracy(self, data: TensorDataset) -> float:
        """The exact accuracy on `data`. Every image counts once, however many ranks there are."""
        ctx, correct = self.ctx, 0
        with self.engine.evaluating() as model:
            for images, labels in map(ctx.to_device, ctx.loader(data, train=False, batch_size=256)):
                correct += int((model(images).argmax(1) == labels).sum())
        return ctx.all_reduce(correct) / len(data)


def run(ctx: DistributedContext, epochs: int, out: Path) -> None:
    """Train and evaluate the model. Every rank runs this."""
    train, held_out = digits()
    trainer = Trainer(ctx, train, out)
    if trainer.fit(epochs):
        accuracy = trainer.accuracy(held_out)
        ctx.print(f"accuracy {accuracy:.2%} on {len(held_out)} held-out digits")
        ctx.print(f"world size {ctx.world_size}; the model is in {out / 'model.pt'}")


def main() -> None:
    """Start the ranks, or join those that a launcher started."""
    parser = argparse.ArgumentParser(description="Train a small CNN on scikit-learn's digits.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/digits"))
    parser.add_argument("--nproc", type=int, help="start this many ranks, with no launcher")
    parser.add_argument("--device", help="such as cpu; the default is a GPU for each rank, if any")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed command adds it
    args = parser.parse_args()
    if args.nproc is not None:
        distctx.spawn(run, args.nproc, args=(args.epochs, args.out), device=args.device)
    else:
        with DistributedContext.auto(device=args.device) as ctx:
            run(ctx, args.epochs, args.out)


if __name__ == "__main__":
    main()
