"""Argsort built on numpy's sort of 64-bit words, which is several times faster than the alternatives."""

import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from podfold.columnar import binary
from podfold.columnar.binary import IntegerArray

# With fewer ties than this, another round of numpy calls costs more than Arrow's comparisons.
_MIN_TIES_PER_ROUND = 256

# Keys that still tie after this many rounds have long common prefixes, which Arrow compares faster.
_MAX_ROUNDS = 6

# From this mean length of the ascending runs on, merging them is faster than an unstable sort.
_MIN_MEAN_RUN_LENGTH = 64


class SortOrder(NamedTuple):
    rows: IntegerArray
    is_first: NDArray[np.bool_]  # False where a key equals its predecessor in `rows`.


def argsort_encoded_keys(encoded_keys: pa.Array) -> SortOrder:
    """Return the stable, ascending bytewise order of `encoded_keys`.

    Each round sorts the rows that still tie by one word, which packs the tie group, the next key bytes and
    the row index.
    """
    if binary.has_large_items(encoded_keys):
        return _argsort_large_keys(encoded_keys)
    offsets, data = binary.get_buffers(encoded_keys)
    order = np.arange(len(encoded_keys))
    tied_indexes = np.arange(len(encoded_keys))  # Indexes into `order`.
    tie_groups = np.zeros(len(encoded_keys), np.uint64)  # Equal for adjacent rows that tie.
    is_first = np.ones(len(encoded_keys), np.bool_)
    byte_offset = 0
    for _ in range(_MAX_ROUNDS):
        rows = order.take(tied_indexes)
        starts, ends = offsets.take(rows) + byte_offset, offsets.take(rows + 1)
        # The encoding is prefix-free, so keys that tie up to their last byte are equal.
        if not (has_more_bytes := starts < ends).all():
            is_first[tied_indexes[1:].compress(~has_more_bytes[1:] & (tie_groups[1:] == tie_groups[:-1]))] = (
                False
            )
            remaining = np.flatnonzero(has_more_bytes)
            tied_indexes, tie_groups, rows = tied_indexes[remaining], tie_groups[remaining], rows[remaining]
            starts, ends = starts[remaining], ends[remaining]
        if len(tied_indexes) < _MIN_TIES_PER_ROUND:
            break
        next_bytes = binary.read_leading_words(data, starts, ends - starts, 1)
        next_bytes = next_bytes[:, 0].byteswap()

        row_bits, group_bits = len(tied_indexes).bit_length(), int(tie_groups[-1]).bit_length()
        common_bytes = (64 - int(np.bitwise_or.reduce(next_bytes ^ next_bytes[0])).bit_length()) // 8
        compared_bytes = min((64 - row_bits - group_bits) // 8, 8 - common_bytes)
        byte_offset += common_bytes + compared_bytes
        if not compared_bytes:
            continue
        words = next_bytes << np.uint64(8 * common_bytes) >> np.uint64(64 - 8 * compared_bytes)
        words |= tie_groups << np.uint64(8 * compared_bytes)
        words <<= np.uint64(row_bits)
        words |= np.arange(len(tied_indexes), dtype=np.uint64)
        _sort_words(words)
        order[tied_indexes] = rows.take((words & np.uint64((1 << row_bits) - 1)).view(np.int64))

        words >>= np.uint64(row_bits)
        starts_group = np.append(True, words[1:] != words[:-1])
        is_still_tied = ~(starts_group & np.append(starts_group[1:], True))
        tied_indexes, tie_groups = (
            tied_indexes.compress(is_still_tied),
            np.cumsum(starts_group.compress(is_still_tied), dtype=np.uint64),
        )

    if len(tied_indexes):
        rows = order[tied_indexes]
        order[tied_indexes] = rows[pc.sort_indices(encoded_keys.take(rows)).to_numpy()]
        tied_keys = encoded_keys.take(order[tied_indexes])
        is_first[tied_indexes[1:]] = pc.not_equal(tied_keys[1:], tied_keys[:-1]).to_numpy(
            zero_copy_only=False
        )
    return SortOrder(order, is_first)


def _argsort_large_keys(encoded_keys: pa.Array) -> SortOrder:
    """Return the result of `argsort_encoded_keys` without copying `encoded_keys`."""
    rows = pc.sort_indices(encoded_keys).to_numpy().astype(np.int64)
    buffers = (encoded_keys[row].as_buffer() for row in rows.tolist())
    return SortOrder(
        rows, np.array([True, *(previous != current for previous, current in itertools.pairwise(buffers))])
    )


def argsort_stable(arrays: list[IntegerArray], ranks: IntegerArray | None = None) -> IntegerArray:
    """Return the stable order of the concatenated `arrays`, by `ranks[item]` or else by the items."""
    words = np.empty(sum(map(len, arrays)), "<u8")
    halves = words.view("<u4").reshape(-1, 2)
    start = 0
    for array in arrays:
        end = start + len(array)
        halves[start:end, 0] = np.arange(start, end)
        halves[start:end, 1] = array if ranks is None else ranks.take(array)
        start = end
    _sort_words(words)
    return halves[:, 0]


def _sort_words(words: NDArray[np.uint64]) -> None:
    """Sort `words` in place. The stable sort merges runs: faster on presorted data, slower on random data."""
    descent_count = np.count_nonzero(words[1:] < words[:-1])
    words.sort(stable=bool(descent_count * _MIN_MEAN_RUN_LENGTH < len(words)))
