"""The order-preserving key encoding, for a single key and for a column of keys.

Encoded keys compare bytewise in the documented key order, are equal exactly when the keys are equal, and are
prefix-free. Only str keys are ever decoded; any other key is stored next to its encoding. `encode_key` and
the columnar encoders produce identical bytes.
"""

import datetime as dt
import itertools
import math
import operator
import struct
import sys
from collections.abc import Iterable
from decimal import Decimal
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar import binary
from podfold.columnar.values import (
    Column,
    build_primitive_array,
    convert_to_array,
    convert_to_list,
    is_serialized,
    split_tuple_fields,
)
from podfold.common.errors import JobError
from podfold.common.limits import MAX_KEY_BYTES, MAX_KEY_DEPTH, MIB
from podfold.common.redaction import redact_secrets

END = b"\x00"  # Terminates a str, bytes or tuple, and sorts before any continuation.
NONE, NUMBER, STR, BYTES, DATE, TUPLE = (bytes([tag]) for tag in range(1, 7))

# Order-preserving escapes that remove END from text. Applied in this order, and reverted in reverse order.
ESCAPES = ((b"\x01", b"\x01\x02"), (b"\x00", b"\x01\x01"))

SIGN_BIT = 1 << 63
_ALL_BITS = (1 << 64) - 1
_MAX_INTEGER_EXCESS = 0x7FFF
_ENCODED_NAN = NUMBER + _ALL_BITS.to_bytes(8) + bytes(2)
_PRIMITIVE_TYPES = {NoneType, bool, int, float, Decimal, str, bytes, dt.date, dt.datetime}
_HAS_NANOSECONDS = b"\x03"  # Sorts after the tags of a date, a naive datetime and an aware datetime.
_INVERSION_TABLE = bytes(range(255, -1, -1))

# Each group costs a round of column operations. Keys with more types or lengths are encoded individually.
_MAX_GROUPS = 16
_MAX_COLUMNAR_TUPLE_DEPTH = 3

# The day whose `date.toordinal()` would be 0.
_DAY_ZERO = np.datetime64("0000-12-31", "us")
_UTC_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_AWARE_DATETIME_TAG = 2
_KEY_SEPARATOR = (END + STR).decode()

# Two keys of one type that are equal by one of these methods have the same encoding.
_EXACT_EQUALITY_METHODS: tuple[object, ...] = (
    int.__eq__,
    float.__eq__,
    Decimal.__eq__,
    str.__eq__,
    bytes.__eq__,
)


class KeyTypeError(JobError):
    """`key` has a type that the key encoding does not support."""

    def __init__(self, key: object, role: str = "a key", remedy: str | None = None) -> None:
        default_remedy = (
            "Use a tuple." if isinstance(key, list | set | frozenset) else "Convert it to one of these types."
        )
        super().__init__(
            f"A {type(key).__name__} cannot be {role}: {redact_secrets(repr(key)):.80}. "
            "Expected None, bool, int, float, Decimal, str, bytes, date, datetime or a tuple of these. "
            f"{remedy or default_remedy}"
        )
        self.key = key


class KeySizeError(JobError):
    """An encoded key exceeds `MAX_KEY_BYTES`."""

    def __init__(self, subject: str, remedy: str) -> None:
        super().__init__(f"{subject} is larger than the limit of {MAX_KEY_BYTES // MIB} MiB. {remedy}")


def validate_keys(keys: list[Any]) -> None:
    """Raise JobError if any of `keys` is invalid. For keys that are not shuffled, and so not encoded."""
    if not _has_only_primitives(keys):
        for key in keys:
            encode_key(key)


def normalize_keys(keys: list[Any]) -> list[Any]:
    """Apply `normalize_key` to each of `keys`, unless all are primitive."""
    return keys if _has_only_primitives(keys) else list(map(normalize_key, keys))


