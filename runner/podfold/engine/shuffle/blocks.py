"""Blocks of key groups, a sorted view of them, and their iteration for a reducer."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import Any, Self

import numpy as np
import pyarrow as pa

from podfold.columnar import binary
from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import decode_string_keys
from podfold.columnar.values import Column, convert_to_list, get_item_sizes

# The overhead of sorting: a table entry and several ranks per key, a group ID and a rank per value.
_KEY_OVERHEAD_BYTES = 100
_VALUE_OVERHEAD_BYTES = 12


def estimate_memory(key_count: int, value_count: int, data_bytes: int) -> int:
    """Return the bytes needed to sort keys and values that total `data_bytes`. Sorting copies them once."""
    return key_count * _KEY_OVERHEAD_BYTES + value_count * _VALUE_OVERHEAD_BYTES + 2 * data_bytes


@dataclass(frozen=True)
class KeyGroupBlock:
    """Keys with their values: row `i` is a key and the next `counts[i]` items of `values`.

    In a sorted run, `encoded_keys` is strictly ascending within a block, and a key may continue in the next
    block.
    """

    encoded_keys: pa.Array
    keys: pa.Array | None  # None if all keys are str, which `decode_string_keys` restores.
    counts: IntegerArray | None  # None if each key has one value.
    values: pa.Array

    def __len__(self) -> int:
        return len(self.encoded_keys)

    @cached_property
    def offsets(self) -> IntegerArray:
        """The index of each row's first value, followed by the number of values."""
        return np.arange(len(self) + 1) if self.counts is None else binary.compute_offsets(self.counts)

    @cached_property
    def estimated_bytes(self) -> int:
        data_bytes = (
            self.encoded_keys.nbytes + self.values.nbytes + (0 if self.keys is None else self.keys.nbytes)
        )
        return estimate_memory(len(self), len(self.values), data_bytes)

    def get_keys(self) -> pa.Array:
        """Return the original key of each row."""
        return decode_string_keys(self.encoded_keys) if self.keys is None else self.keys

    def repeat_keys(self) -> pa.Array:
        """Return the original keys, each repeated once per value."""
        keys = self.get_keys()
        return keys if self.counts is None else keys.take(np.repeat(np.arange(len(self)), self.counts))

    def get_encoded_key(self, row: int) -> bytes:
        encoded_key: bytes = self.encoded_keys[row].as_py()
        return encoded_key

    def count_rows_up_to(self, encoded_key: bytes) -> int:
        """Return the number of rows whose key is at most `encoded_key`. The block must be sorted."""
        return bisect.bisect_right(range(len(self)), encoded_key, key=self.get_encoded_key)

    def slice_rows(self, start: int, end: int) -> Self:
        """Return the rows from `start` to `end`, without copying."""
        value_start, value_end = (start, end) if self.counts is None else self.offsets[[start, end]]
        return type(self)(
            self.encoded_keys[start:end],
            None if self.keys is None else self.keys[start:end],
            None if self.counts is None else self.counts[start:end],
            self.values[value_start:value_end],
        )


