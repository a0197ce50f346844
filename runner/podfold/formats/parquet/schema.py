"""Schema inference and schema merging for Parquet output."""

import dataclasses
import reprlib
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import accumulate, chain
from types import NoneType
from typing import Any, Self
from uuid import UUID

import msgspec
import pyarrow as pa

from podfold.common.errors import JobError
from podfold.formats.pair_writer import convert_dataclass_to_dict, convert_to_builtin

# The metadata key of a file whose rows are dict values, even if their fields are named `key` and `value`.
ROWS_ARE_VALUES = b"podfold.rows_are_values"

JSONL_HINT = "use --output-format jsonl (output.format)."

# Spark's default. A fixed scale gives every part file the same schema.
_DECIMAL_TYPE = pa.decimal128(38, 18)

_SCALAR_TYPES = {
    NoneType: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    Decimal: _DECIMAL_TYPE,
    date: pa.date32(),
    timedelta: pa.duration("us"),
}
_CONTAINER_TYPES = (dict, tuple, list, set, frozenset)
_SUPPORTED_TYPES = {*_SCALAR_TYPES, *_CONTAINER_TYPES, datetime, time}

# Dicts with more distinct keys than this use their keys as data, and each key would become a column.
_MAX_FIELD_COUNT = 2000


class MixedTypesError(JobError):
    def __init__(self, path: str, first_type: object, second_type: object) -> None:
        super().__init__(
            f"The Parquet column {path!r} would hold both {first_type} and {second_type}. "
            f"Yield one type in that column, or {JSONL_HINT}"
        )


class RowType(msgspec.Struct, frozen=True):
    """The schema that a set of rows requires."""

    columns: pa.StructType
    rows_are_values: bool  # Whether the rows are dict values with the key None, and not (key, value) pairs.

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        schema = pa.ipc.read_schema(pa.py_buffer(encoded))
        return cls(pa.struct(schema), ROWS_ARE_VALUES in (schema.metadata or ()))

    def encode(self) -> bytes:
        return bytes(self.build_schema().serialize())

    def build_schema(self) -> pa.Schema:
        return pa.schema(list(self.columns), {ROWS_ARE_VALUES: b""} if self.rows_are_values else None)

    def merge(self, other: Self) -> Self:
        """Return the type that fits the rows of `self` and of `other`. Raise MixedTypesError if none does."""
        if self.rows_are_values != other.rows_are_values:
            raise MixedTypesError("value", "dicts under the key None, which become columns", "other pairs")
        return type(self)(_merge_types(self.columns, other.columns, ""), self.rows_are_values)


def _merge_types(first: pa.DataType, second: pa.DataType, path: str) -> pa.DataType:
    """Return the type that stores `first` and `second` without conversion.

    A merge only replaces null types and adds missing fields. `path` names the column in error messages.
    """
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            existing_type = fields.get(field.name, pa.null())
            fields[field.name] = _merge_types(existing_type, field.type, _join_path(path, field.name))
        _check_field_count(len(fields), path)
        return pa.struct(fields)
    if pa.types.is_map(first) and pa.types.is_map(second):
        key_type = _merge_types(first.key_type, second.key_type, path)
        return pa.map_(key_type, _merge_types(first.item_type, second.item_type, path))
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_merge_types(first.value_type, second.value_type, path))
    # A tuple such as ("a", None) is inferred as a list, and one such as ("a", 1) as a struct.
    for struct_type, list_type in ((first, second), (second, first)):
        if _is_tuple_struct(struct_type) and pa.types.is_list(list_type):
            return pa.struct(
                {
                    field.name: list_type.value_type if pa.types.is_null(field.type) else field.type
                    for field in struct_type
                }
            )
    raise MixedTypesError(path, first, second)


def widen_column(column: pa.Array, merged_type: pa.DataType) -> pa.Array:
    """Cast `column` to `merged_type`, the result of merging its type with others."""
    try:
        return column.cast(merged_type)
    except pa.ArrowNotImplementedError:  # Arrow cannot cast a list to a struct.
        return pa.array(list(map(_convert_lists_to_tuples, column.to_pylist())), merged_type)


def _is_tuple_struct(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_struct(data_type)
        and data_type.names == list(map(_build_tuple_field_name, range(data_type.num_fields)))
    )


def _build_tuple_field_name(index: int) -> str:
    """Return Spark's name for the tuple element at `index`."""
    return f"_{index + 1}"


