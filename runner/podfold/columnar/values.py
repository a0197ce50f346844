"""Lossless conversion between Python objects and Arrow columns.

Arrow coerces silently (`[1, 2.5]` to floats, tuples to lists), so a column is stored natively only if it has
one primitive type: None, bool, int, float, str, bytes, date, naive datetime, or equal-length tuples of such
columns as a struct. Any other column is serialized item by item. No array has nulls, except an array of type
null.
"""

import datetime as dt
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar import binary
from podfold.columnar.conversion import convert_to_pylist
from podfold.columnar.serialization import (
    SERIALIZED_TYPE,
    PickledValue,
    deserialize_values,
    serialize_values,
    unpickle_values,
)
from podfold.job.step import Pair

type Column = list[Any] | pa.Array

# Above these limits, a tuple is cheaper as one serialized item than as one column per field.
_MAX_TUPLE_ITEMS = 32
_MAX_TUPLE_DEPTH = 3

_FLAT_TYPES = {NoneType: pa.null(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary()}
_ARROW_TYPES = {**_FLAT_TYPES, dt.date: pa.date32()}
_NAIVE_TZINFO_AND_FOLD = (None, 0)


class PairBatch(NamedTuple):
    """A batch of pairs as two columns of equal length: the unit of transfer between the phases of a task."""

    keys: Column
    values: Column


def convert_to_array(column: Column) -> pa.Array:
    """Return `column` as a native array if that is lossless, and otherwise as a serialized array."""
    if not isinstance(column, list):
        return column
    array = build_primitive_array(column)
    return serialize_values(column) if array is None else array


def build_primitive_array(items: list[Any], depth: int = 0) -> pa.Array | None:
    """Return `items` as a native array, or None if that is lossy. `depth` is the tuple nesting level."""
    # A short prefix detects most mixed columns early.
    if any(len(set(map(type, sample))) != 1 for sample in (items[:64], items)):
        return None
    item_type = type(items[0])
    try:
        if item_type is int or item_type is float:
            format_code = "q" if item_type is int else "d"
            return pa.array(np.frombuffer(struct.pack(f"{len(items)}{format_code}", *items), format_code))
        if item_type is str and (text := "".join(items)).isascii():
            return binary.build_from_items(items, text.encode()).view(pa.string())
        if item_type is dt.datetime and all(
            map(_NAIVE_TZINFO_AND_FOLD.__eq__, map(attrgetter("tzinfo", "fold"), items))
        ):
            return pa.array(items, pa.timestamp("us"))
        if item_type in _ARROW_TYPES:
            return pa.array(items, _ARROW_TYPES[item_type])
    except struct.error, UnicodeEncodeError:  # An int that exceeds 64 bits, or a lone surrogate.
        return None
    return _build_primitive_tuple_array(items, depth) if item_type is tuple else None


def split_tuple_fields(items: list[tuple[Any, ...]]) -> list[list[Any]] | None:
    """Return one list per tuple index, or None unless all `items` are short tuples of the same length."""
    field_count = len(items[0])
    if not 0 < field_count <= _MAX_TUPLE_ITEMS or len(set(map(len, items))) > 1:
        return None
    return [list(map(itemgetter(index), items)) for index in range(field_count)]


def _build_primitive_tuple_array(items: list[tuple[Any, ...]], depth: int) -> pa.Array | None:
    if depth >= _MAX_TUPLE_DEPTH or (fields := split_tuple_fields(items)) is None:
        return None
    arrays = [build_primitive_array(field, depth + 1) for field in fields]
    return None if any(array is None for array in arrays) else build_tuple_array(arrays)


def build_tuple_array(fields: Sequence[pa.Array]) -> pa.Array:
    """Return the struct array that represents tuples of `fields`."""
    return pa.StructArray.from_arrays(fields, [str(index) for index in range(len(fields))])


def repeat_item(item: object, count: int) -> pa.Array:
    return pa.repeat(narrow_integers(convert_to_array([item]))[0], count)


def convert_to_list(column: Column) -> list[Any]:
    """Return the items of `column` as Python objects of their original types."""
    if isinstance(column, list):
        if PickledValue not in set(map(type, column)):
            return column
        unpickled = iter(unpickle_values(item for item in column if type(item) is PickledValue))
        return [next(unpickled) if type(item) is PickledValue else item for item in column]
    if column.type == SERIALIZED_TYPE:
        return deserialize_values(column)
    if pa.types.is_struct(column.type):
        return list(zip(*map(convert_to_list, column.flatten()), strict=True))
    items: list[Any] = column.to_numpy().tolist() if is_number(column) else convert_to_pylist(column)
    return items


def iterate_pairs(pair_batches: Iterable[PairBatch]) -> Iterator[Pair]:
    return itertools.chain.from_iterable(
        zip(convert_to_list(keys), convert_to_list(values), strict=True) for keys, values in pair_batches
    )


def is_serialized(array: pa.Array) -> bool:
    """Return whether `array`, or any field of it, contains serialized items."""
    return (
        any(map(is_serialized, array.flatten()))
        if pa.types.is_struct(array.type)
        else array.type == SERIALIZED_TYPE
    )


def is_number(array: pa.Array) -> bool:
    return bool(pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def is_flat(column: Column) -> bool:
    """Return whether `column` is an array of a scalar type that writers accept without conversion."""
    return not isinstance(column, list) and (is_number(column) or column.type in _FLAT_TYPES.values())


def narrow_integers(array: pa.Array) -> pa.Array:
    """Cast an int64 `array` to the smallest type that fits. Most shuffled ints are small counts."""
    if array.type != pa.int64() or not len(array):
        return array
    numbers = array.to_numpy()
    max_magnitude = max(int(numbers.max()), ~int(numbers.min()))
    return pa.array(numbers.astype(np.min_scalar_type(~max_magnitude), copy=False))


def widen_integers(array: pa.Array) -> pa.Array:
    return array.cast(pa.int64()) if pa.types.is_integer(array.type) else array


def concatenate_columns(arrays: Sequence[pa.Array]) -> pa.Array:
    """Concatenate `arrays`. If their types differ, widen integers and serialize anything else."""
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    arrow_types = {array.type for array in arrays}
    if len(arrow_types) > 1 and all(map(pa.types.is_integer, arrow_types)):
        widest_type = max(arrow_types, key=lambda arrow_type: arrow_type.bit_width)
        arrays = [array.cast(widest_type) for array in arrays]
    elif len(arrow_types) > 1:
        arrays = [
            array if array.type == SERIALIZED_TYPE else serialize_values(convert_to_list(array))
            for array in arrays
        ]
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def get_item_sizes(array: pa.Array) -> int | binary.IntegerArray:
    """Return the size in bytes of each item of `array`, or one int if its type has a fixed width."""
    if pa.types.is_struct(array.type):
        return sum(map(get_item_sizes, array.flatten()))
    if array.type in (pa.string(), pa.binary(), SERIALIZED_TYPE):
        return binary.get_lengths(array) + 4
    return int(array.type.byte_width) if is_number(array) or pa.types.is_temporal(array.type) else 1


def is_constant(array: pa.Array) -> bool:
    """Return True if a cheap check proves that all items of `array` are identical."""
    if pa.types.is_null(array.type):
        return True
    # Floats that compare equal can still differ: 0.0 and -0.0.
    if not is_flat(array) or pa.types.is_floating(array.type):
        return False
    return all(pc.all(pc.equal(sample, array[0])).as_py() for sample in (array[-64:], array))
