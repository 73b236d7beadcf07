import contextlib
import math
import os
import re
import signal
import sys
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from distctx import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistributedContext,
    RankFailure,
    Timeouts,
    TorchBackend,
)
from distctx.rendezvous.store import PollingStore
from distctx.testing import simulate
from tests import faults, jobs


def survivors(outcomes, culprits, kind):
    errors = [outcome for rank, outcome in enumerate(outcomes) if rank not in culprits]
    for outcome in errors:
        assert isinstance(outcome.error, kind) and outcome.status == 1, outcome
    return [outcome.error for outcome in errors]


def struck(fault, culprits, place, size=3, but=(), **limits):
    main = jobs.in_block(faults.strike(fault, culprits, place), timeouts=Timeouts(**limits))
    return jobs.outcomes_of(main, size, but=but)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("place", faults.PLACES)
def test_an_exception_reaches_every_rank_with_its_traceback(place, culprit):
    outcomes = struck(faults.raise_key_error, [culprit], place)
    assert type(outcomes[culprit].error) is KeyError
    for failure in survivors(outcomes, [culprit], RankFailure):
        assert (failure.rank, failure.kind) == (culprit, "exception")
        assert "in raise_key_error" in failure.remote_traceback
        assert f"rank {culprit} ({failure.host}) raised KeyError: 'label'" in str(failure)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("place", faults.PLACES)
def test_a_killed_rank_is_named(place, culprit):
    for failure in survivors(struck(faults.die, [culprit], place), [culprit], RankFailure):
        assert (failure.rank, failure.kind) == (culprit, "died")


@pytest.mark.parametrize("fault", [faults.die, faults.raise_key_error])
@pytest.mark.parametrize("culprits", [[0, 1], [1, 5]])
def test_when_two_fail_together_a_guilty_one_is_named(fault, culprits):
    for failure in survivors(struck(fault, culprits, "backward", 7), culprits, RankFailure):
        assert failure.rank in culprits


def test_loader_workers_do_not_hide_a_death():
    def rank(ctx):
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
        next(batches)
        if ctx.rank == 0:
            for worker in psutil.Process().children():
                worker.suspend()  # so that they outlive it for as long as the test lasts
            faults.die()
        ctx.barrier()

    outcomes = jobs.outcomes_of(jobs.in_block(rank), 3, but=[0])
    assert {(e.rank, e.kind) for e in survivors(outcomes, [0], RankFailure)} == {(0, "died")}


@pytest.mark.parametrize("fault", [faults.die, faults.raise_key_error])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_fault_while_entering_is_named_and_the_next_block_works(fault, culprit):
    class Faulty(TorchBackend):
        def start(self, info, **options):
            return fault() if info.rank == culprit else super().start(info, **options)

    def main():
        with pytest.raises((RankFailure, KeyError)) as caught:
            DistributedContext.auto(backend=Faulty()).open()
        if fault is faults.raise_key_error:
            assert jobs.in_block(lambda ctx: ctx.all_reduce(1))() == 3
        raise caught.value

    for failure in survivors(jobs.outcomes_of(main, 3), [culprit], RankFailure):
        assert failure.rank == culprit


@pytest.mark.parametrize(
    ("fault", "culprit"), [(faults.die, 1), (faults.die, 3), (faults.freeze, 0), (faults.freeze, 3)]
)
@pytest.mark.parametrize("group", ["the exchange's", "the default", "a split's"])
def test_a_fault_while_gloo_connects_frees_the_rest(group, fault, culprit):
    def main():
        get = PollingStore.get

        def get_address(store, key):  # this rank's own is out, so its peers go on to connect
            keys = {
                "the exchange's": r"/\d-\d/",
                "the default": "backend/",
                "a split's": "/distctx-",
            }
            if os.environ["RANK"] == str(culprit) and re.search(keys[group], f"/{key}"):
                fault()
            return get(store, key)

        PollingStore.get = get_address
        with DistributedContext.auto(timeouts=Timeouts(unresponsive=4, grace=math.inf)) as ctx:
            ctx.split(ctx.rank == 2)
            ctx.barrier()

    for failure in survivors(jobs.outcomes_of(main, 4, but=[culprit]), [culprit], RankFailure):
        assert failure.rank == culprit


