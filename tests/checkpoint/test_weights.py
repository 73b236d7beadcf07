"""Getting a model out: `read_weights`, `distctx export` and `distctx checkpoints`."""

import json
import random
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distctx import CheckpointError, cli, read_weights
from distctx.testing import fake_context
from distctx.training.state.deferred import Deferred
from tests import jobs, training
from tests.checkpoint.test_directory import FIXTURES, flip_a_bit, saved


def big_engine(ctx):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 3)
    )
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    engine.backward(training.loss_of(engine, training.data(4)))
    engine.step()
    return engine


@pytest.mark.parametrize("kind", ["ddp", 3, *training.FSDP])
def test_the_weights_come_whole_and_the_optimizer_stays_unread(kind, tmp_path):
    def rank(ctx):
        engine = big_engine(ctx)
        ctx.checkpoints(tmp_path, {"engine": engine, "progress": {}}).save(1)
        return engine.full_state_dict()

    def read():
        read_weights(FIXTURES / "format-1" / "sharded")  # so that all is imported
        before = jobs.bytes_read()
        return read_weights(tmp_path), jobs.bytes_read() - before

    expected = jobs.run(rank, 2, backend=training.backend(kind))[0]
    weights, count = jobs.alone(read)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert count < 1.3 * sum(each.nbytes for each in expected.values())


def test_the_first_releases_checkpoints_give_equal_weights():
    folders = (FIXTURES / "format-1" / name for name in ("replicated", "sharded/step-00000002"))
    replicated, sharded = map(read_weights, folders)
    torch.testing.assert_close(replicated, sharded, rtol=0, atol=1e-5)
    assert replicated["3.weight"] is replicated["5.weight"]


def test_a_damaged_weight_falls_back_and_a_wrong_name_lists_the_models(tmp_path, caplog):
    models = {"student": nn.Linear(300, 300), "teacher": nn.Linear(1, 1)}
    checkpoints = fake_context().checkpoints(tmp_path, models)
    checkpoints.save(1), checkpoints.save(2)
    flip_a_bit(tmp_path / "step-00000002" / "state.pt")
    torch.testing.assert_close(read_weights(tmp_path, "student"), models["student"].state_dict())
    assert "step-00000002 is damaged" in caplog.text
    for arguments, words in [
        ((tmp_path,), r"no name was given.*\['student', 'teacher'\]"),
        ((tmp_path, "model"), "'model' is not a model"),
        ((tmp_path / "elsewhere",), "there is no checkpoint"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            read_weights(*arguments)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_exported_hugging_face_model_loads_with_its_tied_weights(file, tmp_path):
    def main():
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
        ctx = fake_context()
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
        ctx.checkpoints(tmp_path / "run", {"engine": engine}).save(3, pin="best")
        model.config.save_pretrained(tmp_path / "out")
        words = ["export", str(tmp_path / "run"), str(tmp_path / "out" / file), "--step", "best"]
        assert cli.main(words) == 0
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        return loaded.lm_head.weight is loaded.transformer.wte.weight

    assert jobs.alone(main, {"HF_HUB_OFFLINE": 1})


def test_the_listing_has_steps_sizes_pins_and_damage(tmp_path, capsys):
    checkpoints, _ = saved(tmp_path, [1])
    checkpoints.save(2, pin="best"), checkpoints.save(3, pin=True)
    assert cli.main(["checkpoints", str(tmp_path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["step"], row["pins"], row["whole"]) for row in rows] == [
        (1, [], True),
        (2, ["best"], True),
        (3, [], True),
    ]
    flip_a_bit(tmp_path / "step-00000001" / "state.pt")
    output = jobs.command(sys.executable, "-m", "distctx", "checkpoints", tmp_path, status=1)
    first, second, third = output.splitlines()[-3:]
    assert "damaged: state.pt" in first and "best" in second and "pinned" in third and "kB" in third


@pytest.mark.parametrize(
    ("words", "message"),
    [(["checkpoints", "nowhere"], "no checkpoint"), (["export", "run", "out.onnx"], "no format")],
)
def test_a_command_that_cannot_work_says_why(words, message, capsys):
    assert cli.main(words) == 1 and message in capsys.readouterr().err


def test_a_shared_channels_last_block_is_exported_under_each_name(tmp_path):
    shared = nn.Sequential(nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3))
    model = nn.Sequential(shared, shared).to(memory_format=torch.channels_last)
    fake_context().checkpoints(tmp_path, {"model": model}).save(1)
    out = tmp_path / "model.safetensors"
    assert cli.main(["export", str(tmp_path), str(out)]) == 0
    torch.testing.assert_close(load_file(out), model.state_dict(), rtol=0, atol=0)


def test_any_damage_to_a_shard_gives_the_right_weights_or_the_step_before(tmp_path, caplog):
    class Sharded(nn.Linear):
        def state_dict(self):
            return {k: Deferred(v.shape, v.dtype, v.clone) for k, v in super().state_dict().items()}

    model = Sharded(2, 2)
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model})
    checkpoints.save(1), checkpoints.save(2)
    rng, expected = random.Random(0), nn.Linear.state_dict(model)
    for path in (tmp_path / "step-00000002" / name for name in ("state.pt", "shards/__0_0.distcp")):
        whole = path.read_bytes()
        for _ in range(200):
            data = bytearray(whole)
            data[-rng.randrange(1, 1500)] ^= 1 << rng.randrange(8)  # near the archive's index
            path.write_bytes(data)
            torch.testing.assert_close(read_weights(tmp_path), expected, rtol=0, atol=0)
        path.write_bytes(whole)
    assert "step-00000002 is damaged" in caplog.text
