"""Enough of the matrix to meet each value. `make stress` runs every pair."""

import itertools

import pytest

from tests import jobs, libraries
from tests.libraries import matrix

pytestmark = libraries.needs_recent_torch


@pytest.mark.parametrize("case", matrix.cases(1), ids=str)
def test_a_case_trains_resumes_and_exports_or_is_refused_at_once(case, tmp_path):
    matrix.check(case, tmp_path)


def test_the_whole_matrix_has_every_pair_and_refuses_nothing_under_ddp():
    def pairs(cases):
        return set().union(*(matrix.combinations_in(case, 2) for case in cases))

    assert pairs(matrix.cases(2)) == pairs(itertools.product(*matrix.AXES))
    assert "DDP" not in {backend for _, backend in matrix.REFUSALS}


def test_the_manuals_table_has_these_outcomes():
    assert matrix.table() in (jobs.ROOT / "docs" / "libraries.md").read_text()
