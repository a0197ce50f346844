"""The in-memory sort of map output, and the tracking of its most frequent keys."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from podfold.columnar import binary
from podfold.columnar.argsort import argsort_encoded_keys, argsort_stable
from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import (
    decode_string_keys,
)
from podfold.columnar.key_table import KeyTable
from podfold.columnar.serialization import SERIALIZED_TYPE
from podfold.columnar.values import concatenate_columns, convert_to_list, is_constant
from podfold.common.redaction import redact_secrets
from podfold.engine.aggregates.aggregator import AggregateKernel, GroupedValues
from podfold.engine.shuffle.blocks import KeyGroupBlock, SortedView, estimate_memory
from podfold.engine.udf.calls import format_repr
from podfold.schema.tasks import HotKey

_HOT_KEY_COUNT = 10


class HotKeyTracker:
    """The keys with the most records. A count is exact if its key is recorded in consecutive calls only."""

    def __init__(self) -> None:
        self._record_counts: Counter[tuple[bytes, str]] = Counter()

    def record_counts(self, encoded_keys: pa.Array, keys: pa.Array | None, counts: IntegerArray) -> None:
        """Add `counts`, the number of records for each of `encoded_keys`."""
        candidate_rows = np.flatnonzero(
            counts > (min(self._record_counts.values()) if len(self._record_counts) >= _HOT_KEY_COUNT else 0)
        )
        if len(candidate_rows) > _HOT_KEY_COUNT:
            candidate_rows = candidate_rows[
                np.argpartition(-counts[candidate_rows], _HOT_KEY_COUNT)[:_HOT_KEY_COUNT]
            ]
        # The first and last keys may continue in the adjacent calls, and be hot in total.
        rows = np.unique([0, len(counts) - 1, *candidate_rows])
        encoded_keys = encoded_keys.take(rows)
        names = map(
            format_repr,
            convert_to_list(decode_string_keys(encoded_keys) if keys is None else keys.take(rows)),
        )
        entries = list(zip(encoded_keys.to_pylist(), names, strict=True))
        self._record_counts.update(dict(zip(entries, counts[rows].tolist(), strict=True)))
        self._record_counts = Counter(
            dict(self._record_counts.most_common(_HOT_KEY_COUNT))
            | {entries[-1]: self._record_counts[entries[-1]]}
        )

    def get_hottest_keys(self) -> tuple[HotKey, ...]:
        """Return the keys in descending order of record count, with secrets redacted."""
        return tuple(
            HotKey(redact_secrets(name), record_count)
            for (_, name), record_count in self._record_counts.most_common(_HOT_KEY_COUNT)
        )


# Keeps numpy's temporary arrays small.
_PARTITION_BATCH_ROWS = 131_072


# Returns the partition of each key, given the encoded keys and the original keys.
type Partitioner = Callable[[pa.Array, pa.Array | None], IntegerArray]

# For range partitioning: the inclusive lower bound of each partition but the first, as an encoded key.
type Bounds = Sequence[bytes]


class _SerializationCost:
    """The memory for the extra copy that `concatenate_columns` makes of arrays with different types."""

    def __init__(self) -> None:
        self._types: set[pa.DataType] = set()
        self._native_bytes = 0

    def add_array(self, array: pa.Array) -> None:
        if len(array):
            self._types.add(pa.int64() if pa.types.is_integer(array.type) else array.type)
            self._native_bytes += 0 if array.type == SERIALIZED_TYPE else array.nbytes

    def estimate_bytes(self) -> int:
        return estimate_memory(0, 0, self._native_bytes) if len(self._types) > 1 else 0


class Sorter:
    """The sort buffer. It groups pairs with a hash table, so that only the distinct keys are sorted."""

    def __init__(self) -> None:
        self._data_bytes = 0
        self._key_serialization, self._value_serialization = _SerializationCost(), _SerializationCost()
        self._table = KeyTable()
        self._keys: list[pa.Array] | None = None  # By group ID. None while all are str.
        self._group_ids: list[IntegerArray] = []
        self._values: list[pa.Array] = []

    @property
    def estimated_bytes(self) -> int:
        """The peak memory that `drain` needs for the current content."""
        return (
            self._data_bytes
            + self._key_serialization.estimate_bytes()
            + self._value_serialization.estimate_bytes()
        )

    def add_block(self, block: KeyGroupBlock) -> None:
        """Add `block`, which must have one row per value."""
        if block.keys is not None and self._keys is None:
            self._keys = [decode_string_keys(self._table.get_encoded_keys())]
            self._key_serialization.add_array(self._keys[0])
            self._data_bytes += estimate_memory(0, 0, self._keys[0].nbytes)
        previous_key_bytes = self._table.total_key_bytes
        group_ids, new_rows = self._table.assign_group_ids(block.encoded_keys)
        added_bytes = self._table.total_key_bytes - previous_key_bytes + block.values.nbytes
        if self._keys is not None and len(new_rows):
            keys = (
                decode_string_keys(block.encoded_keys.take(new_rows))
                if block.keys is None
                else block.keys.take(new_rows)
            )
            self._keys.append(keys)
            self._key_serialization.add_array(keys)
            added_bytes += keys.nbytes
        self._group_ids.append(group_ids)
        self._values.append(block.values)
        self._value_serialization.add_array(block.values)
        self._data_bytes += estimate_memory(len(new_rows), len(block.values), added_bytes)

    def drain(
        self,
        block_bytes: int,
        kernel: AggregateKernel | None = None,
        partitioning: Partitioner | Bounds = (),
        hot_keys: HotKeyTracker | None = None,
    ) -> Iterator[tuple[int, KeyGroupBlock]]:
        """Yield `(partition, block)` in order of partition and key. The sorter is unusable afterwards.

        `kernel` combines each key's values, and `hot_keys` records their counts before that.
        """
        if not len(self._table):
            return
        encoded_keys = self._table.get_encoded_keys()
        del self._table
        keys = None if self._keys is None else concatenate_columns(self._keys)
        key_order, boundaries = _order_keys(encoded_keys, keys, partitioning)
        values = concatenate_columns(self._values)
        self._keys, self._values = None, []

        counts = np.zeros(len(key_order), np.int64)
        for group_ids in self._group_ids:
            np.add.at(counts, group_ids, 1)
        if hot_keys is not None:
            hot_keys.record_counts(encoded_keys, keys, counts)

        combined_values = None if kernel is None else kernel(GroupedValues(self._group_ids, values, counts))
        if combined_values is None:
            counts, value_order = counts.take(key_order), self._order_values(key_order, values)
        else:
            values, counts, value_order = combined_values, np.ones_like(counts), key_order
        self._group_ids = []

        sorted_view = SortedView(encoded_keys, keys, key_order, counts, values, value_order)
        for partition, (first_key_rank, end_key_rank) in enumerate(itertools.pairwise(boundaries)):
            for block in sorted_view.iterate_blocks(first_key_rank, end_key_rank, block_bytes):
                yield partition, block

    def _order_values(self, key_order: IntegerArray, values: pa.Array) -> IntegerArray | None:
        """Return the permutation that arranges `values` by `key_order`, or None if all are identical."""
        if is_constant(values):
            return None

        if len(values) == len(key_order):  # Each key has one value, so no sort is needed.
            value_order = np.empty(len(key_order), np.uint32)
            value_order[np.concatenate(self._group_ids)] = np.arange(len(key_order))
            return value_order.take(key_order)

        ranks = np.empty(len(key_order), np.uint32)
        ranks[key_order] = np.arange(len(key_order))
        return argsort_stable(self._group_ids, ranks)


def _order_keys(
    encoded_keys: pa.Array, keys: pa.Array | None, partitioning: Partitioner | Bounds
) -> tuple[IntegerArray, list[int]]:
    """Return the group IDs in order of partition and key, and the partitions' boundaries in that order."""
    key_order = argsort_encoded_keys(encoded_keys).rows
    if not callable(partitioning):
        boundaries = (
            bisect.bisect_left(key_order, bound, key=lambda row: encoded_keys[row].as_py())
            for bound in partitioning
        )
        return key_order, [0, *boundaries, len(key_order)]
    row_slices = (
        slice(start, start + _PARTITION_BATCH_ROWS)
        for start in range(0, len(key_order), _PARTITION_BATCH_ROWS)
    )
    partitions = np.concatenate(
        [
            partitioning(encoded_keys[row_slice], None if keys is None else keys[row_slice])
            for row_slice in row_slices
        ]
    )
    partition_sizes = np.bincount(partitions.astype(np.int64))
    return key_order.take(argsort_stable([partitions.take(key_order)])), binary.compute_offsets(
        partition_sizes
    ).tolist()