def _has_only_primitives(keys: list[Any]) -> bool:
    for _ in range(MAX_KEY_DEPTH + 1):
        key_types = set(map(type, keys))
        if tuple not in key_types or not key_types - {tuple} <= _PRIMITIVE_TYPES:
            return key_types <= _PRIMITIVE_TYPES
        tuples = keys if len(key_types) == 1 else [key for key in keys if type(key) is tuple]
        keys = list(itertools.chain.from_iterable(tuples))
    return False


def encode_key(key: object, depth: int = 0) -> bytes:
    """Return the encoding of `key`. `depth` is its tuple nesting level."""
    match key:
        case str():
            return STR + _escape_bytes(str.encode(key, errors="surrogatepass")) + END
        case int() | float() | Decimal():
            return _encode_number(key)
        case tuple():
            if depth >= MAX_KEY_DEPTH:
                raise JobError(f"A key has tuples nested more than {MAX_KEY_DEPTH} deep. Flatten it.")
            return TUPLE + b"".join([encode_key(item, depth + 1) for item in key]) + END
        case None:
            return NONE
        case bytes():
            return BYTES + _escape_bytes(key) + END
        case dt.date():
            return NONE if key != key else _encode_date(key)  # pandas.NaT is None, as numpy's NaT is.
        case np.generic() if not isinstance(python_key := normalize_key(key), np.generic):
            return encode_key(python_key, depth)
        case np.datetime64():
            raise JobError(
                f"The key {key!r} has nanoseconds or a year outside 1 to 9999, so no datetime equals it. "
                "Use .astype('int64') for an exact key, or .astype('datetime64[us]') to drop nanoseconds."
            )
    raise KeyTypeError(key)


def normalize_key(key: Any) -> Any:
    """Return `key` with each numpy scalar replaced by the equal Python scalar, if there is one."""
    if type(key) is tuple:
        return tuple(map(normalize_key, key))
    if isinstance(key, np.datetime64) and isinstance(key.item(), int):  # Not representable as datetime.
        microsecond_key = key.astype("datetime64[us]")
        return (
            microsecond_key.item()
            if microsecond_key == key and not isinstance(microsecond_key.item(), int)
            else key
        )
    if isinstance(key, dt.datetime) and key != key:  # pandas.NaT
        return None
    return key.item() if isinstance(key, np.generic) and not isinstance(key, np.timedelta64) else key


def _escape_bytes(text: bytes) -> bytes:
    for unescaped, escaped in ESCAPES:
        text = text.replace(unescaped, escaped)
    return text


def _encode_number(number: float | Decimal) -> bytes:
    """Encode `number` as the greatest float not above it, the integer excess over that, and any remainder.

    Every float and every 64-bit int takes 11 bytes. Only other numbers need their decimal digits.
    """
    if isinstance(number, Decimal) and number.is_nan() or number != number:  # noqa: RUF021
        return _ENCODED_NAN
    try:
        floor = float(number)
    except OverflowError:
        floor = math.inf if number > 0 else -math.inf
    if floor == number:
        return NUMBER + _encode_float(floor) + bytes(2)
    if floor > number:
        floor = math.nextafter(floor, -math.inf)

    excess, is_exact = 0, False
    if abs(floor) >= 2**53 and -sys.float_info.max < number < sys.float_info.max:
        excess = min(math.floor(number) - int(floor), _MAX_INTEGER_EXCESS)
        is_exact = number == int(floor) + excess
    encoded_key = NUMBER + _encode_float(floor) + (excess << 1 | (not is_exact)).to_bytes(2)
    return encoded_key if is_exact else encoded_key + _encode_digits(Decimal(number))


def _encode_float(number: float) -> bytes:
    bits = int.from_bytes(struct.pack(">d", number + 0.0))  # Adding 0.0 turns -0.0 into 0.0.
    return (bits ^ (_ALL_BITS if bits & SIGN_BIT else SIGN_BIT)).to_bytes(8)


