"""The total order of values for Min(), Max() and TopK().

It is Python's `<`, with the two corrections that the key order has, at any depth of tuples and lists:
NaN is the greatest value, and aware datetimes compare by instant.
"""

import datetime as dt
import functools
import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar.serialization import SERIALIZED_TYPE
from podfold.job.step import Pair

# heapq.nlargest runs a Python loop per replaced item, so a full sort is faster below this input/output ratio.
_MIN_HEAP_RATIO = 16

_SEQUENCE_COMPARISONS = (tuple.__lt__, list.__lt__)
_CORRECTED_TYPES = (float, Decimal, dt.datetime, np.generic, tuple, list)


@functools.total_ordering
class _NanSortKey:
    """Equal only to itself, and greater than any other object."""

    def __lt__(self, other: object) -> bool:
        return False


_NAN_SORT_KEY = _NanSortKey()


def is_totally_ordered(values: pa.Array) -> bool:
    """Return whether the column's type and content prove that `<` needs no correction."""
    if pa.types.is_struct(values.type):
        return all(map(is_totally_ordered, values.flatten()))
    if pa.types.is_floating(values.type):
        return not np.isnan(values.to_numpy()).any()
    return bool(values.type != SERIALIZED_TYPE)


def select_least(key: object, values: Iterable[Any], *, is_ordered: bool = False) -> Iterator[Pair]:
    """Yield the least of `values`. `is_ordered` is the result of `is_totally_ordered` for their column."""
    items = list(values)
    yield key, min(items, key=_build_sort_key if not is_ordered and _needs_sort_key(items) else None)


def select_greatest(
    count: int, key: object, values: Iterable[Any], *, is_ordered: bool = False
) -> Iterator[Pair]:
    """Yield the `count` greatest of `values` in descending order. `is_ordered` is as in `select_least`."""
    items = list(values)
    sort_key: Any = _build_sort_key if not is_ordered and _needs_sort_key(items) else None
    if count > 1 and len(items) < count * _MIN_HEAP_RATIO:
        items.sort(key=sort_key, reverse=True)
    else:
        items = heapq.nlargest(count, items, sort_key)
    for value in items[:count]:
        yield key, value


def _needs_sort_key(items: list[Any]) -> bool:
    """Check one nesting level at a time, which is faster than building a sort key for each item."""
    item_types = set(map(type, items))
    other_types = item_types - {int, str, float, tuple, list}
    if other_types and any(issubclass(item_type, _CORRECTED_TYPES) for item_type in other_types):
        return True
    if float in item_types:
        floats = items if len(item_types) == 1 else [item for item in items if type(item) is float]
        if any(map(operator.ne, floats, floats, strict=True)):
            return True
    if item_types.isdisjoint((tuple, list)):
        return False
    if not item_types <= {tuple, list}:
        items = [item for item in items if type(item) is tuple or type(item) is list]
    return _needs_sort_key(list(itertools.chain.from_iterable(items)))


def _build_sort_key(value: Any) -> Any:
    if not isinstance(value, _CORRECTED_TYPES):
        return value
    if isinstance(value, tuple | list):
        if type(value).__lt__ not in _SEQUENCE_COMPARISONS:
            return value
        return (tuple if isinstance(value, tuple) else list)(map(_build_sort_key, value))
    if value.is_nan() if isinstance(value, Decimal) else value != value:
        return _NAN_SORT_KEY
    if isinstance(value, dt.datetime) and (offset := value.utcoffset()) is not None:
        # Datetimes that share a tzinfo compare by wall clock, which ignores `fold`.
        return value if type(value.tzinfo) is dt.timezone else value.replace(tzinfo=dt.timezone(offset))
    # numpy would round the other operand to this scalar's precision.
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "iuf" else value
