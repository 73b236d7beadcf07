"""The scripts of the manual's how-to page, on real ranks."""

import os

import numpy as np
import pytest
import torch

from tests import jobs, manual, training

LOGGING = manual.block_with("how-to.md", "SummaryWriter")
INFERENCE = manual.block_with("how-to.md", "scores.npy")
REINFORCEMENT = manual.block_with("how-to.md", "rewards")


def run(code, folder, size, result=lambda names: None, backend="torch"):
    def main():
        os.chdir(folder)
        jobs.fail_on_our_warnings()
        names = {"__name__": "__main__", "computed": []}
        exec(compile(code, "train.py", "exec"), names)
        return result(names)

    return jobs.values(jobs.outcomes_of(main, size, {"DISTCTX_BACKEND": backend}))


def test_tensorboard_gets_one_curve_of_the_mean_loss_also_after_a_restart(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(LOGGING.code.replace("epochs(2)", "epochs(1)"), tmp_path, 2)
    losses = run(LOGGING.code, tmp_path, 2, lambda names: names["engine"].loss)
    logged = events.EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [each.step for each in logged.Scalars("loss")] == list(range(4, 33, 4))
    assert losses == [pytest.approx(logged.Scalars("loss")[-1].value)] * 2
    assert all(each.value > 0 for each in logged.Scalars("samples a second"))


def test_inference_resumes_at_another_size_in_order_and_then_redoes_nothing(tmp_path):
    line = "                results = ctx.gather"
    counting = f"                computed += indices.tolist() * is_real\n{line}"
    code = INFERENCE.code.replace(line, counting)
    stopping = code.replace("checkpoints.due():", "len(computed) == 12:")
    stopping = stopping.replace("    save()\n        save()", "    save(); break\n        break")

    def computed(code, size):
        every = run(code, tmp_path, size, lambda names: names["computed"])
        return [index for own in every for index in own]

    first, second, third = computed(stopping, 2), computed(code, 3), computed(code, 2)
    assert len(first) == 24 and sorted(first + second) == list(range(101)) and third == []
    torch.manual_seed(0)
    expected = torch.nn.Linear(8, 3)(torch.arange(808.0).view(101, 8).sin())
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "scores.npy")), expected)


@pytest.mark.parametrize("backend", ["torch", *training.FSDP])
def test_the_policy_learns(backend, tmp_path):
    rewards = run(REINFORCEMENT.code, tmp_path, 2, lambda names: float(names["baseline"]), backend)
    assert rewards[0] == rewards[1] > 0.6  # by chance it would be 0.25