def _encode_digits(number: Decimal) -> bytes:
    """Return an encoding of `number` that orders non-zero numbers of the same sign."""
    is_negative, digits, _ = number.as_tuple()
    significant_digits = bytes(digit + 1 for digit in digits).rstrip(b"\x01")
    magnitude = (number.adjusted() + SIGN_BIT).to_bytes(8) + significant_digits + END
    return magnitude.translate(_INVERSION_TABLE) if is_negative else magnitude


def _encode_date(date: dt.date) -> bytes:
    # A date, a naive datetime and an aware one are never equal, even at the same instant.
    elapsed, subtype_tag = dt.timedelta(days=date.toordinal()), 0
    if isinstance(date, dt.datetime):
        offset = date.utcoffset()
        elapsed += dt.timedelta(0, date.second, date.microsecond, minutes=date.minute, hours=date.hour)
        elapsed, subtype_tag = (elapsed, 1) if offset is None else (elapsed - offset, 2)
    nanoseconds: int = getattr(date, "nanosecond", 0)  # pandas.Timestamp
    fraction = _HAS_NANOSECONDS + nanoseconds.to_bytes(2) if nanoseconds else b""
    return DATE + (elapsed // dt.timedelta.resolution).to_bytes(8) + fraction + bytes([subtype_tag])


class KeyList(list[Any]):
    """Keys with the results of `join_keys` for their slices, so that `encode_keys` need not join again."""

    def __init__(self, keys: Iterable[Any] = ()) -> None:
        super().__init__(keys)
        self.joined_slices: list[str] | None = None if self else []  # None unless they cover every key.

    def append_slice(self, keys: list[Any], joined_keys: str | None) -> None:
        self.extend(keys)
        if joined_keys is None:
            self.joined_slices = None
        elif self.joined_slices is not None:
            self.joined_slices.append(joined_keys)

    def truncate(self, end_index: int) -> None:
        if end_index < len(self):
            del self[end_index:]
            self.joined_slices = None


def join_keys(keys: list[Any]) -> str | None:
    """Return the non-empty `keys` joined by the separator of their encodings, or None unless all are str."""
    if type(keys[0]) is not str:
        return None
    try:
        return _KEY_SEPARATOR.join(keys)
    except TypeError:
        return None


class EncodedKeys(NamedTuple):
    """A column of encoded keys, and the original keys if they cannot be decoded."""

    encoded_keys: pa.Array
    keys: pa.Array | None  # None if all keys are str, which `decode_string_keys` restores.


def encode_keys(keys: Column) -> EncodedKeys:
    """Encode the non-empty column `keys`. Raise JobError if a key has an invalid type or size."""
    if not isinstance(keys, list) and is_serialized(keys):
        keys = convert_to_list(keys)
    if not isinstance(keys, list):
        result = _encode_array(keys)
    elif type(keys[0]) is str and (encoded_keys := _encode_strings(keys)) is not None:
        result = EncodedKeys(encoded_keys, None)
    elif (array := build_primitive_array(keys)) is not None:
        result = _encode_array(array)
    else:
        keys = normalize_keys(keys)
        result = EncodedKeys(_encode_list(keys, 0), convert_to_array(keys))
    _validate_key_sizes(result.encoded_keys)
    return result


def encode_sort_keys(keys: Column) -> pa.Array:
    """Encode `keys` that are only compared and never restored, such as the sort keys of values."""
    is_native = not isinstance(keys, list) and not is_serialized(keys)
    encoded_keys = encode_native_keys(keys) if is_native else _encode_list(convert_to_list(keys), 0)
    _validate_key_sizes(encoded_keys)
    return encoded_keys


def decode_string_keys(encoded_keys: pa.Array) -> pa.Array:
    """Return the str keys for `encoded_keys`, whose `EncodedKeys.keys` is None."""
    texts = pc.binary_slice(encoded_keys, len(STR), -len(END))
    if _needs_escapes(texts):
        for unescaped, escaped in reversed(ESCAPES):
            texts = pc.replace_substring(texts, escaped, unescaped)
    return texts.view(pa.string())


def _validate_key_sizes(encoded_keys: pa.Array) -> None:
    if encoded_keys.nbytes > MAX_KEY_BYTES and binary.get_lengths(encoded_keys).max() > MAX_KEY_BYTES:
        raise KeySizeError("A key", "Use its digest as the key, and move the data to the value.")


def _encode_strings(keys: list[Any]) -> pa.Array | None:
    """Encode `keys`, or return None unless all are str and need no escapes.

    One `join` checks the types, copies the text and adds the tags, in the time of a conversion alone.
    """
    joined_slices = keys.joined_slices if isinstance(keys, KeyList) else None
    try:
        data = STR + _KEY_SEPARATOR.join(joined_slices or keys).encode() + END
    except TypeError, UnicodeEncodeError:
        return None
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) <= 1)
    if len(ends) != len(keys):  # Some key needs escapes.
        return None
    offsets = np.zeros(len(keys) + 1, np.int32)
    np.add(ends, 1, out=offsets[1:], casting="unsafe")
    return binary.build_from_buffers(offsets, data)


