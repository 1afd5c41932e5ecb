import pytest

from tests.decoding import support


@pytest.fixture
def everything_pays(monkeypatch):
    support.everything_pays(monkeypatch.setattr)
