"""Secondary sort: ordering each key's values by sorting on a composite key.

A composite key is the encoded key, the encoded value, and the length of the encoded key. The encoding is
prefix-free, so the length never affects a comparison.
"""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar import binary
from podfold.columnar.key_encoding import (
    KeySizeError,
    KeyTypeError,
    encode_key,
    encode_sort_keys,
)
from podfold.columnar.values import Column, convert_to_list
from podfold.engine.context import ProgressTracker
from podfold.engine.shuffle.blocks import KeyGroupBlock
from podfold.engine.udf.calls import format_repr, map_user_function
from podfold.job.step import Function

_LENGTH_BYTES = 4


def encode_value_order(
    block: KeyGroupBlock, sort_key: Function | None, progress: ProgressTracker
) -> KeyGroupBlock:
    """Return an unsorted block with one row per value of `block`, under its composite key.

    Values are ordered by `sort_key(value)`, or by themselves if `sort_key` is None.
    """
    encoded_keys, keys = block.encoded_keys, block.get_keys()
    if block.counts is not None:
        rows = np.repeat(np.arange(len(block)), block.counts)
        encoded_keys, keys = encoded_keys.take(rows), keys.take(rows)
    lengths = binary.get_lengths(encoded_keys).astype("<u4").view(np.uint8).reshape(-1, _LENGTH_BYTES)
    encoded_keys = binary.join_columns(
        encoded_keys, _encode_values(block.values, sort_key, progress), binary.build_from_rows(lengths)
    )
    return KeyGroupBlock(encoded_keys, keys, None, block.values)


def sort_value_list(values: list[Any], sort_key: Function | None) -> list[Any]:
    """Return `values` in the order that `encode_value_order` gives them."""
    return sorted(
        values, key=lambda value: encode_key(_convert_lists_to_tuples(sort_key(value) if sort_key else value))
    )


def _encode_values(values: pa.Array, sort_key: Function | None, progress: ProgressTracker) -> pa.Array:
    sort_keys: Column = values
    if sort_key is not None:
        sort_keys = map_user_function(
            "sort_values function", sort_key, convert_to_list(values), _describe_value, progress
        )
    try:
        with contextlib.suppress(KeyTypeError):
            return encode_sort_keys(sort_keys)
        return encode_sort_keys(list(map(_convert_lists_to_tuples, convert_to_list(sort_keys))))
    except KeyTypeError as error:
        remedy = "Yield such a value, or set `sort_values` to a function that returns one."
        raise KeyTypeError(error.key, "sorted as a value", remedy) from None
    except KeySizeError:
        remedy = "Set `sort_values` to a function that returns a smaller sort key."
        raise KeySizeError("A value to be sorted", remedy) from None


def _describe_value(value: object) -> str:
    return f"on the value {format_repr(value)}"


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value


def strip_value_order(encoded_keys: pa.Array) -> pa.Array:
    """Return the encoded key at the start of each of the composite `encoded_keys`."""
    offsets, data = binary.get_buffers(encoded_keys)
    sizes = np.full(len(encoded_keys), _LENGTH_BYTES)
    lengths = binary.read_leading_words(data, offsets[1:] - _LENGTH_BYTES, sizes, 1)[:, 0].astype(np.int32)
    return binary.slice_ranges(data, offsets[:-1], offsets[:-1] + lengths)


def group_by_key(block: KeyGroupBlock) -> KeyGroupBlock:
    """Convert the sorted `block` from composite keys to one row per key, preserving the value order."""
    encoded_keys = strip_value_order(block.encoded_keys)
    is_new_key = pc.not_equal(encoded_keys[1:], encoded_keys[:-1]).to_numpy(zero_copy_only=False)
    starts = np.flatnonzero(np.append(True, is_new_key))
    counts = np.diff(block.offsets[starts], append=len(block.values))
    return replace(
        block, encoded_keys=encoded_keys.take(starts), keys=block.get_keys().take(starts), counts=counts
    )