def _encode_array(keys: pa.Array) -> EncodedKeys:
    return EncodedKeys(encode_native_keys(keys), None if keys.type == pa.string() else keys)


def _encode_list(keys: list[Any], depth: int) -> pa.Array:
    array = build_primitive_array(keys) if type(keys[0]) is not tuple else None
    return _encode_mixed_list(keys, depth) if array is None else encode_native_keys(array)


def _encode_mixed_list(keys: list[Any], depth: int = 0) -> pa.Array:
    """Encode `keys` in groups of one type and tuple length, as for `(word, None)` among `(word, other)`."""
    key_types = list(map(type, keys))
    if len(distinct_types := set(key_types)) > 1:
        return _encode_by_group(keys, key_types, distinct_types, depth)
    if distinct_types == {dt.datetime} and None not in map(dt.datetime.utcoffset, keys):
        return _encode_aware_datetimes(keys)
    if isinstance(keys[0], np.generic) and keys[0].dtype.kind not in "mM":
        python_keys = normalize_keys(keys)
        if not isinstance(python_keys[0], np.generic):
            return _encode_list(python_keys, depth)
    if issubclass(key_types[0], tuple) and depth < _MAX_COLUMNAR_TUPLE_DEPTH:
        lengths = list(map(len, keys))
        if 1 < len(distinct_lengths := set(lengths)) <= _MAX_GROUPS:
            return _encode_by_group(keys, lengths, distinct_lengths, depth)
        if fields := split_tuple_fields(keys):
            return binary.join_columns(TUPLE, *(_encode_list(field, depth + 1) for field in fields), END)
    return _encode_individually(keys, depth)


def _encode_by_group(keys: list[Any], labels: list[Any], distinct_labels: set[Any], depth: int) -> pa.Array:
    """Encode the `keys` with equal `labels` as one column each, and restore the order of `keys`."""
    if len(distinct_labels) > _MAX_GROUPS:
        return _encode_individually(keys, depth)
    group_id_by_label = {label: group_id for group_id, label in enumerate(distinct_labels)}
    group_ids = np.frombuffer(bytes(map(group_id_by_label.__getitem__, labels)), np.uint8)
    masks = [group_ids == group_id for group_id in group_id_by_label.values()]
    encoded_groups = [_encode_list(list(itertools.compress(keys, mask.tobytes())), depth) for mask in masks]
    source_indexes = np.empty(len(keys), np.int64)
    source_indexes[np.argsort(group_ids, stable=True)] = np.arange(len(keys))
    return pa.concat_arrays(encoded_groups).take(source_indexes)


def _encode_individually(keys: list[Any], depth: int) -> pa.Array:
    """Call `encode_key` once for each distinct item of `keys`."""
    indexes: dict[Any, int] = {}
    try:
        rows = np.array([indexes.setdefault(cache_key, len(indexes)) for cache_key in _get_cache_keys(keys)])
    except TypeError:  # An unhashable key, such as a signalling NaN.
        rows = np.arange(len(keys))
    distinct_rows = np.empty(rows.max() + 1, np.int64)
    distinct_rows[rows] = np.arange(len(keys))
    return pa.array([encode_key(keys[row], depth) for row in distinct_rows.tolist()], pa.binary()).take(rows)


