import gc
import json
import os
import pickle
import sys
import warnings
import weakref

import pytest
import torch

from distctx import (
    CollectiveTimeout,
    DeepSpeedBackend,
    RankFailure,
    Timeouts,
    UsageError,
)
from distctx.backends.deepspeed import config
from distctx.training.options import DEFAULT_PRECISION
from tests import faults, jobs, training


def plan(given, zero=None, **arguments):
    usual = {
        "optimizer": None,
        "clip_norm": None,
        "precision": DEFAULT_PRECISION,
        "on_cpu": True,
    }
    return config.plan(config.read(given), zero, world_size=2, **{**usual, **arguments})


@pytest.mark.parametrize(
    ("given", "arguments", "words"),
    [
        ({"gradient_clipping": 1.0}, {"clip_norm": 0.5}, "clip_norm=0.5 .*gradient_clipping=1.0"),
        ({"bf16": {"enabled": True}}, {"precision": "fp32"}, "'fp32' .*bf16.enabled=true"),
        ({"zero_optimization": {"stage": 3}}, {"zero": 1}, "zero=1 .*stage=3"),
        ({"optimizer": {"type": "Adam"}}, {"optimizer": object()}, "object .*'Adam'"),
        ({"train_batch_size": 9, "train_micro_batch_size_per_gpu": 2}, {}, "=9, .* make 8"),
        ({"gradient_clipping": "1,0"}, {}, "gradient_clipping='1,0'"),
        ({}, {"zero": 4}, "zero=4"),
    ],
)
def test_a_contradiction_names_both_values(given, arguments, words):
    with pytest.raises(UsageError, match=words):
        plan(given, **arguments)


def test_defaults_are_those_of_ddp_and_auto_is_unset():
    settled = plan({"gradient_clipping": "auto", "bf16": {"enabled": "auto"}})
    assert (settled.config["gradient_clipping"], settled.stage, settled.window) == (0.0, 0, None)
    assert config.stage_of(None, None) == 2


@pytest.mark.parametrize(
    ("params", "zero", "added"),
    [
        ({"lr": 0.1}, {}, {"torch_adam": True, "fused": True, "weight_decay": 0.0}),
        (
            {"weight_decay": 0.1},
            {"offload_optimizer": {"device": "cpu"}},
            {"torch_adam": True, "fused": True},
        ),
        ({"bias_correction": False}, {}, {}),
        ({"torch_adam": False}, {}, {}),
        ({}, {"offload_optimizer": {"device": "nvme"}}, {}),
    ],
)
def test_on_a_gpu_a_configs_adam_is_torchs_unless_it_needs_deepspeeds(params, zero, added):
    given = {"optimizer": {"type": "Adam", "params": params}, "zero_optimization": zero}
    assert plan(given, on_cpu=False).config["optimizer"]["params"] == {**params, **added}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n "bf16": {},\n "fp16" {}\n}', r"ds\.json, line 3"),
        ('{"bf16": {}, "bf16": {}}', "'bf16' twice"),
        ("[]", "holds list"),
        ("\n", "is empty"),
        ('{"bf16": {\n"enabled": False\n}}', "bf16.enabled='False'. Write true or false"),
        (None, r"cannot read .*ds\.json"),
    ],
)
def test_a_bad_file_is_named(text, words, tmp_path):
    if text:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        DeepSpeedBackend(tmp_path / "ds.json")


def test_a_file_saved_on_windows_is_read_or_the_error_names_its_encoding(tmp_path):
    text = '{\r\n"gradient_clipping": 2\r\n}'
    (tmp_path / "ds.json").write_text(text, encoding="utf-8-sig")
    assert config.read(tmp_path / "ds.json") == {"gradient_clipping": 2}
    (tmp_path / "ds.json").write_text(text, encoding="utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        config.read(tmp_path / "ds.json")


def test_a_file_may_have_comments_and_trailing_commas_as_for_deepspeed(tmp_path):
    text = """{
        // from the cluster's wiki
        "gradient_clipping": 1.0,  # as before
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8,},  /* the default */
    }"""
    (tmp_path / "ds.json").write_text(text)
    expected = {
        "gradient_clipping": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8},
    }
    assert config.read(tmp_path / "ds.json") == expected


