"""The writers of text and JSON Lines, and their JSON encoding."""

import dataclasses
import math
import reprlib
import zlib
from abc import abstractmethod
from collections.abc import Buffer, Iterable, Sequence
from compression import zstd
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar.binary import get_buffers
from podfold.common.errors import JobError
from podfold.formats.base import WriteOptions, WriteResult
from podfold.formats.lines import convert_lines_to_array, find_line_bounds
from podfold.formats.pair_writer import PairWriter, convert_dataclass_to_dict, convert_to_builtin
from podfold.storage.store import PendingWriter

# Three times as fast as the default level 6, for files that are about 10% larger.
_GZIP_LEVEL = 3
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # Selects the gzip container.

_JSON_ENCODER = msgspec.json.Encoder(enc_hook=convert_to_builtin)
_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=convert_to_builtin)
_MSGPACK_FLOAT64_TAG = 0xCB
_ENCODE_ERRORS = (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError)


class _LineWriter(PairWriter):
    def __init__(self, output: PendingWriter, options: WriteOptions) -> None:
        self._output = output
        self._compressor: zlib._Compress | zstd.ZstdCompressor | None = None
        if options.compression == "gzip":
            self._compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WBITS)
        elif options.compression == "zstd":
            self._compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})

    @abstractmethod
    def _encode_lines(self, keys: list[Any] | pa.Array, values: list[Any] | pa.Array) -> Buffer: ...

    def write(self, keys: list[Any], values: list[Any]) -> None:
        if keys:
            self._write_bytes(self._encode_lines(keys, values))

    def write_columns(self, keys: pa.Array, values: pa.Array) -> None:
        if len(keys):
            self._write_bytes(self._encode_lines(keys, values))

    def close(self) -> WriteResult:
        if self._compressor:
            self._output.write(self._compressor.flush())
        return WriteResult()

    def _write_bytes(self, data: Buffer) -> None:
        self._output.write(self._compressor.compress(data) if self._compressor else data)


class TextWriter(_LineWriter):
    """Writes `key<TAB>value` lines. If the key or the value is None, it is omitted together with the tab."""

    def write_lines(self, lines: bytes) -> None:
        """Append the LF-terminated `lines` of a Streaming command unchanged."""
        self._write_bytes(lines)

    def _encode_lines(self, keys: list[Any] | pa.Array, values: list[Any] | pa.Array) -> Buffer:
        keys, values = _convert_to_text(keys), _convert_to_text(values)
        _check_separators(keys, values)
        if keys.null_count or values.null_count:
            tabs = pc.if_else(pc.and_(keys.is_valid(), values.is_valid()), "\t", "")
            return _join_rows(keys, tabs, values, "\n")
        return _join_rows(keys, "\t", values, "\n")


class JsonLinesWriter(_LineWriter):
    """Writes `{"key": ..., "value": ...}` lines, or only the value if the key is None."""

    def _encode_lines(self, keys: list[Any] | pa.Array, values: list[Any] | pa.Array) -> Buffer:
        keys = _convert_to_json(keys)
        has_no_key = pc.equal(keys, "null")
        if has_no_key.true_count == len(keys) and isinstance(values, list):
            return encode_json_lines(values)
        fragments = ['{"key":', keys, ',"value":', "}"]
        if has_no_key.true_count:
            fragments = [pc.if_else(has_no_key, "", fragment) for fragment in fragments]
        return _join_rows(*fragments[:3], _convert_to_json(values), fragments[3], "\n")


def _convert_to_json(column: list[Any] | pa.Array) -> pa.Array:
    if isinstance(column, list):
        return _encode_json_column(column)
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.string()).fill_null("null")
    return _encode_json_column(column.to_pylist())


def _convert_to_text(column: list[Any] | pa.Array) -> pa.Array:
    """Return `column` as a string array: strings unchanged, None as null, and other values as JSON."""
    if not isinstance(column, list):
        if column.type in (pa.string(), pa.large_string(), pa.int64(), pa.bool_(), pa.null()):
            return column.cast(pa.string())
        column = column.to_pylist()
    value_types = set(map(type, column))
    text_types = {value_type for value_type in value_types if issubclass(value_type, str | NoneType)}
    if not text_types:
        return _encode_json_column(column)
    if text_types != value_types:
        non_text_values = [value for value in column if type(value) not in text_types]
        encoded_values = iter(_encode_json_column(non_text_values).to_pylist())
        column = [value if type(value) in text_types else next(encoded_values) for value in column]
    try:
        return pa.array(column, pa.string())
    except UnicodeEncodeError as error:
        raise JobError(f"Cannot write {reprlib.repr(error.object)} to the output: {error.reason}.") from None


