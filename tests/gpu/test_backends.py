"""Every backend on a GPU, against one plain process on the CPU."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distctx import FSDPBackend
from tests import training
from tests.gpu import models
from tests.gpu.models import CLIP, OddNet, adamw, backend, batch, close, train, under
from tests.training import test_fsdp


def prepared(ctx, model, **options):
    return ctx.prepare(model, adamw(model, fused=True), clip_norm=CLIP, **options)


def a_whole_run(ctx, folder):
    """Train, save, restore, evaluate, edit and export. Returns what was seen on the way."""
    engine, seen = prepared(ctx, OddNet()), {}
    train(ctx, engine, 2)
    checkpoints = ctx.checkpoints(folder / "run", {"engine": engine})
    checkpoints.save(2, background=True)
    train(ctx, engine, 3)  # which the save must not see
    checkpoints.wait()

    engine = prepared(ctx, OddNet())
    ctx.checkpoints(folder / "run", {"engine": engine}).restore()
    train(ctx, engine, 4)
    for gather in (True, False):
        with engine.evaluating(gather) as model:
            seen[f"output {gather}"] = model(ctx.to_device(batch(9))).cpu()
    with engine.editing() as model:
        model.layers[1].up.weight.mul_(0.5 if ctx.is_leader else 3)
    train(ctx, engine, 5)
    engine.export(folder / "model")
    return seen


def the_same_in_one_process():
    model = OddNet()
    optimizer = adamw(model)
    models.train_plainly(model, optimizer, range(4))
    with torch.no_grad():
        output = model(batch(9))
        model.layers[1].up.weight.mul_(0.5)
    weights = models.train_plainly(model, optimizer, [4])
    del weights["head.weight"]  # a tied weight is exported under its first name
    return {"output True": output, "output False": output}, weights


@under(models.EVERY)
def test_a_run_trains_saves_restores_evaluates_and_exports(card, kind, tmp_path):
    seen = card.run(lambda ctx: a_whole_run(ctx, tmp_path), backend=backend(kind))
    outputs, weights = the_same_in_one_process()
    close(seen, [outputs] * 2, 2e-4)
    close(load_file(tmp_path / "model" / "model.safetensors"), weights)


def test_so_does_a_run_with_hybrid_sharding(card, tmp_path):
    card.run(lambda ctx: a_whole_run(ctx, tmp_path), 4, backend=FSDPBackend(shard_size=2))
    close(load_file(tmp_path / "model" / "model.safetensors"), the_same_in_one_process()[1])


@pytest.mark.quick
@under([*models.MAIN, "fsdp-offloaded"])
def test_half_precision_keeps_an_optimizers_earlier_state_and_its_kernels(card, kind):
    def warmed_up(**options):
        model = OddNet()
        optimizer = adamw(model, **options)
        return model, optimizer, models.train_plainly(model, optimizer, [9])

    def rank(ctx):
        results = []
        for options in ({"fused": True}, {}):
            model, optimizer, _ = warmed_up(**options)
            engine = ctx.prepare(model, optimizer, clip_norm=CLIP, precision="bf16")
            train(ctx, engine, 3)
            assert [group["foreach"] for group in optimizer.param_groups] == [None]
            results.append(engine.full_state_dict())
        return results

    model, optimizer, start = warmed_up()
    expected = models.train_plainly(model, optimizer, range(3))
    for weights in card.run(rank, backend=backend(kind))[0]:
        models.assert_learnt_alike(weights, expected, start, 0.1)


@under([*models.MAIN, "fsdp-offloaded", "zero2-offloaded"])
def test_engines_agree_with_one_process_at_every_precision(card, kind):
    tolerances = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}

    def rank(ctx):
        return {
            name: training.with_an_engine(ctx, "SGD", 0.2, 3, precision=name).full_state_dict()
            for name in tolerances
        }

    expected = training.in_one_process("SGD", 0.2, 3)[0]
    for name, weights in card.run(rank, backend=backend(kind))[0].items():
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerances[name])


def test_fsdp_with_tensor_parallelism_saves_in_the_background_and_resumes(card, tmp_path):
    def rank(ctx):
        for batches in (slice(3), slice(3, None)):
            dp, model = test_fsdp.tensor_parallel(ctx)
            engine = test_fsdp.prepared(dp, model)
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            checkpoints.restore()
            weights, _ = test_fsdp.train(dp, engine, batches)
            checkpoints.save(engine.updates, background=True)
        return weights

    expected, _ = test_fsdp.in_one_process(test_fsdp.Blocks())
    weights = card.run(rank, 4, backend="fsdp")[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


class Shrinking(nn.Linear):
    """Writes to its own weights in `forward`. Only one of the two writes leaves a trace."""

    def forward(self, x):
        with torch.no_grad():
            self.bias.add_(0.25)
        self.weight.data.mul_(0.5)
        return super().forward(x)


@under(["fsdp", "fsdp-offloaded", "zero3", "zero3-default", "zero3-offloaded"])
def test_what_a_forward_pass_writes_is_kept_and_is_there_for_the_next_gather(card, kind):
    def build():
        model = OddNet()
        model.layers[1].down.__class__ = Shrinking
        return model

    def rank(ctx):
        engines = [prepared(ctx, build(), precision=each) for each in ("fp32", "bf16")]
        for engine in engines:
            train(ctx, engine, 3)
        return [engine.full_state_dict() for engine in engines]

    exact, rounded = card.run(rank, backend=backend(kind))[0]
    expected = models.after_plain_training(build(), 3)
    close(exact, expected)
    close(rounded, expected, 0.02)


@under(["zero3", "zero3-offloaded"])
def test_a_parameter_that_is_still_being_prefetched_is_not_taken_for_a_written_one(card, kind):
    """ZeRO-3 gives a parameter that it prefetches by itself its whole shape at once."""

    class TrainsAHead(nn.Sequential):
        def forward(self, x):
            for layer in list(self)[: None if self.training else -1]:
                x = layer(x).tanh()
            return x

    def fit(model, call, backward, step):
        for is_training in (True, True, True, True, False, True):
            model.train(is_training)
            with torch.set_grad_enabled(is_training):
                loss = call(torch.ones(2, 8)).square().mean()
            if is_training:
                backward(loss)
                step()

    def build():
        torch.manual_seed(0)
        model = TrainsAHead(*(nn.Linear(8, 8, bias=False) for _ in range(5)))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def rank(ctx):
        engine = ctx.prepare(*build())
        fit(engine.module, engine, engine.backward, engine.step)
        return engine.full_state_dict()

    one_at_a_time = {**models.ZERO_SECTIONS[kind], "stage3_prefetch_bucket_size": 60}
    weights = card.run(rank, backend=backend(kind, zero_optimization=one_at_a_time))[0]
    model, optimizer = build()
    fit(model, model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()))
    close(weights, model.state_dict())


@under(["fsdp", "zero3", "zero3-all-sharded", "zero3-offloaded"])
def test_a_pass_straight_after_new_weights_sees_them(card, kind):
    halved = OddNet()
    halved.load_state_dict({name: value / 2 for name, value in halved.state_dict().items()})

    def rank(ctx):
        engine, tokens = prepared(ctx, OddNet()), ctx.to_device(batch(9))
        train(ctx, engine, 3)  # by now ZeRO-3 prefetches
        engine.load_full_state_dict(halved.state_dict())
        with torch.no_grad():
            loaded = engine(tokens)
        with engine.editing() as model:
            for tensor in model.state_dict().values():
                tensor.fill_(1)
        return loaded.cpu(), engine(tokens).detach().cpu()

    ones = OddNet()
    ones.load_state_dict({name: value * 0 + 1 for name, value in ones.state_dict().items()})
    with torch.no_grad():
        close(card.run(rank, backend=backend(kind))[0], (halved(batch(9)), ones(batch(9))), 1e-3)


@under(["fsdp", "ddp", "zero3", "fsdp-offloaded"])
def test_a_meta_model_learns_from_a_frozen_one(card, kind):
    def init(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.copy_(torch.arange(tensor.numel()).sin().view(tensor.shape) / 2)

    def gap(student, teacher, tokens):
        return (student(tokens) - teacher(tokens)).square().mean()

    def rank(ctx):
        with torch.device("meta"):
            model = OddNet()
        student, teacher = prepared(ctx, model, init=init), ctx.prepare(OddNet(depth=1))
        for number in range(2):
            student.backward(gap(student, teacher, batch(number, ctx)))
            student.step()
        return student.full_state_dict()

    with torch.no_grad():
        model = OddNet().apply(init)
    optimizer = adamw(model)
    for number in range(2):
        gap(model, OddNet(depth=1), batch(number)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    close(card.run(rank, backend=backend(kind))[0], model.state_dict())


class LastLayerRests(OddNet):
    """Its last parameters are used in the first two updates only."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(models.VOCABULARY, models.VOCABULARY)
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, tokens):
        output = super().forward(tokens)
        return self.last(output) if self.passes.add_(1) <= 2 else output


