"""Random training programs, made of users' moves, and run beside one plain process.

`run` draws a program and makes each move twice: with an engine on this rank's
batches, and with plain torch on the batches of all ranks. After every move the weights must be
equal. An engine may refuse a move only as `REFUSALS` allows, and before any wrong update.
"""

import dataclasses
import random
import warnings

import torch
from torch import nn

from distctx import UsageError

#: The manual's list of what is refused: the error's words, and the strategies that may raise it.
REFUSALS = {
    "the engine steps its scheduler": {"ddp", "flat", "fsdp", 0, 1, 2, 3},
    "was unfrozen after prepare": {1, 2, 3},
    "a parameter group was added": {1, 2, 3},
    "ranks used different parameters": {2},
    "needs whole weights": {3},
    "gradient penalty": {3},
}
SHARDED_WEIGHTS = (3, "fsdp")
PARTS = ("stem", "trunk", "heads.0", "heads.1")


class Net(nn.Module):
    """Odd sizes, a tied weight, two heads of which a batch uses one, and a plain attribute."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 5)
        self.trunk = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        self.trunk[2].weight = self.trunk[0].weight
        self.heads = nn.ModuleList([nn.Linear(5, 2), nn.Linear(5, 2)])
        self.out = nn.Linear(2, 2)
        self.temperature = 1.0

    def forward(self, x, head):
        hidden = self.trunk(self.stem(x).tanh())
        return self.out(self.heads[head](hidden)) / self.temperature

    def loss(self, x, head):
        return self(x, head).square().mean()


@dataclasses.dataclass
class Batch:
    """One batch on every rank, with what the loop does at it."""

    rows: list
    heads: list
    weights: list
    nan_on: int | None
    event: str | None


class Setup:
    """A model with its optimizers and schedulers, as the program's settings say."""

    def __init__(self, settings):
        torch.manual_seed(settings["seed"])
        self.model = Net()
        for part in settings["frozen"]:
            self.model.get_submodule(part).requires_grad_(False)
        left_out = () if settings["stem_is_optimized"] else ("stem.weight", "stem.bias")
        parameters = [p for name, p in self.model.named_parameters() if name not in left_out]
        if left_out:
            self.model.stem.requires_grad_(False)
        matrices = {"params": [p for p in parameters if p.dim() == 2], "weight_decay": 0.1}
        vectors = {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0}

        def sgd(*groups):
            return torch.optim.SGD(groups, lr=0.05, momentum=0.9)

        def adam(*groups):
            return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)  # which keeps rounding small

        self.optimizers = {
            "sgd": lambda: [sgd(matrices, vectors)],
            "adam": lambda: [adam(matrices, vectors)],
            "both": lambda: [adam(matrices), sgd(vectors)],
        }[settings["optimizer"]]()
        self.schedulers = [
            torch.optim.lr_scheduler.ExponentialLR(each, 0.9)
            for each in self.optimizers[: settings["schedulers"]]
        ]

    def add_the_stem(self):
        self.model.stem.requires_grad_(True)
        self.optimizers[0].add_param_group({"params": list(self.model.stem.parameters())})


