import pytest
from torch.torch_version import TorchVersion

from distctx import LaunchInfo, Timeouts
from distctx.runtime import process

HANDLING, NONBLOCKING = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_USE_COMM_NONBLOCKING"
RETHROW, PAUSE = "TORCH_NCCL_RETHROW_CUDA_ERRORS", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
ALWAYS = {RETHROW: "0", PAUSE: "3750"}


@pytest.mark.parametrize(
    ("version", "launcher", "environ", "expected"),
    [
        ("2.13.0", "slurm", {}, {HANDLING: "0", **ALWAYS}),
        ("2.13.0", "torchrun", {HANDLING: "1"}, {HANDLING: "0", **ALWAYS}),
        ("2.13.0", "slurm", {HANDLING: "1"}, ALWAYS),
        ("2.7.0+cu126", "slurm", {HANDLING: "3"}, {NONBLOCKING: "0", **ALWAYS}),
        ("2.7.0", "slurm", {HANDLING: "3", NONBLOCKING: "1", RETHROW: "1", PAUSE: "9"}, {}),
    ],
)
def test_what_the_user_has_set_is_kept(monkeypatch, version, launcher, environ, expected):
    timeouts = Timeouts()
    monkeypatch.setattr(process, "TORCH_VERSION", TorchVersion(version))
    monkeypatch.setattr(process.os, "environ", environ)
    assert process._nccl_settings(LaunchInfo(launcher, 0, 2), timeouts) == expected
