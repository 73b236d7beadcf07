"""fp16 with its loss scaler, which works on the CPU just as on a GPU."""

import pytest
import torch

from tests import jobs, training


@pytest.mark.parametrize("kind", training.KINDS)
@pytest.mark.quick
def test_it_trains_lowers_its_scale_and_resumes_it(kind, tmp_path):
    def overflowing(ctx):
        model = training.net()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        engine = ctx.prepare(model, optimizer, precision="fp16")
        return engine, ctx.checkpoints(tmp_path, {"engine": engine})

    def scale_of(engine):
        return engine._strategy.scaler.state_dict()["scale"]

    def rank(ctx):
        clipped = training.with_an_engine(ctx, "SGD", 0.2, 3, precision="fp16")
        engine, checkpoints = overflowing(ctx)
        for _ in range(12):
            engine.backward(training.loss_of(engine, training.data(8)) * 50)
            engine.step()
        checkpoints.save(12)
        resumed, checkpoints = overflowing(ctx)
        checkpoints.restore()
        assert 1 < scale_of(resumed) == scale_of(engine) < 2**16
        return clipped.full_state_dict(), clipped.grad_norm, engine.full_state_dict()

    outcomes = jobs.outcomes_of(jobs.in_block(rank, backend=training.backend(kind)), 2)
    weights, norm, after_overflows = jobs.values(outcomes)[0]
    expected, expected_norm = training.in_one_process("SGD", 0.2, 3)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3)
    assert norm == pytest.approx(expected_norm, rel=0.01)
    assert not torch.equal(after_overflows["6.weight"], training.net()[6].weight)
    assert "was skipped" not in outcomes[0].output
