import gc

import pytest

from tests.decoding import support


@pytest.fixture
def no_garbage():
    """An earlier test's unclosed file would warn as it is collected, and so keep a call out of the cache."""
    gc.collect()


@pytest.fixture
def everything_pays(monkeypatch):
    support.everything_pays(monkeypatch.setattr)
