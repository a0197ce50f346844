"""Finding the row boundaries in CSV, from any offset.

The lenient dialect of Python's csv module and of Arrow depends only on runs of adjacent quotes:

- A run of even length changes nothing: it is an empty field, escaped quotes, or literal text.
- An odd run at the start of a field toggles: it opens the quotes, or closes open ones.
- Any other odd run resets: it closes open quotes or is literal text, so none are open after it.

The state at any byte is thus the parity of the toggles since the last reset. That can be computed for an
entire block at once, and at any offset of a file by scanning backward.
The other quoting modes are reduced to this one by `Dialect.mask_literal_quotes`.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from podfold.common.errors import JobError
from podfold.common.limits import MIB
from podfold.formats.csv.dialect import Dialect
from podfold.formats.lines import CR, LF, Offsets, RawRecordBlock
from podfold.formats.streams import CHUNK_BYTES, MARGIN_BYTES, SeekableStream, Stream

# A longer row fails the job, so quotes cannot be open after this many bytes without an odd run.
# This bounds the backward scan in a file that has no quotes.
MAX_ROW_BYTES = 16 * MIB

QUOTE = b'"'

type ByteArray = NDArray[np.uint8]
type BoolArray = NDArray[np.bool_]


class QuoteRuns(NamedTuple):
    """The odd-length quote runs of a block that starts outside quotes."""

    starts: Offsets
    toggles: BoolArray

    def are_quoted(self, positions: Offsets) -> BoolArray:
        """Return whether each of the `positions` is inside quotes."""
        runs_before = np.searchsorted(self.starts, positions)
        resets = np.flatnonzero(np.concatenate(([True], ~self.toggles)))
        last_reset = resets[np.searchsorted(resets, runs_before, "right") - 1]
        is_quoted: BoolArray = (runs_before - last_reset) & 1 == 1
        return is_quoted


_NO_QUOTES = QuoteRuns(np.empty(0, np.int64), np.empty(0, np.bool_))


def find_quote_runs(data: bytes, delimiter: int) -> QuoteRuns:
    """Return the odd-length quote runs of `data`, whose fields are separated by the byte `delimiter`."""
    if QUOTE not in data:
        return _NO_QUOTES
    content = np.frombuffer(data, np.uint8)
    return _select_odd_runs(content, *_find_run_bounds(content), delimiter)


def _classify_positions(data: bytes, positions: Offsets, delimiter: int) -> tuple[BoolArray, Offsets]:
    """Return which of `positions` are inside quotes, and the closing quotes that text follows."""
    content = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(content == ord(QUOTE))
    # In strict RFC 4180, quotes alternately open and close. A doubled quote closes and opens again.
    neighbor_indexes = quotes + 1
    neighbor_indexes[::2] -= 2
    neighbors = content.take(neighbor_indexes, mode="clip")
    if (_is_field_terminator(neighbors, delimiter) | (neighbors == ord(QUOTE))).all():
        return np.searchsorted(quotes, positions) & 1 == 1, quotes[:0]
    if (
        quotes[0] > 0 and not _is_field_terminator(content[quotes - 1], delimiter).any()
    ):  # No field is quoted.
        return np.zeros(len(positions), np.bool_), quotes[:0]

    starts, ends = _find_run_bounds(content)
    quote_runs = _select_odd_runs(content, starts, ends, delimiter)
    is_odd = (ends - starts) & 1 == 1
    is_at_field_start = _is_field_terminator(content[starts - 1], delimiter) | (starts == 0)
    is_closing = np.where(quote_runs.are_quoted(starts), is_odd, is_at_field_start & ~is_odd)
    ends = ends[is_closing & (ends < len(data))]
    ends = ends[~_is_field_terminator(content[ends], delimiter)]
    trailing_spaces = re.compile(rb" +(?:[\r\n]|%b|\Z)" % re.escape(bytes([delimiter])))
    malformed_offsets = [end - 1 for end in ends.tolist() if not trailing_spaces.match(data, end)]
    return quote_runs.are_quoted(positions), np.array(malformed_offsets, np.int64)


def _find_run_bounds(content: ByteArray) -> tuple[Offsets, Offsets]:
    is_quote = np.zeros(len(content) + 2, dtype=np.bool_)
    np.equal(content, ord(QUOTE), out=is_quote[1:-1])
    edges = np.flatnonzero(is_quote[1:] != is_quote[:-1])
    return edges[::2], edges[1::2]


def _select_odd_runs(content: ByteArray, starts: Offsets, ends: Offsets, delimiter: int) -> QuoteRuns:
    if not (is_odd := (ends - starts) & 1 == 1).all():
        starts, ends = starts[is_odd], ends[is_odd]
    return QuoteRuns(starts, _is_field_terminator(content[starts - 1], delimiter) | (starts == 0))


def _is_field_terminator(content: ByteArray, delimiter: int) -> BoolArray:
    flags: BoolArray = (content == delimiter) | (content == LF) | (content == CR)
    return flags


def find_scan_start(stream: SeekableStream, data_start: int, dialect: Dialect) -> tuple[int, bool]:
    """Return an offset before the split that is outside any quote run, and whether it is inside quotes.

    The backward scan stops at `data_start`, the offset of the first data row.
    """
    if dialect.quoting == "none":
        return stream.start - 1, False
    scan_start = None
    toggle_count = 0
    nearest_run = stream.start
    for position, window in _read_windows_backward(stream, data_start, dialect):
        if scan_start is None:
            window = window.rstrip(QUOTE)
            if not window:
                continue
            scan_start = nearest_run = position + len(window) - 1
        quote_runs = find_quote_runs(window, ord(dialect.delimiter))
        if len(resets := np.flatnonzero(~quote_runs.toggles)):
            toggle_count += len(quote_runs.toggles) - 1 - int(resets[-1])
            break
        toggle_count += len(quote_runs.toggles)
        if len(quote_runs.starts):
            nearest_run = position + int(quote_runs.starts[0])
        elif nearest_run - position > MAX_ROW_BYTES:
            break
    if scan_start is None:
        return data_start, False
    return scan_start - _is_escaped(stream, data_start, scan_start, dialect), toggle_count % 2 == 1


def _is_escaped(stream: SeekableStream, data_start: int, position: int, dialect: Dialect) -> bool:
    """Return whether `dialect` has backslash escapes and an odd number of them precedes `position`."""
    if dialect.quoting != "backslash":
        return False
    run_start = position
    while run_start > data_start:
        window_start = max(data_start, run_start - MARGIN_BYTES)
        run_start = window_start + len(stream.read(window_start, run_start).rstrip(b"\\"))
        if run_start > window_start:
            break
    return (position - run_start) % 2 == 1


def _read_windows_backward(
    stream: SeekableStream, data_start: int, dialect: Dialect
) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, data) windows before the split, in reverse order. No quote run spans two windows."""
    end, size = stream.start, MARGIN_BYTES
    carried_quotes = b""
    while end > data_start:
        start = max(data_start, end - size)
        start -= _is_escaped(stream, data_start, start, dialect)
        data = dialect.mask_literal_quotes(stream.read(start, end))
        for window_start in reversed(range(0, len(data), CHUNK_BYTES)):
            window = data[window_start : window_start + CHUNK_BYTES] + carried_quotes
            stripped_window = window if start + window_start == data_start else window.lstrip(QUOTE)
            quote_count = len(window) - len(stripped_window)
            carried_quotes = QUOTE * (quote_count % 2)  # Only the parity of a run matters.
            if stripped_window:
                yield start + window_start + quote_count, stripped_window
        # If the file uses quotes, the first read usually has a reset. Otherwise one large read suffices.
        end, size = start, MAX_ROW_BYTES


