"""The ordinary job: a pretrained transformer, in bf16, on a GPU that it nearly fills."""

import gc
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.gpu import models
from tests.gpu.models import CLIP, adamw, backend, train, under

UPDATES = 4
#: The arguments of `prepare` for the two ways to train a bf16 folder in bf16.
MIXED, PURE = {"dtype": torch.float32, "precision": "bf16"}, {}


def save_llama(folder, width, layers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=models.VOCABULARY, num_attention_heads=2, use_cache=False, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), 64, 3)


def load(folder):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(folder, dtype="auto").train()


def recomputing(model):
    """Older releases of transformers have the second name."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()
    return model


def compiling(model, compiler):
    """Recomputation stays outside, as Dynamo cannot take transformers' layers inside it."""
    for index, layer in enumerate(model.model.layers):
        layer.compile(backend=compiler, fullgraph=True)
        model.model.layers[index] = checkpoint_wrapper(layer)
    return model


def the_job(card, kind, base, folder, options, compiler=None):
    """Learn how much memory the steps need, and then run twice on a tenth more than that."""
    device = torch.get_device_module(card.name)

    def start(ctx):
        model = compiling(load(base), compiler) if compiler else recomputing(load(base))
        engine = ctx.prepare(model, adamw(model, fused=True), clip_norm=CLIP, **options)
        return engine, ctx.checkpoints(folder / "run", {"engine": engine})

    def measure(ctx):
        engine, _ = start(ctx)
        device.empty_cache()
        device.reset_peak_memory_stats()
        train(ctx, engine, 3)
        card.limit_memory(int(1.1 * device.max_memory_reserved()))

    def begin(ctx):
        engine, checkpoints = start(ctx)
        train(ctx, engine, 2)
        checkpoints.save(2, background=True)
        train(ctx, engine, 3)
        return engine  # which the exit then has to deal with

    def resume(ctx):
        engine, checkpoints = start(ctx)
        assert checkpoints.restore() == 2
        train(ctx, engine, UPDATES)
        engine.export(folder / "tuned")
        return engine

    for part in (measure, begin, resume):
        with card.open(backend(kind)) as ctx:
            kept = part(ctx)
        del kept
        gc.collect()


def assert_matches_plain_torch(base, folder, options):
    plain = load(base).to(options.get("dtype", torch.bfloat16))
    start, optimizer = models.on_cpu(plain.state_dict()), adamw(plain, fused=True)
    for number in range(UPDATES):
        with torch.autocast("cpu", enabled="precision" in options):
            loss = models.loss_of(plain, models.batch(number))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    tuned = load(folder / "tuned").state_dict()
    models.assert_learnt_alike(tuned, plain.state_dict(), start, 0.05)


@under(models.MAIN)
@pytest.mark.parametrize("options", [MIXED, PURE], ids=["mixed", "pure"])
def test_a_llama_trains_resumes_and_exports_on_a_full_card(card, kind, options, base, tmp_path):
    card.each(lambda: the_job(card, kind, base, tmp_path, options))
    assert_matches_plain_torch(base, tmp_path, options)


@under(["fsdp", "ddp"])
def test_a_llama_does_so_with_compiled_layers(card, kind, base, tmp_path):
    card.each(lambda: the_job(card, kind, base, tmp_path, MIXED, card.compiler))
    assert_matches_plain_torch(base, tmp_path, MIXED)


@under(["fsdp", "ddp", "zero3"])
def test_lora_resumes_without_its_base_and_exports_its_adapter(card, kind, base, tmp_path):
    peft = pytest.importorskip("peft")

    def with_lora():
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(load(base), lora)

    def rank(ctx):
        for until in (2, UPDATES):
            model = with_lora()
            engine = ctx.prepare(model, adamw(model, fused=True), clip_norm=CLIP, **MIXED)
            checkpoints = ctx.checkpoints(tmp_path / "run", {"engine": engine}, skip_frozen=True)
            checkpoints.restore()
            train(ctx, engine, until)
            checkpoints.save(until)
        engine.export(tmp_path / "adapter")

    card.run(rank, backend=backend(kind))
    plain = with_lora().float()
    start = models.on_cpu(peft.get_peft_model_state_dict(plain))
    models.after_plain_training(plain, UPDATES)
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert adapter.keys() == start.keys()
    models.assert_learnt_alike(adapter, peft.get_peft_model_state_dict(plain), start, 0.1)


def resident_bytes(path):
    """How much of a mapped file this process has touched."""
    mappings = re.findall(
        rf"{path}\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text()
    )
    assert mappings, "the file is not mapped"
    return 1024 * sum(map(int, mappings))


def test_only_the_leader_reads_the_weights(card, tmp_path):
    file = save_llama(tmp_path, 512, 4) / "model.safetensors"
    kinds = models.MAIN if models.HAS_DEEPSPEED else ["fsdp", "ddp"]

    def share_read(kind):
        with card.open(backend(kind)) as ctx:
            model = load(tmp_path)
            mapped = [parameter.data for parameter in model.parameters()]
            ctx.prepare(model, torch.optim.SGD(model.parameters()), **MIXED)
            assert mapped[0].is_cpu
            return resident_bytes(file) / file.stat().st_size

    def main():
        return [(share_read(kind), gc.collect())[0] for kind in kinds]

    leader, other = card.each(main)
    # The kernel maps pages around the file's header too.
    assert min(leader) > 0.95 and max(other) < 0.4
