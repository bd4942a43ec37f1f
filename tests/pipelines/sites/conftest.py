import pytest

from pipelines.evaluation import summary
from support import files


@pytest.fixture(autouse=True)
def plain_summaries(monkeypatch):
    """Each client's intervals would be traced at every site, which takes most of a test."""
    monkeypatch.setattr(summary, "_MAX_DETAILED_CLIENTS", 0)


@pytest.fixture
def two_sites():
    """The rows of two sites that hold one client each."""
    header, *rows = (row[1:] for row in files.clinic_rows(200))
    return {"a": [header, *rows[:120]], "b": [header, *rows[120:]]}
