"""Runs, rollbacks, second writers and readers in one directory."""

import collections
import json
import shutil
import threading

import pytest
import torch
from torch import nn

import distctx
from distctx import CheckpointError, Timeouts, cli, read_weights
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import fake_context
from distctx.training.state.deferred import Deferred
from tests import jobs, training
from tests.checkpoint import histories
from tests.checkpoint.test_directory import FIXTURES, names


class Job:
    """A job whose checkpoints say who saved them."""

    def __init__(self, folder, name="", ctx=None, keep=3):
        self.state, self.name = {}, name
        ctx = ctx or fake_context()
        self.checkpoints = ctx.checkpoints(folder, {"state": self.state}, keep=keep)

    def save(self, *steps, **options):
        for step in steps:
            self.state["by"] = self.name
            self.checkpoints.save(step, **options)
        return self

    def restore(self, step=None):
        return self.checkpoints.restore(step), self.state.get("by")

    def resumed(self, step=None):
        self.restore(step)
        return self


def before_next(storage, request, act):
    """Have `act()` happen just before the next such request, as if that had stalled."""

    def stalled(*args):
        delattr(storage, request)
        act()
        return getattr(storage, request)(*args)

    setattr(storage, request, stalled)


def test_random_histories_lose_nothing(tmp_path):
    counts = collections.Counter()
    for seed in [*range(20), 1239]:  # in the last, pruning overtakes a first save's listing
        counts += histories.play(tmp_path / str(seed), seed)
    assert all(counts[kind] for kind in ("stall", "kill", "error", "superseded", "roll back"))


@pytest.mark.parametrize("is_one_block", [False, True])
def test_a_job_that_has_restored_nothing_begins_a_run(is_one_block, tmp_path, caplog, capsys):
    ctx = fake_context() if is_one_block else None
    first = Job(tmp_path, "first", ctx).save(1, 2, 3)
    second = Job(tmp_path, "second", ctx).save(1, 2, 3, 4)
    assert caplog.text.count("holds another run") == 1
    assert [first.restore(step) for step in (1, None)] == [(1, "first"), (3, "first")]
    assert second.restore() == (4, "second") and second.checkpoints.steps() == [2, 3, 4]

    with pytest.raises(CheckpointError, match=r"2 runs.*--remove-run") as caught:
        Job(tmp_path).restore()
    assert Job(tmp_path).restore(4) == (4, "second")
    assert cli.main(["checkpoints", str(tmp_path), "--json"]) == 0
    runs = {row["step"]: row["run"] for row in json.loads(capsys.readouterr().out)}
    assert runs[1] in str(caught.value) and runs[4] in str(caught.value)
    assert cli.main(["checkpoints", str(tmp_path), "--remove-run", "other"]) == 1
    assert cli.main(["checkpoints", str(tmp_path), "--remove-run", runs[4]]) == 0
    assert Job(tmp_path).restore() == (3, "first") and len(names(tmp_path)) == 3


def test_a_new_object_for_each_save_goes_on_with_the_blocks_run(tmp_path):
    ctx = fake_context()
    for step in range(5):
        Job(tmp_path, ctx=ctx, keep=2).save(step)
    assert Job(tmp_path).checkpoints.steps() == [3, 4] and Job(tmp_path).restore()[0] == 4


def test_a_rollback_holds_and_leaves_the_pins_their_contents(tmp_path):
    job = Job(tmp_path, "diverged").save(10).save(20, pin="best").save(30, pin=True).save(40)
    job.resumed(10).name = "mended"
    job.save(11, 12)
    assert Job(tmp_path).restore() == (12, "mended")
    again = Job(tmp_path, "mended").resumed().save(20, 30, 31)
    assert again.checkpoints.steps() == [20, 30, 31]
    assert [again.restore(each)[1] for each in ("best", 30, 20)] == ["diverged"] * 2 + ["mended"]


def test_damage_after_a_rollback_falls_back_to_no_step_that_was_undone(tmp_path):
    Job(tmp_path).save(10, 20, 30).resumed(10).save(11)
    (tmp_path / "step-00000011" / "state.pt").unlink()
    assert Job(tmp_path).restore()[0] == 10


def test_a_superseded_job_neither_wins_nor_prunes(tmp_path, caplog):
    old = Job(tmp_path, "old", keep=1).save(1, pin="best")
    Job(tmp_path).restore()  # an evaluator changes nothing
    old.save(2)
    new = Job(tmp_path, "new", keep=1).resumed().save(3)
    old.save(4, 5, 6).save(7, pin="best")
    assert caplog.text.count("another job has resumed") == 1
    assert [Job(tmp_path).restore(each) for each in (None, "best")] == [(3, "new"), (1, "old")]
    assert new.checkpoints.steps() == [1, 3, 7]
    assert new.save(8).checkpoints.steps() == [1, 8]


