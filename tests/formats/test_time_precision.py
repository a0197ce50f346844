"""Times are exact or rejected, in Parquet input and in every output format."""

import io
import subprocess
import sys
from datetime import datetime, time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podfold.common.errors import JobError
from podfold.formats.base import WriteOptions
from podfold.formats.registry import open_writer
from tests.cli_helpers import REPOSITORY
from tests.formats.read_helpers import read_items, read_values

NESTING_FUNCTIONS = {
    "flat": lambda column: column,
    "list": lambda column: pa.ListArray.from_arrays(range(len(column) + 1), column),
    "struct": lambda column: pa.StructArray.from_arrays([column], ["t"]),
    "map": lambda column: pa.MapArray.from_arrays(range(len(column) + 1), ["k"] * len(column), column),
}
NANOSECOND_TYPES = [pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns"), pa.time64("ns")]

READ_WITHOUT_PANDAS = """
import sys

class PandasBlocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, PandasBlocker())
from podfold.common.errors import JobError
from tests.formats.read_helpers import read_values

for path in sys.argv[1:]:
    try:
        print(read_values(path))
    except JobError as error:
        print("rejected" if "nanosecond" in str(error).lower() else error)
"""


def write_column(path, column, **options):
    pq.write_table(pa.table({"c": column}), path, **options)
    return path


def write_output(output_format, value):
    output = io.BytesIO()
    writer = open_writer(output, output_format, WriteOptions())
    writer.write(["k"], [value])
    writer.close()
    return output.getvalue()


@pytest.mark.parametrize("nesting", NESTING_FUNCTIONS)
def test_int96_dates_outside_the_nanosecond_range(tmp_path, nesting):
    dates = [datetime(2027, 1, 1)] * 300 + [
        datetime(9999, 12, 31, 1, 2, 3, 456789),
        None,
        datetime(1, 1, 1),
    ] * 4000
    column = NESTING_FUNCTIONS[nesting](pa.array(dates, pa.timestamp("us")))
    path = write_column(
        tmp_path / "a.parquet", column, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert [row["c"] for row in read_values(path)] == column.to_pylist(maps_as_pydicts="strict")
    batches = [records.to_batch() for records in read_items(path, use_batches=True)]
    assert [value for batch in batches for value in batch["c"].to_pylist()] == column.to_pylist()


def test_int96_nanoseconds_and_an_out_of_range_date_in_one_column(tmp_path):
    column = pa.array([1001, -1, 7000], pa.timestamp("ns"))
    options = {"use_deprecated_int96_timestamps": True, "compression": "none", "use_dictionary": False}
    path = write_column(tmp_path / "a.parquet", column, **options)
    content = path.read_bytes()

    def move_to_year_9999(nanoseconds):
        time_of_day = nanoseconds.to_bytes(8, "little")
        epoch_day, last_day = (day.to_bytes(4, "little") for day in (2440588, 5373484))
        path.write_bytes(content.replace(time_of_day + epoch_day, time_of_day + last_day))

    move_to_year_9999(7000)
    values = [value for records in read_items(path) for value in records.to_batch()["c"].to_pylist()]
    assert values == [pd.Timestamp(1001), pd.Timestamp(-1), datetime(9999, 12, 31, microsecond=7)]
    move_to_year_9999(1001)
    with pytest.raises(JobError, match="both nanoseconds and a date outside"):
        read_items(path)


@pytest.mark.parametrize("nesting", NESTING_FUNCTIONS)
def test_a_time_with_nanoseconds_is_rejected(tmp_path, nesting):
    column = NESTING_FUNCTIONS[nesting](pa.array([1000, None, 1001], pa.time64("ns")))
    assert repr(time(microsecond=1)) in repr(read_values(write_column(tmp_path / "a.parquet", column[:2])))
    with pytest.raises(JobError, match="nanoseconds"):
        read_values(write_column(tmp_path / "a.parquet", column))


def test_with_pandas_nested_nanoseconds_are_exact(tmp_path):
    column = pa.array(
        [{"t": [1001], "d": 1001}], pa.struct({"t": pa.list_(pa.timestamp("ns")), "d": pa.duration("ns")})
    )
    expected = {"c": {"t": [pd.Timestamp(1001)], "d": pd.Timedelta(1001)}}
    assert read_values(write_column(tmp_path / "a.parquet", column)) == [expected]


def test_without_pandas_nanoseconds_are_rejected(tmp_path):
    columns = [
        nest(pa.array([1001], data_type))
        for nest in NESTING_FUNCTIONS.values()
        for data_type in NANOSECOND_TYPES
    ]
    paths = [write_column(tmp_path / f"{index}.parquet", column) for index, column in enumerate(columns)]
    output = subprocess.check_output(
        [sys.executable, "-c", READ_WITHOUT_PANDAS, *paths], cwd=REPOSITORY, text=True
    )
    assert output.splitlines() == ["rejected"] * len(paths)


@pytest.mark.parametrize("output_format", ["text", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "value",
    [
        pd.Timestamp(1001),
        pd.Timestamp(1001, tz="Europe/Oslo"),
        pd.Timedelta(-1001),
        np.datetime64(1001, "ns"),
        np.timedelta64(1, "ps"),
        np.array([0, "NaT", 1001], "M8[ns]"),
        np.array([(1, 1001)], [("n", "i8"), ("t", "M8[ns]")]),
        {"nested": [pd.Timestamp(1001)]},
        {pd.Timestamp(1001): 1},
    ],
    ids=repr,
)
def test_nanoseconds_in_the_output_are_rejected(output_format, value):
    with pytest.raises(JobError, match="has nanoseconds"):
        write_output(output_format, value)


@pytest.mark.parametrize("output_format", ["text", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Timestamp(1000), datetime(1970, 1, 1, microsecond=1)),
        (pd.Timedelta(-1000), timedelta(microseconds=-1)),
        (pd.NaT, None),
        (np.datetime64(100, "10ns"), datetime(1970, 1, 1, microsecond=1)),
        (np.array([1000, "NaT"], "m8[ns]"), [timedelta(microseconds=1), None]),
    ],
    ids=repr,
)
def test_times_with_microsecond_precision_are_written(output_format, value, expected):
    assert write_output(output_format, [value]) == write_output(output_format, [expected])


@pytest.mark.parametrize("value", [np.datetime64("20000-01-01"), np.timedelta64(1, "Y")], ids=repr)
def test_a_numpy_time_is_not_written_as_an_int(value):
    with pytest.raises(JobError, match="cannot represent"):
        write_output("jsonl", value)
