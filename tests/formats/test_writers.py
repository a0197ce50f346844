import gzip
import json
import math
from collections import Counter, namedtuple
from compression import zstd
from dataclasses import make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podfold.common.errors import JobError
from podfold.formats import lines
from podfold.formats.base import WriteOptions
from podfold.formats.file_names import build_part_name
from podfold.formats.parquet import writer as parquet_writer
from podfold.formats.registry import open_writer
from podfold.formats.results import read_output
from podfold.schema.history import OutputFile, SuccessManifest
from podfold.storage.registry import StoreRegistry

Point = namedtuple("Point", "x y")
Box = make_dataclass("Box", ["width"])


class Timestamp(datetime):
    pass


@pytest.fixture
def write_part(tmp_path):
    """Return a function that commits one part. A batch is a list of pairs, two Arrow columns, or lines."""

    def write_batches(format_name, *batches, compression=None):
        store = StoreRegistry().get_store(str(tmp_path))
        name = build_part_name(0, format_name, compression)
        pending_writer = store.begin_write(str(tmp_path / name), str(tmp_path / "_podfold"))
        writer = open_writer(pending_writer, format_name, WriteOptions(compression))
        for batch in batches:
            if isinstance(batch, list):
                writer.write([key for key, _ in batch], [value for _, value in batch])
            elif isinstance(batch, bytes):
                writer.write_lines(batch)
            else:
                writer.write_columns(*batch)
        writer.close()
        file = store.complete(pending_writer.finish())
        entry = OutputFile(name=name, size=file.size, checksum="")
        manifest = SuccessManifest(run="run", files=(entry,), counters={})
        (tmp_path / "_SUCCESS").write_bytes(msgspec.json.encode(manifest))
        return Path(file.url)

    return write_batches


def read_result(path):
    return list(read_output(StoreRegistry(), path.parent))


TEXT_LINES = [
    (("é", 'say "hi"\tthere'), 'é\tsay "hi"\tthere'),
    (("a\tb", None), "a\tb"),
    ((None, "v"), "v"),
    ((None, None), ""),
    (("", ""), "\t"),
    ((1, 1.0), "1\t1.0"),
    ((True, 10**30), f"true\t{10**30}"),
    ((("a\n", 1), {"k": [None]}), '["a\\n",1]\t{"k":[null]}'),
    ((date(2027, 1, 5), Decimal("1.50")), '"2027-01-05"\t"1.50"'),
    ((Timestamp(2027, 1, 5, tzinfo=UTC), Box(math.inf)), '"2027-01-05T00:00:00Z"\t{"width":Infinity}'),
    ((b"\xff", Point(1, 2)), '"/w=="\t[1,2]'),
    ((np.str_("s"), np.array([0.5, np.nan])), "s\t[0.5,NaN]"),
    ((math.nan, {"a": (math.inf, -math.inf, None)}), 'NaN\t{"a":[Infinity,-Infinity,null]}'),
]


@pytest.mark.parametrize(("pair", "line"), TEXT_LINES)
def test_a_pair_is_encoded_as_a_text_line(write_part, pair, line):
    assert write_part("text", [pair]).read_text() == line + "\n"


def test_text_records_of_all_types_in_one_batch(write_part):
    path = write_part("text", [pair for pair, _ in TEXT_LINES], [])
    assert path.read_text() == "".join(line + "\n" for _, line in TEXT_LINES)


@pytest.mark.parametrize("pair", [("a\nb", 1), ("a", "b\n"), (None, "b\r"), ("a\tb", 1), ("a\tb", "")])
def test_text_with_a_separator_is_rejected_with_a_jsonl_hint(write_part, pair):
    with pytest.raises(JobError, match="--output-format jsonl"):
        write_part("text", [("fine", "a\tb"), pair])


@pytest.mark.parametrize("format_name", ["text", "jsonl", "parquet"])
@pytest.mark.parametrize(("value", "message"), [(object(), "the type object"), ("\ud800", "surrogates")])
def test_the_error_names_an_unsupported_value(write_part, format_name, value, message):
    with pytest.raises(JobError, match=message):
        write_part(format_name, [("k", value)])


