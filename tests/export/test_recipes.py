"""The scripts of the page on pretrained models, on two real ranks, against plain torch."""

import copy
import os

import pytest
import torch

from tests import jobs, manual, training
from tests.export import models
from tests.test_recipes import batches, sgd, update

pytestmark = pytest.mark.usefixtures("with_libraries")

BACKENDS = {"torch": "ddp", "zero-3": 3, **dict.fromkeys(training.FSDP, "fsdp")}
MARKERS = (
    "activation_checkpointing_enable",
    "LoraConfig",
    "logsigmoid",
    "generate(",
    "DistributedConfig",
)
WHOLE, LORA, PREFERENCES, GENERATING, CONVERTED = (
    manual.block_with("pretrained.md", marker) for marker in MARKERS
)
TUTORIAL = manual.block_with("tutorial.md", "from_pretrained")


def test_no_script_is_left_out():
    assert sum(block.page == "pretrained.md" for block in manual.BLOCKS) == len(MARKERS)


def run(block, kind):
    """Run a block's script in this rank, and return its names."""
    from transformers import PreTrainedModel

    code = block.code.replace("auto()", "auto(backend=backend)")
    if not hasattr(PreTrainedModel, "activation_checkpointing_enable"):  # as the page says
        code = code.replace("activation_checkpointing_enable", "gradient_checkpointing_enable")
    names = {"backend": training.backend(kind)}
    exec(compile(code, "train.py", "exec"), names)
    return names


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def check_tuned(model, data, loss, folder="tuned"):
    """The export must compute what `model` does, once one process has trained it and rounded it."""
    tokens = data[0].view(1, -1)
    before = model(tokens).logits
    for batch in batches(data):
        update(sgd(model), loss(model, batch))
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    expected = rounded(tokens).logits
    assert (load(folder)(tokens).logits - expected).norm() < 0.02 * (expected - before).norm()
    models.assert_is_like_its_base(folder, torch.bfloat16)


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def on_two_ranks(check, folder, base):
    def main():
        os.chdir(folder)
        jobs.fail_on_our_warnings()
        jobs.in_block(lambda ctx: ctx.from_leader(save_base))()
        check()

    def save_base():
        models.build(base).bfloat16().save_pretrained("base")
        models.write_tokenizer("base")

    jobs.values(jobs.outcomes_of(main, 2, models.OFFLINE, deadline=2 * jobs.DEADLINE))


@pytest.mark.parametrize("kind", BACKENDS.values(), ids=BACKENDS)
def test_each_script_gives_what_one_process_does(kind, tmp_path):
    def check():
        for block in (TUTORIAL, WHOLE):
            check_tuned(load("base"), run(block, kind)["data"], next_token_loss)

        names = run(LORA, kind)
        torch.manual_seed(0)
        torch.randint(32, (16, 8))
        config = names["LoraConfig"](r=4, target_modules=["q_proj", "v_proj"])
        base = names["AutoModelForCausalLM"].from_pretrained("base")
        adapted = names["get_peft_model"](base, config)
        for parameter in adapted.parameters():
            parameter.data = parameter.data.float()
        check_tuned(adapted, names["data"], next_token_loss, "adapter")
        if kind == 3 and not training.HAS_FSDP:
            return

        names, reference = run(PREFERENCES, kind), load("base")

        def preference_loss(model, pairs):
            gain = names["margin"](model, pairs) - names["margin"](reference, pairs)
            return -torch.nn.functional.logsigmoid(0.1 * gain).mean()

        tuned = load("base")
        check_tuned(tuned, names["data"], preference_loss)
        pairs = names["held_out"]
        assert (
            names["wins"]
            == (names["margin"](tuned, pairs) > names["margin"](reference, pairs)).sum()
        )

        names = run(GENERATING, kind)
        count = 3 + int(os.environ["RANK"])
        assert torch.equal(names["text"], reference.generate(names["prompt"], max_new_tokens=count))

    on_two_ranks(check, tmp_path, "llama")


@pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")
def test_a_model_that_transformers_shards_as_it_loads(tmp_path):
    def check():
        check_tuned(load("base"), run(CONVERTED, "fsdp")["data"], next_token_loss)

    on_two_ranks(check, tmp_path, "mixtral")
