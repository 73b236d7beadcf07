"""Stages on torch's own schedules, beyond the round trips."""

import collections
import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distctx
from distctx import CheckpointError, UsageError, cli
from distctx.testing import fake_context
from tests import jobs
from tests.training import layouts

pytestmark = layouts.needs_recent_torch
both = pytest.mark.parametrize("backend", ["torch", "fsdp"])


class Scaled(nn.Linear):
    """FSDP does not manage `scale`, which has no dimensions, and no batch uses `spare`."""

    def __init__(self):
        super().__init__(4, 4)
        self.scale, self.spare = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return super().forward(x).tanh() * self.scale


def chain():
    torch.manual_seed(0)
    return nn.Sequential(collections.OrderedDict((f"layer{i}", Scaled()) for i in range(4)))


def batches():
    return torch.randn(3, 2, 8, 4, generator=torch.Generator().manual_seed(1))


def mse(output, target):
    return nn.functional.mse_loss(output.float(), target)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.1)


def in_one_process(model, clip):
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return model.state_dict()


class Stage:
    """This rank's half of a chain, with its engine and schedule."""

    def __init__(self, ctx, whole, name="1F1B", rename=False, **options):
        from torch.distributed import pipelining

        mesh = ctx.mesh(pp=2, dp=-1)
        self.pp = pp = ctx.subgroup(mesh["pp"])
        self.model = whole[2 * pp.rank : 2 * pp.rank + 2]
        self.model = nn.Sequential(*self.model) if rename else self.model
        self.engine = ctx.subgroup(mesh["dp"]).prepare(self.model, sgd(self.model), **options)
        stage = pipelining.PipelineStage(self.model, pp.rank, 2, ctx.device, group=pp.process_group)
        self.schedule = getattr(pipelining, f"Schedule{name}")(stage, 4, loss_fn=mse)

    def passes(self, batch):
        dp = self.engine.data_parallel
        x, y = batch.chunk(dp.world_size, 1)[dp.rank]
        with self.engine.autocast():
            self.schedule.step(*[x] * (self.pp.rank == 0), target=y)

    def train(self):
        for batch in batches():
            self.passes(batch)
            self.engine.step()
        return self

    def weights(self):
        return self.engine.full_state_dict()


@both
@pytest.mark.parametrize("case", ["plain", "frozen first", "frozen last", "bf16"])
def test_stages_with_odd_parameters_learn_as_one_process(backend, case):
    def whole():
        model = chain()
        frozen = {"frozen first": model[:2], "frozen last": model[2:]}.get(case, model[:0])
        frozen.requires_grad_(False)
        return model

    def rank(ctx):
        jobs.fail_on_our_warnings()
        precision = "bf16" if case == "bf16" else "fp32"
        return Stage(ctx, whole(), clip_norm=0.05, precision=precision).train().weights()

    expected, limit = in_one_process(whole(), 0.05), 2e-3 if case == "bf16" else 1e-6
    ours = layouts.run(rank, 4, backend=backend)[0]
    torch.testing.assert_close(ours, dict(expected), rtol=0, atol=limit)


@both
@pytest.mark.parametrize("name", ["GPipe", "1F1B"])
def test_the_gradients_that_a_schedule_leaves_can_be_clipped_by_hand(backend, name):
    def rank(ctx):
        stage = Stage(ctx, chain(), name)
        for batch in batches():
            stage.passes(batch)
            gradients = [p.grad for p in stage.model.parameters() if p.grad is not None]
            whole = [getattr(each, "full_tensor", each.clone)() for each in gradients]
            norm = stage.pp.all_reduce(nn.utils.get_total_norm(whole) ** 2).sqrt()
            for gradient in gradients:
                gradient.mul_(0.05 / (norm.item() + 1e-6))
            stage.engine.step()
        return stage.weights()

    ours = layouts.run(rank, 4, backend=backend)[0]
    torch.testing.assert_close(ours, dict(in_one_process(chain(), 0.05)))


def test_a_stage_is_averaged_once_for_all_of_its_micro_batches():
    def rank(ctx):
        stage, calls = Stage(ctx, chain()), []
        share = distctx.backends.ddp.strategy.DDPStrategy.share_gradients
        type(stage.engine._strategy).share_gradients = lambda self: calls.append(share(self))
        stage.train()
        return len(calls)

    assert layouts.run(rank, 4) == [len(batches())] * 4


@both
def test_stages_whose_names_collide_resume_under_the_same_split_and_no_other(backend, tmp_path):
    def rank(ctx):
        stage = Stage(ctx, chain(), rename=True, clip_norm=0.05).train()
        ctx.checkpoints(tmp_path / "run", {"engine": stage.engine}).save(1)
        with pytest.raises(CheckpointError, match=r"several ranks have a 0\.bias of their own"):
            stage.engine.export(tmp_path / "export")
        again = Stage(ctx, chain(), rename=True, clip_norm=0.05)
        ctx.checkpoints(tmp_path / "run", {"engine": again.engine}).restore()
        ours, expected = (dict(each.train().engine.full_weights()) for each in (again, stage))
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)

    layouts.run(rank, 4, backend=backend)
    assert not (tmp_path / "export").exists()
    assert cli.main(["export", str(tmp_path / "run"), f"{tmp_path}/export/"]) == 1
    ctx, model = fake_context(), nn.Sequential(*chain()[:2])
    with pytest.raises(CheckpointError, match="differed"):
        ctx.checkpoints(tmp_path / "run", {"engine": ctx.prepare(model, sgd(model))}).restore()


