"""The documented guarantees of the programming model."""

import datetime as dt
import itertools
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from podfold import Count, Distinct, Identity, JobError, Max, Mean, Step, Sum, task
from podfold.columnar.values import iterate_pairs
from podfold.common.errors import RetryableError
from podfold.engine.context import CorruptSegmentError, ProgressTracker
from podfold.engine.udf.calls import CallBatch, UserFunction, describe_key
from podfold.engine.udf.collector import collect_pairs
from podfold.formats.intermediate import sample_pair_batches
from tests.engine.stage_harness import StageHarness


def collect_values(key, values):
    yield key, list(values)


def build_mapper(*pairs):
    return lambda *_: list(pairs)


def run_steps(directory, *steps, text="x", **options):
    return list(itertools.chain(*StageHarness(directory, list(steps), **options).run(text)))


@pytest.mark.parametrize("partitions", [1, 7])
@pytest.mark.parametrize("partitioner", [None, lambda key, count: hash(key) % count])
@pytest.mark.parametrize("split_size", [2, 1000])
def test_keys_that_are_equal_in_python_are_one_key(tmp_path, partitions, partitioner, split_size):
    keys = [1, 1.0, True, 0.0, -0.0, float("nan"), float("nan"), None, "a", ("a", 1), ("a", 1.0)]
    step = Step(lambda _, line: [(keys[int(line)], 1)], Count(), partitioner=partitioner)
    text = "\n".join(map(str, range(len(keys))))
    actual = run_steps(
        tmp_path, step, text=text, partitions=partitions, input_options={"split_size": split_size}
    )
    assert sorted(map(repr, actual)) == sorted(
        ["(1, 3)", "(0.0, 2)", "(nan, 2)", "(None, 1)", "('a', 1)", "(('a', 1), 2)"]
    )


@pytest.mark.parametrize(
    "key", [2.0, True, Decimal("1.10"), dt.date(2020, 1, 1), (1.0, "a"), (Decimal(1), "a"), "\ud800", "a\0b"]
)
def test_key_type_is_preserved(tmp_path, key):
    assert repr(run_steps(tmp_path, Step(build_mapper((key, 1)), collect_values))) == repr([(key, [1])])


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: ("in a tuple", (items,))])
def test_values_are_snapshotted_when_yielded(tmp_path, wrap):
    def mapper(_, line):
        items = [1]
        yield "k", wrap(items)
        items.append(2)
        yield "k", wrap(items)

    assert run_steps(tmp_path, Step(mapper, collect_values)) == [("k", [wrap([1]), wrap([1, 2])])]


@pytest.mark.parametrize("build_large_pair", [lambda n: (f"{n:0100000}", 1), lambda n: (1, n << 800_000)])
def test_batches_shrink_when_pairs_grow(build_large_pair):
    user_function = UserFunction(
        "mapper", lambda *_: ((n, n) if n < 5000 else build_large_pair(n) for n in range(6000))
    )
    sizes = [
        len(pair_batch.keys)
        for pair_batch in collect_pairs(user_function, [CallBatch([(0, 0)], describe_key)], ProgressTracker())
    ]
    assert sum(sizes) == 6000
    assert sizes[0] < 5600
    assert max(sizes[1:]) < 100


def test_distinct_keys_preserve_their_field_types(tmp_path):
    keys = [("a", 1), ("b", 1.0), ("c", True), ("d", None)]
    assert repr(run_steps(tmp_path, Step(build_mapper(*((key, 1) for key in keys)), Count()))) == repr(
        [(key, 1) for key in keys]
    )


def test_equal_values_preserve_their_types(tmp_path):
    values = [1] * 700 + [True, 1.0] * 40 + [0.0] * 5000 + [-0.0]
    actual = run_steps(tmp_path, Step(build_mapper(*(("k", value) for value in values)), collect_values))
    assert repr(actual) == repr([("k", values)])


def test_sums_do_not_overflow(tmp_path):
    step = Step(build_mapper(*[("int", 2**62)] * 4, *[("numpy", np.int8(100))] * 4), Sum())
    assert run_steps(tmp_path, step) == [("int", 2**64), ("numpy", 400)]


