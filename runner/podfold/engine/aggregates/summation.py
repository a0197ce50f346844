"""Addition for Sum() and Mean() of values that are not a numeric Arrow column."""

import itertools
import operator
from collections import Counter
from typing import Any

import numpy as np

from podfold.common.errors import JobError
from podfold.engine.udf.calls import format_repr

# Accumulator dtypes by `dtype.kind`, for numpy's dtypes and for pandas' nullable dtypes.
_WIDE_DTYPES = {"b": "int64", "i": "int64", "u": "int64", "f": "float64", "c": "complex128"}
_WIDE_NULLABLE_DTYPES = {"b": "Int64", "i": "Int64", "u": "Int64", "f": "Float64"}


def sum_values(values: list[Any]) -> Any:
    """Return the sum of the non-empty `values` in a type that does not overflow. No value is mutated."""
    value_types = set(map(type, values))
    if value_types <= {int, float, bool}:
        return sum(values)
    if all(issubclass(value_type, tuple) for value_type in value_types) and len(set(map(len, values))) == 1:
        return tuple(sum_values(list(items)) for items in zip(*values, strict=True))
    if value_types == {Counter}:
        return _sum_counters(values)
    for value in values:
        # `+` would concatenate these types.
        if value is None or isinstance(value, str | bytes | list | tuple):
            raise JobError(
                f"{format_repr(value)} cannot be summed. Expected numbers, or tuples of numbers of equal "
                "length. Convert text with int() or float()."
            )
    if any(issubclass(value_type, np.generic) for value_type in value_types):
        values = list(map(_widen_scalar, values))
    if any(hasattr(value_type, "astype") for value_type in value_types):
        return _sum_arrays(values)
    return _add_pairwise(values)


def divide_sum(total: Any, count: int) -> Any:
    """Return `total / count`, element by element for a tuple."""
    if isinstance(total, tuple):
        return tuple(divide_sum(item, count) for item in total)
    mean = total / count
    is_object_array = type(mean) is not float and any(dtype.kind == "O" for dtype in _get_dtypes(mean))
    if is_object_array and set(map(type, np.asarray(mean).flat)) == {float}:  # The sum exceeded int64.
        return mean.astype(np.float64)
    return mean


def _add_pairwise(values: list[Any]) -> Any:
    """Add adjacent items as a balanced tree. A left fold is quadratic if `+` copies a growing operand."""
    while len(values) > 1:
        sums = list(map(operator.add, values[::2], values[1::2], strict=False))
        values = sums + values[2 * len(sums) :]
    return values[0]


def _sum_counters(counters: list[Counter[Any]]) -> Counter[Any]:
    """Return the left fold of `+`, which drops counts that are not positive, in linear time."""
    if len(counters) == 1:
        return counters[0]
    first, second = (
        Counter({name: _widen_scalar(count) for name, count in counter.items()}) for counter in counters[:2]
    )
    total = first + second
    for name, count in itertools.chain.from_iterable(map(dict.items, counters[2:])):
        if (new_count := total.get(name, 0) + (count if type(count) is int else _widen_scalar(count))) > 0:
            total[name] = new_count
        else:
            total.pop(name, None)
    return total


def _widen_scalar(value: Any) -> Any:
    is_number = isinstance(value, np.generic) and value.dtype.kind in _WIDE_DTYPES
    return value.item() if is_number and not isinstance(value, float) else value


def _sum_arrays(values: list[Any]) -> Any:
    """Add arrays, Series or DataFrames in 64 bits, or as Python ints if the sum exceeds int64."""
    dtypes = set(itertools.chain.from_iterable(map(_get_dtypes, values)))
    if dtypes <= {np.dtype(np.float64)}:
        return _add_pairwise(values)
    with np.errstate(over="ignore"):
        total = _add_pairwise([_widen_array(value) for value in values])
    is_numeric = all(dtype.kind in _WIDE_DTYPES for dtype in dtypes)
    if is_numeric and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        # An int64 overflow changes the sum by a multiple of 2**64, far more than float64 rounding does.
        estimate = _add_pairwise([value * 1.0 for value in values])
        if np.count_nonzero((abs(estimate - total) > 2.0**63).sum()):
            return _add_pairwise([value.astype(object) if _get_dtypes(value) else value for value in values])
    return total


def _get_dtypes(value: Any) -> list[Any]:
    """Return the dtype of an array or Series, the column dtypes of a DataFrame, and [] for other values."""
    if not hasattr(type(value), "astype"):
        return []
    dtypes = value.dtypes if hasattr(type(value), "columns") else [getattr(value, "dtype", None)]
    return [dtype for dtype in dtypes if hasattr(dtype, "kind")]


def _widen_array(value: Any) -> Any:
    dtypes = _get_dtypes(value)
    wide_dtypes = list(map(_get_wide_dtype, dtypes))
    if all(map(operator.is_, wide_dtypes, dtypes, strict=True)):
        return value
    if len(set(wide_dtypes)) == 1:
        return value.astype(wide_dtypes[0])
    return value.astype(dict(zip(value.columns, wide_dtypes, strict=True)))


def _get_wide_dtype(dtype: Any) -> Any:
    wide_dtypes = _WIDE_DTYPES if isinstance(dtype, np.dtype) else _WIDE_NULLABLE_DTYPES
    if dtype.kind not in wide_dtypes:
        return dtype
    is_wide = dtype.kind != "u" and getattr(dtype, "itemsize", 8) >= (16 if dtype.kind == "c" else 8)
    return dtype if is_wide else wide_dtypes[dtype.kind]
