"""Jobs on other libraries' models and optimizers, which fork from a server that has them loaded."""

import pytest
import torch

from tests import jobs
from tests.export.models import OFFLINE

needs_recent_torch = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="these libraries need a later torch"
)


def outcomes(main, size, deadline=jobs.DEADLINE):
    return jobs.outcomes_of(main, size, OFFLINE, deadline=deadline, server=jobs.library_server)


def each(main, size, deadline=jobs.DEADLINE):
    """What `main()` returns in each of `size` processes."""
    return jobs.values(outcomes(main, size, deadline))


def run(fn, size=2, **options):
    return each(jobs.in_block(fn, **options), size)
