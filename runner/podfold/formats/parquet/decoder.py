"""Decoding a Parquet row group in batches of bounded size.

INT96 timestamps are decoded twice: in nanoseconds, dates outside 1677 to 2262 wrap around, and in
microseconds, the last three digits are lost.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from podfold.columnar.conversion import iterate_leaves
from podfold.common.limits import MIB
from podfold.formats.streams import CHUNK_BYTES
from podfold.storage.read_ahead import RangedFile

# Each batch is sized from the previous one, for the common case of rows of similar size.
_FIRST_BATCH_ROWS = 256
_MAX_BATCH_ROWS = 8192
_TARGET_BATCH_BYTES = 4 * MIB

# The limit for a batch in which every row has the longest value of each column's dictionary.
_MAX_BATCH_BYTES = 32 * MIB

# The batch size for a column that may have a run of long values, whose length is unknown.
_UNBOUNDED_BATCH_ROWS = 32
_HIGH_COMPRESSION_RATIO = 20

_NUMBER_BYTES = 8


class RowGroupDecoder:
    """Decodes the top-level columns `names` of one file, or all columns if `names` is None."""

    def __init__(
        self,
        source: RangedFile | pa.BufferReader,
        file: pq.ParquetFile,
        names: frozenset[str] | None,
        buffer_size: int,
    ) -> None:
        self._metadata = metadata = file.metadata
        self._open_file = partial(
            pq.ParquetFile, source, metadata=metadata, pre_buffer=False, buffer_size=buffer_size
        )
        self._reader = (self._open_file() if buffer_size else file).reader
        self._leaf_indexes = [
            index for index, path in enumerate(file.reader.column_paths) if names is None or path[0] in names
        ]
        self._target_row_count = _FIRST_BATCH_ROWS

    def decode(self, group_index: int) -> Iterator[pa.RecordBatch]:
        """Return the rows of row group `group_index`, in batches."""
        group = self._metadata.row_group(group_index)
        chunks = {index: group.column(index) for index in self._leaf_indexes}
        physical_types = {index: chunk.physical_type for index, chunk in chunks.items()}
        decoded_size = self._estimate_decoded_size(chunks, physical_types)
        typical_row_count = min(_MAX_BATCH_ROWS, group.num_rows * CHUNK_BYTES // max(1, decoded_size) + 1)
        safe_row_count = typical_row_count
        # `decoded_size` bounds the length of a value and, divided by _NUMBER_BYTES, the number of values.
        if decoded_size**2 > _NUMBER_BYTES * _MAX_BATCH_BYTES:
            safe_row_count = self._compute_safe_row_count(group_index, chunks, typical_row_count)
        batches = self._iterate_batches(group_index, safe_row_count)
        # The buffers of a dictionary array do not show its decoded size.
        if safe_row_count < typical_row_count and "dictionary<" not in str(self._reader.schema_arrow.types):
            batches = _coalesce_batches(batches, typical_row_count)
        if "INT96" not in physical_types.values():
            return batches
        paths = self._reader.column_paths
        int96_names = {paths[index][0] for index in chunks if physical_types[index] == "INT96"}
        int96_indexes = [index for index in chunks if paths[index][0] in int96_names]
        return self._correct_int96(batches, group_index, int96_indexes)

    def _iterate_batches(self, group_index: int, max_row_count: int) -> Iterator[pa.RecordBatch]:
        for batch in self._reader.iter_batches(
            min(max_row_count, self._target_row_count), [group_index], self._leaf_indexes, use_threads=False
        ):
            self._target_row_count = (
                batch.num_rows * _TARGET_BATCH_BYTES // max(1, batch.get_total_buffer_size()) + 1
            )
            self._reader.set_batch_size(min(max_row_count, self._target_row_count))
            yield batch

    def _correct_int96(
        self, batches: Iterable[pa.RecordBatch], group_index: int, leaf_indexes: list[int]
    ) -> Iterator[pa.RecordBatch]:
        reader, microsecond_batches = self._microsecond_reader, None
        for batch in batches:
            if microsecond_batches is None:
                microsecond_batches = reader.iter_batches(
                    batch.num_rows, [group_index], leaf_indexes, use_threads=False
                )
            reader.set_batch_size(batch.num_rows)
            yield from _merge_int96_columns(batch, next(microsecond_batches))

    def _estimate_decoded_size(
        self, chunks: dict[int, pq.ColumnChunkMetaData], physical_types: dict[int, str]
    ) -> int:
        """Return a lower bound. Run-length encoding stores a long list of equal numbers in a few bytes."""
        size = 0
        for index, chunk in chunks.items():
            value_size = _NUMBER_BYTES
            if physical_types[index] == "FIXED_LEN_BYTE_ARRAY":
                value_size = max(value_size, self._metadata.schema.column(index).length)
            size += max(chunk.total_uncompressed_size, chunk.num_values * value_size)
        return size

    def _compute_safe_row_count(
        self, group_index: int, chunks: dict[int, pq.ColumnChunkMetaData], row_count: int
    ) -> int:
        """Return the batch size, at most `row_count`, that stays within _MAX_BATCH_BYTES."""
        group_row_count = self._metadata.row_group(group_index).num_rows
        max_lengths = {}
        for index, chunk in chunks.items():
            size = chunk.total_uncompressed_size
            if size * chunk.num_values * len(chunks) <= _MAX_BATCH_BYTES:
                continue
            has_large_dictionary = _estimate_dictionary_size(chunk) > _MAX_BATCH_BYTES
            if has_large_dictionary or _may_have_long_runs(chunk):
                row_count = min(row_count, _UNBOUNDED_BATCH_ROWS)
            is_dictionary_encoded = any("DICTIONARY" in name for name in chunk.encodings)
            # Reading a large dictionary a second time would double the peak memory.
            if chunk.physical_type == "BYTE_ARRAY" and is_dictionary_encoded and not has_large_dictionary:
                max_lengths[index] = size

        # A chunk's size bounds the length of its values. Read a dictionary only if that bound is too weak.
        max_group_size = sum(length * chunks[index].num_values for index, length in max_lengths.items())
        for index in sorted(max_lengths, key=max_lengths.__getitem__, reverse=True):
            if max_group_size * min(row_count, group_row_count) <= _MAX_BATCH_BYTES * group_row_count:
                break
            length = self._read_max_dictionary_length(group_index, index)
            max_group_size -= (max_lengths[index] - length) * chunks[index].num_values
        return int(max(1, min(row_count, _MAX_BATCH_BYTES * group_row_count // max(1, max_group_size))))

    def _read_max_dictionary_length(self, group_index: int, index: int) -> int:
        reader = self._dictionary_reader
        for batch in reader.iter_batches(1, [group_index], [index], use_threads=False):
            (leaf,) = iterate_leaves(batch.column(0))
            if not pa.types.is_dictionary(leaf.type):  # A decimal.
                break
            if len(leaf.dictionary):
                return int(pc.max(pc.binary_length(leaf.dictionary)).as_py())
            reader.set_batch_size(_MAX_BATCH_ROWS)  # Arrow loads the dictionary with a list's first element.
        return 0

    @cached_property
    def _dictionary_reader(self) -> pq.ParquetReader:
        options = {"read_dictionary": self._leaf_indexes, "buffer_size": CHUNK_BYTES}
        return self._open_file(arrow_extensions_enabled=False, **options).reader

    @cached_property
    def _microsecond_reader(self) -> pq.ParquetReader:
        return self._open_file(coerce_int96_timestamp_unit="us").reader


def _estimate_dictionary_size(chunk: pq.ColumnChunkMetaData) -> int:
    stored_size = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    return int(stored_size * chunk.total_uncompressed_size // max(1, chunk.total_compressed_size))


def _may_have_long_runs(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether `chunk` is delta-encoded or highly compressed, which hides the length of its values."""
    size = chunk.total_uncompressed_size
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        return bool(size > MIB)
    return bool(size > max(2 * _MAX_BATCH_BYTES, _HIGH_COMPRESSION_RATIO * chunk.total_compressed_size))


