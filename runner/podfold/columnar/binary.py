"""Operations on Arrow binary arrays through numpy views of their offset and data buffers."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type IntegerArray = NDArray[np.integer[Any]]
type ByteArray = NDArray[np.uint8]

# From this mean item size on, copying the items costs more than a Python-level operation per item.
_MIN_LARGE_ITEM_BYTES = 4096


def get_buffers(array: pa.Array) -> tuple[IntegerArray, ByteArray]:
    """Return `(offsets, data)`, such that item `i` of `array` is `data[offsets[i]:offsets[i + 1]]`."""
    _, offset_buffer, data_buffer = array.buffers()
    offset_type: type[np.integer[Any]] = np.int64 if pa.types.is_large_binary(array.type) else np.int32
    offsets = np.frombuffer(offset_buffer, offset_type, len(array) + 1, array.offset * offset_type().itemsize)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0] if offsets[0] else offsets, data


def build_from_buffers(offsets: IntegerArray, data: ByteArray | bytes) -> pa.Array:
    """Return the binary array with the given `offsets` into `data`, without copying `data`."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def build_from_items(items: Sequence[Sized], joined_items: bytes) -> pa.Array:
    """Return `items` as a binary array whose data is `joined_items`, their concatenation.

    This is faster than `pa.array`, which grows its buffer incrementally.
    """
    return build_from_buffers(
        compute_offsets(np.fromiter(map(len, items), np.int32, len(items))), joined_items
    )


def build_from_rows(matrix: ByteArray) -> pa.Array:
    """Return a binary array with one item per row of `matrix`."""
    row_count, width = matrix.shape
    return build_from_buffers(np.arange(row_count + 1, dtype=np.int32) * width, matrix.reshape(-1))


def get_lengths(array: pa.Array) -> IntegerArray:
    return np.diff(get_buffers(array)[0])


def has_large_items(array: pa.Array) -> bool:
    return bool(array.nbytes > _MIN_LARGE_ITEM_BYTES * len(array))


def compute_offsets(counts: IntegerArray) -> IntegerArray:
    """Return 0 followed by the cumulative sums of `counts`."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def expand_ranges(starts: IntegerArray, counts: IntegerArray) -> IntegerArray:
    """Return the concatenation of `range(start, start + count)` over `starts` and `counts`."""
    offsets = compute_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def view_ranges(data: ByteArray, starts: IntegerArray, ends: IntegerArray) -> pa.Array:
    """Return a zero-copy array with each `data[start:end]` at the even rows and the gaps at the odd rows."""
    return build_from_buffers(np.column_stack([starts, ends]).reshape(-1), data)


def slice_ranges(data: ByteArray, starts: IntegerArray, ends: IntegerArray) -> pa.Array:
    """Return an array of each `data[start:end]`. The ranges must ascend and must not overlap."""
    return view_ranges(data, starts, ends).take(np.arange(0, 2 * len(starts), 2))


def join_columns(*columns: pa.Array | bytes) -> pa.Array:
    """Concatenate `columns` row by row. A `bytes` argument is repeated in every row."""
    return pc.binary_join_element_wise(*columns, b"")


def enclose_items(prefix: bytes, array: pa.Array, suffix: bytes) -> pa.Array:
    """Return `join_columns(prefix, array, suffix)` three times faster, by joining the rows together."""
    empty_item = pa.array([b""], pa.binary())
    rows = pa.ListArray.from_arrays([0, len(array) + 2], pa.concat_arrays([empty_item, array, empty_item]))
    data = get_buffers(pc.binary_join(rows, suffix + prefix))[1][len(suffix) :]
    return build_from_buffers(get_buffers(array)[0] + len(prefix + suffix) * np.arange(len(array) + 1), data)


def read_leading_words(
    data: ByteArray, starts: IntegerArray, sizes: IntegerArray, word_count: int
) -> NDArray[np.uint64]:
    """Read `word_count` little-endian words at each of `starts`, with the bytes past `sizes` set to zero."""
    width = 8 * word_count
    words: NDArray[np.uint64]
    if len(data) > _MIN_LARGE_ITEM_BYTES * len(starts):  # Padding would copy all of `data`.
        words = data.take(starts[:, np.newaxis] + np.arange(width), mode="clip").view("<u8")
    else:
        padded = np.concatenate([data, np.zeros(width, np.uint8)])
        windows = np.ndarray(len(data) + 1, f"V{width}", padded, strides=(1,))
        words = windows[starts.astype(np.intp, copy=False)].view("<u8").reshape(-1, word_count)
    masks = (np.tri(width + 1, width, -1, np.uint8) * np.uint8(0xFF)).view("<u8")
    words &= masks.take(sizes, axis=0, mode="clip")
    return words
