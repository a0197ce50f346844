"""The run-time check that a combiner does not change the reducer's numeric result.

A task samples real values of some keys. When it ends, an isolated process builds small groups from them,
such as [a, a, b], and compares the reducer's output with and without the combiner. The job is refused only
for a reproducible difference that randomness, state, value order and rounding do not explain.
"""

import contextlib
import copy
import datetime as dt
import itertools
import math
import numbers
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar.serialization import pickle_value
from podfold.columnar.values import convert_to_list
from podfold.common.errors import JobError
from podfold.common.limits import KIB, MIB
from podfold.engine.context import ProgressTracker
from podfold.engine.shuffle.blocks import KeyGroupBlock
from podfold.engine.shuffle.secondary_sort import sort_value_list
from podfold.engine.udf.calls import convert_to_pairs, format_repr
from podfold.engine.udf.isolation import call_isolated, set_isolated_timeout
from podfold.job.step import Function, Pair, Step

# The finite numbers of one output, by their path through its containers. None for an output without pairs.
type Numbers = dict[tuple[Any, ...], Any] | None

_MAX_DEPTH = 6
_MAX_ITEMS = 256
_FLOAT64_TOLERANCE = Fraction(1, 10**13)
_FLOAT32_TOLERANCE = Fraction(1, 10**5)
# A difference must exceed the variation between runs of the same computation by this factor.
_NOISE_FACTOR = 10
_MAX_PERTURBATION_ULPS = 8


def extract_numbers(pairs: list[Any]) -> Numbers:
    """Return the finite numbers in `pairs` by their path, or None if `pairs` is empty."""
    return dict(_iterate_numbers([tuple(pair) for pair in pairs], ())) if pairs else None


def _iterate_numbers(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dt.timedelta):
        value = value.total_seconds()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, numbers.Real | Decimal):
        if isinstance(value, int) or math.isfinite(value):
            yield path, value
    elif len(path) < _MAX_DEPTH:
        for label, item in itertools.islice(_iterate_children(value), _MAX_ITEMS):
            yield from _iterate_numbers(item, (*path, label))


def _iterate_children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        # Positions correspond only between sequences of equal length.
        yield from (((index, len(value)), item) for index, item in enumerate(value))
    elif fields := getattr(value, "__dataclass_fields__", None):
        yield from ((name, getattr(value, name)) for name in fields)


def has_result_difference(
    expected_runs: Sequence[Numbers], actual_runs: Sequence[Numbers], inputs: list[Any]
) -> bool:
    """Return whether some number differs between all `expected_runs` and all `actual_runs`.

    `inputs` are the values that the runs may have rounded.
    """
    expected, actual = ([run for run in runs if run is not None] for runs in (expected_runs, actual_runs))
    if not expected or not actual:
        # One side filters the key out. That counts if the other always yields numbers.
        return all(expected_runs) or all(actual_runs)
    if len(expected) < len(expected_runs) or len(actual) < len(actual_runs):
        return False
    if sorted(map(Fraction, expected[0].values())) == sorted(map(Fraction, actual[0].values())):
        return False  # The same numbers, possibly in another order.
    input_digits = max(
        (_count_decimal_digits(number) for _, number in _iterate_numbers(inputs, ())), default=0
    )
    return any(
        _has_range_gap([run[path] for run in expected], [run[path] for run in actual], input_digits)
        for path in expected[0]
        if all(path in run for run in expected + actual)
    )


def _has_range_gap(expected: list[Any], actual: list[Any], input_digits: int) -> bool:
    results = expected + actual
    (expected_min, expected_max), (actual_min, actual_max) = (
        (min(map(Fraction, side)), max(map(Fraction, side))) for side in (expected, actual)
    )
    gap = max(actual_min - expected_max, expected_min - actual_max)
    if gap <= 0:
        return False
    relative_tolerance = _FLOAT32_TOLERANCE if all(map(_is_float32, results)) else _FLOAT64_TOLERANCE
    tolerance = relative_tolerance * max(abs(expected_max), abs(actual_max))
    tolerance += _NOISE_FACTOR * (expected_max - expected_min + actual_max - actual_min)
    if (result_digits := max(map(_count_decimal_digits, results))) or input_digits:
        tolerance += Fraction(2, 10**result_digits)  # The reducer may call round().
    return gap > tolerance


