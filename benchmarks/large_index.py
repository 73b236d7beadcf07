"""The bookkeeping of a sharded save and restore, for a 70B model on 1,024 ranks, with no data."""

import functools
import itertools
import json
import math
import pickle
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

from benchmarks.timing import verdict
from distctx._adapters.dtensors import Box
from distctx.checkpoint import index
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.history import SHARDS
from distctx.checkpoint.save import Job, Receipt, Save
from distctx.checkpoint.snapshot import Snapshot
from distctx.checkpoint.storage import LocalStorage

RANKS, RESTORING_RANKS = 1024, 1000
_ATTENTION = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192)]
_LAYER = [*_ATTENTION, (28672, 8192), (28672, 8192), (8192, 28672), (8192,), (8192,)]
SHAPES = {
    f"engine/{kind}/model.layers.{number // 9}.weight{number}": shape
    for kind in ("model", "exp_avg", "exp_avg_sq")
    for number, shape in enumerate([*_LAYER * 80, (128256, 8192), (128256, 8192), (8192,)])
}


def boxes_of(shape, rank, size, is_flat):
    unit = 1 if is_flat else math.prod(shape[1:])
    length = math.ceil(math.prod(shape) / unit / size) * unit
    return tuple(Box.covering(shape, rank * length, min((rank + 1) * length, math.prod(shape))))


def outlines_of(rank, is_flat):
    @functools.cache
    def outline(shape):
        return index.Outline(shape, torch.float32, boxes_of(shape, rank, RANKS, is_flat))

    return {key: outline(shape) for key, shape in SHAPES.items()}


def plan_as_leader(messages, is_flat):
    """`messages` are those of the leader's partner in each round of the exchange."""
    outlines = outlines_of(0, is_flat)
    holdings = index.holdings_of(0, outlines)
    for message in messages:
        pickle.dumps(holdings)
        holdings = index.merge(holdings, pickle.loads(message))
    plan = index.plan(holdings, outlines)
    index.share_of(0, plan, outlines)
    return plan


def leave_files(save, is_flat):
    """Leave empty files in place of the shards, and the real receipts."""
    save.entry, save.mark = save.job.begin(save.directory, save.step)
    for rank in range(RANKS):
        share = index.share_of(rank, save.snapshot.plan, outlines_of(rank, is_flat))
        bounds = itertools.accumulate((4 * math.prod(b.sizes) + 1500 for _, b in share), initial=99)
        names = [f"{SHARDS}/{index.FILE.format(rank)}", *["state.pt"] * (rank == 0)]
        receipt = Receipt(dict.fromkeys(names, (0, 0)), list(bounds), None)
        contents = dict.fromkeys(names, "") | {f"{SHARDS}/__{rank}.receipt": json.dumps(receipt)}
        for name, content in contents.items():
            path = Path(save.directory.storage.locate(save.entry.file(name)))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)


def commit(save):
    receipts = {}
    save.take_receipts(receipts)
    save.commit(receipts, lambda: None)


def find_own_chunks(path, is_flat):
    found = 0
    for stored in index.load(path.read_bytes()).values():
        for box in boxes_of(stored.shape, 500, RESTORING_RANKS, is_flat):
            found += len([stored.place(number) for number, _ in stored.overlapping(box)])
    assert found >= len(SHAPES)


def timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def measure(name, is_flat):
    messages = []
    for first in (1 << bit for bit in range(RANKS.bit_length() - 1)):
        run = (index.holdings_of(r, outlines_of(r, is_flat)) for r in range(first, 2 * first))
        messages.append(pickle.dumps(functools.reduce(index.merge, run)))
    planning, plan = timed(plan_as_leader, messages, is_flat)
    with tempfile.TemporaryDirectory() as folder:
        directory, snapshot = Directory(LocalStorage(Path(folder))), Snapshot({}, [], plan, [])
        save = Save(directory, Job(), 1, 1, False, 0, RANKS, snapshot, [])
        leave_files(save, is_flat)
        committing, _ = timed(commit, save)
        path = Path(folder, "step-00000001", index.INDEX)
        reading, _ = timed(find_own_chunks, path, is_flat)
        tracemalloc.start()
        find_own_chunks(path, is_flat)
        size, peak = path.stat().st_size, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {
        "shards": name,
        "planning": f"{planning:.2f} s",
        "the commit": f"{committing:.2f} s",
        "index": f"{size / 1e6:.1f} MB",
        "a restoring rank": f"{reading:.2f} s, {peak / 1e6:.0f} MB",
        "target": verdict(planning < 1 and committing < 5 and reading < 3 and peak < 300e6),
    }


def run():
    return [measure("FSDP", is_flat=False), measure("ZeRO-3", is_flat=True)]
