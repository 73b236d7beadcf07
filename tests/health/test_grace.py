"""The watchdog does its work whatever the user's streams, logging and backend do."""

import contextlib
import logging
import os
import signal
import threading
import time

import pytest

from distctx import DistributedContext, Timeouts, TorchBackend
from tests import faults, jobs


@pytest.mark.parametrize("how", faults.SPOILED_STDERR)
def test_grace_is_kept_with_no_usable_stderr(how):
    def rank(ctx):
        if ctx.rank == 1:
            jobs.wait_for("stubborn")
            raise KeyError("label")
        faults.spoil_stderr(how)
        while True:
            with contextlib.suppress(BaseException):
                jobs.announce("stubborn")
                time.sleep(600)

    stubborn, _ = jobs.outcomes_of(jobs.in_block(rank, timeouts=Timeouts(grace=1)), 2)
    assert (stubborn.status, stubborn.error) == (1, None)
    assert how != "closed" or "KeyError: 'label'" in stubborn.output


@pytest.mark.parametrize("how", ["raises", "blocks"])
def test_logging_that_fails_on_the_watchdogs_thread_ends_no_job(how):
    def rank(ctx):
        def only_on_the_main_thread(record):
            if threading.current_thread() is not threading.main_thread():
                jobs.announce("logging")
                return {}["step"] if how == "raises" else time.sleep(600)
            return True

        logging.getLogger("distctx").addFilter(only_on_the_main_thread)
        ctx.barrier()
        with DistributedContext.auto(timeouts=Timeouts(stall=0.5, unresponsive=3)):
            if ctx.rank == 1:
                jobs.wait_for("logging")
                time.sleep(4 if how == "blocks" else 1)

    outcomes = jobs.outcomes_of(jobs.in_block(rank), 2)
    assert jobs.values(outcomes) == [None, None]
    assert how == "blocks" or "for rank 1" in outcomes[0].output


def test_an_abort_that_blocks_is_ended_with_the_report():
    class Blocking(TorchBackend):
        def abort(self):
            time.sleep(600)

    main = jobs.in_block(
        faults.strike(faults.raise_key_error, [1], "sleep"),
        backend=Blocking(),
        timeouts=Timeouts(grace=1),
    )
    for outcome in jobs.outcomes_of(main, 2):
        assert outcome.status == 1 and "still aborting its groups" in outcome.output
        assert "rank 1 (" in outcome.output and "KeyError: 'label'" in outcome.output


@pytest.mark.parametrize("size", [1, 2])
def test_a_destroy_that_blocks_is_ended_and_names_cuda_graphs(size):
    class Blocking(TorchBackend):
        def stop(self):
            time.sleep(600)

    main = jobs.in_block(lambda ctx: None, backend=Blocking(), timeouts=Timeouts(grace=1))
    for outcome in jobs.outcomes_of(main, size):
        assert outcome.status == 1 and "CUDA graph" in outcome.output


@pytest.mark.parametrize("place", ["a context call", "a raw collective"])
def test_ctrl_c_frees_a_rank_after_an_event_loop_has_had_a_signal_handler(place):
    def rank(ctx):
        go = faults.places(ctx)[place]
        if ctx.rank == 1:
            time.sleep(600)
        faults.run_an_event_loop()
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        go()

    for outcome in jobs.outcomes_of(jobs.in_block(rank), 2):
        assert "KeyboardInterrupt" in repr(outcome.error)


def test_the_wake_up_descriptor_is_left_as_it_was_found():
    def main():
        plain, (_, theirs) = signal.set_wakeup_fd, os.pipe2(os.O_NONBLOCK)
        plain(theirs)
        kept = jobs.in_block(lambda ctx: signal.set_wakeup_fd)()
        assert signal.set_wakeup_fd is plain and kept(-1) == theirs
        return plain(-1)

    assert jobs.values(jobs.outcomes_of(main, 2)) == [-1, -1]
