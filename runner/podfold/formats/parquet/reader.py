"""The Parquet reader. A record is a row, and a row group belongs to the split that contains its midpoint."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from podfold.columnar.conversion import Row, append_missing_columns, iterate_rows
from podfold.common.errors import JobError
from podfold.common.limits import MAX_RECORD_BYTES, MIB
from podfold.formats.base import ReadContext, Records
from podfold.formats.file_names import get_codec
from podfold.formats.parquet.decoder import RowGroupDecoder
from podfold.formats.parquet.schema import ROWS_ARE_VALUES
from podfold.formats.records import convert_record_to_pair
from podfold.formats.registry import read_split
from podfold.formats.streams import CHUNK_BYTES
from podfold.formats.whole_file import read_file_content
from podfold.job.step import Pair
from podfold.schema.files import FileInfo, FileSplit
from podfold.schema.spec import InputSpec
from podfold.storage.read_ahead import REQUEST_BYTES, ByteRange, RangedFile, RangeReader, ReadAhead
from podfold.storage.registry import StoreRegistry
from podfold.storage.urls import is_local

# Up to this size, the column chunks of a row group are read entirely and in order. Larger ones are streamed.
_MAX_BUFFERED_GROUP_BYTES = 64 * MIB

_MAGIC = b"PAR1"

# Raised for an Arrow value that no Python type can represent.
_CONVERSION_ERRORS = (ValueError, OverflowError, TypeError, KeyError, pa.ArrowException)


class ParquetRecords(Records):
    """The rows of `batch`, keyed by their index in the file. `read_row` reads a row without projection."""

    def __init__(
        self, url: str, size: int, first_row: int, batch: pa.RecordBatch, read_row: Callable[[int], Row]
    ) -> None:
        self.url = url
        self.size = size
        self._row_indexes = range(first_row, first_row + batch.num_rows)
        self._batch = batch
        self._read_row = read_row

    def __len__(self) -> int:
        return len(self._row_indexes)

    def keys(self) -> range:
        return self._row_indexes

    def values(self) -> Iterator[Row]:
        try:
            return iterate_rows(self._batch)
        except _CONVERSION_ERRORS as error:
            raise JobError(
                f"The rows of {self.url} starting at row {self._row_indexes.start} contain a value that no "
                f"Python type can represent ({error}). A batch_mapper can read it."
            ) from None

    def add_columns(self, columns: Mapping[str, str | None]) -> None:
        self._batch = append_missing_columns(self._batch, columns)

    def get_full_value(self, key: Any, value: Any) -> Any:
        try:
            return self._read_row(key)
        except (*_CONVERSION_ERRORS, OSError):
            return value

    def to_batch(self) -> pa.RecordBatch:
        return self._batch

    def describe_location(self, key: Any) -> str:
        return f"row {key}"


class _RowGroup(NamedTuple):
    group_index: int
    first_row: int
    row_count: int
    start: int
    size: int


def read_parquet(context: ReadContext) -> Iterator[Records]:
    file_split = context.file_split
    with closing(ReadAhead(context.read)) as read_ahead:
        try:
            yield from _read_row_groups(read_ahead, file_split, context.options.fields)
        except (pa.ArrowException, OSError) as error:
            raise JobError(f"Cannot read {file_split.file.url} as Parquet: {str(error).strip()}") from None


def read_parquet_part(stores: StoreRegistry, part: FileSplit) -> Iterator[Pair]:
    for records in read_split(stores, [part], InputSpec(paths=[part.file.url])):
        assert isinstance(records, Records), "The Parquet reader yields no BadRecord."
        if ROWS_ARE_VALUES in (records.to_batch().schema.metadata or ()):
            yield from ((None, row) for row in records.values())
        else:
            yield from map(convert_record_to_pair, records.values())


class _RowGroupBuffer:
    """Serves repeated reads of one remote row group, which `ReadAhead` would request again."""

    def __init__(self, read_ahead: ReadAhead) -> None:
        self._read_ahead = read_ahead
        self._start = 0
        self._data = b""

    def load_group(self, file: FileInfo, group: _RowGroup) -> None:
        self._start, self._data = group.start, b""
        self._data = self._read_ahead.read(file, group.start, group.start + group.size)

    def read(self, file: FileInfo, start: int, end: int) -> bytes:
        if self._start <= start and end <= self._start + len(self._data):
            return self._data[start - self._start : end - self._start]
        return self._read_ahead.read(file, start, end)


def _read_row_groups(
    read_ahead: ReadAhead, file_split: FileSplit, fields: frozenset[str] | None
) -> Iterator[Records]:
    file, split_size = file_split.file, file_split.end - file_split.start
    buffer = _RowGroupBuffer(read_ahead)
    source = _open_source(buffer.read, file_split)
    parquet_file = pq.ParquetFile(source, pre_buffer=False)
    if duplicates := [name for name, count in Counter(parquet_file.schema_arrow.names).items() if count > 1]:
        raise JobError(f"{file.url} has more than one column named {duplicates[0]!r}. Rename them.")
    groups = list(_iterate_row_groups(parquet_file.metadata, file.size))
    if split_size < file.size:
        groups = [
            group for group in groups if file_split.start <= _get_midpoint(group, file) < file_split.end
        ]
    is_streamed = any(group.size > _MAX_BUFFERED_GROUP_BYTES for group in groups)
    is_buffered = not is_streamed and isinstance(source, RangedFile) and not is_local(file.url)
    if is_buffered:
        read_ahead.set_expected_ranges(
            ByteRange(file, group.start, group.start + group.size) for group in groups
        )

    decoder = RowGroupDecoder(source, parquet_file, fields, CHUNK_BYTES if is_streamed else 0)
    total_row_count, decoded_row_count, reported_bytes = sum(group.row_count for group in groups), 0, 0
    for group in groups:
        if is_buffered:
            buffer.load_group(file, group)
        row_index = group.first_row
        read_row = partial(_read_row, source, parquet_file, group)
        for batch in decoder.decode(group.group_index):
            decoded_row_count += batch.num_rows
            stored_bytes = split_size * decoded_row_count // total_row_count - reported_bytes
            yield ParquetRecords(file.url, stored_bytes, row_index, batch, read_row)
            row_index += batch.num_rows
            reported_bytes += stored_bytes


def _read_row(
    source: RangedFile | pa.BufferReader, parquet_file: pq.ParquetFile, group: _RowGroup, row_index: int
) -> Row:
    index = row_index - group.first_row
    for batch in RowGroupDecoder(source, parquet_file, None, CHUNK_BYTES).decode(group.group_index):
        if index < batch.num_rows:
            return next(iterate_rows(batch.slice(index, 1)))
        index -= batch.num_rows
    raise KeyError(row_index)


def _get_midpoint(group: _RowGroup, file: FileInfo) -> int:
    # Clamped to the file even if the footer is wrong, so that exactly one split contains the group.
    return min(group.start + group.size // 2, file.size - 1)


def _open_source(read: RangeReader, file_split: FileSplit) -> RangedFile | pa.BufferReader:
    file = file_split.file
    # Many writers add the extension of the column codec, although the file itself is not compressed.
    if get_codec(file.url) and read(file, 0, len(_MAGIC)) != _MAGIC:
        if (content := read_file_content(read, file_split)) is None:
            raise JobError(
                f"{file.url} is too large for an externally compressed Parquet file: the limit is "
                f"{MAX_RECORD_BYTES // MIB} MiB after decompression. Decompress it."
            )
        return pa.BufferReader(content)
    if file.size <= REQUEST_BYTES:
        return pa.BufferReader(read(file, 0, file.size))
    return RangedFile(read, file)


def _iterate_row_groups(metadata: pq.FileMetaData, file_size: int) -> Iterator[_RowGroup]:
    """Yield the non-empty row groups of `metadata`.

    The recorded offsets are often wrong, so this relies on the groups being contiguous after the magic.
    """
    first_row, start = 0, len(_MAGIC)
    for group_index in range(metadata.num_row_groups):
        group = metadata.row_group(group_index)
        if metadata.num_row_groups == 1 and file_size <= REQUEST_BYTES:  # The entire file is read anyway.
            size = file_size - start
        else:
            size = sum(group.column(index).total_compressed_size for index in range(group.num_columns))
        if group.num_rows:
            yield _RowGroup(group_index, first_row, group.num_rows, start, size)
        first_row += group.num_rows
        start += size