class Program:
    def __init__(self, ctx, kind, seed, folder):
        self.ctx, self.kind, self.folder = ctx, kind, folder / str(seed)
        self.random = draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.settings = {
            "seed": seed,
            "optimizer": draw.choice(["sgd", "adam", "both"]),
            "schedulers": draw.choice([0, 1, 2]),
            "clip": draw.choice([None, 0.1]),
            "frozen": draw.sample(PARTS, draw.choice([0, 0, 1])),
            "stem_is_optimized": draw.random() < 0.8,
        }
        self.stem_was_added = self.extra_scheduler_step = False
        self.log = [self.settings]
        self.plain, self.updates = Setup(self.settings), 0
        self.prepare(Setup(self.settings))
        self.kept = []

    def prepare(self, setup):
        self.ours = setup
        self.engine = self.ctx.prepare(
            setup.model,
            setup.optimizers if len(setup.optimizers) > 1 else setup.optimizers[0],
            scheduler=setup.schedulers or None,
            clip_norm=self.settings["clip"],
            nonfinite="skip",
        )

    def check(self):
        assert self.engine.updates == self.updates
        with self.engine.evaluating() as model:
            weights = nn.utils.parameters_to_vector(model.parameters())
        expected = nn.utils.parameters_to_vector(self.plain.model.parameters())
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
        self.ctx.assert_same(weights)

    def maybe(self, chance):
        return self.random.random() < chance

    # Training

    def draw_batch(self, weighted, may_leave):
        draw, size = self.random, self.ctx.world_size
        # Where weights are sharded a forward pass is collective, so ranks cannot differ in it.
        apart = self.maybe(0.05) and self.kind not in SHARDED_WEIGHTS
        heads = [draw.randrange(2) for _ in range(size)] if apart else [draw.randrange(2)] * size
        events = ["skip", "discard", "twice", "rescale", *(["break", "quit"] if may_leave else [])]
        return Batch(
            rows=[
                torch.randn(draw.randint(1, 4), 3, generator=self.generator) for _ in range(size)
            ],
            heads=heads,
            weights=[draw.choice([0, 0, 1, 2, 7]) if weighted else 1 for _ in range(size)],
            nan_on=draw.randrange(size) if self.maybe(0.06) else None,
            event=draw.choice(events) if self.maybe(0.2) else None,
        )

    def loss(self, call, batch, rank, penalty):
        x = batch.rows[rank] * (torch.nan if batch.nan_on == rank else 1)
        if call is None:
            return self.ours.model.loss(x, batch.heads[rank])
        output = call(x.requires_grad_(penalty), batch.heads[rank])
        if not penalty:
            return output.square().mean()
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output.square().mean() + slope.square().mean()

    def train(self):
        draw, rank = self.random, self.ctx.rank
        steps = draw.choice([None, 1, 2, 3])
        weighted = steps is not None and self.maybe(0.4)
        batches = [self.draw_batch(weighted, bool(steps)) for _ in range(draw.randint(1, 5))]
        call = draw.choice([self.engine, self.ours.model, None])
        penalty = call is not None and self.maybe(0.08)
        leftovers = [each for each in ("zero first", "step", "zero", "unset") if self.maybe(0.15)]
        leftovers += ["scheduler"] * self.maybe(0.03)
        self.log.append((steps, type(call).__name__, penalty, leftovers, batches))

        loop = batches
        if steps:
            weight = (lambda batch: batch.weights[rank]) if weighted else None
            loop = self.engine.accumulate(batches, steps, weight=weight)
            self.kept += [loop] * self.maybe(0.5)
        steps = steps or 1
        for index, batch in enumerate(loop):
            window = batches[index - index % steps :][:steps]
            if batch is window[0]:
                self.plain.model.zero_grad()
            if batch.event == "quit":
                break
            if batch.event == "skip":
                continue
            if "zero first" in leftovers:
                self.ours.model.zero_grad(set_to_none=False)
            for _ in range(1 + (batch.event == "twice")):
                self.engine.backward(self.loss(call, batch, rank, penalty))
                self.plain_backward(batch, window, penalty)
            if batch.event == "discard":
                self.engine.discard()
                self.plain.model.zero_grad()
            if batch.event == "rescale":
                self.plain.optimizers[0].param_groups[0]["lr"] *= 0.5
                self.engine_optimizers()[0].param_groups[0]["lr"] *= 0.5
            self.step(batch is window[-1] and batch.event != "discard", window, leftovers)
            if batch.event == "break":
                break

    def engine_optimizers(self):
        given = self.engine.optimizer
        return given if isinstance(given, list) else [given]

    def plain_backward(self, batch, window, penalty):
        total = sum(weight for each in window for weight in each.weights)
        for rank, weight in enumerate(batch.weights):
            # One big batch has no NaN from a part of weight 0, though that part uses parameters.
            clean = batch if weight else dataclasses.replace(batch, nan_on=None)
            loss = self.loss(self.plain.model, clean, rank, penalty)
            (loss * (weight and weight / total)).backward()

    def step(self, updating, window, leftovers):
        for optimizer in self.ours.optimizers if "step" in leftovers else ():
            optimizer.step()
        assert self.engine.step() == updating
        if updating:
            self.plain_update(window)
        for optimizer in self.ours.optimizers if "zero" in leftovers else ():
            optimizer.zero_grad()
        for parameter in self.ours.model.parameters() if "unset" in leftovers else ():
            parameter.grad = None
        for scheduler in self.ours.schedulers if "scheduler" in leftovers else ():
            scheduler.step()
            self.extra_scheduler_step = True

    def plain_update(self, window):
        self.updates += 1
        parameters = list(self.plain.model.parameters())
        norm = nn.utils.clip_grad_norm_(parameters, self.settings["clip"] or torch.inf)
        if norm.isfinite() and any(weight for each in window for weight in each.weights):
            for each in (*self.plain.optimizers, *self.plain.schedulers):
                each.step()

    # Everything else

    def freeze_or_unfreeze(self):
        held = self.settings["stem_is_optimized"] or self.stem_was_added
        part, wanted = self.random.choice(PARTS if held else PARTS[1:]), self.maybe(0.5)
        self.log.append((part, wanted))
        for setup in (self.plain, self.ours):
            setup.model.get_submodule(part).requires_grad_(wanted)

    def add_a_group(self):
        if not (self.settings["stem_is_optimized"] or self.stem_was_added):
            self.stem_was_added = True
            self.plain.add_the_stem()
            self.ours.add_the_stem()

    def write_weights(self):
        how = self.random.choice(
            ["editing", "leader", "evaluating", "full", "load", "data", "clamp"]
        )
        self.log.append(how)
        state = {
            name: value.clamp(-0.3, 0.3) for name, value in self.plain.model.state_dict().items()
        }
        if how in ("editing", "evaluating"):
            with getattr(self.engine, how)() as model:
                model.load_state_dict(state)
        elif how == "leader":
            with self.engine.editing() as model:
                if self.ctx.is_leader:
                    model.load_state_dict(state)
        elif how == "full":
            self.engine.load_full_state_dict(state if self.ctx.is_leader else None)
        elif how == "load":
            self.ours.model.load_state_dict(state)
        else:
            with torch.no_grad():
                for parameter in self.engine.parameters():
                    (parameter.data if how == "data" else parameter).clamp_(-0.3, 0.3)
        self.plain.model.load_state_dict(state)

    def evaluate(self):
        self.plain.model.temperature = self.ours.model.temperature = self.random.uniform(0.8, 1.5)
        x = torch.randn(2, 3, generator=self.generator)
        with self.engine.evaluating() as model:
            for _ in range(2 * self.ctx.rank):
                for call in (model, self.engine):
                    torch.testing.assert_close(
                        call(x, 0), self.plain.model(x, 0), rtol=0, atol=1e-4
                    )

    def look_at_gradients_on_the_leader(self):
        if self.ctx.is_leader and self.kind not in SHARDED_WEIGHTS:
            self.engine.module.loss(torch.ones(1, 3), 0).backward()
            self.engine.module.zero_grad()

    def save_and_restore(self):
        if self.extra_scheduler_step:
            return  # the next batch is to be refused, and a new engine would not know
        self.ctx.checkpoints(self.folder, {"engine": self.engine}).save(self.updates)
        if self.maybe(0.5):  # a rollback
            self.engine.backward(self.engine(torch.ones(1, 3), 0).sum())
            self.engine.step()
        else:
            fresh = Setup(self.settings)
            if self.stem_was_added:
                fresh.add_the_stem()
            for part in PARTS if self.settings["stem_is_optimized"] else PARTS[1:]:
                fresh.model.get_submodule(part).requires_grad_(True)  # to be frozen after prepare
            fresh.model.temperature = self.plain.model.temperature
            self.prepare(fresh)
            for new, old in zip(
                fresh.model.parameters(), self.plain.model.parameters(), strict=True
            ):
                new.requires_grad_(old.requires_grad)
        assert self.ctx.checkpoints(self.folder, {"engine": self.engine}).restore() == self.updates

    def run(self):
        others = [
            self.freeze_or_unfreeze,
            self.add_a_group,
            self.write_weights,
            self.evaluate,
            self.look_at_gradients_on_the_leader,
            self.save_and_restore,
        ]
        for _ in range(self.random.randint(3, 8)):
            move = self.train if self.maybe(0.55) else self.random.choice(others)
            self.log.append(move.__name__)
            move()
            self.check()


def run(ctx, kind, seed, folder):
    """The words of the refusal that ended the program, or None if it ran to its end."""
    program = Program(ctx, kind, seed, folder)
    with warnings.catch_warnings():
        for expected in ("update .* was skipped", "the gradients of a window", ".*optimizer.step"):
            warnings.filterwarnings("ignore", expected)
        try:
            try:
                program.run()
            except UsageError as error:
                allowed = (words for words, kinds in REFUSALS.items() if kind in kinds)
                if words := next((each for each in allowed if each in str(error)), None):
                    program.check()
                    return words
                raise
        except Exception as error:
            raise AssertionError(f"program {seed} under {kind}: {program.log}") from error
    return None
