"""`distctx check` on scripts with mistakes and without. `make stress` runs all of them."""

import pytest

from tests import training
from tests.check import check, manual_scripts, results, scripts

SOME_WRONG = [
    "a sum for a mean, under wrap_ddp",
    "unequal token counts",
    "BatchNorm",
    "a split without a seed",
    "the same dropout on all ranks",
    "a shard's norm taken for the whole",
    "an epoch loop that starts again",
    "an unsaved average",
]
SOME_RIGHT = [
    "no seed at all",
    "a progress bar on the leader alone",
    "a window divided by the world size",
    "a sum divided by the fixed batch size",
    "BatchNorm with a global batch",
    "augmentation in workers and in the collate function",
    "a save only on preemption",
]


def assert_verdict(name, folder):
    script = {**scripts.WRONG, **scripts.RIGHT}[name]
    if "fsdp" in script.options and not training.HAS_FSDP:
        pytest.skip("FSDP needs torch 2.7")
    status, verdicts = check(folder, script.code, *script.options)
    differing = [name for name, result in results(verdicts).items() if result == "differs"]
    assert (status, differing) == ((1, [script.check]) if script.check else (0, [])), verdicts
    if script.check:
        assert script.cause in verdicts[script.check]["detail"] + verdicts[script.check]["causes"]


@pytest.mark.parametrize("name", SOME_WRONG + SOME_RIGHT)
def test_a_mistake_is_reported_with_its_cause_and_a_right_script_is_not(name, tmp_path):
    assert_verdict(name, tmp_path)


@pytest.mark.parametrize("on_a_card", [False, True])
def test_the_digits_example_is_the_same_on_the_cpu_and_on_a_card(on_a_card, tmp_path):
    found = manual_scripts.assert_no_alarm("digits", tmp_path, on_a_card)
    assert found == {"ranks": "same", "noise": "same", "resume": "same"}
