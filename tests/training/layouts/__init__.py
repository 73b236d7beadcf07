"""One short run of a language model, to compare across parallel layouts and with one process.

A *layout* here is a function of a context and of the folder of a pretrained model. It returns an
engine, and a function that makes the forward and backward passes of one batch.
"""

import functools
import warnings

import pytest
import torch
from torch import nn

from tests import libraries

UPDATES, BATCH, NAN_AT, CLIP = 6, 8, 1, 0.2
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "vocab_size": 32}
SIZES.update(num_attention_heads=4, num_key_value_heads=4, pad_token_id=None, eos_token_id=None)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 4}

# Layouts run in the same jobs as other libraries' models, and need as recent a torch.
needs_recent_torch, outcomes, run = libraries.needs_recent_torch, libraries.outcomes, libraries.run


def alone(fn):
    return libraries.each(fn, 1)[0]


def write_base(kind, folder, **sizes):
    """Save a small random model where `from_pretrained` finds it."""
    import transformers

    sizes = {**SIZES, **sizes}
    config = {
        "llama": transformers.LlamaConfig,
        "tied": functools.partial(transformers.LlamaConfig, tie_word_embeddings=True),
        "fused": transformers.Phi3Config,
        "experts": functools.partial(transformers.Qwen3MoeConfig, **EXPERTS),
    }[kind](**sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def load(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options).train()


def optimizer_for(model):
    """Two groups. Its `eps` keeps rounding small, and lets the size of a gradient show."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in named if "norm" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in named if "norm" in name], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-3)


def data():
    """Rows of tokens. One has a negative first token, which makes its batch's loss NaN."""
    rows = torch.randint(32, (UPDATES * BATCH, 10), generator=torch.Generator().manual_seed(1))
    rows[NAN_AT * BATCH + BATCH - 1, 0] = -1
    return rows


def inputs_of(rows):
    return rows[:, 1:-1].contiguous()


def loss_of(logits, rows):
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 2:].flatten())
    return loss * torch.where(rows[:, 0].min() < 0, torch.nan, 1.0)


def in_one_process(model, call=None, clip=CLIP):
    """Train `model` with plain torch, and return the norm at each update."""
    optimizer, norms = optimizer_for(model), []
    for rows in data().split(BATCH):
        optimizer.zero_grad()
        loss_of(call(rows) if call else model(inputs_of(rows)).logits, rows).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        if len(norms) != NAN_AT + 1:
            assert norms[-1] > 1.5 * clip, "clipping must bite"
            optimizer.step()
    return norms


def train(ctx, engine, backward, folder, stop=UPDATES):
    """Go on from the checkpoint in `folder`, if any, and save at `stop`. Returns the norms."""
    dp, norms = engine.data_parallel, []
    loader = dp.loader(data(), train=True, batch_size=BATCH // dp.world_size, shuffle=False)
    checkpoints = ctx.checkpoints(folder, {"engine": engine, "loader": loader})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="tests")
        warnings.filterwarnings("ignore", "update 2 was skipped")
        checkpoints.restore()
        for rows in loader:
            backward(ctx.to_device(rows))
            engine.step()
            norms.append(engine.grad_norm)
            if engine.updates == stop:
                checkpoints.save(stop)
                return norms
    raise AssertionError("the data ended early")


def assert_same_norms(ours, expected, rel=1e-4):
    assert ours == pytest.approx(expected, rel=rel, nan_ok=True)


# Layouts


def calling_the_engine(ctx, model):
    engine = ctx.prepare(model, optimizer_for(model), clip_norm=CLIP)
    return engine, lambda rows: engine.backward(loss_of(engine(inputs_of(rows)).logits, rows))


def by_transformers(**sizes):
    """Whatever transformers makes of `DistributedConfig(**sizes)`."""

    def layout(ctx, base):
        from transformers.distributed import DistributedConfig

        return calling_the_engine(ctx, load(base, distributed_config=DistributedConfig(**sizes)))

    return layout


whole = by_transformers()


class Skip(nn.Module):
    def forward(self, hidden, *args, **kwargs):
        return hidden


def keep_stage(model, index, count):
    """Drop the other stages' layers from a causal language model, and keep the rest's names."""
    layers, forward = model.model.layers, model.forward
    for number in range(len(layers)):
        if number * count // len(layers) != index:
            layers[number] = Skip()
    if index > 0:
        model.model.embed_tokens = None
    if index < count - 1:
        model.model.norm = model.lm_head = nn.Identity()
    given = "inputs_embeds" if index else "input_ids"
    model.forward = lambda x: forward(**{given: x}, use_cache=False).logits
    return model


def schedule_for(model, pp, name, micro_batches=2):
    """A function that runs one of torch's schedules on a batch."""
    from torch.distributed import pipelining

    stage = pipelining.PipelineStage(
        model, pp.rank, pp.world_size, pp.device, group=pp.process_group
    )
    schedule = getattr(pipelining, f"Schedule{name}")(stage, micro_batches, loss_fn=loss_of)
    return lambda rows: schedule.step(*[inputs_of(rows)] * (pp.rank == 0), target=rows)


def pipeline(name, stages=2):
    """Stages along one axis, and the context's backend along the other."""

    def layout(ctx, base):
        mesh = ctx.mesh(pp=stages, dp=-1)
        pp = ctx.subgroup(mesh["pp"])
        model = keep_stage(load(base), pp.rank, stages)
        engine = ctx.subgroup(mesh["dp"]).prepare(model, optimizer_for(model), clip_norm=CLIP)
        return engine, schedule_for(model, pp, name, stages)

    return layout
