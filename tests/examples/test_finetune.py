import argparse
import re
import signal

import pytest

from distctx.examples import finetune
from distctx.testing import fake_context
from tests import jobs, training
from tests.examples.exported import exported_perplexity

pytestmark = pytest.mark.usefixtures("with_libraries")

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]


@pytest.fixture
def arguments(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        tmp_path / "tiny"
    )
    (tmp_path / "text.txt").write_text("the cat sat on a mat the dog ran " * 28)
    paths = {"text": tmp_path / "text.txt", "model": tmp_path / "tiny", "out": tmp_path / "out"}
    numbers = {"epochs": 2, "block": 8, "batch": 2, "accumulate": 2, "lr": 0.02}
    return argparse.Namespace(**paths, **numbers, precision="fp32", lora=False, qlora=False)


@pytest.mark.parametrize("lora", [None, "lora", "qlora"])
def test_it_learns_alike_under_every_backend_and_resumes_after_sigterm(arguments, lora):
    arguments.lora, arguments.qlora = lora == "lora", lora == "qlora"

    def rank(ctx):
        real = finetune.loss_of

        def signalling(model, batch):
            if ctx.rank == 1 and model.updates == 2:
                signal.raise_signal(signal.SIGTERM)
            return real(model, batch)

        finetune.loss_of = signalling
        finetune.run(ctx, arguments)
        finetune.loss_of = real

    def both():
        jobs.fail_on_our_warnings()
        for index, kinds in enumerate(pairs):
            arguments.out = arguments.out.with_name(f"run-{index}")
            for kind in kinds:
                jobs.in_block(rank, backend=training.backend(kind))()
            print(f"exported {exported_perplexity(arguments):.3f}")
        return jobs.my_output()

    pairs = [("ddp", "ddp"), (3, 3), *[("fsdp", 3), ("ddp", "fsdp")] * training.HAS_FSDP]
    output = jobs.values(jobs.outcomes_of(both, 2, deadline=240))[0]
    assert output.count("stopped at step 3") == output.count("resumed at step 3") == len(pairs)
    before = float(re.search(r"perplexity before ([\d.]+)", output)[1])
    ddp, *others = map(float, re.findall(r"perplexity after ([\d.]+)", output))
    others += map(float, re.findall(r"exported ([\d.]+)", output))
    assert others == pytest.approx([ddp] * (2 * len(pairs) - 1), abs=0.01)
    assert ddp < (1 if lora else 0.8) * before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "text").write_bytes("café\r\nthé".encode(encoding))
    assert finetune.read_text(tmp_path / "text") == "café\nthé"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_text_whose_encoding_is_unknown_is_refused(encoding, tmp_path):
    (tmp_path / "text").write_bytes("café au lait".encode(encoding))
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        finetune.read_text(tmp_path / "text")


def test_a_block_longer_than_the_models_context_is_refused(arguments):
    arguments.block = 9
    with pytest.raises(SystemExit, match=r"--block 9 is too long .* 8 or less"):
        finetune.run(fake_context(), arguments)