QUOTING_HINT = (
    "Set --quoting none (input.quoting) if quotes are ordinary text in this file, "
    'or --quoting backslash if it escapes them as \\".'
)
UNBALANCED_QUOTE_MESSAGE = (
    "a field begins with a quote that is not closed where the field ends, so it loses its quotes or runs "
    f'into the next rows. Quote the field, and double the quotes within it: """like"" this". {QUOTING_HINT}'
)


class RowBoundaries(NamedTuple):
    """The rows of a block that starts outside quotes. LF, CRLF and CR all terminate a row."""

    starts: Offsets  # The start offset of each complete, non-empty row.
    end: int  # The end offset of the last complete row.
    # One offset within each field that has text after its closing quote, or no closing quote.
    unbalanced_quotes: Offsets
    quoted_breaks: Offsets  # The line breaks inside quotes.
    max_row_length: int  # Includes an incomplete last row.


class RowBlock(NamedTuple):
    rows: RawRecordBlock
    unbalanced_quote_rows: list[int]
    quoted_breaks: Offsets  # Relative to `rows.data`.


def scan_rows(data: bytes, dialect: Dialect, *, is_last: bool) -> RowBoundaries:
    """Find the rows of `data`. An unterminated last row is complete only if `is_last` is set."""
    data = dialect.mask_literal_quotes(data)
    content = np.frombuffer(data, np.uint8)
    line_breaks = np.flatnonzero((content == LF) | (content == CR) if b"\r" in data else content == LF)
    unbalanced_quotes = quoted_breaks = line_breaks[:0]
    if QUOTE in data:
        is_quoted, unbalanced_quotes = _classify_positions(
            data, np.append(line_breaks, len(data)), ord(dialect.delimiter)
        )
        quoted_breaks, line_breaks = line_breaks[is_quoted[:-1]], line_breaks[~is_quoted[:-1]]
        if is_last and is_quoted[-1]:
            unbalanced_quotes = np.append(unbalanced_quotes, len(data) - 1)

    edges = np.concatenate(([-1], line_breaks, [len(data)]))
    lengths = np.diff(edges) - 1
    complete_rows = slice(None) if is_last else slice(-1)
    starts = edges[:-1][complete_rows][lengths[complete_rows] > 0] + 1
    end = len(data) if is_last else int(edges[-2]) + 1
    return RowBoundaries(starts, end, unbalanced_quotes, quoted_breaks, int(lengths.max()))


