"""Hashing of encoded keys, and the hash table that assigns each distinct key a group ID.

Arrow's `group_by` takes over twice as long per key, and does not retain its table between calls. This table
probes for an entire batch at once with numpy, so that the cache misses overlap.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from podfold.columnar import binary
from podfold.columnar.binary import IntegerArray

type WordArray = NDArray[np.uint64]

FINGERPRINT_BYTES = 16

# In a fingerprint's first byte, where an encoded key has its type tag: the other bytes are a hash.
_HASHED_TAG = np.uint64(0xFF)

_ODD_CONSTANTS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93))


def compute_fingerprints(encoded_keys: pa.Array) -> tuple[WordArray, binary.IntegerArray]:
    """Return a two-word fingerprint for each of `encoded_keys`, and the rows whose fingerprint is a hash.

    Most keys fit into two words, so comparing their fingerprints is an exact comparison.
    """
    offsets, data = binary.get_buffers(encoded_keys)
    sizes = np.diff(offsets)
    fingerprints = binary.read_leading_words(data, offsets[:-1], sizes, 2)
    long_rows = np.flatnonzero(sizes > FINGERPRINT_BYTES)
    if len(long_rows):
        next_words = binary.read_leading_words(
            data, offsets[long_rows] + FINGERPRINT_BYTES, sizes[long_rows] - FINGERPRINT_BYTES, 2
        )
        fingerprints[long_rows, 0] = mix_fingerprints(fingerprints[long_rows]) | _HASHED_TAG
        fingerprints[long_rows, 1] = mix_fingerprints(next_words)
        very_long_rows = long_rows[sizes[long_rows] > 2 * FINGERPRINT_BYTES]
        if binary.has_large_items(encoded_keys):
            contents = (encoded_keys[row].as_buffer() for row in very_long_rows.tolist())
        else:
            contents = encoded_keys.take(very_long_rows).to_pylist()
        hashes = map(xxhash.xxh3_64_intdigest, contents)
        fingerprints[very_long_rows, 1] = np.fromiter(hashes, np.uint64, len(very_long_rows))
    return fingerprints, long_rows


def mix_fingerprints(fingerprints: WordArray) -> WordArray:
    """Return one hash word per fingerprint. Its high bits depend on all bits of the fingerprint."""
    first_multiplier, second_multiplier = _ODD_CONSTANTS
    mixed: WordArray = fingerprints[:, 0] * first_multiplier
    mixed ^= mixed >> np.uint64(32)
    mixed += fingerprints[:, 1]
    mixed *= second_multiplier
    mixed ^= mixed >> np.uint64(32)
    mixed *= first_multiplier
    return mixed


def hash_partitions(encoded_keys: pa.Array, partition_count: int) -> binary.IntegerArray:
    """Return the default partition of each of `encoded_keys`, which is the same in every process."""
    # Use the middle bits, because a reducer's KeyTable selects slots by the highest bits.
    hashes = mix_fingerprints(compute_fingerprints(encoded_keys)[0]) >> np.uint64(16)
    return hashes.astype(np.uint32) % np.uint32(partition_count)


_EMPTY_SLOT = -1

# Each probe step costs a round of numpy calls, so the load factor is low.
_MIN_SLOTS_PER_KEY = 3


class KeyTable:
    """A hash table with linear probing that maps encoded keys to consecutive group IDs."""

    def __init__(self) -> None:
        self._key_count = 0
        self._slots: IntegerArray = np.empty(0, np.int32)
        self._fingerprints: WordArray = np.empty((0, 2), np.uint64)
        self._offsets: IntegerArray = np.zeros(1, np.int32)
        self._data: binary.ByteArray = np.empty(0, np.uint8)

    def __len__(self) -> int:
        return self._key_count

    @property
    def total_key_bytes(self) -> int:
        """The total size of the distinct encoded keys."""
        return int(self._offsets[self._key_count])

    def get_encoded_keys(self) -> pa.Array:
        """Return the distinct encoded keys, indexed by group ID."""
        return binary.build_from_buffers(self._offsets[: self._key_count + 1], self._data)

    def assign_group_ids(self, encoded_keys: pa.Array) -> tuple[IntegerArray, IntegerArray]:
        """Return the group ID of each of `encoded_keys`, and the rows that added a key, in group ID order."""
        self._reserve_capacity(len(encoded_keys))
        fingerprints, hashed_rows = compute_fingerprints(encoded_keys)
        group_ids, new_rows = self._find_or_insert(fingerprints, encoded_keys)
        while len(hashed_rows := self._find_collisions(encoded_keys, hashed_rows, group_ids)):
            # Resolve a hash collision by incrementing the hash. Later lookups repeat the same sequence.
            fingerprints[hashed_rows, 1] += np.uint64(1)
            group_ids[hashed_rows], retried_rows = self._find_or_insert(
                fingerprints[hashed_rows], encoded_keys.take(hashed_rows)
            )
            new_rows = np.concatenate([new_rows, hashed_rows[retried_rows]])
        return group_ids, new_rows

    def _reserve_capacity(self, additional_count: int) -> None:
        required_count = self._key_count + additional_count
        self._fingerprints = _ensure_capacity(self._fingerprints, self._key_count, required_count)
        self._offsets = _ensure_capacity(self._offsets, self._key_count + 1, required_count + 1)
        if required_count * _MIN_SLOTS_PER_KEY <= len(self._slots):
            return
        self._slots = np.full(
            2 << (required_count * _MIN_SLOTS_PER_KEY).bit_length() - 1, _EMPTY_SLOT, np.int32
        )
        # Reinsert in reverse: the earliest keys tend to be frequent, and the last write to a slot wins.
        group_ids = np.arange(self._key_count)[::-1]
        slots = self._get_initial_slots(self._fingerprints[: self._key_count])[::-1]
        while len(group_ids):
            is_empty = self._slots.take(slots) == _EMPTY_SLOT
            self._slots[slots[is_empty]] = group_ids[is_empty]
            is_pending = self._slots.take(slots) != group_ids
            group_ids, slots = group_ids[is_pending], self._get_next_slots(slots[is_pending])

    def _find_or_insert(
        self, fingerprints: WordArray, encoded_keys: pa.Array
    ) -> tuple[IntegerArray, IntegerArray]:
        first_new_id = self._key_count
        slots = self._get_initial_slots(fingerprints)
        group_ids, inserted_rows, rows = self._probe_slots(slots, fingerprints)
        new_rows = [inserted_rows]
        slots = slots[rows]
        while len(rows):
            slots = self._get_next_slots(slots)
            group_ids[rows], inserted_rows, missed_rows = self._probe_slots(
                slots, fingerprints.take(rows, axis=0)
            )
            new_rows.append(rows[inserted_rows])
            rows, slots = rows[missed_rows], slots[missed_rows]
        added_rows = np.concatenate(new_rows)
        self._store_keys(encoded_keys.take(added_rows), first_new_id)
        return group_ids, added_rows

    def _probe_slots(
        self, slots: IntegerArray, fingerprints: WordArray
    ) -> tuple[IntegerArray, IntegerArray, IntegerArray]:
        """Look up `fingerprints` in `slots`, and insert them where a slot is empty.

        Return the group IDs in the slots, the rows that were inserted, and the rows whose slot has another
        key.
        """
        group_ids = self._slots.take(slots)
        inserted_rows = empty_rows = np.flatnonzero(group_ids == _EMPTY_SLOT)
        if len(empty_rows):
            requested_slots = slots[empty_rows]
            self._slots[requested_slots[::-1]] = empty_rows[::-1]
            inserted_rows = empty_rows[self._slots.take(requested_slots) == empty_rows]
            start, self._key_count = self._key_count, self._key_count + len(inserted_rows)
            self._slots[slots[inserted_rows]] = np.arange(start, self._key_count)
            self._fingerprints[start : self._key_count] = fingerprints.take(inserted_rows, axis=0)
            group_ids[empty_rows] = self._slots.take(requested_slots)
        either_word_differs = (self._fingerprints.take(group_ids, axis=0) != fingerprints).view(np.uint16)
        return group_ids, inserted_rows, np.flatnonzero(either_word_differs != 0)

    def _find_collisions(
        self, encoded_keys: pa.Array, rows: IntegerArray, group_ids: IntegerArray
    ) -> IntegerArray:
        """Return those of `rows` whose key differs from the stored key with the same group ID."""
        if not len(rows):
            return rows
        differs = pc.not_equal(encoded_keys.take(rows), self.get_encoded_keys().take(group_ids[rows]))
        colliding_rows: IntegerArray = rows[differs.to_numpy(zero_copy_only=False)]
        return colliding_rows

    def _store_keys(self, encoded_keys: pa.Array, first_group_id: int) -> None:
        offsets, data = binary.get_buffers(encoded_keys)
        used_bytes = int(self._offsets[first_group_id])
        self._data = _ensure_capacity(self._data, used_bytes, used_bytes + len(data))
        self._data[used_bytes : used_bytes + len(data)] = data
        self._offsets[first_group_id : self._key_count + 1] = offsets + used_bytes

    def _get_initial_slots(self, fingerprints: WordArray) -> IntegerArray:
        return (mix_fingerprints(fingerprints) >> np.uint64(65 - len(self._slots).bit_length())).view(
            np.int64
        )

    def _get_next_slots(self, slots: IntegerArray) -> IntegerArray:
        return (slots + 1) & (len(self._slots) - 1)


def _ensure_capacity[T: np.generic](array: NDArray[T], used_count: int, required_count: int) -> NDArray[T]:
    """Return an array of at least `required_count` rows that starts with `array[:used_count]`."""
    if required_count <= len(array):
        return array
    resized: NDArray[Any] = np.empty((2 * required_count, *array.shape[1:]), array.dtype)
    resized[:used_count] = array[:used_count]
    return resized
