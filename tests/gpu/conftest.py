import os
import time

import pytest

from tests.gpu import cards, pretend

# A run on a lent card may be cut short, so what says most about the product goes first.
MOST_TELLING = (
    "one_rank_takes_the_card",
    "llama_trains_resumes",
    "a_run_trains_saves",
    "no_wrong_value_is_seen",
    "compiled_layers",
    "two_stuck_groups",
    "hangs_on_every_rank",
    "error_from_nccl",
    "restart",
    "lora",
    "meta_model",
    "afterwards_they_are_plain",
    "never_waits",
    "as_plain_torch_does",
    "every_precision",
)
#: No test starts after so many seconds, if `make test-gpu` has set them.
LAST_START = time.monotonic() + float(os.environ.get("DISTCTX_TEST_GPU_SECONDS", "inf"))


class FailuresAtOnce:
    """Prints each failure as it happens, since the run may not get to its summary."""

    def __init__(self, terminal):
        self._terminal = terminal

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._terminal.write_sep("_", f"FAILED {report.nodeid}")
            self._terminal.write_line(report.longreprtext[-6000:])
            self._terminal.flush()


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if os.environ.get("DISTCTX_TEST_GPU") == "required":
        plugins.register(FailuresAtOnce(plugins.get_plugin("terminalreporter")))


def pytest_runtest_setup(item):
    if time.monotonic() > LAST_START:
        pytest.skip("the time for this run is up; pick the rest with ARGS='-k ...'")


def pytest_collection_modifyitems(items):
    def order(item):
        places = (place for place, part in enumerate(MOST_TELLING) if part in item.name)
        return next(places, len(MOST_TELLING))

    places = [place for place, item in enumerate(items) if item.get_closest_marker("gpu")]
    for place, item in zip(places, sorted((items[p] for p in places), key=order), strict=True):
        items[place] = item


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    return getattr(cards, request.param)()


@pytest.fixture(params=["FirstGroup", "SecondGroup", pytest.param("real", marks=pytest.mark.gpu)])
def any_nccl(request):
    """The pretend card with each of torch's NCCL classes, and the real one."""
    if request.param == "real":
        return cards.real()
    return cards.pretended(getattr(pretend, request.param))


@pytest.fixture(params=["FirstGroup", "SecondGroup"])
def pretend_nccl(request):
    return cards.pretended(getattr(pretend, request.param))


@pytest.fixture
def pretend_card():
    return cards.pretended()


@pytest.fixture
def real_card():
    return cards.real()