def _is_float32(number: Any) -> bool:
    with np.errstate(over="ignore"):
        return isinstance(number, float) and float(np.float32(number)) == number


def _count_decimal_digits(number: Any) -> int:
    """Return the number of digits after the decimal point in the shortest representation of `number`."""
    if not isinstance(number, float | Decimal):
        return 0
    return max(0, -int(Decimal(str(number)).normalize().as_tuple().exponent))


def perturb_floats(value: Any, rng: random.Random) -> Any:
    """Return `value` with each float changed by a few ULPs, to expose results that amplify rounding."""
    return scale_floats(
        value, lambda epsilon: 1 + rng.randint(-_MAX_PERTURBATION_ULPS, _MAX_PERTURBATION_ULPS) * epsilon
    )


def scale_floats(value: Any, get_factor: Callable[[Any], Any]) -> Any:
    """Return `value` with each float multiplied by `get_factor(epsilon)`, given the epsilon of its type."""
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind == "f":
        return value * get_factor(np.finfo(dtype).eps)
    if type(value) is float:
        return value * get_factor(sys.float_info.epsilon)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [scale_floats(item, get_factor) for item in value])
    if type(value) is list:
        return [scale_floats(item, get_factor) for item in value]
    if isinstance(value, dict):
        scaled = value.copy()
        for name, item in value.items():
            scaled[name] = scale_floats(item, get_factor)
        return scaled
    return value


_SAMPLES_PER_BLOCK = 12
_TARGET_SAMPLE_COUNT = 12
_MAX_SAMPLE_BYTES = 8 * MIB

# No further group is tested after either budget is spent.
_CPU_BUDGET_SECONDS = 0.01
_WALL_BUDGET_SECONDS = 0.3
# Bounds the cost of a slow reducer. The longer timeout applies only after a difference was observed.
_TIMEOUT_SECONDS = 1
_CONFIRMATION_TIMEOUT_SECONDS = 30
_CONFIRMATION_RUNS = 24

# A threshold filter shows only in a group large enough to pass it.
_MAX_REPETITIONS = 2048
_MAX_REPEATED_BYTES = 256 * KIB


class _Sample(NamedTuple):
    key: Any
    first_value: Any
    second_value: Any


class _TestCase(NamedTuple):
    """Indexes into a sample's two values. `combined` passes through the combiner and `remaining` does not."""

    combined: tuple[int, ...]
    remaining: tuple[int, ...]
    combines_twice: bool = False  # Whether the combiner also runs on its output plus `remaining`.
    repetitions: int = 1  # How many map tasks produce `combined`.


_TEST_CASES = (
    _TestCase((0, 0), (1,)),
    _TestCase((1, 1), (0,), combines_twice=True),
    _TestCase((0, 1), ()),
    _TestCase((0, 0, 0, 0, 1, 1), (1,)),
)


