"""Models with parts that need care, each beside one plain process."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from distctx import UsageError
from distctx.testing import fake_context, simulate
from tests import jobs, training
from tests.training.small import (
    SHOWS_GRADIENTS,
    X,
    close,
    every_kind,
    mlp,
    on_two,
    prepared,
    sgd,
    trained_plainly,
)


def test_a_layer_unfrozen_after_wrap_ddp_is_shared():
    def rank(ctx):
        model = mlp()
        model[0].requires_grad_(False)
        wrapped, optimizer = ctx.wrap_ddp(model), sgd(model)
        model[0].requires_grad_(True)
        for x in X[:, ctx.rank]:
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    close(simulate(rank, 2), [trained_plainly(X)] * 2)


def test_a_pickle_of_a_prepared_model_holds_only_the_model(tmp_path):
    engine = prepared(fake_context(), mlp())
    torch.save(engine.module, tmp_path / "model.pt")
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Tanh]):
        close(torch.load(tmp_path / "model.pt", weights_only=True).state_dict(), mlp().state_dict())


@pytest.mark.parametrize("kind", ["ddp", 2, *training.FSDP])
def test_a_skipped_update_leaves_batch_norm_as_it_was(kind):
    def rank(ctx):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3))
        engine = prepared(ctx, model, nonfinite="skip")
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        before = model[1].running_mean.clone(), model[1].running_var.clone()
        engine.backward(engine(X[1, ctx.rank] * (1 if ctx.rank else torch.nan)).square().mean())
        with pytest.warns(RuntimeWarning, match="update 2 was skipped"):
            engine.step()
        close((model[1].running_mean, model[1].running_var), before)

    jobs.run(rank, 2, backend=training.backend(kind))


@every_kind
def test_sparse_gradients_are_averaged_and_clipped_or_refused(kind):
    ids = torch.tensor([[[0, 1, 1], [1, 4, 0]], [[2, 2, 2], [3, 0, 0]]])

    def make(sparse):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(6, 3, sparse=sparse), nn.Linear(3, 1))

    def rank(ctx):
        model = make(sparse=True)
        if kind not in SHOWS_GRADIENTS:
            with pytest.raises(UsageError, match=r"sparse=True.*backend='torch'"):
                prepared(ctx, model)
            model = make(sparse=False)
        engine = prepared(ctx, model, clip_norm=0.1)
        for batch in engine.accumulate(ids[:, ctx.rank], 2):
            engine.backward(engine(batch).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly([ids], make(sparse=False), clip=0.1))


class Twice(nn.Module):
    """Reentrant checkpointing gives the shared layer two gradients in one backward pass."""

    def __init__(self, reentrant):
        super().__init__()
        self.layers, self.reentrant = mlp(), reentrant

    def forward(self, x):
        x = x.clone().requires_grad_()
        for _ in range(2):
            x = checkpoint(self.layers, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize(
    ("options", "reentrant"),
    [
        ({"static_graph": True}, False),
        ({"static_graph": True}, True),
        ({"find_unused_parameters": True}, False),
        ({"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, False),
        ({"static_graph": True, "gradient_as_bucket_view": True, "broadcast_buffers": False}, True),
    ],
)
def test_ddps_own_options_go_with_accumulation(options, reentrant):
    def rank(ctx):
        engine = prepared(ctx, Twice(reentrant), **options)
        for x in engine.accumulate(X[:, ctx.rank], 2):
            engine.backward(engine(x).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(jobs.run(rank, 2)[0], trained_plainly(X.split(2), Twice(reentrant)))


@pytest.mark.ranks(2)
def test_hooks_on_parameters_see_only_real_gradients(dist_ctx):
    model, seen = nn.ModuleList([mlp(), mlp()]), []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: seen.append(gradient.shape))
    engine = prepared(dist_ctx, model)
    engine.backward(model[0](X[0]).sum())
    assert engine.step() and len(seen) == 4


@pytest.mark.parametrize("kind", ["ddp", 0, 1, 2])
def test_an_averaged_copy_of_the_model_follows_it(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        averaged = torch.optim.swa_utils.AveragedModel(engine.module)
        for x in X[:2, ctx.rank]:
            engine.backward(engine(x).square().mean())
            engine.step()
            averaged.update_parameters(engine.module)
        averaged.module.zero_grad()
        return averaged.module.state_dict()

    first, second = trained_plainly(X[:1]), trained_plainly(X[:2])
    close(on_two(rank, kind), {name: (first[name] + second[name]) / 2 for name in first})


@every_kind
def test_state_that_the_optimizer_has_before_prepare_is_kept(kind):
    def rank(ctx):
        model = mlp()
        optimizer = sgd(model)
        model(X[0]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        engine = ctx.prepare(model, optimizer)
        engine.backward(engine(X[1, ctx.rank]).square().mean())
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:2]))


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_is_refused_on_every_rank(dist_ctx):
    engine = prepared(dist_ctx, mlp())
    with pytest.raises(
        UsageError, match=r"2\.weight is \[3, 3\] in the model, \[1, 3\] in the state"
    ):
        engine.load_full_state_dict(mlp(1, outputs=1).state_dict() if dist_ctx.is_leader else None)
    close(engine.module.state_dict(), mlp().state_dict(), 0)


@every_kind
def test_under_autocast_the_loss_is_exact_and_no_old_weight_is_served(kind):
    labels = torch.arange(4) % 3

    def rank(ctx):
        engine, x = prepared(ctx, mlp(), precision="bf16"), X[0, 0]
        with engine.autocast():  # around everything, so its cache of casts is never cleared
            losses = []
            for _ in range(2):
                losses.append(nn.functional.cross_entropy(engine(x), labels))
                engine.backward(losses[-1])
                engine.step()
            assert losses[0].dtype == torch.float32 and losses[1] < losses[0]
            with engine.evaluating() as model:
                before = model(x)
                model[2].weight.zero_()
                assert not torch.equal(model(x), before)
        with pytest.warns(UserWarning, match=r"engine\.autocast") as warned:
            for _ in range(2):
                engine.backward(engine(x).sum())
        return sum("autocast" in str(each.message) for each in warned)

    run = jobs.run(rank, 2, backend=training.backend(kind))
    assert run == [1, 1]


def resize(model):
    model[2].weight.data = torch.cat([model[2].weight.data, torch.zeros(2, 3)])


def replace(model):
    model[2] = nn.Linear(3, 5)


def add(model):
    model.append(nn.Linear(3, 3))


def remove(model):
    model[0].bias = None


@every_kind
def test_a_change_of_structure_is_undone_and_refused_as_its_with_ends(kind):
    changes = {resize: "resized to", replace: "replaced", add: "added", remove: "removed"}
    changes[lambda model: model.add_module("1", nn.ReLU())] = "replaced"
    # These also leave hooks, buffers, another class, or frozen weights.
    changes[lambda model: prune.l1_unstructured(model[0], "weight", 0.5)] = "removed"
    changes[lambda model: nn.utils.parametrizations.orthogonal(model[2])] = "removed"
    changes[lambda model: add(model.requires_grad_(False))] = "added"

    def rank(ctx):
        engine = prepared(ctx, mlp())
        for change, words in changes.items():
            refusal = rf"\d(\.\w+)? was {words}.*before prepare, or after the block"
            with pytest.raises(UsageError, match=refusal), engine.evaluating() as model:
                change(model)
            with pytest.raises(UsageError, match=refusal), engine.editing() as model:
                if ctx.is_leader:
                    change(model)
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1]))