@under(["zero2", "zero3", "zero2-offloaded"])
def test_a_configs_adam_counts_each_parameters_steps_and_resumes_under_ddp(card, kind, tmp_path):
    settings = {"lr": 0.01, "eps": 1e-3}
    # DeepSpeed's own FusedAdam, which a config can still ask for, needs nvcc on a real card.
    own_too = card.name != "cuda" and kind not in models.OFFLOADED
    variants = [settings, *[{**settings, "torch_adam": False}] * own_too]

    def plain_adam(model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, **settings, weight_decay=0)

    def main():
        results = []
        for number, params in enumerate(variants):
            with card.open(backend(kind, optimizer={"type": "AdamW", "params": params})) as ctx:
                engine = ctx.prepare(LastLayerRests(), clip_norm=CLIP)
                train(ctx, engine, 4)
                ctx.checkpoints(tmp_path / str(number), {"engine": engine}).save(4)
                assert number or engine.optimizer.param_groups[0]["fused"]
            with card.open("torch") as ctx:
                model = LastLayerRests()
                engine = ctx.prepare(model, plain_adam(model), clip_norm=CLIP)
                ctx.checkpoints(tmp_path / str(number), {"engine": engine}).restore()
                train(ctx, engine, 6)
                results.append(engine.full_state_dict())
        return results

    model = LastLayerRests()
    expected = models.train_plainly(model, plain_adam(model), range(6))
    close(card.each(main)[0], [expected] * len(variants))


