"""The stored format of the journal and of the lease files."""

import os
import socket
from typing import Literal, NamedTuple, Self

import msgspec

from podfold.common.limits import MAX_TRACKED_FILES
from podfold.schema.counters import Counters
from podfold.schema.files import FileInfo, InputSplit
from podfold.schema.message import Message
from podfold.schema.tasks import HotKey, OutputTarget, ProfileEntry, Stage, TaskSuccess

type DependencyKind = Literal["variable", "environment", "file", "limit"]


class Dependency(NamedTuple):
    """An environment variable or a file that the code of a local run has read."""

    kind: DependencyKind
    name: str
    digest: str  # Of the value or of the file's status, when it was read.

    def describe_change(self) -> str:
        """Return a clause that explains why a change of this dependency prevents a resume."""
        match self.kind:
            case "variable":
                return f"the variable {self.name} has changed"
            case "environment":
                return "the environment, which the job reads in full or passes to a command, has changed"
            case "file":
                return f"{self.name} has changed"
            case "limit":
                return f"the job's code opens more than {MAX_TRACKED_FILES:,} files, which are not compared"


# `sample` computes the key ranges of the next stage. `export` writes a generator's last step as the output.
type StagePurpose = Literal["step", "sample", "export"]


class RunInputs(Message):
    """The code and the input files, which must not change during a run."""

    fingerprint: str  # Of the spec, the bundle and the inputs.
    bundle: bytes
    inputs: tuple[FileInfo, ...]
    status_digest: str = ""  # In a local run: of the inode and change time of each local input file.


class InputFingerprint(Message):
    """A path that a step reads, and the fingerprint of the files that it matched."""

    path: str
    fingerprint: str
    status_digest: str = ""  # As in `RunInputs`.


class StagePlan(
    Message,
    kw_only=True,
    rename={
        "step_count": "steps",
        "cache_input": "keep_input",
        "has_combiner": "combines",
        "input_fingerprints": "listings",
    },
):
    """The tasks and the destination of one stage."""

    number: int  # Unique within the run, so that workers' files of different plans cannot be confused.
    purpose: StagePurpose = "step"
    step: int  # The last of the job's steps that the stage runs, from 1.
    step_count: int | None = None  # None in a generator job.
    splits: tuple[InputSplit, ...]
    partitions: int
    destination: OutputTarget | None
    final: bool = False  # Its part files are the job's output.
    bounds: tuple[bytes, ...] = ()
    cache_input: bool = False
    has_combiner: bool = False
    input_fingerprints: tuple[InputFingerprint, ...] = ()

    @property
    def reduce_count(self) -> int:
        """The number of reduce tasks. A sampling stage has none."""
        return self.partitions if self.destination else 0

    @property
    def output_task_count(self) -> int:
        """The number of tasks that produce the stage's output: the reduce tasks, or else the map tasks."""
        return self.reduce_count or len(self.splits)

    @property
    def input_bytes(self) -> int:
        return sum(split.size for split in self.splits)

    def build_stage(self, program: bytes) -> Stage:
        return Stage(self.number, program, self.partitions, self.destination, self.bounds, self.cache_input)


class StageSummary(Message):
    """The merged results of one consistent set of a stage's attempts."""

    counters: Counters
    bad_records: tuple[str, ...] = ()
    bounds: tuple[bytes, ...] = ()
    hottest_keys: tuple[HotKey, ...] = ()
    profile: tuple[ProfileEntry, ...] = ()


class LeaseHolder(Message, rename={"uses_flock": "locks", "renew_time": "renewed"}):
    """The contents of a lease file and of its renewal file."""

    job_name: str
    host: str
    pid: int
    uses_flock: bool  # The process holds the directory's file lock until it exits.
    renew_time: float = 0

    @classmethod
    def create_for_current_process(cls, job_name: str, *, uses_flock: bool) -> Self:
        return cls(job_name, socket.gethostname(), os.getpid(), uses_flock)

    def encode_renewal(self, now: float) -> bytes:
        """Return the file contents for a lease that is acquired or renewed at `now`."""
        return msgspec.json.encode(msgspec.structs.replace(self, renew_time=now))


JOURNAL_VERSION = 1


class RunStarted(Message, tag="begun", rename={"run_inputs": "origin"}):
    run_inputs: RunInputs


class StagePlanned(Message, tag="planned"):
    """Starts the next stage. The entries that follow refer to that stage."""

    plan: StagePlan


class TaskAccepted(Message, tag="winner", rename={"result": "done"}):
    """Selects `result` for the output task `index`."""

    index: int
    result: TaskSuccess
    # What the code of a local run has read so far, and no earlier entry lists.
    dependencies: tuple[Dependency, ...] = ()


class TaskInvalidated(Message, tag="revocation"):
    """Invalidates the accepted result of the task `index`, and any commit decision."""

    index: int


class CommitDecided(Message, tag="decided"):
    """The commit point: from now on, the files of the accepted results may be completed."""

    summary: StageSummary


class StageCommitted(Message, tag="finished"):
    """The `files` of an intermediate stage are complete."""

    files: tuple[FileInfo, ...]


class RunFailed(Message, tag="failure"):
    """The run has failed permanently, and its files may be deleted."""

    message: str


type JournalEntry = (
    RunStarted | StagePlanned | TaskAccepted | TaskInvalidated | CommitDecided | StageCommitted | RunFailed
)


class JournalSegment(Message):
    """One file of the journal. `entries` is decoded only after `version` has been checked."""

    version: int
    entries: msgspec.Raw
