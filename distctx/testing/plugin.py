"""The pytest plugin: `@pytest.mark.ranks` and `dist_ctx`. Loading it does not load torch."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple, NoReturn

import pytest

from distctx.errors import UsageError
from distctx.testing import items

_FIXTURE = "dist_ctx"


class _Setting(NamedTuple):
    """One way to run a test, from the arguments of its marker."""

    world_size: int = 1
    nodes: int = 1
    processes: bool = False
    backend: Any = None
    device: Any = None

    @property
    def id(self) -> str:
        """What pytest shows in brackets after the test's name."""
        name = getattr(self.backend, "name", self.backend)
        return f"ranks={self.world_size}" + ("" if name is None else f"-{name}")


class _Placeholder:
    """What other fixtures get for `dist_ctx`. They are made once, before any rank exists."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(
            f"dist_ctx.{name} was used through a fixture, which all ranks share. Have the fixture "
            "return a function, and call that with dist_ctx in the test's body."
        )


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, nodes=1, processes=False, backend=None, device=None): run the test's "
        "body once on each rank, for each world size and each backend in a list",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make one test for each world size and backend."""
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    sizes_fit = marker.args and all(type(size) is int and size > 0 for size in marker.args)
    if not sizes_fit or marker.kwargs.keys() - set(_Setting._fields[1:]):
        pytest.fail(
            f"{metafunc.definition.name}: ranks got {marker.args} and {marker.kwargs}. Write, for "
            "example, @pytest.mark.ranks(1, 2, 4, nodes=1, processes=False, backend='torch').",
            pytrace=False,
        )
    if _FIXTURE not in metafunc.fixturenames:
        metafunc.fixturenames.append(_FIXTURE)
    backend = marker.kwargs.get("backend")
    settings = [
        _Setting(size, **{**marker.kwargs, "backend": each})
        for size in marker.args
        for each in (backend if isinstance(backend, (list, tuple)) else [backend])
    ]
    ids = [setting.id for setting in settings]
    metafunc.parametrize(_FIXTURE, settings, ids=ids, indirect=True)


@pytest.fixture
def dist_ctx() -> Any:
    """The running rank's `DistributedContext`, for use in the body of the test.

    Without `@pytest.mark.ranks`, the test runs on one rank.
    """
    return _Placeholder()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a test that has the marker or the fixture on its ranks, in place of pytest's own call."""
    __tracebackhide__ = True
    setting = getattr(getattr(pyfuncitem, "callspec", None), "params", {}).get(_FIXTURE)
    if not isinstance(setting, _Setting):
        setting = (
            _Setting() if isinstance(pyfuncitem.funcargs.get(_FIXTURE), _Placeholder) else None
        )
    if setting is None:
        return None
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        pytest.fail("an async test cannot run on ranks. Call asyncio.run in it.", pytrace=False)
    world_size, nodes, processes, backend, device = setting
    if child := pyfuncitem.config.stash.get(items.CHILD, None):
        child.run(pyfuncitem)
    elif processes:
        items.run_in_processes(pyfuncitem, world_size, nodes, backend, device)
    elif device is not None and str(device) != "cpu":
        pytest.fail(f"ranks(device={device!r}) needs processes=True.", pytrace=False)
    else:
        items.run_in_threads(pyfuncitem, world_size, nodes, backend)
    return True
