"""A reader's memory usage is bounded, at any ratio of decoded size to file size."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from podfold.common.errors import JobError
from podfold.common.limits import MIB
from podfold.formats.base import ReadOptions
from podfold.formats.registry import read_split
from podfold.schema.files import FileSplit
from podfold.schema.spec import InputSpec
from podfold.storage.fsspec_store import FsspecStore
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from tests.formats.read_helpers import read_items, write_file

MAX_BATCH_BYTES = 48 * MIB


def iterate_records(url, input_format):
    (file,) = find_files(StoreRegistry(), [url])
    return read_split(
        StoreRegistry(),
        [FileSplit(file, input_format, 0, file.size)],
        InputSpec(["x"]),
        ReadOptions(use_batches=True),
    )


def count_rows_within_limit(url, input_format):
    row_count = 0
    for records in iterate_records(url, input_format):
        assert records.to_batch().nbytes <= MAX_BATCH_BYTES
        assert len(records) == records.to_batch().num_rows
        row_count += len(records)
    return row_count


def repeat_long_value(short_row_count, long_row_count, value_type="string"):
    indexes = np.repeat(np.int32([0, 1]), [short_row_count, long_row_count])
    return pa.DictionaryArray.from_arrays(indexes, pa.array(["a", "x" * 4 * MIB]).cast(value_type))


def write_json_lines(directory, records):
    return write_file(directory, "a.jsonl", "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize(
    "build_column",
    [
        lambda: repeat_long_value(0, 100),
        lambda: repeat_long_value(5000, 100, "binary"),
        lambda: pa.StructArray.from_arrays([repeat_long_value(0, 100)], ["s"]),
        lambda: pa.ListArray.from_arrays([0, *range(101)], repeat_long_value(0, 100)),
        lambda: pa.MapArray.from_arrays(range(101), ["k"] * 100, repeat_long_value(0, 100)),
        lambda: pa.ListArray.from_arrays(range(0, 10_000_001, 100_000), np.zeros(10_000_000, np.int64)),
    ],
    ids=["string", "binary after short rows", "struct", "list", "map", "run-length encoded list"],
)
def test_batches_are_bounded_for_parquet_rows_that_share_a_long_value(tmp_path, build_column):
    column = build_column()
    pq.write_table(
        pa.table({"c": column}), tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=8 * MIB
    )
    assert count_rows_within_limit(tmp_path / "a.parquet", "parquet") == len(column)


def test_a_dictionary_array_is_bounded_by_its_decoded_size(tmp_path):
    pq.write_table(pa.table({"c": repeat_long_value(0, 100)}), tmp_path / "a.parquet")
    assert max(map(len, iterate_records(tmp_path / "a.parquet", "parquet"))) * 4 * MIB <= MAX_BATCH_BYTES


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY"])
def test_batches_are_bounded_for_long_values_after_short_values(tmp_path, encoding):
    table = pa.table({"c": ["a"] * 100_000 + ["x" * MIB] * 100})
    options = {
        "use_dictionary": False,
        "column_encoding": encoding,
        "compression": "zstd",
        "write_batch_size": 8,
    }
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert count_rows_within_limit(tmp_path / "a.parquet", "parquet") == len(table)


def test_short_strings_are_read_in_large_batches(tmp_path):
    pq.write_table(pa.table({"c": [f"text {n}" for n in range(50_000)]}), tmp_path / "a.parquet")
    assert len(read_items(tmp_path / "a.parquet")) <= 8


@pytest.mark.parametrize(
    "build_record",
    [
        lambda n: {f"field {n}": n},
        lambda n: {"outer": {f"field {n}": n}},
        lambda n: {"list": [{f"field {n}": n}]},
        lambda n: {f"field {n}": 1e300},
        lambda n: {f"field {n}": "2027-01-05"},
        lambda n: {f"field {n if n > 1000 else 0}": n},
    ],
    ids=["flat", "nested", "in a list", "parsed in Python", "dates", "after uniform lines"],
)
def test_batches_are_bounded_for_json_lines_with_distinct_field_names(tmp_path, build_record):
    path = write_json_lines(tmp_path, map(build_record, range(8000)))
    assert count_rows_within_limit(path, "jsonl") == 8000


def test_fragments_of_a_json_block_form_one_batch(tmp_path):
    records = [{"n": 1, "o": {"a": None}}] * 5000 + [
        {"n": 1.5, "o": {"a": "2027-01-05", "b": [1]}, "late": True}
    ]
    (item,) = read_items(write_json_lines(tmp_path, records), use_batches=True)
    assert item.to_batch().equals(pa.RecordBatch.from_struct_array(pa.array(records)))


def test_one_record_with_quadratic_columns_is_rejected(tmp_path):
    assert count_rows_within_limit(write_json_lines(tmp_path, [{"l": [{"a": 1}] * 10_000}]), "jsonl") == 1
    with pytest.raises(JobError, match=r"distinct field names.*Use a mapper"):
        read_items(
            write_json_lines(tmp_path, [{"l": [{f"f{n}": 1} for n in range(10_000)]}]), use_batches=True
        )


def test_a_remote_row_group_is_fetched_once(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    table = pa.table({"n": range(300_000), "c": [f"text number {n}" for n in range(300_000)]})
    pq.write_table(table, path, row_group_size=100_000, compression="none")
    fetch, fetched_sizes = FsspecStore._fetch_range, []

    def record_fetch(store, file, start, end):
        fetched_sizes.append(end - start)
        return fetch(store, file, start, end)

    monkeypatch.setattr(FsspecStore, "_fetch_range", record_fetch)
    batches = [records.to_batch() for records in iterate_records(f"local://{path}", "parquet")]
    assert pa.Table.from_batches(batches).equals(table)
    assert sum(fetched_sizes) < 1.1 * path.stat().st_size


def test_json_blocks_with_rare_fields_are_not_parsed_twice(tmp_path, monkeypatch):
    records = [{"text": "x" * 100} | ({"rare": n} if n % 3000 == 2999 else {}) for n in range(60_000)]
    path = write_json_lines(tmp_path, records)
    read_json, parsed_sizes = pyarrow.json.read_json, []

    def record_size(source, **options):
        parsed_sizes.append(source.size())
        return read_json(source, **options)

    monkeypatch.setattr(pyarrow.json, "read_json", record_size)
    batches = [records.to_batch() for records in iterate_records(path, "jsonl")]
    rare_values = [row["rare"] for batch in batches for row in batch.to_pylist() if row.get("rare")]
    assert rare_values == list(range(2999, 60_000, 3000))
    assert sum(parsed_sizes) < 1.5 * Path(path).stat().st_size
