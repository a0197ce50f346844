"""The context of a running task: its resources, its progress and its skipped records."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from podfold.common.errors import JobError
from podfold.common.limits import GIB, MIB
from podfold.common.redaction import redact_secrets
from podfold.formats.base import BadRecord
from podfold.job.context import task
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import Stage
from podfold.storage.registry import StoreRegistry


class ProgressTracker:
    """The progress of a task. The task updates it, and the executor's reporting thread reads it."""

    def __init__(self) -> None:
        self._fraction = 0.0
        self._progress_counter = 0
        self._probes: list[Callable[[], Hashable]] = []

    def advance(self, fraction: float = 0) -> None:
        """Record that the task made progress and completed a further `fraction` of its input."""
        self._fraction += fraction
        self._progress_counter += 1

    @contextlib.contextmanager
    def register_probe(self, probe: Callable[[], Hashable]) -> Iterator[None]:
        """Count any change of `probe()` as progress, so that a hot loop need not report it.

        Fused steps run as a chain of generators, so several probes can be active at once.
        """
        self._probes.append(probe)
        try:
            yield
        finally:
            self._probes.remove(probe)
            self.advance()

    def read(self) -> tuple[float, int]:
        """Return the completed fraction of the task, and a counter that changes with any progress."""
        state = (
            self._progress_counter,
            tuple(probe() for probe in self._probes.copy()),
            tuple(task.counters.values()),
        )
        return min(self._fraction, 1.0), hash(state) & 0xFFFF_FFFF


_MAX_REPORTED_BAD_RECORDS = 5
_MAX_DESCRIPTION_CHARS = 2000


class BadRecordTracker:
    """The records that a task has skipped.

    `max_count` is the limit of the entire job. Each task applies it, and the coordinator checks the sum.
    """

    def __init__(self, max_count: int = 0, spool_directory: Path | None = None) -> None:
        self.spool_directory = spool_directory  # For the output of a record that may still be skipped.
        self.max_count = max_count
        self.count = 0
        self.descriptions: list[str] = []

    def skip_unreadable_record(self, record: BadRecord) -> None:
        self.skip_record(lambda: f"{record.url}, {record.location}: {record.reason}", JobError)

    def skip_record(
        self, describe: Callable[[], str], error_type: type[JobError], cause: BaseException | None = None
    ) -> None:
        """Count a bad record, or raise `error_type` from `cause` if that would exceed `max_count`.

        Descriptions are expensive, so `describe` is called only for the error and for the first few records.
        """
        if self.count >= self.max_count:
            limit_message = (
                f"\nThe job has more than the {self.max_count} bad records that it may skip. "
                "Fix them, or raise --max-bad-records (spec.input.maxBadRecords)."
            )
            raise error_type(describe() + (limit_message if self.max_count else "")) from cause
        self.count += 1
        if len(self.descriptions) < _MAX_REPORTED_BAD_RECORDS:
            self.descriptions.append(redact_secrets(describe())[:_MAX_DESCRIPTION_CHARS])


# Reserved for the interpreter, its libraries, and the input and output buffers.
_FIXED_MEMORY_BYTES = 128 * MIB

# Arrow's 32-bit offsets allow 2 GiB in a column, and a larger sort would gain little.
_MAX_BUFFER_BYTES = GIB

# With this many blocks per sort buffer, about 40 runs merge in one pass.
_BLOCKS_PER_BUFFER = 128


@dataclass
class TaskResources:
    """The memory budget, scratch directory, progress and counters of one attempt."""

    scratch_directory: Path
    memory_bytes: int
    compress: bool = False
    progress: ProgressTracker = field(default_factory=ProgressTracker)
    counters: Counter[str] = field(default_factory=Counter, init=False)
    _run_file_ids: Iterator[int] = field(default_factory=itertools.count, init=False)

    @property
    def buffer_bytes(self) -> int:
        """The capacity of the sort buffer, as measured by `blocks.estimate_memory`."""
        return min(max(self.memory_bytes - _FIXED_MEMORY_BYTES, self.memory_bytes // 4), _MAX_BUFFER_BYTES)

    @property
    def block_bytes(self) -> int:
        """The target size of a block, as measured by `blocks.estimate_memory`."""
        return max(self.buffer_bytes // _BLOCKS_PER_BUFFER, 1)

    def allocate_run_path(self) -> Path:
        """Return an unused path for a run file in the scratch directory."""
        return self.scratch_directory / f"run-{next(self._run_file_ids)}"


@dataclass(kw_only=True)
class TaskEnvironment(TaskResources):
    """The resources of an attempt, with the stage, the job spec and the stores that it uses."""

    stage: Stage
    spec: JobSpec
    stores: StoreRegistry


class Segment(NamedTuple):
    """The byte range of a sorted run: one partition of a map task's output, or of a spill."""

    map_attempt: str  # The attempt that wrote the file. Empty for the task's own files.
    path: str
    start: int
    end: int


class MapOutput(NamedTuple):
    """A file with one sorted run per partition. Partition `i` spans `offsets[i]` to `offsets[i + 1]`."""

    path: str
    offsets: list[int]

    def get_segment(self, partition: int) -> Segment:
        return Segment("", self.path, self.offsets[partition], self.offsets[partition + 1])


class CorruptSegmentError(Exception):
    """A segment that `map_attempt` wrote is missing or corrupt, so its map task must run again."""

    def __init__(self, map_attempt: str) -> None:
        super().__init__(f"The output of {map_attempt} does not match its checksum.")
        self.map_attempt = map_attempt
