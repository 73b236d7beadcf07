"""What the engine costs a GPU beside a hand-written step. It is counted here, and never timed."""

import re

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

from distctx import DeepSpeedBackend
from tests import jobs
from tests.gpu import pretend
from tests.gpu.models import CLIP, ZERO_SECTIONS, Net, OddNet, adamw, backend, batch, loss_of, under

#: The first update by which DDP has rebuilt its buckets, ZeRO-3 prefetches, and no comparison of
#: replicas is begun or looked at.
COUNTED = 7
LAYERS = 8
#: Any more operations than this, and than one for each FSDP unit or DDP bucket, are a fault.
ALLOWANCE = 20
#: The writes that bare DeepSpeed does not put in order with what follows. Its timer hides that by
#: waiting, and so does gathering the parameters that stay whole. Under `prepare` there are none.
DEEPSPEEDS_RACES = {"zero3-all-sharded": {"optim/adam.py:_fused_adam"}}
ZERO_NAMES = {
    "zero0": "ZeRO 0",
    "zero1": "ZeRO 1",
    "zero2": "ZeRO 2",
    "zero2-overlapped": "ZeRO 2, `overlap_comm`",
    "zero2-offloaded": "ZeRO 2, offloaded",
    "zero3": "ZeRO 3, matrices sharded",
    "zero3-all-sharded": "ZeRO 3, all sharded",
    "zero3-default": "ZeRO 3, defaults",
    "zero3-offloaded": "ZeRO 3, offloaded",
}


def costs_of(ctx, update):
    """The host's waits and the device's operations in one update of one batch."""
    for tokens in [batch(number, ctx) for number in range(COUNTED)]:
        pretend.queue.waits.clear()
        pretend.queue.operations.clear()
        update(tokens)
    return pretend.queue.waits.copy(), pretend.queue.operations.copy()


def with_an_engine(ctx, model, **options):
    return stepping(ctx.prepare(model, adamw(model, fused=True), clip_norm=CLIP, **options))


def stepping(engine):
    def update(tokens):
        engine.backward(loss_of(engine, tokens))
        engine.step()

    return update


def by_hand(ctx, kind, model, precision="fp32"):
    half = torch.bfloat16 if precision == "bf16" else None
    if kind in ZERO_SECTIONS:
        import deepspeed

        config = {"zero_optimization": ZERO_SECTIONS[kind], "gradient_clipping": CLIP}
        config.update(train_micro_batch_size_per_gpu=1, zero_force_ds_cpu_optimizer=False)
        config.update(timers={"throughput": {"enabled": False}})
        optimizer = adamw(model, fused=True)
        return stepping(deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0])
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model.to(ctx.device))
    else:
        policy = fsdp.MixedPrecisionPolicy(half, torch.float32)
        mesh = torch.distributed.init_device_mesh(ctx.device.type, (ctx.world_size,))
        for module in (*getattr(model, "layers", ()), model):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model, fused=True)

    def forward(tokens):
        with torch.autocast(ctx.device.type, half, enabled=bool(half)):
            return model(tokens)

    def update(tokens):
        loss_of(forward, tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return update


def published(name):
    """A row of the manual's table of these counts, as its numbers."""
    page = (jobs.ROOT / "docs" / "benchmarks.md").read_text().partition("## On a GPU")[2]
    (row,) = re.findall(rf"^\| {name} \|(.*)\|$", page.partition("\n## ")[0], re.MULTILINE)
    return [int(cell) for cell in row.split("|") if cell.strip()]


def assert_published(name, counts):
    if torch.__version__.startswith("2.13."):  # the release that the manual's figures are for
        assert published(name) == counts


class OneUnit(Net):
    """FSDP finds no layers in it, so all of its parameters are in the root's unit."""

    def __init__(self):
        super().__init__(depth=LAYERS)
        layers, self.layers = self.layers, nn.ModuleList()
        self.by_name = nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)})

    def hidden(self, x):
        for layer in self.by_name.values():
            x = layer(x)
        return x


def frozen_base():
    """As under LoRA: a base in bf16, and a few trained parameters in each layer."""
    model = Net(depth=LAYERS).bfloat16().requires_grad_(False)
    for layer in model.layers:
        layer.up.bias.requires_grad_(True)
    return model


