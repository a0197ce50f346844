"""The shuffle client, which downloads segments from other workers with a bounded number of requests."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aiohttp import StreamReader

from podfold.rpc import RpcClient, UnreachableError
from podfold.schema.worker_protocol import Endpoint, MapOutputLocation
from podfold.worker.shuffle.server import (
    BLOCK_BYTES,
    MISSING_SEGMENT_SIZE,
    SEGMENTS_PATH,
    SegmentsRequest,
    create_header_struct,
)

# Enough to saturate a network link. Each request buffers a few blocks in memory.
MAX_CONCURRENT_REQUESTS = 6

# Prevents one unresponsive worker from occupying all concurrent requests.
MAX_CONCURRENT_REQUESTS_PER_WORKER = 2

# The server calls stat() for each segment before it responds, and that delay must stay negligible.
MAX_SEGMENTS_PER_REQUEST = 500

# A worker's server has no slow operations, so one that sends nothing for this long is down or unreachable.
READ_TIMEOUT_SECONDS = 5


class FetchedSegment(NamedTuple):
    """The map output that a segment came from, and the segment's byte range in a PartitionFile."""

    location: MapOutputLocation
    start: int
    end: int


@dataclass
class PartitionFile:
    """The fetched segments of one reduce task. Each request reserves a byte range of the file at `path`."""

    partition: int
    path: Path
    reserved_bytes: int = 0
    received_bytes: int = 0  # Includes the bytes of failed requests.
    segments: dict[int, FetchedSegment] = field(default_factory=dict)  # By map index.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ShuffleClient:
    """Downloads segments through `rpc_client`. Its concurrency limits apply to the entire worker."""

    def __init__(self, rpc_client: RpcClient) -> None:
        self._rpc_client = rpc_client
        self._request_semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        # These three are keyed by worker UID.
        self._worker_semaphores = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_CONCURRENT_REQUESTS_PER_WORKER)
        )
        self._failure_counts = Counter[str]()
        self.last_errors: dict[str, str] = {}  # Only for workers whose last request failed.

    async def fetch_segments(
        self,
        partition_file: PartitionFile,
        locations: Sequence[MapOutputLocation],
        needs_fetch: Callable[[MapOutputLocation], bool],
    ) -> None:
        """Download the available segments at `locations` to `partition_file`, from several workers at once.

        `needs_fetch` filters the locations just before each request. Only a local disk error is raised.
        """
        locations_by_worker = defaultdict[Endpoint, list[MapOutputLocation]](list)
        for location in locations:
            locations_by_worker[location.worker].append(location)
        try:
            async with asyncio.TaskGroup() as task_group:
                for worker, worker_locations in locations_by_worker.items():
                    task_group.create_task(
                        self._fetch_from_worker(worker, partition_file, worker_locations, needs_fetch)
                    )
        except* OSError as errors:
            raise errors.exceptions[0] from None

    async def _fetch_from_worker(
        self,
        worker: Endpoint,
        partition_file: PartitionFile,
        locations: list[MapOutputLocation],
        needs_fetch: Callable[[MapOutputLocation], bool],
    ) -> None:
        initial_failure_count = self._failure_counts[worker.uid]
        async with self._worker_semaphores[worker.uid], self._request_semaphore:
            for batch in itertools.batched(
                filter(needs_fetch, locations), MAX_SEGMENTS_PER_REQUEST, strict=False
            ):
                # Requests that were queued behind a failed one fail fast, instead of each timing out.
                if self._failure_counts[worker.uid] != initial_failure_count:
                    return
                try:
                    await self._fetch_batch(worker, partition_file, batch)
                    self.last_errors.pop(worker.uid, None)
                except UnreachableError as error:
                    self._failure_counts[worker.uid] += 1
                    self.last_errors[worker.uid] = str(error)

    async def _fetch_batch(
        self, worker: Endpoint, partition_file: PartitionFile, locations: Sequence[MapOutputLocation]
    ) -> None:
        """Download the segments at `locations` from `worker` to `partition_file` in one request."""
        request = SegmentsRequest(partition_file.partition, tuple(location.attempt for location in locations))
        header_struct = create_header_struct(len(locations))
        async with self._rpc_client.stream(
            worker, SEGMENTS_PATH, request, read_timeout_seconds=READ_TIMEOUT_SECONDS
        ) as body:
            sizes = header_struct.unpack(await body.readexactly(header_struct.size))
            offset = end = partition_file.reserved_bytes
            segments = {}
            for location, size in zip(locations, sizes, strict=True):
                if size != MISSING_SEGMENT_SIZE:
                    segments[location.index] = FetchedSegment(location, end, end + size)
                    end += size
            partition_file.reserved_bytes = end
            try:
                async for block_bytes in _receive_blocks(body, partition_file.path, offset, end):
                    offset += block_bytes
                    partition_file.received_bytes += block_bytes
            finally:
                # The segments that arrived before a failure are not fetched again.
                partition_file.segments |= {
                    index: segment for index, segment in segments.items() if segment.end <= offset
                }


async def _receive_blocks(body: StreamReader, path: Path, offset: int, end: int) -> AsyncIterator[int]:
    """Write `body` to `path` from `offset` to `end`, and yield the size of each written block."""
    chunks: list[bytes] = []
    block_bytes = 0
    async for chunk, _ in body.iter_chunks():
        chunks.append(chunk)
        block_bytes += len(chunk)
        if offset + block_bytes > end:
            raise UnreachableError("the response is longer than its header declares")
        if block_bytes >= BLOCK_BYTES or offset + block_bytes == end:
            await asyncio.to_thread(_write_chunks, path, offset, chunks)
            yield block_bytes
            offset, chunks, block_bytes = offset + block_bytes, [], 0
    if offset != end:
        raise UnreachableError("the response is truncated")


def _write_chunks(path: Path, offset: int, chunks: list[bytes]) -> None:
    # Each call opens the file, because this thread may outlive a cancelled request and its descriptors.
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(chunks)
