import os
import resource
import signal
import stat
import threading

import pytest
import torch

from distctx import CheckpointError
from distctx.testing import fake_context
from tests import jobs
from tests.contract import Colour


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    def main():
        ctx, path = fake_context(), tmp_path / "model.pt"
        ctx.save("old", path)
        with pytest.raises(CheckpointError, match="lock"):
            ctx.save([torch.ones(9), threading.Lock()], path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(CheckpointError, match="File too large"):
            ctx.save(torch.ones(100_000), path)
        return ctx.load(path), os.listdir(tmp_path)

    assert jobs.alone(main) == ("old", ["model.pt"])


def test_a_saved_file_has_the_mode_of_a_plain_write_and_links_are_followed(tmp_path):
    ctx, mode = fake_context(), lambda name: stat.S_IMODE((tmp_path / name).stat().st_mode)
    (tmp_path / "plain").write_text("")
    ctx.save(1, tmp_path / "new")
    assert mode("new") == mode("plain")
    (tmp_path / "new").chmod(0o640)
    (tmp_path / "link").symlink_to("new")
    ctx.save(2, tmp_path / "link")
    assert mode("new") == 0o640 and (tmp_path / "link").is_symlink()
    assert torch.load(tmp_path / "new") == 2


def test_loading_runs_no_code_unless_asked(tmp_path):
    ctx = fake_context()
    ctx.save(Colour.RED, tmp_path / "file.pt")
    with pytest.raises(CheckpointError, match=r"contract\.Colour.*add_safe_globals"):
        ctx.load(tmp_path / "file.pt")
    assert ctx.load(tmp_path / "file.pt", weights_only=False) is Colour.RED


def test_only_the_leader_writes(tmp_path):
    fake_context(1, 2).save(1, tmp_path / "file.pt")
    assert not list(tmp_path.iterdir())
