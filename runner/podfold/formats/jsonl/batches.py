"""The JSON Lines reader for a `batch_mapper`. It uses Arrow's parser wherever that parser is exact."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from podfold.columnar.conversion import append_missing_columns, iterate_leaves
from podfold.common.errors import JobError
from podfold.common.limits import KIB
from podfold.formats.base import BadRecord, ReadContext, Records
from podfold.formats.jsonl.reader import parse_block
from podfold.formats.lines import CR, LF, Offsets, RawRecordBlock
from podfold.formats.records import BatchRecords
from podfold.formats.streams import Encoding
from podfold.formats.text import TextBlock, read_text_blocks

# Below this size, msgspec finishes within the fixed overhead of a call to Arrow.
_MIN_ARROW_BYTES = 32 * KIB

# A float of at least this magnitude may be an integer that Arrow has rounded.
_MAX_EXACT_FLOAT_INTEGER = 2.0**53

# Arrow's parser recurses without a limit, so it only parses lines that cannot be nested this deeply.
_MAX_BRACKETS_IN_LINE = 500

# Every object gets a cell for each field name in its batch, so objects with distinct names need quadratic
# memory. A cell takes up to 14 bytes during parsing.
_MAX_BATCH_CELLS = 4_000_000
_MAX_RECORD_CELLS = 32_000_000

_FIRST_FRAGMENT_ROWS = 128


class _Fragment(NamedTuple):
    """Consecutive lines of a block, parsed."""

    batch: pa.RecordBatch
    offsets: Offsets
    object_count: int  # An upper bound, nested objects included.


def read_jsonl_batches(context: ReadContext) -> Iterator[Records | BadRecord]:
    stream, encoding = context.open_stream(), context.encoding
    parser = _BatchParser(stream.url, encoding, dict(context.file_split.file.partition_columns))
    for block in read_text_blocks(stream, encoding):
        if isinstance(block, BadRecord):
            yield block
            continue
        stored_bytes = block.stored_bytes
        for item in _merge_fragments(parser.parse_fragments(block.rows)):
            if isinstance(item, BadRecord):
                yield item
            else:
                yield BatchRecords(stream.url, item.offsets, stored_bytes, item.batch)
                stored_bytes = 0


class _BatchParser:
    """Parses the blocks of one file split."""

    def __init__(self, url: str, encoding: Encoding, partition_columns: Mapping[str, str | None]) -> None:
        self._url = url
        self._encoding = encoding
        self._partition_columns = partition_columns
        # Arrow infers a timestamp from a string in ISO 8601 format, unless the field has an explicit type.
        self._explicit_schema = pa.schema([])
        self._has_rare_fields = False  # Whether the previous block's fragments differed in their columns.

    def parse_fragments(self, rows: RawRecordBlock) -> Iterator[_Fragment | BadRecord]:
        """Parse `rows` in fragments that cannot exceed _MAX_BATCH_CELLS, whatever their field names."""
        use_arrow = len(rows.data) >= _MIN_ARROW_BYTES and _can_parse_with_arrow(rows)
        row_count, start, fragment_row_count = len(rows.offsets), 0, _FIRST_FRAGMENT_ROWS
        may_be_uniform, self._has_rare_fields = not self._has_rare_fields, False
        first_schema = None
        while start < row_count:
            fragment_rows = rows.slice_rows(start, start + fragment_row_count)
            object_count = max(len(fragment_rows.offsets), _count_bytes(fragment_rows.data, "{"))
            max_cell_count = object_count * _count_bytes(fragment_rows.data, ":")
            if max_cell_count > _MAX_BATCH_CELLS and len(fragment_rows.offsets) > 1:
                fragment_row_count = len(fragment_rows.offsets) // 2
                continue
            table = self._infer_table(fragment_rows, object_count) if use_arrow else None
            # Usually the first lines have every field, and one call then parses the entire block.
            may_reuse_schema = may_be_uniform and start == 0 and fragment_row_count < row_count
            if table and may_reuse_schema and (fragment := self._parse_with_schema(rows, table.schema)):
                yield fragment
                return
            if table is not None:
                first_schema = first_schema or table.schema
                self._has_rare_fields = self._has_rare_fields or table.schema != first_schema
            if table is not None and (batch := self._convert_to_batch(table, fragment_rows)):
                yield _Fragment(batch, fragment_rows.offsets, object_count)
            else:
                yield from self._parse_in_python(fragment_rows, object_count, max_cell_count)
            start += fragment_row_count
            # The bound is quadratic in the row count.
            fragment_row_count = (
                int(0.95 * len(fragment_rows.offsets) * math.sqrt(_MAX_BATCH_CELLS / max(1, max_cell_count)))
                or 1
            )

    def _infer_table(self, rows: RawRecordBlock, object_count: int) -> pa.Table | None:
        # Explicit fields become columns even if `rows` lack them, so they must not accumulate.
        if 4 * object_count * _count_fields(pa.struct(self._explicit_schema)) > _MAX_BATCH_CELLS:
            self._explicit_schema = pa.schema([])
        table = self._read_table(rows, self._explicit_schema, "infer")
        if table is None or not (
            timestamp_fields := [
                field for field in table.schema if _replace_timestamp_types(field.type) != field.type
            ]
        ):
            return table
        fields = {field.name: field.type for field in self._explicit_schema}
        self._explicit_schema = pa.schema(
            fields | {field.name: _replace_timestamp_types(field.type) for field in timestamp_fields}
        )
        return self._read_table(rows, self._explicit_schema, "infer")

    def _parse_with_schema(self, rows: RawRecordBlock, schema: pa.Schema) -> _Fragment | None:
        """Return None if `rows` have a field or a type that `schema` lacks, or need too many cells."""
        object_count = _count_bytes(rows.data, "{")
        if object_count * _count_fields(pa.struct(schema)) > _MAX_BATCH_CELLS:
            return None
        table = self._read_table(rows, schema, "error")
        batch = None if table is None else self._convert_to_batch(table, rows)
        return _Fragment(batch, rows.offsets, object_count) if batch else None

    def _read_table(
        self, rows: RawRecordBlock, schema: pa.Schema, unexpected_field_behavior: str
    ) -> pa.Table | None:
        data = self._encoding.convert_to_utf8(rows.data)
        try:
            return pyarrow.json.read_json(
                pa.BufferReader(data),
                read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                parse_options=pyarrow.json.ParseOptions(
                    explicit_schema=schema, unexpected_field_behavior=unexpected_field_behavior
                ),
            )
        except pa.ArrowException:
            return None

    def _convert_to_batch(self, table: pa.Table, rows: RawRecordBlock) -> pa.RecordBatch | None:
        """Return None if `table` may differ from the Python values of `rows`."""
        if table.num_rows != len(rows.offsets) or not table.num_columns:
            return None
        (batch,) = table.combine_chunks().to_batches()
        # Arrow does not distinguish a null from an absent field, which takes the partition's value.
        shadowing_columns = self._partition_columns.keys() & batch.schema.names
        if _may_be_rounded(batch) or any(batch[name].null_count for name in shadowing_columns):
            return None
        return append_missing_columns(batch, self._partition_columns)

    def _parse_in_python(
        self, rows: RawRecordBlock, object_count: int, max_cell_count: int
    ) -> Iterator[_Fragment | BadRecord]:
        data = self._encoding.convert_to_utf8(rows.data)
        for records in parse_block(self._url, TextBlock(rows, data, 0), len(data)):
            if isinstance(records, BadRecord):
                yield records
                continue
            if (
                max_cell_count > _MAX_RECORD_CELLS
                and _count_cells(list(records.values())) > _MAX_RECORD_CELLS
            ):
                raise JobError(
                    f"The record of {self._url} at byte {rows.offsets[0]} has a list of objects with so many "
                    f"distinct field names that its columns exceed the limit of {_MAX_RECORD_CELLS:,} cells. "
                    "Use a mapper instead of a batch_mapper."
                )
            records.add_columns(self._partition_columns)
            yield _Fragment(records.to_batch(), np.array(records.keys()), object_count)


def _merge_fragments(items: Iterator[_Fragment | BadRecord]) -> Iterator[_Fragment | BadRecord]:
    """Concatenate consecutive fragments while their types are compatible and fit in _MAX_BATCH_CELLS."""
    pending: list[_Fragment] = []
    schema, object_count = pa.schema([]), 0
    for item in items:
        if isinstance(item, BadRecord):
            yield item
            continue
        object_count += item.object_count
        try:
            schema = pa.unify_schemas([schema, item.batch.schema], promote_options="permissive")
            is_mergeable = not pending or object_count * _count_fields(pa.struct(schema)) <= _MAX_BATCH_CELLS
        except pa.ArrowException:
            is_mergeable = False
        if not is_mergeable:
            yield from _concatenate_fragments(pending)
            pending, schema, object_count = [], item.batch.schema, item.object_count
        pending.append(item)
    yield from _concatenate_fragments(pending)


def _concatenate_fragments(fragments: list[_Fragment]) -> list[_Fragment]:
    if len(fragments) < 2 or not any(fragment.batch.num_columns for fragment in fragments):
        return fragments
    tables = [pa.Table.from_batches([fragment.batch]) for fragment in fragments]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:  # An integer has no exact float64.
        return fragments
    offsets = np.concatenate([fragment.offsets for fragment in fragments])
    object_count = sum(fragment.object_count for fragment in fragments)
    return [_Fragment(table.combine_chunks().to_batches()[0], offsets, object_count)]


def _count_bytes(data: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _count_fields(data_type: pa.DataType) -> int:
    """Count the fields of `data_type` at every depth."""
    field_types = [data_type.field(index).type for index in range(data_type.num_fields)]
    return len(field_types) + sum(_count_fields(child) for child in field_types if child.num_fields)


def _count_cells(values: list[Any]) -> int:
    """Return the total length of the Arrow arrays that `values` would be converted to."""
    cell_count, columns = 0, [(values, len(values))]
    while columns:
        column, length = columns.pop()
        cell_count += length
        values_by_name: defaultdict[str, list[Any]] = defaultdict(list)
        elements: list[Any] = []
        for value in column:
            if isinstance(value, dict):
                for name, field_value in value.items():
                    values_by_name[name].append(field_value)
            elif isinstance(value, list):
                elements += value
        columns += ((field_values, length) for field_values in values_by_name.values())
        if elements:
            columns.append((elements, len(elements)))
    return cell_count


def _can_parse_with_arrow(rows: RawRecordBlock) -> bool:
    """Return whether all `rows` are objects of bounded depth.

    With braces at both ends, no line can continue the value of the previous line.
    """
    content = np.frombuffer(rows.data, np.uint8)
    first_offsets, last_offsets = rows.bounds[:-1], rows.bounds[1:] - 1
    last_offsets -= content[last_offsets] == LF
    last_offsets -= content[last_offsets] == CR
    if not ((content[first_offsets] == ord("{")) & (content[last_offsets] == ord("}"))).all():
        return False
    if (last_offsets - first_offsets).max() < _MAX_BRACKETS_IN_LINE:
        return True
    brackets = np.flatnonzero((content == ord("{")) | (content == ord("[")))
    return bool(np.diff(np.searchsorted(brackets, rows.bounds)).max() < _MAX_BRACKETS_IN_LINE)


def _replace_timestamp_types(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _replace_timestamp_types(field.type)) for field in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(_replace_timestamp_types(data_type.value_type))
    return pa.string() if pa.types.is_timestamp(data_type) else data_type


def _may_be_rounded(batch: pa.RecordBatch) -> bool:
    return any(
        (np.abs(leaf.to_numpy(zero_copy_only=False)) >= _MAX_EXACT_FLOAT_INTEGER).any()
        for index, column_type in enumerate(batch.schema.types)
        if column_type.num_fields or pa.types.is_floating(column_type)
        for leaf in iterate_leaves(batch.column(index))
        if pa.types.is_floating(leaf.type)
    )
