"""Output directories, bundles and the key encoding of 0.1.0."""

import json
from pathlib import Path

import msgspec
import pytest

import podfold
from podfold.columnar.key_encoding import encode_key, encode_sort_keys
from podfold.columnar.key_table import hash_partitions
from podfold.schema.history import History
from tests.cli_helpers import read_parts, run_cli
from tests.golden.files import GOLDEN_DIRECTORY, JOBS_DIRECTORY, assert_contains, load_json
from tests.golden.jobs.partitioned_keys import KEY_COLUMNS, KEYS

OUTPUTS_DIRECTORY = GOLDEN_DIRECTORY / "outputs"
INPUT_FILE = GOLDEN_DIRECTORY / "input.txt"

COUNTS = [("café", 1), ("cat", 3), ("dog", 2), ("saw", 1)]
TEXT_PAIRS = [(word, str(count)) for word, count in COUNTS]
ROWS = [(None, {"word": word, "count": count}) for word, count in COUNTS]
EXPECTED_PAIRS = {
    "text": TEXT_PAIRS,
    "text-gzip": TEXT_PAIRS,
    "text-zstd": TEXT_PAIRS,
    "jsonl": COUNTS,
    "jsonl-gzip": COUNTS,
    "jsonl-zstd": COUNTS,
    "jsonl-rows": ROWS,
    "parquet": COUNTS,
    "parquet-rows": ROWS,
    "parquet-tuples": [((word, len(word)), {"_1": count, "_2": count / 2}) for word, count in COUNTS],
}


@pytest.mark.parametrize("name", EXPECTED_PAIRS)
def test_read_returns_every_pair(name):
    assert sorted(podfold.read(OUTPUTS_DIRECTORY / name), key=repr) == EXPECTED_PAIRS[name]


@pytest.mark.parametrize("name", ["text", "text-zstd", "jsonl-gzip", "parquet"])
def test_cat_prints_every_pair(name):
    lines = sorted(run_cli("cat", OUTPUTS_DIRECTORY / name).stdout.splitlines())
    if name.startswith("text"):
        assert lines == [f"{word}\t{count}" for word, count in COUNTS]
    else:
        assert list(map(json.loads, lines)) == [{"key": word, "value": count} for word, count in COUNTS]


def test_report_shows_history_and_logs(tmp_path):
    run_cli("report", OUTPUTS_DIRECTORY / "text", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for expected in ("word_count", "step1-map-00000", "ValueError: malformed line", "weight"):
        assert expected in page


def test_history_is_decoded_without_loss():
    document = load_json("outputs/text/_logs/history.json")
    assert_contains(msgspec.to_builtins(msgspec.convert(document, History)), document)


def test_bundle_runs_and_writes_same_files(tmp_path):
    output = tmp_path / "output"
    result = podfold.run(GOLDEN_DIRECTORY / "bundle.zip", INPUT_FILE, output, partitions=2, max_bad_records=1)
    assert read_parts(output) == read_parts(OUTPUTS_DIRECTORY / "text")
    expected, actual = load_json("outputs/text/_SUCCESS"), json.loads((output / "_SUCCESS").read_bytes())
    assert_contains(actual, {"version": 1, "files": expected["files"]})
    assert actual.keys() >= expected.keys()
    assert result.counters.keys() >= expected["counters"].keys()
    log_names = {path.name for path in (output / "_logs").iterdir()}
    assert log_names >= {"history.json", "step1-map-00000-1-1.log"}


def test_keys_keep_their_partition_order_and_grouping(tmp_path):
    result = podfold.run(JOBS_DIRECTORY / "partitioned_keys.py", INPUT_FILE, tmp_path / "output")
    assert read_parts(Path(result.output)) == read_parts(OUTPUTS_DIRECTORY / "partitioned-keys")


def test_key_encoding_and_hash_are_unchanged():
    expected = load_json("keys.json")
    assert [encode_key(key).hex() for key in KEYS] == expected["encoded"]
    # A column of one type takes the vectorized encoder.
    encoded_keys = [
        encoded.hex() for column in KEY_COLUMNS for encoded in encode_sort_keys(column).to_pylist()
    ]
    assert encoded_keys == expected["encoded"]
    assert hash_partitions(encode_sort_keys(KEYS), 99_991).tolist() == expected["partition_of_99991"]
