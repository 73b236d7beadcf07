"""Random training programs whose model is in stages, or has parameters that each rank owns.

As in `tests.training.programs`, each move is made twice: by the ranks together, and with plain
torch on the whole model. After every move the weights must be equal. No move may be refused.
"""

import collections
import random
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

RANKS, LAYERS, WIDTH, ROWS = 4, 5, 3, 4


class Layer(nn.Module):
    """`gains` has a vector for each data-parallel rank that this copy stands for."""

    def __init__(self, owners):
        super().__init__()
        self.linear, self.scale = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.tensor(1.2))
        self.gains = nn.ParameterDict({str(rank): torch.rand(WIDTH) + 0.5 for rank in owners})
        self.rank = None

    def forward(self, x):
        return self.linear(x).tanh() * self.scale * (self.gains[self.rank] if self.gains else 1)


class Setup:
    """Some layers of the model, with their optimizer and scheduler."""

    def __init__(self, settings, layers=range(LAYERS), rank=None):
        torch.manual_seed(settings["seed"])
        owners = range(RANKS // settings["stages"])
        every = [Layer(owners if index in settings["owning"] else ()) for index in range(LAYERS)]
        self.model = nn.Sequential(collections.OrderedDict((f"l{i}", every[i]) for i in layers))
        for layer in self.model if rank is not None else ():
            layer.rank = str(rank)
            for other in set(layer.gains) - {layer.rank}:
                del layer.gains[other]
            for gain in layer.gains.values():  # the loss is a mean over the ranks
                gain.register_hook(lambda gradient: gradient / len(owners))
        parameters = self.model.parameters()
        if settings["optimizer"] == "sgd":
            self.optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)
        else:
            self.optimizer = torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)


class Axes:
    """The contexts along both axes, for each number of stages. All programs of a job share them."""

    def __init__(self, ctx):
        meshes = {stages: ctx.mesh(pp=stages, dp=-1) for stages in (1, 2, 4)}
        self.pp = {stages: ctx.subgroup(mesh["pp"]) for stages, mesh in meshes.items()}
        self.dp = {stages: ctx.subgroup(mesh["dp"]) for stages, mesh in meshes.items()}


