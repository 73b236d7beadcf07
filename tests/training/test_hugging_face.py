import pytest
import torch

from distctx import Timeouts, UsageError
from tests import jobs, training

pytestmark = pytest.mark.usefixtures("with_libraries")


@pytest.mark.parametrize("kind", [3, *training.FSDP])
@pytest.mark.quick
def test_the_leader_alone_generates_and_saves_a_sharded_model_only_in_evaluating(kind, tmp_path):
    def rank(ctx):
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        tokens = torch.ones(1, 4, dtype=torch.long)
        for _ in range(2):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            with engine.evaluating() as whole:
                if ctx.is_leader:
                    assert whole.generate(tokens, max_new_tokens=2).shape == (1, 6)
                    whole.save_pretrained(tmp_path)
        state = engine.full_state_dict()
        if ctx.is_leader:
            with pytest.raises(UsageError, match=r"engine\.evaluating"):
                model.save_pretrained(tmp_path / "shards")
            torch.testing.assert_close(
                GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), state
            )

    jobs.run(rank, 2, backend=training.backend(kind), timeouts=Timeouts(collective=60))
