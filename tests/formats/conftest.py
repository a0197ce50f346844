import pytest

from podfold.formats import streams
from podfold.formats.csv import reader as csv_reader
from podfold.formats.csv import scanner as csv_scanner


@pytest.fixture
def set_chunk_size(monkeypatch):
    """Return a function that sets the size of all reads, so that small files cross chunk boundaries."""

    def set_size(size):
        for module in (streams, csv_scanner):
            monkeypatch.setattr(module, "CHUNK_BYTES", size)
            monkeypatch.setattr(module, "MARGIN_BYTES", size)

    return set_size


@pytest.fixture(params=["arrow", "csv module"])
def csv_parser(request, monkeypatch):
    """Run the test once with each CSV parser."""
    if request.param == "arrow":
        monkeypatch.setattr(csv_reader, "_MIN_ARROW_BYTES", 1)
