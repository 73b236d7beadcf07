"""Every code block of the README and the manual runs."""

import os
import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from distctx.cli import status
from tests import hosts, jobs, manual, training
from tests.cli import test_status
from tests.collectives.test_stragglers import Slow
from tests.launchers import test_slurm
from tests.launchers.conftest import need

FIRST = manual.block_with("README.md", 'engine.export("model")')
BROKEN = manual.block_with("README.md", "ctx.rank == 2")
REPORT = manual.block_with("README.md", "CollectiveMismatch:")
MAKE = manual.block_with("README.md", "make demo")
DIAGRAM = manual.block_with("architecture.md", "flowchart")
WITH_TESTS_OF_THEIR_OWN = (
    "recipes.md",
    "integrations.md",
    "pretrained.md",
    "layouts.md",
    "check.md",
    "how-to.md",
)
IN_TEST_RECIPES = [block for block in manual.BLOCKS if block.page in WITH_TESTS_OF_THEIR_OWN]
PRETRAINED = manual.block_with("tutorial.md", "from_pretrained")
STATUS = manual.block_with("debugging.md", "holds the job up")
STRAGGLER = manual.block_with("debugging.md", "is a straggler")
EXPORT = manual.block_with("checkpoints.md", "distctx export")
RESUMING = manual.block_with("tutorial.md", "checkpoints.restore()")
KUBERNETES = manual.block_with("launchers.md", "kind: Job")
ELSEWHERE = (
    KUBERNETES,
    BROKEN,
    REPORT,
    MAKE,
    DIAGRAM,
    STATUS,
    STRAGGLER,
    EXPORT,
    PRETRAINED,
    *IN_TEST_RECIPES,
)
REST = [block for block in manual.BLOCKS if block not in ELSEWHERE]
TRAIN = """
from distctx import DistributedContext
with DistributedContext.auto() as ctx:
    ctx.print("ranks", ctx.all_reduce(1))
"""


def each(wanted):
    return pytest.mark.parametrize("block", list(filter(wanted, REST)), ids=str)


def need_fsdp():
    if not training.HAS_FSDP:
        pytest.skip("FSDP needs torch 2.7")


def execute(block, **names):
    jobs.fail_on_our_warnings()
    exec(compile(block.code, "train.py", "exec"), {"__name__": "train", **names})


def test_no_block_is_left_out():
    assert {block.language for block in REST} == {"python", "sh"}
    ci = (jobs.ROOT / ".ci" / "run").read_text()
    assert all(f"{line}\n" in ci for line in MAKE.code.splitlines())


def test_the_kubernetes_pods_command_and_variables_make_one_job(two_hosts, tmp_path):
    _, job = yaml.safe_load_all(KUBERNETES.code)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value", "from the cluster") for each in container["env"]}
    words = [{"8": 2}.get(word, word) for word in container["command"]]
    (tmp_path / "train.py").write_text(TRAIN)

    def pod(index):
        own = {**env, "MASTER_ADDR": hosts.ADDRESSES[0], "RANK": index, "HOME": f"/proc/{index}"}
        return jobs.Command("ip", "netns", "exec", two_hosts[index], *words, env=own, cwd=tmp_path)

    with pod(0) as first, pod(1) as second:
        assert (first.finish(), second.finish()) == (0, 0) and "ranks 4" in first.output


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in manual.PAGES:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors(linked), f"{page.name} links to #{anchor}"


def test_the_readmes_report_is_what_its_script_gives():
    def words(text):
        return re.sub(r"\(\S+\)  ", "", text).split()

    for outcome in jobs.outcomes_of(lambda: execute(BROKEN), 3):
        assert words(f"{type(outcome.error).__name__}: {outcome.error}") == words(REPORT.code)


