import pytest
import torch

from tests import jobs, libraries
from tests.libraries import matrix


@pytest.mark.parametrize("case", matrix.cases(2), ids=str)
def test_a_case_trains_resumes_and_exports_or_is_refused_at_once(case, tmp_path):
    matrix.check(case, tmp_path)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("backend", ["torch", "fsdp"])
def test_torchaos_optimizer_resumes_with_its_compiled_step(backend, tmp_path):
    def rank(ctx):
        import torchao.optim

        ends = []
        for _ in range(2):
            ctx.seed(0)
            model = torch.nn.Linear(128, 128, bias=False)
            engine = ctx.prepare(model, torchao.optim.AdamW8bit(model.parameters()))
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            for step in range(checkpoints.restore() or 0, 4):
                engine.backward(engine(torch.arange(128.0) + ctx.rank).square().mean())
                engine.step()
                if step == 1:
                    checkpoints.save(2)
            assert matrix.has_quantized_state(engine.optimizer)
            ends.append(dict(engine.full_weights())["weight"].clone())
        return torch.equal(*ends)

    assert libraries.each(jobs.in_block(rank, backend=backend), 2, deadline=900) == [True, True]
