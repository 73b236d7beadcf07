import pytest

from tests.gpu import cards


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    return getattr(cards, request.param)()


@pytest.fixture
def pretend_card():
    return cards.pretended()


@pytest.fixture
def real_card():
    return cards.real()
