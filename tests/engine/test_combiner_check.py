"""A combiner that changes the reducer's numeric result is refused, and a valid one is unaffected."""

import itertools
import math
import random
import statistics
import threading
import time
from collections import Counter

import numpy as np
import pytest

from podfold import JobError, Step, Sum, task, testing
from podfold.common.errors import RetryableError
from podfold.engine.shuffle import combiner_check
from tests.engine.stage_harness import StageHarness


def build_reducer(function):
    return lambda key, values: [(key, function(list(values)))]


def run_values(values, reducer, combiner=None, **step_arguments):
    step = Step(None, reducer, combiner or reducer, **step_arguments)
    return testing.run(step, [("key", value) for value in values])


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (len, [1, 1, 1]),
        (len, [1]),
        (lambda values: time.sleep(0.4) or len(values), [1]),
        (len, ["a", "b"]),
        (len, [None, None]),
        (len, [0.25, 0.5]),
        (len, [1e18, 2e18]),
        (lambda values: len(set(values)), ["a", "b"]),
        (lambda values: len(set(values)), [2.5, 19.99]),
        (statistics.fmean, [1, 1, 1, 1, 4]),
        (statistics.fmean, [1.7e9 + 0.5, 1.7e9 + 1.5]),
        (statistics.median, [1, 5]),
        (lambda values: round(statistics.fmean(values), 2), [1.25, 7.5]),
        (lambda values: np.mean(values, axis=0), [np.zeros(2), np.ones(2)]),
        (lambda values: sum(value * value for value in values), [1, 1]),
        (lambda values: max(values) - min(values), [3, 4]),
        (lambda values: (max(value[0] for value in values), len(values)), [(5, 1), (6, 1)]),
        (lambda values: {"rows": len(values), "time": time.time()}, [{}, {}]),
    ],
)
def test_invalid_combiner_is_refused(function, values):
    with pytest.raises(
        JobError, match=r"(?s)combiner changes the reducer's result.*Count\(\).*Mean\(\)"
    ) as exception_info:
        run_values(values, build_reducer(function))
    assert not isinstance(exception_info.value, RetryableError)


@pytest.mark.parametrize(
    ("reducer", "combiner"),
    [
        (build_reducer(len), build_reducer(sum)),
        (build_reducer(sum), build_reducer(len)),
        (build_reducer(len), Sum()),
    ],
)
def test_invalid_separate_combiner_is_refused(reducer, combiner):
    with pytest.raises(JobError, match="combiner changes"):
        run_values([1, 1, 1], reducer, combiner)


@pytest.mark.parametrize("threshold", [3, 1000])
def test_threshold_filter_is_refused(threshold):
    def reducer(key, values):
        if (total := sum(values)) >= threshold:
            yield key, total

    with pytest.raises(JobError, match="combiner changes"):
        run_values([1, 1], reducer)


def test_mean_is_refused_if_only_one_key_has_different_values():
    reducer = build_reducer(statistics.fmean)
    pairs = [(index // 2, 1) for index in range(5000)] + [(1234, 7)]
    with pytest.raises(JobError, match="For the key 1234"):
        testing.run(Step(None, reducer, reducer), pairs)


def test_mean_is_refused_if_values_differ_only_between_map_tasks(tmp_path):
    reducer = build_reducer(statistics.fmean)
    step = Step(lambda _, line: [("key", int(value)) for value in line], reducer, reducer)
    with pytest.raises(JobError, match="combiner changes"):
        StageHarness(tmp_path, [step], input_options={"split_size": 4}).run("111\n5\n")


def get_unique_sum(values):
    assert len(set(values)) == len(values)
    return sum(values)


def add_in_place(values):
    for value in values[1:]:
        values[0] += value
    return values[0]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (sum, [0.1, 0.2, 0.3]),
        (lambda values: list(itertools.accumulate(values))[-1], [1e16, -1e16, 1.0, 0.1]),
        (sum, [np.float32(0.1), np.float32(0.7)]),
        (lambda values: float(np.sum(values, dtype=np.float32)), [0.1, 0.7, 1e-3]),
        (lambda values: round(sum(values), 2), [0.004, 1.117]),
        (lambda values: round(sum(values)), [0.4, 1.3]),
        (sum, [math.nan, 1.0, math.inf]),
        (max, [math.nan, 1.0, 2.0]),
        (math.prod, [10**400, 3]),
        (lambda values: values[0], [1, 2, 3]),
        (lambda values: values[-1], [1, 2, 3]),
        (lambda values: max(values, key=lambda value: value[0]), [(1, 5), (1, 6)]),
        (lambda values: list(set().union(*values)), [[0, 8], [16, 24]]),
        (get_unique_sum, [1, 2, 4]),
        (add_in_place, [Counter(a=1), Counter(a=2, b=1)]),
        (add_in_place, [[1], [2]]),
    ],
)
def test_valid_combiner_is_accepted(function, values):
    reducer = build_reducer(function)
    expected = testing.run(Step(None, reducer), [("key", value) for value in values])
    [(_, result)] = run_values(values, reducer)
    assert repr(result) == repr(expected[0][1]) or sorted(result) == sorted(expected[0][1])


