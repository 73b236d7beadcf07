"""A quick run of the random programs with stages and experts. `make stress` runs more."""

import pytest

from tests.training import layouts
from tests.training.layouts import programs

pytestmark = layouts.needs_recent_torch


@pytest.mark.parametrize("backend", ["torch", "fsdp"])
def test_a_program_gives_the_weights_of_one_process(backend, tmp_path):
    seeds = range(12)
    updates = layouts.run(lambda ctx: programs.run(ctx, seeds, tmp_path), 4, backend=backend)
    assert min(updates) > len(seeds)
