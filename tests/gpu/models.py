"""A small transformer-like model, the backends to train it with, and one plain process's result."""

import importlib.util

import pytest
import torch
from torch import nn

from distctx import DeepSpeedBackend, FSDPBackend

CLIP, VOCABULARY = 0.5, 11
HAS_DEEPSPEED = bool(importlib.util.find_spec("deepspeed"))
_BUCKETS = {"reduce_bucket_size": 200, "allgather_bucket_size": 200}
# With DeepSpeed's defaults, every parameter of a small model would stay gathered.
_STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 10, **_BUCKETS}
_ON_HOST = {"device": "cpu", "pin_memory": True}
ZERO_SECTIONS = {
    "zero0": {"stage": 0},
    "zero1": {"stage": 1, **_BUCKETS},
    "zero2": {"stage": 2, **_BUCKETS},
    "zero2-overlapped": {"stage": 2, "overlap_comm": True, **_BUCKETS},
    "zero2-offloaded": {"stage": 2, "offload_optimizer": _ON_HOST, **_BUCKETS},
    "zero3": _STAGE_3,
    "zero3-all-sharded": {**_STAGE_3, "stage3_param_persistence_threshold": 0},
    "zero3-default": {"stage": 3},
    "zero3-offloaded": {"offload_optimizer": _ON_HOST, "offload_param": _ON_HOST, **_STAGE_3},
}
MAIN = ["fsdp", "ddp", "zero2", "zero3"]
OFFLOADED = ["fsdp-offloaded", "zero2-offloaded", "zero3-offloaded"]
EVERY = [*MAIN, "zero0", "zero1", "zero2-overlapped", "zero3-default", *OFFLOADED]


def under(kinds):
    """Run a test for each of these kinds of backend."""
    needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="needs DeepSpeed")
    marked = [pytest.param(k, marks=[needs_deepspeed] * (k in ZERO_SECTIONS)) for k in kinds]
    return pytest.mark.parametrize("kind", marked)


def backend(kind, **config):
    if kind in ZERO_SECTIONS:
        return DeepSpeedBackend({"zero_optimization": ZERO_SECTIONS[kind], **config})
    if kind == "fsdp-offloaded":
        return FSDPBackend(offload_policy=torch.distributed.fsdp.CPUOffloadPolicy())
    return {"ddp": "torch", "fsdp": "fsdp"}[kind]


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Sizes that ranks do not divide, and a tied weight. Plain `fully_shard` can take it."""

    def __init__(self, width=7, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embedding(tokens))))

    def hidden(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class OddNet(Net):
    """Also a frozen norm, an unused layer, a buffer, and a number, which FSDP cannot shard."""

    def __init__(self, width=7, depth=2):
        super().__init__(width, depth)
        self.layers[0].norm.requires_grad_(False)
        self.unused, self.scale = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.3))
        self.register_buffer("shift", torch.full((width,), 0.1))

    def hidden(self, x):
        return super().hidden(x * self.scale + self.shift)


def adamw(model, **options):
    """With the usual `eps`, the sign of a gradient that is all rounding would decide an update."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)


def batch(number, ctx=None):
    """All ranks' tokens for this update, or with a context this rank's, on its device."""
    tokens = torch.randint(VOCABULARY, (8, 5), generator=torch.Generator().manual_seed(number))
    return tokens if ctx is None else ctx.to_device(tokens[ctx.rank :: ctx.world_size].clone())


def loss_of(model, tokens):
    output = model(tokens)
    logits = getattr(output, "logits", output).float()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(ctx, engine, until):
    while engine.updates < until:
        engine.backward(loss_of(engine, batch(engine.updates, ctx)))
        engine.step()


def train_plainly(model, optimizer, updates):
    """Plain torch in one process, on the device that the model is on. Returns its weights."""
    for number in updates:
        loss_of(model, batch(number).to(next(model.parameters()).device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return on_cpu(model.state_dict())


def after_plain_training(model, updates):
    return train_plainly(model, adamw(model), range(updates))


def on_cpu(state):
    return {name: value.detach().to("cpu", copy=True) for name, value in state.items()}


def close(actual, expected, tolerance=5e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_learnt_alike(actual, expected, start, share):
    """Half precision moves single weights far, so this compares the whole change from `start`."""

    def distance(one):
        return torch.cat([(one[k].float() - expected[k].float()).flatten() for k in start]).norm()

    apart = float(distance(actual) / distance(start))
    assert apart < share, apart