def _get_cache_keys(keys: list[Any]) -> Iterable[Any]:
    """Return a hashable object per key, such that equal objects imply equal encodings.

    The keys themselves do not qualify in general: `==` ignores `fold`, and a subclass can override it.
    """
    key_type, *other_types = set(map(type, keys))
    if not other_types and key_type.__eq__ in _EXACT_EQUALITY_METHODS:
        return keys
    if not other_types and issubclass(key_type, dt.datetime):
        return zip(keys, map(operator.attrgetter("fold"), keys), strict=True)
    return map(id, keys)


def _encode_aware_datetimes(keys: list[dt.datetime]) -> pa.Array:
    since_epoch = pa.array([key - _UTC_EPOCH for key in keys], pa.duration("us"))
    return _encode_date_array(since_epoch.view(pa.timestamp("us", "UTC")))


def encode_native_keys(keys: pa.Array) -> pa.Array:
    """Return the result of `encode_key` for each item of the native array `keys`."""
    if pa.types.is_struct(keys.type):
        return binary.join_columns(TUPLE, *map(encode_native_keys, keys.flatten()), END)
    if pa.types.is_null(keys.type):
        return pa.repeat(NONE, len(keys))
    if keys.type in (pa.string(), pa.binary()):
        texts = keys.view(pa.binary())
        if _needs_escapes(texts):
            for unescaped, escaped in ESCAPES:
                texts = pc.replace_substring(texts, unescaped, escaped)
        return binary.enclose_items(STR if keys.type == pa.string() else BYTES, texts, END)
    if pa.types.is_temporal(keys.type):
        return _encode_date_array(keys)
    return _encode_number_array(keys.to_numpy(zero_copy_only=False))


def _needs_escapes(texts: pa.Array) -> bool:
    return bool(binary.get_buffers(texts)[1].min(initial=2) <= 1)


def _encode_number_array(numbers: np.ndarray[Any, Any]) -> pa.Array:
    encoded_keys = np.zeros(len(numbers), [("tag", "S1"), ("floor", ">u8"), ("excess", ">u2")])
    encoded_keys["tag"] = NUMBER
    with np.errstate(invalid="ignore"):  # A signalling NaN is encoded like any other NaN.
        floors = numbers.astype(np.float64) + 0.0
    if numbers.dtype == np.int64 and np.abs(floors).max() >= 2**53:
        floors = np.minimum(floors, np.nextafter(2.0**63, 0))
        floors = np.where(floors.astype(np.int64) > numbers, np.nextafter(floors, -np.inf), floors)
        encoded_keys["excess"] = (numbers - floors.astype(np.int64)) << 1
    bits = floors.view(np.int64)
    sortable_bits = (bits ^ (bits >> 63 | -SIGN_BIT)).view(np.uint64)
    sortable_bits[np.isnan(floors)] = np.iinfo(np.uint64).max
    encoded_keys["floor"] = sortable_bits
    return binary.build_from_rows(encoded_keys.view(np.uint8).reshape(len(numbers), -1))


def _encode_date_array(dates: pa.Array) -> pa.Array:
    encoded_keys = np.zeros(len(dates), [("tag", "S1"), ("microseconds", ">i8"), ("subtype_tag", "u1")])
    encoded_keys["tag"] = DATE
    encoded_keys["microseconds"] = dates.to_numpy(zero_copy_only=False) - _DAY_ZERO
    is_datetime = pa.types.is_timestamp(dates.type)
    encoded_keys["subtype_tag"] = _AWARE_DATETIME_TAG if is_datetime and dates.type.tz else is_datetime
    return binary.build_from_rows(encoded_keys.view(np.uint8).reshape(len(dates), -1))
