import functools

import pytest

from tests import jobs, training
from tests.adapters.test_tracing import profiled
from tests.data import cases
from tests.training import outcomes
from tests.training.layouts import programs as layout_programs

COUNT, EACH_TEST = 2000, 250
pytestmark = pytest.mark.timeout(3600)
each_part = pytest.mark.parametrize("first", range(0, COUNT, EACH_TEST))


@pytest.mark.parametrize("kind", [*training.KINDS, "flat"])
@each_part
def test_programs_give_the_weights_of_one_process_or_are_refused_in_time(kind, first, tmp_path):
    seeds = range(first, first + EACH_TEST)
    outcomes.assert_as_pinned(kind, outcomes.run(kind, seeds, tmp_path, deadline=3000))


@pytest.mark.parametrize("backend", ["torch", *training.FSDP])
@pytest.mark.parametrize("first", range(0, 300, 100))
def test_programs_with_stages_and_experts_give_the_weights_of_one_process(backend, first, tmp_path):
    def rank(ctx):
        return layout_programs.run(ctx, range(first, first + 100), tmp_path)

    main = jobs.in_block(rank, backend=backend)
    assert min(jobs.values(jobs.outcomes_of(main, 4, deadline=3000))) > 100


@each_part
def test_pipelines_give_each_sample_once_and_resume_exactly(first):
    assert set(cases.outcomes(range(first, first + EACH_TEST), deadline=3000)) == {"equal"}


@pytest.mark.parametrize("kind", ["ddp", 3, *training.FSDP])
def test_fifty_jobs_that_were_profiled_exit_cleanly(kind, tmp_path):
    for number in range(50):
        rank = functools.partial(profiled, folder=tmp_path / str(number))
        assert "distctx::update" in jobs.run(rank, 2, backend=training.backend(kind))[0]
