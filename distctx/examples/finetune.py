"""Fine-tune a pretrained language model on a text file, under DDP, FSDP or any ZeRO stage.

python -m distctx.examples.finetune book.txt --nproc 2
python -m distctx.examples.finetune book.txt --nproc 2 --zero 3
DISTCTX_BACKEND=fsdp python -m distctx.examples.finetune book.txt --nproc 2 --lora
python -m distctx.examples.finetune book.txt --nproc 2 --qlora

Under FSDP and ZeRO-3 no rank holds the full model. The result is a Hugging Face folder, OUT/model.
"""

import argparse
import io
import math
from pathlib import Path
from typing import Any

import charset_normalizer
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import distctx
from distctx import DeepSpeedBackend, DistributedContext, Engine


def read_text(path: Path) -> str:
    """The file's text, with Unix line ends."""
    try:
        text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16"]).best()
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    if text is None:
        raise SystemExit(f"{path} is not plain Unicode text. Save it as UTF-8.")
    return io.StringIO(str(text), newline=None).read()


def blocks_of(tokenizer: Any, args: argparse.Namespace) -> torch.Tensor:
    """The text's tokens, cut into rows of equal length."""
    tokens = tokenizer(read_text(args.text), verbose=False)["input_ids"]
    if len(tokens) < 2 * args.block:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens. Give {2 * args.block} or more.")
    return torch.tensor(tokens[: len(tokens) // args.block * args.block]).view(-1, args.block)


def loss_of(model: Any, batch: torch.Tensor) -> torch.Tensor:
    """The mean loss of predicting each next token, in fp32 whatever the model computes in."""
    logits = model(batch, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


def predicted_tokens(batch: torch.Tensor) -> int:
    """A batch's weight in its update. The last batch of an epoch may be smaller than the rest."""
    return batch[:, 1:].numel()


def perplexity(ctx: DistributedContext, engine: Engine, blocks: torch.Tensor, size: int) -> float:
    """The perplexity on `blocks`, counting each row once. All ranks must call it."""
    total = 0.0
    loader = ctx.loader(blocks, train=False, batch_size=size)
    with engine.evaluating(gather=False):  # sharded, so all ranks need equally many batches
        for batch, is_real in ctx.padded(loader):
            total += is_real * float(loss_of(engine, ctx.to_device(batch))) * len(batch)
    return math.exp(ctx.all_reduce(total) / len(blocks))


def in_four_bits(name: str, device: torch.device, precision: str) -> Any:
    """Load the model with 4-bit linear layers from bitsandbytes. Those layers are never sharded."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, device_map=device
    )
    for module in model.modules():
        # On some CPUs, evaluating would repack the weights into a form that cannot be trained on.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    return model


def with_lora(model: Any) -> Any:
    """The model, frozen, with a small adapter to train beside each of its linear layers."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as in GPT-2
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    return get_peft_model(model, config)


def run(ctx: DistributedContext, args: argparse.Namespace) -> None:
    """Fine-tune, evaluate and export the model. Every rank runs this."""
    preemption = ctx.watch_preemption()
    ctx.seed(0, per_rank=True)
    with ctx.node.leader_first():  # download the model once per node
        if args.qlora:
            model = in_four_bits(args.model, ctx.device, args.precision)
        else:  # in the file's own dtype, the weights stay in the file until `prepare` takes a shard
            model = AutoModelForCausalLM.from_pretrained(args.model)
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    blocks = blocks_of(tokenizer, args)
    if args.block > (most := getattr(model.config, "max_position_embeddings", args.block)):
        raise SystemExit(f"--block {args.block} is too long for this model. Give {most} or less.")
    held = max(len(blocks) // 10, 1)
    model = with_lora(model) if args.lora or args.qlora else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    engine = ctx.prepare(
        model.train(), optimizer, clip_norm=1.0, precision=args.precision, dtype=torch.float32
    )
    loader = ctx.loader(blocks[:-held], train=True, batch_size=args.batch)
    state = {"engine": engine, "loader": loader}
    checkpoints = ctx.checkpoints(args.out, state, keep=1, skip_frozen=True)
    if step := checkpoints.restore():
        ctx.print(f"resumed at step {step}")
    ctx.print(f"perplexity before {perplexity(ctx, engine, blocks[-held:], args.batch):.3f}")

    for _ in loader.epochs(args.epochs):
        batches = engine.accumulate(loader, args.accumulate, weight=predicted_tokens)
        for batch in tqdm(batches, initial=loader.position, disable=not ctx.is_leader):
            engine.backward(loss_of(engine, ctx.to_device(batch)))
            if not engine.step():
                continue
            if preemption.requested():
                checkpoints.save(engine.updates)
                ctx.print(f"stopped at step {engine.updates}; run again to resume")
                return
            if checkpoints.due():
                checkpoints.save(engine.updates, background=True)
    checkpoints.save(engine.updates)
    ctx.print(f"perplexity after {perplexity(ctx, engine, blocks[-held:], args.batch):.3f}")
    engine.export(args.out / "model")
    ctx.from_leader(tokenizer.save_pretrained, args.out / "model")


def main() -> None:
    """Start the ranks, or join those that a launcher started."""
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("text", type=Path, help="a text file; its last tenth is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--block", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--batch", type=int, default=2, help="samples in each rank's batch")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in each update")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16", "fp16"))
    parser.add_argument("--lora", action="store_true", help="train and export only an adapter")
    parser.add_argument("--qlora", action="store_true", help="like --lora, on a 4-bit base model")
    parser.add_argument("--zero", type=int, help="train with DeepSpeed at this ZeRO stage")
    parser.add_argument("--nproc", type=int, help="start this many ranks, with no launcher")
    parser.add_argument("--device", help="such as cpu; the default is a GPU for each rank, if any")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed command adds it
    args = parser.parse_args()
    if args.block < 2:
        parser.error("--block must be 2 or more: one token to read and one to predict")
    backend = None if args.zero is None else DeepSpeedBackend(zero=args.zero)
    if args.nproc is not None:
        distctx.spawn(run, args.nproc, args=(args,), backend=backend, device=args.device)
    else:
        with DistributedContext.auto(backend=backend, device=args.device) as ctx:
            run(ctx, args)


if __name__ == "__main__":
    main()
