"""State that is not plain floats, and the check that a restore has done its work."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distctx import CheckpointError, UsageError
from distctx.testing import fake_context
from tests import jobs, libraries, training
from tests.libraries import parts
from tests.training.small import X, mlp

pytestmark = libraries.needs_recent_torch


def step(engine, x):
    engine.backward(engine(x).float().square().mean())
    engine.step()


def quantized(seed=0, **options):
    torch.manual_seed(seed)
    return nn.Sequential(parts.in_four_bits(nn.Linear(128, 128), **options), nn.Linear(128, 8))


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 2, 3])
def test_weights_that_are_packed_into_floats_keep_their_bytes(kind, tmp_path):
    def rank(ctx):
        jobs.fail_on_our_warnings()
        for storage in (torch.float32, torch.bfloat16):
            model = quantized(quant_storage=storage)
            packed = model[0].weight.data.clone()
            assert packed.isnan().any()
            optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
            engine = ctx.prepare(model, optimizer, dtype=torch.float32, precision="bf16")
            checkpoints = ctx.checkpoints(tmp_path / str(storage), {"engine": engine})
            step(engine, torch.ones(2, 128))
            checkpoints.save(1)
            checkpoints.restore()
            engine.export(tmp_path / "export", dtype=torch.float16)
            exported = ctx.from_leader(load_file, tmp_path / "export" / "model.safetensors")
            for weights in (dict(engine.full_weights()), exported):
                assert torch.equal(weights["0.weight"].view(torch.uint8), packed.view(torch.uint8))
            assert exported["1.weight"].dtype == torch.float16

    libraries.each(lambda: jobs.in_block(rank, backend=training.backend(kind))(), 2)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 3])
def test_a_quantized_base_that_differs_by_rank_or_from_the_saved_one_is_refused(kind, tmp_path):
    def rank(ctx):
        def prepared(seed):
            model = quantized(seed)
            return ctx.prepare(model, torch.optim.SGD(model[1].parameters()))

        with pytest.raises(UsageError, match="quantized layer 0 differs between the ranks"):
            prepared(ctx.rank)
        ctx.checkpoints(tmp_path, {"engine": prepared(0)}).save(1)
        with pytest.raises(CheckpointError, match=r"0\.weight\.\w+"):
            ctx.checkpoints(tmp_path, {"engine": prepared(1)}).restore()

    libraries.each(lambda: jobs.in_block(rank, backend=training.backend(kind))(), 2)


def test_quantized_optimizer_state_in_shards_resumes_only_in_the_same_shards(tmp_path):
    def rank(ctx):
        model = nn.Linear(128, 128, bias=False)
        engine = ctx.prepare(model, parts.OPTIMIZERS["torchao 8-bit"](list(model.parameters())))
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
        if ctx.world_size == 2:
            step(engine, torch.ones(128))
            checkpoints.save(1)
            return
        with pytest.raises(CheckpointError, match="the number of ranks that saved it"):
            checkpoints.restore()

    libraries.run(rank, 2, backend="fsdp")
    libraries.run(rank, 1, backend="fsdp")


class Unknown(torch.Tensor):
    """A class that `torch.load` has not been told to trust."""

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        tensor.inner = inner
        return tensor

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        return cls(func(args[0].inner, *args[1:], **kwargs))


def test_weights_that_could_never_be_restored_are_refused_before_the_first_save(tmp_path):
    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(Unknown(torch.ones(2, 2)), requires_grad=False)
    with pytest.raises(CheckpointError, match=r"Unknown.*add_safe_globals"):
        fake_context().checkpoints(tmp_path, {"model": model})


class OwnPrecision(torch.optim.Optimizer):
    """Keeps integers and fp32 beside any parameter. torch's loading casts both to its dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(counts=torch.tensor([257, 1]), exact=torch.tensor([1.001]))


def test_optimizer_state_in_another_dtype_than_its_parameters_comes_back_as_it_was(tmp_path):
    def built():
        model = mlp().bfloat16()
        optimizer = OwnPrecision(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        return optimizer, fake_context().checkpoints(tmp_path, state)

    (saved, checkpoints), (restored, later) = built(), built()
    saved.step()
    checkpoints.save(1)
    later.restore()
    ours, expected = (each.state_dict()["state"] for each in (restored, saved))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


class ForgetsItsBias(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}bias"] = self.bias.detach().clone()
        super()._load_from_state_dict(state, prefix, *arguments)


class ForgetsItsExtraState(nn.Linear):
    def get_extra_state(self):
        return {"mean": self.weight.new_full([1], getattr(self, "mean", 0.0))}

    def set_extra_state(self, state):
        pass


class ForgetsItsMomentum(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict({**state, "state": {}})


class HalvesItsMomentum(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        for each in self.state.values():
            each["momentum_buffer"] = each["momentum_buffer"] / 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 3])
def test_tensors_inside_extra_state_come_back(kind, tmp_path):
    class Keeps(nn.Linear):
        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    def rank(ctx):
        for value in (1.0, 0.0):
            model = Keeps(2, 2)
            model.kept = {"means": [torch.full([3], value)]}
            engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            checkpoints.restore()
            checkpoints.save(1)
        return model.kept["means"][0].tolist()

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [[1.0] * 3] * 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_restore_that_has_not_taken_effect_is_an_error(kind, tmp_path):
    broken = {
        "bias does not have the value": (ForgetsItsBias, torch.optim.SGD),
        "_extra_state/mean does not have the value": (ForgetsItsExtraState, torch.optim.SGD),
        "ForgetsItsMomentum.* momentum_buffer of weight": (nn.Linear, ForgetsItsMomentum),
        "HalvesItsMomentum.* momentum_buffer of weight": (nn.Linear, HalvesItsMomentum),
    }

    def rank(ctx):
        for index, (message, (layer, optimizer)) in enumerate(broken.items()):
            first, second = (
                ctx.prepare(model, optimizer(model.parameters(), momentum=0.9))
                for model in (layer(3, 4), layer(3, 4))
            )
            step(first, X[0, 0])
            first.module.mean = 1.0
            ctx.checkpoints(tmp_path / str(index), {"engine": first}).save(1)
            with pytest.raises(CheckpointError, match=message):
                ctx.checkpoints(tmp_path / str(index), {"engine": second}).restore()

    jobs.run(rank, 2, backend=training.backend(kind))


class Normalized(torch.optim.Optimizer):
    """Divides each gradient of `least` values or more by its norm, and adds noise."""

    def __init__(self, parameters, least):
        super().__init__(parameters, {"lr": 0.1, "least": least})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                scale = p.grad.norm() if p.numel() >= group["least"] else 1
                p.add_(torch.randn_like(p) - group["lr"] * p.grad / scale)


def test_zero_refuses_a_noisy_optimizer_only_if_it_needs_some_tensor_of_this_model_whole():
    def rank(ctx):
        for least in (1, 100_000):
            model = nn.Linear(1000, 1000)
            with pytest.raises(UsageError, match="Normalized needs full parameters"):
                ctx.prepare(model, Normalized(model.parameters(), least))
        model = nn.Linear(100, 100)
        step(ctx.prepare(model, Normalized(model.parameters(), 100_000)), torch.ones(100))

    jobs.run(rank, 1, backend=training.backend(2))
