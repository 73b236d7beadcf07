import concurrent.futures
import importlib
import os
import signal
import sys
import time

import pytest
import torch
import torch.backends.cudnn

import distctx
from distctx import RankFailure, UsageError
from distctx.supervision import shipping
from tests import jobs

NOTEBOOK = """
import dataclasses, distctx

@dataclasses.dataclass
class Score:
    rank: int

def rank(ctx, base, *, scale):
    return ctx.all_gather(Score(base + scale * ctx.rank))

print(distctx.spawn(rank, 2, args=(1,), kwargs={"scale": 10})[1] == [Score(1), Score(11)])
"""

SPAWNS_ON_IMPORT = """
import os, distctx
os.environ["DEPTH"] += "+"
assert len(os.environ["DEPTH"]) < 3
def rank(ctx): ...
distctx.spawn(rank, 1)
"""

SLEEPS = """
import time, distctx
def rank(ctx):
    print("in the block", flush=True)
    time.sleep(600) if ctx.rank else ctx.barrier()
distctx.spawn(rank, 2)
"""


def test_functions_and_classes_with_no_file_behind_them_work():
    assert jobs.command(sys.executable, "-c", NOTEBOOK).strip() == "True"


def test_the_first_cause_is_raised_with_its_line():
    with pytest.raises(KeyError) as caught:
        distctx.spawn(lambda ctx: {}["label"] if ctx.rank else ctx.barrier(), 2)
    assert "raised on rank 1" in str(caught.value.__cause__)
    assert 'test_spawn.py", line' in str(caught.value.__cause__)


def test_an_error_that_only_follows_from_the_first_cause_does_not_replace_it():
    def rank(ctx):
        try:
            {}["label"] if ctx.rank else ctx.barrier()
        except RankFailure:
            raise ValueError("could not go on") from None

    with pytest.raises(KeyError, match="label"):
        distctx.spawn(rank, 2)


@pytest.mark.parametrize(
    ("number", "kind", "words"),
    [
        (signal.SIGKILL, "died", "SIGKILL"),
        (40, "died", "signal 40"),
        (signal.SIGSTOP, "unresponsive", "silent"),
    ],
)
def test_a_rank_that_dies_or_freezes_is_named_and_reaped(number, kind, words, tmp_path):
    def rank(ctx):
        if ctx.rank == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), number)
        ctx.barrier()

    with pytest.raises(RankFailure, match=words) as caught:
        distctx.spawn(rank, 2, timeouts=distctx.Timeouts(unresponsive=4))
    assert (caught.value.rank, caught.value.kind) == (0, kind)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: None, distctx.CollectiveMismatch),
        (lambda: time.sleep(600), distctx.CollectiveTimeout),
    ],
)
def test_a_rank_that_leaves_early_or_is_late_is_named(fault, error):
    def rank(ctx):
        return fault() if ctx.rank else ctx.barrier(timeout=5)

    with pytest.raises(error, match=r"rank 1 \("):
        distctx.spawn(rank, 2)


@pytest.mark.parametrize("how", ["terminal", "notebook", "parent killed"])
def test_no_rank_outlives_an_interrupted_parent(how):
    with jobs.Command(sys.executable, "-c", SLEEPS) as parent:
        parent.wait_for("in the block", 2)
        send = os.killpg if how == "terminal" else os.kill
        send(parent.process.pid, signal.SIGKILL if how == "parent killed" else signal.SIGINT)
        assert parent.finish() != 0
        jobs.until(lambda: not parent.descendants(), "the ranks to end")


def test_it_runs_on_any_thread_and_leaves_the_callers_signals_as_they_were():
    def main():
        def handler(number, frame):
            raise AssertionError("no signal was sent")

        signal.signal(signal.SIGTERM, handler)
        before = list(map(signal.getsignal, signal.valid_signals()))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            on_a_thread = pool.submit(distctx.spawn, lambda ctx: ctx.rank + 10, 1)
            assert distctx.spawn(lambda ctx: ctx.rank, 1) + on_a_thread.result() == [0, 10]
        assert list(map(signal.getsignal, signal.valid_signals())) == before
        assert signal.set_wakeup_fd(-1) == -1

    jobs.alone(main)


def test_a_rank_that_exits_with_no_result_is_named_whatever_its_status():
    with pytest.raises(RankFailure, match="rank 0: it exited before the function had returned"):
        distctx.spawn(lambda ctx: os._exit(0), 1)


def test_a_module_that_spawns_on_import_does_not_spawn_without_end(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(SPAWNS_ON_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DEPTH", "")
    with pytest.raises(UsageError, match=r"spawn again, at eager.py:\d+"):
        importlib.import_module("eager")


def test_under_a_launcher_it_is_refused_unless_separate_jobs_are_meant(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(distctx.LaunchError, match=r"started 2 processes.*separate job"):
        distctx.spawn(print, 1)
    monkeypatch.setenv("DISTCTX_LAUNCHER", "single")
    assert distctx.spawn(lambda ctx: (ctx.rank, ctx.world_size), 1) == [(0, 1)]


def test_bad_arguments_are_named():
    with pytest.raises(UsageError, match="timeouts=5 is not"):
        distctx.spawn(print, 1, timeouts=5)
    with pytest.raises(UsageError, match="nproc=0"):
        distctx.spawn(print, 0)
    with pytest.raises(UsageError, match="no option nprocs="):
        distctx.spawn(print, 1, nprocs=2)
    with pytest.raises(UsageError, match="cannot send"):
        distctx.spawn(print, 1, args=((x for x in ()),))


def test_a_function_may_mention_torchs_backends():
    def rank(ctx):
        return torch.backends.cudnn.benchmark, torch.backends.cuda.is_built()

    assert shipping.loads(shipping.dumps(rank))(None) == rank(None)
