"""What works with torch's own DDP or `fully_shard` works under `prepare`, with the same numbers.

Each program runs both ways in the same job. The hand-written side uses nothing of distctx's but the
process group. If one of these fails, narrow or remove the hook or patch of ours that breaks it.
"""

import dataclasses
import functools
from collections.abc import Callable

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.utils.checkpoint import checkpoint

from distctx import DistributedContext, FSDPBackend
from tests.gpu import models
from tests.gpu.models import CLIP, Net, adamw, batch, close, loss_of

compiled_graphs = []


def counting_compiler(graph, inputs):
    compiled_graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


class Recomputing(Net):
    def __init__(self, use_reentrant):
        super().__init__()
        self.use_reentrant = use_reentrant

    def hidden(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.use_reentrant)
        return x


class NamesItsLayers(Net):
    """As transformers' models do."""

    _no_split_modules = ["Layer"]


def with_layers(change, model=Net):
    """Builds a model, each of whose layers is `change(layer)`."""

    def build():
        built = model(depth=3)
        built.layers = nn.ModuleList(map(change, built.layers))
        return built

    return build


def compile_in_place(module, **options):
    module.compile(backend=counting_compiler, **options)
    return module


compiled = functools.partial(torch.compile, backend=counting_compiler)
full_graph = functools.partial(compiled, fullgraph=True)
full_graph_in_place = functools.partial(compile_in_place, fullgraph=True)


def unchanged(model):
    return model


@dataclasses.dataclass
class Program:
    build: Callable = Net
    optimizer: dict = dataclasses.field(default_factory=dict)
    #: Applied to the model that is called: after DDP or `fully_shard`, and before `prepare`.
    wrap: Callable = unchanged
    fsdp_options: dict = dataclasses.field(default_factory=dict)
    precision: str = "fp32"
    #: The kinds of backend under which plain torch can run it.
    works_under: tuple = ("ddp", "fsdp")


HALF = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
OFFLOADING = {"offload_policy": fsdp.CPUOffloadPolicy()}
FUSED = {"fused": True}
PROGRAMS = {
    "optimizers": {
        f"{kernels}, {precision}": Program(optimizer={kernels: True}, precision=precision)
        for kernels in ("fused", "foreach", "capturable")
        for precision in ("fp32", "bf16")
    },
    "compiled layers": {
        "in place": Program(with_layers(full_graph_in_place)),
        "in place, bf16": Program(with_layers(full_graph_in_place), FUSED, precision="bf16"),
        "wrapped": Program(with_layers(full_graph, NamesItsLayers)),
        "recomputed": Program(
            with_layers(lambda each: full_graph_in_place(checkpoint_wrapper(each)), NamesItsLayers)
        ),
    },
    "compiled models": {
        "wrapped": Program(wrap=compiled),
        "wrapped, bf16": Program(wrap=compiled, precision="bf16"),
        "in place": Program(wrap=compile_in_place),
        "as one graph": Program(lambda: full_graph(Net()), works_under=("ddp",)),
        "as one graph, in place": Program(lambda: full_graph_in_place(Net()), works_under=("ddp",)),
    },
    "activation checkpointing": {
        f"reentrant={reentrant}, {precision}": Program(
            functools.partial(Recomputing, reentrant), precision=precision
        )
        for reentrant in (True, False)
        for precision in ("fp32", "bf16")
    },
    "FSDP's options": {
        name: Program(optimizer=FUSED, fsdp_options=options, works_under=("fsdp",))
        for name, options in {
            "offloading": OFFLOADING,
            "half precision": {"mp_policy": HALF},
            "both": {"mp_policy": HALF, **OFFLOADING},
            "no resharding": {"reshard_after_forward": False},
        }.items()
    },
}


def clip(model, program):
    if "offload_policy" not in program.fsdp_options:  # NCCL cannot sum a norm that is on the CPU
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)


