"""What the public output formats share: the dispatch on column types, and the normalization of values."""

import dataclasses
from abc import abstractmethod
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar.values import PairBatch, convert_to_list, is_flat, widen_integers
from podfold.formats.base import PartWriter

_NANOSECONDS_MESSAGE = (
    "{} has nanoseconds, but the output stores microseconds; round it, or yield it as a str or an int"
)


class PairWriter(PartWriter):
    """A writer that takes keys and values as Python lists, with a fast path for primitive Arrow columns."""

    @abstractmethod
    def write(self, keys: list[Any], values: list[Any]) -> None: ...

    @abstractmethod
    def write_columns(self, keys: pa.Array, values: pa.Array) -> None:
        """Write the columns `keys` and `values`, of type null, bool, int64, float64, string or binary."""

    def write_batch(self, pair_batch: PairBatch) -> None:
        keys, values = pair_batch.keys, pair_batch.values
        if is_flat(keys) and is_flat(values):
            self.write_columns(widen_integers(keys), widen_integers(values))
        else:
            self.write(convert_to_list(keys), convert_to_list(values))


def convert_to_builtin(value: Any) -> Any:
    """Return the built-in equivalent of a numpy `value` or a subclass instance. Raise TypeError otherwise."""
    if isinstance(value, np.generic | np.ndarray):
        return _convert_numpy_times(value).tolist()
    if isinstance(value, Enum):
        return value.value
    # pandas subclasses these two types, and Arrow returns those subclasses if pandas is installed.
    if isinstance(value, datetime | timedelta):
        if value != value:  # pandas.NaT
            return None
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            raise ValueError(_NANOSECONDS_MESSAGE.format(value))
        if isinstance(value, timedelta):
            return timedelta(value.days, value.seconds, value.microseconds)
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, bytearray):
        return bytes(value)
    primitive_types: tuple[type, ...] = (str, int, float, bytes, Decimal)
    for primitive_type in primitive_types:
        if isinstance(value, primitive_type):
            return primitive_type(value)
    # Tuples and None are supported as values, so they reach this function only as dict keys.
    usage = " as a dict's key" if isinstance(value, tuple | None) else ""
    raise TypeError(f"the type {type(value).__name__}{usage} is not supported")


def _convert_numpy_times(value: Any) -> Any:
    """Return the numpy `value` in a unit that `tolist` converts to datetime objects and not to ints."""
    if value.dtype.names:
        field_types = [
            (name, _convert_numpy_times(np.asarray(value)[name]).dtype, value.dtype[name].shape)
            for name in value.dtype.names
        ]
        return value.astype(field_types)
    if value.dtype.kind not in "mM":
        return value
    if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
        converted = value.astype(f"{value.dtype.kind}8[us]")
        if (is_truncated := (converted != value) & ~np.isnat(value)).any():
            raise ValueError(_NANOSECONDS_MESSAGE.format(np.asarray(value)[is_truncated][0]))
        return converted
    if int in map(type, np.ravel(value).tolist()):
        raise ValueError(f"the datetime module cannot represent this {value.dtype} value")
    return value


def convert_dataclass_to_dict(instance: Any) -> dict[str, Any]:
    """Return the fields of `instance`. Unlike `dataclasses.asdict`, this does not copy them recursively."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
