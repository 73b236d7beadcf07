"""No work is lost at the edges of a save: exits, signals, moved folders and full disks."""

import collections
import errno
import functools
import gc
import os
import re
import shutil
import signal
import sys
import time
import weakref

import pytest
import torch
from torch import nn

from distctx import CheckpointError, DivergenceWarning, RankFailure, cli, read_weights
from distctx.checkpoint import files, frozen
from distctx.checkpoint.storage import LocalStorage
from distctx.data import cursor
from distctx.testing import fake_context, simulate
from distctx.training.state.deferred import Deferred
from tests import jobs, training
from tests.checkpoint import as_sharded, kills
from tests.checkpoint.test_history import before_next


@pytest.mark.parametrize("leader_exits", [True, False])
def test_another_ranks_exit_never_calls_off_the_leaders_save(leader_exits, tmp_path):
    def rank(ctx):
        if not ctx.is_leader:
            jobs.announce("exiting")
            sys.exit(99)
        jobs.wait_for("exiting")
        list(jobs.seconds(0.5))  # in which a failure of the job would arrive
        ctx.save({"step": 3}, tmp_path / "last.pt")
        sys.exit(99) if leader_exits else ctx.barrier()

    leader, other = jobs.outcomes_of(jobs.in_block(rank), 2)
    assert torch.load(tmp_path / "last.pt") == {"step": 3} and other.error.code == 99
    if leader_exits:
        assert leader.error.code == 99
    else:
        assert isinstance(leader.error, RankFailure) and "raised SystemExit: 99" in str(
            leader.error
        )


@pytest.mark.parametrize("where", ["handler", "except", "afterwards"])
@pytest.mark.parametrize("has_engine", [True, False])
def test_a_save_of_half_an_update_is_refused(where, has_engine, tmp_path):
    if where == "afterwards" and not has_engine:
        where = "finally"

    class Interrupted(torch.optim.SGD):
        def step(self):
            if where == "handler":  # which runs on top of the frame that it interrupts
                save()
            raise KeyboardInterrupt

    def save():
        with pytest.raises(CheckpointError, match=r"(cut short|interrupted).*watch_preemption"):
            checkpoints.save(1)

    ctx, model = fake_context(), nn.Linear(1, 1)
    optimizer = Interrupted(model.parameters())
    state = {"engine": ctx.prepare(model, optimizer)} if has_engine else {"optimizer": optimizer}
    checkpoints = ctx.checkpoints(tmp_path, state)
    checkpoints.save(0)
    with pytest.raises(KeyboardInterrupt):
        try:
            model(torch.ones(1)).backward()
            optimizer.step()
        finally:
            if where in ("except", "finally"):
                save()
    if where == "afterwards":
        save()
    assert checkpoints.restore() == 0
    checkpoints.save(1)


def test_a_save_after_ctrl_c_between_updates_is_made_but_not_one_within_a_restore(tmp_path):
    class Interrupting(dict):
        state_dict = dict.copy

        def load_state_dict(self, state):
            raise KeyboardInterrupt

    checkpoints = fake_context().checkpoints(tmp_path, {"object": Interrupting()})
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        checkpoints.save(1)
    try:
        checkpoints.restore()
    except KeyboardInterrupt:
        with pytest.raises(CheckpointError, match=r"restore\(\) was interrupted"):
            checkpoints.save(2)
    assert checkpoints.steps() == [1]


def test_signals_at_random_moments_commit_no_torn_update(tmp_path):
    assert set(kills.signalling(tmp_path, 12)) <= {"saved", "refused"}


def test_a_killed_export_leaves_the_old_weights_or_the_new(tmp_path):
    assert set(kills.killing_exports(tmp_path, 8)) <= {"old", "new"}


@pytest.mark.parametrize("loop", ["plain", "epochs", "forever"])
@pytest.mark.parametrize(("window", "stop"), [(3, 2), (3, 5), (3, 9), (1, 4), (None, 4)])
def test_batches_that_no_update_has_used_come_again_after_a_resume(loop, window, stop, tmp_path):
    def train(ctx, stop):
        model, trained, waiting = nn.Linear(1, 1), [], []
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
        loader = ctx.loader(torch.arange(24.0).view(24, 1), train=True)
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine, "loader": loader})
        checkpoints.restore()
        for _ in loader.epochs(1) if loop == "epochs" else [0]:
            batches = loader.forever() if loop == "forever" else loader
            for count, x in enumerate(engine.accumulate(batches, window) if window else batches, 1):
                if count == stop or loader.epoch:
                    break
                engine.backward(engine(x).mean())
                waiting.append(int(x))
                if engine.step():
                    trained, waiting = trained + waiting, []
            checkpoints.save(engine.updates)
            break
        return trained

    every = [x for each in (stop, None) for own in simulate(train, 2, args=(each,)) for x in own]
    assert sorted(every) == list(range(24))


