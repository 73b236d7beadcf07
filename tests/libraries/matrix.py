"""A matrix of models, adapters, optimizers and backends, in which every pair of values occurs.

Each case trains, saves, resumes in a new job, trains on and exports. The export must equal that of
the unbroken run bit for bit. Read by the library's own loader, it must compute what a model that
plain torch has trained does. Or else `prepare` must refuse the case, as `REFUSALS` pins.
"""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from distctx import UsageError
from distctx._adapters import opaque
from tests import jobs, libraries, training
from tests.libraries import parts

BACKENDS = {"DDP": "ddp", "FSDP": "fsdp", "ZeRO-2": 2, "ZeRO-3": 3}
BASES = {"LoRA": "plain", "LoRA on 4 bits": "4-bit", "LoRA on torchao": "torchao"}
STEPS, RANKS = 4, 2


class Case(NamedTuple):
    model: str
    trained: str
    optimizer: str
    recomputes: bool
    compiles: str
    precision: str
    backend: str

    def __str__(self):
        words = [*self[:3], *["recomputed"] * self.recomputes, *self[4:]]
        return "-".join(words).replace(" ", "_")


AXES = Case(
    list(parts.MODELS),
    ["everything", *BASES],
    list(parts.OPTIMIZERS),
    [False, True],
    ["eager", "layer.compile()", "torch.compile(layer)"],
    ["fp32", "bf16"],
    list(BACKENDS),
)
_NOT_ELEMENTWISE = ("bitsandbytes 8-bit", "torchao 8-bit", "Adafactor", "Muon")
#: For a value and a backend, the words with which `prepare` refuses them.
REFUSALS = {
    **{("LoRA on torchao", zero): "would take for plain numbers" for zero in ("ZeRO-2", "ZeRO-3")},
    **dict.fromkeys(itertools.product(_NOT_ELEMENTWISE, ("ZeRO-2", "ZeRO-3")), "needs full param"),
    ("bitsandbytes 8-bit", "FSDP"): "cannot update sharded parameters",
    ("torch.compile(layer)", "ZeRO-3"): "method of each layer",
    ("Adafactor", "FSDP"): "cannot update sharded parameters",  # as with torch's own fully_shard
}


def refusals_of(case):
    return [REFUSALS[value, case.backend] for value in case if (value, case.backend) in REFUSALS]


def combinations_in(case, size):
    return set(itertools.combinations(enumerate(case), size))


def covering(candidates, size):
    """Few of `candidates` that have every combination of `size` values that any of them has."""
    has = {case: combinations_in(case, size) for case in candidates}
    wanted, chosen = set().union(*has.values()), []
    while wanted:
        chosen.append(max(has, key=lambda case: len(has[case] & wanted)))
        wanted -= has[chosen[-1]]
    return chosen


def cases(size):
    """Cases with every combination of `size` values. A refused one proves only its refusal."""
    every = [Case(*values) for values in itertools.product(*AXES)]
    random.Random(0).shuffle(every)
    once = [case for case in every if len(refusals_of(case)) == 1]
    refused = [next(case for case in once if set(pair) <= set(case)) for pair in REFUSALS]
    return [*covering([case for case in every if not refusals_of(case)], size), *refused]


