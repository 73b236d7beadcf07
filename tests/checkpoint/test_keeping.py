"""What is kept, what is chosen, and what must never be lost."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from distctx import CheckpointError, UsageError
from distctx.checkpoint.restore import require_shared
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import fake_context, simulate
from distctx.training.state.deferred import Deferred
from tests import jobs, training
from tests.checkpoint import as_sharded
from tests.checkpoint.test_directory import FIXTURES, names, saved


def with_a_model(folder, keep=2):
    model = nn.Linear(1, 1)
    checkpoints = fake_context().checkpoints(folder, {"model": model}, keep=keep)

    def save(step, value, **options):
        nn.init.constant_(model.weight, value)
        checkpoints.save(step, **options)
        checkpoints.wait()

    return model, checkpoints, save


@pytest.mark.parametrize("background", [False, True])
def test_nan_never_pushes_out_a_good_checkpoint(tmp_path, background):
    model, checkpoints, save = with_a_model(tmp_path)
    save(1, 1.0, pin="best"), save(2, 2.0), save(3, 3.0)
    for step in (3, 4, 5, 6):
        with pytest.warns(RuntimeWarning, match=f"step {step} has NaN in model/weight"):
            save(step, torch.nan, pin="best", background=background)
    assert checkpoints.steps() == [1, 2, 3, 6]
    with pytest.warns(RuntimeWarning, match="step 6 has NaN.*step 3 is used"):
        assert checkpoints.restore() == 3 == model.weight.item()
    with pytest.warns(RuntimeWarning, match="step 6 has NaN"):
        assert checkpoints.restore(6) == 6
    assert checkpoints.restore("best") == 1


@pytest.mark.parametrize("kind", [3, *training.FSDP])
def test_nan_in_another_ranks_shard_is_found(kind, tmp_path):
    def rank(ctx):
        engine = training.with_an_engine(ctx, "SGD", None, 1)
        with engine.editing() as model:
            model[6].bias[-1] = torch.nan
        with pytest.warns(RuntimeWarning, match=r"NaN in engine/model/6\.bias"):
            ctx.checkpoints(tmp_path, {"engine": engine}).save(1)

    jobs.run(rank, 2, backend=training.backend(kind))


def test_a_pins_name_moves_and_frees_its_old_checkpoint(tmp_path):
    _, checkpoints, save = with_a_model(tmp_path, keep=1)
    for step, pin in enumerate(["best", "fast", False, "best", False, False], 1):
        save(step, step, pin=pin)
    assert checkpoints.steps() == [2, 4, 6]
    save(4, 4.5)
    assert [checkpoints.restore(pin) for pin in ("best", "fast")] == [4, 2]
    save(1, 1.0, pin="best")  # after a rollback
    assert checkpoints.restore("best") == 1
    with pytest.raises(CheckpointError, match=r"no pin 'bets'; the pins are \['best', 'fast'\]"):
        checkpoints.restore("bets")
    with pytest.raises(UsageError, match="taken for a step"):
        checkpoints.save(7, pin="7")


def test_state_that_was_added_since_can_be_missing(tmp_path):
    saved(tmp_path, [1])
    new, state = {"fresh": True}, {}
    checkpoints = fake_context().checkpoints(
        tmp_path, {"state": state, "new": new}, per_rank={"own": {}}
    )
    with pytest.raises(CheckpointError, match=r"missing_ok=\['new'\]"):
        checkpoints.restore()
    with pytest.raises(UsageError, match="'old', which is not in"):
        checkpoints.restore(missing_ok=["old"])
    assert checkpoints.restore(missing_ok=["new", "own"]) == state["step"] == 1
    assert new == {"fresh": True}


def test_pruning_never_follows_a_link(tmp_path):
    saved(tmp_path / "pretrain", [100])
    (tmp_path / "finetune").mkdir()
    (tmp_path / "finetune" / "step-00000100").symlink_to("../pretrain/step-00000100")
    checkpoints, _ = saved(tmp_path / "finetune", [], keep=1)
    assert checkpoints.restore() == 100
    for step in (100, 101, 102):
        checkpoints.save(step)
    assert names(tmp_path / "finetune") == ["step-00000100", "step-00000102"]
    assert saved(tmp_path / "pretrain", [])[0].restore() == 100


@pytest.mark.parametrize(
    ("link", "words"),
    [("runs", "is a link to"), ("runs/a", "is a link to"), ("runs/a/step-00000001", "is intact")],
)
def test_a_dangling_link_is_not_a_fresh_start(tmp_path, link, words):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to("not-mounted")
    with pytest.raises(CheckpointError, match=words):
        saved(tmp_path / "runs" / "a", [])[0].restore()


@pytest.mark.parametrize("key", ["format", "step", "world_size", "pinned", "files"])
@pytest.mark.parametrize("value", ["absent", None, "x", [1], {"state.pt": 3}])
def test_any_damage_to_a_manifest_falls_back(tmp_path, key, value):
    checkpoints, _ = saved(tmp_path, [1, 2])
    path = tmp_path / "step-00000002" / "manifest.json"
    fields = {**json.loads(path.read_text()), key: value}
    path.write_text(json.dumps({k: v for k, v in fields.items() if v != "absent"}))
    assert checkpoints.restore() == 1


def test_a_killed_save_is_no_damage_and_is_cleared_away(tmp_path, caplog):
    (tmp_path / "step-00000005").mkdir()
    (tmp_path / "step-00000005" / "state.pt").write_text("half")
    (tmp_path / "step-00000005" / "manifest.json").write_text('{"format": 1, "st')
    (tmp_path / ".step-00000005.unfinished").touch()
    checkpoints, _ = saved(tmp_path, [])
    assert checkpoints.restore() is None and not caplog.text
    checkpoints.save(5)
    assert names(tmp_path) == [".step-00000005.abandoned", "step-00000005.1"]


@pytest.mark.ranks(2)
def test_a_damaged_shard_of_any_rank_falls_back_on_all(dist_ctx, tmp_path):
    state = {"weights": as_sharded(torch.ones(99_999))}
    checkpoints = dist_ctx.checkpoints(tmp_path, {"state": state})
    checkpoints.save(1), checkpoints.save(2)
    dist_ctx.from_leader(os.truncate, tmp_path / "step-00000002/shards/__1_0.distcp", 999)
    assert checkpoints.restore() == 1


def test_nothing_needs_a_rename(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(type(tmp_path), "replace", refuse)
    checkpoints, _ = saved(tmp_path / "run", [1, 2, 2], keep=1)
    fake_context().save("weights", tmp_path / "model.pt")
    assert checkpoints.restore() == 2 and fake_context().load(tmp_path / "model.pt") == "weights"
    assert names(tmp_path) == ["model.pt", "run"]


def test_a_shared_file_system_gets_a_moment_to_show_a_new_file(tmp_path):
    class Caching(LocalStorage):
        def names(self, folder=""):
            (tmp_path / "mark").write_text("token")

    require_shared(fake_context()._group, Caching(tmp_path), "mark", b"token".__eq__)
    assert (tmp_path / "mark").exists()


def test_a_dicts_tensors_and_lists_are_restored_in_place(tmp_path):
    def fresh():
        inner = {"seen": set(), "counts": np.zeros(2)}
        return {
            "alpha": nn.Parameter(torch.zeros(())),
            "losses": [],
            "pair": (torch.zeros(2), inner),
        }

    old, new = fresh(), fresh()
    old["alpha"].data += 3
    old["losses"] += [torch.ones(1), 0.5]
    old["pair"][0].add_(1), old["pair"][1]["seen"].add(4)
    old["pair"][1]["counts"] += 2
    fake_context().checkpoints(tmp_path, {"extra": old}).save(1)
    alpha, losses, (total, inner) = new.values()
    seen, counts = inner.values()
    fake_context().checkpoints(tmp_path, {"extra": new}).restore()
    assert new["alpha"] is alpha and new["losses"] is losses and new["pair"][1] is inner
    assert (alpha.item(), losses[1], total.tolist()) == (3, 0.5, [1, 1])
    assert (seen, counts.tolist()) == ({4}, [2, 2])
    with pytest.raises(CheckpointError, match=r"alpha is \[2\] here"):
        wrong = {"alpha": nn.Parameter(torch.zeros(2))}
        fake_context().checkpoints(tmp_path, {"extra": wrong}).restore()


def test_restoring_in_place_writes_through_no_alias(tmp_path):
    model = nn.Linear(1, 1)
    best = {name: torch.full_like(value, 7) for name, value in model.state_dict().items()}
    old = {"best": best, "low": torch.ones(1), "high": torch.full((1,), 2.0), "a": [1], "b": [2]}
    fake_context().checkpoints(tmp_path, {"model": model, "extra": old}).save(1)
    again, zero, empty = nn.Linear(1, 1), torch.zeros(1), []
    new = {"best": again.state_dict(), "low": zero, "high": zero, "a": empty, "b": empty}
    fake_context().checkpoints(tmp_path, {"model": again, "extra": new}).restore()
    torch.testing.assert_close((new, again.state_dict()), (old, model.state_dict()))


@pytest.mark.parametrize(
    ("first", "second", "fits"),
    [
        ("AdamW", "Adamax", False),
        ("Adamax", "Adam", False),
        ("Adam", "NAdam", False),
        ("Adam", "AdamW", True),
    ],
)
def test_an_optimizer_takes_only_state_that_it_can_go_on_from(tmp_path, first, second, fits):
    def stepped(kind):
        model = nn.Linear(1, 1)
        optimizer = getattr(torch.optim, kind)(model.parameters())
        model(torch.ones(1)).backward()
        optimizer.step()
        return optimizer, fake_context().checkpoints(tmp_path, {"m": model, "o": optimizer})

    stepped(first)[1].save(1)
    optimizer, checkpoints = stepped(second)
    if fits:
        checkpoints.restore()
        optimizer.step()
    else:
        with pytest.raises(CheckpointError, match=f"optimizer is {second}"):
            checkpoints.restore()


@pytest.mark.parametrize("kind", ["replicated", "sharded"])
def test_a_directory_of_the_first_release_gets_new_checkpoints(kind, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / kind, tmp_path / "run")
    simulate(training.resumable, 2, args=(folder, 4))
    checkpoints = fake_context().checkpoints(folder, {"engine": training.net()}, keep=1)
    assert [checkpoints.restore(step) for step in (2, None)] == [2, 4]
    checkpoints.save(5)
    assert names(folder) == ["step-00000005"]


def test_names_that_the_first_release_saved_with_a_recomputation_wrapper_still_fit(tmp_path):
    from distctx.training.state.named_state import NamedOptimizer, parameter_names

    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    old_name = "0._checkpoint_wrapped_module.weight"
    old = {"kind": "SGD", "state": {old_name: {"momentum_buffer": torch.ones(1, 1)}}}
    old["groups"] = [{**optimizer.param_groups[0], "params": [old_name]}]
    named = NamedOptimizer.of(optimizer, parameter_names(model))
    named.check(old), named.load(old)
    assert optimizer.state[model[0].weight]["momentum_buffer"] == 1


def test_torchs_own_reader_opens_the_shards(tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = torch.randn(301, 100)
    state = {"weights": Deferred(weights.shape, weights.dtype, weights.clone)}
    simulate(lambda ctx: ctx.checkpoints(tmp_path, {"state": state}).save(1), 3)
    target = {"state/weights": torch.empty(301, 100)}
    dcp.load(target, checkpoint_id=tmp_path / "step-00000001" / "shards")
    assert torch.equal(target["state/weights"], weights)
