"""Writes docs/api.md from the docstrings: `make docs`."""

import inspect
import re

import distctx
import distctx.testing
from tests.jobs import ROOT

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API

`make docs` writes this page from the docstrings. Each entry has the first paragraph of its
docstring; `help(...)` or your editor has the rest, with every argument. A *collective* is a call
that all ranks must make, in the same order.

The variables are `DISTCTX_BACKEND`, `DISTCTX_LAUNCHER`, `DISTCTX_LOG_DIR` and
`DISTCTX_TIMEOUT_<FIELD>`. The logger is `distctx`. `distctx --help` lists the commands.
"""
#: Classes whose objects the library hands out, by the name that the manual gives such an object.
HANDED_OUT = {
    "DistributedContext": "ctx",
    "Engine": "engine",
    "Loader": "loader",
    "Checkpoints": "checkpoints",
    "Preemption": "preemption",
    "FakeContext": "fake",
}


def summary(value):
    return " ".join(inspect.getdoc(value).split("\n\n")[0].split())


def arguments(function):
    shown = inspect.signature(function)
    kept = (each for each in shown.parameters.values() if each.name != "self")
    bare = [each.replace(annotation=each.empty) for each in kept]
    text = str(shown.replace(parameters=bare, return_annotation=shown.empty))
    text = re.sub(r"<Signals\.(\w+): \d+>|<class '(\w+)'>", r"\1\2", text)
    return re.sub(r"<[^<>]*>", "...", text)


def row(name, text):
    return f"| `{name}` | {text} |".replace("\n", " ")


def table(rows):
    return "\n".join(["| Name | What it is |", "| --- | --- |", *rows])


def members(cls):
    """Rows for its methods and properties, and the names of its plain fields."""
    rows, fields = [], []
    for name, member in vars(cls).items():
        value = getattr(cls, name, None)
        is_inherited = cls.__name__ == "FakeContext" and hasattr(cls.__base__, name)
        if name.startswith("_") or is_inherited:
            continue
        owner = cls.__name__ if inspect.ismethod(value) else HANDED_OUT.get(cls.__name__, "")
        if isinstance(member, property):
            rows.append(row(f"{owner}.{name}", summary(member)))
        elif inspect.isroutine(value):
            rows.append(row(f"{owner}.{name}{arguments(value)}", summary(value)))
        else:
            fields.append(name)
    return rows, fields


def section(cls):
    rows, fields = members(cls)
    is_built = cls.__name__ not in HANDED_OUT.keys() - {"DistributedContext"}
    made = f"`{cls.__name__}{arguments(cls)}`" if is_built and "__init__" in vars(cls) else ""
    parts = [f"## {cls.__name__}", made, summary(cls)]
    if fields := [name for name in fields if not re.search(rf"\b{name}\b", made)]:
        parts.append("Attributes: " + ", ".join(f"`{name}`" for name in fields) + ".")
    return "\n\n".join(filter(None, [*parts, rows and table(rows)]))


def text():
    functions, errors, classes = [], [], []
    for module in (distctx, distctx.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, type):
                functions.append(row(f"{module.__name__}.{name}{arguments(value)}", summary(value)))
            elif issubclass(value, BaseException):
                errors.append(row(name, summary(value)))
            else:
                classes.append(value)
    order = [*HANDED_OUT, *(cls.__name__ for cls in classes)]
    classes.sort(key=lambda cls: order.index(cls.__name__))
    parts = [INTRODUCTION.strip(), "## Functions", table(functions), *map(section, classes)]
    return "\n\n".join([*parts, "## Errors and warnings", table(errors)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
