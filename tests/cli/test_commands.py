import json
import os
import sys

import pytest

from distctx.cli import main
from distctx.cli.explain import explain
from tests import jobs
from tests.launch.test_resolve import BY_NAME, SLURM


def test_explain_says_what_matched_and_why_the_others_did_not():
    report = explain({**SLURM, "PMI_RANK": "4", "PMI_SIZE": "7"})
    rows = {row["name"]: row for row in report["resolvers"]}
    assert report["launch"]["rank"] == 4 and rows["slurm"]["verdict"] == "matched"
    assert rows["slurm"]["variables"]["SLURM_PROCID"] == "4"
    assert rows["torchrun"]["reason"] == "not set: TORCHELASTIC_RUN_ID"
    assert rows["pmi"]["reason"] == "slurm comes first"
    assert "srun" in explain(BY_NAME["single-sbatch-n4-no-srun"])["hint"]


def test_explain_needs_no_torch_and_fails_for_a_broken_launch():
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('distctx')"
    output = jobs.command(sys.executable, "-c", code, "explain", env={"RANK": "1"}, status=1)
    assert "error: WORLD_SIZE is not set" in output and "RANK='1'" in output
    assert json.loads(jobs.command("distctx", "explain", "--json"))["launch"]["world_size"] == 1


def test_doctor_prints_one_table_with_what_differs():
    ranks = [{"RANK": rank, "WORLD_SIZE": 3, "NCCL_DEBUG": "INFO" * rank} for rank in range(3)]
    outcomes = jobs.outcomes_of(lambda: main(["doctor"]), ranks)
    assert jobs.values(outcomes) == [0] * 3 and outcomes[1].output == ""
    lines = outcomes[0].output.splitlines()
    assert [line.split()[0] for line in lines[1:5]] == ["rank", "0", "1", "2"]
    assert "differs: NCCL_DEBUG" in lines[5] and "MB/s" in lines[6] and lines[7] == "ok"


@pytest.mark.parametrize("fault", ["versions", "launch"])
def test_doctor_fails_when_something_is_wrong(fault):
    def rank():
        import torch

        torch.__version__ = f"2.{os.environ['RANK']}.0"
        return main(["doctor", "--json"])

    outcomes = jobs.outcomes_of(rank, 2, {"MASTER_PORT": "http"} if fault == "launch" else {})
    problem = json.loads(outcomes[0].output)["problems"][0]
    assert jobs.values(outcomes) == [1, 1]
    assert ("differ in torch" if fault == "versions" else "MASTER_PORT='http'") in problem