def base_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7).requires_grad_(False), nn.Linear(7, 7))
    model.mask = nn.Parameter((torch.arange(8) < 4).float(), requires_grad=False)
    return model


def test_skip_frozen_sees_values_that_have_only_changed_places(tmp_path):
    ctx, model, resumed = fake_context(), base_model(), base_model()
    checkpoints = ctx.checkpoints(tmp_path, {"model": model}, skip_frozen=True)
    model.mask.copy_(1 - model.mask)
    checkpoints.save(1)
    ctx.checkpoints(tmp_path, {"model": resumed}).restore()
    assert torch.equal(resumed.mask, model.mask)
    for axis in (0, 1):
        other = base_model()
        other[0].weight.copy_(other[0].weight.flip(axis))
        with pytest.raises(CheckpointError, match=r"on another base model: model/0\.weight"):
            ctx.checkpoints(tmp_path, {"model": other}).restore()


def test_the_checksums_of_frozen_weights_are_those_that_checkpoints_hold():
    weights = {"w": torch.arange(6.0).view(2, 3), "t": torch.arange(6.0).view(3, 2).T}
    group = fake_context()._open("a test")
    plain, by_place = (frozen._checksums(group, weights, weights, each) for each in (False, True))
    assert plain["w"] == plain["t"] == ((2, 3), int(weights["w"].view(torch.int32).sum()))
    assert by_place["w"] == ((2, 3), -2710646221740965888, "by place") != by_place["t"]


def test_skip_frozen_is_alike_under_every_backend(tmp_path):
    def rank(ctx):
        model = base_model()
        engine = ctx.prepare(model, torch.optim.SGD(model[1].parameters()))
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine}, skip_frozen=True)
        step = checkpoints.restore() or 0
        checkpoints.save(step + 1)
        return step

    for step, (kind, size) in enumerate(
        [(3, 3), *((each, 2) for each in training.FSDP), ("ddp", 1)]
    ):
        assert jobs.run(rank, size, backend=training.backend(kind)) == [step] * size
    with pytest.warns(UserWarning, match="lacks 3 frozen"):
        assert set(read_weights(tmp_path)) == {"1.weight", "1.bias"}


def test_damage_to_weights_that_are_views_of_one_buffer_is_found(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    fake_context().checkpoints(tmp_path, {"model": model}).save(1)
    torch.testing.assert_close(read_weights(tmp_path), model.state_dict())
    path = tmp_path / "step-00000001" / "state.pt"
    path.write_bytes(path.read_bytes().replace(flat[:16].numpy().tobytes(), bytes(64)))
    with pytest.raises(CheckpointError, match="no checkpoint is intact"):
        read_weights(tmp_path)


@pytest.mark.parametrize("name", ["state.pt", "shards/__0_0.distcp"])
def test_a_file_of_another_checkpoint_gives_no_weights(name, tmp_path):
    class Sharded(nn.Linear):
        def state_dict(self):
            return {"weight": Deferred((1, 1), torch.float32, self.weight.clone), "bias": self.bias}

    model = Sharded(1, 1)
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model})
    for step in (1, 2):
        model.reset_parameters()
        checkpoints.save(step)
    shutil.copy(tmp_path / "step-00000001" / name, tmp_path / "step-00000002" / name)
    with pytest.raises(CheckpointError, match="is not this checkpoint's"):
        read_weights(tmp_path, step=2)


@pytest.mark.parametrize("background", [False, True])
def test_lazily_conjugated_and_negated_views_keep_their_values(background, tmp_path):
    model, values = nn.Module(), torch.tensor([1 + 2j, 3 + 4j])
    model.register_buffer("conjugated", values.conj())
    model.register_buffer("negated", values.conj().imag)
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model})
    checkpoints.save(1, background=background)
    assert checkpoints.restore() == 1
    read = read_weights(tmp_path)
    assert (read["conjugated"].tolist(), read["negated"].tolist()) == ([1 - 2j, 3 - 4j], [-2, -4])


def test_a_save_whose_folder_is_moved_fails_on_all_ranks_and_prunes_nothing(tmp_path):
    def rank(ctx):
        state = {"own": as_sharded(torch.ones(2))}
        checkpoints = ctx.checkpoints(tmp_path / "run", {"state": state}, keep=1)
        checkpoints.save(1)

        def move():
            jobs.until((tmp_path / "run/step-00000002/shards/__1.receipt").exists)
            os.rename(tmp_path / "run/step-00000002", tmp_path / "archived")

        if ctx.is_leader:
            before_next(checkpoints._directory.storage, "write", move)
        checkpoints.save(2, background=True)
        jobs.until(lambda: checkpoints.due(every=1e-9))
        with pytest.raises(CheckpointError, match="has been moved or removed during the save"):
            checkpoints.wait()
        return checkpoints.restore()

    assert jobs.run(rank, 2) == [1, 1]
    assert os.listdir(tmp_path / "run") == ["step-00000001"]