def by_hand(ctx, kind, program):
    """The model, its optimizer, and a function that makes one update."""
    model = program.build()
    if kind == "ddp":
        called = program.wrap(nn.parallel.DistributedDataParallel(model.to(ctx.device)))
    else:
        mesh = torch.distributed.init_device_mesh(ctx.device.type, (ctx.world_size,))
        for module in (*model.layers, model):
            fsdp.fully_shard(module, mesh=mesh, **program.fsdp_options)
        called = program.wrap(model)
    optimizer = adamw(model, **program.optimizer)

    def forward(tokens):
        with torch.autocast(ctx.device.type, torch.bfloat16, enabled=program.precision == "bf16"):
            return called(tokens)

    def update(number):
        loss_of(forward, batch(number, ctx)).backward()
        clip(model, program)
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, update


def under_prepare(ctx, kind, program):
    model = program.build()
    optimizer = adamw(model, **program.optimizer)
    backend = "torch" if kind == "ddp" else FSDPBackend(**program.fsdp_options)
    with DistributedContext.auto(backend=backend) as inner:
        engine = inner.prepare(program.wrap(model), optimizer, precision=program.precision)

    def update(number):
        engine.backward(loss_of(engine, batch(number, ctx)))
        clip(model, program)
        engine.step()

    return model, optimizer, update


def full_weights(ctx, model):
    moved = {name: p.detach().to(ctx.device) for name, p in model.named_parameters()}
    return {
        k: (p.full_tensor() if hasattr(p, "full_tensor") else p).cpu() for k, p in moved.items()
    }


def outcome_of(ctx, how, kind, program):
    torch._dynamo.reset()
    compiled_graphs.clear()
    model, _, update = how(ctx, kind, program)
    start = full_weights(ctx, model)
    for number in range(2):
        update(number)
    return start, full_weights(ctx, model), len(compiled_graphs)


@pytest.mark.parametrize(
    ("kind", "topic"),
    [
        (kind, topic)
        for kind in ("fsdp", "ddp")
        for topic, programs in PROGRAMS.items()
        if any(kind in program.works_under for program in programs.values())
    ],
)
def test_prepare_trains_as_plain_torch_does(card, kind, topic):
    def rank(ctx):
        outcomes = {}
        for name, program in PROGRAMS[topic].items():
            if kind in program.works_under:
                print("running", name, flush=True)  # for the report of a failure
                ways = (by_hand, under_prepare)
                outcomes[name] = [outcome_of(ctx, how, kind, program) for how in ways]
        return outcomes

    for name, (plain, ours) in card.run(rank)[0].items():
        (start, expected, plain_graphs), (_, weights, graphs) = plain, ours
        if kind == "fsdp" and PROGRAMS[topic][name].precision == "bf16":  # ours gathers in bf16
            models.assert_learnt_alike(weights, expected, start, 0.1)
        else:
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6, msg=name)
        assert bool(graphs) == ("compiled" in topic) and graphs <= plain_graphs, name


@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_torchs_own_checkpoints_go_from_prepare_to_plain_torch_and_back(card, kind, tmp_path):
    def state_of(model, optimizer):
        return dict(
            zip(("model", "optimizer"), state_dicts.get_state_dict(model, optimizer), strict=True)
        )

    def rank(ctx):
        program, hosts = Program(optimizer=FUSED), torch.distributed.new_group(backend="gloo")
        in_a_process = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
        savers = [
            (under_prepare, dcp.async_save),
            (by_hand, dcp.save),
            (
                under_prepare,
                functools.partial(dcp.async_save, async_checkpointer_type=in_a_process),
            ),
            (under_prepare, dcp.save),
        ]
        for number, (how, save) in enumerate(savers):
            model, optimizer, update = how(ctx, kind, program)
            if number:
                state = state_of(model, optimizer)
                dcp.load(state, checkpoint_id=tmp_path / str(number - 1), process_group=hosts)
                state_dicts.set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
            update(number)
            folder = tmp_path / str(number)
            saving = save(state_of(model, optimizer), checkpoint_id=folder, process_group=hosts)
            if save is not dcp.save:
                saving.result()
            ctx.barrier()
        options = state_dicts.StateDictOptions(full_state_dict=True, cpu_offload=True)
        return state_dicts.get_model_state_dict(model, options=options)

    close(card.run(rank)[0], models.after_plain_training(Net(), 4))