def table():
    """The manual's table of what works with what."""
    rows = [["", *BACKENDS], ["---"] * (1 + len(BACKENDS))]
    for value in (*AXES.trained, *AXES.optimizer, *AXES.compiles[1:]):
        rows.append([value, *("refused" if (value, b) in REFUSALS else "yes" for b in BACKENDS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


# Running one case


def build(case, adapter=None):
    torch.manual_seed(0)
    model = parts.MODELS[case.model].build()
    if case.trained not in BASES:
        return model
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    return parts.with_adapter(model, BASES[case.trained], dtype, adapter)


def set_up(case):
    model = build(case).train()
    parts.wrap_layers(model, parts.MODELS[case.model].layers, case.recomputes, case.compiles)
    return model, parts.OPTIMIZERS[case.optimizer](
        [p for p in model.parameters() if p.requires_grad]
    )


def output_of(case, model, number):
    architecture = parts.MODELS[case.model]
    return architecture.call(
        model, architecture.draw(torch.Generator().manual_seed(number))
    ).float()


def loss_of(case, model, step, rank):
    return (output_of(case, model, step * RANKS + rank) - 1).square().mean()


def has_quantized_state(optimizer):
    tensors = (
        t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
    )
    return any(piece.dtype == torch.uint8 for each in tensors for piece in opaque.pieces(each))


def train(ctx, case, folder, name):
    """Train from the checkpoint, or else from the start with a save halfway. Then export."""
    jobs.fail_on_our_warnings()
    model, optimizers = set_up(case)
    engine = ctx.prepare(model, optimizers, precision=case.precision, clip_norm=10.0)
    checkpoints = ctx.checkpoints(folder / "run", {"engine": engine}, skip_frozen=case.recomputes)
    first = checkpoints.restore() or 0
    for step in range(first, STEPS):
        engine.backward(loss_of(case, engine, step, ctx.rank))
        engine.step()
        if engine.updates == STEPS // 2:
            checkpoints.save(engine.updates, background=case.precision == "bf16")
    assert has_quantized_state(optimizers[0]) == ("8-bit" in case.optimizer)
    engine.export(folder / name)
    return first


def train_plainly(case):
    """Each rank's batch is a micro-batch. As under DDP, buffers are those of the first's."""
    model, optimizers = set_up(case)
    for step in range(STEPS):
        for rank in range(RANKS):
            buffers = [buffer.clone() for buffer in model.buffers()]
            with torch.autocast("cpu", enabled=case.precision == "bf16"):
                loss = loss_of(case, model, step, rank)
            (loss / RANKS).backward()
            for buffer, before in zip(model.buffers(), buffers, strict=True) if rank else ():
                buffer.copy_(before)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def share_of_the_update_that_differs(case, folder):
    trained = train_plainly(case)
    loaded = build(case, folder) if case.trained in BASES else type(trained).from_pretrained(folder)
    for model in (trained, loaded, untrained := build(case)):
        model.train(case.trained in BASES)  # an adapter has none of its base's running statistics
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        plain, ours, before = (output_of(case, each, 99) for each in (trained, loaded, untrained))
    return float((ours - plain).norm() / (plain - before).norm())


def tolerance(case):
    """Muon computes in bfloat16, and torchao quantizes state only if its shard is large."""
    causes = (case.precision == "bf16") + (case.optimizer in ("Muon", "torchao 8-bit"))
    return 0.05 * causes or 0.002


def weights_in(folder):
    return {(p.name, k): v for p in folder.glob("*.safetensors") for k, v in load_file(p).items()}


def check(case, folder):
    def job(rank):
        return libraries.each(
            lambda: jobs.in_block(rank, backend=training.backend(BACKENDS[case.backend]))(), RANKS
        )

    def refused(ctx):
        model, optimizers = set_up(case)
        with pytest.raises(UsageError, match=f"{refusals_of(case)[0]}.*backend='torch'"):
            ctx.prepare(model, optimizers, precision=case.precision)

    if refusals_of(case):
        job(refused)
        return
    assert job(lambda ctx: train(ctx, case, folder, "unbroken")) == [0] * RANKS
    assert job(lambda ctx: train(ctx, case, folder, "resumed")) == [STEPS // 2] * RANKS
    resumed = weights_in(folder / "resumed")
    torch.testing.assert_close(resumed, weights_in(folder / "unbroken"), rtol=0, atol=0)
    (share,) = libraries.each(lambda: share_of_the_update_that_differs(case, folder / "resumed"), 1)
    print(f"{case}: {share:.1e} of the update differs")
    assert share < tolerance(case)
