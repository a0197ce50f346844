"""Splitting of lines into keys and values, and of keys into fields, by Hadoop's rules."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar import binary
from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import encode_native_keys, encode_sort_keys
from podfold.columnar.values import PairBatch
from podfold.job.streaming import KeyFieldRange, LineFormat

_LEADING_NUMBER_PATTERN = r"^\s*(?P<number>-?(?:\d+\.?\d*|\.\d+)|)"


def split_lines(lines: bytes, line_format: LineFormat) -> PairBatch:
    """Split the newline-terminated `lines` into binary keys and values according to `line_format`."""
    data = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    key_ends, value_starts = _find_field_boundaries(data, starts, ends, *line_format)
    return PairBatch(
        binary.slice_ranges(data, starts, key_ends), binary.slice_ranges(data, value_starts, ends)
    )


def join_lines(keys: pa.Array, separator: bytes, values: pa.Array) -> bytes:
    """Return one newline-terminated line per pair, with `separator` between key and value."""
    return binary.get_buffers(binary.join_columns(keys, separator, values, b"\n"))[1].tobytes()


def _find_field_boundaries(
    data: binary.ByteArray, starts: IntegerArray, ends: IntegerArray, separator: bytes, field_count: int
) -> tuple[IntegerArray, IntegerArray]:
    """Return the end offset of field number `field_count` in each range, and the next field's start offset.

    Both are the end of the range if it has no further field.
    """
    field_ends = starts
    for _ in range(field_count):
        separator_offsets = pc.find_substring(binary.view_ranges(data, starts, ends), separator).to_numpy()[
            ::2
        ]
        field_ends = np.where(separator_offsets < 0, ends, starts + separator_offsets)
        starts = np.minimum(field_ends + len(separator), ends)
    return field_ends, starts


def _extract_key_range(keys: pa.Array, key_range: KeyFieldRange, separator: bytes) -> pa.Array:
    offsets, data = binary.get_buffers(keys)
    key_starts, key_ends = offsets[:-1], offsets[1:]

    def find_boundaries(field_count: int) -> tuple[IntegerArray, IntegerArray]:
        return _find_field_boundaries(data, key_starts, key_ends, separator, field_count)

    starts = np.minimum(find_boundaries(key_range.first_field - 1)[1] + (key_range.first_char - 1), key_ends)
    if key_range.last_field and key_range.last_char:
        ends = np.minimum(find_boundaries(key_range.last_field - 1)[1] + key_range.last_char, key_ends)
    else:
        ends = find_boundaries(key_range.last_field)[0] if key_range.last_field else key_ends
    return binary.slice_ranges(data, starts, np.maximum(starts, ends))


def encode_sort_prefixes(keys: pa.Array, key_ranges: Sequence[KeyFieldRange], separator: bytes) -> pa.Array:
    """Return the prefixes that make encoded `keys` sort by `key_ranges`, as in KeyFieldBasedComparator."""
    encoded_ranges = []
    for key_range in key_ranges:
        texts = _extract_key_range(keys, key_range, separator)
        encoded_range = (
            _encode_leading_numbers(texts) if "n" in key_range.flags else encode_native_keys(texts)
        )
        offsets, data = binary.get_buffers(encoded_range)
        # The encoding is prefix-free, so inverting the bytes inverts the order.
        encoded_ranges.append(
            binary.build_from_buffers(offsets, ~data) if "r" in key_range.flags else encoded_range
        )
    return binary.join_columns(encode_native_keys(pa.nulls(len(keys))), *encoded_ranges)


def _encode_leading_numbers(texts: pa.Array) -> pa.Array:
    """Encode the number at the start of each of `texts`. As in `sort -n`, text without one counts as 0."""
    [digits] = pc.extract_regex(texts, _LEADING_NUMBER_PATTERN).flatten()
    digits = pc.if_else(pc.equal(digits, b""), b"0", digits).view(pa.string())
    try:
        return encode_native_keys(digits.cast(pa.int64()))
    except pa.ArrowInvalid:  # Floats would round, and then differ from the same number in another block.
        return encode_sort_keys(list(map(Decimal, digits.to_pylist())))


def compute_hadoop_partitions(
    keys: pa.Array, key_ranges: Sequence[KeyFieldRange], separator: bytes, partition_count: int
) -> IntegerArray:
    """Partition `keys` as KeyFieldBasedPartitioner does, or as HashPartitioner if `key_ranges` is empty."""
    hash_inputs = (
        binary.join_columns(*(_extract_key_range(keys, key_range, separator) for key_range in key_ranges))
        if key_ranges
        else keys
    )
    offsets, data = binary.get_buffers(hash_inputs)
    sizes = np.diff(offsets)
    # 31 * hash + byte, unrolled: each signed byte times 31 ** (the number of bytes after it).
    powers = np.cumprod(np.append(1, np.full(sizes.max(), 31)), dtype=np.uint32)
    bytes_after = np.repeat(offsets[1:], sizes) - np.arange(1, len(data) + 1)
    terms = data.view(np.int8).astype(np.uint32) * powers[bytes_after]
    hashes = np.diff(binary.compute_offsets(terms)[offsets]) + (0 if key_ranges else powers[sizes])
    partitions: IntegerArray = (hashes & 0x7FFF_FFFF) % partition_count
    return partitions
