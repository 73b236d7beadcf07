import pytest
from hypothesis import given
from hypothesis import strategies as st

from distctx import RankFailure
from distctx.health import reports
from distctx.health.reports import RankStatus
from distctx.health.watching import messages
from distctx.health.watching.census import disputed_channel
from distctx.health.watching.network import neighbours


@given(
    program=st.lists(st.sampled_from("abc"), max_size=12), cuts=st.tuples(*[st.integers(0, 12)] * 2)
)
def test_ranks_on_one_path_never_look_like_a_mismatch(program, cuts):
    mine, theirs = ({channel: program[:cut].count(channel) for channel in "abc"} for cut in cuts)
    assert disputed_channel(mine, theirs) is None


def test_being_ahead_and_behind_at_once_is_proof():
    assert disputed_channel({"calls": 3, "syncs": 4}, {"calls": 2, "syncs": 5}) == "calls"
    assert disputed_channel({"calls": 3, "mine": 0}, {"calls": 2, "theirs": 5}) is None


def test_the_report_names_each_side_and_its_line():
    sides = [
        RankStatus(
            0b11111101, "gpu01", "all_reduce(sum) of {loss: float32[]}", "train.py:88 in log"
        ),
        RankStatus(0b10, "gpu03", "barrier()", "train.py:102 in save"),
    ]
    assert str(reports.mismatch("ranks disagree on collective 41", sides)).splitlines()[:3] == [
        "ranks disagree on collective 41",
        "  ranks 0, 2-7    all_reduce(sum) of {loss: float32[]}  train.py:88 in log",
        "  rank 1 (gpu03)  barrier()                             train.py:102 in save",
    ]


@pytest.mark.parametrize("kinds", [2, 1000])
def test_a_report_is_a_screenful_at_a_thousand_ranks(kinds):
    sides = reports.merge_statuses(
        RankStatus(
            1 << rank, "host", f"all_reduce(sum) of float32[{rank % kinds}]" * 9, "a.py:1 in f"
        )
        for rank in range(1000)
    )
    lines = str(reports.different_paths(sides)).splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) < 200
    assert sorted(rank for side in sides for rank in side.ranks) == list(range(1000))


@pytest.mark.parametrize("size", [2, 3, 8, 1000])
def test_each_watchdog_has_a_few_mutual_neighbours(size):
    links = [neighbours(range(size), rank) for rank in range(size)]
    for rank, own in enumerate(links):
        assert 1 <= len(own) <= 5 and all(rank in links[other] for other in own)


@pytest.mark.parametrize(
    "message",
    [
        messages.Heartbeat({"calls": 3}, 2, 0, "train.py:7 in main"),
        messages.CensusAnswers(
            messages.Question("calls", "stall", 3), [RankStatus(1 << 20_000, "h", "barrier()", "")]
        ),
        messages.SilenceWarning(1, 5, "rank 1 has been\nsilent"),
        messages.FailureReport.of(RankFailure("gone", 3, "gpu03", "died")),
        messages.Goodbye(),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_is_one_line_and_comes_back_as_its_own_type(message):
    line = messages.encode(message)
    decoded = messages.decode(line)
    assert line.count(b"\n") == 1 and type(decoded) is type(message) and decoded == message
