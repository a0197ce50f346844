"""Time zones, nanoseconds, NaN and narrow numeric types in keys and aggregates."""

import datetime as dt
import itertools
from collections import Counter, namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from podfold import Count, Distinct, Identity, JobError, Max, Mean, Min, Step, Sum, TopK, testing
from podfold.engine.shuffle.combiner import Combiner
from tests.engine.stage_harness import StageHarness
from tests.engine.strategies import OSLO

NAN = float("nan")
SUMMER_HOUR = dt.datetime(2026, 10, 25, 2, tzinfo=OSLO)
WINTER_HOUR = SUMMER_HOUR.replace(fold=1)
TIMESTAMP = pd.Timestamp("2026-01-01 00:00:00.000000001")
Event = namedtuple("Event", "time")


def run_pairs(directory, pairs, reducer, split_size=1000, partitions=1, **step_arguments):
    """Run a step whose mapper yields one of `pairs` per record. A `split_size` of 2 gives a task per pair."""
    step = Step(lambda _, line: [pairs[int(line)]], reducer, **step_arguments)
    harness = StageHarness(directory, [step], partitions, input_options={"split_size": split_size})
    return list(itertools.chain(*harness.run("\n".join(map(str, range(len(pairs)))))))


def aggregate_values(reducer, values):
    return [value for _, value in testing.run(Step(reducer=reducer), [("key", value) for value in values])]


@pytest.mark.parametrize("split_size", [2, 1000])
@pytest.mark.parametrize(
    "build_key",
    [lambda hour: hour, lambda hour: ("a", hour), Event, lambda hour: ((((hour,),),),), pd.Timestamp],
)
def test_repeated_hour_is_two_keys(tmp_path, split_size, build_key):
    summer_key, winter_key = build_key(SUMMER_HOUR), build_key(WINTER_HOUR)
    result = run_pairs(tmp_path, [(winter_key, 1), (summer_key, 1), (winter_key, 1)], Count(), split_size)
    assert repr(result) == repr([(summer_key, 1), (winter_key, 2)])


def test_hash_partitioner_sends_one_instant_to_one_partition(tmp_path):
    pairs = [(WINTER_HOUR, 1), (WINTER_HOUR.astimezone(dt.UTC), 1), (pd.Timestamp(WINTER_HOUR), 1)]
    result = run_pairs(tmp_path, pairs, Count(), 2, 31, partitioner=lambda key, count: hash(key) % count)
    assert [count for _, count in result] == [3]


def test_overridden_equality_does_not_merge_keys(tmp_path):
    class CaseInsensitiveText(str):
        def __eq__(self, other):
            return self.lower() == other.lower()

        def __hash__(self):
            return hash(self.lower())

    pairs = [(CaseInsensitiveText(text), 1) for text in "aA"]
    assert [count for _, count in run_pairs(tmp_path, pairs, Count())] == [1, 1]


def test_values_are_ordered_by_instant(tmp_path):
    earlier, later = SUMMER_HOUR.replace(minute=50), WINTER_HOUR.replace(minute=10)
    values = [WINTER_HOUR, later, earlier, SUMMER_HOUR]
    expected = [SUMMER_HOUR, earlier, WINTER_HOUR, later]
    assert repr(aggregate_values(Distinct(), values)) == repr(expected)
    assert repr(aggregate_values(TopK(4), values)) == repr(expected[::-1])
    assert repr(aggregate_values(Max(), values)) == repr([later])
    assert repr(aggregate_values(Min(), [[later], [earlier]])) == repr([[earlier]])
    result = run_pairs(tmp_path, [(0, value) for value in values], Identity(), sort_values=True)
    assert repr([value for _, value in result]) == repr(expected)


@pytest.mark.parametrize("split_size", [2, 1000])
def test_timestamp_keys_keep_nanoseconds(tmp_path, split_size):
    keys = [TIMESTAMP + pd.Timedelta(offset, "ns") for offset in (-1, 0, 1, 999)]
    result = run_pairs(tmp_path, [(key, 1) for key in reversed(keys)], Count(), split_size)
    assert result == [(key, 1) for key in keys]


@pytest.mark.parametrize("key", [TIMESTAMP.to_datetime64(), np.datetime64("20000-01-01")])
def test_datetime64_key_without_equal_datetime_is_refused(tmp_path, key):
    with pytest.raises(JobError, match="has nanoseconds or a year outside"):
        run_pairs(tmp_path, [(key, 1)], Count())


def test_nat_key_is_none(tmp_path):
    pairs = [(pd.NaT, 1), (np.datetime64("NaT", "ns"), 1), (TIMESTAMP, 1)]
    assert run_pairs(tmp_path, pairs, Count()) == [(None, 2), (TIMESTAMP, 1)]


def read_batch_values(values):
    """Return `values` as the batch_mapper of the next step receives them."""
    batches = []
    testing.run([Step(lambda *_: [(0, value) for value in values]), Step(batch_mapper=batches.append)], ["x"])
    return batches[0]["value"].to_pylist()


@pytest.mark.parametrize(
    "value", [TIMESTAMP, TIMESTAMP.tz_localize("UTC"), pd.Timedelta(1, "ns"), {"times": [None, TIMESTAMP]}]
)
def test_batch_mapper_receives_nanoseconds(value):
    assert read_batch_values([None, value]) == [None, value]


