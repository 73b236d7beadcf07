"""Loops that people write, beyond those that `programs` draws, each beside one plain process."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distctx import CollectiveMismatch, DivergenceWarning, UsageError
from distctx.testing import fake_context, simulate
from tests import jobs, training

SHOWS_GRADIENTS = ("ddp", 0, "fsdp")
every_kind = pytest.mark.parametrize("kind", training.KINDS)
#: By step, rank, row and feature.
X = torch.randn(6, 2, 4, 3, generator=torch.Generator().manual_seed(1))


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def mlp(seed=0, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def prepared(ctx, model, **options):
    return ctx.prepare(model, sgd(model), **options)


def trained_plainly(windows, model=None, clip=None):
    model = model or mlp()
    optimizer = sgd(model)
    for window in windows:
        optimizer.zero_grad()
        model(window).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
    return model.state_dict()


def on_two(rank, kind):
    """The leader's result."""
    if kind == "ddp":
        return simulate(rank, 2)[0]
    return jobs.run(rank, 2, backend=training.backend(kind))[0]


# Weights


@every_kind
def test_batches_count_by_their_tokens(kind):
    labels = torch.tensor(
        [[[0, -100, -100, -100], [1, 2, 0, 1]], [[-100] * 4, [1, -100, 2, -100]], [[-100] * 4] * 2]
    )

    def rank(ctx):
        engine, batches = (
            prepared(ctx, mlp()),
            list(zip(X[:3, ctx.rank], labels[:, ctx.rank], strict=True)),
        )
        loop = engine.accumulate(batches, 2, weight=lambda batch: (batch[1] != -100).sum())
        assert len(loop) == 3
        for x, y in loop:  # the second window has no token at all
            engine.backward(nn.functional.cross_entropy(engine(x), y))
            engine.step()
        return engine.full_state_dict()

    model = mlp()
    nn.functional.cross_entropy(model(X[:3]).flatten(0, 2), labels.flatten()).backward()
    sgd(model).step()
    close(on_two(rank, kind), model.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bad", [-1, torch.nan, "7", torch.ones(2)])
def test_a_weight_that_is_no_number_on_one_rank_is_an_error_on_all(dist_ctx, bad):
    engine = prepared(dist_ctx, mlp())
    with pytest.raises(UsageError, match="rank 1: weight= gave"):
        next(engine.accumulate(X, 2, weight=lambda batch: bad if dist_ctx.rank else 1))


# Leaving a loop


def test_an_accumulation_is_an_iterator_that_can_be_gone_on_with():
    engine = prepared(fake_context(), mlp())
    loop, updated = engine.accumulate(iter(X[:4, 0]), 4), []
    assert not hasattr(loop, "__len__")

    def train(x):
        engine.backward(engine(x).square().mean())
        updated.append(engine.step())

    train(next(loop))
    for x in loop:
        train(x)
        break
    for x in loop:
        train(x)
    assert updated == [False, False, False, True]
    close(engine.full_state_dict(), trained_plainly([X[:4, 0]]))


def test_a_break_that_a_stored_enumerate_hides_is_an_error_until_the_window_is_discarded():
    engine = prepared(fake_context(), mlp())
    numbered = enumerate(engine.accumulate(X[:, 0], 3))
    for _, x in numbered:
        engine.backward(engine(x).sum())
        engine.step()
        break
    with pytest.raises(UsageError, match=r"engine\.discard\(\) first"):
        engine.backward(engine(X[0, 0]).square().mean())
    engine.discard()
    engine.backward(engine(X[0, 0]).square().mean())
    assert engine.step()
    close(engine.full_state_dict(), trained_plainly([X[0, 0]]))


def test_one_rank_cannot_discard_a_gradient_that_is_already_shared():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.backward(engine(X[0, ctx.rank]).sum())
        if ctx.rank:
            engine.discard()
        engine.step()

    with pytest.raises(CollectiveMismatch, match=r"engine\.discard\(\)"):
        simulate(rank, 2)


# Calls left over from other loops


@every_kind
def test_accelerates_loop_trains_right_with_no_engine_step(kind):
    def rank(ctx):
        model = mlp()
        optimizer = sgd(model)
        engine = ctx.prepare(model, optimizer, clip_norm=0.1)
        for x in engine.accumulate(X[:, ctx.rank], 3):
            engine.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X.split(3), clip=0.1))


