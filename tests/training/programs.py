"""Random training programs, made of users' moves, and run beside one plain process.

`run` draws a program and makes each move twice: with an engine on this rank's
batches, and with plain torch on the batches of all ranks. After every move the weights must be
equal. An engine may refuse a move only as `REFUSALS` allows, and before any wrong update.
"""

import dataclasses
import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distctx import UsageError

EVERY = {"ddp", "flat", "fsdp", 0, 1, 2, 3}
IN_SHARDS = {1, 2, 3}
#: The manual's list of what is refused: for each move, the error's words, and under which
#: strategies. A program that has not made the move may not get the error.
REFUSALS = {
    "steps the scheduler": ("the engine steps its scheduler", EVERY),
    "unfreezes": ("was unfrozen after prepare", IN_SHARDS),
    "adds a group": ("a parameter group was added", IN_SHARDS),
    "takes other branches": ("ranks used different parameters", {2}),
    "writes to the weights": ("needs full weights", {3}),
    "has a penalty": ("gradient penalty", {3}),
    "has a closure": ("optimizer.step(closure) needs full gradients", IN_SHARDS),
    "has a closure under fp16": ("cannot be made under fp16", EVERY),
    "has a closure and two optimizers": ("only some of the engine's optimizers", EVERY),
    "has only plain passes": ("has no gradients to apply", IN_SHARDS),
    "has plain passes under fp16": ("under fp16 the gradients are scaled", EVERY),
    "has only plain passes in a window": ("had only a plain backward pass", EVERY),
    "keeps a loop that it left at once": ("has ended at its first batch", EVERY),
    "clips in a window": ("edited in the middle of a window", EVERY),
    "has a plain pass after leaving a loop": ("a window whose loop was left", EVERY),
    "clips by hand": ("would have no effect", IN_SHARDS),
    "clips by hand under fp16": ("under fp16 the gradients are scaled", EVERY),
    "reads a gradient": ("would have no effect", IN_SHARDS),
    "saves an optimizer itself": ("only this rank's slice of its state", IN_SHARDS),
}
SHOWING_LATER = {
    "steps the scheduler",
    "unfreezes",
    "adds a group",
    "keeps a loop that it left at once",
}
SHARDED_WEIGHTS = (3, "fsdp")
#: In half precision, a weight that differs in its last bit may be rounded the other way.
TOLERANCES = {"fp32": 2e-5, "bf16": 2e-3, "fp16": 5e-4}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: What the plain process multiplies its loss by under fp16, so that no gradient underflows.
SCALE = 256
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
        return self(x, head).float().square().mean()