def test_a_frozen_leaders_store_does_not_hold_a_rank_that_makes_its_own_group():
    def rank(ctx):
        ctx.barrier()
        if ctx.rank == 0:
            faults.freeze()
        jobs.wait_for("frozen")
        dist.new_group()

    main = jobs.in_block(rank, timeouts=Timeouts(unresponsive=4, grace=math.inf))
    with jobs.Job(main, 2) as job:
        leader = psutil.Process(job.processes[0].pid)
        jobs.until(lambda: leader.status() == psutil.STATUS_STOPPED)
        job.announce("frozen")
        (failure,) = survivors(job.finish(but=[0]), [0], RankFailure)
    assert (failure.rank, failure.kind) == (0, "unresponsive")


@pytest.mark.parametrize(
    ("fault", "culprit", "place"),
    [(faults.freeze, 0, "backward"), (faults.hold_the_gil, 1, "leaving")],
)
def test_a_silent_rank_is_warned_of_and_then_named(fault, culprit, place):
    outcomes = struck(fault, [culprit], place, 6, but=[culprit], unresponsive=4)
    for failure in survivors(outcomes, [culprit], RankFailure):
        assert (failure.rank, failure.kind) == (culprit, "unresponsive")
    assert re.search(rf"rank {culprit} \(.*\) has been silent", outcomes[5].output)


def test_a_frozen_rank_does_not_hold_up_the_news_of_another():
    def rank(ctx):
        ctx.barrier()
        if ctx.rank == 0:
            faults.freeze()
        jobs.wait_for("fault")
        return {}["label"] if ctx.rank == 3 else time.sleep(600)

    outcomes = jobs.outcomes_of(jobs.in_block(rank), 7, but=[0])
    assert {failure.rank for failure in survivors(outcomes, [0, 3], RankFailure)} == {3}


@pytest.mark.parametrize(
    "place",
    ["a context call", "a split's call", "backward", "a raw collective", "an async collective"],
)
def test_a_late_rank_gets_one_warning_with_its_stack_then_a_timeout(place):
    outcomes = struck(faults.be_late, [1], place, stall=1.5, collective=3.5)
    for timeout in survivors(outcomes, [], CollectiveTimeout):
        assert timeout.missing == [1] and "in be_late" in str(timeout)
    assert outcomes[0].output.count("for rank 1") == 1 and "time.sleep(600)" in outcomes[0].output


def test_a_late_rank_is_found_from_a_ddp_model_that_the_user_wrapped():
    def rank(ctx):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        return faults.be_late() if ctx.rank == 1 else model(torch.ones(2)).sum().backward()

    outcomes = jobs.outcomes_of(jobs.in_block(rank, timeouts=Timeouts(collective=3)), 2)
    assert survivors(outcomes, [], CollectiveTimeout)[0].missing == [1]


def test_a_barriers_own_timeout_lists_every_absent_rank():
    def rank(ctx):
        ctx.barrier()
        if ctx.rank == 3:
            faults.freeze()
        return time.sleep(600) if ctx.rank == 1 else ctx.barrier(timeout=2)

    for timeout in survivors(
        jobs.outcomes_of(jobs.in_block(rank), 5, but=[3]), [3], CollectiveTimeout
    ):
        assert timeout.missing == [1, 3] and "rank 3  no answer" in str(timeout)