class CombinerCheck:
    """Samples the groups of one task, and tests `combiner` against the reducer of `step` on them."""

    def __init__(self, step: Step, combiner: Function, progress: ProgressTracker) -> None:
        self._step, self._combiner, self._progress = step, combiner, progress
        self._varied_samples: list[_Sample] = []  # Their two values differ, which a mean needs.
        self._uniform_samples: list[_Sample] = []
        self._block_count = 0
        self._sample_bytes = 0

    @property
    def has_varied_samples(self) -> bool:
        return bool(self._varied_samples)

    def sample_block(self, block: KeyGroupBlock) -> None:
        """Copy a few keys of `block`, with two values each."""
        self._block_count += 1
        # Sampling blocks 1, 2, 4, ... covers the key range at logarithmic cost.
        is_sampled_block = self._block_count.bit_count() == 1
        if block.counts is not None and (
            is_sampled_block or len(self._varied_samples) < _TARGET_SAMPLE_COUNT
        ):
            differs_from_next = _compare_adjacent_values(block.values)
            differs_from_next[block.offsets[1:-1] - 1] = False
            self._varied_samples += self._copy_samples(block, np.flatnonzero(differs_from_next), 1)
        if is_sampled_block:
            self._uniform_samples += self._copy_samples(block, block.offsets[:-1], 0)

    def _copy_samples(
        self, block: KeyGroupBlock, value_indexes: Any, second_value_offset: int
    ) -> list[_Sample]:
        if not len(value_indexes) or self._sample_bytes > _MAX_SAMPLE_BYTES:
            return []
        sample_count = min(len(value_indexes), _SAMPLES_PER_BLOCK)
        indexes = value_indexes[np.linspace(0, len(value_indexes) - 1, sample_count).astype(np.int64)]
        rows = np.searchsorted(block.offsets, indexes, side="right") - 1
        keys = None if block.keys is None else block.keys.take(rows)
        first_values = KeyGroupBlock(block.encoded_keys.take(rows), keys, None, block.values.take(indexes))
        second_values = block.values.take(indexes + second_value_offset)
        self._sample_bytes += first_values.estimated_bytes
        arrays = first_values.get_keys(), first_values.values, second_values
        return list(map(_Sample, *map(convert_to_list, arrays), strict=True))

    def verify(self) -> None:
        """Raise JobError if the combiner changes the reducer's result for a sampled key."""
        if not (self._varied_samples or self._uniform_samples):
            return
        difference = call_isolated(self._find_difference, _TIMEOUT_SECONDS, self._progress.advance)
        self._varied_samples, self._uniform_samples = [], []
        if difference:
            raise JobError(
                f"The combiner changes the reducer's result. {difference}\n"
                "A combiner runs on any subset of a key's values, and on its own output. Remove `combiner`, "
                "or use `reducer = podfold.Count()` for a count and `reducer = podfold.Mean()` for a mean."
            )

    def _find_difference(self) -> str:
        """Return a description of the first confirmed difference, or "". Runs in the isolated process."""
        tester = _GroupTester(self._step, self._combiner)
        rng = random.Random(0)
        varied, uniform = (
            rng.sample(samples, len(samples)) for samples in (self._varied_samples, self._uniform_samples)
        )
        samples = [sample for pair in itertools.zip_longest(varied, uniform) for sample in pair if sample]
        cpu_deadline = time.process_time() + _CPU_BUDGET_SECONDS
        wall_deadline = time.monotonic() + _WALL_BUDGET_SECONDS
        for index, sample in enumerate(samples):
            for test_case in _TEST_CASES:
                # A function may reject a group that the data does not contain, such as one with duplicates.
                with contextlib.suppress(Exception, SystemExit):
                    if difference := tester.find_difference(sample, test_case):
                        return difference
                if time.monotonic() > wall_deadline or (index and time.process_time() > cpu_deadline):
                    return ""
        return ""


def _compare_adjacent_values(values: pa.Array) -> Any:
    """Return a boolean array that tells for each value but the last whether the next one differs."""
    if pa.types.is_struct(values.type):
        return np.logical_or.reduce(list(map(_compare_adjacent_values, values.flatten())))
    if pa.types.is_null(values.type):
        return np.zeros(len(values) - 1, np.bool_)
    return pc.not_equal(values[1:], values[:-1]).to_numpy(zero_copy_only=False)


