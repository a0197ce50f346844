"""Run files: sorted runs of blocks on the scratch volume."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import xxhash

from podfold.columnar import frames
from podfold.common.errors import RetryableError
from podfold.engine.context import CorruptSegmentError, MapOutput, Segment, TaskResources
from podfold.engine.shuffle.blocks import KeyGroupBlock

# Every frame contains this name, so it affects the checksum and the counter podfold.shuffle_bytes.
_ENCODED_KEY_COLUMN = "form"


def write_runs(
    blocks: Iterable[tuple[int, KeyGroupBlock]], partition_count: int, resources: TaskResources
) -> tuple[MapOutput, int]:
    """Write `blocks`, which are in partition order, to a new run file. Return the file and its checksum."""
    path = resources.allocate_run_path()
    partition_sizes = np.zeros(partition_count + 1, np.int64)
    checksum = xxhash.xxh3_64()
    with path.open("wb") as file:
        for partition, block in blocks:
            header, body = frames.encode_frame(
                _convert_to_arrays(block),
                len(block.values),
                block.estimated_bytes,
                compress=resources.compress,
            )
            partition_sizes[partition + 1] += file.write(header) + file.write(body)
            checksum.update(partition.to_bytes(4) + header)
            resources.progress.advance()
    return MapOutput(str(path), partition_sizes.cumsum().tolist()), checksum.intdigest()


def read_run(segment: Segment, on_read: Callable[[int], None]) -> Iterator[KeyGroupBlock]:
    """Yield the blocks of `segment`, and call `on_read` with the stored size of each."""
    for header in read_run_headers(segment):
        with _translate_read_errors(segment):
            batch = frames.read_frame(functools.partial(_read_range, segment.path), header)
        on_read(header.frame_size)
        yield _convert_to_block(batch)


def read_run_headers(segment: Segment) -> Iterator[frames.FrameHeader]:
    with _translate_read_errors(segment):
        yield from frames.read_frame_headers(
            functools.partial(_read_range, segment.path), segment.start, segment.end
        )


def _convert_to_arrays(block: KeyGroupBlock) -> dict[str, pa.Array]:
    arrays = (
        {_ENCODED_KEY_COLUMN: block.encoded_keys}
        if block.keys is None
        else {_ENCODED_KEY_COLUMN: block.encoded_keys, "key": block.keys}
    )
    if block.counts is None:
        return arrays | {"value": block.values}
    return arrays | {"values": pa.ListArray.from_arrays(block.offsets.astype(np.int32), block.values)}


def _convert_to_block(batch: pa.RecordBatch) -> KeyGroupBlock:
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    if "value" in arrays:
        return KeyGroupBlock(arrays[_ENCODED_KEY_COLUMN], arrays.get("key"), None, arrays["value"])
    value_lists = arrays["values"]
    return KeyGroupBlock(
        arrays[_ENCODED_KEY_COLUMN],
        arrays.get("key"),
        np.diff(value_lists.offsets.to_numpy()),
        value_lists.flatten(),
    )


def _read_range(path: str, start: int, end: int) -> bytes:
    """Return the bytes of `path` from `start` to `end`.

    The file is open only for this read, because a merge may read thousands of small segments at once.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, end - start, start)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _translate_read_errors(segment: Segment) -> Iterator[None]:
    """Report a missing or corrupt `segment` against its map attempt, or else against the local disk."""
    try:
        yield
    except (frames.CorruptFrameError, FileNotFoundError) as error:
        if segment.map_attempt:
            raise CorruptSegmentError(segment.map_attempt) from error
        raise RetryableError(
            f"{segment.path} is missing or corrupt. Check the scratch volume's disk."
        ) from error
