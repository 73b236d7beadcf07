"""Exports are read back by the model's own library, and one that would lack weights is an error."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from distctx import CheckpointError, cli
from distctx.testing import fake_context
from tests import jobs, libraries, training
from tests.export import models
from tests.export.test_export import prepared
from tests.libraries import parts

pytestmark = libraries.needs_recent_torch


def on_two(rank, kind):
    return libraries.each(lambda: jobs.in_block(rank, backend=training.backend(kind))(), 2)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 3])
def test_a_diffusers_folder_gets_the_new_weights_in_place_of_the_old(kind, tmp_path):
    def rank(ctx):
        build = parts.MODELS["UNet"].build
        kind_of_model = type(build())
        for before, after in (("10GB", "100kB"), ("100kB", "10GB")):
            ctx.from_leader(build().save_pretrained, tmp_path, max_shard_size=before)
            engine = prepared(ctx, build())
            engine.export(tmp_path, max_shard_size=after)
            loaded = kind_of_model.from_pretrained(tmp_path).state_dict()
            torch.testing.assert_close(dict(loaded), dict(engine.full_weights()), rtol=0, atol=0)
            assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (after == "100kB")
            ctx.barrier()

    on_two(rank, kind)
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "UNet2DModel"


class WithAHead(nn.Module):
    """Saves its body by transformers' method, and its head in a form of its own."""

    def __init__(self):
        super().__init__()
        self.body, self.head = models.build("llama"), nn.Linear(32, 1)

    def forward(self, tokens):
        return self.head(self.body(tokens).logits)

    def save_pretrained(self, folder):
        self.body.save_pretrained(folder)
        torch.save(self.state_dict()["head.weight"].t(), Path(folder, "head.pt"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 3])
def test_a_save_pretrained_that_computes_with_the_weights_gets_them(kind, tmp_path):
    def rank(ctx):
        plain = WithAHead()
        prepared(ctx, WithAHead()).export(tmp_path)
        loaded = type(plain.body).from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), plain.body.state_dict(), rtol=0, atol=0)
        assert torch.equal(torch.load(tmp_path / "head.pt"), plain.head.weight.t())

    on_two(rank, kind)


def test_an_export_that_would_lack_a_trained_weight_leaves_the_earlier_one(tmp_path):
    def main():
        model = models.build("peft")
        prepared(fake_context(), model).export(tmp_path)
        before = (tmp_path / "adapter_model.safetensors").read_bytes()
        model.get_base_model().model.norm.requires_grad_(True)
        for parameter in model.parameters():
            parameter.data += 1
        with pytest.raises(CheckpointError, match=r"norm\.weight is trained.*modules_to_save"):
            prepared(fake_context(), model).export(tmp_path)
        assert (tmp_path / "adapter_model.safetensors").read_bytes() == before
        assert not list(tmp_path.glob(".distctx*"))

    libraries.each(main, 1)


def test_an_export_whose_conversion_drops_a_tensor_is_an_error(tmp_path, mocker):
    """The fault is put where any library's renaming of tensors would be."""
    from distctx.export import folder

    mocker.patch.object(folder, "without_ties", lambda tensors: dict(list(tensors.items())[1:]))
    with pytest.raises(CheckpointError, match="weight is trained"):
        prepared(fake_context(), nn.Linear(2, 2)).export(tmp_path)
    assert not list(tmp_path.iterdir())


class SavesOnlyItsWeight(nn.Linear):
    def save_pretrained(self, folder):
        save_file({"weight": self.state_dict()["weight"]}, Path(folder, "own.safetensors"))


def test_a_save_pretrained_that_drops_a_trained_weight_is_an_error(tmp_path):
    model = SavesOnlyItsWeight(2, 2)
    with pytest.raises(CheckpointError, match="bias is trained"):
        prepared(fake_context(), model).export(tmp_path)
    model.bias.requires_grad_(False)
    prepared(fake_context(), model).export(tmp_path)
    assert torch.equal(load_file(tmp_path / "own.safetensors")["weight"], model.weight)


def test_a_cast_leaves_alone_what_the_library_keeps_in_fp32(tmp_path):
    def dtypes_in(file, part):
        tensors = load_file(file)
        return [{t.dtype for n, t in tensors.items() if (part in n) == is_in} for is_in in (1, 0)]

    def main():
        import transformers

        sizes = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
        sizes.update(moe_intermediate_size=8, first_k_dense_replace=0, **models.SIZES)
        routed = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes))
        for model, part, dtype, word in (
            (routed, ".gate.", torch.bfloat16, "bf16"),
            (parts.MODELS["T5"].build(), ".wo.", torch.float16, "fp16"),
        ):
            ctx, folder = fake_context(), tmp_path / word
            engine = prepared(ctx, model)
            engine.export(folder, dtype=dtype)
            ctx.checkpoints(folder / "run", {"engine": engine}).save(1)
            words = ["export", f"{folder}/run", f"{folder}/other.safetensors", "--dtype", word]
            assert cli.main(words) == 0
            for name in ("model.safetensors", "other.safetensors"):
                assert dtypes_in(folder / name, part) == [{torch.float32}, {dtype}]
            assert type(model).from_pretrained(folder).dtype == dtype

    libraries.each(main, 1)


def test_a_cast_that_would_overflow_is_an_error(tmp_path, capsys):
    ctx, model = fake_context(), nn.Linear(2, 2)
    model.bias.data[1] = 1e5
    with pytest.raises(CheckpointError, match="bias has the value 100000"):
        prepared(ctx, model).export(tmp_path / "export", dtype=torch.float16)
    ctx.checkpoints(tmp_path / "run", {"model": model}).save(1)
    assert cli.main(["export", f"{tmp_path}/run", f"{tmp_path}/a.pt", "--dtype", "fp16"]) == 1
    assert "too large" in capsys.readouterr().err


def test_the_command_writes_no_folder_that_the_models_library_would_not_load(tmp_path):
    def main():
        for name, model in (("peft", models.build("peft")), ("unet", parts.MODELS["UNet"].build())):
            ctx, run, folder = fake_context(), tmp_path / f"{name}-run", tmp_path / name
            engine = prepared(ctx, model)
            ctx.checkpoints(run, {"engine": engine}).save(1)
            engine.export(folder)
            before = sorted(folder.iterdir())
            assert cli.main(["export", str(run), str(folder)]) == 1
            assert sorted(folder.iterdir()) == before
            assert cli.main(["export", str(run), f"{folder}.safetensors"]) == 0
            model.load_state_dict(load_file(f"{folder}.safetensors"))
        return jobs.my_output().count("call engine.export")

    assert libraries.each(main, 1) == [2]


def test_a_fake_follower_exports_nothing(tmp_path):
    for rank in (3, 0):
        prepared(fake_context(rank=rank, world_size=4), nn.Linear(2, 2)).export(tmp_path)
        assert (tmp_path / "model.safetensors").exists() == (rank == 0)
