"""The `text` format, in which a record is a line. Streaming commands read the same lines undecoded."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from podfold.common.errors import JobError
from podfold.formats.base import BadRecord, ReadContext, Records
from podfold.formats.lines import (
    RawRecordBlock,
    RecordsByOffset,
    convert_lines_to_array,
    find_line_bounds,
    find_undecodable_rows,
    normalize_line_endings,
    read_line_blocks,
    reject_rows,
)
from podfold.formats.registry import open_read_ahead
from podfold.formats.signatures import check_is_text, check_line_endings
from podfold.formats.streams import MARGIN_BYTES, Encoding, Stream, find_encoding, open_stream
from podfold.job.step import Pair
from podfold.schema.files import FileSplit
from podfold.schema.formats import TEXT_FORMAT
from podfold.schema.spec import InputSpec
from podfold.storage.registry import StoreRegistry


class TextBlock(NamedTuple):
    rows: RawRecordBlock
    data: bytes  # `rows.data` in UTF-8.
    stored_bytes: int


class TextRecords(RecordsByOffset):
    def __init__(self, url: str, block: TextBlock) -> None:
        super().__init__(url, block.rows.offsets, block.stored_bytes)
        self._rows = block.rows
        self._data = normalize_line_endings(block.data)

    def values(self) -> list[str]:
        lines = self._data.decode().split("\n")
        del lines[len(self) :]
        return lines

    def to_batch(self) -> pa.RecordBatch:
        bounds = self._rows.bounds if self._data is self._rows.data else find_line_bounds(self._data)
        return pa.RecordBatch.from_arrays([convert_lines_to_array(self._data, bounds)], ["line"])


def read_text(context: ReadContext) -> Iterator[Records | BadRecord]:
    stream = context.open_stream()
    for block in read_text_blocks(stream, context.encoding):
        yield block if isinstance(block, BadRecord) else TextRecords(stream.url, block)


def read_text_blocks(stream: Stream, encoding: Encoding) -> Iterator[TextBlock | BadRecord]:
    """Yield the lines of `stream` in non-empty blocks, and a BadRecord for each invalid in `encoding`."""
    # Every split checks the head of the file, so that the job reports the same cause whichever runs first.
    head = stream.read_head(MARGIN_BYTES)
    check_is_text(stream.url, head, encoding)
    check_line_endings(stream.url, head)
    for block in read_line_blocks(stream):
        if isinstance(block, BadRecord):
            yield block
            continue
        rows = block.split_rows()
        try:
            data = encoding.convert_to_utf8(rows.data)
        except UnicodeDecodeError:
            rows = yield from reject_rows(stream.url, rows, find_undecodable_rows(rows, encoding))
            data = encoding.convert_to_utf8(rows.data)
        if data:
            yield TextBlock(rows, data, stream.take_stored_bytes(block.end))


def read_raw_lines(
    stores: StoreRegistry, file_splits: Sequence[FileSplit], spec: InputSpec
) -> Generator[tuple[str, bytes, int]]:
    """Yield (URL, LF-terminated lines, stored size) blocks of `file_splits`, for a Streaming command.

    The bytes are not validated, and are transcoded only if `spec.encoding` is set.
    """
    encoding = find_encoding(spec.encoding)
    with open_read_ahead(stores, file_splits) as read:
        for file_split in file_splits:
            yield from _read_raw_blocks(open_stream(read, file_split, encoding), encoding)


def _read_raw_blocks(stream: Stream, encoding: Encoding) -> Iterator[tuple[str, bytes, int]]:
    check_is_text(stream.url, stream.read_head(MARGIN_BYTES), encoding)
    for block in read_line_blocks(stream):
        if isinstance(block, BadRecord):
            raise JobError(f"Cannot read {block.url} at {block.location}: {block.reason}")
        data = normalize_line_endings(block.data.removeprefix(BOM_UTF8) if block.offset == 0 else block.data)
        if encoding.stream_encoding != "utf-8":
            data = data.decode(encoding.name, "surrogateescape").encode(errors="surrogateescape")
        if data:
            lines = data if data.endswith(b"\n") else data + b"\n"
            yield stream.url, lines, stream.take_stored_bytes(block.end)


def read_text_part(stores: StoreRegistry, part: FileSplit) -> Iterator[Pair]:
    return map(_parse_pair, read_part_lines(stores, part))


def read_part_lines(stores: StoreRegistry, part: FileSplit) -> Iterator[bytes]:
    """Yield the lines of `part` as they were written, without the checks and limits that apply to input."""
    file_split = FileSplit(part.file, TEXT_FORMAT, part.start, part.end)
    with open_read_ahead(stores, [file_split]) as read:
        stream = open_stream(read, file_split, find_encoding(None))
        for block in read_line_blocks(stream, allow_long_lines=True):
            assert not isinstance(block, BadRecord), "Only the length limit produces a BadRecord."
            yield from block.data.removesuffix(b"\n").split(b"\n")


def _parse_pair(line: bytes) -> Pair:
    # A Streaming command may have written arbitrary bytes.
    key, tab, value = line.decode(errors="surrogateescape").partition("\t")
    return key, value if tab else None
