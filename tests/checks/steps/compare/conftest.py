import pytest

from checks.steps.compare.search import loop


@pytest.fixture
def short_search(monkeypatch):
    """End a search that finds nothing after a number of inputs, which unlike a time does not depend on the machine."""
    monkeypatch.setattr(loop, "MAX_TRIALS_WITHOUT_NEWS", 30)
