"""The direction of imports, and the public names."""

import ast
import graphlib
import inspect
import re
import sys
from pathlib import Path

import pytest

import distctx
from tests import api_page, jobs

PACKAGE = Path(distctx.__file__).parent
# Highest first.
LAYERS = [
    {"__init__", "__main__", "examples", "cli", "testing"},
    {"check"},
    {"supervision"},
    {"context", "guards"},
    {"runtime"},
    {"backends"},
    {"export"},
    {"checkpoint"},
    {"training"},
    {"data"},
    {"collectives"},
    {"transport"},
    {"health"},
    {"rendezvous"},
    {"launch"},
    {"_adapters"},
    {"_internal"},
    {"errors", "timeouts"},
]
SOURCES = sorted(PACKAGE.rglob("*.py"))


# They are given the public context by contract, so they may name its type.
MAY_NAME_THE_CONTEXT = {
    "backends.base",
    "backends.deepspeed.backend",
    "backends.fsdp.backend",
    "training.layout",
    "training.strategy",
}


def name_of(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in SOURCES}


def depth(module):
    (index,) = (i for i, layer in enumerate(LAYERS) if module.partition(".")[0] in layer)
    return index


def imported(path):
    """Every dotted name that a file imports: at its top, in a function, or for annotations."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def modules_imported_by(module):
    found = set()
    for name in imported(MODULES[module]):
        top, *parts = name.split(".")
        if top == "distctx":
            prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            found.add(next((each for each in prefixes if each in MODULES), "__init__"))
    return found - ({"context"} if module in MAY_NAME_THE_CONTEXT else set())


def test_imports_point_down():
    for module in MODULES:
        for other in modules_imported_by(module):
            assert depth(other) >= depth(module), f"{module} imports {other}"


def test_no_backend_reaches_into_another():
    """The engine and checkpoints import no backend at all, since `backends` is above them."""
    folder = re.compile(r"backends\.(ddp|fsdp|deepspeed)")
    for module in filter(folder.match, MODULES):
        for other in filter(folder.match, modules_imported_by(module)):
            is_own = folder.match(other)[0] == folder.match(module)[0]
            assert is_own or other.endswith(".backend"), f"{module} imports {other}"


def test_there_is_no_import_cycle_even_for_annotations():
    graph = {module: modules_imported_by(module) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("errors") < order.index("context") < order.index("testing.fake")


def test_resolvers_do_not_import_torch():
    for module, path in MODULES.items():
        if module.startswith("launch"):
            assert not any(name.startswith("torch") for name in imported(path)), module


def test_the_tests_mirror_the_package():
    folders = {path.parent.name.strip("_") for path in PACKAGE.glob("*/__init__.py")}
    assert folders <= {path.name for path in (jobs.ROOT / "tests").iterdir()}


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(folder, other):
    for path in (jobs.ROOT / folder).rglob("*.py"):
        assert not any(name.startswith(other) for name in imported(path)), path


def test_the_version_is_the_changelogs_newest_and_the_command_prints_it():
    newest = re.search(r"^## (.*)", (jobs.ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert newest in (distctx.__version__, "Unreleased")
    printed = jobs.command(sys.executable, "-m", "distctx", "--version")
    assert printed == f"distctx {distctx.__version__}\n"


def test_private_torch_names_are_kept_apart():
    private = re.compile(r"\b(torch|dist|nn|dcp)(\.\w+)*\._[A-Za-z]")
    users = [path for path in SOURCES if private.search(path.read_text())]
    assert users and all("adapter" in path.parent.name + path.stem for path in users), users


def public_names():
    for module in (distctx, distctx.testing):
        for name in module.__all__:
            yield name
            value = getattr(module, name)
            for member in vars(value) if isinstance(value, type) else ():
                is_mirrored = hasattr(getattr(value, member, None), "__wrapped__")
                if member[0] != "_" and not (name == "FakeContext" and is_mirrored):
                    yield member


def public_functions():
    for module in (distctx, distctx.testing):
        for value in (getattr(module, name) for name in module.__all__):
            members = vars(value).items() if isinstance(value, type) else [("", value)]
            for name, member in members:
                function = getattr(member, "__func__", member)
                if inspect.isfunction(function) and name[:1] != "_":
                    yield function


def test_every_public_argument_is_explained():
    for function in public_functions():
        text = inspect.getdoc(function)
        if not re.search(r"See `\w+\.\w+`", text):
            for name in inspect.signature(function).parameters.keys() - {"self", "cls"}:
                assert re.search(rf"^ +\*{{0,2}}{name}: ", text, re.MULTILINE), (function, name)


def test_the_api_page_is_current_and_lists_every_public_name():
    page = api_page.PAGE.read_text()
    assert page == api_page.text(), "run `make docs`"
    names = set(public_names())
    assert {name for name in names if not re.search(rf"\b{name}\b", page)} == set()


def test_a_users_script_passes_mypy_strict():
    pytest.importorskip("mypy")
    script = jobs.ROOT / "tests" / "fixtures" / "typed_script.py"
    output = jobs.command(
        sys.executable, "-m", "mypy", "--follow-imports=silent", script, cwd=jobs.ROOT
    )
    assert "no issues" in output