def test_aggregates_of_other_types(tmp_path):
    assert run_steps(tmp_path, Step(build_mapper(("k", (1, 2.0)), ("k", (2, 4.0))), Mean())) == [
        ("k", (1.5, 3.0))
    ]
    assert run_steps(tmp_path, Step(build_mapper(*[("k", Decimal("0.1"))] * 3), Sum())) == [
        ("k", Decimal("0.3"))
    ]
    assert run_steps(tmp_path, Step(build_mapper(("k", [2]), ("k", [1, 5])), Max())) == [("k", [2])]


def test_class_is_instantiated_per_task_and_may_yield_on_close(tmp_path):
    class CallCounter:
        call_count = 0

        def __call__(self, key, value):
            self.call_count += 1

        def close(self):
            yield "seen", self.call_count

    assert run_steps(tmp_path, Step(CallCounter), text="a\nb\nc", partitions=0) == [("seen", 3)]
    assert run_steps(tmp_path, Step(CallCounter()), text="a", partitions=0) == [("seen", 1)]
    shared_counter = CallCounter()
    assert run_steps(tmp_path, Step(shared_counter), Step(shared_counter), text="a\nb", partitions=0) == [
        ("seen", 1)
    ]
    assert run_steps(tmp_path, Step(None, CallCounter), text="a\nb") == [("seen", 2)]


def test_map_only_steps_fuse_on_both_sides_of_the_shuffle(tmp_path):
    def build_tagging_step(name):
        return Step(
            lambda key, value: [(key, [*value, name, task.input_path and Path(task.input_path).name])]
        )

    steps = (
        build_tagging_step("first"),
        build_tagging_step("second"),
        Step(reducer=Identity()),
        build_tagging_step("third"),
    )
    assert run_steps(tmp_path, *steps) == [(0, ["x", "first", "0.txt", "second", None, "third", None])]


def test_batch_mappers(tmp_path):
    def split_words(batch):
        word_column = pc.list_flatten(pc.utf8_split_whitespace(batch["line"]))
        return pa.table({"key": word_column, "value": pa.repeat(pa.scalar(1, pa.int32()), len(word_column))})

    def key_by_count(batch):
        return pa.record_batch(
            {"key": pc.make_struct(batch["value"], batch["key"]), "value": [None] * len(batch)}
        )

    steps = Step(batch_mapper=split_words, reducer=Sum()), Step(batch_mapper=key_by_count)
    assert run_steps(tmp_path, *steps, text="b a\nb") == [((1, "a"), None), ((2, "b"), None)]


def test_batch_mapper_struct_values(tmp_path):
    def emit_points(batch):
        return pa.table({"key": ["k", "k"], "value": [{"x": 1, "y": 2.0}, {"x": 2, "y": 4.0}]})

    assert run_steps(tmp_path, Step(batch_mapper=emit_points, reducer=Mean())) == [("k", (1.5, 3.0))]
    assert run_steps(tmp_path, Step(batch_mapper=emit_points), partitions=0)[0] == ("k", {"x": 1, "y": 2.0})
    steps = Step(build_mapper(("k", (1, 2.5)))), Step(batch_mapper=lambda batch: batch)
    assert run_steps(tmp_path, *steps, partitions=0) == [("k", (1, 2.5))]


def test_sorted_intermediate_output_is_sampled_uniformly(tmp_path):
    harness = StageHarness(tmp_path, [Step(lambda *_: ((n, None) for n in range(50_000)))], partitions=0)
    harness.run("x")
    store = harness.stores.get_store(harness.results[0].file.url)
    keys = [
        key for key, _ in iterate_pairs(sample_pair_batches(store, store.stat(harness.results[0].file.url)))
    ]
    assert np.allclose(np.quantile(keys, [0.25, 0.5, 0.75]), [12_500, 25_000, 37_500], atol=1000)


