"""Delta Lake, Hudi and Iceberg tables are refused."""

import pytest

from podfold.common.errors import RefusedError
from podfold.schema.files import FileInfo
from podfold.storage.fsspec_store import FsspecStore
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry

METADATA_FILE_BY_FORMAT = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-a.metadata.json",
}


@pytest.fixture(params=["", "local://"])
def scheme(request):
    return request.param


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("x")


@pytest.mark.parametrize("table_format", METADATA_FILE_BY_FORMAT)
@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "sales",
        "sales/data",
        "sales/data/day=1/",
        "sales/d*/*/*.parquet",
        "s*/data",
        "**/*.parquet",
        "{sales,x}",
    ],
)
def test_table_is_refused_for_any_matching_input_path(tmp_path, scheme, table_format, pattern):
    create_files(tmp_path / "sales", "data/day=1/a.parquet", METADATA_FILE_BY_FORMAT[table_format])
    with pytest.raises(RefusedError, match=f"/sales is a table in {table_format} format"):
        find_files(StoreRegistry(), [f"{scheme}{tmp_path}/{pattern}"])


@pytest.mark.parametrize(
    ("pattern", "file_count"),
    [("plain", 2), ("p*/*.parquet", 1), ("*/b.parquet", 1), ("delta/a.parquet", 1), ("*/_delta_log", 1)],
)
def test_files_beside_a_table_and_named_files_are_read(tmp_path, scheme, pattern, file_count):
    create_files(
        tmp_path, "delta/a.parquet", "delta/_delta_log/0.json", "plain/b.parquet", "plain/metadata/a.json"
    )
    assert len(find_files(StoreRegistry(), [f"{scheme}{tmp_path}/{pattern}"])) == file_count


def test_metadata_is_not_listed_in_other_buckets(monkeypatch):
    listed_urls = []

    def list_bucket(store, directory):
        listed_urls.append(directory)
        return [FileInfo("memory://data/a.parquet", 1, "")]

    monkeypatch.setattr(FsspecStore, "walk", list_bucket)
    assert len(find_files(StoreRegistry(), ["memory://data/"])) == 1
    assert listed_urls == ["memory://data"]
