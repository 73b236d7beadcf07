import copy
import functools

import pytest
import torch
from torch import nn

from distctx import UsageError
from distctx.testing import fake_context, simulate
from tests import jobs, training


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_any_world_size_reaches_the_weights_of_one_process(size):
    expected, _ = training.in_one_process("SGD", None, 1)
    results = jobs.run(lambda c: training.with_an_engine(c, "SGD", None, 1).full_state_dict(), size)
    close(results[0], expected, 1e-6)
    assert results[1:] == [None] * (size - 1)


SETTINGS = [("SGD", None, 3), ("SGD", 0.2, 3), ("AdamW", 0.2, 2)]


@pytest.mark.parametrize("kind", training.KINDS)
def test_backends_agree_with_one_process(kind):
    def rank(ctx):
        engines = [training.with_an_engine(ctx, *setting) for setting in SETTINGS]
        narrow = training.with_an_engine(ctx, *SETTINGS[0], precision="bf16")
        assert narrow(torch.ones(1, 5)).dtype == torch.bfloat16
        return [(e.full_state_dict(), e.grad_norm, e.updates) for e in (*engines, narrow)]

    *results, narrow = jobs.run(rank, 2, backend=training.backend(kind))[0]
    for setting, (weights, norm, updates) in zip(SETTINGS, results, strict=True):
        expected, expected_norm = training.in_one_process(*setting)
        close(weights, expected)
        assert norm == pytest.approx(expected_norm, rel=1e-4) and updates == -(-7 // setting[2])
        training.net().load_state_dict(weights, strict=True)
        assert weights["3.weight"] is weights["5.weight"]
    close(narrow[0], results[0][0], 5e-3)


@pytest.mark.parametrize("kind", training.KINDS)
def test_evaluation_buffers_broken_windows_and_the_model_afterwards(kind):
    def main():
        model, batch = training.net(0.0, norm=True), training.data(8)

        def rank(ctx):
            engine = ctx.prepare(model, training.optimizer_for(model))
            for _ in engine.accumulate(range(9), 3):  # a window that is never finished
                engine.backward(training.loss_of(engine, batch * 100))
                assert not engine.step()
                break
            engine.backward(training.loss_of(engine, batch + ctx.rank))
            assert engine.step()
            with engine.evaluating() as plain:
                assert not plain.training and not torch.is_grad_enabled()
                for _ in range(3 * ctx.rank):
                    engine(batch[:, :5])
                output = plain(batch[:, :5])
            assert model.training
            ctx.assert_same(output)
            return output, engine.grad_norm

        output, norm = jobs.in_block(rank, backend=training.backend(kind))()
        close(copy.deepcopy(model).eval()(batch[:, :5]).detach(), output, 0)
        jobs.in_block(rank, backend=training.backend(kind))()  # the same model, a second block
        return norm

    assert all(norm < 50 for norm in jobs.values(jobs.outcomes_of(main, 2)))


@pytest.mark.ranks(2)
def test_accumulating_sends_no_gradients_between_boundaries(dist_ctx):
    model = nn.Linear(5, 3)
    engine = dist_ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    traffic = []
    for batch in engine.accumulate(training.data(10).split(2), 3):
        loss, before = training.loss_of(engine, batch), dist_ctx.process_group.started
        engine.backward(loss)
        traffic.append((dist_ctx.process_group.started - before, engine.step()))
    # After its first all-reduce, DDP agrees on the order of its buckets in two broadcasts.
    assert traffic == [(0, False), (0, False), (3, True), (0, False), (1, True)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "half"}, "precision='half'"),
        ({"clip_norm": 0}, "clip_norm=0"),
        ({"config": {}}, "DeepSpeed's"),
        ({"optimizer": "sgd"}, "not a torch optimizer"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not the model's"),
    ],
)
def test_bad_arguments_are_named(options, words):
    model = nn.Linear(1, 1)
    with pytest.raises(UsageError, match=words):
        fake_context().prepare(
            model, **{"optimizer": torch.optim.SGD(model.parameters()), **options}
        )