@pytest.mark.parametrize("format_name", ["text", "jsonl", "parquet"])
def test_a_cyclic_value_is_rejected(write_part, format_name):
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    with pytest.raises(JobError, match=r"(?i)itself|recursion"):
        write_part(format_name, [("k", cyclic_list)])


def test_pairs_are_encoded_as_json_lines(write_part):
    path = write_part(
        "jsonl", [("a\n", None), (None, {"n": 1}), ((1, 2), datetime(2027, 1, 5, 6))], [(None, [1])]
    )
    assert list(map(json.loads, path.read_text().splitlines())) == [
        {"key": "a\n", "value": None},
        {"n": 1},
        {"key": [1, 2], "value": "2027-01-05T06:00:00"},
        [1],
    ]


@pytest.mark.parametrize("format_name", ["text", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "items",
    [
        [None, None],
        [True, None],
        [-(2**63), None],
        [1.0, 1e300, math.nan, None],
        ['"é\\', "null", "", None],
        [b"\0\n", None],
    ],
    ids=repr,
)
def test_columns_and_lists_produce_the_same_output(write_part, format_name, items):
    keys, values = items, items[1:] + items[:1]
    expected = repr(read_result(write_part(format_name, list(zip(keys, values, strict=True)))))
    columns = tuple(pa.array(column + column).slice(len(column)) for column in (keys, values))
    assert repr(read_result(write_part(format_name, columns))) == expected


@pytest.mark.parametrize(("compression", "module"), [("gzip", gzip), ("zstd", zstd)])
def test_compressed_parts_round_trip(write_part, compression, module):
    assert module.decompress(write_part("text", compression=compression).read_bytes()) == b""
    path = write_part("text", [("a", 1)], b"b\t2\nc\n", compression=compression)
    assert module.decompress(path.read_bytes()) == b"a\t1\nb\t2\nc\n"
    assert read_result(path) == [("a", "1"), ("b", "2"), ("c", None)]


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        ([Decimal("1.5"), None, Decimal("-20.25")], None),
        ([datetime(2027, 1, 5, tzinfo=UTC), None], None),
        ([[date(2027, 1, 5)], [], None], None),
        ([{1: "a"}, None, {2: None}], None),
        ([(1, 2), Point(3, 4), (5,)], [[1, 2], [3, 4], [5]]),
        ([("a", 1), None], [{"_1": "a", "_2": 1}, None]),
        ([{"a": 1}, Counter(b=2), None], [{"a": 1, "b": None}, {"a": None, "b": 2}, None]),
        ([np.float32(0.5), 1.5], [0.5, 1.5]),
        ([Timestamp(2027, 1, 5, 6), datetime(2027, 1, 6)], None),
        ([Box(bytearray(b"a"))], [{"width": b"a"}]),
        ([UUID(int=0)], [str(UUID(int=0))]),
    ],
    ids=repr,
)
def test_parquet_values_round_trip(write_part, values, expected_values):
    path = write_part("parquet", list(enumerate(values)))
    assert read_result(path) == list(enumerate(expected_values or values))


def test_dict_values_with_a_none_key_become_parquet_columns(write_part):
    path = write_part(
        "parquet", [(None, {"key": 1, "value": None})], [(None, {"value": "x"})], compression="zstd"
    )
    rows = [{"key": 1, "value": None}, {"key": None, "value": "x"}]
    assert pq.read_table(path).to_pylist() == rows
    assert read_result(path) == [(None, row) for row in rows]
    assert pq.read_metadata(path).row_group(0).column(0).compression == "ZSTD"


def test_parquet_resolves_null_types_from_later_batches(write_part):
    values = [None, {}, {"a": []}, {"b": 1, "a": [{"c": None}]}, {"a": [{"c": "x"}]}]
    assert [
        value for _, value in read_result(write_part("parquet", *[[(1, value)] for value in values]))
    ] == [
        None,
        {"a": None, "b": None},
        {"a": [], "b": None},
        {"a": [{"c": None}], "b": 1},
        {"a": [{"c": "x"}], "b": None},
    ]


