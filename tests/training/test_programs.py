"""A quick run of the random training programs. `make stress` runs 2,000."""

import pytest

from tests import jobs, manual, training
from tests.training import outcomes, programs

#: Programs that have found a fault under some strategy.
ONCE_WRONG = (202, 267, 381, 413, 749, 1517, 1795)


@pytest.mark.parametrize("kind", [*training.KINDS, "flat"])
def test_a_program_gives_the_weights_of_one_process_or_is_refused_in_time(kind, tmp_path):
    seeds = [*range(15), *ONCE_WRONG]
    outcomes.assert_as_pinned(kind, outcomes.run(kind, seeds, tmp_path, 2 * jobs.DEADLINE))


def test_the_manual_lists_every_refusal():
    page = next(page for page in manual.PAGES if page.name == "training.md").read_text()
    assert [words for words, _ in programs.REFUSALS.values() if words not in page] == []