FIRST_START = """
import sys, distctx
from tests import jobs, training

def train(ctx):
    return training.with_an_engine(ctx, "SGD", None, 1).updates

jobs.in_block(train)()
assert "deepspeed" not in sys.modules
sys.modules["deepspeed"] = None
try:
    jobs.in_block(train, backend="deepspeed")()
except distctx.LaunchError as error:
    print(error)
del sys.modules["deepspeed"]
before = jobs.environment()
print("updates", jobs.in_block(train, backend="deepspeed")(), jobs.environment() == before)
"""


def test_deepspeed_is_imported_when_asked_for_and_compiles_nothing(tmp_path):
    env = {"PATH": "/nonexistent", "TORCH_EXTENSIONS_DIR": tmp_path}
    output = jobs.command(sys.executable, "-c", FIRST_START, env=env, cwd=jobs.ROOT)
    assert "pip install 'deepspeed" in output and "updates 7 True" in output
    assert not list(tmp_path.iterdir())


def test_a_config_supplies_the_optimizer_scheduler_clipping_and_accumulation(tmp_path):
    given = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.0}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.01}},
        "gradient_clipping": 0.2,
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 1, **training.SMALL_BUCKETS},
    }
    (tmp_path / "ds.json").write_text(json.dumps(given))

    def rank(ctx):
        engine = ctx.prepare(training.net(), config=tmp_path / "ds.json")
        for batch in training.data(32).split(8):
            engine.backward(training.loss_of(engine, batch[ctx.rank :: 2]))
            engine.step()
        with pytest.raises(UsageError, match=r"steps=3, .*steps=2"):
            engine.accumulate([], 3)
        with pytest.raises(UsageError, match="Checkpoint its engine"):
            ctx.checkpoints(tmp_path, {"optimizer": engine.optimizer})
        model = training.net()
        with pytest.raises(UsageError, match="Adafactor needs full parameters"):
            ctx.prepare(model, torch.optim.Adafactor(model.parameters()))
        return engine.full_state_dict()

    model = training.net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)
    for batch in training.data(32).split(16):
        training.loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
    weights = jobs.run(rank, 2, {"DISTCTX_BACKEND": "deepspeed", "PATH": "/nonexistent"})[0]
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5)


def test_a_users_own_deepspeed_loop_runs_in_two_blocks():
    def rank(ctx):
        import deepspeed

        model = training.net()
        given = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
        given["zero_optimization"] = {"stage": 2, **training.SMALL_BUCKETS}
        optimizer = training.optimizer_for(model)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=given)
        engine.backward(training.loss_of(engine, training.data(8)[ctx.rank :: 2]))
        engine.step()
        ctx.assert_same(ctx.unwrap(engine))
        return not torch.equal(model[0].weight, training.net()[0].weight)

    def main():
        return [jobs.in_block(rank, backend="deepspeed")() for _ in range(2)]

    assert jobs.values(jobs.outcomes_of(main, 2)) == [[True, True]] * 2


@pytest.mark.parametrize(
    ("stage", "fault", "error"),
    [(3, faults.die, RankFailure), (1, faults.be_late, CollectiveTimeout)],
)
def test_a_rank_that_dies_or_stalls_inside_the_engine_is_named(stage, fault, error):
    def rank(ctx):
        engine = training.with_an_engine(ctx, "SGD", None, 1)
        with type(ctx).auto(timeouts=Timeouts(collective=3)):
            loss = training.loss_of(engine, training.data(4))
            fault() if ctx.rank == 1 else engine.backward(loss)

    failure = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(stage)), 2)[0].error
    assert isinstance(failure, error) and "rank 1" in str(failure)


def test_what_zero_does_differently_is_not_silent():
    def rank(ctx):
        engine = training.with_an_engine(ctx, "SGD", None, 1)
        engine.backward(training.loss_of(engine, training.data(4)) * torch.nan)
        engine.step()
        with pytest.raises(UsageError, match="full_state_dict"):
            engine.module.state_dict()
        return jobs.my_output()

    assert "update 8 was skipped" in jobs.run(rank, 2, backend=training.backend(3))[0]


