"""Parsed records, as an Arrow batch or as Python values, and their conversion back to pairs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from podfold.columnar.conversion import Row, append_missing_columns, iterate_rows
from podfold.common.errors import JobError
from podfold.formats.lines import Offsets, RecordsByOffset, format_offset
from podfold.job.step import Pair

# Parses the record at an index again, without the projection.
type Reparse = Callable[[int], Any]


class _ParsedRecords(RecordsByOffset):
    def __init__(self, url: str, offsets: Offsets, size: int, reparse: Reparse | None) -> None:
        super().__init__(url, offsets, size)
        self._reparse = reparse

    def get_full_value(self, key: Any, value: Any) -> Any:
        return self._reparse(int(self._offsets.searchsorted(key))) if self._reparse else value


class BatchRecords(_ParsedRecords):
    """Records that were parsed into the columns of `batch`."""

    def __init__(
        self, url: str, offsets: Offsets, size: int, batch: pa.RecordBatch, reparse: Reparse | None = None
    ) -> None:
        super().__init__(url, offsets, size, reparse)
        self._batch = batch

    def values(self) -> Iterator[Row]:
        return iterate_rows(self._batch)

    def add_columns(self, columns: Mapping[str, str | None]) -> None:
        self._batch = append_missing_columns(self._batch, columns)

    def to_batch(self) -> pa.RecordBatch:
        return self._batch


class ValueRecords(_ParsedRecords):
    """Records that were parsed into the Python objects `values`."""

    def __init__(
        self, url: str, offsets: Offsets, size: int, values: list[Any], reparse: Reparse | None = None
    ) -> None:
        super().__init__(url, offsets, size, reparse)
        self._values = values

    def values(self) -> list[Any]:
        return self._values

    def add_columns(self, columns: Mapping[str, str | None]) -> None:
        for name, default in columns.items():
            for value in self._values:
                if type(value) is dict:
                    value.setdefault(name, default)

    def to_batch(self) -> pa.RecordBatch:
        """Return one column per field if the values are dicts, and otherwise the single column `value`."""
        try:
            column = pa.array(self._values)
        except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
            raise JobError(
                f"The records of {self.url} starting at {format_offset(self._offsets[0])} do not fit into "
                f"columns ({error}). Use a mapper instead of a batch_mapper."
            ) from None
        if pa.types.is_struct(column.type):
            if not column.type.num_fields:  # `from_arrays` would lose the row count.
                return pa.RecordBatch.from_struct_array(pa.repeat(pa.scalar({}), len(column)))
            return pa.RecordBatch.from_arrays(column.flatten(), [field.name for field in column.type])
        return pa.record_batch({"value": column})


def convert_record_to_pair(record: Any) -> Pair:
    """Return the pair that was written as `record`, a JSON value or a Parquet row of a part file."""
    if isinstance(record, dict) and record.keys() == {"key", "value"}:
        return _restore_key(record["key"]), record["value"]
    return None, record


def _restore_key(stored_key: Any) -> Any:
    """Convert the lists and structs in `stored_key` to tuples.

    A key cannot be a list or a struct, so a `stored_key` of either type was a tuple.
    """
    if isinstance(stored_key, dict) and "_1" in stored_key:
        stored_key = list(stored_key.values())
    return tuple(map(_restore_key, stored_key)) if isinstance(stored_key, list) else stored_key