def test_a_copy_that_is_merged_back_neither_wins_nor_is_pruned(tmp_path, caplog, capsys):
    def job(name, steps):
        checkpoints = fake_context().checkpoints(tmp_path / name, {"progress": {}})
        restored = checkpoints.restore()
        for step in steps:
            checkpoints.save(step)
        return restored, checkpoints.steps()

    job("cluster", [10])
    shutil.copytree(tmp_path / "cluster", tmp_path / "laptop")
    job("cluster", range(100, 1001, 100)), job("laptop", [11]), job("laptop", [12])
    shutil.copytree(tmp_path / "laptop", tmp_path / "cluster", dirs_exist_ok=True)
    assert job("cluster", [1100]) == (1000, [11, 12, 900, 1000, 1100])
    assert caplog.text.count("was also continued in another copy or job, up to step 12") == 1
    assert cli.main(["checkpoints", str(tmp_path / "cluster")]) == 0
    assert capsys.readouterr().out.count("from a copy of the directory that diverged") == 2


def test_a_rollback_drops_the_keys_that_a_dict_has_gained(tmp_path):
    ctx, losses = fake_context(), {}
    checkpoints = ctx.checkpoints(tmp_path, {"losses": losses}, keep=9)
    for epoch in range(4):
        losses[epoch] = epoch
        checkpoints.save(epoch)
    checkpoints.restore(1)
    assert losses == {0: 0, 1: 1}
    newer = {"best": None}
    ctx.checkpoints(tmp_path, {"losses": newer}).restore(0)
    assert newer == {0: 0, "best": None}


@pytest.mark.parametrize("kind", ["ddp", *training.FSDP])
def test_at_another_world_size_what_differed_returns_to_its_own_rank(kind, tmp_path):
    def rank(ctx):
        model = nn.Sequential(nn.Linear(2, 2))
        model.register_buffer("mean", torch.zeros(()))
        progress = {"step": 0, "tokens": 0, "losses": [], "noise": torch.tensor(ctx.rank)}
        seen, plain = collections.Counter(), nn.BatchNorm1d(1)
        state = {"engine": ctx.prepare(model), "progress": progress, "seen": seen, "plain": plain}
        checkpoints = ctx.checkpoints(tmp_path, state)
        if not checkpoints.steps():
            progress.update(step=7, tokens=(900, 100)[ctx.rank], losses=[1, ctx.rank])
            progress["noise"] += 10
            seen.update(["all", f"only {ctx.rank}"])
            plain.running_mean += 1 + ctx.rank
            return checkpoints.save(1)
        with pytest.warns(DivergenceWarning, match="each rank gets its own values back"):
            checkpoints.restore()
        return *progress.values(), sorted(seen), plain.running_mean.item()

    own = [(7, 900, [1, 0], 10, ["all", "only 0"], 1), (7, 100, [1, 1], 11, ["all", "only 1"], 1)]
    jobs.run(rank, 2, backend=training.backend(kind))
    assert jobs.run(rank, 3, backend=training.backend(kind)) == [*own, (7, 0, [], 2, ["all"], 1)]
    assert jobs.run(rank, 1, backend=training.backend(kind)) == own[:1]


def test_a_run_is_removed_from_a_full_disk(tmp_path, monkeypatch):
    checkpoints = fake_context().checkpoints(tmp_path, {})
    checkpoints.save(1), checkpoints.save(2)

    def create(self, name, data):
        (tmp_path / name).touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStorage, "create", create)
    assert cli.main(["checkpoints", str(tmp_path), "--remove-run", checkpoints._job.run]) == 0
    assert os.listdir(tmp_path) == []


def test_the_next_save_removes_what_a_killed_one_has_left_and_spares_a_live_one(tmp_path):
    class Stopping:
        def __reduce__(self):
            jobs.announce("writing")
            time.sleep(jobs.DEADLINE)

    elsewhere = [tmp_path / f".b.pt.00000000-1-0000000{n}.partial" for n in range(2)]
    for path in elsewhere:
        path.touch()
    os.utime(elsewhere[0], (0, 0))
    with jobs.Job(lambda: fake_context().save(Stopping(), tmp_path / "a.pt"), 1) as job:
        job.wait_for("writing")
        fake_context().save(1, tmp_path / "c.pt")
        assert len(list(tmp_path.glob(".a.pt.*"))) == 1
        job.signal(signal.SIGKILL)
        job.finish()
    fake_context().save(1, tmp_path / "c.pt")
    assert sorted(os.listdir(tmp_path)) == [elsewhere[1].name, "c.pt"]