def test_the_state_dict_of_a_model_that_zero_3_keeps_whole_gives_no_warning():
    def rank(ctx):
        engine = training.with_an_engine(ctx, "SGD", None, 1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return {name: value.tolist() for name, value in engine.module.state_dict().items()}

    backend = DeepSpeedBackend({"zero_optimization": {"stage": 3, **training.SMALL_BUCKETS}})
    expected, _ = training.in_one_process("SGD", None, 1)
    for state in jobs.run(rank, 2, backend=backend):
        torch.testing.assert_close({k: torch.tensor(v) for k, v in state.items()}, dict(expected))


def test_zero_3_on_the_cpu_does_not_ask_numactl_as_it_trains():
    def rank(ctx):
        from deepspeed.utils import numa

        model, asked = training.net(), []
        engine = ctx.prepare(model, training.optimizer_for(model))
        numa.get_numa_cores = lambda: asked.append("numactl")
        engine.backward(training.loss_of(engine, training.data(4)))
        engine.step()
        return asked

    def main():
        os.environ.pop("LOCAL_SIZE", None)
        return jobs.in_block(rank, backend=training.backend(3))(), os.environ.get("LOCAL_SIZE")

    assert jobs.alone(main) == ([], None)


@pytest.mark.parametrize("kind", training.KINDS)
def test_a_dropped_engine_is_freed_with_its_model(kind):
    def rank(ctx):
        dropped = []
        for _ in range(3):
            engine = training.with_an_engine(ctx, "AdamW", None, 2)
            dropped += map(weakref.ref, (engine.module, engine.optimizer, *engine.parameters()))
        del engine
        gc.collect()
        return sum(each() is not None for each in dropped)

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [0, 0]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_freeing_an_engine_imports_nothing(stage):
    """The garbage collector may free it in the middle of another import."""

    def rank(ctx):
        gc.disable()
        training.with_an_engine(ctx, "AdamW", None, 2)
        before = set(sys.modules)
        gc.collect()
        return set(sys.modules) - before

    assert jobs.run(rank, 1, backend=training.backend(stage)) == [set()]


def test_deepspeed_is_told_the_gpus_index_where_each_task_sees_one():
    def rank(ctx):
        import deepspeed

        accelerator, asked = deepspeed.get_accelerator(), set()
        device_name = accelerator.device_name
        accelerator.device_name = lambda index=None: asked.add(index) or device_name(index)
        training.with_an_engine(ctx, "SGD", None, 1)
        return {int(index) for index in asked - {None}}

    def main():
        local = {"LOCAL_RANK": os.environ["RANK"], "OMPI_COMM_WORLD_LOCAL_RANK": os.environ["RANK"]}
        os.environ.update(local)
        asked = jobs.in_block(rank, backend=training.backend(3), device="cpu:0")()
        assert local.items() <= os.environ.items()
        return asked

    assert jobs.values(jobs.outcomes_of(main, 2)) == [{0}, {0}]


def test_a_zero_3_model_that_outlives_its_engine_gets_its_weights_back():
    def rank(ctx):
        model = training.with_an_engine(ctx, "SGD", None, 1).module
        gc.collect()
        return model

    def main():
        return jobs.in_block(rank, backend=training.backend(3))().state_dict()

    expected, _ = training.in_one_process("SGD", None, 1)
    torch.testing.assert_close(jobs.values(jobs.outcomes_of(main, 2)), [expected] * 2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_group_that_is_all_frozen_trains_resumes_and_is_unfrozen_by_preparing_again(
    stage, tmp_path
):
    def parts(model):
        named = list(model.named_parameters())
        groups = [{"params": [p for n, p in named if end in n]} for end in ("weight", "bias")]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5] * 2)

    def phases(prepare, train):
        model = training.net()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.dim() == 2)
        train(prepare(model, *parts(model)))
        model.requires_grad_(True)
        return train(prepare(model, *parts(model)))

    def rank(ctx):
        def train(engine):
            engine.backward(training.loss_of(engine, training.data(8)[ctx.rank :: 2]))
            engine.step()
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            checkpoints.save(1)
            checkpoints.restore()
            return engine.full_state_dict()

        return phases(lambda m, o, s: ctx.prepare(m, o, scheduler=s), train)

    def train_plainly(given):
        model, optimizer, _ = given
        model.zero_grad()
        training.loss_of(model, training.data(8)).backward()
        optimizer.step()
        return model.state_dict()

    weights = jobs.run(rank, 2, backend=training.backend(stage))[0]
    torch.testing.assert_close(
        weights, phases(lambda *given: given, train_plainly), rtol=0, atol=1e-5
    )