def test_batch_mapper_receives_both_repeated_hours():
    first, second = read_batch_values([SUMMER_HOUR, WINTER_HOUR])
    assert second.timestamp() - first.timestamp() == 3600


@pytest.mark.parametrize("first_value", [dt.date(2026, 1, 1), dt.datetime(2026, 1, 1)])
def test_batch_mapper_column_of_mixed_temporal_types_is_refused(first_value):
    with pytest.raises(JobError, match="do not fit an Arrow column"):
        read_batch_values([first_value, WINTER_HOUR])


@pytest.mark.parametrize("split_size", [2, 1000])
@pytest.mark.parametrize("container", [np.array, pd.Series, pd.DataFrame])
@pytest.mark.parametrize(
    ("dtype", "items"),
    [
        ("uint8", [200, 10]),
        ("int32", [2**31 - 1, -(2**31)]),
        ("int64", [2**62 + 1, -(2**63)]),
        ("uint64", [2**64 - 1, 1]),
        ("float16", [60000.0, 0.5]),
        ("float32", [2.0**127, 2.0**24 - 1]),
        ("bool", [True, False]),
    ],
)
def test_arrays_accumulate_in_wide_type(tmp_path, split_size, container, dtype, items):
    pairs = [("key", container(np.array(items, dtype)))] * 3
    [(_, total)] = run_pairs(tmp_path, pairs, Sum(), split_size)
    [(_, mean)] = run_pairs(tmp_path, pairs, Mean(), split_size)
    assert type(total) is type(pairs[0][1])
    assert np.ravel(total).tolist() == [3 * item for item in items]
    assert np.allclose(np.ravel(mean), np.array(items, float))


def test_scalars_and_nested_values_accumulate_in_wide_type():
    value = (np.float16(60000), np.float32(2.0**127), np.array(200, np.uint8), np.timedelta64(1, "ns"))
    [total] = aggregate_values(Sum(), [value] * 2)
    assert total == (120000, 2.0**128, 400, np.timedelta64(2, "ns"))
    assert isinstance(total[-1], np.timedelta64)
    assert aggregate_values(Sum(), [Counter(a=np.uint8(200))] * 3) == [Counter(a=600)]
    [series] = aggregate_values(Sum(), [pd.Series([200, None], dtype="UInt8")] * 2)
    assert series.equals(pd.Series([400, None], dtype="Int64"))


@pytest.mark.parametrize("nan", [NAN, np.float32("nan"), Decimal("NaN")])
@pytest.mark.parametrize("wrap", [lambda x: (x, "a"), lambda x: [x], lambda x: (0, [x]), Event])
def test_nested_nan_is_greatest_in_any_arrival_order(nan, wrap):
    ascending = [wrap(1.0), wrap(3.0), wrap(nan)]
    for values in itertools.permutations(ascending):
        assert repr(aggregate_values(Min(), values)) == repr(ascending[:1])
        assert repr(aggregate_values(Max(), values)) == repr(ascending[2:])
        assert repr(aggregate_values(TopK(2), values)) == repr(ascending[:0:-1])
        assert repr(aggregate_values(Distinct(), values * 2)) == repr(ascending)


def test_max_does_not_compare_elements_after_the_first_difference():
    [(score, _)] = aggregate_values(Max(), [(score, np.zeros(2)) for score in (1.0, NAN, 3.0)])
    assert score != score


def test_sum_of_counters_equals_counter_addition():
    counters = [Counter(a=-1, b=2, z=0), Counter(a=3), Counter(b=-5, c=1), Counter(b=1)]
    [total] = aggregate_values(Sum(), counters)
    assert dict(total) == dict(counters[0] + counters[1] + counters[2] + counters[3])


class CopyCountingSet(frozenset):
    copied_count = 0

    def __add__(self, other):
        CopyCountingSet.copied_count += len(self) + len(other)
        return CopyCountingSet(self | other)


def test_sum_does_not_copy_the_total_for_each_value(monkeypatch):
    monkeypatch.setattr(CopyCountingSet, "copied_count", 0)
    [total] = aggregate_values(Sum(), [CopyCountingSet([index]) for index in range(2048)])
    assert total == set(range(2048))
    assert CopyCountingSet.copied_count <= 2048 * 11


class HashCountingText(str):
    hash_count = 0

    def __hash__(self):
        HashCountingText.hash_count += 1
        return super().__hash__()


def test_sum_of_counters_is_linear(monkeypatch):
    counters = [Counter([HashCountingText(index)]) for index in range(1000)]
    monkeypatch.setattr(HashCountingText, "hash_count", 0)
    [total] = aggregate_values(Sum(), counters)
    assert total.total() == 1000
    assert HashCountingText.hash_count < 50 * 1000


def test_large_top_k_is_linear(tmp_path, monkeypatch):
    combined_counts = []
    combine_block = Combiner.combine_block

    def count_and_combine(self, block):
        combined_counts.append(len(block.values))
        return combine_block(self, block)

    monkeypatch.setattr(Combiner, "combine_block", count_and_combine)
    step = Step(lambda *_: ((0, index * 7919 % 40_000) for index in range(40_000)), TopK(20_000))
    [result] = StageHarness(tmp_path, [step], memory_bytes=8_000_000).run("x")
    assert [value for _, value in result] == list(range(39_999, 19_999, -1))
    assert sum(combined_counts) < 10 * 40_000
