"""The facts about DeepSpeed's private parts that the training tests would not isolate."""

import pytest
import torch

from distctx.backends.deepspeed import adapter, engine_adapter
from tests import jobs, training

pytestmark = pytest.mark.quick


def internals_of(model, stage):
    deepspeed = adapter.load(torch.device("cpu"))
    zero = {"stage": stage, **training.SMALL_BUCKETS, **training.NOTHING_CACHED}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    return engine_adapter.EngineInternals(
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], {}
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_ranks_pieces_make_up_each_trained_parameter_and_each_has_one_hook(stage):
    def rank(ctx):
        model = training.net()
        internals = internals_of(model, stage)
        pieces = internals.masters(ctx.rank)
        assert internals.take_gradient_hooks(model.parameters()).keys() == pieces.keys()
        own = [pieces[id(p)] for p in model.parameters() if p.requires_grad]
        return ctx.all_concat(tuple(piece.within(piece.buffer) for piece in own))

    expected = tuple(p.detach().flatten() for p in training.net().parameters() if p.requires_grad)
    torch.testing.assert_close(jobs.run(rank, 3, backend="deepspeed")[0], expected, rtol=0, atol=0)


def test_all_that_zero_3_leaves_on_modules_is_known():
    def contents(model):
        return [
            (
                sorted(vars(each)),
                type(each._parameters),
                each._forward_hooks,
                each._forward_pre_hooks,
            )
            for each in model.modules()
        ]

    def rank(ctx):
        model = training.net()
        internals = internals_of(model, 3)
        internals.backward(training.loss_of(model, training.data(2)), True)
        internals.step()
        assert all(map(adapter.is_released, model.parameters()))
        for handle in engine_adapter.module_hooks(internals.engine):
            handle.remove()
        for module in model.modules():
            adapter.take_module_attributes(module)
        return contents(model) == contents(training.net())

    assert jobs.run(rank, 2, backend="deepspeed") == [True, True]
