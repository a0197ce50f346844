"""Calling a batch_mapper, and converting between its Arrow batches and the engine's columns."""

import datetime as dt
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from podfold.columnar.conversion import convert_to_pylist
from podfold.columnar.values import (
    Column,
    PairBatch,
    build_tuple_array,
    convert_to_array,
    convert_to_list,
    is_serialized,
    widen_integers,
)
from podfold.common.errors import JobError
from podfold.engine.context import ProgressTracker
from podfold.engine.udf.calls import UserFunction, format_repr, wrap_user_errors
from podfold.engine.udf.collector import MAX_BATCH_BYTES, MAX_BATCH_PAIRS
from podfold.formats.base import Records
from podfold.job.aggregates import Aggregate
from podfold.job.context import task
from podfold.job.step import Function

_NATIVE_TYPES = {
    **dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.int64()], pa.int64()),
    **dict.fromkeys([pa.uint8(), pa.uint16(), pa.uint32()], pa.int64()),
    **dict.fromkeys([pa.float16(), pa.float32(), pa.float64()], pa.float64()),
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], pa.string()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], pa.binary()),
    pa.bool_(): pa.bool_(),
}


def apply_batch_mapper(
    function: Function, reducer: object, inputs: Iterable[Records | PairBatch], progress: ProgressTracker
) -> Iterator[PairBatch]:
    """Call the batch_mapper `function` on each of `inputs`, and yield its output.

    The step's `reducer` determines whether struct values become tuples or dicts. Struct keys are always
    tuples.
    """
    user_function = UserFunction("batch_mapper", function)
    structs_as_tuples = isinstance(reducer, Aggregate) and reducer.accepts_structs
    for source in inputs:
        if isinstance(source, PairBatch):
            task.input_path, location = None, "on a batch of the previous step"
            batch = pa.record_batch(list(map(convert_to_arrow, source)), names=["key", "value"])
        elif len(source):
            task.input_path, batch = source.url, source.to_batch()
            location = f"on a batch of {source.url}"
        else:
            continue
        with wrap_user_errors(user_function.role, location):
            table = _convert_to_table(user_function.function(batch))
        progress.advance()
        yield from _split_table(table, structs_as_tuples)
    if user_function.close is not None:
        with wrap_user_errors(user_function.role, "in close()"):
            table = _convert_to_table(user_function.close())
        yield from _split_table(table, structs_as_tuples)


def _convert_to_table(result: Any) -> pa.Table | None:
    """Return the `key` and `value` columns of a batch_mapper's `result`. Raise JobError if it lacks them."""
    if result is None:
        return None
    if not isinstance(result, pa.Table | pa.RecordBatch) or not {"key", "value"} <= set(result.schema.names):
        description = (
            f"the columns {result.schema.names}" if hasattr(result, "schema") else format_repr(result)
        )
        raise JobError(
            "Expected a pyarrow batch or table with the columns `key` and `value`, "
            f"but the function returned {description}."
        )
    return pa.table(result).select(["key", "value"])


def _split_table(table: pa.Table | None, structs_as_tuples: bool) -> Iterator[PairBatch]:
    """Yield the rows of `table` in batches of about `MAX_BATCH_BYTES` and at most `MAX_BATCH_PAIRS`."""
    if table is None or not len(table):
        return
    rows_per_batch = max(1, min(MAX_BATCH_PAIRS, len(table) * MAX_BATCH_BYTES // max(table.nbytes, 1)))
    for batch in table.to_batches(rows_per_batch):
        if len(batch):
            keys, values = batch.columns
            yield PairBatch(
                _convert_column(keys, structs_as_tuples=True), _convert_column(values, structs_as_tuples)
            )


def _convert_column(array: pa.Array, structs_as_tuples: bool) -> Column:
    """Return `array` as a native array if the engine supports its type, and otherwise as a list."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_null(array.type):
        return array
    if array.type in _NATIVE_TYPES and not array.null_count:
        return array.cast(_NATIVE_TYPES[array.type])
    if pa.types.is_struct(array.type) and array.type.num_fields and not array.null_count:
        fields = array.flatten()
        is_tuple_array = array.type == build_tuple_array(fields).type
        if structs_as_tuples or is_tuple_array:
            return _build_tuple_column([_convert_column(field, structs_as_tuples) for field in fields])
    try:
        return convert_to_pylist(array)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise JobError(
            f"The batch_mapper returned a column of {array.type}, which has no Python equivalent ({error}). "
            "Cast it to a type such as int64 or timestamp('us')."
        ) from error


def _build_tuple_column(fields: list[Column]) -> Column:
    if any(isinstance(field, list) for field in fields):
        return list(zip(*map(convert_to_list, fields), strict=True))
    return build_tuple_array(fields)


def convert_to_arrow(column: Column) -> pa.Array:
    """Return `column` as a standard Arrow array. Raise JobError if no Arrow type can represent it."""
    array = convert_to_array(column)
    if not is_serialized(array):
        return widen_integers(array)
    items = convert_to_list(array)
    try:
        array = pa.array(items)
        lossless_type = _infer_lossless_type(array.type, items)
        return array if lossless_type == array.type else pa.array(items, lossless_type)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise JobError(
            f"The pairs of the previous step do not fit an Arrow column ({error}). "
            "Use a `mapper` instead of a `batch_mapper` in this step."
        ) from error


def _infer_lossless_type(arrow_type: pa.DataType, items: list[Any]) -> pa.DataType:
    """Return `arrow_type` with nanosecond units where `items` need them: Arrow infers microseconds."""
    if not _contains_temporal_type(arrow_type):
        return arrow_type
    items = [item for item in items if item is not None]
    if pa.types.is_struct(arrow_type):
        return pa.struct(
            (field.name, _infer_lossless_type(field.type, [item.get(field.name) for item in items]))
            for field in arrow_type
        )
    if pa.types.is_list(arrow_type):
        elements = list(itertools.chain.from_iterable(items))
        return pa.list_(_infer_lossless_type(arrow_type.value_type, elements))
    # Arrow converts every item to the type of the first, which drops a time of day or a UTC offset.
    if len(categories := set(map(_classify_temporal_value, items))) > 1:
        raise ValueError(f"one column mixes {' and '.join(sorted(categories))} values")
    if pa.types.is_timestamp(arrow_type) and any(getattr(item, "nanosecond", 0) for item in items):
        return pa.timestamp("ns", arrow_type.tz)
    if pa.types.is_duration(arrow_type) and any(getattr(item, "nanoseconds", 0) for item in items):
        return pa.duration("ns")
    return arrow_type


def _contains_temporal_type(arrow_type: pa.DataType) -> bool:
    child_types = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return pa.types.is_temporal(arrow_type) or any(map(_contains_temporal_type, child_types))


def _classify_temporal_value(value: object) -> str:
    if isinstance(value, dt.datetime):
        return "naive datetime" if value.tzinfo is None else "aware datetime"
    if isinstance(value, dt.date):
        return "date"
    return "timedelta" if isinstance(value, dt.timedelta) else type(value).__name__
