"""Against the throw-away cluster of .ci/slurm, and never against a real one."""

import contextlib
import os
import shlex
import subprocess
import sys

import pytest

from tests import jobs
from tests.launchers.conftest import DIGITS, SCRIPT, assert_trained, need

pytestmark = pytest.mark.launcher
TRAIN = shlex.join(DIGITS)


def use_test_cluster(monkeypatch):
    conf = os.environ.get("DISTCTX_TEST_SLURM_CONF")
    need("srun", conf)
    monkeypatch.setenv("SLURM_CONF", conf)


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    use_test_cluster(monkeypatch)


@contextlib.contextmanager
def batch(folder, script, *options):
    """Yields the job's id, its output so far, and the `sbatch` that waits for it."""
    log = folder / "job.log"
    log.write_text("")
    words = ("sbatch", "--wait", "--parsable", f"--output={log}", *options, "--wrap", script)
    with jobs.Command(*words, cwd=folder) as waiting:
        job = jobs.until(lambda: waiting.output.strip(), "a job id")
        try:
            yield job, log.read_text, waiting
        finally:
            subprocess.run(["scancel", "--quiet", job], timeout=60, check=False)


def output_of(folder, script, *options):
    """Waits for a mark, as `sbatch --wait` polls only every few seconds."""
    with batch(folder, f"{script}; echo status $?", *options) as (_, log, _):
        jobs.until(lambda: "status " in log(), "the job to end", 240)
    assert "status 0" in log(), log()
    return log()


def test_srun(tmp_path):
    assert_trained(jobs.command("srun", "-N2", "-n2", *DIGITS, cwd=tmp_path), 2)


def test_sbatch_without_srun_is_one_rank_and_a_hint(tmp_path):
    output = output_of(tmp_path, TRAIN, "-n4")
    assert_trained(output, 1)
    assert "Start the script with srun" in output


def test_srun_torchrun_has_torchruns_ranks(tmp_path):
    with jobs.reserved_port() as port:
        torchrun = jobs.torchrun(port, "--nproc-per-node=2", *DIGITS[1:])
        assert_trained(jobs.command("srun", "-n1", *torchrun, cwd=tmp_path), 2)


def test_two_blocks_run_and_then_a_killed_rank_is_named():
    output = jobs.command("srun", "-N2", "-n3", sys.executable, SCRIPT, "kill", 0, status=None)
    assert output.count("block 1: slurm 3/2") == 3 and output.count("that rank 0 died") == 2


def test_sbatch_with_srun_saves_on_its_warning_and_the_next_job_finishes(tmp_path):
    with batch(tmp_path, f"srun {TRAIN} --epochs=9999; echo status $?", "-N2") as (job, log, _):
        jobs.until(lambda: list(tmp_path.glob("runs/digits/step-*")), "a first epoch", 240)
        jobs.command("scancel", "--signal=USR1", job)
        jobs.until(lambda: "status " in log(), "the job to end")
    assert "status 0" in log() and "stopped at step" in log(), log()
    step = int(log().split("stopped at step ")[1].split(";")[0])
    output = output_of(tmp_path, f"srun {TRAIN} --epochs={step // 23 + 6}", "-N2")
    assert f"resumed at step {step}" in output
    assert_trained(output, 2)
