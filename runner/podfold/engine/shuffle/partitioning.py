"""The assignment of keys to reduce partitions."""

import datetime as dt
import operator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import decode_string_keys, encode_sort_keys
from podfold.columnar.key_table import hash_partitions
from podfold.columnar.serialization import SERIALIZED_TYPE
from podfold.columnar.values import convert_to_list
from podfold.common.errors import JobError
from podfold.engine.context import ProgressTracker
from podfold.engine.udf.calls import describe_key, format_repr, map_user_function
from podfold.job.step import Function, Step


class _FixedHashNan(float):
    """A NaN with a constant hash. A float NaN hashes by address, so its partition would vary."""

    def __hash__(self) -> int:
        return 0


_NAN = _FixedHashNan("nan")


class _InstantHashDatetime(dt.datetime):
    """Hashes by instant. A datetime with fold=1 hashes as fold=0, unlike the same key in another zone."""

    def __hash__(self) -> int:
        return hash(_convert_to_fixed_offset(dt.datetime.combine(self.date(), self.timetz())))


def _convert_to_fixed_offset(key: dt.datetime) -> dt.datetime:
    offset = key.utcoffset()
    return key if offset is None else key.replace(tzinfo=dt.timezone(offset), fold=0)


def compute_partitions(
    step: Step, partition_count: int, encoded_keys: pa.Array, keys: pa.Array | None, progress: ProgressTracker
) -> IntegerArray:
    """Return each key's partition, by the `partitioner` or `partition_by` of `step`, or else by hash."""
    if step.partitioner is not None:
        return _call_partitioner(
            step.partitioner, partition_count, _convert_to_objects(encoded_keys, keys), progress
        )
    if step.partition_by is not None:
        encoded_keys = encode_sort_keys(
            map_user_function(
                "partition_by function",
                step.partition_by,
                _convert_to_objects(encoded_keys, keys),
                describe_key,
                progress,
            )
        )
    return hash_partitions(encoded_keys, partition_count)


def _call_partitioner(
    partitioner: Function, partition_count: int, keys: list[Any], progress: ProgressTracker
) -> IntegerArray:
    def get_partition(key: object) -> int:
        result = partitioner(key, partition_count)
        if not hasattr(result, "__index__") or not 0 <= result < partition_count:
            raise JobError(
                f"The function returned {format_repr(result)}, "
                f"but must return an int from 0 to {partition_count - 1}."
            )
        return operator.index(result)

    return np.array(map_user_function("partitioner", get_partition, keys, describe_key, progress))


def _convert_to_objects(encoded_keys: pa.Array, keys: pa.Array | None) -> list[Any]:
    """Return the keys as Python objects, such that equal keys have equal `hash()` values."""
    array = decode_string_keys(encoded_keys) if keys is None else keys
    objects = convert_to_list(array)
    return list(map(_stabilize_hash, objects)) if _can_need_stable_hash(array) else objects


def _can_need_stable_hash(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_can_need_stable_hash, array.flatten()))
    return bool(array.type == SERIALIZED_TYPE or pa.types.is_floating(array.type))


def _stabilize_hash(key: Any) -> Any:
    """Return `key` with each NaN and each aware datetime with fold=1 replaced by one with a stable hash."""
    if isinstance(key, tuple):
        items = tuple(map(_stabilize_hash, key))
        # A named tuple retains its type.
        return key if all(map(operator.is_, items, key, strict=True)) else tuple.__new__(type(key), items)
    if isinstance(key, dt.datetime) and key.fold and key.tzinfo is not None:
        is_subclass = type(key) is not dt.datetime
        return (
            _convert_to_fixed_offset(key)
            if is_subclass
            else _InstantHashDatetime.combine(key.date(), key.timetz())
        )
    is_nan = key.is_nan() if isinstance(key, Decimal) else key != key
    return _NAN if is_nan else key
