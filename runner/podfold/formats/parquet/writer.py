"""The Parquet writer."""

import io
from collections.abc import Buffer
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from podfold.common.errors import JobError
from podfold.common.limits import MIB
from podfold.formats.base import WriteOptions, WriteResult
from podfold.formats.pair_writer import PairWriter
from podfold.formats.parquet.schema import JSONL_HINT, RowType, build_column, widen_column
from podfold.storage.store import PendingWriter

# A row group is buffered in memory until it is full, and is the smallest unit that a later task can read.
_ROW_GROUP_BYTES = 16 * MIB

_EMPTY_PART_TYPE = RowType(pa.struct({"key": pa.null(), "value": pa.null()}), rows_are_values=False)


class ParquetWriter(PairWriter):
    """Infers the schema from the records. The `writer_state` is the encoded `RowType`.

    The first row group fixes the schema of the file. If later rows need a wider one, the writer discards
    them, only tracks their type, and reports that the part must be rewritten.
    """

    def __init__(self, output: PendingWriter, options: WriteOptions) -> None:
        self._output = output
        self._sink = _BufferSink()
        self._compression = options.compression or "snappy"
        self._file_writer: pq.ParquetWriter | None = None
        self._row_type = RowType.decode(options.writer_state) if options.writer_state else None
        self._needs_wider_schema = False
        self._buffered_rows: list[pa.StructArray] = []
        self._buffered_bytes = 0

    def write(self, keys: list[Any], values: list[Any]) -> None:
        if not keys:
            return
        key_column = build_column(keys, "key")
        if key_column.type == pa.null() and all(isinstance(value, dict) for value in values):
            rows = build_column(values, "")
            if pa.types.is_struct(rows.type):
                self._append_rows(rows, rows_are_values=True)
                return
        self.write_columns(key_column, build_column(values, "value"))

    def write_columns(self, keys: pa.Array, values: pa.Array) -> None:
        if len(keys):
            rows = pa.StructArray.from_arrays([keys, values], ["key", "value"])
            self._append_rows(rows, rows_are_values=False)

    def close(self) -> WriteResult:
        if not self._needs_wider_schema:
            self._write_row_group().close()
            self._sink.flush_to(self._output)
        return WriteResult(self._row_type.encode() if self._row_type else b"", self._needs_wider_schema)

    def _append_rows(self, rows: pa.StructArray, *, rows_are_values: bool) -> None:
        previous_type, required_type = self._row_type, RowType(rows.type, rows_are_values)
        self._row_type = previous_type.merge(required_type) if previous_type else required_type
        self._needs_wider_schema |= self._file_writer is not None and self._row_type != previous_type
        if self._needs_wider_schema:
            return
        self._buffered_rows.append(rows)
        self._buffered_bytes += rows.nbytes
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def _write_row_group(self) -> pq.ParquetWriter:
        row_type = self._row_type or _EMPTY_PART_TYPE
        if not row_type.columns.num_fields:
            raise JobError(f"Parquet cannot store rows without a column. Yield a field, or {JSONL_HINT}")
        try:
            if self._file_writer is None:
                self._file_writer = pq.ParquetWriter(
                    self._sink, row_type.build_schema(), compression=self._compression
                )
            if self._buffered_rows:
                chunks = [widen_column(rows, row_type.columns) for rows in self._buffered_rows]
                self._file_writer.write_table(pa.Table.from_struct_array(pa.chunked_array(chunks)))
        except pa.ArrowException as error:
            raise JobError(
                f"Parquet cannot store the output ({error}). Convert it, or {JSONL_HINT}"
            ) from None
        self._buffered_rows, self._buffered_bytes = [], 0
        self._sink.flush_to(self._output)
        return self._file_writer


class _BufferSink(io.RawIOBase):
    """Buffers Arrow's writes, because Arrow also writes when an abandoned writer is garbage collected."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        self._chunks.append(bytes(data))
        return len(self._chunks[-1])

    def flush_to(self, output: PendingWriter) -> None:
        for chunk in self._chunks:
            output.write(chunk)
        self._chunks.clear()
