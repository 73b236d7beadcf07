"""Ranks that stand still are reported with their stacks, and never ended."""

import code
import os
import sys
import time

import pytest

from distctx import DistributedContext, Timeouts
from tests import jobs


def until_said(words, rank=0):
    """Blocks in one call, so that the stack stands still, until a rank's output has `words`."""
    log = os.path.join(os.environ["JOB_DIR"], f"{rank}.out")
    os.system(
        f"timeout {jobs.DEADLINE} sh -c 'until grep -q \"{words}\" {log}; do sleep 0.1; done'"
    )


def outputs(fn, size, **limits):
    def rank(ctx):
        ctx.barrier()
        with DistributedContext.auto(timeouts=Timeouts(**limits)):
            fn(ctx)

    outcomes = jobs.outcomes_of(jobs.in_block(rank), size)
    jobs.values(outcomes)
    return [outcome.output for outcome in outcomes]


@pytest.mark.parametrize("where", ["a save", "a shared guard", "the exit"])
def test_a_stuck_rank_is_named_while_the_rest_wait_with_no_deadline(where, tmp_path):
    def rank(ctx):
        if ctx.rank == 1:
            until_said("no deadline")
            time.sleep(1.5)  # past `collective`
        if where == "a save":
            ctx.checkpoints(tmp_path, {"progress": {}}).save(1)
        if where == "a shared guard":
            ctx.from_leader(int)

    said = outputs(rank, 3, stall=1, collective=2)[0]
    assert said.count("for rank 1") == 1 and "in until_said" in said


@pytest.mark.parametrize(("size", "who"), [(1, "rank 0"), (3, "ranks 0-2")])
def test_a_job_that_is_stuck_on_all_ranks_is_reported_once(size, who):
    def rank(ctx):
        until_said("The job goes on")
        ctx.barrier()

    said = "".join(outputs(rank, size, stuck=2))
    assert said.count("may be stuck") == 1
    assert f"{who} may be stuck" in said and "in until_said" in said


@pytest.mark.parametrize("size", [1, 2])
def test_ranks_that_keep_moving_are_not_stuck(size):
    def rank(ctx):
        for _ in range(10):
            time.sleep(0.3)
            ctx.barrier()

    assert outputs(rank, size, stuck=2) == [""] * size


@pytest.mark.parametrize("size", [1, 2])
def test_a_prompt_is_stuck_only_while_it_runs_something(size):
    def rank(ctx):
        lines = iter(["print('typed', flush=True)", "until_said('The job goes on')"])

        def read(prompt):
            if "typed" not in jobs.my_output():
                time.sleep(2.5)
            if (line := next(lines, None)) is None:
                raise EOFError
            return line

        code.interact("", read, {"until_said": until_said})

    before, _, after = outputs(rank, size, stuck=1.5)[0].partition("typed")
    assert "stuck" not in before and "may be stuck" in after


def test_a_debugger_is_not_stuck():
    def rank(ctx):
        reading, writing = os.pipe()
        sys.stdin = os.fdopen(reading)
        os.write(writing, b"!time.sleep(2.5)\ncontinue\n")
        breakpoint()

    (said,) = outputs(rank, 1, stuck=1)
    assert "(Pdb)" in said and "may be stuck" not in said
