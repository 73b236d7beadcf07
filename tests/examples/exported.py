"""Reading what the fine-tuning example has exported, with transformers and PEFT."""

import math

import torch


def exported_perplexity(arguments):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from distctx.examples import finetune

    folder = arguments.out / "model"
    if arguments.qlora:
        import peft

        base = finetune.in_four_bits(arguments.model, torch.device("cpu"), "fp32")
        for parameter in base.parameters():  # and not its buffers
            parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter
        model = peft.PeftModel.from_pretrained(base, folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    blocks = finetune.blocks_of(AutoTokenizer.from_pretrained(folder), arguments)
    held_out = blocks[-max(len(blocks) // 10, 1) :]
    with torch.no_grad():
        return math.exp(model(held_out, labels=held_out).loss)
