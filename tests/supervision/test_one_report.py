"""However a job fails, its cause is printed once, and in one piece."""

import re
import sys

import pytest

from tests import jobs
from tests.launchers import test_slurm

RUN = (sys.executable, "-m", "distctx", "run")
SCRIPT = """\
import os, signal, sys, time, torch, distctx
with distctx.DistributedContext.auto() as ctx:
    model = torch.nn.Linear(8, 1)
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(3):
        is_odd = (ctx.rank, step) == (ctx.world_size // 2, 1)
        {fault}
        engine.backward(engine(torch.ones(8)).sum())
        engine.step()
"""
WRONG_SHAPE = "engine(torch.ones(8 - is_odd))"
#: Each has its line, its exit status, how many tracebacks it gives, and its advice's last words.
FAULTS = {
    "an exception": (WRONG_SHAPE, 1, 1, "cannot be multiplied (1x7 and 8x1)\n"),
    "a death": ("is_odd and os.kill(os.getpid(), 9)", 137, 0, "or an out-of-memory kill."),
    "a freeze": ("is_odd and os.kill(os.getpid(), 19)", 1, 1, "Timeouts(unresponsive=...)."),
    "another call": ("ctx.all_gather(1) if is_odd else ctx.barrier()", 1, 1, "ctx.any(...)."),
    "a skipped step": ("if is_odd: continue", 1, 1, "ctx.any(...)."),
    "a late rank": ("time.sleep(600 * is_odd); ctx.barrier(timeout=2)", 1, 1, "(collective=...)."),
    "a usage error": ("ctx.loader([1], train=False, tail='pad')", 1, 1, "UsageError: "),
    "a launch error": ("pass", 1, 1, "LaunchError: "),
    "an exit": ("is_odd and sys.exit(99)", 99, 0, "exited with status 99"),
}


def write(folder, fault):
    (folder / "train.py").write_text(SCRIPT.format(fault=fault))
    return folder / "train.py"


@pytest.mark.parametrize("kind", FAULTS)
def test_four_ranks_print_one_traceback_and_all_of_the_advice(kind, tmp_path):
    fault, status, tracebacks, advice = FAULTS[kind]
    path, env = write(tmp_path, fault), {"DISTCTX_TIMEOUT_UNRESPONSIVE": 8} if "19" in fault else {}
    if kind == "a launch error":
        path.write_text(path.read_text().replace("auto()", "auto(device='cuda:7')"))
    output = jobs.command(*RUN, "-n", 4, path, status=status, env=env)
    assert output.count("Traceback") == tracebacks and advice in output, output
    assert not re.search(r"pair closure|Connection closed|distctx/\w+[/.]", output), output
    assert output.splitlines()[-1].startswith("distctx run: the job has failed: rank ")
    if kind == "an exception":
        assert len(output.splitlines()) <= 30, output
        assert re.search(rf"rank 2: .*, at {path}:7$", output.splitlines()[-1])


def test_the_log_files_keep_the_symptom_and_our_own_frames(tmp_path):
    env = {"DISTCTX_LOG_DIR": tmp_path}
    output = jobs.command(*RUN, "-n", 2, write(tmp_path, WRONG_SHAPE), status=1, env=env)
    assert output.count("Traceback") == 1 and "distctx/training" not in output
    assert "distctx/training/engine.py" in (tmp_path / "rank-1.log").read_text()
    assert "RankFailure: rank 1" in (tmp_path / "rank-0.log").read_text()


@pytest.mark.launcher
@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_under_other_launchers_no_two_reports_interleave(launcher, tmp_path, monkeypatch):
    path = write(tmp_path, WRONG_SHAPE)
    with jobs.reserved_port() as port:
        words = jobs.torchrun(port, "--nproc-per-node=4", path)
        if launcher == "srun":
            test_slurm.use_test_cluster(monkeypatch)
            words = ("srun", "-N2", "-n4", "--overcommit", sys.executable, path)
        output = jobs.command(*words, status=None)
    frames = r"Traceback \(most recent call last\):\n(?:  .*\n)+"
    theirs = re.findall(frames + r"distctx.errors.RankFailure: rank 2 .*\n(?:  \| .*\n)+", output)
    assert len(theirs) == 3 and all("(1x7 and 8x1)" in each.splitlines()[-1] for each in theirs)
    assert len(re.findall(frames + "RuntimeError: (?:addmm: )?mat1", output)) == 1, output
    assert not re.search(r"pair closure|distctx/\w+[/.]", output), output


def test_the_exception_keeps_the_symptom_as_its_context():
    def main():
        try:
            jobs.in_block(lambda ctx: ctx.barrier() if ctx.is_leader else {}[0])()
        except Exception as error:
            return type(error).__name__, error.__suppress_context__, error.__context__ is not None

    assert jobs.values(jobs.outcomes_of(main, 2))[0] == ("RankFailure", True, True)
