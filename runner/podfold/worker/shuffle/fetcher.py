"""The shuffle fetcher, which tracks a stage's map output locations and assembles each reduce task's input."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from podfold.common.backoff import Backoff
from podfold.schema.message import Message
from podfold.schema.tasks import FetchFailed
from podfold.schema.worker_protocol import MapOutputLocation, compute_map_output_digest
from podfold.worker.scratch import ScratchDirectory
from podfold.worker.shuffle.client import PartitionFile, ShuffleClient
from podfold.worker.shuffle.server import FileRange, MapOutputStore

# A failed fetch is retried for this long after the failure, which is cheaper than rerunning map tasks.
FETCH_RETRY_TIMEOUT_SECONDS = 2
FETCH_RETRY_BACKOFF = Backoff(initial_seconds=0.25, max_seconds=0.25)

# A retry that received data restarts the timeout. This limit ends a transfer that is always interrupted.
MAX_INTERRUPTED_FETCHES = 10


class ReduceInput(Message):
    segments: tuple[tuple[str, str, int, int], ...] = ()  # Map attempt, path, start and end, by map index.
    digest: int = 0  # From `compute_map_output_digest`.


class ShuffleFetcher:
    """Fetches and prefetches the partitions of one stage to `scratch`.

    The map outputs of this worker, `local_uid`, are read directly from `output_store`.
    """

    def __init__(
        self, local_uid: str, scratch: ScratchDirectory, output_store: MapOutputStore, client: ShuffleClient
    ) -> None:
        self._local_uid = local_uid
        self._scratch = scratch
        self._output_store = output_store
        self._client = client
        self._location_log: list[MapOutputLocation] = []
        self._locations_added = asyncio.Event()
        self._latest_locations: dict[int, MapOutputLocation] = {}  # The last log entry for each map index.
        self._partition_files: dict[int, PartitionFile] = {}
        self._prefetch_tasks: dict[int, asyncio.Task[None]] = {}
        self._released_partitions: set[int] = set()

    @property
    def location_count(self) -> int:
        return len(self._location_log)

    def add_locations(self, offset: int, locations: Sequence[MapOutputLocation]) -> None:
        """Extend the location log with `locations`, which start at its index `offset`.

        Entries that are already in the log are skipped, and `locations` is ignored if it would leave a gap.
        """
        if offset <= self.location_count and (new_locations := locations[self.location_count - offset :]):
            self._location_log += new_locations
            self._latest_locations |= {location.index: location for location in new_locations}
            self._locations_added.set()
            self._locations_added.clear()

    def clear_locations(self) -> None:
        """Clear the location log for a new coordinator, which has its own.

        Fetched segments are retained: their checksums determine whether they are still valid.
        """
        self.set_prefetch_partitions(())
        self._location_log, self._latest_locations = [], {}

    def set_prefetch_partitions(self, partitions: Iterable[int]) -> None:
        """Prefetch those of `partitions` that are not yet released, and cancel all other prefetches."""
        requested_partitions = set(partitions) - self._released_partitions
        for partition in self._prefetch_tasks.keys() - requested_partitions:
            self._prefetch_tasks.pop(partition).cancel()
        for partition in sorted(requested_partitions - self._prefetch_tasks.keys()):
            self._prefetch_tasks[partition] = asyncio.create_task(self._prefetch_partition(partition))

    async def fetch_partition(self, partition: int) -> ReduceInput | FetchFailed:
        """Fetch the missing segments of `partition`, with retries, and return the reduce task's input."""
        partition_file = self._get_partition_file(partition)
        deadline = None
        interrupted_count = retry_index = 0
        while True:
            previous_bytes, previous_count = partition_file.received_bytes, len(partition_file.segments)
            await self._fetch_missing_segments(partition_file, list(self._latest_locations.values()))
            locations = sorted(self._latest_locations.values(), key=lambda location: location.index)
            segments = [self._find_local_segment(partition_file, location) for location in locations]
            missing_locations = [
                location for location, segment in zip(locations, segments, strict=True) if segment is None
            ]
            if not missing_locations:
                return ReduceInput(
                    segments=tuple(
                        (attempt_id, *file_range) for attempt_id, file_range in filter(None, segments)
                    ),
                    digest=compute_map_output_digest(
                        (location.index, location.checksum) for location in locations
                    ),
                )
            has_received_data = partition_file.received_bytes > previous_bytes
            has_new_segments = len(partition_file.segments) > previous_count
            interrupted_count = 0 if has_new_segments else interrupted_count + has_received_data
            if deadline is None or has_received_data:
                deadline = time.monotonic() + FETCH_RETRY_TIMEOUT_SECONDS
            if time.monotonic() > deadline or interrupted_count >= MAX_INTERRUPTED_FETCHES:
                return self._build_fetch_failure(missing_locations)
            await asyncio.sleep(FETCH_RETRY_BACKOFF.get_delay(retry_index))
            retry_index += 1

    def invalidate_segments(self, partition: int, map_attempts: Sequence[str]) -> None:
        """Discard the corrupt segments of `partition` from `map_attempts`, so that they are fetched again."""
        if partition_file := self._partition_files.get(partition):
            for index, segment in list(partition_file.segments.items()):
                if segment.location.attempt in map_attempts:
                    del partition_file.segments[index]

    def release_partition(self, partition: int) -> None:
        """Delete the fetched data of `partition`, whose reduce task has succeeded, and end its prefetch."""
        self._released_partitions.add(partition)
        self.set_prefetch_partitions(self._prefetch_tasks.keys())
        if partition_file := self._partition_files.pop(partition, None):
            self._scratch.delete_in_background(partition_file.path)

    def close(self) -> None:
        self.set_prefetch_partitions(())
        for partition in list(self._partition_files):
            self.release_partition(partition)

    def _get_partition_file(self, partition: int) -> PartitionFile:
        """Return the file of `partition`, and create it on first use."""
        if partition not in self._partition_files:
            path = self._scratch.create_temporary_path()
            path.touch()
            self._partition_files[partition] = PartitionFile(partition, path)
        return self._partition_files[partition]

    async def _prefetch_partition(self, partition: int) -> None:
        """Fetch the segment of `partition` for each entry of the location log, until cancelled."""
        offset = 0
        # The reduce task encounters the same error, and reports it.
        with suppress(OSError):
            while True:
                while offset == self.location_count:
                    await self._locations_added.wait()
                new_locations, offset = self._location_log[offset:], self.location_count
                await self._fetch_missing_segments(self._get_partition_file(partition), new_locations)

    async def _fetch_missing_segments(
        self, partition_file: PartitionFile, locations: Iterable[MapOutputLocation]
    ) -> None:
        needs_fetch = partial(self._needs_fetch, partition_file)
        async with partition_file.lock:
            await self._client.fetch_segments(
                partition_file, list(filter(needs_fetch, locations)), needs_fetch
            )

    def _needs_fetch(self, partition_file: PartitionFile, location: MapOutputLocation) -> bool:
        return (
            self._latest_locations.get(location.index) is location
            and location.worker.uid != self._local_uid
            and self._find_local_segment(partition_file, location) is None
        )

    def _find_local_segment(
        self, partition_file: PartitionFile, location: MapOutputLocation
    ) -> tuple[str, FileRange] | None:
        """Return the map attempt and the range on the local disk of the segment at `location`, if any."""
        segment = partition_file.segments.get(location.index)
        # A segment from a superseded attempt remains valid if both attempts produced the same records.
        if segment and segment.location.checksum == location.checksum:
            return segment.location.attempt, FileRange(str(partition_file.path), segment.start, segment.end)
        file_range = self._output_store.locate_segment(location.attempt, partition_file.partition)
        return (location.attempt, file_range) if file_range else None

    def _build_fetch_failure(self, missing_locations: Sequence[MapOutputLocation]) -> FetchFailed:
        first_location = missing_locations[0]
        reason = self._client.last_errors.get(first_location.worker.uid, "the worker no longer has it")
        return FetchFailed(
            f"Could not fetch the output of {first_location.attempt} from {first_location.worker.name}: "
            f"{reason}.",
            map_attempts=tuple(location.attempt for location in missing_locations),
        )
