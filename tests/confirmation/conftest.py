import pytest

from sweeper.running import confirm


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Sweeps in memory need no report.html, which takes a while to write."""
    monkeypatch.setattr(confirm, "write_report", lambda study: None)