@dataclasses.dataclass
class Batch:
    """One batch on every rank, with what the loop does at it."""

    rows: list
    heads: list
    weights: list
    nan_on: int | None
    event: str | None
    is_recomputed: bool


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
        #: Draws how a move is made. Being apart, it can grow and leave each seed its moves.
        self.manner = random.Random(f"manner {seed}")
        self.generator = torch.Generator().manual_seed(seed)
        self.settings = {
            "seed": seed,
            "optimizer": draw.choice(["sgd", "adam", "both"]),
            "schedulers": draw.choice([0, 1, 2]),
            "clip": draw.choice([None, 0.1]),
            "frozen": draw.sample(PARTS, draw.choice([0, 0, 1])),
            "stem_is_optimized": draw.random() < 0.8,
            "precision": draw.choice(["fp32"] * 4 + ["bf16", "fp16"]),
        }
        self.stem_was_added, self.overflows = False, 0
        self.precision = self.settings["precision"]
        #: Those of `REFUSALS` that it has made, and for which it could still be refused.
        self.moves = set()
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
            precision=self.precision,
        )

    def check(self):
        assert self.engine.updates == self.updates
        with self.engine.evaluating() as model:
            weights = nn.utils.parameters_to_vector(model.parameters())
        expected = nn.utils.parameters_to_vector(self.plain.model.parameters())
        torch.testing.assert_close(weights, expected, rtol=0, atol=TOLERANCES[self.precision])
        self.ctx.assert_same(weights)
        if self.precision != "fp32":  # so that such roundings do not add up
            nn.utils.vector_to_parameters(weights, self.plain.model.parameters())

    def autocast(self):
        dtype = DTYPES.get(self.precision)
        return torch.autocast("cpu", dtype, enabled=bool(dtype), cache_enabled=False)

    def note(self, move, is_made=True):
        self.moves.update([move] * bool(is_made))

    def maybe(self, chance):
        return self.random.random() < chance

    # Training

    def draw_batch(self, weighted, may_leave):
        draw, size = self.random, self.ctx.world_size
        # Where weights are sharded a forward pass is collective, so ranks cannot differ in it.
        apart = self.maybe(0.05) and self.kind not in SHARDED_WEIGHTS
        self.note("takes other branches", apart)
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
            is_recomputed=self.manner.random() < 0.1,
        )

    def loss(self, call, batch, rank, penalty):
        with self.autocast():
            return self.loss_under_autocast(call, batch, rank, penalty)

    def loss_under_autocast(self, call, batch, rank, penalty):
        x = batch.rows[rank] * (torch.nan if batch.nan_on == rank else 1)
        if call is None:
            return self.ours.model.loss(x, batch.heads[rank])
        if batch.is_recomputed and not penalty:  # two inner passes, which each reach all weights
            arguments = (call, x.clone().requires_grad_(), batch.heads[rank])
            outputs = [checkpoint(*arguments, use_reentrant=True) for _ in range(2)]
            return torch.cat(outputs).float().square().mean()
        output = call(x.requires_grad_(penalty), batch.heads[rank]).float()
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
        clips = draw.choice(["at the end", "each batch"]) if self.maybe(0.04) else None
        is_plain = self.maybe(0.03) and not (penalty and self.kind == 3)
        self.log.append((steps, type(call).__name__, penalty, leftovers, clips, is_plain, batches))
        self.note("has a penalty", penalty)

        loop = batches
        if steps:
            weight = (lambda batch: batch.weights[rank]) if weighted else None
            loop = self.engine.accumulate(batches, steps, weight=weight)
            self.kept += [loop] * self.maybe(0.5)
        steps, skipped = steps or 1, None
        for index, batch in enumerate(loop):
            window = batches[index - index % steps :][:steps]
            if skipped:
                skipped = self.plain_update(skipped)
            if batch is window[0]:
                self.zero_plain_gradients()
                has_gradients = False
            if batch.event == "quit":
                self.note("keeps a loop that it left at once", index == 0 and loop in self.kept)
                break
            if batch.event == "skip":
                if batch is window[-1] and has_gradients:  # the next batch brings the update
                    skipped = window
                continue
            if "zero first" in leftovers:
                self.ours.model.zero_grad(set_to_none=False)
            for _ in range(1 + (batch.event == "twice")):
                loss = self.loss(call, batch, rank, penalty)
                if is_plain:
                    self.note("has only plain passes in a window", len(window) > 1 or weighted)
                    self.backward_plainly(loss)
                else:
                    self.engine.backward(loss)
                self.plain_backward(batch, window, penalty)
            has_gradients = batch.event != "discard"
            assert self.engine.will_update == (batch is window[-1])
            if clips == "each batch" or (clips and self.engine.will_update):
                self.clip_by_hand(batch is window[-1])
            is_refused_next = is_plain and (len(window) > 1 or weighted)
            if self.engine.will_update and self.manner.random() < 0.01 and not is_refused_next:
                self.read_a_gradient()
            if batch.event == "discard":
                self.engine.discard()
                self.zero_plain_gradients()
            if batch.event == "rescale":
                self.plain.optimizers[0].param_groups[0]["lr"] *= 0.5
                self.engine_optimizers()[0].param_groups[0]["lr"] *= 0.5
            self.step(batch is window[-1] and batch.event != "discard", window, leftovers)
            if batch.event == "break":
                break
        if skipped:
            self.plain_update(skipped)

    def backward_plainly(self, loss):
        self.note("has only plain passes")
        self.note("has a plain pass after leaving a loop", self.kept)
        self.note("has plain passes under fp16", self.precision == "fp16")
        self.has_plain_passes = True
        loss.backward()

    def clip_by_hand(self, is_last):
        self.note("clips by hand")
        self.note("clips in a window", not is_last)
        self.note("clips by hand under fp16", self.precision == "fp16")
        # An edit through `data` leaves no trace, so it is made only where it needs no refusal.
        through_data = self.manner.random() < 0.5 and is_last and self.precision != "fp16"
        for setup in (self.ours, self.plain):
            if not through_data:
                nn.utils.clip_grad_norm_(setup.model.parameters(), 0.05)
            for parameter in setup.model.parameters() if through_data else ():
                if parameter.grad is not None:
                    parameter.grad.data.mul_(0.5).tanh_()

    def read_a_gradient(self):
        self.note("reads a gradient")
        ours, plain = (setup.model.out.bias.grad for setup in (self.ours, self.plain))
        if self.precision == "fp32" and plain.isfinite().all():
            whole = ours.full_tensor() if self.kind == "fsdp" else ours.clone()
            torch.testing.assert_close(whole, plain, rtol=0, atol=TOLERANCES["fp32"])

    def train_plainly(self):
        """The loop that people arrive with, or one that gives the optimizer a closure."""
        has_closure, zeroes_first = self.maybe(0.4), self.maybe(0.5)
        steps_engine, plainly = self.maybe(0.3), not has_closure or self.maybe(0.5)
        call = self.random.choice([self.engine, self.ours.model, None])
        batches = [self.draw_batch(False, False) for _ in range(self.random.randint(1, 3))]
        self.log.append((has_closure, zeroes_first, steps_engine, plainly, call is None, batches))
        self.note("has a closure", has_closure)
        self.note("has a closure under fp16", has_closure and self.precision == "fp16")
        self.note("has a closure and two optimizers", has_closure and len(self.ours.optimizers) > 1)
        for batch in batches:

            def closure(batch=batch):
                for optimizer in self.ours.optimizers if zeroes_first else ():
                    optimizer.zero_grad()
                loss = self.loss(call, batch, self.ctx.rank, False)
                self.backward_plainly(loss) if plainly else self.engine.backward(loss)
                return loss

            self.zero_plain_gradients()
            self.plain_backward(batch, [batch], False)
            if has_closure:
                self.ours.optimizers[0].step(closure)
            else:
                closure()
                if self.maybe(0.1):
                    self.clip_by_hand(is_last=True)
                for each in [self.engine] if steps_engine else self.ours.optimizers:
                    each.step()
            self.plain_update([batch])
            if not zeroes_first:
                self.ours.model.zero_grad()

    def engine_optimizers(self):
        given = self.engine.optimizer
        return given if isinstance(given, list) else [given]

    def zero_plain_gradients(self):
        self.plain.model.zero_grad()
        self.plain_loss, self.has_plain_passes = 0.0, False

    def plain_backward(self, batch, window, penalty):
        total = sum(weight for each in window for weight in each.weights)
        for rank, weight in enumerate(batch.weights):
            # One big batch has no NaN from a part of weight 0, though that part uses parameters.
            clean = batch if weight else dataclasses.replace(batch, nan_on=None)
            loss = self.loss(self.plain.model, clean, rank, penalty)
            scale = SCALE if self.precision == "fp16" else 1
            (loss * scale * (weight and weight / total)).backward()
            self.plain_loss += loss.item() * (weight and weight / total)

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
            self.note("steps the scheduler")

    def plain_update(self, window):
        self.updates += 1
        parameters = list(self.plain.model.parameters())
        for parameter in parameters if self.precision == "fp16" else ():
            if parameter.grad is not None:
                parameter.grad /= SCALE
        norm = nn.utils.clip_grad_norm_(parameters, self.settings["clip"] or torch.inf)
        has_weight = any(weight for each in window for weight in each.weights)
        if self.has_plain_passes or not has_weight:
            assert self.engine.loss is None
        else:
            limit = 1e-4 if self.precision == "fp32" else 0.02
            assert self.engine.loss == pytest.approx(self.plain_loss, abs=limit, nan_ok=True)
        is_due = norm.isfinite() and has_weight
        if is_due and self.precision == "fp16" and not math.isfinite(self.engine.grad_norm):
            self.overflows += 1  # the engine's loss scale starts high, and has to find its level
            assert self.overflows < 8
        elif is_due:
            for each in (*self.plain.optimizers, *self.plain.schedulers):
                each.step()

    # Everything else

    def freeze_or_unfreeze(self):
        held = self.settings["stem_is_optimized"] or self.stem_was_added
        part, wanted = self.random.choice(PARTS if held else PARTS[1:]), self.maybe(0.5)
        self.log.append((part, wanted))
        self.note("unfreezes", wanted and part in self.settings["frozen"])
        for setup in (self.plain, self.ours):
            setup.model.get_submodule(part).requires_grad_(wanted)

    def add_a_group(self):
        if not (self.settings["stem_is_optimized"] or self.stem_was_added):
            self.stem_was_added = True
            self.moves.update(["adds a group", "unfreezes"])
            self.plain.add_the_stem()
            self.ours.add_the_stem()

    def write_weights(self):
        how = self.random.choice(
            ["editing", "leader", "evaluating", "full", "load", "data", "clamp"]
        )
        self.log.append(how)
        self.note("writes to the weights", how in ("load", "data", "clamp"))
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
                    limit = 1e-4 if self.precision == "fp32" else 0.02
                    torch.testing.assert_close(
                        call(x, 0), self.plain.model(x, 0), rtol=0, atol=limit
                    )

    def save_an_optimizer_itself(self):
        self.note("saves an optimizer itself")
        ours, plain = (setup.optimizers[0].state_dict() for setup in (self.ours, self.plain))
        assert ours["state"].keys() == plain["state"].keys()

    def try_to_replace_a_layer(self):
        """That is refused and undone, so the program goes on."""
        block = self.manner.choice([self.engine.editing, self.engine.evaluating])
        with pytest.raises(UsageError, match="structure before prepare"), block() as model:
            model.out = nn.Linear(2, 3)

    def look_at_gradients_on_the_leader(self):
        if self.ctx.is_leader and self.kind not in SHARDED_WEIGHTS:
            self.engine.module.eval().loss(torch.ones(1, 3), 0).backward()
            self.engine.module.train().zero_grad()

    def save_and_restore(self):
        if "steps the scheduler" in self.moves:
            return  # the next batch is to be refused, and a new engine would not know
        self.ctx.checkpoints(self.folder, {"engine": self.engine}).save(self.updates)
        if self.maybe(0.5):  # a rollback
            self.engine.backward(self.engine(torch.ones(1, 3), 0).float().sum())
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
            # Most programs should get to their end, so what is always refused is drawn rarely.
            is_plain = self.maybe(0.03 if self.kind in IN_SHARDS else 0.2)
            loop = self.train_plainly if is_plain else self.train
            move = loop if self.maybe(0.55) else self.random.choice(others)
            self.log.append(move.__name__)
            move()
            if self.manner.random() < 0.04:
                extra = self.manner.choice(
                    [self.save_an_optimizer_itself, self.try_to_replace_a_layer]
                )
                self.log.append(extra.__name__)
                extra()
            self.check()
            self.moves &= SHOWING_LATER


def run(ctx, kind, seed, folder):
    """The move whose refusal ended the program, or None if it ran to its end.

    A wrong weight fails whatever was warned, and any warning but that of a NaN batch fails too.
    """
    program = Program(ctx, kind, seed, folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="tests.training")
        for expected in ("update .* was skipped", ".*optimizer.step"):
            warnings.filterwarnings("ignore", expected)
        try:
            try:
                program.run()
            except UsageError as error:
                for move in sorted(program.moves):
                    words, kinds = REFUSALS[move]
                    if kind in kinds and words in str(error):
                        program.check()
                        return move
                raise
        except Exception as error:
            raise AssertionError(f"program {seed} under {kind}: {program.log}") from error
    return None
