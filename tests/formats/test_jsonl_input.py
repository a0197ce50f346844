import json
import math
from unittest.mock import Mock

import pytest

from podfold.common.errors import JobError
from podfold.formats.jsonl import batches as jsonl_batches
from tests.formats.read_helpers import (
    read_at_every_split_size,
    read_items,
    read_pairs,
    read_values,
    separate_bad_records,
    write_file,
)


@pytest.fixture(autouse=True)
def use_arrow_for_small_files(monkeypatch):
    monkeypatch.setattr(jsonl_batches, "_MIN_ARROW_BYTES", 1)


def test_values_of_any_type_are_read_and_blank_lines_are_skipped(tmp_path):
    path = write_file(tmp_path, "a.ndjson", '\ufeff{"a": "\u2028"}\r\n\r\n  \n[1]\nnull\n\ufeff"x"')
    assert read_at_every_split_size(path) == ([(0, {"a": "\u2028"}), (22, [1]), (26, None), (31, "x")], [])


def test_numbers_are_read_exactly(tmp_path):
    numbers = [
        2**63,
        -(2**63) - 1,
        2**64,
        2**64 + 1,
        10**19 + 1,
        2 * 10**19 + 1,
        10**40 + 1,
        0.1,
        1.0,
        math.inf,
        math.nan,
    ]
    path = write_file(tmp_path, "a.jsonl", "".join(json.dumps({"n": number}) + "\n" for number in numbers))
    assert repr([value["n"] for value in read_values(path)]) == repr(numbers)


@pytest.mark.parametrize("use_batches", [False, True])
@pytest.mark.parametrize(
    ("lines", "bad_line_count"),
    [
        (b'{"a": 1', 1),
        (b'{"a": 1}{"a": 2}', 1),
        (b'{"a": 1},', 1),
        (b'{"a": 1} {"a": 1}\n{"a":\n1}', 3),
        (b'{"a": "\xe9"}', 1),
        (b'{"a":' * 200_000 + b"1" + b"}" * 200_000, 1),
    ],
    ids=["truncated", "two on a line", "comma", "two on a line and one across lines", "not UTF-8", "nested"],
)
def test_a_line_that_is_not_one_value_is_a_bad_record(tmp_path, lines, bad_line_count, use_batches):
    path = write_file(tmp_path, "a.jsonl", b'{"a": 0}\n' + lines + b'\n{"a": 9}\n')
    pairs, bad_records = separate_bad_records(read_items(path, use_batches=use_batches))
    assert pairs == [(0, {"a": 0}), (10 + len(lines), {"a": 9})]
    assert (len(bad_records), bad_records[0].location) == (bad_line_count, "byte 9")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encodings_are_decoded(tmp_path, encoding):
    assert read_values(write_file(tmp_path, "a.jsonl", '"é"\n"€"\n'.encode(encoding)), encoding=encoding) == [
        "é",
        "€",
    ]


def test_offsets_are_correct_across_batches(tmp_path):
    path = write_file(tmp_path, "a.jsonl", "".join(f"{offset:<99}\n" for offset in range(0, 2_500_000, 100)))
    assert read_pairs(path) == [(offset, offset) for offset in range(0, 2_500_000, 100)]


@pytest.mark.parametrize(
    ("records", "is_parsed_by_arrow"),
    [
        ([{"day": "2027-01-05", "at": [{"t": "2027-01-05T10:00:00Z"}], "n": 1}] * 2, True),
        ([{"a": 1, "b": None}, {"a": 2, "b": "x"}], True),
        ([{"n": 2**62 + 1}], True),
        ([{"n": 1e300}], False),
    ],
)
def test_batch_values_equal_mapper_values(tmp_path, monkeypatch, records, is_parsed_by_arrow):
    parse_block = Mock(wraps=jsonl_batches.parse_block)
    monkeypatch.setattr(jsonl_batches, "parse_block", parse_block)
    path = write_file(tmp_path, "a.jsonl", "".join(json.dumps(record) + "\r\n" for record in records))
    (item,) = read_items(path, use_batches=True)
    assert item.to_batch().to_pylist() == records
    assert parse_block.called != is_parsed_by_arrow


def test_non_object_values_become_one_column(tmp_path):
    (item,) = read_items(write_file(tmp_path, "a.jsonl", "1\n2\n"), use_batches=True)
    assert item.to_batch().to_pydict() == {"value": [1, 2]}


@pytest.mark.parametrize("values", [[2**64 + 1], [[2**64 + 1]], [2**62 + 1, 0.5], [1, "a"]])
def test_a_lossy_batch_conversion_is_rejected(tmp_path, values):
    path = write_file(tmp_path, "a.jsonl", "".join(json.dumps({"n": value}) + "\n" for value in values))
    with pytest.raises(JobError, match="do not fit into columns"):
        read_items(path, use_batches=True)[0].to_batch()
