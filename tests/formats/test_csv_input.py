import csv
import gzip
import io
import random

import pytest

from podfold.common.errors import JobError, RefusedError
from podfold.formats.csv import scanner as csv_scanner
from podfold.formats.csv.dialect import Dialect
from podfold.formats.csv.scanner import find_scan_start, read_row_blocks
from podfold.formats.streams import SeekableStream
from podfold.schema.files import FileInfo, FileSplit
from tests.formats.read_helpers import (
    read_at_every_split_size,
    read_items,
    read_pairs,
    read_range,
    read_values,
    separate_bad_records,
    write_file,
)

EXPECTED_ROWS = [{"id": "1", "name": "Zoë"}, {"id": "02", "name": "a,b"}]


def create_stream(data, start, read_sizes=None):
    def read_bytes(_, range_start, range_end):
        if read_sizes is not None:
            read_sizes.append(range_end - range_start)
        return data[range_start:range_end]

    return SeekableStream(read_bytes, FileSplit(FileInfo("a.csv", len(data), ""), "csv", start, len(data)))


def find_row_starts_with_csv_module(text):
    lines = io.StringIO(text, newline="")
    starts, start = [], 0
    for row in csv.reader(iter(lines.readline, "")):
        starts += [start] if row else []
        start = lines.tell()
    return starts


def test_a_quoted_field_that_contains_valid_rows_is_one_field(tmp_path, csv_parser):
    path = write_file(
        tmp_path, "a.csv", "id,text\n" + "".join(f'{n},"x\n{1000 + n},fake\ny"\n' for n in range(50))
    )
    expected = [{"id": str(n), "text": f"x\n{1000 + n},fake\ny"} for n in range(50)]
    assert read_values(path, split_size=32) == expected


@pytest.mark.parametrize("seed", range(150))
def test_row_offsets_match_the_csv_module_for_random_quoting(set_chunk_size, seed):
    rng = random.Random(seed)
    set_chunk_size(rng.choice([1, 2, 5, 100]))
    alphabet = rng.choice([['"', '"', ",", "\n", "\r", "a"], ['"', "\n"], ['"', '""', ",", "\r\n"]])
    text = "".join(rng.choices(alphabet, k=24))
    expected = find_row_starts_with_csv_module(text)
    for start in range(len(text)):
        blocks = read_row_blocks(create_stream(text.encode(), start), 0, Dialect(","))
        actual = [offset for block in blocks for offset in block.rows.offsets.tolist()]
        assert actual == [offset for offset in expected if offset >= start], f"{text!r} from {start}"


@pytest.mark.parametrize("seed", range(25))
def test_fields_match_the_csv_module(tmp_path, set_chunk_size, csv_parser, seed):
    rng = random.Random(seed)
    set_chunk_size(rng.choice([4, 1000]))

    def generate_field():
        content = "".join(
            rng.choices(['""', ",", "\n", "\r\n", "\r", "é", "\0", "\ufeff"], k=rng.randrange(4))
        )
        return rng.choice(
            [f'"{content}"', f'"{content}"', '5" nail', '"a" ', ' "a"', "\ufeffa", "NULL", "007", "\\"]
        )

    text = "a,b\n" + "".join(
        f"{generate_field()},{generate_field()}" + rng.choice(["\n", "\r\n", "\r", "\n\n"]) for _ in range(6)
    )
    path = write_file(tmp_path, "a.csv", text)
    expected = read_pairs(path, delimiter=",")
    assert [row for _, row in expected] == list(csv.DictReader(io.StringIO(text, newline="")))
    for size in (1, 7, 20):
        assert read_pairs(path, delimiter=",", split_size=size) == expected


@pytest.mark.parametrize("row", [b"1,plain\n", b'1,""\n'])
def test_the_backward_scan_without_quotes_is_bounded_by_the_row_size_limit(monkeypatch, set_chunk_size, row):
    monkeypatch.setattr(csv_scanner, "MAX_ROW_BYTES", 100)
    set_chunk_size(10)
    read_sizes = []
    assert find_scan_start(create_stream(row * 1000, len(row) * 900, read_sizes), 0, Dialect(",")) == (
        len(row) * 900 - 1,
        False,
    )
    assert read_sizes == [10, 100]


def test_a_split_that_starts_inside_a_long_field_finds_the_next_row(tmp_path):
    field = "1,fake\n" * 400_000
    path = write_file(tmp_path, "a.csv", f'id,text\n1,"{field}"\n2,real\n')
    size = path.stat().st_size
    assert read_range(path, "csv", size - 1000, size) == [(size - 7, {"id": "2", "text": "real"})]
    assert read_range(path, "csv", 0, 10) == [(8, {"id": "1", "text": field})]


