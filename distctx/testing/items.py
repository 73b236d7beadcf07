"""Running the body of one pytest test on every rank, as threads or as processes."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import pytest

from distctx._internal import nested
from distctx.supervision import spawn

if TYPE_CHECKING:
    from distctx.context import DistributedContext

_PLAIN = (PurePath, str, bytes, int, float, type(None))


class _Outcome(Exception):
    """Carries the name and reason of `pytest.skip`, `fail` or `xfail`, which cannot be pickled."""


def _arguments(item: pytest.Function) -> dict[str, Any]:
    names = inspect.signature(item.obj).parameters
    return {name: value for name, value in item.funcargs.items() if name in names}


def _call(
    item: pytest.Function,
    ctx: DistributedContext,
    arguments: Mapping[str, Any],
    mocks: Sequence[Any] = (),
) -> None:
    __tracebackhide__ = True
    item.obj(*mocks, **{k: ctx if k == "dist_ctx" else value for k, value in arguments.items()})
    failure = ctx._session.state.failure if ctx._session else None
    if failure and failure.error and failure.delivered:
        # The test caught the job's failure on purpose, so the exit must not raise it again.
        with contextlib.suppress(Exception):
            ctx.close()


@contextlib.contextmanager
def _patched_once(test: Any) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Apply a test's `@mock.patch` decorators for all ranks. Yields the mocks that they pass.

    If each rank applied them, they would be undone out of order and stay in place after the test.
    """
    from unittest import mock

    patches, mocks, named = getattr(test, "patchings", []), [], {}
    with contextlib.ExitStack() as stack:
        for patch in patches:
            made = stack.enter_context(patch)
            if patch.attribute_name is not None:  # patch.multiple
                named.update(made)
            elif patch.new is mock.DEFAULT:
                mocks.append(made)
        stack.callback(patches.extend, list(patches))
        patches.clear()
        yield mocks, named


def run_in_threads(item: pytest.Function, world_size: int, nodes: int, backend: Any) -> None:
    """Run the test's body under `simulate`."""
    __tracebackhide__ = True
    from distctx.testing.simulation import simulate

    try:
        with _patched_once(item.obj) as (mocks, named):
            arguments = {**_arguments(item), **named}
            simulate(
                lambda ctx: _call(item, ctx, arguments, mocks),
                world_size,
                nodes=nodes,
                backend=backend,
            )
    except BaseException as error:
        item.add_report_section("call", "distctx", "\n".join(getattr(error, "__notes__", ())))
        raise


def run_in_processes(
    item: pytest.Function, world_size: int, nodes: int, backend: Any, device: Any
) -> None:
    """Start a process for each rank, which runs pytest on this one test.

    Each rank therefore has its own fixtures, and pytest's rewritten asserts. Fixtures that are
    plain data, such as `tmp_path`, take this process's value on every rank.
    """
    __tracebackhide__ = True
    config = item.config
    shared = {
        name: value
        for name, value in _arguments(item).items()
        if all(isinstance(leaf, _PLAIN) for _, leaf in nested.leaves(value))
    }
    options = [str(item.path), f"--rootdir={config.rootpath}", "-o", "addopts=", "-s"]
    options += ["-p", "no:cacheprovider", "-p", "no:terminal", "-p", "no:faulthandler"]
    options += [f"--import-mode={config.getoption('importmode')}"]
    options += [word for name in config.getoption("plugins") for word in ("-p", name)]
    options += ["-c", str(config.inipath)] if config.inipath else []
    try:
        spawn.spawn_on_nodes(
            _run_pytest,
            world_size,
            nodes,
            (options, _name(item), shared),
            auto_options={
                "backend": backend,
                "device": default_device(world_size) if device is None else device,
            },
        )
    except _Outcome as outcome:
        kind, _, reason = str(outcome).partition(" ")
    else:
        return
    getattr(pytest, kind)(reason)


def default_device(world_size: int) -> str | None:
    """Use GPUs only if there is one for each rank, so that a test runs on any machine."""
    from distctx._internal import accelerator

    kind = accelerator.present()
    return None if kind and accelerator.count(kind) >= world_size else "cpu"


def _name(item: pytest.Item) -> list[str]:
    return [node.name for node in item.listchain() if isinstance(node, (pytest.Class, pytest.Item))]


class _Child:
    """The plugin inside a rank's own pytest run."""

    def __init__(self, ctx: DistributedContext, name: list[str], shared: Mapping[str, Any]) -> None:
        self._ctx, self._name, self._shared = ctx, name, shared
        self.error: BaseException | None = _Outcome(
            f"fail rank {ctx.rank} did not find {'::'.join(name)}. With processes=True, a test's "
            "id must be the same in every process."
        )

    def pytest_configure(self, config: pytest.Config) -> None:
        """Let the main plugin find this one."""
        config.stash[CHILD] = self

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Keep only the one test."""
        items[:] = [item for item in items if _name(item) == self._name][:1]

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Keep a fixture's error, since the body then never runs."""
        if call.excinfo and call.when == "setup":
            self.error = call.excinfo.value

    def run(self, item: pytest.Function) -> None:
        """Run the body as this rank, and keep its error for the parent."""
        try:
            self.error = None
            _call(item, self._ctx, {**_arguments(item), **self._shared})
        except BaseException as error:
            self.error = error


CHILD = pytest.StashKey[_Child]()


def _run_pytest(
    ctx: DistributedContext, options: list[str], name: list[str], shared: Mapping[str, Any]
) -> None:
    os.environ.pop("PYTEST_ADDOPTS", None)
    child = _Child(ctx, name, shared)
    pytest.main(options, plugins=[child])
    for kind in ("skip", "xfail", "fail"):
        if isinstance(child.error, getattr(pytest, kind).Exception):
            where = f" (on rank {ctx.rank})" if kind == "fail" else ""
            raise _Outcome(f"{kind} {child.error}{where}")
    if child.error:
        raise child.error
