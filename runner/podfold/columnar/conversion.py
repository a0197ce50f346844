"""Conversion of Arrow arrays and batches to Python values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from operator import add
from typing import Any

import pyarrow as pa

type Row = dict[str, Any]


def iterate_rows(batch: pa.RecordBatch) -> Iterator[Row]:
    """Return the rows of `batch` as dicts. They are built lazily, so each reuses its predecessor's memory."""
    if not batch.num_columns:
        return ({} for _ in range(batch.num_rows))
    return _compile_row_iterator(batch.num_columns)(
        batch.schema.names, list(map(convert_to_pylist, batch.columns))
    )


def convert_to_pylist(column: pa.Array) -> list[Any]:
    """Return `column.to_pylist()`, with fast paths for the types on which it takes over 1 µs per value."""
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        return convert_to_pylist(column.dictionary_decode())
    if pa.types.is_timestamp(arrow_type):
        _check_no_nanoseconds(column)
        return _convert_non_nulls(column.cast(pa.timestamp("us", arrow_type.tz)), _convert_to_datetimes)
    if pa.types.is_date32(arrow_type):
        return _convert_non_nulls(column, _convert_to_dates)
    if pa.types.is_decimal(arrow_type):
        return _convert_non_nulls(
            column, lambda decimals: map(Decimal, decimals.cast(pa.string()).to_pylist())
        )
    type_name = str(arrow_type)
    # Arrow truncates a time. It converts a timestamp or a duration exactly with pandas, or else raises.
    if "time64[ns]" in type_name or "extension<" in type_name:
        for leaf in iterate_leaves(column):
            decoded = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
            if pa.types.is_time64(decoded.type):
                _check_no_nanoseconds(decoded)
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict" if "map<" in type_name else None)
    return values


def _check_no_nanoseconds(column: pa.Array) -> None:
    """Raise ValueError if the temporal `column` has a value that is not a multiple of one microsecond."""
    if column.type.unit == "ns" and (column.view(pa.int64()).drop_null().to_numpy() % 1000).any():
        raise ValueError(f"a {column.type} value has nanoseconds, but datetime supports only microseconds")


def _convert_non_nulls(column: pa.Array, convert: Callable[[pa.Array], Iterator[Any]]) -> list[Any]:
    """Apply `convert`, which does not accept nulls, to `column`. Nulls become None."""
    if not column.null_count:
        return list(convert(column))
    converted = convert(column.drop_null())
    return [next(converted) if is_valid else None for is_valid in column.is_valid().to_pylist()]


def _convert_to_datetimes(column: pa.Array) -> Iterator[datetime]:
    epoch = pa.scalar(0, column.type).as_py()
    since_epoch = column.to_numpy().view("timedelta64[us]").tolist()
    if epoch.tzinfo is None:
        return map(add, repeat(epoch), since_epoch)
    return map(
        datetime.astimezone, map(add, repeat(epoch.astimezone(UTC)), since_epoch), repeat(epoch.tzinfo)
    )


def _convert_to_dates(column: pa.Array) -> Iterator[date]:
    return map(add, repeat(date(1970, 1, 1)), column.view(pa.int32()).to_numpy().astype("m8[D]").tolist())


@lru_cache
def _compile_row_iterator(column_count: int) -> Callable[[Sequence[str], Sequence[list[Any]]], Iterator[Row]]:
    """Generate a function that yields a dict per row of `column_count` columns.

    A dict display is twice as fast as `dict(zip(...))`, but needs code for each column count. As in
    `namedtuple`, the code is generated; only the count is interpolated, and the column names are arguments.
    """
    names = "".join(f"name{index}, " for index in range(column_count))
    values = "".join(f"value{index}, " for index in range(column_count))
    items = ", ".join(f"name{index}: value{index}" for index in range(column_count))
    namespace: dict[str, Any] = {}
    exec(
        f"def iterate_rows(names, columns):\n"
        f"    ({names}) = names\n"
        f"    for ({values}) in zip(*columns):\n"
        f"        yield {{{items}}}\n",
        namespace,
    )
    row_iterator: Callable[[Sequence[str], Sequence[list[Any]]], Iterator[Row]] = namespace["iterate_rows"]
    return row_iterator


def append_missing_columns(batch: pa.RecordBatch, columns: Mapping[str, str | None]) -> pa.RecordBatch:
    """Return `batch` with a constant string column for each name in `columns` that it lacks."""
    for name, value in columns.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), batch.num_rows))
    return batch


def iterate_leaves(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the arrays of non-nested type within `array`, in the order of Parquet's leaf columns."""
    if isinstance(array, pa.ExtensionArray):
        children = [array.storage]
    elif pa.types.is_struct(array.type):
        children = array.flatten()
    elif pa.types.is_map(array.type):  # Arrow cannot flatten a map.
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        children = [array.values.slice(start, end - start)]
    elif hasattr(array, "flatten"):
        children = [array.flatten()]
    else:
        yield array
        return
    for child in children:
        yield from iterate_leaves(child)
