"""Tiny models, ways to adapt them, and optimizers, from the libraries that users bring.

Each model has a matrix of 8,192 values or more, so that 8-bit optimizers quantize their state for
it even in two shards.
"""

import dataclasses
from collections.abc import Callable

import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn

WORDS, WIDTH = 32, 64
_TEXT = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
_TEXT.update(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, use_cache=False)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How to build a model, make its input, call it, and find the list of its layers."""

    build: Callable
    draw: Callable
    call: Callable
    layers: str


def _llama():
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT))


def _experts():
    import transformers

    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**_TEXT, **sizes))


def _t5():
    import transformers

    sizes = {"d_model": WIDTH, "d_ff": 2 * WIDTH, "d_kv": 32, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=WORDS, dropout_rate=0.0, use_cache=False, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def _resnet():
    import transformers

    sizes = {"embedding_size": 16, "hidden_sizes": [WIDTH], "depths": [1], "num_labels": WIDTH}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config)


@dataclasses.dataclass
class Hidden:
    states: torch.Tensor


class Recurrent(nn.Module):
    """A layer that returns a dataclass."""

    def __init__(self):
        super().__init__()
        self.gain, self.lstm = nn.Parameter(torch.ones(WIDTH)), nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return Hidden(self.lstm(x.transpose(0, 1))[0].transpose(0, 1) * self.gain)


class Tagger(nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Recurrent()])
        self.up, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        return self.head(self.layers[0](self.up(self.embedding(tokens))).states)


def _unet():
    import diffusers

    kinds = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"block_out_channels": (32,), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.UNet2DModel(**kinds, **sizes, add_attention=False)


def _tokens(generator):
    return torch.randint(WORDS, (2, 6), generator=generator)


def _images(size):
    return lambda generator: torch.randn(2, 3, size, size, generator=generator)


def _logits(model, x):
    return model(x).logits


MODELS = {
    "Llama": Architecture(_llama, _tokens, _logits, "model.layers"),
    "MoE": Architecture(_experts, _tokens, _logits, "model.layers"),
    "T5": Architecture(
        _t5, _tokens, lambda m, x: m(x, decoder_input_ids=x).logits, "encoder.block"
    ),
    "ResNet": Architecture(_resnet, _images(16), _logits, "resnet.encoder.stages"),
    "LSTM": Architecture(Tagger, _tokens, lambda model, x: model(x), "layers"),
    "UNet": Architecture(_unet, _images(4), lambda m, x: m(x, 1).sample, "down_blocks.0.resnets"),
}


def linear_layers(model):
    """As in transformers, without the head and T5's `wo`, to whose dtype its input is cast."""
    named = (pair for pair in model.named_modules() if not pair[0].endswith(("lm_head", ".wo")))
    return [name for name, module in named if isinstance(module, nn.Linear)]


def in_four_bits(linear, dtype=torch.float32, **options):
    import bitsandbytes

    sizes = (linear.in_features, linear.out_features, linear.bias is not None)
    layer = bitsandbytes.nn.Linear4bit(*sizes, dtype, quant_type="nf4", **options)
    layer.load_state_dict(linear.state_dict())
    layer.support_avx512bf16_for_cpu = False  # or inference would round its scales for good
    return layer.to("cpu")


def with_adapter(model, base, dtype, folder=None):
    """A new LoRA adapter, or that in `folder`, on a base that is "plain", "4-bit" or "torchao"."""
    import peft
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    names = linear_layers(model)
    for name in names if base == "4-bit" else ():
        model.set_submodule(name, in_four_bits(model.get_submodule(name), dtype))
        model.is_loaded_in_4bit = True
    if folder:
        adapted = peft.PeftModel.from_pretrained(model, folder)
    else:
        config = peft.LoraConfig(r=128, lora_alpha=128, target_modules=names)
        adapted = peft.get_peft_model(model, config)
    if base == "torchao":
        quantize_(adapted, Int8WeightOnlyConfig(), lambda _, name: name.endswith(".base_layer"))
    return adapted


def wrap_layers(model, where, recomputes, compiles):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layers = getattr(model, "get_base_model", lambda: model)().get_submodule(where)
    for index, layer in enumerate(layers):
        layer = checkpoint_wrapper(layer) if recomputes else layer
        if compiles == "layer.compile()":
            layer.compile(backend="eager")
        is_wrapped = compiles == "torch.compile(layer)"
        layers[index] = torch.compile(layer, backend="eager") if is_wrapped else layer


def _bitsandbytes(parameters):
    import bitsandbytes

    return [bitsandbytes.optim.AdamW8bit(parameters, lr=1e-3, eps=1e-4)]


def _torchao(parameters):
    import torchao.optim

    class AdamW8bit(torchao.optim.AdamW8bit):
        """Compiling its step takes seconds for each shape. One test of its own does that."""

        def step(self, closure=None):
            with torch.compiler.set_stance("force_eager"):
                return super().step(closure)

    return [AdamW8bit(parameters, lr=1e-3, eps=1e-4)]


def _muon(parameters):
    matrices, others = ([p for p in parameters if (p.dim() == 2) == is_so] for is_so in (1, 0))
    rest = [torch.optim.AdamW(others, lr=1e-3, eps=1e-4)] if others else []
    return [torch.optim.Muon(matrices, lr=3e-3), *rest]


OPTIMIZERS = {
    "fused AdamW": lambda ps: [torch.optim.AdamW(ps, lr=1e-3, eps=1e-4, fused=True)],
    "bitsandbytes 8-bit": _bitsandbytes,
    "torchao 8-bit": _torchao,
    "Adafactor": lambda ps: [torch.optim.Adafactor(ps, lr=1e-2, eps=(1e-4, 1e-3))],
    "Muon": _muon,
}