def test_a_row_over_the_size_limit_fails_the_job(tmp_path):
    path = write_file(tmp_path, "a.csv", b'a,b\n1,"open\n' + b"2,x\n" * (csv_scanner.MAX_ROW_BYTES // 4))
    with pytest.raises(JobError, match="row at byte 4 is longer than 16 MiB"):
        read_range(path, "csv", 0, 100)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'id,name\n1,Zoë\n02,"a,b"', {}),
        ("a.csv", '\ufeff"id","name"\r\n1,Zoë\r\n02,"a,b"\r\n', {}),
        ("a.csv", 'id,name\r1,Zoë\r02,"a,b"\r', {}),
        ("a.csv", '\n,\nid,name\n\n1,Zoë\n,\n  \n02,"a,b"\n,\n\n', {}),
        ("a.csv", "\ufeffsep=;\r\nid;name\r\n1;Zoë\r\n02;a,b\r\n", {}),
        ("a.csv", "id;name\n1;Zoë\n02;a,b\n", {"delimiter": ";"}),
        ("a.txt", "id\tname\n1\tZoë\n02\ta,b\n", {"format": "csv", "delimiter": "tab"}),
        ("a.TSV", "id\tname\n1\tZoë\n02\ta,b\n", {}),
        ("a.csv", 'id,name\n1,Zoë\n02,"a,b"'.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.tsv", "id\tname\r\n1\tZoë\r\n02\ta,b\r\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv.gz", gzip.compress('\ufeffid,name\n1,Zoë\n02,"a,b"'.encode(), mtime=0), {}),
    ],
)
def test_common_dialects_and_encodings_give_the_same_rows(tmp_path, name, content, options):
    pairs, bad_records = read_at_every_split_size(write_file(tmp_path, name, content), **options)
    assert ([row for _, row in pairs], bad_records) == (EXPECTED_ROWS, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id;name\n1;a\n", "--delimiter ';'"),
        ("id\tname\n1\ta\n", "--delimiter tab"),
        ("id|name\n", r"--delimiter '\|'"),
        ("name;price, EUR\na;1,5\nb;2,5\n", "--delimiter ';'"),
        ("id, name\n1, a\n", "followed by a space"),
        ('name, id\n"a,b", 1\n', "followed by a space"),
        ('id, name\n1, a\n2, "b,c"\n', "followed by a space"),
        ("Sales\nid;name\n1;a\n", "--delimiter ';'"),
        ("Sales\n\nid,name\n1,a\n", "remove any title"),
        ("Sales, 2027\nid,name,price\n1,a,2\n", "remove any title"),
        ("Sales,,\nid,name,price\n1,a,2\n", "remove any title"),
        ("Sales,\nid,name\n1,a\n", "remove any title"),
        ("id,name,id\n1,a,2\n", "more than one column 'id'"),
        (b"id,caf\xe9\n1,a\n", "--encoding"),
        ("id,name\n".encode("utf-16"), "--encoding utf-16"),
        ('id,"name\n1,a\n2,b\n', "quote"),
    ],
)
def test_a_header_that_would_be_misread_fails_the_job(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        read_pairs(write_file(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        (",a\n0,x\n", {}, [{"": "0", "a": "x"}]),
        ("a,b,\n1,2,\n", {}, [{"a": "1", "b": "2", "": ""}]),
        ('name\nname\n \n""\n', {}, [{"name": "name"}, {"name": " "}, {"name": ""}]),
        ("tags\na;b\n", {"delimiter": ","}, [{"tags": "a;b"}]),
        ("a , b\n1,2 \n", {}, [{"a": "1", "b": "2 "}]),
        ("a,b\n", {}, []),
    ],
)
def test_unusual_but_valid_headers_are_accepted(tmp_path, csv_parser, content, options, rows):
    assert read_values(write_file(tmp_path, "a.csv", content), **options) == rows


def test_a_header_longer_than_the_first_read_is_parsed(tmp_path):
    row = {f"a rather long name for column {n}": str(n) for n in range(3000)}
    path = write_file(tmp_path, "a.csv", ",".join(row) + "\n" + (",".join(row.values()) + "\n") * 3)
    assert read_values(path, split_size=40_000) == [row] * 3


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"2\n", "has 2 fields, and this row has 1"),
        (b'2,"b,",c\n', "has 2 fields, and this row has 3"),
        (b"2,\xe9\n", "--encoding"),
        (b"\xef\xbb\xbfid,name\r\n", "repeats the header"),
        (b'2,"Al" B\n', "--quoting none"),
    ],
)
def test_a_bad_row_does_not_affect_other_rows(tmp_path, csv_parser, row, reason):
    pairs, (bad_record,) = read_at_every_split_size(
        write_file(tmp_path, "a.csv", b"id,name\n1,a\n" + row + b"9,z\n")
    )
    assert pairs == [(8, {"id": "1", "name": "a"}), (12 + len(row), {"id": "9", "name": "z"})]
    assert bad_record.location == "byte 12"
    assert reason in bad_record.reason


def test_a_file_that_ends_within_quotes_ends_with_a_bad_record(tmp_path):
    pairs, (bad_record,) = read_at_every_split_size(write_file(tmp_path, "a.csv", 'a,b\n1,2\n3,"cut'))
    assert (len(pairs), bad_record.location) == (1, "byte 8")


def test_a_batch_has_a_column_of_strings_for_each_name(tmp_path, csv_parser):
    items = read_items(write_file(tmp_path, "a.csv", "n,m\n1,\n2,NA\n"), use_batches=True)
    assert [item.to_batch().to_pydict() for item in items] == [{"n": ["1", "2"], "m": ["", "NA"]}]
    assert separate_bad_records(items)[1] == []


@pytest.mark.parametrize("delimiter", ["::", '"', "§"])
def test_an_invalid_delimiter_is_rejected(tmp_path, delimiter):
    with pytest.raises(RefusedError, match="one ASCII character"):
        read_pairs(write_file(tmp_path, "a.csv", "a\n"), delimiter=delimiter)