def test_what_would_do_nothing_to_zero_3s_empty_parameters_is_refused():
    def swap(engine):
        for parameter in engine.parameters():
            parameter.data = torch.ones(3)
        engine(torch.ones(1, 5))

    def rank(ctx):
        averaged = torch.optim.swa_utils.AveragedModel(training.net())
        engine = training.with_an_engine(ctx, "SGD", None, 1)
        for use in (
            lambda: averaged.update_parameters(engine.module),
            lambda: torch.optim.swa_utils.AveragedModel(engine.module),
            lambda: engine.module[0].weight.data.clamp_(-1, 1),
            lambda: torch.nn.init.zeros_(engine.module[0].weight),
            lambda: sum(parameter.square().sum() for parameter in engine.parameters()),
            lambda: engine.module.load_state_dict(training.net().state_dict()),
        ):
            with pytest.raises(UsageError, match=r"engine\.editing.*backend='torch'"):
                use()
        assert sum(parameter.numel() for parameter in engine.module.to("cpu").parameters()) == 0
        with engine.evaluating() as model:
            averaged.update_parameters(model)
            copied = pickle.loads(pickle.dumps(model))
        torch.testing.assert_close(averaged(torch.ones(1, 5)), copied(torch.ones(1, 5)))
        with pytest.raises(UsageError, match=r"assigning to a parameter's \.data"):
            swap(engine)
        raise SystemExit(3)  # the model is beyond giving back

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(3)), 1)
    assert isinstance(outcomes[0].error, SystemExit), outcomes[0].trace


@pytest.mark.parametrize(
    "config",
    [
        {"zero_optimization": {"stage": 0}, "bf16": {"enabled": True}},
        {"zero_optimization": {"stage": 2, **training.SMALL_BUCKETS}, "bf16": {"enabled": True}},
        {"zero_optimization": {"stage": 3, **training.SMALL_BUCKETS}, "bf16": {"enabled": True}},
        {"zero_optimization": {"stage": 1, "overlap_comm": True, **training.SMALL_BUCKETS}},
        {
            "zero_optimization": {
                "stage": 2,
                "offload_optimizer": {"device": "cpu"},
                **training.SMALL_BUCKETS,
            }
        },
        {
            "zero_optimization": {
                "stage": 3,
                "offload_optimizer": {"device": "cpu"},
                **training.SMALL_BUCKETS,
            }
        },
    ],
    ids=["0-bf16", "2-bf16", "3-bf16", "1-overlap", "2-offload", "3-offload"],
)
def test_other_configs_train_and_keep_what_is_written(config):
    def rank(ctx):
        model = training.net()
        engine = ctx.prepare(model, training.optimizer_for(model))
        dtype = torch.bfloat16 if "bf16" in config else torch.float32

        def update():
            for batch in engine.accumulate(training.data(16).split(8), 2):
                engine.backward(training.loss_of(engine, batch[ctx.rank :: 2].to(dtype)))
                engine.step()
            return engine.full_state_dict()

        trained = update()
        engine.module[6].weight.data.fill_(7)
        for group in engine.optimizer.param_groups:
            group["lr"] = 0
        return trained, update()

    model = training.net()
    training.loss_of(model, training.data(16)).backward()
    training.optimizer_for(model).step()
    trained, written = jobs.run(rank, 2, backend=DeepSpeedBackend(config))[0]
    tolerance = 5e-3 if "bf16" in config else 1e-6
    torch.testing.assert_close(
        trained, model.state_dict(), rtol=0, atol=tolerance, check_dtype=False
    )
    assert (written["6.weight"] == 7).all()


def test_a_parameter_that_is_each_ranks_own_is_refused():
    def rank(ctx):
        model = training.net()
        model._ddp_params_and_buffers_to_ignore = ["0.weight"]
        with pytest.raises(UsageError, match=r"0\.weight is marked .*backend='torch'"):
            ctx.prepare(model, training.optimizer_for(model))

    jobs.run(rank, 1, backend=training.backend(2))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_dropped_engine_that_is_collected_late_does_not_stop_the_next_one(stage):
    def rank(ctx):
        import deepspeed

        initialize = deepspeed.initialize

        def initialize_and_collect(**options):
            result = initialize(**options)
            collect()
            return result

        collect, gc.collect = gc.collect, lambda *generation: 0  # DeepSpeed calls it too
        gc.disable()
        deepspeed.initialize = initialize_and_collect
        model = training.net()
        for _ in range(2):
            before = model[0].weight.detach().clone()
            engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
            engine.backward(training.loss_of(engine, training.data(4)))
            engine.step()
            assert not torch.equal(model[0].weight, before)
            del engine

    jobs.run(rank, 1, backend=training.backend(stage))
