import pytest

from tests.check import manual_scripts, scripts
from tests.check.test_scripts import assert_verdict

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("name", [*scripts.WRONG, *scripts.RIGHT])
def test_each_mistake_is_reported_with_its_cause_and_no_right_script_is(name, tmp_path):
    assert_verdict(name, tmp_path)


@pytest.mark.parametrize("on_a_card", [False, True])
@pytest.mark.parametrize("script", [*manual_scripts.BLOCKS, *manual_scripts.EXAMPLES], ids=str)
def test_no_script_of_the_manual_raises_an_alarm(script, on_a_card, tmp_path):
    manual_scripts.assert_no_alarm(script, tmp_path, on_a_card)
