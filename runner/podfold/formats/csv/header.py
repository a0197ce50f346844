"""Reading the header of a CSV file, and detecting a wrong delimiter or a missing header."""

import csv
import re
import reprlib
from codecs import BOM_UTF8
from collections import Counter
from itertools import islice, pairwise
from typing import NamedTuple

from podfold.common.errors import JobError
from podfold.common.limits import KIB, MIB
from podfold.formats.csv.dialect import Dialect, parse_delimiter
from podfold.formats.csv.scanner import (
    MAX_ROW_BYTES,
    QUOTE,
    UNBALANCED_QUOTE_MESSAGE,
    create_row_too_long_error,
    scan_rows,
)
from podfold.formats.file_names import get_extension
from podfold.formats.signatures import check_is_text
from podfold.formats.streams import MARGIN_BYTES, Encoding, Stream
from podfold.schema.spec import InputSpec

# Successive read sizes. The first keeps small files fast, and contains nearly every header.
_HEAD_SIZES_BYTES = (2 * KIB, MARGIN_BYTES, MAX_ROW_BYTES)

# The number of data rows that the header is validated against.
_SAMPLE_ROW_COUNT = 5

_EXCEL_SEP_LINE = re.compile(rb'"?sep=([\t -!#-~])"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)
_QUOTED_TEXT = re.compile(rb'"[^"]*"')
_COMMON_DELIMITERS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class Header(NamedTuple):
    names: tuple[str, ...]
    dialect: Dialect
    text: bytes  # The raw row, without its line terminator.
    end: int  # The offset at which the data rows start.


def read_header(stream: Stream, encoding: Encoding, spec: InputSpec) -> Header | None:
    """Return the validated header of `stream`, or one built from `spec.columns`. None if it has no rows."""
    check_is_text(stream.url, stream.read_head(MARGIN_BYTES), encoding)
    start, dialect, is_delimiter_declared = _read_preamble(stream, spec)
    first_rows = _read_first_rows(stream, start, dialect)
    if not first_rows:
        return None
    offset, text = first_rows[0]
    masked_rows = [dialect.mask_literal_quotes(row) for _, row in first_rows]
    field_counts = [_count_fields(row, dialect) for row in masked_rows]
    if spec.columns and len(spec.columns) not in field_counts:
        raise JobError(
            f"--columns (input.columns) names {len(spec.columns)} columns, but the first row of "
            f"{stream.url}, {reprlib.repr(text.decode(errors='replace'))}, has {field_counts[0]} when "
            f"split at {dialect.delimiter!r}. Check --columns, --delimiter, --quoting and --skip-rows."
        )
    if not is_delimiter_declared:
        # Data, unlike a header, may contain another delimiter in every row.
        if not spec.columns:
            _check_delimiter(stream.url, masked_rows[0], masked_rows[1:], dialect.delimiter)
        _check_spacing(stream.url, masked_rows[0], masked_rows[1:], dialect.delimiter)
    if spec.columns:
        return Header(tuple(spec.columns), dialect, dialect.delimiter.join(spec.columns).encode(), start)
    if field_counts[0] == 1 and dialect.delimiter != "," and get_extension(stream.url) == "csv":
        _check_not_comma_separated(stream.url, masked_rows, dialect)
    names = _parse_names(stream.url, text, dialect, encoding)
    _check_names(stream.url, names, field_counts[1:])
    return Header(names, dialect, text, offset + len(text))


def _read_preamble(stream: Stream, spec: InputSpec) -> tuple[int, Dialect, bool]:
    """Return the offset after the skipped rows, the dialect, and whether its delimiter was declared."""
    head = stream.read_head(MARGIN_BYTES)
    start = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
    declared_delimiter, skip_count = parse_delimiter(spec.delimiter), spec.skip_rows
    if line := _EXCEL_SEP_LINE.match(head, start):
        declared_delimiter, start, skip_count = (
            declared_delimiter or line[1].decode(),
            line.end(),
            max(0, skip_count - 1),
        )
    is_tsv = get_extension(stream.url) == "tsv"
    dialect = Dialect(declared_delimiter or ("\t" if is_tsv else ","), spec.quoting)
    if skip_count:
        start = _skip_rows(stream, start, skip_count, dialect)
    if is_tsv and dialect.delimiter != "\t" and _is_tab_separated(stream, start, dialect):
        dialect = Dialect("\t", spec.quoting)  # --delimiter describes the job's other files.
    return start, dialect, declared_delimiter is not None


def _parse_names(url: str, text: bytes, dialect: Dialect, encoding: Encoding) -> tuple[str, ...]:
    if QUOTE in text and len(scan_rows(text, dialect, is_last=True).unbalanced_quotes):
        raise JobError(f"Cannot read the header of {url}: {UNBALANCED_QUOTE_MESSAGE}")
    try:
        return tuple(map(str.strip, next(dialect.parse_rows(text, encoding.stream_encoding))))
    except UnicodeDecodeError:
        raise JobError(f"Cannot read the header of {url}: {encoding.decode_error_message}") from None
    except csv.Error as error:
        raise JobError(f"Cannot read the header of {url}: {error}. Check for an unclosed quote.") from None


def _skip_rows(stream: Stream, start: int, row_count: int, dialect: Dialect) -> int:
    """Return the offset after `row_count` rows, empty ones included. An unmatched quote is literal."""
    delimiter = re.escape(dialect.delimiter.encode())
    quoted_field = rb'"(?:[^"]|"")*+"(?=%b|[\r\n])' % delimiter
    row_pattern = re.compile(
        rb"(?:%b)?+(?:%b%b|[^\r\n])*+(?:\r\n?|\n|\Z)" % (quoted_field, delimiter, quoted_field)
    )
    for size in (MARGIN_BYTES, MAX_ROW_BYTES):
        head = dialect.mask_literal_quotes(stream.read_head(size))
        end = max(row.end() for row in islice(row_pattern.finditer(head, start), min(row_count, size)))
        if end < size:
            return end
    raise JobError(
        f"The rows that --skip-rows (input.skipRows) skips in {stream.url} exceed the limit of "
        f"{MAX_ROW_BYTES // MIB} MiB. Remove them from the file."
    )


def _is_tab_separated(stream: Stream, start: int, dialect: Dialect) -> bool:
    """Return whether tabs split the row at `start` into at least as many fields as `dialect` does."""
    head = dialect.mask_literal_quotes(stream.read_head(start + MARGIN_BYTES)[start:])
    first_line, *_ = _QUOTED_TEXT.sub(b"", head).lstrip(b"\r\n").splitlines() or [b""]
    return first_line.count(b"\t") >= max(1, first_line.count(dialect.delimiter.encode()))


def _read_first_rows(stream: Stream, start: int, dialect: Dialect) -> list[tuple[int, bytes]]:
    """Return the offset and text of the first non-blank rows from `start`: the header and a sample."""
    for size in _HEAD_SIZES_BYTES:
        head = stream.read_head(start + size)
        is_entire_file = len(head) < start + size
        boundaries = scan_rows(head[start:], dialect, is_last=is_entire_file)
        rows = []
        for row_start, row_end in pairwise([*(boundaries.starts + start).tolist(), boundaries.end + start]):
            if not _is_blank(row := head[row_start:row_end].rstrip(b"\r\n"), dialect.delimiter):
                rows.append((row_start, row))
            if len(rows) > _SAMPLE_ROW_COUNT:
                return rows
        if is_entire_file or (rows and size >= MARGIN_BYTES):
            return rows
    raise create_row_too_long_error(stream.url, start)


def _is_blank(row: bytes, delimiter: str) -> bool:
    """Return whether `row` has only whitespace and `delimiter`, as a spreadsheet saves an empty row."""
    return not row.strip(b" \t\r\n" + delimiter.encode())


def _count_fields(masked_row: bytes, dialect: Dialect) -> int:
    delimiter = dialect.delimiter.encode()
    if QUOTE in masked_row:
        quoted_field = rb'(?<![^%b])"(?:[^"]++|"")*+"?' % re.escape(delimiter)
        masked_row = re.sub(quoted_field, b"", masked_row)
    return masked_row.count(delimiter) + 1


def _check_not_comma_separated(url: str, masked_rows: list[bytes], dialect: Dialect) -> None:
    """Raise JobError if commas split `masked_rows` evenly, although `dialect` gives a single column."""
    field_counts = {_count_fields(row, Dialect(",")) for row in masked_rows}
    # A name such as `price, EUR` may head a single column of numbers with a decimal comma.
    if len(field_counts) == 1 and field_counts != {1} and b", " not in masked_rows[0]:
        raise JobError(
            f"The fields of {url} seem to be separated by ',', but --delimiter (input.delimiter) is "
            f"{dialect.delimiter!r}. Read it in a separate job, or, if it has a single column, "
            "set --skip-rows 1 and name that column with --columns."
        )


def _check_delimiter(url: str, header: bytes, rows: list[bytes], delimiter: str) -> None:
    """Raise JobError if another character splits `rows` evenly, into no fewer fields than `delimiter`."""
    header, *rows = (_QUOTED_TEXT.sub(b"", row) for row in (header, *rows))
    for candidate, option_value in _COMMON_DELIMITERS.items():
        count, current_count = header.count(candidate.encode()), header.count(delimiter.encode())
        if candidate == delimiter or (current_count and count < current_count):
            continue
        counts = {row.count(candidate.encode()) for row in rows}
        # A single-column header needs less evidence: it may be a title, or the field counts may vary.
        if counts == {count} != {0} or (not current_count and (count or (counts and 0 not in counts))):
            raise JobError(
                f"The fields of {url} seem to be separated by {option_value}. Set --delimiter {option_value} "
                f"(input.delimiter), or --delimiter {_COMMON_DELIMITERS[delimiter]} if they are not. "
                "Skip any rows above the header with --skip-rows (input.skipRows)."
            )


def _check_spacing(url: str, header: bytes, rows: list[bytes], delimiter: str) -> None:
    encoded_delimiter, spaced_delimiter = delimiter.encode(), f"{delimiter} ".encode()
    unquoted_rows = (_QUOTED_TEXT.sub(b'""', row) for row in (header, *rows))
    if rows and all(0 < row.count(encoded_delimiter) == row.count(spaced_delimiter) for row in unquoted_rows):
        raise JobError(
            f"Every delimiter in {url} is followed by a space, which would become part of the next value. "
            f"Remove the spaces, or set --delimiter {_COMMON_DELIMITERS[delimiter]} to keep them."
        )


def _check_names(url: str, names: tuple[str, ...], field_counts: list[int]) -> None:
    # A trailing delimiter leaves the last field empty.
    if all(map(_NUMBER.fullmatch, names if names[-1] else names[:-1] or names)):
        raise JobError(
            f"The first row of {url}, {reprlib.repr(list(names))}, contains only numbers, so it seems to be "
            "data and not a header. Name the columns with --columns a,b,c (input.columns). "
            "If it is the header, also set --skip-rows 1 (input.skipRows)."
        )
    # pandas leaves its first column unnamed, and some programs end every row with a delimiter.
    required_names = names[1:-1] if len(names) > 2 else names[1:]
    if "" in required_names:
        description = "leaves columns without a name"
    elif duplicates := [name for name, count in Counter(names).items() if count > 1]:
        description = f"names more than one column {reprlib.repr(duplicates[0])}"
    elif len(field_counts) > 1 and min(field_counts) > len(names):
        description = f"has {len(names)} of the {min(field_counts)} fields that the rows below it have"
    else:
        return
    raise JobError(
        f"The first row of {url}, {reprlib.repr(list(names))}, {description}. It must be the header, "
        "with a unique name for each column: remove any title or comment above the header, or skip it with "
        "--skip-rows (input.skipRows). If the file has no header, set --columns (input.columns)."
    )