def read_row_blocks(stream: Stream, data_start: int, dialect: Dialect) -> Iterator[RowBlock]:
    """Yield the rows that start within the split of `stream`, at or after the offset `data_start`."""
    position, is_in_quotes = data_start, False
    if stream.start > data_start and isinstance(stream, SeekableStream):
        position, is_in_quotes = find_scan_start(stream, data_start, dialect)
    # The remainder of a row that starts before the split is scanned as a row, and then dropped.
    data = QUOTE if is_in_quotes else b""
    offset = position - len(data)
    # The length of the incomplete row. Rescanning only after it has doubled keeps the total time linear.
    scanned_bytes = 0

    for chunk in chain(stream.iterate_chunks(position), [b""]):
        data += chunk
        if not data or offset >= stream.end:
            return
        if chunk and len(data) < min(2 * scanned_bytes, MAX_ROW_BYTES):
            continue
        boundaries = scan_rows(data, dialect, is_last=not chunk)
        if boundaries.max_row_length > MAX_ROW_BYTES:
            raise create_row_too_long_error(stream.url, offset)
        start_index, end_index = np.searchsorted(
            boundaries.starts, [stream.start - offset, stream.end - offset]
        )
        if start_index < end_index:
            bounds = np.append(boundaries.starts, boundaries.end)[start_index : end_index + 1]
            unbalanced_quotes = boundaries.unbalanced_quotes[
                slice(*np.searchsorted(boundaries.unbalanced_quotes, bounds[[0, -1]]))
            ]
            quoted_breaks = boundaries.quoted_breaks[
                slice(*np.searchsorted(boundaries.quoted_breaks, bounds[[0, -1]]))
            ]
            rows = RawRecordBlock(data[bounds[0] : bounds[-1]], bounds - bounds[0], bounds[:-1] + offset)
            yield RowBlock(rows, rows.find_indexes(unbalanced_quotes - bounds[0]), quoted_breaks - bounds[0])
        data, offset = data[boundaries.end :], offset + boundaries.end
        scanned_bytes = len(data)
        if offset >= stream.end:
            return


def create_row_too_long_error(url: str, offset: int) -> JobError:
    return JobError(
        f"Cannot read {url}: the row at byte {offset} is longer than {MAX_ROW_BYTES // MIB} MiB, the limit "
        f"for CSV. Check that row for an unclosed quote. {QUOTING_HINT}"
    )
