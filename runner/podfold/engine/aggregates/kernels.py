"""The built-in aggregates: a vectorized kernel for native columns, and a combiner for all other values."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar.serialization import SERIALIZED_TYPE
from podfold.columnar.values import (
    Column,
    build_tuple_array,
    convert_to_array,
    convert_to_list,
    is_number,
    repeat_item,
    widen_integers,
)
from podfold.engine.aggregates.aggregator import Aggregator, GroupedValues
from podfold.engine.aggregates.summation import divide_sum, sum_values
from podfold.engine.aggregates.value_order import select_greatest, select_least
from podfold.job.aggregates import Count, Distinct, Identity, Max, Mean, Min, Sum, TopK
from podfold.job.step import Pair


def create_sum_aggregator(_: Sum) -> Aggregator:
    return Aggregator(_compute_sums, _combine_sum, _has_non_numeric_type)


def create_count_aggregator(_: Count) -> Aggregator:
    return Aggregator(_compute_sums, _combine_sum, prepare_values=lambda values: repeat_item(1, len(values)))


def create_mean_aggregator(_: Mean) -> Aggregator:
    return Aggregator(
        _compute_sums,
        _combine_sum,
        _has_non_numeric_type,
        prepare_values=_attach_counts,
        finalize_values=_compute_means,
    )


def create_min_aggregator(_: Min) -> Aggregator:
    return Aggregator(functools.partial(_compute_extrema, np.fmin), select_least, compares_values=True)


def create_max_aggregator(_: Max) -> Aggregator:
    kernel = functools.partial(_compute_extrema, np.maximum)
    return Aggregator(kernel, functools.partial(select_greatest, 1), compares_values=True)


def create_top_k_aggregator(top_k: TopK) -> Aggregator:
    return Aggregator(combine_function=functools.partial(select_greatest, top_k.n), compares_values=True)


def create_distinct_aggregator(_: Distinct) -> Aggregator:
    # `sorts_values` makes the value part of the encoded key, so each distinct value has its own group ID.
    return Aggregator(lambda grouped: grouped.values.take(_find_first_rows(grouped)))


def create_identity_aggregator(_: Identity) -> Aggregator:
    return Aggregator()


def accumulate_groups(
    operation: np.ufunc, accumulators: np.ndarray[Any, Any], grouped: GroupedValues
) -> pa.Array:
    """Apply `operation` to each value of `grouped` and the item of `accumulators` at its group ID."""
    values, start = grouped.values.to_numpy(zero_copy_only=False), 0
    with np.errstate(all="ignore"):  # As in Python, floats may overflow to infinity or become NaN.
        for group_ids in grouped.group_ids:
            operation.at(
                accumulators, group_ids, values[start : start + len(group_ids)].astype(accumulators.dtype)
            )
            start += len(group_ids)
    return pa.array(accumulators)


def _find_first_rows(grouped: GroupedValues) -> np.ndarray[Any, Any]:
    """Return the index of each group's first value in `grouped`."""
    rows, end = np.empty(len(grouped.counts), np.int64), len(grouped.values)
    for group_ids in reversed(grouped.group_ids):
        rows[group_ids[::-1]] = np.arange(end - 1, end - 1 - len(group_ids), -1)
        end -= len(group_ids)
    return rows


def _compute_sums(grouped: GroupedValues) -> pa.Array | None:
    """Return the sum of each group, or None if the values are not numeric or int64 could overflow."""
    values = grouped.values
    if pa.types.is_struct(values.type):
        fields = [_compute_sums(grouped._replace(values=field)) for field in values.flatten()]
        return None if any(field is None for field in fields) else build_tuple_array(fields)
    if pa.types.is_floating(values.type):
        return accumulate_groups(np.add, np.zeros(len(grouped.counts)), grouped)
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        minimum, maximum = int(numbers.min()), int(numbers.max())
        if max(maximum, -minimum) * len(numbers) >= 2**63:  # numpy would wrap around.
            return None
        if minimum == maximum:
            return pa.array(grouped.counts * minimum)
        return accumulate_groups(np.add, np.zeros_like(grouped.counts), grouped)
    return None


def _has_non_numeric_type(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type):
        return any(map(_has_non_numeric_type, values.flatten()))
    return not is_number(values)


def _compute_extrema(operation: np.ufunc, grouped: GroupedValues) -> pa.Array | None:
    if not is_number(grouped.values):
        return None
    return accumulate_groups(operation, grouped.values.to_numpy()[_find_first_rows(grouped)], grouped)


def _combine_sum(key: object, values: Iterable[Any]) -> Iterator[Pair]:
    yield key, sum_values(list(values))


def _attach_counts(values: Column) -> Column:
    """Return `(value, 1)` for each of `values`: the partial state of a mean."""
    array = convert_to_array(values)
    if array.type == SERIALIZED_TYPE:
        return [(value, 1) for value in convert_to_list(array)]
    return build_tuple_array([widen_integers(array), pa.array(np.ones(len(array), np.int64))])


def _compute_means(totals: Column) -> Column:
    return [divide_sum(total, count) for total, count in convert_to_list(totals)]