class Program:
    def __init__(self, ctx, axes, seed, folder):
        self.ctx, self.axes, self.folder = ctx, axes, folder / str(seed)
        self.random = draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.settings = {
            "seed": seed,
            "stages": draw.choice([1, 2, 2, 2, 4]),
            "owning": draw.sample(range(LAYERS), draw.choice([0, 0, 1, 3])),
            "optimizer": draw.choice(["sgd", "adam"]),
            "clip": draw.choice([None, 0.05]),
        }
        self.log, self.frozen = [dict(self.settings)], set()
        self.plain, self.updates = Setup(self.settings), 0
        self.prepare()

    def prepare(self):
        """Cut the model anew. Ranks' own parameters fit only the ranks that they were made for."""
        if not self.settings["owning"]:
            self.settings["stages"] = self.random.choice([1, 2, 2, 4])
        stages = self.settings["stages"]
        self.pp, self.dp = self.axes.pp[stages], self.axes.dp[stages]
        cuts = [0, *sorted(self.random.sample(range(1, LAYERS), stages - 1)), LAYERS]
        self.log.append(cuts)
        layers = range(*cuts[self.pp.rank :][:2])
        self.ours = ours = Setup(self.settings, layers, self.dp.rank)
        names = [name for name, _ in ours.model.named_parameters() if ".gains." in name]
        ours.model._ddp_params_and_buffers_to_ignore = names
        self.engine = self.dp.prepare(
            ours.model, ours.optimizer, scheduler=ours.scheduler, clip_norm=self.settings["clip"]
        )
        self.apply_freezing()

    def apply_freezing(self):
        """A stage notes at its first step which tensors need gradients, so it is made anew."""
        from torch.distributed import pipelining

        for model in (self.plain.model, self.ours.model):
            for name, layer in model.named_children():
                layer.requires_grad_(name not in self.frozen)
        name = self.random.choice(["GPipe", "1F1B", *["none"] * (self.pp.world_size == 1)])
        counts = [count for count in (1, 2, 4) if name == "GPipe" or count >= self.pp.world_size]
        self.log.append((name, count := self.random.choice(counts)))
        self.schedule = None
        if name != "none":
            place = (self.pp.rank, self.pp.world_size, self.ctx.device)
            stage = pipelining.PipelineStage(self.ours.model, *place, group=self.pp.process_group)
            kind = getattr(pipelining, f"Schedule{name}")
            self.schedule = kind(stage, count, loss_fn=nn.functional.mse_loss)

    def maybe(self, chance):
        return self.random.random() < chance

    def check(self):
        assert self.engine.updates == self.updates
        expected = dict(self.plain.model.state_dict())
        torch.testing.assert_close(dict(self.engine.full_weights()), expected, rtol=0, atol=2e-5)

    def passes(self):
        shape = (2, self.dp.world_size, ROWS, WIDTH)
        x, y = torch.randn(shape, generator=self.generator)
        if self.maybe(0.15):
            y[self.random.randrange(len(y)), self.random.randrange(ROWS)] = torch.nan
        self.plain.optimizer.zero_grad()
        for rank in range(self.dp.world_size):
            for layer in self.plain.model:
                layer.rank = str(rank)
            (nn.functional.mse_loss(self.plain.model(x[rank]), y[rank]) / len(x)).backward()
        x, y = x[self.dp.rank], y[self.dp.rank]
        if self.schedule:
            self.schedule.step(*[x] * (self.pp.rank == 0), target=y)
        else:
            self.engine.backward(nn.functional.mse_loss(self.engine(x), y))

    def train(self):
        self.passes()
        if self.maybe(0.15):
            self.log.append("discard")
            self.engine.discard()
            self.passes()
        for setup in (self.plain, self.ours) if self.maybe(0.15) else ():
            self.log.append("clamp")
            for gradient in (p.grad for p in setup.model.parameters() if p.grad is not None):
                gradient.clamp_(-0.02, 0.02)
        (self.engine if self.maybe(0.7) else self.ours.optimizer).step()
        if self.maybe(0.3):
            self.ours.optimizer.zero_grad()
        limit = self.settings["clip"] or torch.inf
        norm = nn.utils.clip_grad_norm_(self.plain.model.parameters(), limit).item()
        assert self.engine.grad_norm == pytest.approx(norm, rel=1e-4, nan_ok=True)
        self.updates += 1
        if norm == norm:
            self.plain.optimizer.step()
            self.plain.scheduler.step()

    def freeze_others(self):
        self.frozen = {f"l{i}" for i in self.random.sample(range(LAYERS), self.random.randrange(4))}
        self.log.append(sorted(self.frozen))
        self.apply_freezing()

    def write_weights(self):
        with self.engine.editing() as ours, torch.no_grad():
            for parameter in (*ours.parameters(), *self.plain.model.parameters()):
                parameter.clamp_(-0.4, 1.1)

    def save_and_restore(self):
        checkpoints = self.ctx.checkpoints(self.folder / "run", {"engine": self.engine})
        checkpoints.save(self.updates, background=self.maybe(0.5))
        checkpoints.wait()
        self.prepare()
        checkpoints = self.ctx.checkpoints(self.folder / "run", {"engine": self.engine})
        assert checkpoints.restore() == self.updates

    def export(self):
        self.engine.export(self.folder / "export")
        exported = load_file(self.folder / "export" / "model.safetensors")
        torch.testing.assert_close(exported, dict(self.engine.full_weights()), rtol=0, atol=0)

    def run(self):
        others = [self.freeze_others, self.write_weights, self.save_and_restore, self.export]
        for _ in range(self.random.randint(3, 7)):
            move = self.train if self.maybe(0.6) else self.random.choice(others)
            self.log.append(move.__name__)
            move()
            self.check()


def run(ctx, seeds, folder):
    """Run the programs of these seeds, and return how many updates they made."""
    axes, updates = Axes(ctx), 0
    warnings.filterwarnings("error", module="tests.training")
    for expected in ("update .* was skipped", ".*optimizer.step", ".*NaN"):
        warnings.filterwarnings("ignore", expected)
    for seed in seeds:
        program = Program(ctx, axes, seed, folder)
        try:
            program.run()
        except Exception as error:
            raise AssertionError(f"program {seed}: {program.log}") from error
        updates += program.updates
    return updates
