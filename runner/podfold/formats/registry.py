"""Dispatch to the implementations that `podfold.schema.formats` registers, importing each on first use."""

import pkgutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

from podfold.formats.base import (
    DEFAULT_READ_OPTIONS,
    BadRecord,
    PartReader,
    PartValidation,
    PartValidator,
    PartWriter,
    PartWriterFactory,
    ReadContext,
    ReadOptions,
    RecordReader,
    Records,
    WriteOptions,
)
from podfold.formats.streams import predict_read_ranges
from podfold.job.step import Pair
from podfold.schema.files import FileInfo, FileSplit
from podfold.schema.formats import INPUT_FORMATS, OUTPUT_FORMATS
from podfold.schema.spec import InputSpec
from podfold.storage.read_ahead import REQUEST_BYTES, RangeReader, ReadAhead
from podfold.storage.registry import StoreRegistry
from podfold.storage.store import PendingWriter
from podfold.storage.urls import is_local


def read_split(
    stores: StoreRegistry,
    file_splits: Sequence[FileSplit],
    spec: InputSpec,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Generator[Records | BadRecord]:
    """Yield the records of `file_splits` in order, with the partition columns of their files added."""
    with open_read_ahead(stores, file_splits) as prefetching_read:
        for file_split in file_splits:
            input_format, file = INPUT_FORMATS[file_split.format], file_split.file
            reader: RecordReader = _import_implementation(
                (options.use_batches and input_format.batch_reader) or input_format.reader
            )
            read = prefetching_read if _can_prefetch(file_split) else stores.get_store(file.url).read
            columns = {
                name: value
                for name, value in file.partition_columns
                if options.fields is None or name in options.fields
            }
            for records in reader(ReadContext(file_split, read, spec, options)):
                if columns and isinstance(records, Records):
                    records.add_columns(columns)
                yield records


@contextmanager
def open_read_ahead(stores: StoreRegistry, file_splits: Sequence[FileSplit]) -> Iterator[RangeReader]:
    """Yield a read function that prefetches the remote `file_splits`, in their order."""

    def read(file: FileInfo, start: int, end: int) -> bytes:
        return stores.get_store(file.url).read(file, start, end)

    remote_splits = [file_split for file_split in file_splits if not is_local(file_split.file.url)]
    if not remote_splits:
        yield read
        return
    with closing(ReadAhead(read)) as read_ahead:
        read_ahead.set_expected_ranges(
            byte_range
            for file_split in filter(_can_prefetch, remote_splits)
            for byte_range in predict_read_ranges(file_split)
        )
        yield read_ahead.read


def _can_prefetch(file_split: FileSplit) -> bool:
    """Return whether the bytes of `file_split` can be prefetched.

    A non-sequential reader does its own read-ahead, unless one request returns the entire file.
    """
    is_small_file = file_split.end - file_split.start == file_split.file.size <= REQUEST_BYTES
    return is_small_file or INPUT_FORMATS[file_split.format].is_sequential


def open_writer(output: PendingWriter, format_name: str, options: WriteOptions) -> PartWriter:
    """Return a writer of the output format `format_name` that appends to `output`."""
    create_writer: PartWriterFactory = _import_implementation(OUTPUT_FORMATS[format_name].writer)
    return create_writer(output, options)


def read_part(stores: StoreRegistry, part: FileSplit) -> Iterator[Pair]:
    """Return the pairs of `part`, whose `format` is the name of an output format."""
    reader: PartReader = _import_implementation(OUTPUT_FORMATS[part.format].part_reader)
    return reader(stores, part)


def validate_parts(format_name: str, writer_states: Sequence[bytes]) -> PartValidation:
    """Merge the distinct, non-empty `writer_states` of a stage. Raise JobError if they are incompatible."""
    reference = OUTPUT_FORMATS[format_name].validator
    if reference is None or not writer_states:
        return PartValidation(b"", writer_states)
    validator: PartValidator = _import_implementation(reference)
    return validator(writer_states)


@cache
def _import_implementation(reference: str) -> Any:
    return pkgutil.resolve_name(reference)