def train(ctx, batches, skip=lambda step: False):
    model = ctx.wrap_ddp(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    steps = 0
    for step in batches:
        loss = model(torch.randn(3, 2)).sum()
        if not skip(step):
            loss.backward()
            steps += 1
    return ctx.all_gather(steps)


@pytest.mark.parametrize("batches", [1, 2, 5])
def test_uneven_batches_name_the_rank_that_ran_out(batches):
    main = jobs.in_block(lambda ctx: train(ctx, range(batches - (ctx.rank == 2))))
    for mismatch in survivors(jobs.outcomes_of(main, 3), [], CollectiveMismatch):
        # One waiting rank proves the mismatch, so the other may still be on its way to the sync.
        assert re.search(r"(?s)gradient sync.*\n  rank 2 \([^\n]*all_gather", str(mismatch))
    even = jobs.run(lambda ctx: train(ctx, ctx.lockstep(range(batches - (ctx.rank == 2)))), 3)
    assert even == [[batches - 1] * 3] * 3


def test_a_rank_that_skips_backward_is_named_unless_all_decide_together():
    main = jobs.in_block(lambda ctx: train(ctx, range(5), lambda s: (s, ctx.rank) == (2, 1)))
    for mismatch in survivors(jobs.outcomes_of(main, 3), [], CollectiveMismatch):
        assert "\n  rank 1 (" in str(mismatch)
    agreed = jobs.run(
        lambda ctx: train(ctx, range(5), lambda s: ctx.any((s, ctx.rank) == (2, 1))), 3
    )
    assert agreed == [[4] * 3] * 3


def test_ranks_that_wait_in_different_groups_are_a_mismatch():
    def rank(ctx):
        half = ctx.split(ctx.rank % 2)
        return half.barrier() if ctx.rank == 1 else None

    for mismatch in survivors(jobs.outcomes_of(jobs.in_block(rank), 6), [], CollectiveMismatch):
        assert "split.barrier()" in str(mismatch) and "leaving the block" in str(mismatch)


def test_a_finally_barrier_does_not_hide_the_exception():
    def rank(ctx):
        body = faults.strike(faults.raise_key_error, [1], "backward")
        try:
            body(ctx)
        finally:
            ctx.barrier()

    outcomes = jobs.outcomes_of(jobs.in_block(rank), 3)
    assert type(outcomes[1].error) is KeyError
    for failure in survivors(outcomes, [1], RankFailure):
        assert failure.rank == 1 and "KeyError: 'label'" in str(failure)


def test_a_failed_context_stays_failed_even_if_the_error_is_swallowed(tmp_path):
    def rank(ctx):
        if ctx.rank == 1:
            raise KeyError
        with contextlib.suppress(BaseException):
            time.sleep(600)
        for call in (ctx.barrier, lambda: ctx.save({}, tmp_path / "wrong.pt")):
            with pytest.raises(RankFailure):
                call()
        jobs.announce("checked")

    with jobs.Job(jobs.in_block(rank), 2) as job:
        assert survivors(job.finish(), [1], RankFailure)[0].rank == 1
    assert not list(tmp_path.iterdir())


def test_a_rank_that_will_not_leave_prints_the_report_and_ends():
    def rank(ctx):
        while ctx.rank == 0:
            with contextlib.suppress(BaseException):
                jobs.announce("stubborn")
                time.sleep(600)
        jobs.wait_for("stubborn")
        raise KeyError("label")

    stubborn, _ = jobs.outcomes_of(jobs.in_block(rank, timeouts=Timeouts(grace=1)), 2)
    assert stubborn.status == 1 and stubborn.error is None
    assert "KeyError: 'label'" in stubborn.output and "still inside the block" in stubborn.output


def test_our_own_write_is_not_interrupted(tmp_path):
    class Slow:
        def __reduce__(self):
            jobs.announce("writing")
            jobs.until(lambda: DistributedContext.current()._session.state.failure.error)
            time.sleep(0.2)  # room for an interrupt that must not come
            jobs.announce("written")
            return int, ()

    def rank(ctx):
        ctx.save(Slow(), tmp_path / "file.pt")
        jobs.wait_for("writing")
        raise KeyError

    with jobs.Job(jobs.in_block(rank), 2) as job:
        assert survivors(job.finish(), [1], RankFailure) and jobs.happened("written", job.dir)
    assert not list(tmp_path.iterdir())  # the values may be wrong, so it was called off


@pytest.mark.parametrize("receivers", [[0], [0, 1, 2]])
def test_one_ctrl_c_ends_all_ranks_even_in_a_raw_deadlock(receivers):
    def rank(ctx):
        jobs.announce(f"blocking{ctx.rank}")
        dist.recv(torch.ones(1), (ctx.rank + 1) % 3)

    with jobs.Job(jobs.in_block(rank), 3) as job:
        for each in range(3):
            job.wait_for(f"blocking{each}")
        job.signal(signal.SIGINT, receivers)
        errors = survivors(job.finish(), [], (KeyboardInterrupt, RankFailure))
    assert all("KeyboardInterrupt" in repr(error) for error in errors)


def test_an_exit_status_other_than_zero_is_a_failure():
    def rank(ctx):
        return ctx.barrier() if ctx.rank == 0 else sys.exit(3)

    assert "SystemExit: 3" in str(
        survivors(jobs.outcomes_of(jobs.in_block(rank), 2), [1], RankFailure)[0]
    )


def test_a_backend_whose_abort_raises_does_not_leave_a_rank_hanging():
    class Broken(TorchBackend):
        def abort(self):
            raise OSError("cannot abort")

    main = jobs.in_block(
        faults.strike(faults.be_late, [1], "a raw collective"),
        backend=Broken(),
        timeouts=Timeouts(collective=3, grace=1),
    )
    blocked = jobs.outcomes_of(main, 2)[0]
    assert blocked.status == 1 and "cannot abort" in blocked.output


@pytest.mark.parametrize("width", [4, 1])
def test_one_models_gradients_are_never_averaged_with_anothers(width):
    def rank(ctx):
        models = [ctx.wrap_ddp(nn.Linear(4, size)) for size in (4, width)]
        for step in range(6):
            for model in models[: 1 if step == 3 + ctx.rank else 2]:
                model(torch.ones(4)).sum().backward()

    for mismatch in survivors(jobs.outcomes_of(jobs.in_block(rank), 2), [], CollectiveMismatch):
        assert "gradient sync of model 2" in str(mismatch)
    with pytest.raises(CollectiveMismatch, match="gradient sync"):
        simulate(rank, 2)


def test_a_nested_block_on_the_leader_alone_is_a_mismatch_on_every_rank():
    def rank(ctx):
        if ctx.is_leader:
            with DistributedContext.auto():
                pass

    for mismatch in survivors(jobs.outcomes_of(jobs.in_block(rank), 3), [], CollectiveMismatch):
        assert re.search(r"rank 0 \(.*a nested one", str(mismatch))
        assert "leader_only" in str(mismatch)


def test_a_syntax_error_is_reported_by_its_name():
    def rank(ctx):
        return ctx.barrier() if ctx.rank == 0 else compile("1 +", "config.py", "exec")

    (failure,) = survivors(jobs.outcomes_of(jobs.in_block(rank), 2), [1], RankFailure)
    assert "raised SyntaxError: invalid syntax" in str(failure).splitlines()[0]


def test_cleaning_up_after_a_broken_connection_is_not_interrupted():
    def rank(ctx):
        ctx.barrier()
        if ctx.rank == 1:
            jobs.wait_for("cleaning")
            raise KeyError("bad batch")
        try:
            raise RuntimeError("Connection closed by peer")
        finally:
            jobs.announce("cleaning")
            jobs.until(lambda: ctx._session.state.failure.error)
            signal.raise_signal(signal.SIGURG)  # as the watchdog does, again and again
            try:
                raise FileNotFoundError("handled by the cleaning code itself")
            except FileNotFoundError:
                signal.raise_signal(signal.SIGURG)
            print("cleaned up")

    leader, _ = jobs.outcomes_of(jobs.in_block(rank), 2)
    assert "cleaned up" in leader.output and "rank 1" in str(leader.error)


def test_an_interrupt_that_python_discards_is_sent_again_and_not_printed():
    def wait_in_a_callback():
        jobs.announce("finalizing")
        time.sleep(jobs.DEADLINE)

    def rank(ctx):
        if ctx.rank == 1:
            jobs.wait_for("finalizing")
            raise KeyError("bad batch")
        weakref.finalize(set(), wait_in_a_callback)  # as a loader's queues have
        time.sleep(jobs.DEADLINE)

    leader, _ = jobs.outcomes_of(jobs.in_block(rank), 2)
    assert "rank 1" in str(leader.error) and "Interrupt" not in leader.output
