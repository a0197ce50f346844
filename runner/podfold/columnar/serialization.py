"""Item-by-item serialization of columns whose values have no common primitive type.

Primitive data is marshalled, which takes a third of pickle's time and loads an entire column in one call.
Any other value is pickled. The first byte of an item identifies its serializer.
"""

import contextlib
import gc
import marshal
import pickle
from collections.abc import Iterable
from types import NoneType
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from podfold.columnar import binary
from podfold.common.errors import JobError

# `bytes` values are `binary`, which leaves this type free to mean "each item is serialized".
SERIALIZED_TYPE = pa.large_binary()

# The last version without references between objects, so any sequence of items can be loaded together.
_MARSHAL_VERSION = 2

# marshal accepts more types, but converts any object with a buffer, such as a numpy number, to bytes.
_PRIMITIVE_TYPES = frozenset({NoneType, bool, int, float, str, bytes, tuple, list, dict})

# A value that is nested more deeply may contain a cycle, or many references to one list.
MAX_PRIMITIVE_DEPTH = 3


class SnapshotList(list[Any]):
    """A list in which each value is a `PickledValue` or is known to survive marshal unchanged."""

    __slots__ = ()


class PickledValue(bytes):
    """A list item that contains the pickle of a mutable value, taken when the value was yielded."""

    __slots__ = ()


def pickle_value(value: object) -> bytes:
    """Return the pickle of `value`, with cloudpickle as the fallback. Raise JobError if both fail."""
    try:
        return pickle.dumps(value)
    except Exception:
        # Lambdas, and classes that were pickled by value, have no importable name.
        try:
            return bytes(cloudpickle.dumps(value))
        except Exception as error:
            raise JobError(
                f"A value of type {type(value).__name__} cannot be pickled ({error}). "
                "Yield a picklable value, such as a list instead of a generator."
            ) from error


def unpickle_values(pickles: Iterable[bytes]) -> list[Any]:
    """Load each of `pickles`. Raise JobError if one fails."""
    try:
        return list(map(pickle.loads, pickles))
    except Exception as error:
        raise JobError(
            f"A yielded value cannot be unpickled ({type(error).__name__}: {error}). "
            "Yield built-in types, or define __reduce__ on the value's class."
        ) from error


def serialize_values(items: list[Any]) -> pa.Array:
    """Return `items` as an array of `SERIALIZED_TYPE`."""
    if type(items) is SnapshotList or _has_only_primitives(items):
        with contextlib.suppress(ValueError):  # A date or a Decimal.
            dump = marshal.dumps
            return pa.array(
                [item if type(item) is PickledValue else dump(item, _MARSHAL_VERSION) for item in items],
                SERIALIZED_TYPE,
            )
    return pa.array(
        [item if type(item) is PickledValue else pickle_value(item) for item in items], SERIALIZED_TYPE
    )


def deserialize_values(array: pa.Array) -> list[Any]:
    """Return the items of `array`, which has `SERIALIZED_TYPE`."""
    offsets, data = binary.get_buffers(array)
    is_pickle = data[offsets[:-1]] == ord(pickle.PROTO)
    if not is_pickle.any():
        # A marshal list header in front of the concatenated items loads them in one call.
        items: list[Any] = marshal.loads(b"".join([b"[", len(array).to_bytes(4, "little"), data]))
        return items
    objects = np.empty(len(array), object)
    objects[is_pickle] = np.fromiter(unpickle_values(array.filter(is_pickle).to_pylist()), object)
    objects[~is_pickle] = np.fromiter(deserialize_values(array.filter(~is_pickle)), object)
    return list(objects)


def _has_only_primitives(items: list[Any]) -> bool:
    for _ in range(MAX_PRIMITIVE_DEPTH + 1):
        if not _PRIMITIVE_TYPES.issuperset(map(type, items)):
            return False
        items = gc.get_referents(*items)
    return not items
