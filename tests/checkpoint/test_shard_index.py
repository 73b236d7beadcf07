"""A sharded checkpoint opens under any supported torch, whichever wrote it."""

import functools
import io
import math
import pickle
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from distctx import CheckpointError, read_weights
from distctx._adapters.dtensors import Box
from distctx.checkpoint import index
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.history import Entry
from distctx.checkpoint.locations import open_storage
from distctx.checkpoint.sharded import ShardReader
from distctx.testing import simulate
from tests import jobs, training
from tests.checkpoint.test_directory import FIXTURES

pytestmark = pytest.mark.quick


# Each was written by `training.resumable(ctx, folder, stop=2, dropout=0.0)` on 2 ranks.
STORED = ["sharded-6-fields", "sharded-torch-2.16", "0.2.0-ddp", "0.2.0-fsdp", "0.2.0-zero-3"]
STORED += ["0.3.0-ddp", "0.3.0-fsdp", "0.3.0-zero-2", "0.3.0-zero-3"]
STORED += ["0.4.0-ddp", "0.4.0-fsdp", "0.4.0-zero-2", "0.4.0-zero-3"]


@pytest.mark.parametrize("name", STORED)
def test_what_another_torch_or_release_wrote_resumes_to_the_unbroken_runs_weights(name, tmp_path):
    (stored,) = FIXTURES.glob(f"format-*/{name}")
    folder = shutil.copytree(stored, tmp_path / "run")

    def rank(ctx, folder):
        return training.resumable(ctx, folder, dropout=0.0)

    (weights, step), _ = simulate(rank, 2, args=(folder,))
    (unbroken, _), _ = simulate(rank, 2, args=(tmp_path / "unbroken",))
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-5)
    assert step == 2


@pytest.mark.parametrize("kind", [2, 3, *training.FSDP])
def test_torchs_own_reader_opens_the_shards_and_needs_no_distctx(kind, tmp_path):
    jobs.run(lambda ctx: training.resumable(ctx, tmp_path, 2), 3, backend=training.backend(kind))
    shards, modules = tmp_path / "step-00000002" / "shards", set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module.partition(".")[0])
            return super().find_class(module, name)

    stored = Unpickler(io.BytesIO((shards / ".metadata").read_bytes())).load().state_dict_metadata
    assert "torch" in modules and modules <= {"torch", *sys.stdlib_module_names}

    def read_with_torch():
        state = {key: torch.zeros(each.size) for key, each in stored.items()}
        dcp.load(state, checkpoint_id=shards)
        return state

    directory = Directory(open_storage(tmp_path, None))
    ours = ShardReader(directory.storage, Entry(2), directory.manifest(Entry(2)), verify=True)
    readers = ours.put_in(dict.fromkeys(stored), {(key,): key for key in stored})
    theirs = jobs.alone(read_with_torch)
    torch.testing.assert_close(theirs, {key: each.fetch() for key, each in readers.items()})
    assert all(each.any() for each in theirs.values())
    if kind != 2:
        assert torch.equal(theirs["engine/model/0.weight"], read_weights(tmp_path)["0.weight"])


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_cover_any_run_of_a_flattened_tensor_in_order(shape, data):
    tensor = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, tensor.numel()))
    end = data.draw(st.integers(start, tensor.numel()))
    boxes = Box.covering(shape, start, end)
    assert [n for box in boxes for n in box.of(tensor).flatten().tolist()] == [*range(start, end)]
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


def test_each_chunk_has_one_writer_and_replicas_share_the_work():
    def outlines(rank):
        half = Box((rank % 2 * 2, 0), (2, 3))
        return {f"w{n}": index.Outline((4, 3), torch.float32, (half,)) for n in range(8)}

    holdings = [index.holdings_of(rank, outlines(rank)) for rank in range(4)]
    plan = index.plan(functools.reduce(index.merge, holdings), outlines(0))
    shares = [index.share_of(rank, plan, outlines(rank)) for rank in range(4)]
    assert list(map(len, shares)) == [4] * 4 and len(set().union(*shares)) == 16
    with pytest.raises(CheckpointError, match="w0 is sharded over ranks that are not in"):
        index.plan(index.merge(holdings[0], holdings[2]), outlines(0))