def _coalesce_batches(batches: Iterable[pa.RecordBatch], max_row_count: int) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive `batches` until they have `max_row_count` rows or CHUNK_BYTES bytes."""
    pending: list[pa.RecordBatch] = []
    row_count = size = 0
    for batch in batches:
        pending.append(batch)
        row_count += batch.num_rows
        size += batch.get_total_buffer_size()
        if row_count >= max_row_count or size >= CHUNK_BYTES:
            yield pa.concat_batches(pending) if len(pending) > 1 else batch
            pending, row_count, size = [], 0, 0
    if pending:
        yield pa.concat_batches(pending)


def _merge_int96_columns(
    batch: pa.RecordBatch, microsecond_batch: pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `batch`, taking each column that has wrapped around from `microsecond_batch`.

    Rows that need different units in one column go into separate batches.
    """
    merged = batch
    for field, column in zip(microsecond_batch.schema, microsecond_batch.columns, strict=True):
        has_wrapped, has_nanoseconds = _compare_units(batch[field.name], column)
        if has_wrapped and has_nanoseconds:
            if batch.num_rows == 1:
                raise pa.ArrowInvalid(
                    f"a row of the INT96 column {field.name!r} has both nanoseconds and a date outside 1677 "
                    "to 2262, which no Arrow timestamp can represent. Rewrite the file in microseconds."
                )
            middle = batch.num_rows // 2
            yield from _merge_int96_columns(batch[:middle], microsecond_batch[:middle])
            yield from _merge_int96_columns(batch[middle:], microsecond_batch[middle:])
            return
        if has_wrapped:
            merged = merged.set_column(batch.schema.get_field_index(field.name), field, column)
    yield merged


def _compare_units(nanosecond_column: pa.Array, microsecond_column: pa.Array) -> tuple[bool, bool]:
    """Return whether a value has wrapped around in nanoseconds, and whether one has nanoseconds."""
    has_wrapped = has_nanoseconds = False
    for leaves in zip(iterate_leaves(nanosecond_column), iterate_leaves(microsecond_column), strict=True):
        if pa.types.is_timestamp(leaves[0].type) and leaves[0].type != leaves[1].type:
            nanoseconds, microseconds = (leaf.view(pa.int64()).drop_null().to_numpy() for leaf in leaves)
            has_wrapped |= bool(np.any(nanoseconds // 1000 != microseconds))
            has_nanoseconds |= bool(np.any(nanoseconds != microseconds * 1000))  # Both overflow equally.
    return has_wrapped, has_nanoseconds
