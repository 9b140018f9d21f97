import pytest

from epp.datalayer.scraping import polling
from tests.harness.sites import site  # noqa: F401


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(polling, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(polling, "RETRY_SECONDS", 0.05)
