"""What the end of the block leaves of a model and its optimizer on a GPU."""

import gc
import io
import pickle

import pytest
import torch
from torch import nn

from distctx import UsageError
from tests import jobs
from tests.gpu import models
from tests.gpu.models import CLIP, OddNet, adamw, backend, close, train, under


def traces(model, optimizer):
    """All that could differ from a model and an optimizer that no library has touched."""
    found = {("optimizer", name) for name in vars(optimizer)}
    for path, module in model.named_modules():
        found.add((path, type(module), type(module._parameters)))
        for name, value in vars(module).items():
            found.add((path, name, len(value) if "hooks" in name and value else 0))
    for path, p in model.named_parameters(remove_duplicate=False):
        hooks = (len(p._backward_hooks or ()), len(p._post_accumulate_grad_hooks or ()))
        found.add((path, type(p), p.requires_grad, p.grad is None, hooks))
        found.update((path, name) for name in vars(p))
    return found


@under(models.EVERY)
def test_afterwards_they_are_plain_and_pickle_and_train_on(card, kind):
    def main():
        model = OddNet(width=32)
        optimizer = adamw(model, fused=True)
        models.train_plainly(model, optimizer, [9])
        before = traces(model, optimizer)
        with card.open(backend(kind)) as ctx:
            engine = ctx.prepare(model, optimizer, clip_norm=CLIP)
            train(ctx, engine, 2)
            with engine.evaluating():
                model(ctx.to_device(models.batch(9)))
        changes = traces(model, optimizer) ^ before
        assert not changes, sorted(map(str, changes))
        assert "__reduce_ex__" not in vars(torch.distributed.tensor.DTensor)
        torch.save((model, optimizer), io.BytesIO())
        size = len(pickle.dumps(pickle.loads(pickle.dumps(model)).cpu().state_dict()))
        return model.scale.device.type, size, models.train_plainly(model, optimizer, [2])

    model = OddNet(width=32)
    expected = models.train_plainly(model, adamw(model), [9, 0, 1, 2])
    for device, size, weights in card.each(main):
        assert device == ("cpu" if kind in ("fsdp-offloaded", "zero3-offloaded") else card.name)
        assert size < 1.1 * len(pickle.dumps(model.state_dict()))
        close(weights, expected)


@under(["fsdp", "zero2", "zero3"])
def test_afterwards_the_card_holds_the_model_and_nothing_else(pretend_card, kind):
    def main():
        model = OddNet(width=64)
        with pretend_card.open(backend(kind)) as ctx:
            train(ctx, ctx.prepare(model, adamw(model), precision="bf16"), 2)
        gc.collect()
        return torch.card.memory_allocated() / sum(p.nbytes for p in model.parameters())

    assert all(1 <= copies < 1.05 for copies in pretend_card.each(main))


@under(["fsdp", "zero3", "zero2", "zero2-offloaded", "fsdp-offloaded", "zero3-offloaded"])
def test_a_job_that_has_filled_its_card_ends_well_and_says_what_is_left(pretend_card, kind):
    """With 1.2 models' worth of memory free, neither a model nor Adam's state is sure to fit."""

    def main():
        model = OddNet(width=32, depth=12)
        optimizer, size = adamw(model, fused=True), sum(p.nbytes for p in model.parameters())
        with pretend_card.open(backend(kind)) as ctx:
            engine = ctx.prepare(model, optimizer, clip_norm=CLIP)
            train(ctx, engine, 1)
            pretend_card.limit_memory(torch.card.memory_allocated() + int(1.2 * size))
        pretend_card.limit_memory(2**40)
        if kind in ("fsdp-offloaded", "zero3-offloaded"):  # which go to the host
            return models.train_plainly(model, optimizer, [1])
        if kind in ("fsdp", "zero3"):
            with pytest.raises(UsageError, match=r"engine\.export\(folder\) inside the block"):
                model.state_dict()
            assert ("stays sharded" in jobs.my_output()) is ctx.is_leader
            return None
        for use in (optimizer.step, optimizer.state_dict):
            with pytest.raises(UsageError, match="no room to gather it"):
                use()
        return models.on_cpu(model.state_dict())

    if weights := pretend_card.each(main)[0]:
        updates = 1 if kind.startswith("zero2") else 2
        close(weights, models.after_plain_training(OddNet(width=32, depth=12), updates), 2e-4)


@under(["fsdp", "zero3"])
def test_a_model_that_fits_comes_back_without_the_state_that_does_not(pretend_card, kind):
    def main():
        model = OddNet(width=32, depth=12)
        optimizer, size = adamw(model), sum(p.nbytes for p in model.parameters())
        with pretend_card.open(backend(kind)) as ctx:
            engine = ctx.prepare(model, optimizer, clip_norm=CLIP)
            train(ctx, engine, 1)
            pretend_card.limit_memory(torch.card.memory_allocated() + int(2.5 * size))
        with pytest.raises(UsageError, match="no room to gather it"):
            optimizer.step()
        return {p.device.type for p in model.parameters()}, models.on_cpu(model.state_dict())

    devices, weights = pretend_card.each(main)[0]
    assert devices == {"card"}
    close(weights, models.after_plain_training(OddNet(width=32, depth=12), 1), 2e-4)


@under(["fsdp", "zero3"])
def test_prepare_says_so_if_the_card_has_no_room_from_the_start(pretend_card, kind):
    def rank(ctx):
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))
        pretend_card.limit_memory(int(2.2 * sum(p.nbytes for p in model.parameters())))
        ctx.prepare(model, torch.optim.SGD(model.parameters()))
        return "stays sharded" in jobs.my_output()

    assert pretend_card.run(rank, backend=backend(kind)) == [True, False]
