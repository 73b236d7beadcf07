import argparse
import json
import os
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from distctx import CheckpointError, CollectiveMismatch, UsageError
from distctx.checkpoint import index
from distctx.testing import fake_context, simulate
from tests import jobs, training
from tests.checkpoint import kills
from tests.contract import Colour

FIXTURES = Path(__file__).parent.parent / "fixtures"


def saved(folder, steps, keep=3, **more):
    state = {}
    checkpoints = fake_context().checkpoints(folder, {"state": state, **more}, keep=keep)
    for step in steps:
        state.update(step=step, weights=torch.full((999,), step))
        checkpoints.save(step)
    return checkpoints, state


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_pruning_keeps_the_newest_the_pinned_and_what_is_not_ours(tmp_path):
    (tmp_path / "step-00000000").mkdir()
    (tmp_path / "notes.txt").touch()
    checkpoints, _ = saved(tmp_path, [1], keep=2)
    (tmp_path / "step-00000001" / "plot.png").touch()
    checkpoints.save(2, pin=True)
    for step in (2, 3, 4, 5, 5):
        checkpoints.save(step)
    assert names(tmp_path / "step-00000001") == ["plot.png"]
    steps = ["00000000", "00000001", "00000002", "00000004", "00000005.1"]
    assert names(tmp_path) == ["notes.txt", *(f"step-{step}" for step in steps)]
    assert checkpoints.restore(2) == 2
    with pytest.raises(CheckpointError, match="no step 3"):
        checkpoints.restore(3)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": lambda folder: flip_a_bit(folder / "state.pt"),
    "cut short": lambda folder: os.truncate(folder / "state.pt", 100),
    "missing": lambda folder: (folder / "state.pt").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_never_a_start_from_zero(damage, tmp_path, caplog):
    checkpoints, state = saved(tmp_path, [1, 2])
    DAMAGE[damage](tmp_path / "step-00000002")
    assert checkpoints.restore() == 1 == state["step"] and "step-00000002 is damaged" in caplog.text
    DAMAGE[damage](tmp_path / "step-00000001")
    with pytest.raises(CheckpointError, match="no checkpoint is intact"):
        checkpoints.restore()


def test_a_newer_format_is_refused_and_kept(tmp_path):
    checkpoints, _ = saved(tmp_path, [1, 2], keep=2)
    path = tmp_path / "step-00000002" / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))
    with pytest.raises(CheckpointError, match=r"format 3.*Upgrade"):
        checkpoints.restore()
    saved(tmp_path, [3], keep=1)
    assert path.exists()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"model": nn.Linear(2, 3)}, r"weight is \[3, 2\] in the model, \[2, 2\] in the"),
        ({"model": nn.Linear(2, 2, bias=False)}, "bias is not in the model"),
        ({"model": {}}, "saved as model"),
        ({"other": {}}, "no 'other'"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_anything_changes(more, words, tmp_path):
    saved(tmp_path, [1], model=nn.Linear(2, 2))
    checkpoints, state = saved(tmp_path, [], **more)
    with pytest.raises(CheckpointError, match=words):
        checkpoints.restore()
    assert state == {}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["state", "per_rank"])
def test_save_refuses_what_restore_would(dist_ctx, where, tmp_path):
    values = {"args": argparse.Namespace(out=tmp_path), "best": np.float32(2), "seen": np.arange(2)}
    checkpoints = dist_ctx.checkpoints(tmp_path, **{"state": {}, where: {"values": values}})
    checkpoints.save(1)
    values["colour"] = Colour.RED
    with pytest.raises(CheckpointError, match="Colour"):
        checkpoints.save(2)
    values.clear()
    assert checkpoints.restore() == 1 and names(tmp_path) == ["step-00000001"]
    assert list(values) == ["args", "best", "seen"] and values["args"].out == tmp_path