@pytest.mark.parametrize("through", ["engine", "model"])
def test_a_plain_backward_and_optimizer_step_still_train_one_model(through):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.optimizer.zero_grad()
            (engine if through == "engine" else engine.module)(x).square().mean().backward()
            if through == "engine":  # as under wrap_ddp, the gradient is shared by now
                ctx.assert_same([parameter.grad for parameter in engine.parameters()])
            engine.optimizer.step()
        return engine.module.state_dict()

    close(simulate(rank, 2), [trained_plainly(X)] * 2)


@pytest.mark.parametrize("kind", ["ddp", 0, 1, 2])
def test_a_plain_backward_pass_beside_the_engines_counts_on_every_rank(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for step, x in enumerate(X[:, ctx.rank]):
            passes = [engine.backward, torch.Tensor.backward]
            for backward in passes if step % 2 else reversed(passes):
                backward(engine.module(x).square().mean() / 2)
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X))


@pytest.mark.ranks(2)
def test_an_optimizer_with_a_closure_sees_shared_gradients(dist_ctx):
    def fit(model, optimizer, backward, x, mean=lambda loss: loss):
        def closure():
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            backward(loss)
            return mean(loss.detach())

        for _ in range(2):
            optimizer.step(closure)
        return model.state_dict()

    ours, plain = mlp(), mlp()
    engine = dist_ctx.prepare(ours, torch.optim.LBFGS(ours.parameters(), max_iter=3))
    got = fit(
        ours,
        engine.optimizer,
        engine.backward,
        X[0, dist_ctx.rank],
        lambda loss: dist_ctx.all_reduce(loss, "mean"),
    )
    close(
        got,
        fit(plain, torch.optim.LBFGS(plain.parameters(), max_iter=3), torch.Tensor.backward, X[0]),
        1e-4,
    )


def test_zero_grad_that_would_cut_a_window_short_names_the_fix():
    engine = prepared(fake_context(), mlp())
    for x in engine.accumulate(X[:, 0], 2):
        engine.backward(engine(x).sum())
        with pytest.raises(UsageError, match=r"remove the call.*engine\.discard"):
            engine.optimizer.zero_grad()
        break


@every_kind
def test_zero_grad_between_two_passes_of_one_batch_drops_the_first(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).sum())
            engine.module.zero_grad()
            engine.backward(engine(x).square().mean())
            engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X))