def test_the_debugging_pages_output_is_what_a_job_with_a_slow_loader_gives():
    def sentence(text):
        return re.sub(r"\(\S+\)|[\d.]*\d", "", text).split()

    def rank(ctx):
        model = ctx.wrap_ddp(torch.nn.Linear(5, 1))
        for batch in torch.utils.data.DataLoader(Slow(0.1 * (ctx.rank == 2), 10_000)):
            model(batch).sum().backward()

    with jobs.Job(jobs.in_block(rank), 3) as job:
        jobs.until(lambda: "straggler" in job.output(0) and job.output(0).endswith("\n"))
        shown = status.report_text(test_status.ask_until(job, "goes to loading data")).splitlines()
        assert sentence(job.output(0)) == sentence(STRAGGLER.code)
    expected = STATUS.code.splitlines()
    assert shown[1].split() == expected[1].split() and sentence(shown[-1]) == sentence(expected[-1])


@pytest.mark.quick
def test_the_tutorial_resumes_under_fsdp_and_its_model_can_be_exported(tmp_path):
    need_fsdp()

    def train(folder, epochs, backend):
        def main():
            os.chdir(folder)
            execute(RESUMING._replace(code=RESUMING.code.replace("epochs(5)", f"epochs({epochs})")))

        jobs.values(jobs.outcomes_of(main, 2, {"DISTCTX_BACKEND": backend}))
        return torch.load(folder / "model.pt")

    (tmp_path / "unbroken").mkdir()
    unbroken = train(tmp_path / "unbroken", 5, "torch")
    train(tmp_path, 2, "torch")
    torch.testing.assert_close(train(tmp_path, 5, "fsdp"), unbroken)
    jobs.command("bash", "-ec", EXPORT.code, cwd=tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), unbroken)


@each(lambda block: block.language == "python" and "def test_" not in block.code)
def test_python(block, tmp_path):
    if re.search("fsdp|fully_shard", block.code, re.I) or block.page == "fsdp.md":
        need_fsdp()

    def main():
        os.chdir(tmp_path)
        if "distctx" in block.code:
            return execute(block)
        return jobs.in_block(lambda ctx: execute(block, ctx=ctx, torch=torch))()

    size = 1 if "spawn(" in block.code else 2
    assert jobs.values(jobs.outcomes_of(main, size)) == [None] * size


@each(lambda block: "def test_" in block.code)
def test_the_manuals_tests_are_the_examples_own(block):
    suite = (jobs.ROOT / "tests" / "examples" / "test_trainer.py").read_text()
    assert all(part.strip() in suite for part in block.code.split("\n\n\n")[1:])


@each(lambda block: block.language == "sh")
def test_shell(block, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    if "distctx check" in block.code:
        (tmp_path / "train.py").write_text(FIRST.code)
        output = jobs.command("bash", "-ec", block.code, cwd=tmp_path)
        assert (tmp_path / "model/model.safetensors").exists() and output.count(" same:") == 3
        return
    (tmp_path / "job.sh").write_text(block.code)
    if "#SBATCH" in block.code:
        test_slurm.use_test_cluster(monkeypatch)
        # The test's cluster has no GPUs, so each node gets one rank.
        options = re.search("#SBATCH (.*)", block.code)[1].replace("--gpus-per-node=8", "")
        options = re.sub(r"(-per-task|-per-node)=\d+", r"\1=1", options).split()
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
        assert "ranks 2" in test_slurm.output_of(tmp_path, "bash job.sh", *options)
        return
    for name, real in (("mpirun", "mpirun.openmpi"), ("mpiexec", "mpiexec.mpich")):
        if name in block.code:
            need(real)
            (tmp_path / name).write_text(f'exec {shutil.which(real)} "$@"')
            (tmp_path / name).chmod(0o755)
    env = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1, "HYDRA_IFACE": "lo"}
    env.update(OMPI_MCA_rmaps_base_oversubscribe=1, OMPI_MCA_oob_tcp_if_include="lo")
    output = jobs.command("bash", "-ec", "PATH=$PWD:$PATH; . ./job.sh", env=env, cwd=tmp_path)
    assert ("MB/s" if "doctor" in block.code else "ranks 2") in output
