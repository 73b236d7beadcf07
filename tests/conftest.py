import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from distctx.runtime import open_contexts
from tests import hosts, jobs

collect_ignore = ["stress"]  # unless it is named, as by `make stress`

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)

# A shell ignores SIGINT in what it starts in the background, and our programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run on the CPU whatever the machine has. Those marked `gpu` give their ranks a card back.
os.environ.setdefault("DISTCTX_TEST_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["ONEAPI_DEVICE_SELECTOR"] = "*:cpu"

_paths = (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


def pytest_collection_finish():
    """Freeze the imports for the last time. See `startup/sitecustomize.py`."""
    getattr(sys.modules.get("sitecustomize"), "stop", bool)()
    gc.freeze()


@pytest.fixture
def two_hosts():
    try:
        with hosts.two_hosts() as names:
            yield names
    except hosts.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def with_libraries(monkeypatch):
    """Fork this test's ranks from a process that has imported transformers, s3fs and the like."""
    monkeypatch.setattr(jobs, "default_server", jobs.library_server)


@pytest.fixture(autouse=True)
def _forget_fakes():
    """A guard heeds any fake that is alive, and a failed test's traceback keeps its own so."""
    yield
    open_contexts._unentered.clear()
