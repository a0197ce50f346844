"""CSV options, partition columns, binary input and empty Parquet results, tested end to end."""

import gzip
import zlib
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import podfold
from tests.cli_helpers import read_counters, read_output_lines, run_cli, run_job_file, write_file

COPY_JOB = "def mapper(offset, row):\n    yield None, row\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_csv_flags_and_partition_columns():
    write_file("in/day=1/a.csv", 'Title\n1,"say \\"hi\\""\n')
    job = "def mapper(offset, row):\n    yield row['day'], row['a, b']\n"
    run_job_file(job, "--columns", 'id, "a, b"', "--skip-rows", "1", "--quoting", "backslash")
    assert read_output_lines() == ['1\tsay "hi"']
    options = {"columns": ["id", "a, b"], "skip_rows": 1, "quoting": "backslash", "workers": 1}
    assert list(podfold.run("mine.py", "in", "api", **options).pairs()) == [("1", 'say "hi"')]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "a,a"}, "the name 'a' 2 times"),
        ({"columns": "a,,b"}, "an empty name"),
        ({"skip_rows": 1}, "applies only to CSV.*--input-format csv"),
        ({"quoting": "backslash", "delimiter": "\\"}, "other than a backslash"),
    ],
)
def test_invalid_csv_options_are_refused(options, message):
    with pytest.raises(podfold.RefusedError, match=message):
        podfold.run(write_file("job.py", COPY_JOB), write_file("a.txt", "1,2\n"), "out", workers=1, **options)


def test_rows_lost_to_an_unbalanced_quote_exceed_max_bad_records():
    write_file("in/a.csv", 'n,s\n0,a\n1,"open\n' + "2,b\n" * 98)
    assert "more than the 1 bad record" in run_job_file(COPY_JOB, "--max-bad-records", "1", status=1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part.deflate", zlib.compress(b"a\n", 1), "compressed with deflate"),
        ("part.snappy", b"\0\0\0\2\0\0\0\4\2\4a\n", "compressed with snappy"),
        ("part", gzip.compress(b"a\n", mtime=0), "gzip data"),
        ("part", b"SEQ\x06\x19org.apache.hadoop.io.Text", "SequenceFile"),
    ],
)
def test_streaming_refuses_binary_input(name, content, message):
    Path(name).write_bytes(content)
    arguments = ["run", "--mapper", "cat", "-i", name, "-o", "out", "--workers", "1"]
    assert message in run_cli(*arguments, status=1).stderr


def test_empty_parquet_output_adds_no_columns_to_a_partitioned_dataset():
    job = write_file("job.py", COPY_JOB)
    for day, content in enumerate(["", '{"n": 7}\n', ""]):
        podfold.run(job, write_file("a.jsonl", content), f"out/day={day}", output_format="parquet", workers=1)
    expected = [{"n": 7, "day": 1}]
    assert pq.read_table("out").to_pylist() == pd.read_parquet("out").to_dict("records") == expected
    assert list(podfold.read("out/day=0")) == []
    assert read_counters("out/day=0")["podfold.output_bytes"] == 0

    paths = ["out/day=0", "out/day=0/part-*", "out/day=[02]/*.parquet"]
    assert list(podfold.run(job, paths, "next", workers=1).pairs()) == []


def test_empty_parquet_output_replaces_the_previous_parts():
    job = write_file("job.py", COPY_JOB)
    for content in ['{"n": 7}\n', ""]:
        path = write_file("a.jsonl", content)
        podfold.run(job, path, "out", output_format="parquet", overwrite=True, workers=1)
    assert list(Path("out").glob("part-*")) == []
    assert pd.read_parquet("out").shape == pq.read_table("out").shape == (0, 0)
