import pytest
import torch
import torch.distributed as dist

from distctx import CollectiveMismatch, UsageError
from distctx.testing import fake_context
from tests import jobs


def test_a_mesh_has_neighbours_on_its_last_axis_and_each_line_can_be_a_context():
    def rank(ctx):
        from torch.distributed.device_mesh import init_device_mesh

        mesh = ctx.mesh(dp=-1, tp=2)
        total = torch.tensor([ctx.rank])
        dist.all_reduce(total, group=mesh.get_group("tp"))
        own = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        lines = [mesh["dp"], mesh["tp"], mesh, own["a"], own.get_group("b")]
        return total.item(), [ctx.subgroup(line).all_gather(ctx.rank) for line in lines]

    results = jobs.run(rank, 4)
    assert results[0] == (1, [[0, 2], [0, 1], [0, 1, 2, 3], [0, 2], [0, 1]])
    assert results[3] == (5, [[1, 3], [2, 3], [0, 1, 2, 3], [1, 3], [2, 3]])


def test_a_meshs_groups_end_with_the_block():
    def main():
        jobs.in_block(lambda ctx: ctx.barrier())()
        before = jobs.footprint()
        mesh = jobs.in_block(lambda ctx: ctx.mesh(dp=2, tp=1))()
        jobs.assert_nothing_left(before)
        return mesh.shape

    assert jobs.values(jobs.outcomes_of(main, 2)) == [(2, 1)] * 2


def test_misuse_is_named():
    def rank(ctx):
        leaders = dist.new_group([0])
        for call, words in [
            (ctx.mesh, "does not describe a mesh"),
            (lambda: ctx.mesh(dp=-1, tp=-1), "does not describe a mesh"),
            (lambda: ctx.mesh(dp=-1, tp=3), "a multiple of 3 ranks, and there are 2"),
            (lambda: ctx.mesh(dp=1), "needs 1 ranks"),
            (lambda: ctx.subgroup(leaders), "rank 1.*that has this rank"),
            (lambda: ctx.subgroup(dist.group.WORLD if ctx.rank else leaders), "do not divide"),
        ]:
            with pytest.raises(UsageError, match=words):
                call()
        ctx.mesh(**{"dp" if ctx.rank else "tp": 2})

    for outcome in jobs.outcomes_of(jobs.in_block(rank), 2):
        assert isinstance(outcome.error, CollectiveMismatch), outcome
    with pytest.raises(UsageError, match="processes=True"):
        fake_context(0, 2).mesh(dp=2)