def test_seeded_dropout_gives_the_same_bits_simulated_and_real(tmp_path):
    rank = functools.partial(training.resumable, folder=tmp_path)
    real = jobs.run(rank, 3)[0][0]
    for _ in range(3):
        close(simulate(rank, 3)[0][0], real, 0)


@pytest.mark.ranks(2)
def test_the_leader_alone_may_copy_a_wrapped_model_but_not_train_it(dist_ctx):
    model = dist_ctx.wrap_ddp(nn.Linear(2, 2))
    if dist_ctx.is_leader:
        averaged = torch.optim.swa_utils.AveragedModel(model)
        averaged.update_parameters(model)
        assert torch.equal(dist_ctx.unwrap(averaged.module).weight, model.module.weight)
        with pytest.raises(UsageError, match=r"backward\(\) through a wrapped model"):
            dist_ctx.leader_only(lambda: model(torch.ones(2)).sum().backward())()


@pytest.mark.ranks(2)
def test_a_copy_of_a_wrapped_model_trains_by_itself(dist_ctx):
    model = dist_ctx.wrap_ddp(nn.Linear(1, 1))
    twin = copy.deepcopy(model)
    for _ in range(2):
        twin(torch.full((1,), float(dist_ctx.rank))).backward()
    assert twin.module.weight.grad.item() == 1 and model.module.weight.grad is None


def test_to_device_keeps_containers():
    from transformers import BatchEncoding

    from distctx.training.model.wrappers import to_device
    from tests.contract import Pair

    encoded = BatchEncoding({"ids": torch.ones(1)})
    packed = nn.utils.rnn.pack_sequence([torch.ones(2)])
    moved = to_device({"p": Pair(encoded, "text"), "s": [packed]}, torch.device("meta"))
    assert type(moved["p"].left) is BatchEncoding and moved["p"].right == "text"
    assert moved["p"].left["ids"].is_meta and encoded["ids"].is_cpu
    assert moved["s"][0].data.is_meta and moved["s"][0].batch_sizes.is_cpu


def test_a_step_with_no_backward_pass_is_not_silent():
    model = nn.Linear(1, 1)
    engine = fake_context().prepare(model, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="had no backward pass"):
        assert not engine.step()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("run", [simulate, jobs.run])
def test_sync_batch_norm_on_the_cpu_is_batch_norm_over_all_ranks(run, size):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 50, 2), nn.BatchNorm2d(50)), torch.randn(7, 1, 3, 3)

    def rank(ctx):
        model, images = make()
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        wrapped = ctx.wrap_ddp(model)
        (wrapped(images[ctx.rank :: size]).sigmoid().sum() * size).backward()
        evaluated = copy.deepcopy(model).eval()(images).detach()
        return [p.grad for p in model.parameters()], model.state_dict(), evaluated

    model, images = make()
    model(images).sigmoid().sum().backward()
    expected = [p.grad for p in model.parameters()], model.state_dict(), model.eval()(images)
    close(run(rank, size), [expected] * size, 1e-4)


@pytest.mark.parametrize("as_function", [False, True])
def test_a_scheduler_that_needs_a_metric_is_refused(as_function):
    model = torch.nn.Linear(1, 1)
    optimizer, kind = (
        torch.optim.SGD(model.parameters()),
        torch.optim.lr_scheduler.ReduceLROnPlateau,
    )
    scheduler = (lambda each: kind(each)) if as_function else kind(optimizer)
    with pytest.raises(UsageError, match="needs a metric"):
        fake_context().prepare(model, optimizer, scheduler=scheduler)


def test_evaluating_gives_each_module_its_mode_back_through_its_own_train():
    class Merging(torch.nn.Linear):
        """As a LoRA layer that folds its adapter into its weights in eval mode."""

        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    def rank(ctx):
        model = torch.nn.Sequential(
            Merging(1, 1), torch.nn.Sequential(Merging(1, 1), Merging(1, 1))
        )
        model[1].eval()[1].train()
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
        layers = [model[0], *model[1]]
        with engine.evaluating():
            assert all(layer.is_merged for layer in layers)
        return [m.training for m in model.modules()], [layer.is_merged for layer in layers]

    assert simulate(rank, 1) == [([True, True, False, False, True], [False, True, False])]
