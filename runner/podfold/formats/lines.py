"""Blocks of raw records, and the splitting of a stream into lines."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from podfold.columnar.binary import build_from_buffers
from podfold.common.limits import MAX_RECORD_BYTES, MIB
from podfold.formats.base import BadRecord, Records
from podfold.formats.streams import Encoding, Stream

type Offsets = NDArray[np.int64]

LF = ord("\n")
CR = ord("\r")


class RawRecordBlock(NamedTuple):
    """Row `i` is `data[bounds[i]:bounds[i + 1]]`, including its terminator, at `offsets[i]` of its file."""

    data: bytes
    bounds: Offsets
    offsets: Offsets

    def get_row(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]]

    def list_rows(self) -> list[bytes]:
        return [self.data[start:end] for start, end in pairwise(self.bounds.tolist())]

    def find_indexes(self, positions: Offsets) -> list[int]:
        """Return the index of each row that contains at least one of the `positions` in `data`."""
        return list(dict.fromkeys((np.searchsorted(self.bounds, positions, "right") - 1).tolist()))

    def slice_rows(self, start_index: int, end_index: int) -> RawRecordBlock:
        bounds = self.bounds[start_index : end_index + 1]
        return RawRecordBlock(
            self.data[bounds[0] : bounds[-1]], bounds - bounds[0], self.offsets[start_index:end_index]
        )

    def drop_rows(self, indexes: list[int]) -> RawRecordBlock:
        """Return a block without the rows at `indexes`."""
        if not indexes:
            return self
        lengths = np.diff(self.bounds)
        is_retained = np.ones(len(lengths), dtype=np.bool_)
        is_retained[indexes] = False
        data = np.frombuffer(self.data, np.uint8)[np.repeat(is_retained, lengths)].tobytes()
        bounds = np.concatenate(([0], np.cumsum(lengths[is_retained])))
        return RawRecordBlock(data, bounds, self.offsets[is_retained])


class RecordsByOffset(Records):
    """Records whose keys are their byte offsets."""

    def __init__(self, url: str, offsets: Offsets, size: int) -> None:
        self.url = url
        self.size = size
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def keys(self) -> list[int]:
        keys: list[int] = self._offsets.tolist()
        return keys

    def describe_location(self, key: Any) -> str:
        return format_offset(key)


def format_offset(offset: int) -> str:
    return f"byte {offset}"


def reject_rows(
    url: str, rows: RawRecordBlock, errors: Mapping[int, str]
) -> Generator[BadRecord, None, RawRecordBlock]:
    """Yield a BadRecord for each row index in `errors`, and return the other `rows`."""
    for index in sorted(errors):
        yield BadRecord(url, format_offset(rows.offsets[index]), errors[index])
    return rows.drop_rows(list(errors))


def find_undecodable_rows(rows: RawRecordBlock, encoding: Encoding) -> dict[int, str]:
    """Return an error message by index for each of the `rows` that is invalid in `encoding`."""
    errors = {}
    for index, row in enumerate(rows.list_rows()):
        try:
            row.decode(encoding.stream_encoding)
        except UnicodeDecodeError:
            errors[index] = encoding.decode_error_message
    return errors


def find_line_bounds(data: bytes) -> Offsets:
    """Return the start offset of each line in `data`, followed by the end offset of the last line."""
    is_bound = np.empty(len(data) + 1, dtype=np.bool_)
    np.equal(np.frombuffer(data, np.uint8), LF, out=is_bound[1:])
    is_bound[0] = is_bound[-1] = True
    return is_bound.nonzero()[0]


def convert_lines_to_array(data: bytes, bounds: Offsets) -> pa.Array:
    """Return the UTF-8 lines of `data` as strings without their LF, which only the last line may lack."""
    text = data.replace(b"\n", b"")
    offsets = bounds - np.arange(len(bounds))
    offsets[-1] = len(text)
    return build_from_buffers(offsets, text).view(pa.string())


def normalize_line_endings(data: bytes) -> bytes:
    """Replace each CRLF in `data` with LF."""
    return data.replace(b"\r\n", b"\n") if b"\r" in data else data


class LineBlock(NamedTuple):
    offset: int
    data: bytes  # Ends in LF, unless the file ends without one.

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def split_rows(self) -> RawRecordBlock:
        """Return the lines without a leading byte order mark. The first line's offset remains 0."""
        data = self.data.removeprefix(BOM_UTF8) if self.offset == 0 else self.data
        bounds = find_line_bounds(data)
        offsets = bounds[:-1] + (self.end - len(data))
        offsets[:1] = self.offset
        return RawRecordBlock(data, bounds, offsets)


def read_line_blocks(stream: Stream, *, allow_long_lines: bool = False) -> Iterator[LineBlock | BadRecord]:
    """Yield the lines that start within the split of `stream`, in blocks.

    A line of more than MAX_RECORD_BYTES is a BadRecord, unless `allow_long_lines` is set.
    """
    chunk_offset = max(0, stream.start - 1)
    partial_line: list[bytes | memoryview] = []  # The unterminated line that starts at `line_offset`.
    line_offset = chunk_offset
    # That line is skipped if it belongs to the previous split or is too long.
    is_skipping = stream.start > 0

    for chunk in stream.iterate_chunks(chunk_offset):
        first_lf = chunk.find(b"\n")
        if (
            not (is_skipping or allow_long_lines)
            and chunk_offset + (first_lf if first_lf >= 0 else len(chunk)) - line_offset > MAX_RECORD_BYTES
        ):
            partial_line, is_skipping = [], True
            yield _create_long_line_record(stream.url, line_offset)
        start = 0
        if is_skipping:
            start = first_lf + 1 or len(chunk)
            line_offset, is_skipping = chunk_offset + start, first_lf < 0
        if line_offset >= stream.end:
            return

        # End after the line that contains the split's last byte, or else after the last complete line.
        end = (
            chunk.find(b"\n", max(start, stream.end - 1 - chunk_offset)) + 1 or chunk.rfind(b"\n", start) + 1
        )
        view = memoryview(chunk)
        if end:
            block = LineBlock(line_offset, b"".join([*partial_line, view[start:end]]))
            partial_line, line_offset, start = [], block.end, end
            yield block
            if line_offset >= stream.end:
                return
        if start < len(chunk):
            partial_line.append(view[start:])
        chunk_offset += len(chunk)
    if partial_line:
        yield LineBlock(line_offset, b"".join(partial_line))


def _create_long_line_record(url: str, offset: int) -> BadRecord:
    return BadRecord(
        url,
        format_offset(offset),
        f"the line is longer than {MAX_RECORD_BYTES // MIB} MiB, the record size limit. "
        "Check that the file is text with a line break after each record.",
    )