@pytest.mark.parametrize("background", [False, True])
def test_long_containers_are_copied_compared_and_restored_as_short_ones_are(background, tmp_path):
    def long(rank):
        rows = [{"step": n, "loss": n / 2} for n in range(1500)]
        mixed = [*range(1500), torch.tensor(1)]
        return {"rows": rows, "own": [rank] * 1500, "mixed": mixed, "last": collections.deque(rows)}

    def rank(ctx):
        progress = long(ctx.rank)
        checkpoints = ctx.checkpoints(tmp_path, {"progress": progress})
        checkpoints.save(1, background=background)
        progress["rows"][0]["loss"], progress["own"][:] = None, []
        checkpoints.restore()
        assert progress == long(ctx.rank)
        progress["rows"].append(Exception())
        with pytest.raises(CheckpointError, match=r"holds \w+\.Exception"):
            checkpoints.save(2)

    simulate(rank, 2)
    content = files.load(tmp_path / "step-00000001" / "state.pt")
    assert content["differences"]["names"] == ["progress/own"]


def train_with_a_signal_at_each_line(ctx, length, is_skipped, handle, outcomes):
    """Make two updates, and call `handle(line, save)` before each of our lines in the second.

    `save(line)` notes in `outcomes` whether a checkpoint would be refused there, right, or torn.
    It is also called for a `KeyboardInterrupt(line)`, once that has left the loop. With
    `is_skipped`, the loss of the second update is NaN.
    """
    model = nn.ParameterList([torch.zeros(())])
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    loader = ctx.loader(range(100), train=True)

    def save(line):
        try:
            saved = engine.__distctx_stateful__().capture()
        except CheckpointError:
            outcomes["refused"].add(line)
            return
        batches = loader.state_dict()["batches"] / (length or 1)
        applied = 1 if is_skipped else batches
        is_right = saved["updates"] == batches and -saved["model"]["0"].item() == applied
        outcomes["right" if is_right else "torn"].add(line)

    def trace(frame, event, argument):
        found = re.search("distctx/((?:training/loop|data)/.*)", frame.f_code.co_filename)
        if found and event == "line":
            handle(f"{found[1]}:{frame.f_lineno}", save)
        return trace if found else None

    try:
        for _ in engine.accumulate(loader, length) if length else loader:
            engine.backward(model[0] * (torch.nan if is_skipped and engine.updates else 1))
            engine.step()
            sys.settrace(trace if engine.updates == 1 else None)
            if engine.updates == 2:
                break
    except KeyboardInterrupt as error:
        save(*error.args)
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore:update 2 was skipped")
@pytest.mark.parametrize(("length", "skips"), [(None, False), (1, False), (2, False), (1, True)])
def test_at_no_line_of_an_update_is_the_loader_saved_apart_from_the_weights(length, skips):
    def interrupt_at(wanted, line, save):
        if line == wanted:
            raise KeyboardInterrupt(line)

    in_a_handler, after_an_exception = collections.defaultdict(set), collections.defaultdict(set)
    with fake_context() as ctx:
        train_with_a_signal_at_each_line(
            ctx, length, skips, lambda line, save: save(line), in_a_handler
        )
    for line in sorted(set().union(*in_a_handler.values())):
        with fake_context() as ctx:
            interrupt = functools.partial(interrupt_at, line)
            train_with_a_signal_at_each_line(ctx, length, skips, interrupt, after_an_exception)
        vars(cursor._reading).clear()  # as the exception may have cut a `finally` clause short
    for outcomes in (in_a_handler, after_an_exception):
        assert not outcomes["torn"], sorted(outcomes["torn"])
        assert outcomes["right"] and outcomes["refused"]


@pytest.mark.parametrize("background", [False, True])
def test_the_variables_of_a_function_that_has_saved_are_freed_when_it_returns(background, tmp_path):
    """If a loader is left to the garbage collector, torch waits 5 s for its workers to end."""

    def trial(ctx):
        variable = torch.zeros(())
        checkpoints = ctx.checkpoints(tmp_path, {"progress": {"step": 0}}, keep=1)
        for step in range(3):
            checkpoints.restore()
            checkpoints.save(step, background=background)
        checkpoints.wait()
        return weakref.ref(variable)

    with fake_context() as ctx:
        trial(ctx)  # The imports that are made on first use can leave cycles of their own.
        shutil.rmtree(tmp_path)
        gc.disable()
        try:
            assert trial(ctx)() is None
        finally:
            gc.enable()
