"""The recipes and integrations of the manual, on two real ranks, against plain torch."""

import importlib.util
import os
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss, normalize, softplus
from torch.testing import assert_close

from tests import jobs, manual

RECIPES, INTEGRATIONS = "recipes.md", "integrations.md"
# Each block, by the name of the test that runs it.
BLOCKS = {
    "averaged_model": manual.block_with(RECIPES, "lerp_"),
    "gan": manual.block_with(RECIPES, "discriminator"),
    "contrastive_loss": manual.block_with(RECIPES, "grad=True"),
    "trainer": manual.block_with(INTEGRATIONS, "TrainingArguments"),
    "lightning": manual.block_with(INTEGRATIONS, "import lightning"),
    "torchmetrics": manual.block_with(INTEGRATIONS, "torchmetrics"),
    "hydra": manual.block_with(INTEGRATIONS, "import hydra"),
    "submitit": manual.block_with(INTEGRATIONS, "import submitit"),
    "torchrun": manual.block_with(INTEGRATIONS, "checkpoints.restore"),
}
OFFLINE = {"HF_HUB_OFFLINE": 1}
KILL = """
            if ctx.rank == 1 and engine.updates == 7 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
"""

every_backend = pytest.mark.parametrize("backend", ["torch", "deepspeed", "fsdp"])


def need(*modules):
    """Skip without them. Unlike `importorskip`, this spends no time on importing them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")


def run(name, folder, result=lambda names: None, backend="torch", argv=()):
    """Run a block in `folder` on two ranks. Returns each rank's `result` of the script's names."""
    code = BLOCKS[name].code
    if backend == "deepspeed":
        need("deepspeed")
    if backend == "fsdp" and torch.__version__ < "2.7":
        pytest.skip("FSDP on the CPU needs torch 2.7")

    def main():
        os.chdir(folder)
        sys.argv = ["train.py", *argv]
        names = {"__name__": "__main__"}
        jobs.fail_on_our_warnings()
        exec(compile(code, "train.py", "exec"), names)
        return result(names)

    outcomes = jobs.outcomes_of(main, 2, {"DISTCTX_BACKEND": backend, **OFFLINE})
    values = jobs.values(outcomes)
    for outcome in outcomes:
        assert "DivergenceWarning" not in outcome.output
    return values


def batches(data, epochs=1):
    """What two ranks with batches of 4 see at each step, with rank 0's rows first."""
    for epoch in range(epochs):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
        for rows in order.split(8):
            yield data[torch.cat([rows[0::2], rows[1::2]])]


def network(inputs, outputs):
    layers = torch.nn.Linear(inputs, 16), torch.nn.Tanh(), torch.nn.Linear(16, outputs)
    return torch.nn.Sequential(*layers)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def regression(epochs=1, **options):
    torch.manual_seed(0)
    data, model = torch.randn(64, 8), torch.nn.Linear(8, 1)
    optimizer = sgd(model, **options)
    for x in batches(data, epochs):
        update(optimizer, model(x).pow(2).mean())
    return model.state_dict()


def test_every_block_has_a_test():
    on_the_pages = {block for block in manual.BLOCKS if block.page in (RECIPES, INTEGRATIONS)}
    assert set(BLOCKS.values()) == on_the_pages
    for name in BLOCKS:
        assert any(test.startswith(f"test_{name}_") for test in globals()), name


@every_backend
def test_averaged_model_is_that_of_one_process(backend, tmp_path):
    states = run(
        "averaged_model", tmp_path, lambda names: names["averaged"].module.state_dict(), backend
    )

    torch.manual_seed(0)
    data, model = torch.randn(64, 8), network(8, 8)
    optimizer, average = sgd(model), {n: v.clone() for n, v in model.state_dict().items()}
    for x in batches(data, epochs=2):
        update(optimizer, mse_loss(model(x), x))
        for name, value in model.state_dict().items():
            average[name] = 0.9 * average[name] + 0.1 * value
    assert_close([*states, torch.load(tmp_path / "averaged.pt")], [average] * 3)