def test_models_on_the_parts_of_a_split_are_independent(tmp_path):
    def rank(ctx):
        ctx.mesh(pp=2, dp=-1)
        part, model = ctx.split(ctx.rank), chain()[: 1 + ctx.rank]
        plain, engine = copy.deepcopy(model), part.prepare(model, sgd(model), clip_norm=0.01)
        for x, y in batches():
            engine.backward(mse(engine(x), y))
            engine.step()
        engine.export(tmp_path / str(ctx.rank))
        exported = load_file(tmp_path / str(ctx.rank) / "model.safetensors")
        torch.testing.assert_close(exported, dict(in_one_process(plain, 0.01)))

    layouts.run(rank, 2)


def test_a_loader_that_shares_its_data_out_among_stages_is_refused():
    def rank(ctx):
        stage = Stage(ctx, chain())
        rows = batches().transpose(1, 2).flatten(0, 1)
        endless = ctx.loader(rows, train=True, batch_size=4).forever()
        stage.passes(next(endless).transpose(0, 1))
        with pytest.raises(UsageError, match=r"engine\.data_parallel\.loader"):
            stage.engine.step()

    layouts.run(rank, 2)


@both
def test_a_tie_across_stages_is_one_weight_if_it_is_kept_equal_and_else_an_error(backend, tmp_path):
    base = tmp_path / "base"

    def layout(ctx, adds_up):
        engine, passes = layouts.pipeline("1F1B")(ctx, base)
        pp, model = ctx.split(engine.data_parallel.rank), engine.module

        def backward(rows):
            passes(rows)
            tied = model.lm_head.weight if pp.rank else model.model.embed_tokens.weight
            gradient = getattr(tied.grad, "to_local", tied.grad.detach)()
            if adds_up:
                gradient.copy_(pp.all_reduce(gradient))

        return engine, backward

    def rank(ctx):
        engine, backward = layout(ctx, False)
        backward(layouts.data()[:4])
        engine.step()
        message = r"ties lm_head\.weight and model\.embed_tokens\.weight, but its stages"
        with pytest.raises(CheckpointError, match=message):
            ctx.checkpoints(tmp_path / "apart", {"engine": engine}).save(1)
        with pytest.raises(CheckpointError, match=message):
            engine.export(tmp_path / "apart")
        norms = layouts.train(ctx, *layout(ctx, True), tmp_path / "run", 2)
        norms += layouts.train(ctx, *layouts.whole(ctx, base), tmp_path / "run", 4)
        engine, backward = layout(ctx, True)
        norms += layouts.train(ctx, engine, backward, tmp_path / "run")
        engine.export(tmp_path / "export")
        return norms

    def compare():
        plain, exported = layouts.load(base), layouts.load(tmp_path / "export")
        layouts.assert_same_norms(norms, layouts.in_one_process(plain))
        torch.testing.assert_close(exported.state_dict(), plain.state_dict(), rtol=0, atol=2e-5)
        return exported.lm_head.weight is exported.model.embed_tokens.weight

    layouts.alone(lambda: layouts.write_base("tied", base))
    norms = layouts.run(rank, 4, backend=backend)[0]
    assert layouts.alone(compare)


@both
def test_several_stages_on_each_rank_learn_as_one_process(backend):
    """Each rank's stages are one model to `prepare`, which is never called as a whole."""

    def rank(ctx, name):
        from torch.distributed import pipelining

        mesh = ctx.mesh(pp=2, dp=-1)
        pp, dp = ctx.subgroup(mesh["pp"]), ctx.subgroup(mesh["dp"])
        own = {i: layer for i, layer in enumerate(chain()) if i % 2 == pp.rank}
        model = nn.ModuleDict({f"layer{i}": layer for i, layer in own.items()})
        engine = dp.prepare(model, sgd(model), clip_norm=0.05)
        stages = [
            pipelining.PipelineStage(layer, i, 4, ctx.device, group=pp.process_group)
            for i, layer in own.items()
        ]
        schedule = getattr(pipelining, f"Schedule{name}")(stages, 4, loss_fn=mse)
        for batch in batches():
            x, y = batch.chunk(2, 1)[dp.rank]
            schedule.step(*[x] * (pp.rank == 0), target=y)
            engine.step()
        return dict(engine.full_weights())

    def each(ctx):
        return [rank(ctx, name) for name in ("Interleaved1F1B", "InterleavedZeroBubble")]

    for ours in layouts.run(each, 4, backend=backend)[0]:
        torch.testing.assert_close(ours, dict(in_one_process(chain(), 0.05)))