def test_total_order_balances_its_partitions(tmp_path):
    numbers = np.random.default_rng(0).integers(0, 10**9, 20_000).tolist()
    step = Step(lambda _, line: [(int(line), None)], Identity(), total_order=True)
    parts = StageHarness(tmp_path, [step], partitions=4).run("\n".join(map(str, numbers)))
    assert [key for part in parts for key, _ in part] == sorted(numbers)
    assert all(4000 < len(part) < 6000 for part in parts)


@pytest.mark.parametrize("pairs_per_record", [1, 500, 60_000])
def test_a_skipped_record_leaves_no_pairs(tmp_path, pairs_per_record):
    def mapper(_, line):
        for number in range(pairs_per_record):
            yield line, 1 if line != "bad" else [number]
        if line == "bad":
            raise ValueError("invalid record")

    lines = ["a", "bad", "a", "b", "bad", "bad", "b", "b"]
    harness = StageHarness(tmp_path, [Step(mapper, Sum())], input_options={"max_bad_records": 3})
    assert harness.run("\n".join(lines)) == [[("a", 2 * pairs_per_record), ("b", 3 * pairs_per_record)]]
    assert harness.counters["podfold.bad_records"] == 3
    assert "byte 2 of" in harness.results[0].bad_records[0]


def test_an_exception_names_the_file_the_record_and_the_users_frames(tmp_path):
    def mapper(_, line):
        yield line, 1 / int(line)

    with pytest.raises(RetryableError) as exception_info:
        run_steps(tmp_path, Step(mapper), text="1\n0\n", partitions=0)
    message = str(exception_info.value)
    assert "The mapper failed at byte 2 of" in message
    assert "0.txt, on the record '0'" in message
    assert "1 / int(line)" in message
    assert "collector.py" not in message
    assert not [path for path in tmp_path.glob("*/out/**/*") if path.is_file()]


def yield_strings(_, line):
    yield from ["ab", "cd"]


def emit_nanoseconds(batch):
    return pa.table({"key": [1], "value": pa.array([1], pa.timestamp("ns"))})


class TwoArgumentError(Exception):
    def __init__(self, first, second):
        super().__init__(first)


TWO_VALUE_MAPPER = build_mapper(("a", 1), ("a", 2))