@pytest.mark.parametrize("is_single_batch", [True, False])
@pytest.mark.parametrize(
    "values",
    [
        [1, 2.5],
        [1, True],
        ["a", b"a"],
        [{"a": [1]}, {"a": [0.5]}],
        [date(2027, 1, 5), datetime(2027, 1, 5, 6)],
        [datetime(2027, 1, 5), datetime(2027, 1, 5, tzinfo=UTC)],
        [1, 2**63],
        [Decimal(1), Decimal(1) / 3],
    ],
    ids=repr,
)
def test_parquet_never_converts_a_value(write_part, values, is_single_batch):
    pairs = list(enumerate(values))
    with pytest.raises(JobError, match=r"Parquet column 'value.*jsonl"):
        write_part("parquet", *([pairs] if is_single_batch else [[pair] for pair in pairs]))


@pytest.mark.parametrize("order", [1, -1])
def test_parquet_merges_tuples_with_a_none_element_into_structs(write_part, order):
    pairs = [(1, {"a": [("x", None)]}), (2, {"a": [("y", 2.5)]})][::order]
    assert sorted(read_result(write_part("parquet", *([pair] for pair in pairs)))) == [
        (1, {"a": [{"_1": "x", "_2": None}]}),
        (2, {"a": [{"_1": "y", "_2": 2.5}]}),
    ]


@pytest.mark.parametrize("other_tuple", [("x", "1"), ("x",), ("x", None, None)])
def test_parquet_rejects_tuples_that_do_not_match_the_struct(write_part, other_tuple):
    with pytest.raises(JobError, match="jsonl"):
        write_part("parquet", [(1, other_tuple)], [(2, ("y", 1))])


def test_parquet_is_written_a_row_group_at_a_time(write_part, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", 1)
    assert pq.read_metadata(write_part("parquet", [("a", 1)], [("b", None)])).num_row_groups == 2


def test_parquet_rows_are_all_dicts_or_all_pairs(write_part):
    with pytest.raises(JobError, match="dicts under the key None"):
        write_part("parquet", [(None, {"a": 1})], [("k", {"a": 1})])


def test_an_empty_parquet_part_is_a_valid_file(write_part):
    assert pq.read_table(write_part("parquet")).shape == (0, 2)


def test_only_a_committed_and_unmodified_result_is_read(write_part, tmp_path):
    with pytest.raises(JobError, match="no _SUCCESS"):
        list(read_output(StoreRegistry(), tmp_path))
    path = write_part("text", [("a", None)])
    with pytest.raises(JobError, match="Pass its directory"):
        list(read_output(StoreRegistry(), path))
    (tmp_path / "part-00001").write_text("not listed\n")
    assert read_result(path) == [("a", None)]
    path.write_text("edited\n")
    with pytest.raises(JobError, match="changed or deleted"):
        read_result(path)


@pytest.mark.parametrize("format_name", ["text", "jsonl"])
@pytest.mark.parametrize("key", ["\ufeffa", "PK\x03\x04", "a\0b\0c\0d\0", "", "longer than a record"])
def test_input_checks_do_not_apply_to_part_files(write_part, monkeypatch, format_name, key):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 16)
    assert read_result(write_part(format_name, [(key, None), (key, "v")])) == [(key, None), (key, "v")]


def test_non_utf8_streaming_output_round_trips(write_part):
    assert read_result(write_part("text", b"caf\xe9\t1\n")) == [("caf\udce9", "1")]


def test_the_error_names_an_unsupported_dict_key(write_part):
    with pytest.raises(JobError, match="tuple as a dict's key"):
        write_part("jsonl", [("k", {(1, 2): 3})])


@pytest.mark.parametrize("format_name", ["jsonl", "parquet"])
@pytest.mark.parametrize("key", [("a", "b"), ("a", 1), ("a", (1, 2.5), (3,))])
def test_tuple_keys_read_back_as_tuples(write_part, format_name, key):
    assert dict(read_result(write_part(format_name, [(key, [1])]))) == {key: [1]}
