"""Small random models of the kinds that transformers has."""

from pathlib import Path

import torch

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 32}
SIZES.update(num_attention_heads=2, num_key_value_heads=2)
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_PROGRESS_BARS": 1}


def write_tokenizer(folder):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(32)}, "0")
    inner = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def assert_is_like_its_base(folder, dtype):
    """An exported folder has its tokenizer, and the dtype that its base's files have."""
    import transformers
    from safetensors.torch import load_file

    assert transformers.AutoTokenizer.from_pretrained(folder)("7")["input_ids"] == [7]
    files = list(Path(folder).glob("*.safetensors"))
    assert {each.dtype for file in files for each in load_file(file).values()} == {dtype}


def build(kind):
    import transformers

    configs = {
        "llama": lambda: transformers.LlamaConfig(**SIZES),
        "gpt2": lambda: transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2),
        "qwen": lambda: transformers.Qwen2Config(tie_word_embeddings=True, **SIZES),
        "mixtral": lambda: transformers.MixtralConfig(num_local_experts=3, **SIZES),
    }
    torch.manual_seed(0)
    if kind in configs:
        return transformers.AutoModelForCausalLM.from_config(configs[kind]())
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    if kind == "add_adapter":
        model = build("llama")
        model.add_adapter(lora)
        return model
    lora.modules_to_save = ["lm_head"]
    return peft.get_peft_model(build("llama"), lora)
