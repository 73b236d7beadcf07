"""Programs that are right under DDP work under sharding, or get an error that names the fix."""

import pytest
import torch
from torch import nn

from distctx import UsageError
from tests import jobs, training
from tests.training.small import X, close, mlp, on_two, prepared, trained_plainly

SHARDED = [2, 3, *training.FSDP]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(x).tanh()

    def encode(self, x):
        return self.layer(x).tanh()


class Result:
    def __init__(self, hidden):
        self.hidden = hidden


class GivesObject(Block):
    def forward(self, x):
        return Result(self.layer(x).tanh())


class Stack(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([self.block(), self.block()])

    def forward(self, x, choice=0):
        return self.blocks[1](self.blocks[0](x))


class CallsAnotherMethod(Stack):
    def forward(self, x, choice=0):
        return self.blocks[1].encode(self.blocks[0].encode(x))


class PassesObjects(Stack):
    block = GivesObject

    def forward(self, x, choice=0):
        return self.blocks[1](self.blocks[0](x).hidden).hidden


class TwoDtypes(Stack):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(3, 3).double(), nn.Linear(3, 3)

    def forward(self, x, choice=0):
        return self.high(self.low(super().forward(x).double()).float())


class ChannelsLast(Stack):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, x, choice=0):
        images = super().forward(x)[..., None, None, :].expand(*x.shape[:-1], 2, 2, 3)
        return self.convolution(images.flatten(0, -4))


class Experts(Stack):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, choice=0):
        return (self.second if choice else self.first)(super().forward(x))


class Teacher(Stack):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x, choice=0):
        if choice == 0 or self.is_on_every_rank:
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.data.lerp_(query.data, 0.1)
        hidden = super().forward(x)
        return self.query(hidden) * self.key(hidden)


def decaying(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


#: Where a model is refused, the error's words.
REFUSED = {
    (TwoDtypes, 2): "Cast the model to one",
    (TwoDtypes, 3): "Cast the model to one",
    (Experts, 2): "ranks used different parameters",
    (Experts, 3): "must call the same",
    (CallsAnotherMethod, "fsdp"): "register_fsdp_forward_method",
    (Teacher, 3): "needs full weights",
}


@pytest.mark.parametrize("kind", SHARDED)
@pytest.mark.parametrize(
    "make", [CallsAnotherMethod, PassesObjects, TwoDtypes, ChannelsLast, Experts, Teacher]
)
def test_a_model_trains_as_in_one_process_or_is_refused_before_an_update(make, kind):
    def rank(ctx):
        model = make()
        model.is_on_every_rank = True
        engine = ctx.prepare(model, decaying(model))
        for x in X[:3, ctx.rank]:
            engine.backward(engine(x, ctx.rank).square().mean())
            engine.step()
            print("updated", flush=True)
        return engine.full_state_dict()

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2)
    if words := REFUSED.get((make, kind)):
        assert words in outcomes[0].trace and "updated" not in outcomes[0].output
        return
    model = make()
    model.is_on_every_rank = False
    optimizer = decaying(model)
    for x in X[:3]:
        optimizer.zero_grad()
        for choice in range(2):
            (model(x[choice], choice).square().mean() / 2).backward()
        optimizer.step()
    close(jobs.values(outcomes)[0], model.state_dict())


@pytest.mark.parametrize("kind", training.FSDP)
@pytest.mark.parametrize("then", ["backward", "state_dict"])
def test_what_is_done_to_the_outer_block_after_a_forward_pass_is_kept(then, kind):
    """FSDP leaves that block gathered, and both calls free the copies without asking distctx."""

    def train(model, forward, backward, step, batches):
        for x in batches:
            loss = forward(x).square().mean()
            model.weight.data.mul_(0.5)
            if then == "backward":
                backward(loss)
                step()
            else:
                model.state_dict()

    def make():
        torch.manual_seed(0)
        return nn.Linear(3, 3)

    def rank(ctx):
        model = make()
        engine = ctx.prepare(model, decaying(model))
        train(model, engine, engine.backward, engine.step, X[:3, ctx.rank])
        return engine.full_state_dict()

    model = make()
    optimizer = decaying(model)

    def backward(loss):
        optimizer.zero_grad()
        loss.backward()

    train(model, model, backward, optimizer.step, X[:3])
    close(on_two(rank, kind), model.state_dict())


@pytest.mark.parametrize("kind", SHARDED)
def test_a_cast_after_prepare_says_to_make_it_before(kind):
    def rank(ctx):
        engine = prepared(ctx, Stack())
        engine.module.to(ctx.device).float()  # which changes nothing
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        weights = engine.full_state_dict()
        with pytest.raises(UsageError, match="Cast it before prepare"):
            engine.module.double()
            engine.backward(engine(X[1, ctx.rank].double()).sum())
        return weights

    close(on_two(rank, kind), trained_plainly(X[:1], Stack()))


def test_nothing_writes_the_empty_weights_of_zero_3(tmp_path):
    def rank(ctx):
        model, path = Stack(), tmp_path / "model.pt"
        ctx.save(model.state_dict(), path)
        prepared(ctx, model)
        for save in (ctx.save, torch.save):
            for content in (model.state_dict, lambda: model, lambda: list(model.parameters())):
                with pytest.raises(UsageError, match="needs full weights"):
                    save(content(), path if save == ctx.save else tmp_path / "other.pt")

    jobs.run(rank, 1, backend=training.backend(3))
    close(torch.load(tmp_path / "model.pt"), Stack().state_dict(), 0)


class LambdaDecaySGD(torch.optim.SGD):
    """Elementwise whatever its name, with an `eval` as a schedule-free optimizer has."""

    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("mean", p.detach().clone()).lerp_(p.detach(), 0.2)

    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p]["mean"])


class RowNormalised(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= 0.1 * nn.functional.normalize(p.grad, dim=-1)


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_under_zero_an_optimizer_is_judged_by_what_it_does_and_its_writes_arrive(kind):
    def rank(ctx):
        model = mlp()
        if ctx.backend.name == "deepspeed":
            with pytest.raises(UsageError, match="RowNormalised needs full parameters"):
                ctx.prepare(model, RowNormalised(model.parameters()))
        optimizer = LambdaDecaySGD(model.parameters(), lr=0.1)
        engine = ctx.prepare(model, optimizer)
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).square().mean())
            engine.step()
        optimizer.eval()
        return engine.full_state_dict()

    close(on_two(rank, kind), on_two(rank, "ddp"))


@pytest.mark.parametrize("kind", [3, *training.FSDP])
def test_a_function_that_happens_to_be_called_save_pretrained_may_ask_for_the_weights(kind):
    def save_pretrained(engine):
        return engine.full_state_dict()

    close(on_two(lambda ctx: save_pretrained(prepared(ctx, mlp())), kind), mlp().state_dict())
