"""When a window's last backward pass ends, the gradients are averaged, however it was made."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distctx import CollectiveMismatch, DeepSpeedBackend, UsageError
from distctx._adapters import dtensors
from distctx.testing import simulate
from tests import jobs, training
from tests.training.small import X, close, mlp, on_two, prepared, sgd, trained_plainly

WITH_GRADIENTS = ["ddp", "flat", 0, *training.FSDP]


class WithANumber(nn.Module):
    """FSDP cannot shard the number, so it is averaged apart from the rest."""

    def __init__(self):
        super().__init__()
        self.layers, self.number = mlp(), nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.layers(x) * self.number


@pytest.mark.parametrize("kind", WITH_GRADIENTS)
def test_an_edit_that_leaves_no_trace_acts_on_the_averaged_gradient(kind):
    def fit(model, optimizer, backward, batches):
        for x in batches:
            backward(model(x).square().mean())
            for parameter in model.parameters():
                dtensors.local(parameter.grad).data.clamp_(-0.05, 0.05)
            optimizer.step()
            optimizer.zero_grad()

    def rank(ctx):
        engines = [prepared(ctx, WithANumber()) for _ in range(2)]
        for engine, backward in zip(
            engines, (torch.Tensor.backward, engines[1].backward), strict=True
        ):
            fit(engine.module, engine.optimizer, backward, X[:, ctx.rank])
        return [engine.full_state_dict() for engine in engines]

    model = WithANumber()
    fit(model, sgd(model), torch.Tensor.backward, X)
    close(on_two(rank, kind), [model.state_dict()] * 2)


@pytest.mark.parametrize("kind", WITH_GRADIENTS)
def test_the_usual_backward_clip_and_step_is_right(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.module(x).square().mean().backward()
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X, clip=0.1))


@pytest.mark.parametrize("kind", ["ddp", 0])
def test_the_loops_own_scaler_skips_on_all_ranks_what_overflows_on_one(kind):
    batches = X.clone()
    batches[2, 0] *= 1e19

    def fit(model, optimizer, rows):
        scaler = torch.amp.GradScaler("cpu")
        for x in rows:
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), model.state_dict()

    def linear():
        return mlp()[0]

    def rank(ctx):
        engine = prepared(ctx, linear())
        return fit(engine.module, engine.optimizer, batches[:, ctx.rank]), engine.updates

    model = linear()
    expected = fit(model, sgd(model), batches)
    assert expected[0] == 2**15
    close(jobs.run(rank, 2, backend=training.backend(kind)), [(expected, len(X) - 1)] * 2)


def in_eval_mode(ctx, engine, look):
    engine.eval()
    if ctx.is_leader:
        look()
    engine.train()


def while_editing(ctx, engine, look):
    with engine.editing(), torch.enable_grad():
        if ctx.is_leader:
            look()


def in_a_guard(ctx, engine, look):
    ctx.leader_only(look)()


def by_autograd_grad(ctx, engine, look):
    if ctx.is_leader:
        torch.autograd.grad(engine(X[0, 0]).sum(), list(engine.parameters()))


@pytest.mark.parametrize("alone", [in_eval_mode, while_editing, in_a_guard, by_autograd_grad])
def test_one_rank_may_look_at_gradients_alone(alone):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:2, ctx.rank]:
            alone(ctx, engine, lambda: engine(X[0, 0]).sum().backward())
            engine.module.zero_grad()
            engine.backward(engine(x).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(simulate(rank, 2)[0], trained_plainly(X[:2]))


@pytest.mark.parametrize("kind", ["ddp", "flat", 0])
def test_a_step_averages_what_a_pass_in_eval_mode_has_left_unless_that_was_edited(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp().eval())
        for clips, x in enumerate(X[:2, ctx.rank]):
            engine.module(x).square().mean().backward()
            if clips:
                nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
                with pytest.raises(UsageError, match=r"only this rank's.*model\.train\(\)"):
                    engine.optimizer.step()
            else:
                engine.optimizer.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1]))


def test_a_step_averages_gradients_that_the_loop_has_set_itself():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            parameters = list(engine.parameters())
            gradients = torch.autograd.grad(engine(x).square().mean(), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            engine.optimizer.step()
        return engine.full_state_dict()

    close(simulate(rank, 2)[0], trained_plainly(X))


@pytest.mark.parametrize("kind", ["ddp", "flat", 0])
def test_unequal_numbers_of_plain_passes_are_a_mismatch_that_names_accumulate(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp(), compare_weights=False)
        for x in X[:, ctx.rank]:
            for _ in range(1 + ctx.rank):
                engine.module(x).sum().backward()
            engine.optimizer.step()

    for outcome in jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2):
        assert isinstance(outcome.error, CollectiveMismatch), outcome
        assert "engine.accumulate" in str(outcome.error)


# Passes that reach a parameter several times


def once(model, x):
    return model(x).square().mean()


def recomputed(model, x):
    """The halves are recomputed in backward passes of their own, inside the outer one."""
    halves = x.clone().requires_grad_().chunk(2, dim=-2)
    return sum(checkpoint(model, half, use_reentrant=True).square().mean() for half in halves) / 2


def cached(model, x, parts=2):
    """A gradient cache: no graph at first, and a backward pass for each part inside a hook."""

    def replay(scale):
        with torch.enable_grad():
            for part in x.chunk(parts, dim=-2):
                (once(model, part) * scale / parts).backward()

    loss = torch.zeros((), requires_grad=True)
    loss.register_hook(replay)
    return loss


TINY_BUCKETS = {"reduce_bucket_size": 8, "allgather_bucket_size": 8}
ZERO_SECTIONS = {
    "2, overlapped": {"stage": 2, "overlap_comm": True, **TINY_BUCKETS},
    "2, tiny buckets": {"stage": 2, **TINY_BUCKETS},
    "2, offloaded": {"stage": 2, "offload_optimizer": {"device": "cpu"}, **TINY_BUCKETS},
    "3, defaults": {"stage": 3},
    "3, offloaded": {"stage": 3, "offload_optimizer": {"device": "cpu"}, **training.NOTHING_CACHED},
}


@pytest.mark.parametrize("kind", [*training.KINDS, "flat", *ZERO_SECTIONS])
def test_a_pass_may_reach_a_parameter_twice_also_after_some_that_did_not(kind):
    losses = [once, once, recomputed, cached, once, cached]

    def rank(ctx):
        results = []
        for window in (1, 2):
            engine = prepared(ctx, mlp(), clip_norm=0.1)
            for loss_of, x in engine.accumulate(
                list(zip(losses, X[:, ctx.rank], strict=True)), window
            ):
                engine.backward(loss_of(engine.module, x))
                engine.step()
            results.append(engine.full_state_dict())
        return results

    if kind in ZERO_SECTIONS:
        backend = DeepSpeedBackend({"zero_optimization": ZERO_SECTIONS[kind]})
    else:
        backend = training.backend(kind)
    expected = [trained_plainly(X.split(window), clip=0.1) for window in (1, 2)]
    close(jobs.run(rank, 2, backend=backend)[0], expected)


@pytest.mark.parametrize("is_plain", [False, True])
def test_under_ddp_ranks_may_make_unequal_numbers_of_inner_passes(is_plain):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for update, x in enumerate(X[:, ctx.rank]):
            parts = 4 if ctx.rank and update > 1 else 1
            loss = cached(engine.module, x, parts) if update % 2 else recomputed(engine.module, x)
            loss.backward() if is_plain else engine.backward(loss)
            ctx.assert_same([parameter.grad for parameter in engine.parameters()])
            engine.step()
        return engine.full_state_dict()

    close(jobs.run(rank, 2)[0], trained_plainly(X))


@pytest.mark.parametrize("differ_in", ["layers", "inner passes"])
def test_zero2_refuses_ranks_that_differ_before_it_reduces_in_the_middle_of_a_pass(differ_in):
    def rank(ctx):
        engine, x = prepared(ctx, model := mlp()), X[0, ctx.rank]
        if differ_in == "layers":
            engine.backward(recomputed(model[0] if ctx.rank else model, x))
        engine.backward(cached(model, x, 1 + ctx.rank))

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(2)), 2)
    assert jobs.all_raised(UsageError, outcomes) and "different parameters" in outcomes[0].trace


@pytest.mark.parametrize("setting", ["gradient_as_bucket_view", "overlap_comm"])
def test_a_second_gradient_is_refused_where_a_setting_has_given_the_first_away(setting):
    options, backend = {setting: True}, "torch"
    if setting == "overlap_comm":
        options, backend = {}, training.backend(1, zero_optimization={"stage": 1, setting: True})

    def rank(ctx):
        engine = prepared(ctx, mlp(), **options)
        engine.backward(once(engine, X[0, ctx.rank]))
        engine.step()
        engine.backward(cached(engine, X[1, ctx.rank]))

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=backend), 2)
    assert jobs.all_raised(UsageError, outcomes) and setting in outcomes[0].trace


@pytest.mark.parametrize("kind", [3, *training.FSDP])
def test_where_weights_are_sharded_unequal_calls_of_the_plain_model_are_a_mismatch(kind):
    def rank(ctx):
        engine, x, parts = prepared(ctx, mlp()), X[0, ctx.rank], 2 if ctx.rank else 4
        with torch.no_grad():
            for part in x.chunk(parts):
                engine.module(part)
        engine.backward(cached(engine.module, x, parts))
        engine.step()

    for outcome in jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2):
        assert isinstance(outcome.error, CollectiveMismatch), outcome


EDITS = {
    "through data": lambda p: p.grad.data.clamp_(-0.01, 0.01),
    "by assignment": lambda p: setattr(p, "grad", p.grad.clamp(-0.01, 0.01)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_of_what_a_pass_in_eval_mode_has_left_is_refused(edit):
    def rank(ctx):
        engine = prepared(ctx, model := mlp().eval())
        once(engine, X[0, ctx.rank]).backward()
        EDITS[edit](model[2].weight)
        with pytest.raises(UsageError, match="only this rank's"):
            engine.step()

    simulate(rank, 2)


def test_ranks_may_reach_two_engines_in_different_orders():
    def rank(ctx):
        engines = [prepared(ctx, mlp()), prepared(ctx, mlp())]
        sum(once(each, X[0, ctx.rank]) for each in engines[:: -1 if ctx.rank else 1]).backward()
        assert all([each.step() for each in engines])  # noqa: C419
        return [each.full_state_dict() for each in engines]

    close(jobs.run(rank, 2)[0], [trained_plainly(X[:1])] * 2)


def test_a_scaler_of_ones_own_unscales_before_the_engine_clips_for_a_fused_optimizer():
    def rank(ctx):
        model, scaler = mlp(), torch.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
        engine = ctx.prepare(model, optimizer, clip_norm=0.1)
        for x in X[:3, ctx.rank]:
            scaler.scale(once(model, x)).backward()
            scaler.step(optimizer)
            scaler.update()
        return engine.full_state_dict(), optimizer

    def main():
        weights, optimizer = jobs.in_block(rank)()
        assert optimizer._step_supports_amp_scaling
        return weights

    close(jobs.values(jobs.outcomes_of(main, 2))[0], trained_plainly(X[:3], clip=0.1))


@pytest.mark.parametrize("kind", training.KINDS)
def test_a_batch_whose_backward_pass_raises_can_be_discarded_or_that_is_refused(kind):
    def run_out_of_memory(gradient):
        raise MemoryError

    def hook_the_output(module, inputs, output):
        output.register_hook(run_out_of_memory)

    def train(ctx, is_plain):
        engine = prepared(ctx, model := mlp())
        backward = torch.Tensor.backward if is_plain else engine.backward
        for update, x in enumerate(X[:4, ctx.rank]):
            if update == 2:
                with model[1].register_forward_hook(hook_the_output), pytest.raises(MemoryError):
                    backward(once(model, X[5, ctx.rank]))
                engine.discard()
            backward(once(model, x))
            engine.step()
        return engine.full_state_dict()

    def rank(ctx):
        return [train(ctx, is_plain) for is_plain in {False, kind in WITH_GRADIENTS}]

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2)
    if kind in (2, 3):
        assert jobs.all_raised(UsageError, outcomes) and "cannot recover" in outcomes[0].trace
    else:
        for weights in jobs.values(outcomes)[0]:
            close(weights, trained_plainly(X[:4]))
