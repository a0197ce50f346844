"""Quoting modes, files without a header, and CSV that would lose rows or columns silently."""

import csv
import io
import random

import pytest

from podfold.common.errors import JobError
from tests.formats.read_helpers import (
    read_at_every_split_size,
    read_items,
    read_pairs,
    read_values,
    separate_bad_records,
    write_file,
)

WRITER_OPTIONS = {
    "rfc4180": {},
    "backslash": {"doublequote": False, "escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE, "quotechar": None},
}


def format_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def read_rows(path, **options):
    pairs, bad_records = read_at_every_split_size(path, **options)
    assert bad_records == []
    return [list(row.values()) for _, row in pairs]


@pytest.mark.parametrize("quoting", WRITER_OPTIONS)
@pytest.mark.parametrize("seed", range(20))
def test_written_rows_are_read_back_at_any_split_size(tmp_path, set_chunk_size, csv_parser, quoting, seed):
    rng = random.Random(seed)
    set_chunk_size(rng.choice([1, 2, 5, 1000]))
    delimiter = rng.choice(",\t_")
    alphabet = ['"', '"', "\\", "\\", "é"] + ([] if quoting == "none" else [delimiter, "\n", "\r\n"])
    rows = [["".join(rng.choices(alphabet, k=rng.randrange(5))) for _ in range(2)] for _ in range(6)]
    rows = [row for row in rows if "".join(row).strip(f"{delimiter}\r\n")]
    options = {"quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])} | WRITER_OPTIONS[quoting]
    has_header = rng.random() < 0.5
    content = 'A "title\n\n' + format_csv([["a", "b"]] * has_header + rows, delimiter=delimiter, **options)
    path = write_file(tmp_path, "a.csv", content)
    spec = {
        "delimiter": delimiter,
        "quoting": quoting,
        "skip_rows": 2,
        "columns": None if has_header else ["a", "b"],
    }
    for split_size in (None, 1, 2, 7):
        assert read_values(path, split_size=split_size, **spec) == [{"a": a, "b": b} for a, b in rows]


def test_spark_style_backslash_quoting(tmp_path, csv_parser):
    path = write_file(tmp_path, "a.csv", '1,"say \\"hi\\" now"\n2,C:\\temp\\\n3,"a,\\\\"\n4,""\n')
    rows = read_rows(path, quoting="backslash", columns=["id", "text"])
    assert rows == [["1", 'say "hi" now'], ["2", "C:\\temp\\"], ["3", "a,\\"], ["4", ""]]


@pytest.mark.parametrize("field", ['"say \\"hi\\" now"', '"Weird Al" Yankovic', '""Al""', '"a" "b"'])
def test_text_after_a_closing_quote_is_a_bad_record(tmp_path, csv_parser, field):
    pairs, (bad_record,) = read_at_every_split_size(
        write_file(tmp_path, "a.csv", f'n,s\n1,{field}\n2,5" nail\n')
    )
    assert [row for _, row in pairs] == [{"n": "2", "s": '5" nail'}]
    assert "--quoting" in bad_record.reason


@pytest.mark.parametrize(
    "rows",
    [
        [["1", '"Heroes'], ["2", "Low"], ["3", '12"']],
        [['"Heroes', "1", "x"], ['12"', "2", "y"]],
        [["1", '"Heroes', "x"], ["2", "Low", "y"], ["3", "z", '12"']],
        [['"Heroes'], ["Low"], ['12"']],
    ],
)
def test_quotes_that_span_complete_tsv_rows_are_bad_records(tmp_path, csv_parser, rows):
    path = write_file(
        tmp_path, "a.tsv", "".join("\t".join(row) + "\n" for row in ["abc"[: len(rows[0])], *rows])
    )
    pairs, bad_records = read_at_every_split_size(path)
    assert (pairs, len(bad_records)) == ([], len(rows))
    assert "--quoting none" in bad_records[0].reason
    assert read_rows(path, quoting="none") == rows


def test_multiline_tsv_cells_are_valid(tmp_path, csv_parser):
    rows = [["1", "two\nlines", "x"], ["2", 'a "b"\n\tc\nd', "y"], ["3", "z", "last\ncolumn"]]
    assert read_rows(write_file(tmp_path, "a.tsv", format_csv(["abc", *rows], delimiter="\t"))) == rows
    ambiguous_path = write_file(tmp_path, "b.tsv", 'a\tb\n1\t"x\n2\ty"\n')
    assert read_rows(ambiguous_path, quoting="rfc4180") == [["1", "x\n2\ty"]]


@pytest.mark.parametrize("last_row", ["99,z", '99,"z" z', '99",z'])
def test_each_row_after_an_unbalanced_quote_is_a_bad_record(tmp_path, last_row):
    content = 'n,s\n0,a\n1,"open\n' + "".join(f"{n},b\r\n\n" for n in range(2, 99)) + last_row + "\n"
    for split_size in (None, 50):
        pairs, bad_records = separate_bad_records(
            read_items(write_file(tmp_path, "a.csv", content), split_size=split_size)
        )
        assert (len(pairs), len(bad_records)) == (1, 99)
        assert bad_records[-1].location == f"byte {content.index('99')}"


def test_a_short_row_with_a_multiline_cell_is_one_bad_record(tmp_path):
    _, bad_records = separate_bad_records(
        read_items(write_file(tmp_path, "a.csv", 'a,b,c\n1,"two\nlines"\n1,2,3\n'))
    )
    assert len(bad_records) == 1


@pytest.mark.parametrize("row", ["1,10", "1,1", '"-1.5", 2e3', "1,10,", "7"])
def test_an_all_numeric_header_is_rejected(tmp_path, row):
    with pytest.raises(JobError, match=r"only numbers.*--columns"):
        read_pairs(write_file(tmp_path, "a.csv", f"{row}\n{row}\n"), delimiter=",")


@pytest.mark.parametrize("header", ["name,2019,2020", ",2019,2020", "nan,inf,1", "1st,2nd,3rd"])
def test_a_partly_numeric_header_is_valid(tmp_path, header):
    assert read_values(write_file(tmp_path, "a.csv", f"{header}\n1,2,3\n")) == [
        dict(zip(header.split(","), "123", strict=True))
    ]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff1,10\r\n2,20\r\n", {"columns": ["a", "b"]}),
        ("0,1\n1,10\n2,20\n", {"columns": ["a", "b"], "skip_rows": 1}),
        ('"Sales,\n2027",\r\n\r\na,b\r\n1,10\r\n2,20', {"skip_rows": 1}),
        ("sep=;\nSales\na;b\n1;10\n2;20\n", {"skip_rows": 2}),
    ],
)
def test_columns_and_skip_rows(tmp_path, content, options):
    pairs, bad_records = read_at_every_split_size(write_file(tmp_path, "a.csv", content), **options)
    assert ([row for _, row in pairs], bad_records) == ([{"a": "1", "b": "10"}, {"a": "2", "b": "20"}], [])


def test_columns_must_match_the_rows(tmp_path):
    with pytest.raises(JobError, match=r"names 3 columns.*has 2"):
        read_pairs(write_file(tmp_path, "a.csv", "1,10\n2,20\n"), columns=["a", "b", "c"])
    _, (bad_record,) = separate_bad_records(
        read_items(write_file(tmp_path, "a.csv", "a,b\n1,2\n"), columns=["a", "b"])
    )
    assert "--skip-rows 1" in bad_record.reason


def test_delimiter_does_not_merge_the_columns_of_other_files(tmp_path):
    write_file(tmp_path, "a.csv", "n;s\n1;x\n")
    write_file(tmp_path, "b.tsv", "n\ts\n2\ty;z\n")
    write_file(tmp_path, "c.tsv", "n;s\n3;x\n")
    assert read_values(tmp_path, delimiter=";") == [
        {"n": "1", "s": "x"},
        {"n": "2", "s": "y;z"},
        {"n": "3", "s": "x"},
    ]
    with pytest.raises(JobError, match="separated by ',', but --delimiter"):
        read_pairs(write_file(tmp_path, "d.csv", "n,s\n4,x\n"), delimiter=";")