class _GroupTester:
    """Runs the reducer with and without the combiner on test groups, in the isolated process."""

    def __init__(self, step: Step, combiner: Function) -> None:
        assert callable(step.reducer)
        self._sort_values = step.sort_values
        self._reducer, self._combiner = (
            function() if isinstance(function, type) else function for function in (step.reducer, combiner)
        )

    def find_difference(self, sample: _Sample, test_case: _TestCase) -> str:
        """Return a description of how the combiner changes the result of `test_case`, or ""."""
        key, *values = sample
        if not self._combine_values(key, [values[index] for index in test_case.combined]):
            repetitions = min(_MAX_REPETITIONS, _MAX_REPEATED_BYTES // len(pickle_value(values)) + 1)
            test_case = test_case._replace(repetitions=repetitions)
        group = self._build_group(values, test_case)
        expected = self._call_function(self._reducer, key, group)
        actual = self._reduce_combined(key, values, test_case)
        first_runs = [extract_numbers(expected)], [extract_numbers(actual)]
        if not has_result_difference(*first_runs, []):
            return ""
        rounded_inputs = values
        if not has_result_difference(*first_runs, values):
            if not self._is_scale_invariant(key, group, expected):
                return ""
            rounded_inputs = []
        set_isolated_timeout(_CONFIRMATION_TIMEOUT_SECONDS)
        if not self._confirm_difference(key, values, test_case, expected, actual, rounded_inputs):
            set_isolated_timeout(_TIMEOUT_SECONDS)
            return ""
        combined_values = [values[index] for index in test_case.combined]
        return (
            f"For the key {format_repr(key)} and the test values {format_repr(group)}, the reducer yields "
            f"{format_repr(expected)}. After the combiner has run on {format_repr(combined_values)}"
            f"{' and then on all values' if test_case.combines_twice else ''}, "
            f"it yields {format_repr(actual)}."
        )

    def _is_scale_invariant(self, key: Any, group: list[Any], expected: list[Pair]) -> bool:
        """Return whether the result ignores the magnitude of floats, as a count does but no rounded sum."""
        scaled_groups = [scale_floats(group, lambda _: 1024), scale_floats(group, lambda _: 1 / 1024)]
        return repr(scaled_groups[0]) != repr(group) and all(
            extract_numbers(self._call_function(self._reducer, key, scaled_group))
            == extract_numbers(expected)
            for scaled_group in scaled_groups
        )

    def _confirm_difference(
        self,
        key: Any,
        values: list[Any],
        test_case: _TestCase,
        expected: list[Pair],
        actual: list[Pair],
        rounded_inputs: list[Any],
    ) -> bool:
        """Repeat both computations with shuffled groups and with floats perturbed in their last bits."""
        rng = random.Random(0)
        expected_runs, actual_runs = [extract_numbers(expected)], [extract_numbers(actual)]
        for _ in range(_CONFIRMATION_RUNS):
            perturbed_values = [perturb_floats(value, rng) for value in values]
            group = self._build_group(perturbed_values, test_case)
            rng.shuffle(group)
            # A random call order keeps periodic state, such as a round-robin index, from looking constant.
            for is_combined in rng.sample([False, True], 2):
                if is_combined:
                    actual_runs.append(
                        extract_numbers(self._reduce_combined(key, perturbed_values, test_case))
                    )
                else:
                    expected_runs.append(extract_numbers(self._call_function(self._reducer, key, group)))
            if not has_result_difference(expected_runs, actual_runs, rounded_inputs):
                return False
        return True

    def _build_group(self, values: list[Any], test_case: _TestCase) -> list[Any]:
        return [values[index] for index in test_case.combined * test_case.repetitions + test_case.remaining]

    def _reduce_combined(self, key: Any, values: list[Any], test_case: _TestCase) -> list[Pair]:
        group = (
            self._combine_values(key, [values[index] for index in test_case.combined]) * test_case.repetitions
        )
        group += [values[index] for index in test_case.remaining]
        return self._call_function(
            self._reducer, key, self._combine_values(key, group) if test_case.combines_twice else group
        )

    def _combine_values(self, key: Any, values: list[Any]) -> list[Any]:
        return [value for _, value in self._call_function(self._combiner, key, values)]

    def _call_function(self, function: Function, key: Any, values: list[Any]) -> list[Pair]:
        """Call `function` as the engine does: on sorted copies, and never on an empty group."""
        if not values:
            return []
        if self._sort_values:
            values = sort_value_list(values, self._sort_values if callable(self._sort_values) else None)
        return list(_copy_items(convert_to_pairs(function(key, iter(list(_copy_items(values)))))))


def _copy_items(items: Iterable[Any]) -> Iterator[Any]:
    """Copy items separately. A deep copy of the list would keep repeated items aliased."""
    return map(copy.deepcopy, items)
