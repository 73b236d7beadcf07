"""Experts of which each rank has its own, in the three ways that a model can say so."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distctx import Backend, CheckpointError, Layout, Strategy, UsageError, cli
from distctx.testing import fake_context, simulate
from tests import jobs, training
from tests.training import layouts

RANKS = 2


class Mixture(nn.Module):
    """Row `i` of a batch goes to expert `i % RANKS`, and so does each of rank `i`'s rows."""

    def __init__(self, keep=range(RANKS), rename=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(32, 6)
        every = [nn.Linear(6, 32) for _ in range(RANKS)]
        self.experts = nn.ModuleDict({"own" if rename else str(i): every[i] for i in keep})

    def forward(self, rows):
        hidden, experts = self.embedding(layouts.inputs_of(rows)), list(self.experts.values())
        return torch.stack([experts[i % len(experts)](each) for i, each in enumerate(hidden)])

    def names_of_experts(self):
        return [f"experts.{name}" for name, _ in self.experts.named_parameters()]


class SharedAndOwn(Strategy):
    """Written as a user would, with public names only."""

    def make_layout(self):
        return Layout(self.ctx, self.model, own=self.model.names_of_experts())

    def share_gradients(self):
        for name, parameter in self.model.named_parameters():
            if len(self.layout.replicated_over(name, parameter)) > 1:
                parameter.grad = self.ctx.all_reduce(parameter.grad, "mean")


class SharedAndOwnBackend(Backend):
    name = "shared-and-own"
    strategy = SharedAndOwn


BACKENDS = {"ddp": "torch", "own strategy": SharedAndOwnBackend(), **{k: k for k in training.FSDP}}
each_backend = pytest.mark.parametrize("name", BACKENDS)


def with_own_experts(ctx, **options):
    model = Mixture([ctx.rank], **options)
    if not isinstance(ctx.backend, SharedAndOwnBackend):
        model._ddp_params_and_buffers_to_ignore = model.names_of_experts()
    for parameter in model.experts.parameters():  # the loss is a mean over the ranks
        parameter.register_hook(lambda gradient: gradient / RANKS)
    return prepared(ctx, model)


def prepared(ctx, model):
    engine = ctx.prepare(model, layouts.optimizer_for(model), clip_norm=layouts.CLIP)
    return engine, lambda rows: engine.backward(layouts.loss_of(engine(rows), rows))


def in_one_process():
    model = Mixture()
    return layouts.in_one_process(model, model), dict(model.state_dict())


@each_backend
def test_experts_with_names_of_their_own_are_one_model(name, tmp_path):
    def rank(ctx, stop):
        engine, backward = with_own_experts(ctx)
        norms = layouts.train(ctx, engine, backward, tmp_path / "run", stop)
        engine.export(tmp_path / "export")
        with pytest.raises(UsageError, match=r"load_state_dict\(state, strict=False\)"):
            engine.load_full_state_dict(engine.full_state_dict())
        ctx.save(engine.full_state_dict(), tmp_path / "whole.pt")
        return norms

    def in_one_model(ctx):
        return layouts.train(ctx, *prepared(ctx, Mixture()), tmp_path / "run", 4)

    norms = jobs.run(lambda ctx: rank(ctx, 3), RANKS, backend=BACKENDS[name])[-1]
    norms += jobs.run(in_one_model, 1)[0]
    norms += jobs.run(lambda ctx: rank(ctx, layouts.UPDATES), RANKS, backend=BACKENDS[name])[-1]

    expected, weights = in_one_process()
    layouts.assert_same_norms(norms, expected)
    assert cli.main(["export", str(tmp_path / "run"), f"{tmp_path}/by-command/"]) == 0
    for folder in ("export", "by-command"):
        torch.testing.assert_close(load_file(tmp_path / folder / "model.safetensors"), weights)
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt"), weights)


@each_backend
def test_experts_under_one_name_train_and_resume_but_have_no_export(name, tmp_path):
    def rank(ctx):
        norms = layouts.train(ctx, *with_own_experts(ctx, rename=True), tmp_path / "run", 3)
        engine, backward = with_own_experts(ctx, rename=True)
        norms += layouts.train(ctx, engine, backward, tmp_path / "run")
        with pytest.raises(CheckpointError, match=r"several ranks have a experts\.own\.bias"):
            engine.export(tmp_path / "export")
        return norms, engine.module.experts["own"].weight.detach()

    expected, weights = in_one_process()
    for index, (norms, weight) in enumerate(jobs.run(rank, RANKS, backend=BACKENDS[name])):
        layouts.assert_same_norms(norms, expected)
        torch.testing.assert_close(weight, weights[f"experts.{index}.weight"])


@each_backend
def test_a_nan_in_one_ranks_expert_alone_is_skipped_by_all(name):
    def rank(ctx):
        engine, backward = with_own_experts(ctx)
        before = {name: tensor.clone() for name, tensor in engine.full_weights()}
        backward(layouts.data()[:2])
        if ctx.rank == 1:
            engine.module.experts["1"].bias.grad[0] = torch.nan
        with pytest.warns(RuntimeWarning, match=r"skipped.*experts\.1\.bias"):
            engine.step()
        torch.testing.assert_close(dict(engine.full_weights()), before, rtol=0, atol=0)

    jobs.run(rank, RANKS, backend=BACKENDS[name])


def test_a_fake_follower_with_an_expert_of_its_own_trains_and_resumes(tmp_path):
    ctx = fake_context(rank=1, world_size=RANKS)
    norms = layouts.train(ctx, *with_own_experts(ctx), tmp_path, 2)
    engine, backward = with_own_experts(ctx)
    norms += layouts.train(ctx, engine, backward, tmp_path)
    assert len(norms) == layouts.UPDATES and "experts.1.bias" in dict(engine.full_weights())


def test_a_name_that_the_model_lacks_is_refused():
    with pytest.raises(UsageError, match=r"own= has 'experts\.7\.bias'"):
        simulate(lambda ctx: Layout(ctx, Mixture(), own=["experts.7.bias"]), 1)


class Stacked(nn.Module):
    """Every expert sees every rank's rows, as after an exchange of tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(32, 6)
        self.experts = nn.Parameter(torch.randn(RANKS, 6, 32))

    def forward(self, rows):
        from torch.distributed.tensor import DTensor, Partial

        experts = self.experts
        if isinstance(experts, DTensor):
            experts = experts.full_tensor(grad_placements=[Partial()])
        return (self.embedding(layouts.inputs_of(rows))[:, None] @ experts).sum(1)


def with_experts_in_a_dtensor(ctx):
    from torch.distributed.tensor import Shard, distribute_tensor

    model = Stacked()
    shards = distribute_tensor(model.experts.detach(), ctx.mesh(ep=-1), [Shard(0)])
    model.experts = nn.Parameter(shards)
    return prepared(ctx, model)


@pytest.mark.skipif(not training.HAS_FSDP, reason="needs FSDP")
@pytest.mark.parametrize("backend", ["torch", "fsdp"])
def test_experts_in_a_dtensor_along_the_data_parallel_ranks(backend, tmp_path):
    def rank(ctx):
        for stop in (3, layouts.UPDATES):
            engine, backward = with_experts_in_a_dtensor(ctx)
            assert engine.data_parallel is ctx
            norms = layouts.train(ctx, engine, backward, tmp_path / "run", stop)
        engine.export(tmp_path / "export")
        return norms

    model = Stacked()
    expected = layouts.in_one_process(model, model)
    layouts.assert_same_norms(jobs.run(rank, RANKS, backend=backend)[0], expected[3:])
    exported = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()))