@every_backend
def test_gan_is_that_of_one_process(backend, tmp_path):
    run("gan", tmp_path, backend=backend)

    torch.manual_seed(0)
    data, g, d = torch.randn(64, 2) + 3, network(4, 2), network(2, 1)
    noises = [torch.Generator().manual_seed(rank) for rank in range(2)]
    for real in batches(data):
        fake = g(torch.cat([torch.randn(4, 4, generator=noise) for noise in noises]))
        update(sgd(d), (softplus(-d(real)) + softplus(d(fake.detach()))).mean())
        update(sgd(g), softplus(-d(fake)).mean())
    assert_close(torch.load(tmp_path / "generator.pt"), g.state_dict())
    assert_close(torch.load(tmp_path / "discriminator.pt"), d.state_dict())


@every_backend
def test_contrastive_loss_is_that_of_one_big_batch(backend, tmp_path):
    run("contrastive_loss", tmp_path, backend=backend)

    torch.manual_seed(0)
    data, model = torch.randn(64, 1, 8) + 0.3 * torch.randn(64, 2, 8), network(8, 4)
    for views in batches(data):
        queries, keys = normalize(model(views), dim=-1).unbind(1)
        update(sgd(model), cross_entropy(queries @ keys.T / 0.5, torch.arange(8)))
    assert_close(torch.load(tmp_path / "encoder.pt"), model.state_dict())


@pytest.mark.usefixtures("with_libraries")
def test_trainer_shares_the_data_and_the_gradients(tmp_path):
    need("transformers", "accelerate")

    def result(names):
        loaded = names["GPT2LMHeadModel"].from_pretrained("trained")
        own = torch.cat([each["labels"] for each in names["trainer"].get_train_dataloader()])
        torch.save(own, f"rows-{os.environ['RANK']}")
        return names["trainer"].state.global_step, names["model"].state_dict(), loaded.state_dict()

    (steps, first, loaded), (_, second, _) = run("trainer", tmp_path, result)
    assert steps == 32 // (2 * 4)
    assert (
        len(torch.cat([torch.load(each) for each in tmp_path.glob("rows-*")]).unique(dim=0)) == 32
    )
    assert_close([second, loaded], [first, first], rtol=0, atol=0)


def test_lightning_gives_the_weights_of_one_process(tmp_path):
    need("lightning")
    states = run("lightning", tmp_path, lambda names: names["model"].layer.state_dict())
    assert_close(states, [regression()] * 2)


def test_torchmetrics_counts_each_sample_once(tmp_path):
    need("torchmetrics")
    torch.manual_seed(0)
    correct = torch.randn(25, 3).argmax(1) == torch.randint(3, (25,))
    accuracies = run("torchmetrics", tmp_path, lambda names: names["accuracy"])
    assert accuracies == pytest.approx([correct.sum().item() / 25] * 2)


def test_hydra_sweeps_into_the_leaders_directories(tmp_path):
    need("hydra")
    run("hydra", tmp_path, argv=["--multirun", "lr=0.05,0.2", "hydra.sweep.dir=rank${oc.env:RANK}"])
    for number, lr in enumerate([0.05, 0.2]):
        assert_close(torch.load(tmp_path / f"rank0/{number}/model.pt"), regression(lr=lr))
    assert not list(tmp_path.glob("rank1/*/model.pt"))


def test_submitit_tasks_form_one_job(tmp_path):
    need("submitit")
    (tmp_path / "submit.py").write_text(BLOCKS["submitit"].code)
    assert "[(0, 42), (1, 42)]" in jobs.command(sys.executable, "submit.py", cwd=tmp_path)


def test_torchrun_resumes_after_a_killed_worker(tmp_path):
    save = "checkpoints.save(engine.updates)\n"
    script = "import os, signal\n" + BLOCKS["torchrun"].code.replace(save, save + KILL)
    (tmp_path / "train.py").write_text(script)
    with jobs.reserved_port() as port:
        words = jobs.torchrun(port, "--nproc-per-node=2", "--max-restarts=3", "train.py")
        output = jobs.command(*words, cwd=tmp_path)
    assert "restored step None" in output and "restored step 5" in output
    assert_close(torch.load(tmp_path / "model.pt"), regression(epochs=2, momentum=0.9))