def frozen_fp32_base():
    return frozen_base().float()


@pytest.mark.parametrize(
    ("name", "kind", "precision", "build", "allowed"),
    [
        ("DDP", "ddp", "fp32", lambda: Net(depth=LAYERS), 1),
        ("DDP, bf16", "ddp", "bf16", lambda: Net(depth=LAYERS), 1),
        ("FSDP", "fsdp", "fp32", lambda: Net(depth=LAYERS), LAYERS + 1),
        ("FSDP, bf16", "fsdp", "bf16", lambda: Net(depth=LAYERS), LAYERS + 1),
        ("FSDP, one unit", "fsdp", "fp32", OneUnit, 1),
        ("FSDP, bf16, frozen bf16 base", "fsdp", "bf16", frozen_base, LAYERS + 1),
        # A frozen weight that is gathered in another dtype is compared, at six operations a unit.
        ("FSDP, bf16, frozen fp32 base", "fsdp", "bf16", frozen_fp32_base, 7 * (LAYERS + 1)),
    ],
)
def test_the_engine_adds_few_operations_and_one_wait(
    pretend_card, name, kind, precision, build, allowed
):
    def rank(ctx):
        updates = [
            with_an_engine(ctx, build(), precision=precision),
            with_an_engine(ctx, build(), precision=precision, nonfinite="apply"),
            by_hand(ctx, kind, build(), precision),
        ]
        return [costs_of(ctx, update) for update in updates]

    default, applying, plain = pretend_card.run(rank, backend=backend(kind))[0]
    assert default[0].total() == 1 and not applying[0], (default[0], applying[0])
    for _, operations in (default, applying):
        added = operations.total() - plain[1].total()
        assert added <= ALLOWANCE + allowed, operations - plain[1]
    waits = [each[0].total() for each in (default, applying, plain)]
    assert_published(name, [*waits, default[1].total(), plain[1].total()])


@under(["ddp", "fsdp", "zero0"])
def test_frozen_unused_and_unsharded_parameters_add_no_wait(pretend_card, kind):
    def rank(ctx):
        options = {"precision": "bf16", "nonfinite": "apply"}
        return costs_of(ctx, with_an_engine(ctx, OddNet(), **options))[0]

    assert pretend_card.run(rank, backend=backend(kind)) == [{}, {}]


@under(["fsdp-offloaded"])
def test_offloading_waits_no_more_often_for_a_deeper_model(pretend_card, kind):
    def rank(ctx):
        return [costs_of(ctx, with_an_engine(ctx, Net(depth=n)))[0] for n in (1, LAYERS)]

    shallow, deep = pretend_card.run(rank, backend=backend(kind))[0]
    assert shallow == deep
    assert_published("FSDP, offloaded", [deep.total()])


@under(list(ZERO_SECTIONS))
def test_zero_waits_at_most_once_more_than_deepspeed_with_its_timer_off(pretend_card, kind):
    def main():
        with pretend_card.open(DeepSpeedBackend()) as ctx:
            bare = costs_of(ctx, by_hand(ctx, kind, Net()))[0]
        races = {race[1:] for race in pretend.allocator.races if race.changes_bytes}
        pretend.allocator.races.clear()
        with pretend_card.open(backend(kind)) as ctx:
            return costs_of(ctx, with_an_engine(ctx, Net()))[0], bare, races

    ours, bare, races = pretend_card.each(main)[0]
    assert {earlier for earlier, _ in races} <= DEEPSPEEDS_RACES.get(kind, set())
    assert ours.total() <= bare.total() + 1, ours - bare
    assert_published(ZERO_NAMES[kind], [ours.total(), bare.total()])


def test_seeding_a_global_batch_never_waits_for_the_card(pretend_card):
    def rank(ctx):
        model = nn.Sequential(nn.Dropout(), nn.Linear(8, 1))
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()), nonfinite="apply")
        loader = ctx.loader(range(16), train=True, global_batch_size=4)
        waits = []
        for _ in engine.accumulate(loader):
            engine.backward(engine(torch.ones(8, device=ctx.device)).sum())
            if engine.step():
                waits.append(len(pretend.queue.waits))
                pretend.queue.waits.clear()
        return waits[-2:]

    assert pretend_card.run(rank) == [[0, 0]] * 2