def _convert_lists_to_tuples(value: Any) -> Any:
    """Arrow accepts a tuple for both a list type and a struct type."""
    if isinstance(value, dict):
        return {name: _convert_lists_to_tuples(member) for name, member in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value


def build_column(values: list[Any], path: str) -> pa.Array:
    """Convert `values` to an array of the inferred type. `path` names the column in error messages."""
    try:
        return _build_array(values, path)
    except (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError) as error:
        raise JobError(
            f"The Parquet column {path!r} cannot store a value ({error}). Convert it, or {JSONL_HINT}"
        ) from None


def _build_array(values: list[Any], path: str) -> pa.Array:
    value_types = set(map(type, values))
    if not value_types <= _SUPPORTED_TYPES:
        values = [value if type(value) in _SUPPORTED_TYPES else _normalize_value(value) for value in values]
        value_types = set(map(type, values))
    has_none = NoneType in value_types
    value_types.discard(NoneType)
    if value_types and value_types <= {tuple, list, set, frozenset}:
        return _build_sequence_array(values, path, has_none, are_tuples=value_types == {tuple})
    if len(value_types) > 1:
        raise MixedTypesError(path, *sorted(value_type.__name__ for value_type in value_types)[:2])
    value_type = value_types.pop() if value_types else NoneType
    if value_type is dict:
        return _build_dict_array(values, path, has_none)
    if value_type in (datetime, time):
        return _build_time_array(values, path, value_type)
    return pa.array(values, _SCALAR_TYPES[value_type])


def _normalize_value(value: Any) -> Any:
    """Convert `value` to one of _SUPPORTED_TYPES. Raise TypeError if there is no equivalent."""
    for container_type in _CONTAINER_TYPES:
        if isinstance(value, container_type):
            return container_type(value)
    if dataclasses.is_dataclass(value):
        return convert_dataclass_to_dict(value)
    return str(value) if isinstance(value, UUID) else convert_to_builtin(value)


def _build_time_array(values: list[Any], path: str, value_type: type) -> pa.Array:
    is_aware_flags = {value.utcoffset() is not None for value in values if value is not None}
    if len(is_aware_flags) > 1 or (value_type is time and True in is_aware_flags):
        raise MixedTypesError(path, "times with a time zone", "times without one")
    time_zone = "UTC" if True in is_aware_flags else None
    return pa.array(values, pa.time64("us") if value_type is time else pa.timestamp("us", time_zone))


def _build_sequence_array(values: list[Any], path: str, has_none: bool, *, are_tuples: bool) -> pa.Array:
    mask = _build_null_mask(values) if has_none else None
    sequences = [value or () for value in values] if has_none else values
    try:
        elements = _build_array(list(chain.from_iterable(sequences)), path)
    except MixedTypesError:
        lengths = {len(value) for value in values if value is not None}
        if not are_tuples or len(lengths) > 1:
            raise
        # Heterogeneous tuples of equal length, such as ("a", 1), become structs.
        null_tuple = (None,) * lengths.pop()
        columns = zip(*(value or null_tuple for value in values), strict=True)
        fields = {_build_tuple_field_name(index): list(column) for index, column in enumerate(columns)}
        return _build_struct_array(fields, path, mask)
    return pa.ListArray.from_arrays(_build_offsets(sequences), elements, mask=mask)


def _build_dict_array(values: list[Any], path: str, has_none: bool) -> pa.Array:
    """Return a struct array if all keys of `values` are strings, and otherwise a map array."""
    mask = _build_null_mask(values) if has_none else None
    dicts = [value or {} for value in values] if has_none else values
    names = dict.fromkeys(chain.from_iterable(dicts))
    if not all(isinstance(name, str) for name in names):
        keys = _build_array(list(chain.from_iterable(dicts)), path)
        items = _build_array([item for value in dicts for item in value.values()], path)
        return pa.MapArray.from_arrays(_build_offsets(dicts), keys, items, mask=mask)
    if not names:
        return pa.array(values, pa.struct([]))
    _check_field_count(len(names), path)
    return _build_struct_array({name: [value.get(name) for value in dicts] for name in names}, path, mask)


def _build_struct_array(fields: dict[str, list[Any]], path: str, mask: pa.Array | None) -> pa.Array:
    columns = [build_column(values, _join_path(path, name)) for name, values in fields.items()]
    return pa.StructArray.from_arrays(columns, list(fields), mask=mask)


def _build_null_mask(values: list[Any]) -> pa.Array:
    return pa.array([value is None for value in values])


def _build_offsets(collections: list[Any]) -> pa.Array:
    return pa.array(list(accumulate(map(len, collections), initial=0)), pa.int32())


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check_field_count(field_count: int, path: str) -> None:
    if field_count > _MAX_FIELD_COUNT:
        raise JobError(
            f"The dicts in {reprlib.repr(path or 'value')} have more than {_MAX_FIELD_COUNT} different keys, "
            f"and Parquet stores each as a column. Yield their items as a list, or {JSONL_HINT}"
        )
