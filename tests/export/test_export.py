"""`engine.export`, `engine.full_weights` and `distctx export` to a folder."""

import json
import resource
import secrets
import signal

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from distctx import CheckpointError, UsageError, cli
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import fake_context
from tests import jobs, s3, training
from tests.export import models

pytestmark = pytest.mark.usefixtures("with_libraries")

KINDS = ["ddp", 3, *training.FSDP]


def contents(folder):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    configs = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    return tensors, configs


def prepared(ctx, model):
    return ctx.prepare(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad]))


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_the_folder_is_what_save_pretrained_writes(kind, tmp_path):
    def rank(ctx):
        for name in ("llama", "gpt2", "qwen", "mixtral", "peft", "add_adapter"):
            ours, theirs = tmp_path / name, tmp_path / f"{name}-by-itself"
            ctx.from_leader(models.build(name).save_pretrained, theirs)
            prepared(ctx, models.build(name)).export(ours, max_shard_size="10kB")
            (tensors, configs), expected = contents(ours), contents(theirs)
            torch.testing.assert_close(tensors, expected[0], rtol=0, atol=0)
            assert configs == expected[1] and configs
        from transformers import AutoModelForCausalLM

        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "mixtral").state_dict()
        torch.testing.assert_close(loaded, models.build("mixtral").state_dict(), rtol=0, atol=0)
        return len(list(tmp_path.glob("mixtral/model-*.safetensors")))

    assert jobs.run(rank, 2, models.OFFLINE, backend=training.backend(kind))[0] > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_raises_on_all_ranks_and_leaves_the_earlier_export_whole(kind, tmp_path):
    def rank(ctx):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 50_000))
        engine, before = prepared(ctx, model), {}
        before.update((name, tensor.clone()) for name, tensor in engine.full_weights())
        engine.export(tmp_path, max_shard_size=1000)
        with engine.editing():
            model[0].weight.add_(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        with pytest.raises(CheckpointError, match="File too large"):
            engine.export(tmp_path, max_shard_size=1000)
        torch.testing.assert_close(contents(tmp_path)[0], before, rtol=0, atol=0)
        return len(list(tmp_path.iterdir()))

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [4, 4]


def test_only_an_earlier_exports_weights_are_replaced(tmp_path):
    engine = prepared(fake_context(), training.net(norm=True))
    (tmp_path / "tokenizer.json").touch(), (tmp_path / "other.safetensors").touch()
    engine.export(tmp_path, max_shard_size=100)
    engine.export(tmp_path, dtype=torch.bfloat16)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["model.safetensors", "other.safetensors", "tokenizer.json"]
    stored = load_file(tmp_path / "model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16, torch.int64}
    load_model(training.net(norm=True), tmp_path / "model.safetensors")
    engine.export(tmp_path, max_shard_size=100)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("moves", range(2))
def test_an_export_that_is_cut_short_leaves_one_that_loads(moves, tmp_path, monkeypatch):
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    old, new = (transformers.GPT2Model(config) for _ in range(2))
    fake_context().prepare(old).export(tmp_path, max_shard_size=600)
    engine, move, indexes = fake_context().prepare(new), LocalStorage.move, []
    names = sorted(tmp_path.iterdir())

    def failing(storage, name, target):
        indexes.extend([target] * target.endswith("index.json"))
        return move(storage, name, target) if len(indexes) <= moves else pytest.fail("cut short")

    monkeypatch.setattr(LocalStorage, "move", failing)
    with pytest.raises(pytest.fail.Exception):
        engine.export(tmp_path, max_shard_size=600)
    loaded = transformers.GPT2Model.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(loaded, (old, new)[moves].state_dict())
    monkeypatch.undo()
    engine.export(tmp_path, max_shard_size=600)
    assert sorted(tmp_path.iterdir()) == names


def test_an_adapter_that_is_exported_beside_its_base_leaves_that_whole(tmp_path):
    def main():
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        models.build("llama").save_pretrained(tmp_path)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path), LoraConfig())
        prepared(fake_context(), model).export(tmp_path)
        with pytest.raises(CheckpointError, match="would take for this adapter's base"):
            prepared(fake_context(), models.build("peft")).export(tmp_path)

    jobs.alone(main, models.OFFLINE)
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {"model", "adapter_model"}


def test_an_export_goes_to_a_url(tmp_path):
    def main():
        import s3fs

        engine = prepared(fake_context(), nn.Linear(9, 9))
        for size in (10**6, 100):
            engine.export(f"{bucket}/tuned", max_shard_size=size)
        s3fs.S3FileSystem().get(f"{bucket}/tuned/", f"{tmp_path}/", recursive=True)
        torch.testing.assert_close(contents(tmp_path)[0], dict(engine.full_weights()))

    with s3.server() as server:
        bucket = server.make_bucket(f"bucket-{secrets.token_hex(4)}")
        jobs.alone(main, server.environment)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_command_writes_the_same_folder(tmp_path, capsys):
    engine = prepared(ctx := fake_context(), training.net())
    ctx.checkpoints(tmp_path / "run", {"engine": engine}).save(1)
    engine.export(tmp_path / "ours", dtype=torch.bfloat16, max_shard_size="100B")
    words = ["export", f"{tmp_path}/run", f"{tmp_path}/out/", "--dtype", "bf16"]
    assert cli.main([*words, "--max-shard-size", "100B"]) == 0 and not capsys.readouterr().err
    ours, out = (
        {p.name: p.read_bytes() for p in (tmp_path / f).iterdir()} for f in ("ours", "out")
    )
    assert ours == out and len(out) > 2


def test_bad_arguments_are_named(tmp_path):
    engine = prepared(fake_context(), nn.Linear(1, 1))
    with pytest.raises(UsageError, match="'large' is not a valid size"):
        engine.export(tmp_path, max_shard_size="large")
    with pytest.raises(UsageError, match="dtype='bf16' is not a floating-point dtype"):
        engine.export(tmp_path, dtype="bf16")
