"""The `pairs` format, which stores the output of one step for the next. It preserves every Python type."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar import frames
from podfold.columnar.values import PairBatch, convert_to_array, convert_to_list, iterate_pairs
from podfold.common.errors import JobError
from podfold.formats.base import PartWriter, ReadContext, Records, WriteOptions, WriteResult
from podfold.job.step import Pair
from podfold.schema.files import FileInfo, FileSplit
from podfold.storage.read_ahead import open_file
from podfold.storage.registry import StoreRegistry
from podfold.storage.store import PendingWriter, Store

_SAMPLE_POINT_COUNT = 64
_PAIRS_PER_SAMPLE_POINT = 32


class IntermediateWriter(PartWriter):
    """Writes one frame per batch."""

    def __init__(self, output: PendingWriter, options: WriteOptions) -> None:
        self._output = output
        self._is_compressed = options.compress_intermediate

    def write_batch(self, pair_batch: PairBatch) -> None:
        arrays = {"key": convert_to_array(pair_batch.keys), "value": convert_to_array(pair_batch.values)}
        for data in frames.encode_frame(arrays, len(pair_batch.keys), 0, compress=self._is_compressed):
            self._output.write(data)

    def close(self) -> WriteResult:
        return WriteResult()


class IntermediateRecords(Records):
    """One frame. The engine passes `pair_batch` to the mappers without converting it."""

    def __init__(self, url: str, size: int, pair_batch: PairBatch) -> None:
        self.url = url
        self.size = size
        self.pair_batch = pair_batch

    def __len__(self) -> int:
        return len(self.pair_batch.keys)

    def keys(self) -> list[Any]:
        return convert_to_list(self.pair_batch.keys)

    def values(self) -> list[Any]:
        return convert_to_list(self.pair_batch.values)

    def to_batch(self) -> pa.RecordBatch:
        return pa.record_batch({"key": self.keys(), "value": self.values()})

    def describe_location(self, key: Any) -> str:
        return f"key {key!r}"


def read_intermediate(context: ReadContext) -> Iterator[Records]:
    file = context.file_split.file
    return _read_frames(functools.partial(context.read, file), file)


def read_intermediate_part(stores: StoreRegistry, part: FileSplit) -> Iterator[Pair]:
    return read_pairs(stores.get_store(part.file.url), part.file)


def read_pairs(store: Store, file: FileInfo) -> Iterator[Pair]:
    """Yield the pairs of the intermediate `file` in order."""
    with open_file(store, file) as stream:
        frame_records = _read_frames(lambda start, end: stream.read(end - start), file)
        yield from iterate_pairs(records.pair_batch for records in frame_records)


def _read_frames(read: Callable[[int, int], bytes], file: FileInfo) -> Iterator[IntermediateRecords]:
    """Yield the frames of `file`, calling `read` with consecutive ranges."""
    with _translate_errors(file):
        for header in frames.read_frame_headers(read, 0, file.size):
            pair_batch = PairBatch(*frames.read_frame(read, header).columns)
            yield IntermediateRecords(file.url, header.frame_size, pair_batch)


def sample_pair_batches(store: Store, file: FileInfo) -> Iterator[PairBatch]:
    """Yield pairs from evenly spaced points of `file`. It is usually sorted, so a prefix would be biased."""
    read = functools.partial(store.read, file)
    with _translate_errors(file):
        headers = list(frames.read_frame_headers(read, 0, file.size))
        if not headers:
            return
        end_rows = np.cumsum([header.record_count for header in headers])
        sample_points = (np.arange(_SAMPLE_POINT_COUNT) + 0.5) / _SAMPLE_POINT_COUNT * end_rows[-1]
        for frame_index, point_count in Counter(np.searchsorted(end_rows, sample_points).tolist()).items():
            batch = frames.read_frame(read, headers[frame_index])
            pair_count = point_count * _PAIRS_PER_SAMPLE_POINT
            row_indexes = np.linspace(0, len(batch), pair_count, endpoint=False).astype(np.int64)
            yield PairBatch(*batch.take(np.unique(row_indexes)).columns)


@contextlib.contextmanager
def _translate_errors(file: FileInfo) -> Iterator[None]:
    try:
        yield
    except frames.CorruptFrameError:
        raise JobError(
            f"Intermediate file {file.url}, the output of an earlier step, is corrupt. "
            "Run the job again from the start."
        ) from None
