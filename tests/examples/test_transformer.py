import pytest

from tests import jobs, training


@pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")
def test_it_learns_on_a_mesh_of_two_by_two():
    def rank(ctx):
        from distctx.examples import transformer

        jobs.fail_on_our_warnings()
        return transformer.run(ctx, tp=2, steps=40)

    accuracies = jobs.run(rank, 4, backend="fsdp")
    assert len(set(accuracies)) == 1 and accuracies[0] > 0.9
