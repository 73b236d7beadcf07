import pytest

THREADS = """
import os, pytest, distctx
from unittest import mock

@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("each", [1, 10])
def test_passes(dist_ctx, each, tmp_path, mocker):
    mocker.patch("os.getlogin", return_value="someone")
    dist_ctx.assert_same(tmp_path)
    assert dist_ctx.all_reduce(each) == each * dist_ctx.world_size and os.getlogin() == "someone"

@pytest.mark.ranks(2, 3)
@mock.patch("os.getloadavg", lambda: "idle")
@mock.patch.multiple("os", ctermid=mock.DEFAULT)
@mock.patch("os.getpgrp")
def test_patch_decorators_hold_until_all_ranks_end(getpgrp, dist_ctx, **mocks):
    dist_ctx.barrier()
    assert (os.getpgrp, os.ctermid, os.getloadavg()) == (getpgrp, mocks["ctermid"], "idle")

def test_no_patch_is_left():
    assert [f.__module__ for f in (os.getloadavg, os.ctermid, os.getpgrp)] == ["posix"] * 3

def test_without_the_marker(dist_ctx):
    assert dist_ctx.world_size == 1

class TestClass:
    @pytest.mark.ranks(4, nodes=2)
    def test_without_the_fixture(self):
        assert distctx.DistributedContext.auto().num_nodes == 2

@pytest.mark.ranks(2)
def test_expects_a_mismatch(dist_ctx):
    with pytest.raises(distctx.CollectiveMismatch):
        dist_ctx.all_reduce(1, ["sum", "max"][dist_ctx.rank])

@pytest.mark.ranks(3)
def test_fails(dist_ctx):
    assert [0, 1, 2][: 3 - (dist_ctx.rank == 2)] == [0, 1, 2]
    dist_ctx.barrier()

@pytest.mark.ranks(2)
def test_skips(dist_ctx):
    if dist_ctx.rank == 1:
        pytest.skip("not on rank 1")
    dist_ctx.barrier()

@pytest.mark.ranks(2)
def test_deadlocks(dist_ctx):
    if dist_ctx.is_leader:
        dist_ctx.barrier()

@pytest.fixture
def trainer(dist_ctx):
    return dist_ctx.rank

@pytest.mark.ranks(2)
def test_fixture_needs_a_rank(trainer):
    pass
"""

PROCESSES = """
import os, pytest, torch, torch.distributed as dist

@pytest.mark.ranks(2, nodes=2, processes=True)
@pytest.mark.parametrize("each", [10])
def test_passes(dist_ctx, each, tmp_path, mocker):
    mocker.patch("os.getlogin", return_value="someone")
    dist_ctx.assert_same(tmp_path)
    total = torch.tensor(each)
    dist.all_reduce(total)
    assert (total, dist_ctx.num_nodes, os.getlogin()) == (20, 2, "someone")

@pytest.mark.ranks(2, processes=True)
def test_fails(dist_ctx):
    assert [0, 1, 2][: 3 - dist_ctx.rank] == [0, 1, 2]
    dist_ctx.barrier()

@pytest.mark.ranks(2, processes=True)
def test_skips(dist_ctx):
    if dist_ctx.rank == 1:
        pytest.skip("not on rank 1")
    dist_ctx.barrier()
"""


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_on_threads(pytester, options):
    pytester.makepyfile(THREADS)
    result = pytester.runpytest_subprocess("-rs", *options, timeout=240)
    result.assert_outcomes(passed=12, failed=2, skipped=1, errors=1)
    for words in (
        "Right contains one more item: 2",
        "raised on rank 2 of 3",
        "not on rank 1",
        "test_on_threads.py:* in test_deadlocks",
        "dist_ctx.rank was used through a fixture",
    ):
        result.stdout.fnmatch_lines([f"*{words}*"])


@pytest.mark.timeout(900)  # seven processes import torch afresh
def test_on_processes(pytester):
    pytester.makepyfile(PROCESSES)
    result = pytester.runpytest_subprocess("-rs", "-n1", timeout=840)
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    for words in ("Right contains one more item: 2", "raised on rank 1", "not on rank 1"):
        result.stdout.fnmatch_lines([f"*{words}*"])


def test_unrelated_tests_do_not_import_torch(pytester):
    pytester.makepyfile(
        """
        import sys, distctx, distctx.testing
        def test_light():
            assert distctx.leader_only(lambda: distctx.resolve().world_size)() == 1
            assert "distctx.testing.plugin" in sys.modules
            assert not {"torch", "deepspeed"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess(timeout=240).assert_outcomes(passed=1)


BACKENDS = """
import pytest, torch, distctx

class Mine(distctx.Backend):
    name = "mine"

@pytest.mark.ranks(2, backend=["torch", Mine(), "deepspeed"])
def test_threads(dist_ctx, request):
    assert request.node.name.endswith(f"ranks=2-{dist_ctx.backend.name}]")

@pytest.mark.ranks(2, processes=True, backend=Mine())
def test_processes(dist_ctx):
    assert dist_ctx.backend.name == "mine"
    with pytest.raises(distctx.CollectiveMismatch):
        dist_ctx.all_reduce(1, ["sum", "max"][dist_ctx.rank])
"""


def test_the_marker_takes_backends(pytester):
    pytester.makepyfile(BACKENDS)
    result = pytester.runpytest_subprocess(timeout=240)
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*DeepSpeedBackend needs real processes*processes=True*"])
