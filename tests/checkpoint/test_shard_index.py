"""A sharded checkpoint opens under any supported torch, whichever wrote it."""

import io
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from distctx import read_weights
from distctx.testing import simulate
from tests import jobs, training
from tests.checkpoint.test_directory import FIXTURES

pytestmark = pytest.mark.quick


# Each was written by `training.resumable(ctx, folder, stop=2, dropout=0.0)` on 2 ranks.
STORED = ["sharded-6-fields", "sharded-torch-2.16", "0.2.0-ddp", "0.2.0-fsdp", "0.2.0-zero-3"]
STORED += ["0.3.0-ddp", "0.3.0-fsdp", "0.3.0-zero-2", "0.3.0-zero-3"]


@pytest.mark.parametrize("name", STORED)
def test_what_another_torch_or_release_wrote_resumes_to_the_unbroken_runs_weights(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / name, tmp_path / "run")

    def rank(ctx, folder):
        return training.resumable(ctx, folder, dropout=0.0)

    (weights, step), _ = simulate(rank, 2, args=(folder,))
    (unbroken, _), _ = simulate(rank, 2, args=(tmp_path / "unbroken",))
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-5)
    assert step == 2


def test_the_index_has_the_oldest_form_and_torchs_own_reader_opens_it(tmp_path):
    jobs.run(lambda ctx: training.resumable(ctx, tmp_path, 2), 2, backend=training.backend(3))
    shards, lengths = tmp_path / "step-00000002" / "shards", set()

    class Properties:
        def __setstate__(self, state):
            lengths.add(len(state))

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Properties if name == "TensorProperties" else super().find_class(module, name)

    Unpickler(io.BytesIO((shards / ".metadata").read_bytes())).load()
    assert lengths == {5}

    def read_with_torch():
        state = {"engine/model/0.weight": torch.zeros(7, 5)}
        dcp.load(state, checkpoint_id=shards)
        return state["engine/model/0.weight"]

    torch.testing.assert_close(jobs.alone(read_with_torch), read_weights(tmp_path)["0.weight"])
