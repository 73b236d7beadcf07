import os
import signal
import time
import weakref

import psutil
import pytest
import torch

import distctx
from distctx import CollectiveMismatch, RankFailure, Timeouts, UsageError
from distctx.runtime import process
from distctx.testing import simulate
from tests import jobs, training


def train(ctx, folder, faults, background=False):
    model = training.net()
    engine = ctx.prepare(model, training.optimizer_for(model))
    loader = ctx.loader(training.data(48), batch_size=4, train=True)
    checkpoints = ctx.checkpoints(folder, {"engine": engine, "loader": loader})
    checkpoints.restore()
    for batch in loader.forever():
        if (ctx.rank, engine.updates) in faults:
            faults.remove((ctx.rank, engine.updates))
            raise ConnectionResetError("the data store hung up")
        engine.backward(training.loss_of(engine, batch))
        engine.step()
        if engine.updates == 9:
            break
        if engine.updates % 2 == 0:
            checkpoints.save(engine.updates, background=background)
    return engine.full_state_dict()


@pytest.mark.parametrize("kind", ["ddp", 3, *training.FSDP])
def test_a_run_with_transient_faults_ends_as_an_unbroken_one(kind, tmp_path):
    def main():
        options = {"max_restarts": 2, "backend": training.backend(kind)}
        unbroken = distctx.run(train, args=(tmp_path / "a", []), **options)
        faults = [(1, 3), (0, 6)]
        return unbroken, distctx.run(train, args=(tmp_path / "b", faults, True), **options)

    outcomes = jobs.outcomes_of(main, 2)
    torch.testing.assert_close(*jobs.values(outcomes)[0], rtol=0, atol=0)
    assert "restart 1 of 2: rank 1" in outcomes[0].output and "hung up" in outcomes[0].output
    assert "restart 2 of 2: rank 0" in outcomes[0].output


@pytest.mark.parametrize("slow", [0, 1])
def test_a_rank_that_is_still_entering_restarts_too(slow):
    def main():
        attempts, held_up = [], []
        last_step = process.wait_until_all_are_connected

        def last_step_and_wait_for_the_fault(call):
            last_step(call)
            if call.group.rank == slow and len(held_up) < 2:
                held_up.append(jobs.until(lambda: call.group.state.failure.error))

        def rank(ctx):
            attempts.append(None)
            if ctx.rank != slow and len(attempts) < 3:
                raise ConnectionError("the data store hung up")
            return ctx.broadcast(len(attempts), src=slow)

        process.wait_until_all_are_connected = last_step_and_wait_for_the_fault
        return distctx.run(rank, max_restarts=2)

    outcomes = jobs.outcomes_of(main, 2)
    assert jobs.values(outcomes) == [1, 1]
    assert [outcome.output.count(f" of 2: rank {1 - slow}") for outcome in outcomes] == [2, 0]


def attempts_with(fault, size=2, **options):
    """Each rank's error and number of attempts, when the last rank always meets `fault`."""

    def main():
        attempts = []

        def rank(ctx):
            attempts.append(None)
            ctx.barrier()
            fault(ctx) if ctx.rank == size - 1 else ctx.barrier()

        with pytest.raises(Exception) as caught:
            distctx.run(rank, max_restarts=2, **options)
        return caught.type, len(attempts)

    return jobs.values(jobs.outcomes_of(main, size))


def raising(error, cause=None):
    def fault(ctx):
        raise error from cause

    return fault


def test_the_last_error_is_raised_when_restarts_run_out():
    assert attempts_with(raising(TimeoutError()), 3) == [(RankFailure, 3)] * 2 + [(TimeoutError, 3)]
    assert attempts_with(raising(ValueError(), ConnectionError()), 1) == [(ValueError, 3)]


def test_a_bug_a_mismatch_and_a_device_error_are_not_retried():
    assert attempts_with(raising(KeyError())) == [(RankFailure, 1), (KeyError, 1)]
    mismatch = attempts_with(lambda ctx: ctx.any(True), retry_on=Exception)
    assert mismatch == [(CollectiveMismatch, 1)] * 2
    device = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert attempts_with(device, retry_on=Exception) == [(RankFailure, 1), (RuntimeError, 1)]