def test_an_extra_scheduler_step_names_its_line_but_skipping_ahead_and_the_state_are_plain():
    model = mlp()
    optimizer = sgd(model)
    scheduler = training.schedule(optimizer)
    plain_state = copy.deepcopy(scheduler.state_dict())
    with fake_context() as ctx, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*before `optimizer.step")
        engine = ctx.prepare(model, optimizer, scheduler=scheduler)
        assert engine.scheduler is scheduler and scheduler.state_dict() == plain_state
        assert copy.deepcopy(scheduler).state_dict() == plain_state
        scheduler.step()
        engine.backward(engine(X[0]).sum())
        engine.step()
        scheduler.step()
        with pytest.raises(UsageError, match=r"at test_loops\.py:\d+ .*Remove that call"):
            engine.backward(engine(X[0]).sum())
    ctx.close()
    assert not {"step", "zero_grad", "state_dict"} & {*vars(model), *vars(scheduler)}


@every_kind
def test_a_second_optimizer_finds_its_gradients_or_is_told_to_join_the_list(kind):
    def rank(ctx):
        model = mlp()
        engine, second = ctx.prepare(model, sgd(model[0])), sgd(model[2])
        for x in engine.accumulate(X[:, ctx.rank], 2):
            engine.backward(engine(x).square().mean())
            if engine.step() and kind in SHOWS_GRADIENTS:
                second.step()
            else:
                with pytest.raises(UsageError, match="as a list"):
                    second.step()
        return engine.full_state_dict()

    weights = on_two(rank, kind)
    assert kind not in SHOWS_GRADIENTS or close(weights, trained_plainly(X.split(2))) is None


@every_kind
def test_clipping_by_hand_works_or_names_clip_norm(kind):
    def rank(ctx):
        engine = prepared(ctx, mlp())
        engine.backward(engine(X[0, ctx.rank]).square().mean())
        if kind in SHOWS_GRADIENTS:
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        else:
            with pytest.raises(UsageError, match="clip_norm="):
                nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        engine.step()
        return engine.full_state_dict()

    close(on_two(rank, kind), trained_plainly(X[:1], clip=0.1 if kind in SHOWS_GRADIENTS else None))


# Several engines


@every_kind
@pytest.mark.parametrize("window", [1, 2])
def test_in_a_gan_neither_engine_keeps_the_others_gradients(kind, window):
    def rank(ctx):
        g, d = prepared(ctx, mlp(1)), prepared(ctx, mlp(2, outputs=1))
        for x, _ in zip(*(e.accumulate(X[:, ctx.rank], window) for e in (g, d)), strict=True):
            fake = g(x.flip(0))
            d.backward(d(x).sigmoid().mean())
            d.backward(-d(fake.detach()).sigmoid().mean())
            d.step()
            g.backward(d(fake).sigmoid().mean())
            g.step()
        return g.full_state_dict(), d.full_state_dict()

    g, d = mlp(1), mlp(2, outputs=1)
    optimizers = sgd(g), sgd(d)
    for step, x in enumerate(X, 1):
        fake = g(x)
        losses = (
            lambda: d(x).sigmoid().mean() - d(fake.detach()).sigmoid().mean(),  # noqa: B023
            lambda: d(fake).sigmoid().mean(),  # noqa: B023
        )
        for model, optimizer, loss in zip((d, g), reversed(optimizers), losses, strict=True):
            (loss() / window).backward(inputs=list(model.parameters()))
            if step % window == 0:
                optimizer.step()
                optimizer.zero_grad()
    close(on_two(rank, kind), (g.state_dict(), d.state_dict()))


@pytest.mark.parametrize("kind", ["ddp", 2, *training.FSDP])
@pytest.mark.parametrize("head_first", [True, False])
def test_a_trunk_learns_from_a_heads_loss_when_both_step_afterwards(kind, head_first):
    def rank(ctx):
        trunk, head, x = prepared(ctx, mlp(1)), prepared(ctx, mlp(2)), X[0, ctx.rank]
        passes = [
            lambda: head.backward(head(trunk(x)).mean()),
            lambda: trunk.backward(trunk(x).mean()),
        ]
        with pytest.warns(UserWarning, match="counts towards both"):
            for backward in passes if head_first else reversed(passes):
                backward()
        assert head.step() and trunk.step()
        return trunk.full_state_dict()

    trunk = mlp(1)
    (mlp(2)(trunk(X[0])).mean() + trunk(X[0]).mean()).backward()
    sgd(trunk).step()
    close(jobs.run(rank, 2, backend=training.backend(kind))[0], trunk.state_dict())


def test_two_engines_may_train_parts_of_one_model_in_turn():
    def rank(ctx):
        model = mlp()
        engines = [ctx.prepare(model, sgd(model[part])) for part in (0, 2)]
        for x, engine in zip(X[:, ctx.rank], engines * 3, strict=True):
            engine.backward(engine(x).square().mean())
            engine.step()
        return model.state_dict()

    model = mlp()
    for x, optimizer in zip(X, [sgd(model[0]), sgd(model[2])] * 3, strict=True):
        model.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    close(on_two(rank, "ddp"), model.state_dict())


def test_a_gradient_left_for_another_optimizer_does_not_join_the_next_backward_pass():
    model = mlp()
    engine = fake_context().prepare(model, sgd(model[0]))
    engine.backward(engine(X[0]).sum())
    engine.step()
    model(X[1]).mean().backward()
    close(model[2].bias.grad, torch.full((3,), 1 / 3))


def test_two_engines_may_share_a_scheduler():
    ctx, model = fake_context(), mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for engine in [ctx.prepare(model, optimizer, scheduler=scheduler) for _ in range(2)] * 2:
        engine.backward(engine(X[0]).sum())
        engine.step()
    assert scheduler.last_epoch == 4


def test_a_trunk_that_loses_a_heads_gradient_says_so():
    ctx = fake_context()
    trunk, head = prepared(ctx, mlp(1)), prepared(ctx, mlp(2))
    head.backward(head(trunk(X[0])).mean())
    head.step()
    with pytest.warns(UserWarning, match=r"For a shared trunk, call both backward\(\)"):
        trunk.backward(trunk(X[0]).mean())


def test_optimizers_of_one_engine_step_together_or_not_at_all():
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[2])]
    engine = fake_context().prepare(model, optimizers)
    for x in X[:2]:
        engine.backward(engine(x).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    engine.backward(engine(X[2]).sum())
    optimizers[0].step()
    with pytest.raises(UsageError, match="only some of the engine's optimizers"):
        engine.backward(engine(X[3]).sum())
    close(model.state_dict(), trained_plainly(X[:2]))


# What a loop does in the middle of a window


def test_batches_may_be_taken_with_next_and_iter():
    engine = prepared(fake_context(), mlp())
    loop = engine.accumulate(X, 3)
    for _ in X:
        engine.backward(engine(next(iter(loop))).square().mean())
        engine.step()
    close(engine.full_state_dict(), trained_plainly(X.split(3)))


def test_a_batch_taken_by_a_loop_that_ends_at_once_gives_a_warning():
    engine = prepared(fake_context(), mlp())
    loop = engine.accumulate(X, 3)

    def take():
        for x in loop:
            return x
        return None

    engine.backward(engine(take()).sum())
    engine.step()
    with pytest.warns(UserWarning, match=r"Take single batches with next\(\)"):
        take()


@pytest.mark.parametrize("how", ["in place", "after a pass of its own"])
def test_zeroing_that_cannot_be_ignored_is_refused(how):
    model = mlp()
    engine = prepared(fake_context(), model)
    with pytest.raises(UsageError, match="would drop part of the window"):
        for x in engine.accumulate(X, 3):
            engine.backward(engine(x).sum())
            engine.step()
            if how == "in place":
                torch._foreach_zero_([parameter.grad for parameter in model.parameters()])
            else:
                model(x).sum().backward()
                model.zero_grad()
    assert engine.updates == 0


@pytest.mark.parametrize("clips", [True, False])
def test_clipping_each_batch_gives_a_warning_and_a_further_pass_does_not(clips):
    model = mlp()
    with fake_context(world_size=2) as ctx, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = prepared(ctx, model)
        loop = engine.accumulate(X, 3)
        engine.backward(engine(next(loop)).sum())
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        else:
            model(X[0]).sum().backward()
        engine.step()
    assert ["clip_norm=" in str(each.message) for each in caught] == [True] * clips


def test_a_step_may_be_made_under_inference_mode():
    def rank(ctx):
        engine = prepared(ctx, mlp())
        for x in X[:, ctx.rank]:
            engine.backward(engine(x).square().mean())
            with torch.inference_mode():
                engine.step()
        return engine.full_state_dict()

    close(on_two(rank, "ddp"), trained_plainly(X))


# ZeRO and other libraries' habits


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


# Models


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


# Precision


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


# Divergence


def test_ranks_that_drift_apart_are_warned_once_by_the_engine_or_by_a_save(tmp_path):
    def rank(ctx):
        engine, plain = prepared(ctx, mlp()), mlp()
        for step in range(9):
            engine.backward(engine(X[0, 0]).square().mean())
            engine.step()
            if (ctx.rank, step) == (2, 2):
                engine.module[2].bias.data[0] += 1e-6
                plain[0].weight.data[0, 0] += 1e-6
        ctx.checkpoints(tmp_path, {"engine": engine, "plain": plain}).save(9)

    with pytest.warns(DivergenceWarning) as warned:
        simulate(rank, 3)
    texts = sorted(str(each.message).partition(", so")[0] for each in warned)
    assert len(texts) == 6 and texts[0].startswith("after update 4, ")
    assert texts[0].endswith("differs between ranks 0-1 and rank 2")
    assert (
        texts[3]
        == "at the save of 'plain' in step 9, 0.weight differs between ranks 0-1 and rank 2"
    )
