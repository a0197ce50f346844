import gzip
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podfold.columnar.conversion import convert_to_pylist, iterate_rows
from podfold.common.errors import JobError
from podfold.formats.parquet import reader as parquet_reader
from podfold.formats.registry import read_split
from podfold.schema.files import FileSplit
from podfold.schema.spec import InputSpec
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from tests.formats.read_helpers import read_items, read_pairs, read_values, write_file

ROWS = [{"n": n, "text": f"row {n}", "tags": [n] * (n % 3)} for n in range(50)]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=7)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("limits", [[], ["REQUEST_BYTES"], ["REQUEST_BYTES", "_MAX_BUFFERED_GROUP_BYTES"]])
@pytest.mark.parametrize("split_size", [13, 100, 999, None])
def test_each_row_is_read_once_with_its_index_as_key(path, monkeypatch, limits, split_size):
    for limit in limits:
        monkeypatch.setattr(parquet_reader, limit, 1)
    assert read_pairs(path, split_size=split_size) == list(enumerate(ROWS))


def test_the_error_names_a_file_that_is_modified_during_the_read(path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "REQUEST_BYTES", 1)
    (file,) = find_files(StoreRegistry(), [path])
    items = read_split(StoreRegistry(), [FileSplit(file, "parquet", 0, file.size)], InputSpec(paths=["x"]))
    next(items)
    path.write_bytes(b"")
    with pytest.raises(JobError, match=f"^Input file {path} was changed"):
        list(items)


def test_record_sizes_sum_to_the_file_size(path):
    assert sum(item.size for item in read_items(path)) == path.stat().st_size


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_gz_extension_is_accepted_with_or_without_external_compression(path, compress):
    assert read_values(write_file(path.parent, "b.parquet.gz", compress(path.read_bytes()))) == ROWS


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-20], lambda data: b"", lambda data: data[:4] + bytes(99) + data[103:]]
)
def test_the_error_names_a_corrupt_file(path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(JobError, match=f"Cannot read {path} as Parquet"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table([[1], [2]], ["a", "a"]), "more than one column named 'a'"),
        (pa.table({"t": pa.array([1], pa.timestamp("ns"))}), "A batch_mapper can read it"),
        (pa.table({"t": pa.array([2**31 - 1], pa.date32())}), "A batch_mapper can read it"),
    ],
)
def test_rows_that_a_dict_cannot_represent_are_rejected(path, table, message):
    pq.write_table(table, path)
    with pytest.raises(JobError, match=message):
        read_pairs(path)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([datetime(1901, 2, 3, 4, 5, 6, 7), None, datetime(2027, 1, 1)], pa.timestamp("ns")),
        pa.array([None, datetime(2026, 10, 25, 1, 30, tzinfo=UTC)], pa.timestamp("s", "Europe/Berlin")),
        pa.array([datetime(2026, 1, 1, tzinfo=UTC)], pa.timestamp("us", "+05:30")),
        pa.array([date(1, 1, 1), None, date(9999, 12, 31)]),
        pa.array([Decimal("-1.50"), None, Decimal("0.00")]),
        pa.array(["a", None, "a"]).dictionary_encode(),
        pa.array([None, None], pa.timestamp("ms")),
    ],
    ids=lambda column: str(column.type),
)
def test_optimized_conversions_match_arrow(column):
    for array in (column, column.slice(1)):
        # Where pandas is installed, Arrow converts nanoseconds to pandas.Timestamp.
        expected = array.cast(pa.timestamp("us")) if array.type == pa.timestamp("ns") else array
        assert repr(convert_to_pylist(array)) == repr(expected.to_pylist())


def test_any_string_is_a_valid_column_name():
    row = {"": 1, "name0": 2, "'}; import os": 3}
    assert list(iterate_rows(pa.RecordBatch.from_pylist([row]))) == [row]


def test_the_batch_size_depends_on_the_decoded_row_size(path):
    rows = np.zeros(2000, np.int32)
    table = pa.table({"text": pa.DictionaryArray.from_arrays(rows, ["x" * 20_000])})
    pq.write_table(table, path, store_schema=False)
    row_counts = [len(records) for records in read_items(path)]
    assert sum(row_counts) == 2000
    assert max(row_counts) <= 256

    pq.write_table(pa.table({"number": rows}), path)
    assert [len(records) for records in read_items(path)] == [256, 1744]
