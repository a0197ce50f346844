"""The collect loop, which calls user code for each record, and the buffer that it fills."""

import datetime as dt
import gc
import itertools
import marshal
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from decimal import Decimal
from operator import length_hint
from pathlib import Path
from types import GeneratorType, NoneType
from typing import IO, Any

from podfold.columnar.key_encoding import KeyList, join_keys, validate_keys
from podfold.columnar.serialization import (
    MAX_PRIMITIVE_DEPTH,
    PickledValue,
    SnapshotList,
    pickle_value,
    unpickle_values,
)
from podfold.columnar.values import PairBatch, repeat_item
from podfold.common.limits import MIB
from podfold.engine.context import ProgressTracker
from podfold.engine.udf.calls import CallBatch, UserFunction, convert_to_pairs, validate_pair
from podfold.job.context import task

# The header of a small Python object, and the pointer to it.
_OBJECT_BYTES = 56
_MAX_SMALL_VALUE_BYTES = 256
_FIXED_SIZE_TYPES = frozenset({dt.date, dt.datetime})
_MARSHAL_VERSION = 2  # Later versions are slower, because they look for repeated objects.


def estimate_key_bytes(keys: list[Any], joined_keys: str | None) -> int:
    """Return the approximate memory of the non-empty `keys`. `joined_keys` is `join_keys(keys)`."""
    if joined_keys is not None:
        return _OBJECT_BYTES * len(keys) + len(joined_keys)
    field_count = len(keys[0]) if type(keys[0]) is tuple else 0
    if not field_count or len(elements := gc.get_referents(*keys)) != len(keys) * field_count:
        return _OBJECT_BYTES * len(keys) + _measure_content_bytes(keys)
    size = _OBJECT_BYTES * len(elements)
    for index in range(field_count):  # A field usually has one type, which is faster to measure.
        size += _measure_content_bytes(elements[index::field_count])
    return size


def estimate_large_int_bytes(values: list[Any]) -> int:
    """Return the size of the non-empty `values` if they contain large ints, else 0.

    `PairBuffer.snapshot_value` counts all other content. A large int in a container is detected by sampling.
    """
    try:
        sample = sum(values)
    except TypeError:
        sample = values[-1]
    except ArithmeticError:  # A float was added to an int that no float can represent.
        return _measure_content_bytes(values)
    if (
        type(sample) in (str, bytes, PickledValue)
        or _measure_content_bytes([sample]) <= _MAX_SMALL_VALUE_BYTES
    ):
        return 0
    return _measure_content_bytes(values)


def _measure_content_bytes(items: list[Any] | tuple[Any, ...]) -> int:
    if type(items[0]) is str:
        try:
            return len("".join(items))
        except TypeError:
            pass
    if type(items[0]) not in _FIXED_SIZE_TYPES:
        try:
            return len(marshal.dumps(items, _MARSHAL_VERSION))
        except ValueError:  # A date, a Decimal or a subclass.
            pass
    if (item_types := set(map(type, items))) <= _FIXED_SIZE_TYPES:
        return 0
    tuples: Sequence[Any] = ()
    if any(issubclass(item_type, tuple) for item_type in item_types):
        tuples = items if len(item_types) == 1 else [item for item in items if isinstance(item, tuple)]
    size = sum(map(_measure_content_bytes, itertools.zip_longest(*tuples)))
    if any(issubclass(item_type, str | bytes | int | Decimal) for item_type in item_types):
        size += sum(map(sys.getsizeof, items))
    return size