def test_a_full_disk_raises_on_every_rank_and_the_previous_checkpoint_restores(tmp_path):
    def rank(ctx):
        state = {"weights": torch.ones(9)}
        checkpoints = ctx.checkpoints(tmp_path, {"state": state}, keep=1)
        checkpoints.save(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        state["weights"] = torch.ones(100_000)
        with pytest.raises(CheckpointError, match="File too large"):
            checkpoints.save(2)
        return checkpoints.restore(), len(state["weights"]), names(tmp_path)

    assert jobs.run(rank, 2) == [(1, 9, ["step-00000001"])] * 2


def test_kills_during_a_save_lose_nothing():
    assert kills.killing(None, 4)["lost"] == 0


def test_misuse_is_named(tmp_path):
    with pytest.raises(UsageError, match="'step' is int"):
        fake_context().checkpoints(tmp_path, {"step": 3})
    with pytest.raises(UsageError, match="keep=0"):
        fake_context().checkpoints(tmp_path, {}, keep=0)
    with pytest.raises(CollectiveMismatch, match=r"save\(1\)"):
        simulate(lambda ctx: ctx.checkpoints(tmp_path, {}).save(ctx.rank), 2)


def test_the_index_of_the_shards_cannot_run_code(tmp_path):
    with pytest.raises(CheckpointError, match="could run code"):
        index.load_format_1(pickle.dumps(os.getpid))
    torch.save(os.getpid, tmp_path / "index")
    with pytest.raises(CheckpointError, match="could run code"):
        index.load((tmp_path / "index").read_bytes())


def test_checkpoints_of_format_1_open_whole_and_resume_alike(tmp_path):
    """Written by `training.resumable(ctx, folder, stop=2)` on 2 ranks, under DDP and ZeRO-3."""
    shutil.copytree(FIXTURES / "format-1", tmp_path / "all")
    stored = torch.load(tmp_path / "all/replicated/step-00000002/state.pt")["state"]
    endings = []
    for folder in (tmp_path / "all/replicated", tmp_path / "all/sharded"):
        model = training.net()
        assert fake_context().checkpoints(folder, {"engine": model}).restore() == 2
        torch.testing.assert_close(model.state_dict(), stored["engine"]["value"]["model"])
        endings.append(simulate(training.resumable, 2, args=(folder,))[0])
    torch.testing.assert_close(*endings, rtol=0, atol=1e-5)
    assert endings[0][1] == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the file names classes of torch 2.13")
@pytest.mark.parametrize(
    ("file", "context"),
    [
        ("whole-model.pt", "1 deepspeed"),
        *((f"0.3.0-whole-model-{name}.pt", f"2 {name}") for name in ("torch", "deepspeed", "fsdp")),
    ],
)
def test_a_whole_model_that_a_release_pickled_still_opens(file, context):
    """Each has a SyncBatchNorm and holds its context, and so names several of our classes."""
    script = """if True:
        import pickle, sys, torch
        saved = torch.load(sys.argv[1], weights_only=False)
        for model in (saved["wrapped"].module, pickle.loads(saved["pickled inside the block"])):
            print(model[0].weight.sum().item(), model.ctx.world_size, model.ctx.backend.name)
        print(saved["wrapped"].eval()(torch.ones(3, 2)).shape)
    """
    output = jobs.command(sys.executable, "-c", script, FIXTURES / "format-1" / file)
    assert output.splitlines()[-3:] == [f"4.0 {context}"] * 2 + ["torch.Size([3, 2])"]


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_the_public_objects_that_a_release_pickled_still_open(release):
    (stored,) = FIXTURES.glob(f"format-*/{release}-objects.pickle")
    found = pickle.loads(stored.read_bytes())
    assert list(found["sampler"]) == [2, 4, 3, 5, 1, 0, 6, 7]  # that of epoch 3
    assert (found["context"].world_size, found["context"].backend.name) == (1, "fsdp")
    assert (found["timeouts"].stall, found["info"].rank, found["timings"].waiting) == (7, 1, 4)
    assert [backend.name for backend in found["backends"]] == ["fsdp", "deepspeed"]
