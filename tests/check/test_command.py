"""What `distctx check` prints, and what it leaves alone."""

import sys

import pytest

from tests import jobs, manual
from tests.check import check, results, scripts

README = manual.block_with("README.md", 'engine.export("model")')
CHECK = (sys.executable, "-m", "distctx", "check")


def contents(folder):
    return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


@pytest.mark.quick
def test_the_readmes_script_is_the_same_and_the_command_shows_its_progress(tmp_path):
    (tmp_path / "train.py").write_text(README.code)
    output = jobs.command(*CHECK, "train.py", cwd=tmp_path)
    assert "DISTCTX_CHECK=1" in output and "running: one rank" in output
    assert [line.split()[1] for line in output.splitlines()[-3:]] == ["same:"] * 3


def test_the_manual_shows_what_a_script_with_two_mistakes_gives(tmp_path):
    (tmp_path / "train.py").write_text(manual.block_with("check.md", "import torch").code)
    output = jobs.command(*CHECK, "train.py", cwd=tmp_path, status=1)
    assert output.endswith(manual.block_with("check.md", "differs at update").code)


def test_the_users_directory_checkpoints_and_exports_are_untouched(tmp_path):
    work, elsewhere = tmp_path / "work", tmp_path / "elsewhere"
    for folder in (work / "data", elsewhere):
        folder.mkdir(parents=True)
    (work / "data" / "size").write_text("160")
    (work / "helper.py").write_text("")
    places = ["out", "data/out", "../elsewhere/near", f"{elsewhere}/far", f"file://{elsewhere}/url"]
    script = scripts.right(
        data="import helper\nassert open('data/size').read() == '160'\nopen('log', 'w').close()",
        after=f"""
            import os
            every = [ctx.checkpoints(f"{{place}}/run", state) for place in {places}]
        """,
        epochs="loader.epochs(2)",
        closing=f"""
            for place, each in zip({places}, every):
                each.save(engine.updates)
                engine.export(f"{{place}}/model")
                ctx.save(epoch, f"{{place}}/epoch.pt")
                assert ctx.load(f"{{place}}/epoch.pt") == epoch
            open("{tmp_path}/seen", "w").write(os.environ.get("DISTCTX_CHECK", "no"))
        """,
    )
    (work / "train.py").write_text(script.code)
    env = {"PYTHONDONTWRITEBYTECODE": "", "DISTCTX_LOG_DIR": elsewhere / "logs"}
    jobs.command(sys.executable, "-B", "train.py", cwd=work, env=env)
    before = contents(work), contents(elsewhere)
    assert (elsewhere / "url" / "model" / "model.safetensors") in before[1]
    output = jobs.command(*CHECK, "--link", "data", "train.py", cwd=work, env=env)
    assert output.count(" same: ") == 3, output
    assert (contents(work), contents(elsewhere)) == before
    assert (tmp_path / "seen").read_text() == "1"


def test_a_missing_input_names_link_and_nothing_is_compared(tmp_path):
    (tmp_path / "labels.txt").write_text("")
    status, verdicts = check(tmp_path, scripts.right(data="open('labels.txt')").code)
    assert status == 2 and set(results(verdicts).values()) == {"cannot tell"}
    assert "labels.txt" in verdicts["ranks"]["detail"] and "--link" in verdicts["ranks"]["detail"]


def test_a_script_that_fails_only_on_several_ranks_differs(tmp_path):
    status, verdicts = check(tmp_path, scripts.right(edit="ctx.is_leader or ctx.barrier()").code)
    assert status == 1 and "CollectiveMismatch" in verdicts["ranks"]["detail"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["--link", "absent", "-m", "json"], "does not exist"),
        (["--link", ".", "-m", "json"], "holds the working directory"),
        (["--backend", "horovod", "-m", "json"], "invalid choice"),
    ],
)
def test_a_bad_argument_compares_nothing(words, message, tmp_path):
    assert message in " ".join(jobs.command(*CHECK, *words, cwd=tmp_path, status=2).split())
