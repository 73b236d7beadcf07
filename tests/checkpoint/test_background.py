import os
import resource
import signal
import threading

import pytest
import torch
from torch import nn

from distctx import CheckpointError, RankFailure, Timeouts
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import fake_context, simulate
from tests import faults, jobs, training
from tests.checkpoint import as_sharded


def hold_writes_until(condition):
    """In this process, writing a file first waits for `condition()`."""
    write = LocalStorage.write

    def held(*args):
        jobs.until(condition)
        return write(*args)

    LocalStorage.write = held


@pytest.mark.parametrize("kind", ["ddp", 2, 3, *training.FSDP])
def test_it_holds_the_state_as_it_was_at_the_call_while_training_goes_on(kind, tmp_path):
    def step(engine):
        engine.backward(training.loss_of(engine, training.data(4)))
        engine.step()
        return engine.full_state_dict()

    def rank(ctx):
        engine, history, may_write = training.with_an_engine(ctx, "AdamW", None, 1), [1], []
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine, "extra": {"history": history}})
        hold_writes_until(lambda: may_write)
        checkpoints.save(1, background=True)
        expected = step(engine)
        step(engine)
        history.append(2)
        assert checkpoints.steps() == []
        may_write.append(True)
        assert checkpoints.restore() == 1 and history == [1]
        torch.testing.assert_close(step(engine), expected, rtol=0, atol=0)

    jobs.run(rank, 2, backend=training.backend(kind))


@pytest.mark.ranks(1, 3)
def test_the_end_of_the_block_and_any_other_object_wait_for_it(dist_ctx, tmp_path):
    state = {"weights": as_sharded(torch.arange(50_000.0))}
    dist_ctx.checkpoints(tmp_path, {"state": state}).save(1, background=True)
    assert dist_ctx.checkpoints(tmp_path, {"state": state}).restore() == 1
    assert torch.equal(state["weights"], torch.arange(50_000.0))
    assert not list(tmp_path.rglob("*.receipt"))


def test_a_clean_exit_commits_and_leaves_no_thread(tmp_path):
    before = threading.active_count()
    simulate(lambda ctx: ctx.checkpoints(tmp_path, {"s": {}}).save(7, background=True), 2)
    assert os.listdir(tmp_path) == ["step-00000007"] and threading.active_count() == before


def test_buffers_are_kept_between_saves(tmp_path):
    model = nn.Linear(4, 4)
    checkpoints, addresses = fake_context().checkpoints(tmp_path, {"model": model}), set()
    for step in range(3):
        checkpoints.save(step, background=True)
        addresses.add(tuple(buffer.data_ptr() for buffer in checkpoints._buffers._kept))
    checkpoints.wait()
    assert [len(each) for each in addresses] == [2]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("sharded", "victim"), [(False, 0), (True, 0), (True, 1)])
def test_a_full_disk_is_named_on_every_rank(background, sharded, victim, tmp_path):
    def rank(ctx):
        state = {"weights": torch.ones(9)}
        checkpoints = ctx.checkpoints(tmp_path, {"state": state}, keep=1)
        checkpoints.save(1)
        if ctx.rank == victim:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        state["weights"] = as_sharded(torch.ones(200_000)) if sharded else torch.ones(200_000)
        with pytest.raises(CheckpointError, match=r"save step 2 .*File too large"):
            checkpoints.save(2, background=background)
            checkpoints.wait()
        state.clear()
        return checkpoints.restore(), len(state["weights"]), os.listdir(tmp_path)

    assert jobs.run(rank, 2) == [(1, 9, ["step-00000001"])] * 2


def test_an_error_that_nobody_asked_for_is_raised_at_the_exit(tmp_path):
    (tmp_path / "file").touch()
    save = lambda ctx: ctx.checkpoints(tmp_path / "file", {}).save(1, background=True)  # noqa: E731
    outcomes = jobs.outcomes_of(jobs.in_block(save), 2)
    assert jobs.all_raised(CheckpointError, outcomes)
    assert "cannot save step 1" in outcomes[0].output


@pytest.mark.parametrize(
    ("fault", "sharded", "restored"),
    [(faults.raise_key_error, True, 2), (faults.die, False, 2), (faults.die, True, 1)],
)
def test_when_the_job_fails_it_is_finished_or_reported(fault, sharded, restored, tmp_path):
    def rank(ctx):
        weights = torch.ones(200_000)
        state = {"weights": as_sharded(weights) if sharded else weights}
        checkpoints = ctx.checkpoints(tmp_path, {"state": state}, keep=1)
        checkpoints.save(1)
        hold_writes_until(lambda: ctx._session.state.failure.error or jobs.happened("fault"))
        if ctx.rank == 1 and fault is faults.die:
            hold_writes_until(lambda: False)
        checkpoints.save(2, background=True)
        ctx.barrier()
        return fault() if ctx.rank == 1 else ctx.barrier()

    leader = jobs.outcomes_of(jobs.in_block(rank, timeouts=Timeouts(grace=60)), 2)[0]
    assert isinstance(leader.error, RankFailure)
    assert ("before it could save step 2" in leader.output) == (restored == 1)
    assert fake_context(0, 2).checkpoints(tmp_path, {"state": {}}).restore() == restored


def test_a_save_that_outlasts_a_failed_job_never_commits(tmp_path):
    def main():
        may_write = []

        def rank(ctx):
            hold_writes_until(lambda: may_write)
            ctx.checkpoints(tmp_path, {}).save(1, background=True)
            raise KeyError

        with pytest.raises(KeyError):
            jobs.in_block(rank, timeouts=Timeouts(grace=1))()
        may_write.append(True)
        jobs.until(lambda: all(t.name != "distctx-save" for t in threading.enumerate()))
        return fake_context().checkpoints(tmp_path, {}).restore()

    assert jobs.alone(main) is None