def test_a_checkpoint_of_fused_adam_goes_on_under_torchs(pretend_card, tmp_path):
    """FusedAdam saves a count of 0 for all parameters of a group but the last."""

    def rank(ctx):
        from deepspeed.ops.adam import FusedAdam

        model, twin = models.Net(), models.Net()
        first = FusedAdam(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.01)
        for until, each in ((3, (model, first)), (5, (twin, adamw(twin)))):
            engine = ctx.prepare(*each, clip_norm=CLIP)
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            checkpoints.restore()
            train(ctx, engine, until)
            checkpoints.save(until)
        return engine.full_state_dict()

    close(pretend_card.run(rank)[0], models.after_plain_training(models.Net(), 5))


def test_a_restore_keeps_the_scripts_own_choice_of_kernels(card, tmp_path):
    def main():
        for kind, options in (("ddp", {"foreach": False}), ("fsdp", {"fused": True})):
            with card.open(backend(kind)) as ctx:
                model = OddNet()
                engine = ctx.prepare(model, adamw(model, **options), clip_norm=CLIP)
                checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
                checkpoints.restore()
                train(ctx, engine, engine.updates + 2)
                checkpoints.save(engine.updates)
        (group,) = engine.optimizer.param_groups
        return group["fused"], group["foreach"], models.on_cpu(model.state_dict())

    fused, foreach, weights = card.each(main)[0]
    assert (fused, foreach) == (True, None)
    close(weights, models.after_plain_training(OddNet(), 4))
