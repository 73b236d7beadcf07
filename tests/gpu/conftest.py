import pytest

from tests.gpu import cards, pretend

# A run on a lent card may be cut short, so what says most about the product goes first.
MOST_TELLING = (
    "one_rank_takes_the_card",
    "engines_agree_with_one_process",
    "no_wrong_value_is_seen",
    "two_stuck_groups",
    "hangs_on_every_rank",
    "error_from_nccl",
    "restart",
    "offloaded",
    "resumed_run",
    "never_waits",
)


def pytest_collection_modifyitems(items):
    def order(item):
        places = (place for place, part in enumerate(MOST_TELLING) if part in item.name)
        return next(places, len(MOST_TELLING))

    places = [place for place, item in enumerate(items) if item.get_closest_marker("gpu")]
    for place, item in zip(places, sorted((items[p] for p in places), key=order), strict=True):
        items[place] = item


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    return getattr(cards, request.param)()


@pytest.fixture(params=["FirstGroup", "SecondGroup", pytest.param("real", marks=pytest.mark.gpu)])
def any_nccl(request):
    """The pretend card with each of torch's NCCL classes, and the real one."""
    if request.param == "real":
        return cards.real()
    return cards.pretended(getattr(pretend, request.param))


@pytest.fixture(params=["FirstGroup", "SecondGroup"])
def pretend_nccl(request):
    return cards.pretended(getattr(pretend, request.param))


@pytest.fixture
def pretend_card():
    return cards.pretended()


@pytest.fixture
def real_card():
    return cards.real()
