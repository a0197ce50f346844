"""The CSV reader. A record is a row, as a dict from column name to string."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.csv

from podfold.common.limits import KIB
from podfold.formats.base import BadRecord, ReadContext, Records
from podfold.formats.csv.dialect import Dialect
from podfold.formats.csv.header import Header, read_header
from podfold.formats.csv.scanner import (
    QUOTE,
    QUOTING_HINT,
    UNBALANCED_QUOTE_MESSAGE,
    RowBlock,
    find_quote_runs,
    read_row_blocks,
)
from podfold.formats.lines import CR, LF, RawRecordBlock, find_undecodable_rows, format_offset, reject_rows
from podfold.formats.records import BatchRecords, ValueRecords
from podfold.formats.streams import Encoding

# Below this size, the csv module finishes within the fixed overhead of a call to Arrow.
_MIN_ARROW_BYTES = 16 * KIB

# Arrow would start a thread for each block, to catch signals during a call that takes milliseconds.
pa.enable_signal_handlers(False)

_REPEATED_HEADER_MESSAGE = (
    "it repeats the header, as in concatenated files. Remove it, or pass the files separately. "
    "With --columns, skip a header with --skip-rows 1 (input.skipRows)."
)
_QUOTE_SPANS_ROWS_MESSAGE = (
    "a quoted field spans lines that are complete rows. Set --quoting none (input.quoting) if quotes are "
    "ordinary text in this file, or --quoting rfc4180 if the field does contain these lines."
)


def read_csv(context: ReadContext) -> Iterator[Records | BadRecord]:
    stream, encoding, fields = context.open_stream(), context.encoding, context.options.fields
    header = read_header(stream, encoding, context.spec)
    if header is None:
        return
    # Arrow interprets an empty column list as all columns.
    names = [name for name in header.names if fields is None or name in fields] or list(header.names[:1])
    for block in read_row_blocks(stream, header.end, header.dialect):
        rows = block.rows
        stored_bytes = stream.take_stored_bytes(int(rows.offsets[0]) + len(rows.data))
        errors = _find_merged_rows(block, header) | dict.fromkeys(
            block.unbalanced_quote_rows, UNBALANCED_QUOTE_MESSAGE
        )
        rows = yield from _reject_multiline_rows(stream.url, rows, errors, header, min_field_count=1)
        rows = rows.drop_rows(_find_blank_rows(rows, header))
        rows = yield from reject_rows(stream.url, rows, _find_repeated_headers(rows, header))
        try:
            records = _parse_rows(stream.url, rows, stored_bytes, header, encoding, names)
        except ValueError:
            errors = _find_wrong_field_count_rows(rows, header) | find_undecodable_rows(rows, encoding)
            rows = yield from _reject_multiline_rows(stream.url, rows, errors, header, len(header.names))
            records = _parse_rows(stream.url, rows, stored_bytes, header, encoding, names)
        if len(records):
            yield records


def _reject_multiline_rows(
    url: str, rows: RawRecordBlock, errors: Mapping[int, str], header: Header, min_field_count: int
) -> Generator[BadRecord, None, RawRecordBlock]:
    """Yield a bad record for each row index in `errors`, and return the other rows.

    An unbalanced quote merges rows, so each further line of a rejected row is also a bad record if it has
    at least `min_field_count` fields.
    """
    delimiter = header.dialect.delimiter.encode()
    for index in sorted(errors):
        row_offset = line_offset = int(rows.offsets[index])
        yield BadRecord(url, format_offset(row_offset), errors[index])
        reason = f"it is inside a quoted field of the bad row at byte {row_offset}. {QUOTING_HINT}"
        for previous_line, line in pairwise(rows.get_row(index).splitlines(keepends=True)):
            line_offset += len(previous_line)
            if line.strip(b" \t\r\n" + delimiter) and line.count(delimiter) + 1 >= min_field_count:
                yield BadRecord(url, format_offset(line_offset), reason)
    return rows.drop_rows(list(errors))


def _find_merged_rows(block: RowBlock, header: Header) -> dict[int, str]:
    """Find the tab-separated rows whose lines would be complete rows under --quoting none."""
    rows, line_breaks = block.rows, block.quoted_breaks
    if header.dialect != Dialect("\t", quoting=None) or not len(line_breaks):
        return {}
    tab_count = len(header.names) - 1
    tabs = np.flatnonzero(np.frombuffer(rows.data, np.uint8) == ord("\t"))
    row_indexes = np.searchsorted(rows.bounds, line_breaks, "right") - 1
    row_tab_counts = np.diff(np.searchsorted(tabs, rows.bounds))
    errors = {}
    for index in rows.find_indexes(line_breaks[row_tab_counts[row_indexes] >= 2 * tab_count]):
        is_complete = [line.count(b"\t") == tab_count for line in rows.get_row(index).splitlines() if line]
        if is_complete[0] and is_complete[-1] and 2 * sum(is_complete) > len(is_complete):
            errors[index] = _QUOTE_SPANS_ROWS_MESSAGE
    return errors


def _parse_rows(
    url: str, rows: RawRecordBlock, stored_bytes: int, header: Header, encoding: Encoding, names: list[str]
) -> Records:
    """Parse the columns `names` of `rows`. Raise ValueError for an invalid encoding or field count."""
    data, dialect = encoding.convert_to_utf8(rows.data), header.dialect
    if len(data) < _MIN_ARROW_BYTES:
        values = [dict(zip(header.names, fields, strict=True)) for fields in dialect.parse_rows(data)]
        return ValueRecords(url, rows.offsets, stored_bytes, values)
    data = dialect.escape_literal_backslashes(data)
    if data.startswith(BOM_UTF8):  # Arrow strips a BOM only at the start of its input.
        data = b"\n" + data
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=header.names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=False if dialect.quoting == "none" else '"',
            escape_char=dialect.escape_character or False,
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(header.names, pa.string()), include_columns=names, check_utf8=False
        ),
    )
    (batch,) = table.combine_chunks().to_batches()

    def reparse_row(index: int) -> object:
        row = rows.slice_rows(index, index + 1)
        return next(iter(_parse_rows(url, row, 0, header, encoding, list(header.names)).values()))

    return BatchRecords(url, rows.offsets, stored_bytes, batch, reparse_row)


def _find_blank_rows(rows: RawRecordBlock, header: Header) -> list[int]:
    """Find the `rows` with only delimiters and whitespace. With a single column, whitespace is a value."""
    is_blank_byte = np.zeros(256, dtype=np.bool_)
    is_blank_byte[[ord(header.dialect.delimiter), ord(" "), ord("\t"), CR, LF]] = True
    content = np.frombuffer(rows.data, np.uint8)
    if len(header.names) == 1 or not is_blank_byte[content[rows.bounds[:-1]]].any():
        return []
    blank_indexes: list[int] = np.flatnonzero(
        np.logical_and.reduceat(is_blank_byte[content], rows.bounds[:-1])
    ).tolist()
    return blank_indexes


def _find_repeated_headers(rows: RawRecordBlock, header: Header) -> dict[int, str]:
    if len(header.names) == 1:  # A single column may contain its own name as a value.
        return {}
    content = np.frombuffer(rows.data, np.uint8)
    # Prefilter: few rows start with the first two bytes of the header or of a byte order mark.
    first_bytes, second_bytes = content[rows.bounds[:-1]], content.take(rows.bounds[:-1] + 1, mode="clip")
    prefix_matches = [
        (first_bytes == text[0]) & (second_bytes == text[1]) for text in (header.text, BOM_UTF8)
    ]
    candidates = np.flatnonzero(prefix_matches[0] | prefix_matches[1])
    if not len(candidates) or header.text not in rows.data:
        return {}
    candidate_rows = {index: rows.get_row(index) for index in candidates.tolist()}
    return {
        index: _REPEATED_HEADER_MESSAGE
        for index, text in candidate_rows.items()
        if text.rstrip(b"\r\n").removeprefix(BOM_UTF8) == header.text
    }


def _find_wrong_field_count_rows(rows: RawRecordBlock, header: Header) -> dict[int, str]:
    data, delimiter = header.dialect.mask_literal_quotes(rows.data), header.dialect.delimiter
    delimiter_offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(delimiter))
    delimiter_offsets = delimiter_offsets[
        ~find_quote_runs(data, ord(delimiter)).are_quoted(delimiter_offsets)
    ]
    field_counts = np.diff(np.searchsorted(delimiter_offsets, rows.bounds)) + 1
    return {
        index: f"the header has {len(header.names)} fields, and this row has {field_counts[index]}. "
        f"A field that contains {delimiter!r} must be quoted. "
        + (
            QUOTING_HINT
            if QUOTE in rows.get_row(index)
            else "Skip rows above the header with --skip-rows (input.skipRows)."
        )
        for index in np.flatnonzero(field_counts != len(header.names)).tolist()
    }
