import secrets

import pytest

from tests import jobs, s3
from tests.checkpoint import histories, kills

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def server():
    with s3.server() as running:
        yield running


def test_kills_lose_nothing_on_a_disk():
    counts = kills.killing(None, 100)
    assert counts["lost"] == 0 and counts["left an unfinished folder"] > 0


def test_a_save_in_a_signal_handler_never_commits_a_torn_update(tmp_path):
    counts = kills.signalling(tmp_path, 200)
    assert counts["torn"] == 0 and counts["saved"] > 10 and counts["refused"] > 10, counts


def test_kills_during_a_second_export_leave_one_that_loads(tmp_path):
    counts = kills.killing_exports(tmp_path, 100)
    assert counts["old"] > 0 and counts["new"] > 0, counts


def test_kills_lose_nothing_on_s3(server):
    counts = kills.killing(server, 100)
    assert counts["lost"] == 0 and counts["left an unfinished folder"] > 0


def test_outages_of_s3_lose_nothing(server):
    assert kills.outages(server, 20)["lost"] == 0


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_histories_lose_nothing_on_a_disk(first, tmp_path):
    played = [histories.play(tmp_path / str(seed), seed) for seed in range(first, first + 250)]
    for event in ("kill", "vanished", "diverged"):
        assert any(counts[event] for counts in played)


def test_histories_lose_nothing_on_s3(server):
    bucket = server.make_bucket(f"histories-{secrets.token_hex(4)}")

    def main():
        return sum(histories.play(f"{bucket}/{seed}", seed)["kill"] for seed in range(1970, 2000))

    assert jobs.values(jobs.outcomes_of(main, [{}], server.environment, deadline=3000))[0] > 0