class SortedView:
    """Unsorted keys and values with the permutations that sort them.

    The key of rank `r` has the index `key_order[r]` and `counts[r]` values. The value of rank `r`, among the
    values of all keys, has the index `value_order[r]`, or `r` if `value_order` is None.
    """

    def __init__(
        self,
        encoded_keys: pa.Array,
        keys: pa.Array | None,
        key_order: IntegerArray,
        counts: IntegerArray,
        values: pa.Array,
        value_order: IntegerArray | None,
    ) -> None:
        self._encoded_keys, self._keys, self._key_order = encoded_keys, keys, key_order
        self._values, self._value_order = values, value_order
        self._value_offsets = binary.compute_offsets(counts)
        key_sizes = binary.get_lengths(encoded_keys) + (0 if keys is None else get_item_sizes(keys))
        self._cumulative_key_bytes = binary.compute_offsets(key_sizes.take(key_order))
        self._value_sizes = get_item_sizes(values)

    def iterate_blocks(
        self, first_key_rank: int, end_key_rank: int, max_block_bytes: int
    ) -> Iterator[KeyGroupBlock]:
        """Yield the keys from `first_key_rank` to `end_key_rank`, in blocks of up to `max_block_bytes`."""
        if first_key_rank < end_key_rank:
            yield from self._split_range(
                int(self._value_offsets[first_key_rank]),
                int(self._value_offsets[end_key_rank]),
                max_block_bytes,
            )

    def _split_range(self, start: int, end: int, max_block_bytes: int) -> Iterator[KeyGroupBlock]:
        """Split the value ranks `start` to `end` evenly, and recursively where a block is too large."""
        first_key_rank, last_key_rank = (
            np.searchsorted(self._value_offsets, [start, end - 1], side="right") - 1
        ).tolist()
        estimated_bytes = estimate_memory(0, end - start, 0)
        if estimated_bytes <= max_block_bytes:  # Otherwise, skip the expensive exact measurement.
            key_bytes = int(
                self._cumulative_key_bytes[last_key_rank + 1] - self._cumulative_key_bytes[first_key_rank]
            )
            estimated_bytes = estimate_memory(
                last_key_rank + 1 - first_key_rank, end - start, key_bytes + self._sum_value_bytes(start, end)
            )
        block_count = min(math.ceil(estimated_bytes / max_block_bytes), end - start)
        # A single key's own size is ignored, so that a long key does not force tiny blocks.
        if block_count == 1 or (
            first_key_rank == last_key_rank
            and estimate_memory(0, end - start, self._sum_value_bytes(start, end)) <= max_block_bytes
        ):
            yield self._copy_block(first_key_rank, last_key_rank + 1, start, end)
            return
        boundaries = [start + (end - start) * index // block_count for index in range(block_count + 1)]
        for block_start, block_end in itertools.pairwise(boundaries):
            yield from self._split_range(block_start, block_end, max_block_bytes)

    def _sum_value_bytes(self, start: int, end: int) -> int:
        if isinstance(self._value_sizes, int):
            return self._value_sizes * (end - start)
        if self._value_order is None:
            return int(self._value_sizes[start:end].sum())
        return int(self._value_sizes.take(self._value_order[start:end]).sum())

    def _copy_block(self, first_key_rank: int, end_key_rank: int, start: int, end: int) -> KeyGroupBlock:
        key_rows = self._key_order[first_key_rank:end_key_rank]
        has_one_value_per_key = end - start == end_key_rank - first_key_rank
        return KeyGroupBlock(
            self._encoded_keys.take(key_rows),
            None if self._keys is None else self._keys.take(key_rows),
            None
            if has_one_value_per_key
            else np.diff(self._value_offsets[first_key_rank : end_key_rank + 1].clip(start, end)),
            self._values[start:end]
            if self._value_order is None
            else self._values.take(self._value_order[start:end]),
        )


type Group = tuple[Any, Iterator[Any]]


def iterate_groups(block: KeyGroupBlock, keys: Iterable[Any]) -> Iterator[Group]:
    """Pair each of `keys` with an iterator over the values of the corresponding row of `block`."""
    values = convert_to_list(block.values)
    if block.counts is None:
        return zip(keys, map(iter, zip(values, strict=True)), strict=True)
    offsets = block.offsets.tolist()
    value_lists = map(values.__getitem__, map(slice, offsets[:-1], offsets[1:], strict=True))
    return zip(keys, map(iter, value_lists), strict=True)


class GroupReader:
    """Iterates over the groups of a sorted run in batches. It streams a key that spans several blocks."""

    def __init__(self, blocks: Iterable[KeyGroupBlock]) -> None:
        self._blocks = iter(blocks)
        self._block: KeyGroupBlock | None = None
        self._error: BaseException | None = None
        self._keys: Iterator[Any] = iter(())
        self._streamed_values: Iterator[Any] = iter(())
        self._streamed_block_count = 0

    def get_progress(self) -> tuple[int, ...]:
        """Return a value that changes with each key, and with each value of a streamed key."""
        return length_hint(self._keys), length_hint(self._streamed_values), self._streamed_block_count

    def __iter__(self) -> Iterator[Iterator[Group]]:
        self._block = next(self._blocks, None)
        while (block := self._block) is not None:
            keys = convert_to_list(block.get_keys())
            last_row = len(block) - 1
            self._keys = iter(keys[:last_row])
            yield iterate_groups(block.slice_rows(0, last_row), self._keys)

            value_columns = self._stream_key_values(block.slice_rows(last_row, last_row + 1))
            yield iter(
                [(keys[last_row], itertools.chain.from_iterable(map(self._iterate_values, value_columns)))]
            )
            collections.deque(value_columns, maxlen=0)
            if self._error is not None:
                raise self._error

    def _iterate_values(self, values: Column) -> Iterator[Any]:
        self._streamed_block_count += 1
        self._streamed_values = iter(convert_to_list(values))
        return self._streamed_values

    def _stream_key_values(self, row: KeyGroupBlock) -> Iterator[Column]:
        """Yield the values of `row` and of its key in later blocks. Advance `_block` to the next key."""
        yield row.values
        try:
            while (block := next(self._blocks, None)) is not None and block.get_encoded_key(
                0
            ) == row.get_encoded_key(0):
                yield block.slice_rows(0, 1).values
                if len(block) > 1:
                    block = block.slice_rows(1, len(block))
                    break
        except Exception as error:
            # The reducer could catch the error and treat the values as complete, so `__iter__` re-raises it.
            self._error = error
            raise
        self._block = block
