"""`name=value/` directories as columns."""

import json

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podfold.formats.base import ReadOptions
from podfold.formats.registry import read_split
from podfold.formats.split_planning import plan_splits
from podfold.schema.files import FileInfo
from podfold.schema.spec import InputSpec
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from tests.formats.read_helpers import read_items, read_values


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(row) + "\n" for row in [rows[0], *map(dict.values, rows)]))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_batch_rows(path):
    return [row for records in read_items(path, use_batches=True) for row in records.to_batch().to_pylist()]


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("row_count", [1, 5000])
def test_directories_become_string_columns(tmp_path, extension, row_count):
    directory = tmp_path / "day=01/x/city=S%C3%A3o%2FPaulo/tier=__HIVE_DEFAULT_PARTITION__/own=path"
    write_rows(directory / f"a=b.{extension}", [{"own": "file"}] * row_count)
    expected = [{"own": "file", "day": "01", "city": "São/Paulo", "tier": None}] * row_count
    assert read_values(tmp_path) == read_batch_rows(tmp_path) == expected

    (split,) = plan_splits(find_files(StoreRegistry(), [tmp_path]), InputSpec(["x"]), 1)
    projected = read_split(
        StoreRegistry(), split.file_splits, InputSpec(["x"]), ReadOptions(fields=frozenset({"day"}))
    )
    rows = [row for records in projected for row in records.values()]
    assert [(row["day"], "city" in row) for row in rows] == [("01", False)] * row_count


@pytest.mark.parametrize(
    ("pattern", "columns"),
    [
        ("", {"year": "2027", "day": "1"}),
        ("year=2027", {"day": "1"}),
        ("year=*/*/*.csv", {"year": "2027", "day": "1"}),
        ("year=2027/day={1,2}", {"day": "1"}),
        ("year=2027/day=1/a.csv", {}),
    ],
)
def test_only_directories_below_the_path_or_in_its_glob_become_columns(tmp_path, pattern, columns):
    write_rows(tmp_path / "run=7/year=2027/day=1/a.csv", [{"n": "1"}])
    assert read_values(tmp_path / "run=7" / pattern) == [{"n": "1"} | columns]


@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_a_json_field_overrides_the_partition_column(tmp_path, repeat_count):
    write_rows(tmp_path / "day=1/a.jsonl", [{"day": "own"}, {"day": None}, {}] * repeat_count)
    expected = [{"day": "own"}, {"day": None}, {"day": "1"}] * repeat_count
    assert read_values(tmp_path) == read_batch_rows(tmp_path) == expected


def test_a_file_that_two_paths_list_is_planned_once(tmp_path):
    write_rows(tmp_path / "day=1/a.csv", [{"n": "1"}])
    files = find_files(StoreRegistry(), [tmp_path]) + find_files(StoreRegistry(), [tmp_path / "day=1"])
    assert [len(split.file_splits) for split in plan_splits(files, InputSpec(["x"]), 1)] == [1]


def test_a_remote_file_has_partition_columns(tmp_path):
    write_rows(tmp_path / "day=1/a.csv", [{"n": "1"}])
    assert read_values(f"local://{tmp_path}") == [{"n": "1", "day": "1"}]


def test_a_stored_file_without_partition_columns_decodes():
    assert msgspec.json.decode(b'["/a",1,"v"]', type=FileInfo) == FileInfo("/a", 1, "v", ())