def test_a_dead_process_is_left_to_the_launcher():
    def rank(ctx):
        ctx.barrier() if ctx.is_leader else os.kill(os.getpid(), signal.SIGKILL)

    leader, _ = jobs.outcomes_of(lambda: distctx.run(rank, max_restarts=2, retry_on=Exception), 2)
    assert leader.error.kind == "died" and "restart 1" not in leader.output


def test_restarts_leak_no_thread_descriptor_or_model():
    def main():
        models = []

        def rank(ctx):
            assert not any(model() for model in models)
            model = training.net()
            engine = ctx.prepare(model, training.optimizer_for(model))
            models.append(weakref.ref(model))
            engine.backward(training.loss_of(engine, training.data(4)))
            if len(models) % 2 == ctx.rank and len(models) < 6:
                raise ConnectionError
            engine.step()
            ctx.barrier()

        me = psutil.Process()
        distctx.run(lambda ctx: None, max_restarts=0)
        held = me.num_threads(), me.num_fds()
        distctx.run(rank, max_restarts=5)
        jobs.until(lambda: me.num_threads() <= held[0] and me.num_fds() <= held[1] + 2)
        return len(models)

    assert jobs.values(jobs.outcomes_of(main, 2)) == [6, 6]


def test_a_schedulers_warning_outlives_a_restart():
    def main():
        attempts = []

        def rank(ctx):
            preemption = ctx.watch_preemption()
            attempts.append(None)
            if len(attempts) == 1 and ctx.rank == 1:
                preemption.request()
                raise ConnectionError
            return preemption.requested()

        return distctx.run(rank, max_restarts=1)

    assert jobs.values(jobs.outcomes_of(main, 2)) == [True, True]


def test_one_ranks_request_stops_all():
    def rank(ctx):
        preemption = ctx.watch_preemption()
        before = preemption.requested()
        if ctx.rank == 2:
            preemption.request()
        return before, preemption.requested()

    assert simulate(rank, 3) == [(False, True)] * 3


def test_bad_arguments_and_a_restart_that_cannot_be_made_are_named():
    with pytest.raises(UsageError, match="max_restarts"):
        distctx.run(print, max_restarts=-1)
    with pytest.raises(UsageError, match="retry_on"):
        distctx.run(print, max_restarts=1, retry_on="OSError")
    with pytest.raises(UsageError, match="inside an open block"):
        simulate(lambda ctx: distctx.run(raising(ConnectionError()), max_restarts=1), 2)


class Remote(torch.utils.data.Dataset):
    """While its store is down, one worker raises and the others block."""

    def __init__(self, is_down):
        self.is_down = is_down

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.is_down and torch.utils.data.get_worker_info().id == 0:
            raise ConnectionError("the data store hung up")
        time.sleep(600 * self.is_down)
        return index


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_many_loader_workers_do_not_hold_a_restart_up(persistent):
    """At 5 s for each of them, the other rank would give up long before."""
    attempts = []

    def train(ctx):
        attempts.append(None)
        fails = ctx.rank == 1 and len(attempts) == 1
        workers = {"num_workers": 10, "persistent_workers": persistent} if fails else {}
        loader = ctx.loader(Remote(fails and not persistent), train=True, **workers)
        loader.itself = loader  # in a cycle, as in a trainer's attributes
        for _ in loader:
            if fails:
                raise ConnectionError
            ctx.barrier()
        return len(attempts)

    main = lambda: distctx.run(train, max_restarts=1, timeouts=Timeouts(grace=15))  # noqa: E731
    assert jobs.values(jobs.outcomes_of(main, 2)) == [2, 2]


@pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")
def test_the_failed_attempts_sharded_model_is_gone_before_the_next_is_built():
    models = []

    def train(ctx):
        if models:
            return models[0]() is None
        model = torch.nn.Linear(4, 4)
        models.append(weakref.ref(model))
        engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(2):
            loss = engine(torch.ones(1, 4)).sum()
            if ctx.rank == 0 and step == 1:
                raise ConnectionError
            engine.backward(loss)
            engine.step()
        raise AssertionError("the fault was not met")

    main = lambda: distctx.run(train, max_restarts=1, backend="fsdp")  # noqa: E731
    assert jobs.values(jobs.outcomes_of(main, 2)) == [True, True]