def _check_separators(keys: pa.Array, values: pa.Array) -> None:
    """Raise JobError if a string in `keys` or `values` contains a separator of the text format.

    This searches the data buffers, and examines individual strings only after a match.
    """
    key_bytes = get_buffers(keys)[1].tobytes()
    for column, content in ((keys, key_bytes), (values, get_buffers(values)[1].tobytes())):
        if b"\n" in content or b"\r" in content:
            _reject_strings(column.filter(pc.match_substring_regex(column, "[\r\n]")), "a line break")
    if b"\t" in key_bytes and values.null_count < len(values):
        is_ambiguous = pc.and_(pc.match_substring(keys, "\t"), values.is_valid())
        _reject_strings(keys.filter(is_ambiguous), "a tab in a key")


def _reject_strings(invalid_strings: pa.Array, description: str) -> None:
    if len(invalid_strings):
        raise JobError(
            f"Text output cannot contain {description}, as in {reprlib.repr(invalid_strings[0].as_py())}: "
            "it would not read back as one record. Use --output-format jsonl (output.format)."
        )


def _join_rows(*columns: pa.Array | str) -> Buffer:
    """Return the row-wise concatenation of `columns` as one buffer. A null counts as an empty string."""
    return get_buffers(pc.binary_join_element_wise(*columns, "", null_handling="replace"))[1].data


def _encode_json_column(values: Sequence[Any]) -> pa.Array:
    """Return the JSON text of each of the `values`. No such text contains a line break or a tab."""
    lines = encode_json_lines(values)
    return convert_lines_to_array(lines, find_line_bounds(lines))


def encode_json_lines(values: Sequence[Any]) -> bytes:
    """Encode `values` as JSON Lines, preserving NaN and the infinities. Raise JobError if one is invalid."""
    try:
        lines = _JSON_ENCODER.encode_lines(values)
        if b"null" in lines and _may_have_non_finite_floats(values):
            return _JSON_ENCODER.encode_lines([_replace_non_finite_floats(value) for value in values])
    except _ENCODE_ERRORS:
        raise _create_encode_error(values) from None
    return lines


def _may_have_non_finite_floats(values: Sequence[Any]) -> bool:
    """Return whether `values` may contain NaN or an infinity.

    msgspec's JSON has null for NaN and the infinities. MessagePack keeps their bits, for a bulk search.
    """
    try:
        encoded = np.frombuffer(_MSGPACK_ENCODER.encode(values), np.uint8)
    except _ENCODE_ERRORS:
        return True
    tag_offsets = np.flatnonzero(encoded[:-2] == _MSGPACK_FLOAT64_TAG)
    return bool(((encoded[tag_offsets + 1] & 0x7F == 0x7F) & (encoded[tag_offsets + 2] >= 0xF0)).any())


def _replace_non_finite_floats(value: Any) -> Any:
    """Replace NaN and the infinities in `value` with the literals that the json module and podfold read."""
    match value:
        case float() if not math.isfinite(value):
            return msgspec.Raw(b"NaN" if math.isnan(value) else b"Infinity" if value > 0 else b"-Infinity")
        case np.generic() | np.ndarray():
            return _replace_non_finite_floats(convert_to_builtin(value))
        case dict():
            return {name: _replace_non_finite_floats(member) for name, member in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_replace_non_finite_floats(element) for element in value]
        case _ if dataclasses.is_dataclass(value):
            return _replace_non_finite_floats(convert_dataclass_to_dict(value))
        case _:
            return value


def _create_encode_error(values: Iterable[Any]) -> JobError:
    """Return an error that names the first of the `values` that cannot be encoded."""
    for value in values:
        try:
            _JSON_ENCODER.encode(value)
        except RecursionError:
            break
        except _ENCODE_ERRORS as error:
            return JobError(
                f"Cannot write {reprlib.repr(value)} to the output: {error}. "
                "Yield strings, numbers, dates, bytes, and lists and dicts of these."
            )
    return JobError("Cannot write a value to the output: it contains itself, or is nested too deeply.")
