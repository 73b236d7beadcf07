import logging
import os
import resource
import sys

import pytest

import distctx
from distctx import LaunchError, RankFailure
from tests import jobs


def speak(ctx):
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(distctx.RankFilter(others=logging.INFO))
    logger = logging.Logger("train", logging.INFO)
    logger.addHandler(handler)
    print(f"print {ctx.rank}")
    logger.info("log %d", ctx.rank)
    os.write(2, f"native {ctx.rank}\n".encode())


def test_each_rank_has_a_file_and_the_leader_keeps_the_terminal(tmp_path):
    def main():
        for _ in range(2):
            jobs.in_block(speak)()
        print("afterwards", flush=True)

    outcomes = jobs.outcomes_of(main, 2, {"DISTCTX_LOG_DIR": tmp_path / "a b"})
    jobs.values(outcomes)
    for rank, outcome in enumerate(outcomes):
        log = (tmp_path / "a b" / f"rank-{rank}.log").read_text()
        for kind in ("print", "log", "native"):
            assert log.count(f"{kind} {rank}\n") == 2
            assert outcome.output.count(f"{kind} {rank}\n") == (2 if rank == 0 else 0)
        assert "afterwards" in outcome.output and "afterwards" not in log


@pytest.mark.parametrize(("name", "other"), [("stdout", 2), ("stderr", 1)])
def test_an_unbuffered_line_is_not_torn_by_the_other_stream(tmp_path, name, other):
    log = tmp_path / "rank-0.log"

    def rank(ctx):
        print("first half,", end=" ", file=getattr(sys, name))
        os.write(other, b"native\n")
        assert jobs.until(lambda: "native" in log.read_text())
        print("second half", file=getattr(sys, name))

    def main():
        stream = getattr(sys, name)
        stream.reconfigure(line_buffering=False, write_through=True)  # as `python -u` has it
        jobs.in_block(rank, log_dir=tmp_path)()
        return stream.line_buffering, stream.write_through

    assert jobs.values(jobs.outcomes_of(main, 1)) == [(False, True)]
    assert log.read_text().splitlines()[1:] == ["native", "first half, second half"]


def test_every_file_has_the_failure_report(tmp_path):
    def rank(ctx):
        ctx.barrier() if ctx.is_leader else {}["label"]

    outcomes = jobs.outcomes_of(jobs.in_block(rank, log_dir=tmp_path), 2)
    assert [type(outcome.error) for outcome in outcomes] == [RankFailure, KeyError]
    for log in (tmp_path / "rank-0.log", tmp_path / "rank-1.log"):
        assert "rank 1" in log.read_text() and "KeyError: 'label'" in log.read_text()


def test_the_last_words_of_a_rank_that_dies_are_kept(tmp_path):
    def rank(ctx):
        print("last words")
        os._exit(3)

    jobs.outcomes_of(jobs.in_block(rank, log_dir=tmp_path), 1)
    assert jobs.until(lambda: "last words" in (tmp_path / "rank-0.log").read_text())


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    (outcome,) = jobs.outcomes_of(jobs.in_block(speak, log_dir=tmp_path / "file"), 1)
    assert isinstance(outcome.error, LaunchError) and "log_dir" in str(outcome.error)


def test_a_full_disk_cuts_the_log_short_and_the_job_goes_on(tmp_path):
    def rank(ctx):
        for step in range(2000):
            print("step", step, "." * 100)
        return ctx.all_reduce(1)

    def main():
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return [jobs.in_block(rank, log_dir=tmp_path)() for _ in range(2)]

    assert jobs.values(jobs.outcomes_of(main, 2)) == [[2, 2]] * 2
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [20_000] * 2