class PairBatchSpool:
    """A temporary file in `directory` for the output of a record that may still be skipped."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._batch_sizes: list[int] = []

    def append(self, pair_batch: PairBatch) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        self._batch_sizes.append(self._file.write(pickle_value(pair_batch)))

    def drain(self) -> Iterator[PairBatch]:
        """Yield the batches in the order of `append`, then delete them."""
        if self._file is not None:
            self._file.seek(0)
            for size in self._batch_sizes:
                yield from unpickle_values([self._file.read(size)])
            self.clear()

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._batch_sizes = None, []


# Large enough to amortize the cost of the key table's many numpy calls.
MAX_BATCH_PAIRS = 131_072
MAX_BATCH_BYTES = 8 * MIB

# Keys are measured when this many slots are full, so at most this many are unaccounted for. The indexes
# stay among CPython's preallocated ints. A prime does not alias with a periodic mapper output.
_SLOT_COUNT = 127

# The slot count doubles from here, so that a mapper's first keys are measured early.
_INITIAL_SLOT_COUNT = 3

# Measuring keys in bulk copies them, so keys that end in one of this size are measured one by one.
_LARGE_KEY_BYTES = MAX_BATCH_BYTES // _SLOT_COUNT

# A full batch of str values up to this length stays near MAX_BATCH_BYTES, so they are not measured.
_MAX_SHORT_TEXT_CHARS = 128

_SMALL_IMMUTABLE_TYPES = frozenset({int, float, bool, NoneType, dt.date, dt.datetime, Decimal})

# Inspecting more items than this individually takes longer than pickling them.
_MAX_COPIED_ITEMS = 32
# Up to this many items, a loop is faster than a bulk type check.
_MAX_LOOP_CHECK_ITEMS = 3

_ITEM_BYTES = 16
_STR_TYPES = frozenset({str})
_EMPTY_SLOT = object()


class PairBuffer:
    """The output buffer of `collect_pairs`, which fills the slots `keys` and `values` by index.

    The loop calls `commit` on an IndexError. `values` is prefilled with `default_value`, such as the 1 of a
    word count, so the loop does not store that value.
    """

    def __init__(self, spool_directory: Path | None) -> None:
        self.keys: list[Any] = [_EMPTY_SLOT] * _INITIAL_SLOT_COUNT
        self.values: list[Any] = [None] * _INITIAL_SLOT_COUNT
        self.default_value: object = None
        self.spool = PairBatchSpool(spool_directory)
        self._committed_keys = KeyList()
        self._committed_values: list[Any] = []
        self._has_non_default = False  # If False, the committed values are all the default and not stored.
        self._commit_count = 0
        self._remaining_bytes = MAX_BATCH_BYTES

    def get_progress(self) -> tuple[int, int]:
        """Return a value that changes with each pair. Sharing the loop's index would slow the loop."""
        return self._commit_count, sum(key is _EMPTY_SLOT for key in self.keys.copy())

    def commit(self, count: int, revocable_count: int, has_non_default: bool) -> list[PairBatch]:
        """Move the first `count` slots to the committed pairs, and return the batches that are full.

        The last `revocable_count` pairs belong to a record that may still be skipped. Their batches go to
        `spool`. `has_non_default` is whether any slot contains a value other than `default_value`.
        """
        keys, values = self.keys, self.values
        del keys[count:], values[count:]
        default_value = self.default_value
        is_small = sys.getsizeof(keys[-1]) < _LARGE_KEY_BYTES
        joined_keys = join_keys(keys) if is_small else None
        if (
            is_small
            and (size := _estimate_bytes(keys, joined_keys, values, has_non_default)) <= MAX_BATCH_BYTES
        ):
            self._append_pairs(keys, joined_keys, values, size, has_non_default)
            pair_batches = self._flush_if_full(revocable_count)
        else:
            pair_batches, size = [], 0
            for index in range(count):
                key, value = keys[index : index + 1], values[index : index + 1]
                pair_size = _estimate_bytes(key, None, value, has_non_default)
                self._append_pairs(key, None, value, pair_size, has_non_default=True)
                pair_batches += self._flush_if_full(max(revocable_count - (count - 1 - index), 0))
                size += pair_size
        slot_count = min(_SLOT_COUNT, 2 * count + 1, MAX_BATCH_BYTES * count // size + 1)
        self.keys = [_EMPTY_SLOT] * slot_count
        if has_non_default or default_value is not self.default_value or count != slot_count:
            self.values = [self.default_value] * slot_count
        self._commit_count += 1
        return pair_batches

    def flush_remaining(self, count: int, has_non_default: bool) -> list[PairBatch]:
        """Commit the first `count` slots, and return all remaining pairs."""
        pair_batches = self.commit(count, 0, has_non_default) if count else []
        return (
            [*pair_batches, self._flush_pairs(len(self._committed_keys))]
            if self._committed_keys
            else pair_batches
        )

    def _append_pairs(
        self, keys: list[Any], joined_keys: str | None, values: list[Any], size: int, has_non_default: bool
    ) -> None:
        if has_non_default and not self._has_non_default:
            self._committed_values, self._has_non_default = (
                [self.default_value] * len(self._committed_keys),
                True,
            )
        if self._has_non_default:
            self._committed_values += values
        self._committed_keys.append_slice(keys, joined_keys)
        self._remaining_bytes -= size

    def _flush_if_full(self, revocable_count: int) -> list[PairBatch]:
        """If the committed pairs fill a batch, return it, or spool it if all of its pairs are revocable."""
        count = len(self._committed_keys)
        if count <= MAX_BATCH_PAIRS - _SLOT_COUNT and self._remaining_bytes > 0:
            return []
        if revocable_count < count:
            return [self._flush_pairs(count - revocable_count)]
        self.spool.append(self._flush_pairs(count))
        return []

    def snapshot_value(self, value: Any, slot_index: int) -> Any:
        """Return a snapshot of `value` for slot `slot_index`, which later mutations do not affect."""
        value_type = type(value)
        if value_type is str or value_type is bytes:
            self._remaining_bytes -= len(value)
        elif value_type not in _SMALL_IMMUTABLE_TYPES:
            copy = self._copy_primitives(value, MAX_PRIMITIVE_DEPTH)
            if copy is None:
                copy = PickledValue(pickle_value(value))
                self._remaining_bytes -= len(copy)
            value = copy
        if self._remaining_bytes < 0:  # Remove the free slots, so that the next pair triggers `commit`.
            del self.keys[slot_index + 1 :]
        return value

    def _copy_primitives(self, value: Any, depth: int) -> Any:
        """Copy up to `depth` levels of tuples, lists and dicts. Return None if `value` must be pickled."""
        value_type = type(value)
        if value_type is tuple or value_type is list:
            items, length = value, len(value)
            if length > _MAX_LOOP_CHECK_ITEMS and _SMALL_IMMUTABLE_TYPES.issuperset(map(type, items)):
                self._remaining_bytes -= _ITEM_BYTES * length
                return value[:]
        elif value_type is dict and _STR_TYPES.issuperset(map(type, value)):
            items, length = value.values(), len(value)
        else:
            return None
        if length > _MAX_COPIED_ITEMS:
            return None
        size, copies = _ITEM_BYTES * length, None
        index = 0
        for item in items:
            item_type = type(item)
            if item_type is str or item_type is bytes:
                size += len(item)
            elif item_type not in _SMALL_IMMUTABLE_TYPES:
                if depth == 1 or (copy := self._copy_primitives(item, depth - 1)) is None:
                    return None
                copies = copies or list(items)
                copies[index] = copy
            index += 1  # noqa: SIM113 - `enumerate` would cost as much as the loop over a short tuple.
        self._remaining_bytes -= size
        if value_type is dict:
            return dict(zip(value, copies, strict=True)) if copies else value.copy()
        return value_type(copies) if copies else value[:]

    def roll_back(self, start: int) -> None:
        """Discard the pairs from slot `start` on. A negative `start` extends into the committed pairs."""
        if start < 0:
            self._committed_keys.truncate(start)
            del self._committed_values[start:]
            self.spool.clear()
            start = 0
        self.keys[start:] = [_EMPTY_SLOT] * (len(self.keys) - start)
        self.values[start:] = [self.default_value] * (len(self.values) - start)

    def _flush_pairs(self, count: int) -> PairBatch:
        """Remove and return the first `count` committed pairs."""
        keys, values = self._committed_keys, self._committed_values
        self._committed_keys, self._committed_values = KeyList(keys[count:]), values[count:]
        keys.truncate(count)
        del values[count:]
        self._remaining_bytes = MAX_BATCH_BYTES
        if not self._has_non_default:
            return PairBatch(keys, repeat_item(self.default_value, count))

        last_value = values[-1]
        is_small = type(last_value) in _SMALL_IMMUTABLE_TYPES or (
            type(last_value) is str and len(last_value) <= _MAX_SHORT_TEXT_CHARS
        )
        is_large_int = type(last_value) is int and last_value.bit_length() > 8 * _MAX_SHORT_TEXT_CHARS
        self.default_value = last_value if is_small and not is_large_int else None
        self._has_non_default = bool(self._committed_keys)
        return PairBatch(keys, SnapshotList(values))


def _estimate_bytes(
    keys: list[Any], joined_keys: str | None, values: list[Any], has_non_default: bool
) -> int:
    return estimate_key_bytes(keys, joined_keys) + (
        estimate_large_int_bytes(values) if has_non_default else 0
    )


def validate_batch_keys(pair_batches: Iterable[PairBatch]) -> Iterator[PairBatch]:
    """Yield `pair_batches`, and raise JobError at the first invalid key."""
    for pair_batch in pair_batches:
        if isinstance(pair_batch.keys, list):
            validate_keys(pair_batch.keys)
        yield pair_batch


def collect_pairs(
    user_function: UserFunction, batches: Iterable[CallBatch], progress: ProgressTracker
) -> Iterator[PairBatch]:
    """Call `user_function` with each argument pair in `batches`, and yield the pairs that it produces.

    The inner loop runs once per pair, so it keeps its state in local variables and avoids function calls.
    """
    buffer = PairBuffer(user_function.spool_directory)
    keys, values, default_value = buffer.keys, buffer.values, buffer.default_value
    count = 0
    has_non_default = False
    input_value: Any = None
    get_batch_progress: Callable[[], Hashable] = tuple

    with progress.register_probe(
        lambda: (get_batch_progress(), length_hint(input_value), buffer.get_progress())
    ):
        for batch in user_function.append_close_call(batches):
            function = batch.function or user_function.function
            task.input_path, get_batch_progress = batch.url, batch.get_progress
            progress.advance()
            for input_key, input_value in batch.arguments:
                record_start = count  # Negative once the record's first pairs have been committed.
                try:
                    pairs = function(input_key, input_value)
                    for pair in pairs if type(pairs) is GeneratorType else convert_to_pairs(pairs):
                        try:
                            key, value = pair
                        except TypeError, ValueError:
                            validate_pair(pair)
                        try:
                            keys[count] = key
                        except IndexError:
                            record_start -= count
                            if pair_batches := buffer.commit(
                                count, -record_start if user_function.can_skip_records else 0, has_non_default
                            ):
                                yield from _pop_batches(pair_batches)
                                task.input_path = batch.url
                            keys, values, default_value = buffer.keys, buffer.values, buffer.default_value
                            count, has_non_default = 0, False
                            keys[0] = key
                        if value is not default_value:
                            if type(pair) is not tuple:
                                validate_pair(pair)
                            value_type = type(value)
                            if (
                                value_type is int
                                or value_type is float
                                or (value_type is str and len(value) <= _MAX_SHORT_TEXT_CHARS)
                            ):
                                values[count] = value
                            else:
                                values[count] = buffer.snapshot_value(value, count)
                            has_non_default = True
                        count += 1
                except (Exception, SystemExit) as error:
                    user_function.handle_error(error, batch, input_key, input_value)
                    buffer.roll_back(record_start)
                    count = max(record_start, 0)
                if record_start < 0 and user_function.can_skip_records:
                    yield from buffer.spool.drain()
                    task.input_path = batch.url
        yield from _pop_batches(buffer.flush_remaining(count, has_non_default))


def _pop_batches(pair_batches: list[PairBatch]) -> Iterator[PairBatch]:
    """Yield and remove each of `pair_batches`, so that the list does not retain a consumed batch."""
    while pair_batches:
        yield pair_batches.pop(0)