@pytest.mark.parametrize(
    ("step", "expected_message"),
    [
        (
            Step(lambda *_: ("ab", "cd"), collect_values),
            r"iterable of pairs, but the function returned \('ab', 'cd'\)",
        ),
        (Step(lambda *_: ["ab", "cd"], collect_values), "pair, got str 'ab'"),
        (Step(lambda *_: {"ab": 1}, collect_values), "Expected an iterable of pairs"),
        (Step(yield_strings, collect_values), "pair, got str 'ab'"),
        (Step(build_mapper(("a", 1), "bb"), collect_values), "pair, got str 'bb'"),
        (Step(build_mapper(("a", 1), ("a", 1, 1)), collect_values), "pair, got tuple"),
        (Step(TWO_VALUE_MAPPER, lambda key, values: [((key, [1]), 1)]), "A list cannot be a key"),
        (Step(TWO_VALUE_MAPPER, collect_values, partition_by=lambda key: next(iter(""))), "StopIteration"),
        (
            Step(TWO_VALUE_MAPPER, collect_values, sort_values=lambda value: next(iter(""))),
            "(?s)on the value 1.*StopIteration",
        ),
        (
            Step(build_mapper(("a", "x" * 2**21)), collect_values, sort_values=True),
            "A value to be sorted is larger",
        ),
        (Step(lambda *_: [("a", TwoArgumentError(1, 2))], collect_values), "cannot be unpickled"),
        (Step(batch_mapper=emit_nanoseconds, reducer=collect_values), r"a column of timestamp\[ns\]"),
        (
            Step(TWO_VALUE_MAPPER, lambda key, values: sum(values)),
            "reducer failed on the key 'a':\nExpected .* returned 3",
        ),
        (
            Step(TWO_VALUE_MAPPER, collect_values, lambda key, values: [(key.upper(), 1)]),
            "changed the key to 'A'",
        ),
        (
            Step(TWO_VALUE_MAPPER, collect_values, lambda key, values: (key, 1)),
            "Expected an iterable of pairs",
        ),
        (
            Step(TWO_VALUE_MAPPER, collect_values, partitioner=lambda key, count: count),
            "must return an int from 0 to 0",
        ),
        (Step(TWO_VALUE_MAPPER, collect_values, partitioner=lambda key, count: 0.0), "must return an int"),
        (
            Step(TWO_VALUE_MAPPER, collect_values, partition_by=lambda key: key[5]),
            "(?s)on the key 'a'.*IndexError",
        ),
        (Step(build_mapper(("a", "1")), Sum()), "'1' cannot be summed"),
        (Step(build_mapper(("a", (1,)), ("a", (1, 2))), Sum()), "of equal length"),
        (Step(build_mapper(("a", {})), Distinct()), "A dict cannot be sorted as a value"),
        (Step(lambda *_: [("a", (x for x in ""))], collect_values), "generator cannot be pickled"),
        (
            Step(lambda *_: [task.count(str(n)) for n in range(2000)], collect_values),
            "more than 1000 counters",
        ),
        (Step(lambda *_: task.count("n", 2**63), collect_values), "overflows 64 bits"),
        (Step(batch_mapper=lambda batch: batch, reducer=collect_values), r"the columns \['line'\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_user_errors_have_specific_messages(tmp_path, step, expected_message):
    with pytest.raises(JobError, match=expected_message):
        run_steps(tmp_path, step)


def test_corrupt_block_is_detected_even_if_the_reducer_swallows_errors(tmp_path):
    def swallow_errors(key, values):
        try:
            yield key, sum(values)
        except Exception:
            yield key, 0

    harness = StageHarness(
        tmp_path, [Step(lambda *_: (("k", n) for n in range(5000)), swallow_errors)], memory_bytes=4_000_000
    )
    harness.run_map_tasks("x")
    with Path(harness.map_outputs[0].path).open("r+b") as file:
        file.seek(-20, 2)
        file.write(b"XXXXXX")
    with pytest.raises(CorruptSegmentError) as exception_info:
        harness.run_reduce_tasks()
    assert exception_info.value.map_attempt == "map-0"


def test_only_a_mapper_that_changes_its_output_changes_its_checksum(tmp_path):
    def compute_checksum(mapper):
        harness = StageHarness(tmp_path, [Step(mapper, collect_values)], partitions=3)
        harness.run_map_tasks("a\nb\nc")
        return harness.results[0].checksum

    assert compute_checksum(lambda _, line: [(line, 1)]) == compute_checksum(lambda _, line: [(line, 1)])
    assert compute_checksum(lambda _, line: [(line, time.time())]) != compute_checksum(
        lambda _, line: [(line, time.time())]
    )


def test_hot_keys_are_counted_before_they_are_combined(tmp_path):
    harness = StageHarness(tmp_path, [Step(lambda _, line: [(word, 5) for word in line.split()], Sum())])
    assert harness.run("a b a a") == [[("a", 15), ("b", 5)]]
    assert [
        (hot_key.key, hot_key.record_count) for result in harness.results for hot_key in result.hottest_keys
    ] == [
        ("'a'", 3),
        ("'b'", 1),
    ]


def test_counters_and_hot_keys(tmp_path):
    def mapper(_, line):
        task.count("lines")
        return [(word, 1) for word in line.split()]

    harness = StageHarness(
        tmp_path, [Step(mapper, lambda key, ones: [(key, sum(ones))])], format="text", memory_bytes=100_000
    )
    assert harness.run("a b a\n" * 100, "a c\n") == [b"a\t201\nb\t100\nc\t1\n"]
    assert harness.counters | {"podfold.shuffle_bytes": 0} == {
        "lines": 101,
        "podfold.input_bytes": 604,
        "podfold.input_records": 101,
        "podfold.map_output_records": 302,
        "podfold.output_bytes": 16,
        "podfold.output_records": 3,
        "podfold.reduce_keys": 3,
        "podfold.shuffle_bytes": 0,
        "podfold.shuffle_records": 302,
    }
    assert [(hot_key.key, hot_key.record_count) for hot_key in harness.results[-1].hottest_keys[:2]] == [
        ("'a'", 201),
        ("'b'", 100),
    ]