def test_rounded_weighted_mean_is_accepted():
    def merge_means(values):
        count = sum(weight for weight, _ in values)
        return count, round(sum(weight * mean for weight, mean in values) / count, 3)

    assert run_values([(1, 2), (1, 55)], build_reducer(merge_means)) == [("key", (2, 28.5))]


def test_random_choice_is_accepted():
    for _ in range(20):
        assert run_values([1, 2, 3], build_reducer(random.choice))[0][1] in (1, 2, 3)


def test_ill_conditioned_variance_is_accepted():
    def add_moments(values):
        return tuple(list(itertools.accumulate(column))[-1] for column in zip(*values, strict=True))

    def compute_deviation(values):
        count, total, squares = add_moments(values)
        return math.sqrt(abs(squares / count - (total / count) ** 2))

    rng = random.Random(0)
    pairs = [(index // 2, (1, value := 1e6 + rng.random(), value * value)) for index in range(40)]
    assert (
        len(testing.run(Step(None, build_reducer(compute_deviation), build_reducer(add_moments)), pairs))
        == 20
    )


def test_sorted_values_are_respected():
    def take_two(key, values):
        return [(key, value) for value in itertools.islice(values, 2)]

    assert run_values([1, 3, 2], take_two, sort_values=lambda value: -value) == [("key", 3), ("key", 2)]


def test_check_has_no_side_effects(tmp_path, capfd):
    ranks = itertools.count(1)
    with (tmp_path / "inherited").open("w", buffering=1) as inherited_file:

        def reducer(key, values):
            task.count("calls")
            print("reduced", key)
            if key == "b":
                inherited_file.write(key)
                inherited_file.flush()
            with (tmp_path / "appended").open("a") as file:
                file.write(key)
            yield key, (next(ranks), sum(values))

        result = testing.run(
            Step(None, reducer, build_reducer(sum)), [("a", 1), ("a", 2), ("b", 1), ("b", 5)]
        )
    assert result == [("a", (1, 3)), ("b", (2, 6))]
    assert result.counters == {"calls": 2}
    assert capfd.readouterr().out == "reduced a\nreduced b\n"
    assert [(tmp_path / name).read_text() for name in ("inherited", "appended")] == ["b", "ab"]


@pytest.mark.parametrize(
    "transform", [lambda n: n, lambda n: n % 2, lambda n: n % 3, lambda n: min(n, 1), lambda n: n // 5]
)
def test_stateful_reducer_is_accepted(transform):
    ranks = itertools.count()
    reducer = build_reducer(lambda values: (transform(next(ranks)), sum(values)))
    assert run_values([1, 2], reducer, build_reducer(sum)) == [("key", (0, 3))]


def test_reducer_that_hangs_on_a_test_group_is_accepted(monkeypatch):
    monkeypatch.setattr(combiner_check, "_TIMEOUT_SECONDS", 0.2)
    reducer = build_reducer(lambda values: threading.Event().wait() if len(values) > 2 else sum(values))
    assert run_values([1, 2], reducer) == [("key", 3)]
