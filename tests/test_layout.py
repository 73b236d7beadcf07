"""The direction of imports, and the public names."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest

import distctx
from tests import jobs

PACKAGE = Path(distctx.__file__).parent
# Highest first.
LAYERS = [
    {"__init__", "__main__", "examples", "cli", "testing"},
    {"running"},
    {"context", "guards"},
    {"runtime"},
    {"backends"},
    {"checkpoint"},
    {"data"},
    {"training"},
    {"collectives", "transport"},
    {"health"},
    {"rendezvous"},
    {"launch"},
    {"_internal"},
    {"errors", "timeouts"},
]
SOURCES = sorted(PACKAGE.rglob("*.py"))


def depth(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported(node):
    """Dotted names, leaving out those imported for annotations alone."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_imports_point_down():
    for path in SOURCES:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported(ast.parse(path.read_text())):
            top, below, *_ = f"{name}.".split(".")
            assert top != "distctx" or depth(below) >= depth(part), f"{path} imports {name}"
            assert top != "torch" or part != "launch", f"{path} imports {name}"


def test_private_torch_names_are_in_one_module():
    private = re.compile(r"\b(torch|dist|nn|dcp)(\.\w+)*\._[A-Za-z]")
    assert [path.name for path in SOURCES if private.search(path.read_text())] == [
        "torch_private.py"
    ]


def signature(function):
    shown = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in shown.parameters.values()]
    text = str(shown.replace(parameters=bare, return_annotation=shown.empty))
    return re.sub(r"<Signals\.(\w+): \d+>", r"\1", text)


def public_names():
    handed_out = {"Checkpoints", "Engine", "FakeContext", "Loader", "Preemption"}
    for module in (distctx, distctx.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, type):
                yield name + signature(value)
                continue
            built = "__init__" in vars(value) and name not in handed_out
            yield name + (signature(value) if built else "")
            for member in sorted(vars(value)):
                found = getattr(value, member)
                if member[0] != "_" and not (
                    name == "FakeContext" and hasattr(found, "__wrapped__")
                ):
                    yield f"{name}.{member}" + (signature(found) if callable(found) else "")


def test_the_public_names_and_signatures_are_the_released_ones():
    released = (jobs.ROOT / "tests" / "fixtures" / "public-api.txt").read_text().splitlines()
    assert list(public_names()) == released


def test_the_manual_lists_every_public_name():
    page = (jobs.ROOT / "docs" / "api.md").read_text()
    names = {line.partition("(")[0].rpartition(".")[2] for line in public_names()}
    assert {name for name in names if not re.search(rf"\b{name}\b", page)} <= {"filter"}


def test_a_users_script_passes_mypy_strict():
    pytest.importorskip("mypy")
    script = jobs.ROOT / "tests" / "fixtures" / "typed_script.py"
    output = jobs.command(
        sys.executable, "-m", "mypy", "--follow-imports=silent", script, cwd=jobs.ROOT
    )
    assert "no issues" in output
