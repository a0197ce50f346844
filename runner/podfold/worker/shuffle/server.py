"""The shuffle server: the store of completed map output, and the handler that serves its segments.

A segment is one partition of one map output. The response to a SegmentsRequest is a header with the size of
each requested segment, followed by the segments.
"""

import asyncio
import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from aiohttp import web

from podfold.common.limits import MIB
from podfold.rpc import read_message
from podfold.schema.message import Message
from podfold.schema.worker_protocol import MapOutputInfo
from podfold.worker.scratch import ScratchDirectory, write_atomically

SEGMENTS_PATH = "/segments"

# The size, in a response header, of a segment that the worker does not have.
MISSING_SEGMENT_SIZE = -1

# Large enough that dispatching a block to a thread is negligible compared with copying it.
BLOCK_BYTES = MIB

_OFFSET_BYTES = 8


class SegmentsRequest(Message):
    partition: int
    map_attempts: tuple[str, ...]


class FileRange(NamedTuple):
    path: str
    start: int
    end: int


class StoredMapOutput(Message):
    """The index record of a map output file."""

    info: MapOutputInfo
    path: str
    offsets: bytes  # Packed, because a worker may store thousands of outputs with thousands of partitions.

    def get_partition_offsets(self, partition: int) -> tuple[int, int]:
        start, end = struct.unpack_from("2Q", self.offsets, partition * _OFFSET_BYTES)
        return start, end


def store_map_output(
    scratch: ScratchDirectory, info: MapOutputInfo, data_file: Path, offsets: Sequence[int]
) -> StoredMapOutput:
    """Move `data_file` to the map outputs in `scratch`, and write an index record with its `offsets`.

    The record is written last, so it never refers to an incomplete file.
    """
    stage_directory = scratch.map_output_directory / str(info.stage_number)
    stage_directory.mkdir(exist_ok=True)
    path = data_file.rename(stage_directory / f"{info.attempt}.data")
    output = StoredMapOutput(info, str(path), struct.pack(f"{len(offsets)}Q", *offsets))
    write_atomically(path.with_suffix(".record"), msgspec.msgpack.encode(output))
    return output


class MapOutputStore:
    """The map outputs that this worker serves, including those in `scratch` from before a restart."""

    def __init__(self, scratch: ScratchDirectory) -> None:
        self._scratch = scratch
        self._outputs_by_attempt: dict[str, StoredMapOutput] = {}
        for record_path in scratch.map_output_directory.glob("*/*.record"):
            # There is no fsync, so a power failure can truncate a record. Its map task is then rerun.
            with suppress(msgspec.DecodeError):
                self.add(msgspec.msgpack.decode(record_path.read_bytes(), type=StoredMapOutput))

    def add(self, output: StoredMapOutput) -> None:
        self._outputs_by_attempt[output.info.attempt] = output

    def get(self, attempt_id: str) -> StoredMapOutput | None:
        return self._outputs_by_attempt.get(attempt_id)

    def list_outputs(self) -> tuple[MapOutputInfo, ...]:
        return tuple(output.info for output in self._outputs_by_attempt.values())

    def locate_segment(self, attempt_id: str, partition: int) -> FileRange | None:
        """Return the range of `partition` in the output of `attempt_id`, or None if missing or truncated."""
        if (output := self.get(attempt_id)) is not None:
            file_range = FileRange(output.path, *output.get_partition_offsets(partition))
            with suppress(FileNotFoundError):
                if Path(file_range.path).stat().st_size >= file_range.end:
                    return file_range
        return None

    def retain_stage(self, stage_number: int | None) -> None:
        """Delete the outputs of all stages except `stage_number`."""
        self._outputs_by_attempt = {
            attempt_id: output
            for attempt_id, output in self._outputs_by_attempt.items()
            if output.info.stage_number == stage_number
        }
        for stage_directory in self._scratch.map_output_directory.iterdir():
            if stage_directory.name != str(stage_number):
                self._scratch.delete_in_background(stage_directory)


def create_header_struct(segment_count: int) -> struct.Struct:
    """Return the layout of a response header with `segment_count` sizes."""
    return struct.Struct(f"<{segment_count}q")


async def send_segments(output_store: MapOutputStore, request: web.BaseRequest) -> web.StreamResponse:
    """Stream the segments that the SegmentsRequest in `request` names from `output_store`."""
    message = await read_message(request, SegmentsRequest)
    file_ranges = [
        output_store.locate_segment(attempt_id, message.partition) for attempt_id in message.map_attempts
    ]
    sizes = [
        file_range.end - file_range.start if file_range else MISSING_SEGMENT_SIZE
        for file_range in file_ranges
    ]
    header = create_header_struct(len(sizes)).pack(*sizes)
    response = web.StreamResponse()
    response.content_length = len(header) + sum(size for size in sizes if size != MISSING_SEGMENT_SIZE)
    try:
        await response.prepare(request)
        await response.write(header)
        for block in _group_into_blocks(filter(None, file_ranges)):
            await response.write(await asyncio.to_thread(_read_block, block))
    except OSError:
        # The files were deleted at the end of the stage, or the client disconnected. A client that is still
        # connected detects the truncated response.
        response.force_close()
    return response


def _group_into_blocks(file_ranges: Iterable[FileRange]) -> Iterator[list[FileRange]]:
    """Split large and coalesce small `file_ranges` into blocks of about BLOCK_BYTES."""
    block: list[FileRange] = []
    block_bytes = 0
    for path, range_start, range_end in file_ranges:
        for start, end in itertools.pairwise([*range(range_start, range_end, BLOCK_BYTES), range_end]):
            block.append(FileRange(path, start, end))
            block_bytes += end - start
            if block_bytes >= BLOCK_BYTES:
                yield block
                block, block_bytes = [], 0
    if block:
        yield block


def _read_block(block: list[FileRange]) -> bytes:
    chunks = []
    for path, start, end in block:
        with Path(path).open("rb", buffering=0) as file:
            chunks.append(os.pread(file.fileno(), end - start, start))
    return b"".join(chunks)
