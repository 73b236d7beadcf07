"""`distctx run` on a card: its parent touches none, and so a restart gets over a device's error."""

import os
import sys
import textwrap

import pytest

from tests import jobs
from tests.gpu import pretend

RUN = (sys.executable, "-m", "distctx", "run")


@pytest.mark.skipif(not pretend.AVAILABLE, reason="this torch cannot pretend a device")
def test_there_is_a_rank_for_each_card_and_the_parent_asks_none(tmp_path):
    (tmp_path / "cards.py").write_text(
        textwrap.dedent("""
        import os, torch
        from tests.gpu import pretend

        pretend.install(count=3)
        module = torch.get_device_module(pretend.NAME)

        def noting(function):
            def call(*args):
                with open("asked", "a") as file:
                    print(os.getpid(), file=file)
                return function(*args)
            return call

        for name in ("device_count", "current_device", "set_device", "get_device_properties"):
            setattr(module, name, noting(getattr(module, name)))
    """)
    )
    (tmp_path / "train.py").write_text("import os; print(os.getppid(), os.environ['WORLD_SIZE'])")
    output = jobs.command(
        *RUN, "--preload", "cards", "train.py", cwd=tmp_path, env={"PYTHONPATH": jobs.ROOT}
    )
    (parent, size), *others = (line.split() for line in output.splitlines()[-3:])
    assert size == "3" and others == [[parent, size]] * 2
    assert parent not in (tmp_path / "asked").read_text().split()


@pytest.mark.gpu
def test_a_restart_gets_over_a_kill_and_a_cuda_error(real_card, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import os, signal, torch, distctx
        attempt = int(os.environ["DISTCTX_RESTART_COUNT"])
        with distctx.DistributedContext.auto() as ctx:
            values = torch.ones(4, device=ctx.device)
            if attempt == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if attempt == 1:
                values[torch.tensor([99], device=ctx.device)].item()
            print("attempt", attempt, "on", ctx.device.type, ctx.all_reduce(values).sum().item())
    """)
    )
    cards = {"CUDA_VISIBLE_DEVICES": os.environ["DISTCTX_TEST_VISIBLE_DEVICES"]}
    words = (*RUN, "-n", 1, "--max-restarts", 2, tmp_path / "train.py")
    output = jobs.command(*words, cwd=jobs.ROOT, env=cards)
    assert "attempt 2 on cuda 4.0" in output and "CUDA error" in output