def test_a_job_is_superseded_also_by_a_checkpoint_under_a_name_that_it_knows(tmp_path, caplog):
    old = Job(tmp_path, "old", keep=1).save(0, pin="best").save(1)
    Job(tmp_path, "new", keep=1).resumed().save(2, 1)
    old.save(3, pin="best")
    assert "another job has resumed" in caplog.text
    assert [Job(tmp_path).restore(each) for each in (None, "best")] == [(1, "new"), (0, "old")]


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_a_resumed_job_has_cleared_away_fails(background, tmp_path):
    old = Job(tmp_path, "old", keep=1).save(1)
    old.state["part"] = Deferred((2,), torch.float32, torch.ones(2).clone)
    storage = old.checkpoints._directory.storage
    before_next(storage, "write", lambda: Job(tmp_path, "new", keep=1).resumed().save(2))
    with pytest.raises(CheckpointError, match="a later job has resumed this run"):
        old.save(2, background=background).checkpoints.wait()
    assert Job(tmp_path).restore() == (2, "new")
    assert names(tmp_path) == [".step-00000002.abandoned", "step-00000002.1"]


def test_a_save_that_was_called_off_cannot_harm_the_next_attempts(tmp_path):
    def main():
        attempts, disk_is_back = [], threading.Event()

        def train(ctx):
            attempts.append(job := Job(tmp_path, f"attempt {len(attempts)}", ctx, keep=1).resumed())
            if len(attempts) == 1:
                job.save(1)
                before_next(job.checkpoints._directory.storage, "write", disk_is_back.wait)
                job.save(2, background=True)
                jobs.until(lambda: list(tmp_path.glob(".*unfinished")))
                raise TimeoutError
            job.save(2)
            disk_is_back.set()
            jobs.until(lambda: all(each.name != "distctx-save" for each in threading.enumerate()))
            return job.restore()

        return distctx.run(train, max_restarts=1, timeouts=Timeouts(grace=1))

    assert jobs.alone(main) == (2, "attempt 1")
    Job(tmp_path, keep=1).resumed().save(3)
    assert names(tmp_path) == [".step-00000002.abandoned", "step-00000003"]


@pytest.mark.parametrize("request_name", ["read", "size", "open"])
def test_a_reader_that_pruning_overtakes_goes_on(request_name, tmp_path, monkeypatch, caplog):
    model = nn.Linear(1, 1)
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model}, keep=1)
    checkpoints.save(1)
    request = getattr(LocalStorage, request_name)

    def overtaken(*args):
        monkeypatch.undo()
        nn.init.constant_(model.weight, 2)
        checkpoints.save(2)
        return request(*args)

    monkeypatch.setattr(LocalStorage, request_name, overtaken)
    assert read_weights(tmp_path)["weight"] == 2 and not caplog.text


def test_one_checkpoints_own_folder_restores_under_any_name(tmp_path):
    model = nn.Linear(1, 1)
    fake_context().checkpoints(tmp_path / "run", {"state": {}, "model": model}).save(500)
    copy = shutil.copytree(tmp_path / "run" / "step-00000500", tmp_path / "best-model")
    for folder in (tmp_path / "run" / "step-00000500", copy):
        assert Job(folder).restore()[0] == 500
        torch.testing.assert_close(read_weights(folder), model.state_dict())
    Job(copy, keep=1).resumed().save(501, 502)
    assert Job(copy).checkpoints.steps() == [500, 502]
    with pytest.raises(CheckpointError, match="no checkpoint is intact"):
        Job(tmp_path / "run" / "step-00000400").restore()


def test_folders_whose_files_were_purged_are_no_fresh_start(tmp_path):
    Job(tmp_path).save(1)
    for path in (tmp_path / "step-00000001").iterdir():
        path.unlink()
    with pytest.raises(CheckpointError, match="its files have been removed"):
        Job(tmp_path).restore()


def test_released_checkpoints_are_one_run_which_a_fresh_job_leaves_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "sharded", tmp_path / "run")
    expected = read_weights(folder)
    fake_context().checkpoints(folder, {"engine": training.net()}, keep=1).save(2)
    with pytest.raises(CheckpointError, match=r"earlier \(in step-00000002\)"):
        read_weights(folder)
    torch.testing.assert_close(read_weights(folder / "step-00000002"), expected, rtol=0, atol=0)


def test_the_listing_prints_no_control_characters(tmp_path, capsys):
    Job(tmp_path).save(1, pin="\x1b[2Jbest\n")
    assert cli.main(["checkpoints", str(tmp_path)]) == 0
    assert cli.main(["checkpoints", f"{tmp_path}/\x1b[2J"]) == 1
    out, err = capsys.readouterr()
    assert r"\x1b[2Jbest\n" in out and "\x1b" not in out + err
