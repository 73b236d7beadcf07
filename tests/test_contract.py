import pytest

from distctx.testing import fake_context, simulate
from tests import contract, jobs

EVERY = contract.ONE_RANK_CAN_TELL + contract.NEEDS_PEERS


def each(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


@each(EVERY)
@pytest.mark.parametrize(("size", "nodes"), [(1, 1), (3, 1), (4, 2)])
def test_on_real_processes(check, size, nodes, tmp_path):
    ranks = [{"RANK": r, "WORLD_SIZE": size, "NODE_RANK": r * nodes // size} for r in range(size)]
    assert jobs.run(lambda ctx: check(ctx, tmp_path) or ctx.num_nodes, ranks) == [nodes] * size


@each(EVERY)
@pytest.mark.parametrize(("size", "nodes"), [(1, 1), (2, 1), (3, 1), (4, 2)])
def test_on_simulated_ranks(check, size, nodes, tmp_path):
    results = simulate(lambda ctx: check(ctx, tmp_path) or ctx.num_nodes, size, nodes=nodes)
    assert results == [nodes] * size


@each(contract.ONE_RANK_CAN_TELL)
@pytest.mark.parametrize(("rank", "size", "nodes"), [(0, 1, 1), (0, 4, 1), (3, 8, 2)])
def test_on_the_fake(check, rank, size, nodes, tmp_path):
    check(fake_context(rank, size, nodes=nodes), tmp_path)
