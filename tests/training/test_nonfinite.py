"""An update whose gradient is NaN or infinite is never silent."""

import pickle

import pytest
import torch

from distctx import UsageError
from distctx.testing import fake_context
from tests import jobs, training


def engine_on(ctx, **options):
    model = training.net()
    optimizer = training.optimizer_for(model)
    return ctx.prepare(model, optimizer, scheduler=training.schedule(optimizer), **options)


def step(engine, factor=1.0):
    engine.backward(training.loss_of(engine, training.data(4)) * factor)
    return engine.step()


def is_as_at_the_start(engine):
    with engine.evaluating() as model:
        return all(map(torch.equal, model.parameters(), training.net().parameters()))


@pytest.mark.parametrize("kind", training.KINDS)
def test_each_policy_names_the_update_and_its_cause(kind):
    def rank(ctx):
        spoiled = torch.nan if ctx.rank == 1 else 1.0
        engine = engine_on(ctx)
        with pytest.warns(RuntimeWarning, match="update 1 was skipped: .* not finite on rank 1"):
            assert step(engine, spoiled)
        assert is_as_at_the_start(engine) and (engine.updates, engine.scheduler.last_epoch) == (
            1,
            0,
        )

        hook = engine.module[6].bias.register_hook(lambda gradient: gradient * spoiled)
        with pytest.warns(RuntimeWarning, match=r"update 2 .* gradient of 6\.bias is not finite"):
            step(engine)
        hook.remove()
        assert step(engine) and not is_as_at_the_start(engine) and engine.grad_norm < 10

        engine = engine_on(ctx, nonfinite="raise")
        with pytest.raises(FloatingPointError, match=r"update 1 .* on rank 1"):
            step(engine, spoiled)
        assert engine.__distctx_stateful__().capture()["updates"] == 0  # so a save is allowed
        assert is_as_at_the_start(engine) and step(engine) and engine.grad_norm < 10

        engine, skips = engine_on(ctx, nonfinite="apply"), kind in (1, 2, 3)
        words = "was skipped" if skips else "ruined the weights"
        with pytest.warns(RuntimeWarning, match=f"update 1 .*{words}.* on rank 1"):
            step(engine, spoiled)
        return is_as_at_the_start(engine) == skips

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [True, True]


def test_a_hundred_skips_in_a_row_raise():
    engine = engine_on(fake_context(), nonfinite="skip")
    with pytest.warns(RuntimeWarning, match="skipped"):
        for factor in [torch.inf] * 99 + [1.0] + [torch.inf] * 99:
            step(engine, factor)
    with pytest.raises(FloatingPointError, match="100 updates in a row"):
        step(engine, torch.inf)


def test_ruined_weights_are_reported_once():
    engine = engine_on(fake_context(), nonfinite="apply")
    with pytest.warns(RuntimeWarning) as warned:
        for factor in (torch.nan, 1.0, 1.0):
            step(engine, factor)
    assert len(warned) == 1


@pytest.mark.parametrize("how", ["restore", "load_full_state_dict", "load_state_dict"])
def test_a_bad_first_batch_keeps_the_running_statistics_that_were_loaded(how, tmp_path):
    ctx = fake_context()
    models = [training.net(norm=True) for _ in range(2)]
    trained, fresh = (ctx.prepare(m, training.optimizer_for(m), nonfinite="skip") for m in models)
    step(trained)
    if how == "restore":
        ctx.checkpoints(tmp_path, {"engine": trained}).save(1)
        ctx.checkpoints(tmp_path, {"engine": fresh}).restore()
    elif how == "load_state_dict":
        fresh.module.load_state_dict(trained.full_state_dict())
        assert b"distctx" not in pickle.dumps(fresh.module[1])
    else:
        fresh.load_full_state_dict(trained.full_state_dict())
    fresh.backward(training.loss_of(fresh, training.data(4) * torch.nan))
    with pytest.warns(RuntimeWarning, match="skipped"):
        fresh.step()
    assert torch.equal(fresh.module[1].running_mean, trained.module[1].running_mean)
    assert torch.equal(fresh.module[1].running_var, trained.module[1].running_var)


def test_an_unknown_policy_is_named():
    with pytest.raises(UsageError, match="nonfinite='ignore'"):
        engine_on(fake_context(), nonfinite="ignore")
