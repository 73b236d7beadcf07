import pytest

from tests.libraries import matrix


@pytest.mark.parametrize("case", matrix.cases(2), ids=str)
def test_a_case_trains_resumes_and_exports_or_is_refused_at_once(case, tmp_path):
    matrix.check(case, tmp_path)
