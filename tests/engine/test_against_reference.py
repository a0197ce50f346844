"""Random jobs match a sequential reference MapReduce for any split size, partitioning and memory budget."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podfold import Count, Distinct, Identity, Max, Mean, Min, Step, Sum, TopK
from tests.engine.stage_harness import StageHarness
from tests.engine.strategies import (
    deterministic_settings,
    floats,
    get_reference_sort_key,
    ints,
    key_strategies,
    numpy_numbers,
    pandas_timestamps,
    texts,
    value_strategies,
    zoned_datetimes,
)


def run_reference(mapper, reducer, lines):
    groups = {}
    for line in lines:
        for key, value in mapper(None, line):
            groups.setdefault(get_reference_sort_key(key), (key, []))[1].append(value)
    return [pair for _, (key, values) in sorted(groups.items()) for pair in reducer(key, iter(values))]


def build_reducer(function):
    return lambda key, values: [(key, value) for value in function(list(values))]


def sort_reprs(values):
    return sorted(map(repr, values))


def select_two_smallest(values):
    return sorted(values, key=get_reference_sort_key)[:2]


def select_distinct(values):
    return sorted(
        {get_reference_sort_key(value): value for value in values}.values(), key=get_reference_sort_key
    )


exact_numbers = st.sampled_from(
    [ints, st.integers(0, 1), st.booleans(), st.integers(-9, 9).map(lambda n: n / 2)]
)
mixed_numbers = st.just(st.integers(-9, 9) | st.integers(-9, 9).map(float))
orderable_values = st.sampled_from(
    [
        ints,
        floats,
        texts,
        ints | floats,
        st.tuples(ints, texts),
        st.tuples(floats, ints),
        zoned_datetimes,
        st.tuples(zoned_datetimes, floats),
        pandas_timestamps.filter(lambda value: value.tzinfo),
        numpy_numbers | floats,
    ]
)

# Each entry: Step arguments, strategies for valid values, a reference reducer, and a comparison key.
JOBS = {
    "reducer": (
        {"reducer": build_reducer(lambda values: [sort_reprs(values)])},
        value_strategies,
        lambda values: [sort_reprs(values)],
        repr,
    ),
    "ignoring values": (
        {"reducer": lambda key, values: [(key, 0)]},
        value_strategies,
        lambda values: [0],
        repr,
    ),
    "combiner": (
        {"reducer": build_reducer(select_two_smallest), "combiner": build_reducer(select_two_smallest)},
        key_strategies,
        select_two_smallest,
        get_reference_sort_key,
    ),
    "sort_values": (
        {"reducer": Identity(), "sort_values": True},
        key_strategies,
        lambda values: sorted(values, key=get_reference_sort_key),
        get_reference_sort_key,
    ),
    "sort function": (
        {"reducer": build_reducer(list), "sort_values": repr},
        value_strategies,
        lambda values: sorted(values, key=repr),
        repr,
    ),
    "sorted combiner": (
        {
            "reducer": build_reducer(lambda values: values[:2]),
            "combiner": build_reducer(lambda values: values[:2]),
            "sort_values": True,
        },
        key_strategies,
        select_two_smallest,
        get_reference_sort_key,
    ),
    "Sum": ({"reducer": Sum()}, exact_numbers | mixed_numbers, lambda values: [sum(values)], repr),
    "Sum of tuples": (
        {"reducer": Sum()},
        exact_numbers.map(lambda strategy: st.tuples(strategy, ints)),
        lambda values: [tuple(map(sum, zip(*values, strict=True)))],
        repr,
    ),
    "Sum as combiner": (
        {"reducer": build_reducer(lambda values: [sum(values)]), "combiner": Sum()},
        exact_numbers,
        lambda values: [sum(values)],
        repr,
    ),
    "Count": ({"reducer": Count()}, value_strategies, lambda values: [len(values)], repr),
    "Mean": (
        {"reducer": Mean()},
        mixed_numbers | st.just(st.integers(-999, 999)),
        lambda values: [sum(values) / len(values)],
        repr,
    ),
    "Min": (
        {"reducer": Min()},
        orderable_values,
        lambda values: [min(values, key=get_reference_sort_key)],
        get_reference_sort_key,
    ),
    "Max": (
        {"reducer": Max()},
        orderable_values,
        lambda values: [max(values, key=get_reference_sort_key)],
        get_reference_sort_key,
    ),
    "TopK": (
        {"reducer": TopK(3)},
        orderable_values,
        lambda values: sorted(values, key=get_reference_sort_key, reverse=True)[:3],
        get_reference_sort_key,
    ),
    "Distinct": ({"reducer": Distinct()}, key_strategies, select_distinct, get_reference_sort_key),
}
PARTITIONINGS = [
    {},
    {"total_order": True},
    {"partitioner": lambda key, count: hash(key) % count},
    {"partition_by": lambda key: key[:1] if isinstance(key, tuple) else key},
]


@deterministic_settings
@given(data=st.data())
@pytest.mark.parametrize("job_names", list(itertools.batched(JOBS, 5, strict=True)), ids="+".join)
def test_random_job_matches_the_reference(tmp_path, job_names, data):
    arguments, allowed_strategies, reduce_values, get_comparison_key = JOBS[
        data.draw(st.sampled_from(job_names))
    ]
    arguments = arguments | data.draw(st.sampled_from(PARTITIONINGS))
    keys = data.draw(st.lists(data.draw(key_strategies), min_size=1, max_size=20))
    values = data.draw(st.lists(data.draw(allowed_strategies), min_size=1, max_size=8))
    rng = random.Random(data.draw(st.integers(0, 99)))
    lines = [str(rng.randrange(10**6)) for _ in range(rng.choice([0, 3, 40]))]

    def mapper(_, line):
        line_rng = random.Random(line)
        for _ in range(line_rng.choice([0, 1, 2, 30])):
            yield line_rng.choice(keys), line_rng.choice(values)

    harness = StageHarness(
        tmp_path,
        [Step(mapper, **arguments)],
        partitions=rng.choice([1, 2, 7]),
        memory_bytes=rng.choice([4_000, 200_000, 2_000_000, 10**9]),
        compress=rng.random() < 0.3,
        input_options={"split_size": rng.choice([40, 150, 10**6])},
    )
    parts = harness.run("\n".join(lines))

    def normalize_pairs(pairs):
        return [(get_reference_sort_key(key), get_comparison_key(value)) for key, value in pairs]

    expected = normalize_pairs(run_reference(mapper, build_reducer(reduce_values), lines))
    actual = [normalize_pairs(part) for part in parts]
    for part in actual:
        partition_keys = {key for key, _ in part}
        assert part == [pair for pair in expected if pair[0] in partition_keys]
    assert sum(map(len, actual)) == len(expected)
    if "total_order" in arguments:
        assert list(itertools.chain(*actual)) == expected
    assert harness.counters.get("podfold.reduce_keys", 0) == len({key for key, _ in expected})


@pytest.mark.parametrize("memory_bytes", [3_000_000, 10**9])
@pytest.mark.parametrize("name", ["reducer", "combiner", "sort_values", "Sum", "TopK"])
def test_many_batches_spills_and_merge_passes(tmp_path, name, memory_bytes):
    arguments, _, reduce_values, _ = JOBS[name]
    lines = [str(number) for number in range(60)]

    def mapper(_, line):
        line_rng = random.Random(line)
        for _ in range(1000):
            yield (
                f"k{int(line_rng.paretovariate(0.3)) % 10**7}",
                1 if int(line) < 45 else line_rng.randrange(1000),
            )

    harness = StageHarness(
        tmp_path, [Step(mapper, **arguments)], 2, memory_bytes, input_options={"split_size": 90}
    )
    actual = sorted(itertools.chain(*harness.run("\n".join(lines))), key=lambda pair: pair[0])
    assert actual == run_reference(mapper, build_reducer(reduce_values), lines)
