"""No rank holds the whole model: not as it comes in, in a half-precision step, or at the exit."""

import copy
import pickle
import resource

import psutil
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import distctx
from distctx import UsageError
from distctx._adapters import dispatch
from tests import jobs, training

SHARDING = [3, *training.FSDP]
WIDTH = 24


@pytest.mark.parametrize("kind", ["ddp", 1, *SHARDING])
def test_all_start_from_the_leaders_weights_in_the_wanted_dtype(kind):
    def rank(ctx):
        torch.manual_seed(ctx.rank)
        model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 1)).bfloat16()
        model[2].float()
        given = [parameter.data for parameter in model.parameters()]
        before, plain = copy.deepcopy(given), ctx.broadcast(copy.deepcopy(model)).float()
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), 0.1), dtype=torch.float32)
        engine.backward(engine(torch.ones(3)).sum())
        engine.step()
        plain(torch.ones(3)).sum().backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        torch.testing.assert_close(dict(engine.full_weights()), plain.state_dict())
        return all(map(torch.equal, given, before))

    assert all(jobs.run(rank, 2, backend=training.backend(kind))) or kind not in SHARDING


class Addmm(nn.Linear):
    """As GPT-2's layers are."""

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Deep(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        torch.manual_seed(0)
        self.recomputes, self.embedding = recomputes, nn.Embedding(5, WIDTH)
        layers = (
            (Addmm(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.LayerNorm(WIDTH)) for _ in range(8)
        )
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)
        for block in self.blocks[4:]:
            block[0].requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + 0.1 * (
                checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
            )
        return x


@pytest.mark.quick
@pytest.mark.parametrize("kind", SHARDING)
def test_a_bf16_step_keeps_no_casts_of_weights_and_learns_as_autocast_does(kind):
    def rank(ctx):
        casts, tokens = [], torch.arange(5)

        def note_casts(operator, args, kwargs):
            result = operator(*args, **kwargs)
            if operator is torch.ops.aten._to_copy.default and result.shape == (WIDTH, WIDTH):
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

        for recomputes in (False, True):
            model, plain = Deep(recomputes), Deep(recomputes)
            engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), 1), precision="bf16")
            with dispatch.intercepting(note_casts):
                output = engine(tokens)
            assert output.dtype == torch.float32 and all(each.expired() for each in casts)
            engine.backward(output.square().mean())
            engine.step()
            with torch.autocast("cpu"):
                loss = plain(tokens).square().mean()
            loss.backward()
            torch.optim.SGD(plain.parameters(), 1).step()
            ours = dict(engine.full_weights())
            for name, parameter in plain.named_parameters():
                torch.testing.assert_close(ours[name], parameter.detach(), rtol=0, atol=2e-3)
            assert model(tokens).isfinite().all()  # with no autocast

    jobs.run(rank, 2, backend=training.backend(kind))


@pytest.mark.parametrize("kind", training.FSDP)
@pytest.mark.parametrize(("base", "precision"), [(torch.float16, "bf16"), (torch.bfloat16, "fp16")])
def test_a_frozen_base_of_the_other_half_precision_is_left_bit_for_bit(kind, base, precision):
    def rank(ctx):
        layers = [nn.Linear(4, 4).to(base).requires_grad_(False) for _ in range(2)]
        model = nn.Sequential(nn.Sequential(*layers), nn.Linear(4, 1))
        before = ctx.broadcast(copy.deepcopy(model[0].state_dict()))
        engine = ctx.prepare(model, torch.optim.SGD(model[1].parameters()), precision=precision)
        for _ in range(2):
            engine.backward(engine(torch.ones(2, 4)).float().mean())
            engine.step()
        with engine.evaluating():
            torch.testing.assert_close(model[0].state_dict(), before, rtol=0, atol=0)

    jobs.run(rank, 2, backend=kind)


@pytest.mark.parametrize("trained", [16, 1])
def test_zero_3_holds_a_few_blocks_also_once_it_has_learnt_to_prefetch(trained):
    def rank(ctx):
        layers = ((nn.Linear(1024, 1024, bias=False), nn.Tanh()) for _ in range(16))
        model = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        model[trained:].requires_grad_(False)
        engine = ctx.prepare(model, torch.optim.SGD(model[:trained].parameters()))
        gathered = []

        def count(*_):
            gathered.append(sum(p.ds_status.name != "NOT_AVAILABLE" for p in model.parameters()))

        for block in model:
            block.register_forward_hook(count)
        for _ in range(4):
            engine.backward(engine(torch.ones(1024)).sum())
            engine.step()
        return max(gathered)

    assert max(jobs.run(rank, 2, backend=distctx.DeepSpeedBackend(zero=3))) <= 3


def test_zero_3_still_notices_a_saved_tensor_that_was_overwritten():
    def rank(ctx):
        model = nn.Sequential(Addmm(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True))
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()), precision="bf16")
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            engine.backward(engine(torch.ones(1, 2)).float().sum())

    jobs.run(rank, 1, backend=training.backend(3))


@pytest.mark.parametrize("kind", SHARDING)
def test_a_model_that_may_not_fit_stays_sharded_and_says_what_to_do(kind):
    def main():
        def prepare(ctx, width):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))
            return model, ctx.prepare(model, torch.optim.SGD(model.parameters()))

        with distctx.DistributedContext.auto(backend=training.backend(kind)) as ctx:
            small, _ = prepare(ctx, 2)
            large, _ = prepare(ctx, 1024)
            assert "stays sharded" not in jobs.my_output()
            room = psutil.Process().memory_info().data + 100 * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (room, resource.RLIM_INFINITY))
        for use in (large.state_dict, lambda: large(torch.ones(1024))):
            with pytest.raises(UsageError, match=r"engine\.export\(folder\) inside the block"):
                use()
        return small(torch.ones(2)).shape, "stays sharded" in jobs.my_output()

    assert jobs.values(jobs.outcomes_of(main, 2)) == [((2,), True), ((2,), False)]


@pytest.mark.parametrize("kind", SHARDING)
def test_prepare_says_so_if_there_is_no_room_from_the_start(kind):
    def rank(ctx):
        distctx._internal.memory.available = lambda: 100
        model = training.net()
        ctx.prepare(model, training.optimizer_for(model))
        return "stays sharded" in jobs.my_output()

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [True, False]


def test_a_model_from_meta_that_was_never_called_keeps_no_hook_after_the_block():
    values = nn.Linear(2, 2).state_dict()

    def rank(ctx):
        model = nn.Linear(2, 2, device="meta")
        ctx.prepare(model, torch.optim.SGD(model.parameters())).load_full_state_dict(values)
        return model

    def main():
        model = jobs.in_block(rank)()
        assert not model._forward_pre_hooks
        return pickle.loads(pickle.dumps(model)).state_dict()

    torch.testing.assert_close(jobs.values(jobs.outcomes_of(main, 2)), [values] * 2)


@pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")
def test_a_function_under_spawn_can_return_its_fsdp_model():
    def train(ctx):
        model = nn.Linear(4, 1)
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()
        return model

    first, second = jobs.alone(lambda: distctx.spawn(train, 2, backend="fsdp", device="cpu"))
    assert first.weight.shape == (1, 4) and torch.equal(first.weight, second.weight)
