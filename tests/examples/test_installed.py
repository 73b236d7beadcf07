"""The digits example, installed outside the checkout."""

import os
import signal
import sys

import pytest

from tests import jobs
from tests.launchers.conftest import DIGITS, assert_trained

pytestmark = pytest.mark.install
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def install(source, folder):
    if source == "wheel":
        jobs.command(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, jobs.ROOT)
        (what,) = folder.glob("*.whl")
    elif (jobs.ROOT / ".git").exists():
        what = f"git+file://{jobs.ROOT}"
    else:
        pytest.skip("needs a git checkout")
    jobs.command(*PIP, "install", *OFFLINE, "--target", folder / "site", what)
    where = {"env": {"PYTHONPATH": folder / "site"}, "cwd": folder}
    found = jobs.command(sys.executable, "-c", "import distctx; print(distctx.__file__)", **where)
    assert found.startswith(str(folder)) and (folder / "site/distctx/py.typed").exists()
    return where


def plain(where):
    assert_trained(jobs.command(*DIGITS, **where), 1)


def nproc_with_a_sigterm(where):
    with jobs.Command(*DIGITS, "--nproc=2", "--epochs=9999", **where) as first:
        jobs.until(lambda: list(where["cwd"].glob("runs/digits/step-*")), "a first epoch", 240)
        os.kill(first.process.pid, signal.SIGTERM)
        assert first.finish() == 0, first.output
        step = int(first.output.split("stopped at step ")[1].split(";")[0])
    assert_trained(jobs.command(*DIGITS, "--nproc=2", f"--epochs={step // 23 + 6}", **where), 2)


def two_nodes(where):
    with jobs.reserved_port() as port:
        nodes = [jobs.torchrun(port, "--nnodes=2", f"--node-rank={n}", *DIGITS[1:]) for n in (0, 1)]
        with jobs.Command(*nodes[0], **where) as first, jobs.Command(*nodes[1], **where) as second:
            assert first.finish() == second.finish() == 0, first.output + second.output
            assert_trained(first.output, 2)


@pytest.mark.parametrize(
    ("source", "launch"), [("wheel", nproc_with_a_sigterm), ("wheel", two_nodes), ("git", plain)]
)
def test_it_reaches_97_percent(source, launch, tmp_path):
    launch(install(source, tmp_path))
