"""Habits that loops bring from DeepSpeed."""

import pytest
import torch

from distctx import UsageError
from tests import jobs, training
from tests.training.small import X, close, mlp, on_two, prepared, sgd, trained_plainly


def test_a_configs_windows_also_hold_for_a_loop_with_no_engine_step():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).square().mean())
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        return engine.full_state_dict()

    backend = training.backend(2, gradient_accumulation_steps=3)
    close(jobs.run(rank, 2, backend=backend)[0], trained_plainly(X.split(3)))


@pytest.mark.parametrize("kind", [2, 3])
def test_deepspeeds_getters_see_the_gradient_and_the_state(kind):
    def rank(ctx):
        from deepspeed.utils import safe_get_full_grad, safe_get_full_optimizer_state

        model, seen = mlp(), []
        engine = prepared(ctx, model)
        for x in X[:2, ctx.rank]:
            engine.backward(engine(x).square().mean())
            gradient = safe_get_full_grad(model[0].weight).clone()
            engine.step()
            seen.append(
                (gradient, safe_get_full_optimizer_state(model[0].weight, "momentum_buffer"))
            )
        engine(X[0, ctx.rank]).sum().backward()
        with pytest.raises(UsageError, match="has no gradients to apply"):
            engine.optimizer.step()
        return seen

    (first, first_momentum), (second, second_momentum) = on_two(rank, kind)
    model = mlp()
    model(X[0]).square().mean().backward()
    close((first, first_momentum), (model[0].weight.grad,) * 2)
    close(second_momentum, 0.9 * first + second)


@pytest.mark.parametrize("kind", [0, 2])
def test_a_configs_optimizer_cannot_take_on_an_unfrozen_layer(kind):
    def rank(ctx):
        model = mlp()
        model[0].requires_grad_(False)
        engine = ctx.prepare(model, None)
        model[0].requires_grad_(True)
        with pytest.raises(UsageError, match="was unfrozen after prepare"):
            engine.backward(engine(X[0, ctx.rank]).sum())

    jobs.run(
        rank, 2, backend=training.backend(kind, optimizer={"type": "SGD", "params": {"lr": 1}})
    )


def test_zero3_forgets_a_pass_made_while_evaluating_and_names_the_way_to_compile():
    def rank(ctx):
        with pytest.raises(UsageError, match=r"Call model\.compile\(\)"):
            prepared(ctx, torch.compile(mlp(), backend="eager"))
        engine = prepared(ctx, mlp())
        for x in X[:2, ctx.rank]:
            with engine.evaluating() as model, torch.enable_grad():
                if ctx.is_leader:
                    model(x).sum().backward()
            engine.backward(engine(x).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, 3), trained_plainly(X[:2]))


@pytest.mark.parametrize("kind", [1, 2])
def test_what_a_further_plain_pass_adds_counts_and_cannot_be_read_as_the_gradient(kind):
    def rank(ctx):
        engine = prepared(ctx, model := mlp())
        engine.backward(engine(X[0, ctx.rank]).square().mean() / 2)
        (engine(X[0, ctx.rank]).square().mean() / 2).backward()
        with pytest.raises(UsageError, match="would have no effect"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1]))


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_no_gradient_can_be_read_or_dropped_and_all_can_be_zeroed(kind):
    def rank(ctx):
        engine = prepared(ctx, model := mlp())

        def backward():
            engine.backward(engine(X[0, ctx.rank]).square().mean())

        backward()
        engine(X[1, ctx.rank])  # which must not hide the placeholders
        for parameter in model.parameters():
            assert parameter.grad.dtype == torch.float32
            for use in (
                torch.norm,
                torch.clone,
                lambda grad: grad.data.abs(),
                lambda grad: grad > 0,
            ):
                with pytest.raises(UsageError, match=r"engine\.grad_norm.*backend='fsdp'"):
                    use(parameter.grad)
        model.zero_grad(set_to_none=False)
        backward()
        engine.step()
        backward()
        model[2].weight.grad = None
        with pytest.raises(UsageError, match="setting a parameter's grad would have no effect"):
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1]))


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_an_optimizers_state_dict_is_refused_until_the_block_has_ended(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        engine.step()
        for use in (engine.optimizer.state_dict, lambda: engine.optimizer.load_state_dict({})):
            with pytest.raises(UsageError, match=r"this rank's slice.*ctx\.checkpoints"):
                use()
        return engine.optimizer

    def main():
        state = jobs.in_block(rank, backend=training.backend(kind))().state_dict()["state"]
        return [each["momentum_buffer"].shape for each in state.values()]

    assert jobs.values(jobs.outcomes_of(main, 2)) == [[p.shape for p in mlp().parameters()]] * 2


@pytest.mark.parametrize("kind", [2, 3])
def test_what_does_not_use_a_gradients_values_may_come_before_the_step(kind):
    def rank(ctx):
        engine = prepared(ctx, model := mlp())
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        with engine.evaluating():
            model(X[1])
        model.to(ctx.device)
        if kind == 2:  # the compiler looks at each parameter's gradient
            torch.compile(model, backend="eager")(X[1])
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1]))


def test_zero3_trains_when_all_ranks_change_their_layers_from_step_to_step():
    def fit(model, step):
        for update, x in enumerate(X):
            step(lambda x, skips=update % 3 == 1: model[0](x) if skips else model(x), x)
        return model

    def rank(ctx):
        engine = prepared(ctx, mlp())

        def step(call, x):
            engine.backward(call(x[ctx.rank]).square().mean())
            engine.step()

        fit(engine.module, step)
        return engine.full_state_dict()

    optimizer = sgd(model := mlp())

    def plain_step(call, x):
        optimizer.zero_grad()
        call(x).square().mean().backward()
        optimizer.step()

    close(on_two(rank, 3), fit(model, plain_step).state_dict())
