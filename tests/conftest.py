import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import hosts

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture
def two_hosts():
    try:
        with hosts.two_hosts() as names:
            yield names
    except hosts.Unavailable as reason:
        pytest.skip(str(reason))
