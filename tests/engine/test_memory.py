"""Memory use is bounded for any mapper output."""

import datetime as dt
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from podfold.columnar.key_encoding import encode_key, encode_keys
from podfold.columnar.values import iterate_pairs
from podfold.common.limits import MIB
from podfold.engine.context import BadRecordTracker, ProgressTracker
from podfold.engine.udf import collector
from podfold.engine.udf.calls import CallBatch, UserFunction, describe_key
from podfold.engine.udf.collector import collect_pairs

LARGE_BYTES = 900_000
LARGE_TEXT = "x" * LARGE_BYTES
LARGE_INT = 1 << 8 * LARGE_BYTES


def collect_pair_batches(mapper, records=(0,), bad_records=None):
    call_batch = CallBatch([(0, record) for record in records], describe_key)
    return collect_pairs(UserFunction("mapper", mapper, bad_records), [call_batch], ProgressTracker())


@pytest.mark.parametrize("small_pair_count", [1, 1000])
@pytest.mark.parametrize(
    "large_pair",
    [
        (LARGE_TEXT, 1),
        (LARGE_TEXT.encode(), 1),
        (LARGE_INT, 1),
        ((1, LARGE_TEXT), 1),
        ((dt.date(2026, 1, 1), LARGE_TEXT), 1),
        ("key", LARGE_TEXT),
        ("key", LARGE_INT),
        ("key", (1, LARGE_INT)),
    ],
    ids=["str", "bytes", "int", "tuple", "date tuple", "str value", "int value", "tuple value"],
)
def test_large_pairs_after_small_pairs_produce_small_batches(large_pair, small_pair_count):
    pairs = [("a", 1)] * small_pair_count + [large_pair] * 200
    pair_batches = list(collect_pair_batches(lambda *_: pairs))
    assert list(iterate_pairs(pair_batches)) == pairs
    assert (
        max(sum(pair != ("a", 1) for pair in iterate_pairs([pair_batch])) for pair_batch in pair_batches)
        * LARGE_BYTES
        < 10 * MIB
    )


@pytest.mark.parametrize(("small_pair_count", "limit_mib"), [(1, 64), (1000, 160)])
@pytest.mark.parametrize("suffix", [LARGE_TEXT, LARGE_TEXT.encode()], ids=["str", "bytes"])
def test_large_keys_are_measured_without_a_copy(suffix, small_pair_count, limit_mib):
    def mapper(*_):
        yield from [("\N{GRINNING FACE}", 1)] * small_pair_count  # Joined text would take 4 bytes each.
        yield from ((suffix[index + 1 :], 1) for index in range(300))

    tracemalloc.start()
    try:
        assert (
            sum(len(pair_batch.keys) for pair_batch in collect_pair_batches(mapper)) == small_pair_count + 300
        )
        assert tracemalloc.get_traced_memory()[1] < limit_mib * MIB
    finally:
        tracemalloc.stop()


def test_output_of_a_skippable_record_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "MAX_BATCH_PAIRS", 2000)

    def mapper(_, record):
        yield from ((f"{record}{index}", index) for index in range(100_000))
        if record == "bad":
            raise ValueError(record)

    expected_pairs = ((f"{record}{index}", index) for record in "ab" for index in range(100_000))
    tracemalloc.start()
    try:
        pair_batches = collect_pair_batches(mapper, ["a", "bad", "b"], BadRecordTracker(1, tmp_path))
        assert all(
            pair == expected
            for pair, expected in zip(iterate_pairs(pair_batches), expected_pairs, strict=True)
        )
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(20))
def test_skipped_records_leave_no_pairs_at_any_batch_boundary(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(collector, "MAX_BATCH_PAIRS", 500)
    monkeypatch.setattr(collector, "MAX_BATCH_BYTES", 40_000)
    rng = random.Random(seed)
    records = []
    for record_index in range(40):
        key = str(record_index) * rng.choice([1, 1, 1, 3000])
        values = rng.choice([[1], [1], [None], [1, 2.5, "x" * 5000]])
        pairs = [(key, rng.choice(values)) for _ in range(rng.choice([0, 1, 126, 127, 128, 1500]))]
        records.append((pairs, rng.random() < 0.3))

    def mapper(_, record):
        pairs, is_bad = record
        yield from pairs
        if is_bad:
            raise ValueError

    expected = [pair for pairs, is_bad in records if not is_bad for pair in pairs]
    pair_batches = list(collect_pair_batches(mapper, records, BadRecordTracker(40, tmp_path)))
    assert list(iterate_pairs(pair_batches)) == expected
    for pair_batch in pair_batches:
        assert encode_keys(pair_batch.keys).encoded_keys.to_pylist() == list(map(encode_key, pair_batch.keys))


PEAK_MEMORY_SCRIPT = """
import resource, sys
from pathlib import Path
from podfold import Step
from tests.engine.stage_harness import StageHarness

def mapper(offset, line):
    yield "a", 1
    for index in range(500):
        text = "x" * 900_000 + str(index)
        yield (text, 1) if line == "keys" else (index, text)

[pairs] = StageHarness(Path(sys.argv[1]), [Step(mapper, lambda key, values: [(None, None)])]).run(sys.argv[2])
unit_bytes = 1 if sys.platform == "darwin" else 1024
print(len(pairs), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes)
"""


@pytest.mark.parametrize("large_part", ["keys", "values"])
def test_peak_memory_of_large_pairs_is_within_the_budget(tmp_path, large_part):
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path, large_part]
    pair_count, peak_bytes = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[2]).split())
    assert pair_count == 501
    assert peak_bytes < 1.5 * 512 * MIB
