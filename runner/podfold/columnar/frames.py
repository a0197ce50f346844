"""The frame format: Arrow batches in a file, each preceded by a header with its length and checksum."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa
import xxhash

_HEADER = struct.Struct("<QQQQ")


class CorruptFrameError(Exception):
    """A frame is truncated or does not match its checksum."""


# Returns the bytes of a file from a start offset to an end offset.
type ReadRange = Callable[[int, int], bytes]


class FrameHeader(NamedTuple):
    body_start: int
    body_size: int
    record_count: int
    estimated_bytes: int  # The memory to sort the batch, so that a merge can plan before it reads the body.
    checksum: int

    @property
    def frame_size(self) -> int:
        return _HEADER.size + self.body_size


def encode_frame(
    arrays: dict[str, pa.Array], record_count: int, estimated_bytes: int, *, compress: bool
) -> tuple[bytes, pa.Buffer]:
    """Return the header and the body of a frame whose columns are `arrays`."""
    batch = pa.record_batch(arrays)
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4" if compress else None, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as stream:
        stream.write_batch(batch)
    body = sink.getvalue()
    return _HEADER.pack(
        len(body), record_count, estimated_bytes, _compute_checksum(body, record_count, estimated_bytes)
    ), body


def _compute_checksum(body: bytes | pa.Buffer, record_count: int, estimated_bytes: int) -> int:
    return xxhash.xxh3_64_intdigest(body, seed=record_count ^ estimated_bytes)


def read_frame_headers(read_range: ReadRange, start: int, end: int) -> Iterator[FrameHeader]:
    """Yield the header of each frame between the offsets `start` and `end`, without reading the bodies."""
    while start < end:
        header_bytes = read_range(start, start + _HEADER.size)
        if len(header_bytes) < _HEADER.size:
            raise CorruptFrameError
        header = FrameHeader(start + _HEADER.size, *_HEADER.unpack(header_bytes))
        start += header.frame_size
        if start > end:
            raise CorruptFrameError
        yield header


def read_frame(read_range: ReadRange, header: FrameHeader) -> pa.RecordBatch:
    """Return the batch that `header` describes. Raise CorruptFrameError on a checksum mismatch."""
    body = read_range(header.body_start, header.body_start + header.body_size)
    if _compute_checksum(body, header.record_count, header.estimated_bytes) != header.checksum:
        raise CorruptFrameError
    return pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
