"""What it costs that a restore and an export check their own work."""

import contextlib
from unittest import mock

import torch
from torch import nn

from benchmarks.saves import in_a_folder
from benchmarks.timing import against, medians, peak_growth
from distctx.export import folder as export_folder
from distctx.training.state import named_state


@contextlib.contextmanager
def unchecked():
    publish = export_folder.publish
    with (
        mock.patch.object(named_state, "check_loaded", lambda *_: None),
        mock.patch.object(named_state.NamedOptimizer, "_check_loaded", lambda *_: None),
        mock.patch.object(export_folder, "publish", lambda *given: publish(*given[:3])),
        mock.patch.object(export_folder, "cast", lambda _, tensor, dtype: tensor.to(dtype)),
    ):
        yield


def measure(ctx, folder):
    """For each call: its seconds with and without the checks, and the copies that they add."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    size = sum(parameter.nbytes for parameter in model.parameters())
    engine = ctx.prepare(model, torch.optim.AdamW(model.parameters()))
    engine.backward(engine(torch.ones(1024)).sum())
    engine.step()
    checkpoints = ctx.checkpoints(folder / "run", {"engine": engine})
    checkpoints.save(1)
    calls = {
        "restore": checkpoints.restore,
        "export": lambda: engine.export(folder / "export"),
        "export in fp16": lambda: engine.export(folder / "export", dtype=torch.float16),
    }
    ways = {what: {"checked": call, "not": unchecked()(call)} for what, call in calls.items()}
    times = {what: medians(both, 15, 1, ctx.barrier) for what, both in ways.items()}
    for what, both in ways.items():
        peaks = []
        for call in both.values():
            with peak_growth() as growth:
                call()
            peaks += growth
        times[what]["copies"] = max(peaks[0] - peaks[1], 0) / size
    return times


def run():
    return [
        {
            **against(f"{what}, {name}", each["checked"], "unchecked", each["not"], 1.15),
            "added memory": f"{each['copies']:.2f} copies",
        }
        for name, backend in (("DDP", "torch"), ("FSDP", "fsdp"))
        for what, each in in_a_folder(measure, backend=backend)[0].items()
    ]
