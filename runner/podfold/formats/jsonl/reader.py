"""The JSON Lines reader. A record is the value on one line, and blank lines are skipped."""

import io
import json
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, TypedDict

import msgspec
import numpy as np

from podfold.common.limits import KIB
from podfold.formats.base import BadRecord, ReadContext, Records, create_part_modified_error
from podfold.formats.lines import Offsets, format_offset
from podfold.formats.records import ValueRecords, convert_record_to_pair
from podfold.formats.text import TextBlock, read_part_lines, read_text_blocks
from podfold.job.step import Pair
from podfold.schema.files import FileSplit
from podfold.storage.registry import StoreRegistry

# Parsed values are several times the size of their text. A batch of this size is mapped while it is still
# in the CPU cache.
_BATCH_BYTES = 64 * KIB

type Decode = Callable[[bytes], Any]

_decode_json = msgspec.json.Decoder().decode
_DECODE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)


def read_jsonl(context: ReadContext) -> Iterator[Records | BadRecord]:
    stream, decode = context.open_stream(), _build_decoder(context.options.fields)
    for block in read_text_blocks(stream, context.encoding):
        if isinstance(block, BadRecord):
            yield block
        else:
            yield from parse_block(stream.url, block, _BATCH_BYTES, decode)


def read_jsonl_part(stores: StoreRegistry, part: FileSplit) -> Iterator[Pair]:
    try:
        yield from map(convert_record_to_pair, map(_parse_line, read_part_lines(stores, part)))
    except ValueError:
        raise create_part_modified_error(part.file.url) from None


@cache
def _build_decoder(fields: frozenset[str] | None) -> Decode:
    """Return a decoder. With `fields`, it skips all other members and raises for a non-object value."""
    if fields is None:
        return _decode_json
    projection_type = TypedDict("Projection", dict.fromkeys(fields, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(projection_type).decode


def parse_block(
    url: str, block: TextBlock, batch_bytes: int, decode: Decode = _decode_json
) -> Iterator[Records | BadRecord]:
    """Parse the lines of `block` with `decode`, in batches of approximately `batch_bytes`."""
    rows, data, stored_bytes = block
    row_count = len(rows.offsets)
    buffer = io.BytesIO(data)
    batch_row_count = max(1, row_count * batch_bytes // len(data))
    for start_index in range(0, row_count, batch_row_count):
        lines = list(islice(buffer, batch_row_count))
        offsets = rows.offsets[start_index : start_index + batch_row_count]
        try:
            # `decode_lines` would accept a value that spans lines, and several values on one line.
            values, reparse = list(map(decode, lines)), partial(_reparse_line, lines)
        except _DECODE_ERRORS:
            offsets, values = yield from _parse_lines_individually(url, lines, offsets)
            reparse = None
        if values:
            yield ValueRecords(url, offsets, stored_bytes, values, reparse)
            stored_bytes = 0


def _parse_lines_individually(
    url: str, lines: list[bytes], offsets: Offsets
) -> Generator[BadRecord, None, tuple[Offsets, list[Any]]]:
    """Yield a BadRecord for each of the `lines` that is invalid. Return the others' offsets and values."""
    valid_offsets, values = [], []
    for offset, line in zip(offsets.tolist(), lines, strict=True):
        if line.isspace():
            continue
        try:
            values.append(_parse_line(line))
            valid_offsets.append(offset)
        except _DECODE_ERRORS as error:
            reason = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            hint = "Each line must be one complete JSON value; `jq -c '.[]'` converts an array to such lines."
            yield BadRecord(url, format_offset(offset), f"it is not valid JSON ({reason}). {hint}")
    return np.array(valid_offsets, dtype=np.int64), values


def _reparse_line(lines: list[bytes], index: int) -> Any:
    try:
        return _parse_line(lines[index])
    except _DECODE_ERRORS:
        # A member outside the projection is invalid, such as an integer beyond Python's digit limit.
        return lines[index]


def _parse_line(line: bytes) -> Any:
    try:
        return _decode_json(line)
    except _DECODE_ERRORS:
        # Unlike msgspec, the json module writes and reads NaN and Infinity.
        # A line of concatenated files may start with a BOM.
        return json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
