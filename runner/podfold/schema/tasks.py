"""Stages, tasks and task results."""

from typing import Literal

from podfold.schema.counters import Counters
from podfold.schema.files import InputSplit, PendingFile
from podfold.schema.message import Message
from podfold.schema.spec import Compression, OutputFormatName


class OutputTarget(Message, rename={"directory": "folder", "staging_directory": "staging"}):
    """The directories and the format of a stage's part files."""

    directory: str
    staging_directory: str
    format: OutputFormatName | Literal["pairs"]
    compression: Compression | None = None


class Stage(Message):
    """The configuration that all tasks of one pass over the data share."""

    number: int  # Increases through the job. Workers delete the files of all other stages.
    program: bytes  # From `serialize_steps`: map-only steps, and at most one step with a shuffle.
    partition_count: int  # 0: there is no shuffle, and the map tasks write the part files.
    output_target: OutputTarget | None  # None: one map task samples keys, and returns `bounds`.
    bounds: tuple[bytes, ...] = ()  # The partition boundaries for `total_order`.
    cache_input: bool = False  # Later stages may read the same splits, so cache remote ones on disk.


class MapTask(Message, tag="map"):
    attempt: str  # Unique within the run, and valid as a file name.
    index: int
    split: InputSplit
    writer_state: bytes = b""  # For a part that is written again: the output format's initial state.


class ReduceTask(Message, tag="reduce"):
    attempt: str
    index: int
    writer_state: bytes = b""


type Task = MapTask | ReduceTask


class HotKey(Message, rename={"record_count": "records"}):
    key: str  # The truncated repr of the key.
    record_count: int


class ProfileEntry(Message):
    function: str
    file: str
    line: int
    seconds: float


class TaskSuccess(Message, tag="done", rename={"writer_state": "schema"}):
    counters: Counters
    # A map task: the checksum of its output. A reduce task: the digest of the map outputs that it read.
    checksum: int = 0
    file: PendingFile | None = None
    bounds: tuple[bytes, ...] = ()
    bad_records: tuple[str, ...] = ()  # Descriptions of the first few skipped records.
    input_records: int = 0
    input_bytes: int = 0
    hottest_keys: tuple[HotKey, ...] = ()
    profile: tuple[ProfileEntry, ...] = ()
    # Opaque to all but the output format. `file` is None if the part must be written again with this state.
    writer_state: bytes = b""
    extra_files: tuple[PendingFile, ...] = ()  # Committed together with `file`, the task's part file.

    @property
    def files(self) -> tuple[PendingFile, ...]:
        """All pending files of the task."""
        return (self.file, *self.extra_files) if self.file else self.extra_files


class TaskFailure(Message, tag="failed"):
    message: str
    is_retryable: bool  # False: every attempt would fail in the same way.
    is_transient: bool = False  # The cause may be temporary, so the retry is delayed.


class FetchFailed(Message, tag="fetch-failed"):
    """A reduce task could not fetch its input. This does not count toward spec.maxAttempts."""

    message: str
    map_attempts: tuple[str, ...]  # The map attempts whose output is unreachable, missing or corrupt.


type TaskResult = TaskSuccess | TaskFailure | FetchFailed
