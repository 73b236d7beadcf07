"""The anonymous memory that a rank needs to load, train and export a pretrained model."""

import ctypes
import functools
import gc
import tempfile
import threading
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks import ranks
from benchmarks.timing import M_MMAP_THRESHOLD
from distctx import DeepSpeedBackend, cli
from distctx._adapters import autograd_private, dispatch, dtensors

MIB = 2**20
BACKENDS = {"FSDP": "fsdp", "ZeRO-3": DeepSpeedBackend(zero=3)}
WIDTH, INNER, FILE = 768, 3072, 64 * MIB
BLOCK = 4 * WIDTH * WIDTH + 3 * WIDTH * INNER


def anonymous():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def peak_of(work):
    """The result of `work()`, and the most that it added. The kernel keeps no peak of this kind."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that what is freed is given back
    gc.collect()
    samples, done = [anonymous()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        return work(), max(*samples, anonymous()) - samples[0]
    finally:
        done.set()
        sampler.join()


def save_model(folder, layers, width=WIDTH, inner=INNER):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    model.bfloat16().save_pretrained(folder)
    return 4 * sum(parameter.numel() for parameter in model.parameters())


def load(ctx, folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters())
    return ctx.prepare(model, optimizer, dtype=torch.float32, precision="bf16")


def blocks_held(engine):
    """The most gathered weights that are alive at the start of any matrix product, in blocks."""
    weights, casts, most = {}, [], [0]
    for module in engine.module.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda m, _: weights.update({m: m.weight}))

    def look(operator, args, kwargs):
        result = operator(*args, **kwargs)
        if operator is torch.ops.aten._to_copy.default and result.numel() >= WIDTH * WIDTH:
            casts.append((StorageWeakRef(result.untyped_storage()), result.numel()))
        if operator is torch.ops.aten.mm.default:
            with autograd_private.without_subclass_dispatch():
                gathered = [dtensors.local(each) for each in weights.values()]
                count = sum(each.numel() for each in gathered if each.untyped_storage().nbytes())
            most[0] = max(most[0], count + sum(n for alive, n in casts if not alive.expired()))
        return result

    tokens = torch.ones(1, 2, dtype=torch.long)
    for _ in range(2):  # from the third step on, ZeRO-3 prefetches
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    with dispatch.intercepting(look):
        engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    return most[0] / BLOCK


def measure(ctx, folder):
    small = load(ctx, folder / "small")  # loads the code, which is no part of a model
    small.export(folder / "small-out")
    ctx.checkpoints(folder / "small-run", {"engine": small}).save(1)
    engine, loading = peak_of(lambda: load(ctx, folder / "base"))
    held = blocks_held(engine)
    _, exporting = peak_of(lambda: engine.export(folder / "out", max_shard_size=FILE))
    ctx.checkpoints(folder / "run", {"engine": engine}).save(1)
    return [ctx.all_reduce(each, "max") for each in (loading, held, exporting)]


def by_command(folder):
    words = ["export", str(folder / "run"), f"{folder}/by-command/", f"--max-shard-size={FILE}"]
    cli.main([*words[:1], str(folder / "small-run"), *words[2:]])
    return peak_of(lambda: cli.main(words))[1]


def row(name, count):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ranks.run_alone(lambda: save_model(folder / "small", 1, 8, 8))
        size = ranks.run_alone(lambda: save_model(folder / "base", 3 * count))
        rank = functools.partial(measure, folder=folder)
        loading, held, exporting = ranks.run(rank, count, backend=BACKENDS[name])[0]
        command = ranks.run_alone(lambda: by_command(folder))
    return {
        "backend": name,
        "ranks": count,
        "model": f"{size / MIB:.0f} MiB",
        "loading": f"{loading / MIB:.0f} MiB, {loading * count / size:.2f} shares",
        "a bf16 step holds": f"{held:.1f} blocks",
        "`engine.export`": f"{exporting / MIB:.0f} MiB",
        "`distctx export`": f"{command / MIB:.0f} MiB",
    }


def run():
    return [row(name, count) for name in BACKENDS for count in (2, 4)]
