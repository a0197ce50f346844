"""The journal: the write-ahead log from which a new coordinator resumes a run.

Each coordinator writes numbered segments under its own lease ID, and starts by repeating the entries that it
has adopted. Later writes of an older coordinator are therefore never read.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from podfold.common.errors import RefusedError
from podfold.coordinator.output.directory import JOURNAL_DIRECTORY, OutputDirectory
from podfold.coordinator.output.lease import LeaseId, OutputLease
from podfold.formats.file_names import is_part_name
from podfold.schema.counters import Counters, sum_counters
from podfold.schema.files import WORK_DIRECTORY, FileInfo, PendingFile
from podfold.schema.journal import (
    JOURNAL_VERSION,
    CommitDecided,
    Dependency,
    JournalEntry,
    JournalSegment,
    RunFailed,
    RunInputs,
    RunStarted,
    StageCommitted,
    StagePlan,
    StagePlanned,
    StageSummary,
    TaskAccepted,
    TaskInvalidated,
)
from podfold.schema.tasks import TaskSuccess
from podfold.storage.urls import get_relative_path


@dataclass
class JournaledStage:
    """The state of one stage according to the journal."""

    plan: StagePlan
    accepted_results: dict[int, TaskSuccess] = field(default_factory=dict)  # By task index.
    summary: StageSummary | None = None  # Set while the commit is decided.
    files: tuple[FileInfo, ...] | None = None  # Set once an intermediate stage is committed.

    @property
    def pending_files(self) -> dict[str, PendingFile]:
        """The accepted results' files in task order, by their paths relative to the stage's destination."""
        if not (destination := self.plan.destination):
            return {}
        return {
            get_relative_path(destination.directory, file.url): file
            for _, result in sorted(self.accepted_results.items())
            for file in result.files
        }


class Journal:
    """The entries of the run `run_id`, and the state that results from applying them."""

    def __init__(self, run_id: str, entries: Iterable[JournalEntry] = ()) -> None:
        self.run_id = run_id
        self.entries: list[JournalEntry] = []
        self.run_inputs: RunInputs | None = None
        self.stages: list[JournaledStage] = []
        self.dependencies: dict[Dependency, None] = {}
        self.invalidated_files: list[PendingFile] = []
        # Output files may have been replaced, even if the commit decision was invalidated later.
        self.has_commit_started = False
        self.failure_message: str | None = None
        self._decided_names: set[str] = set()
        for entry in entries:
            self.add_entry(entry)

    def add_entry(self, entry: JournalEntry) -> None:
        """Append `entry` in memory and apply it. `JournalWriter` makes it durable."""
        self.entries.append(entry)
        match entry:
            case RunStarted(run_inputs):
                self.run_inputs = run_inputs
            case StagePlanned(plan):
                self.stages.append(JournaledStage(plan))
            case TaskAccepted(index, result, dependencies):
                self.stages[-1].accepted_results[index] = result
                self.dependencies |= dict.fromkeys(dependencies)
                if result.extra_files:
                    # Replacing only the part file invalidates a result and accepts its other files again.
                    self.invalidated_files = [
                        file for file in self.invalidated_files if file not in result.extra_files
                    ]
            case TaskInvalidated(index):
                self.stages[-1].summary = None
                self.invalidated_files += self.stages[-1].accepted_results.pop(index).files
            case CommitDecided(summary):
                self.stages[-1].summary = summary
                if self.stages[-1].plan.final:
                    self.has_commit_started = True
                    self._decided_names.update(self.stages[-1].pending_files)
            case StageCommitted(files):
                self.stages[-1].files = files
            case RunFailed(message):
                self.failure_message = message

    @property
    def decided_final_stage(self) -> JournaledStage | None:
        """The final stage, while its commit is decided and can only roll forward."""
        return next((stage for stage in self.stages[-1:] if stage.plan.final and stage.summary), None)

    @property
    def summaries(self) -> list[StageSummary]:
        """The summaries of the stages whose commits are decided."""
        return [stage.summary for stage in self.stages if stage.summary]

    @property
    def counters(self) -> Counters:
        """The sum of the counters in `summaries`."""
        return sum_counters(summary.counters for summary in self.summaries)

    def is_partial_output(self, name: str) -> bool:
        """Return whether an interrupted commit of this run may have written or left the file `name`."""
        return self.has_commit_started and (is_part_name(name) or name in self._decided_names)


class JournalWriter:
    """Writes the entries of `journal` to the directory of `lease`.

    An entry may take effect only after `flush`, which verifies the lease *after* the write. A successor
    writes its lease file before it reads the journal, so it cannot miss such an entry.
    """

    def __init__(self, lease: OutputLease, journal: Journal) -> None:
        self.journal = journal
        self._lease = lease
        self._segment_count = 0
        self._written_entry_count = 0
        self._aborted_file_count = 0

    @property
    def has_unwritten_entries(self) -> bool:
        return self._written_entry_count < len(self.journal.entries)

    def write_segment(self) -> None:
        """Write the new entries, if any, as one segment, without verifying the lease."""
        if entries := self.journal.entries[self._written_entry_count :]:
            segment = JournalSegment(JOURNAL_VERSION, msgspec.Raw(msgspec.json.encode(entries)))
            name = _get_segment_name(self._lease.lease_id, self._segment_count)
            self._lease.put_owned_file(name, msgspec.json.encode(segment))
            self._segment_count += 1
            self._written_entry_count += len(entries)

    def flush(self) -> None:
        """Write the new entries, verify the lease, and abort the files that the entries invalidate."""
        self.write_segment()
        self._lease.verify()
        # An older coordinator that stalled during its commit could otherwise still complete these files.
        directory, files = self._lease.directory, self.journal.invalidated_files
        directory.map_parallel(directory.store.abort, files[self._aborted_file_count :])
        self._aborted_file_count = len(files)


def get_segment_directory(lease_id: LeaseId) -> str:
    return f"{JOURNAL_DIRECTORY}/{lease_id.name}"


def _get_segment_name(lease_id: LeaseId, index: int) -> str:
    return f"{get_segment_directory(lease_id)}/{index:06}.json"


def read_journal(
    directory: OutputDirectory, names: Iterable[str], lease_ids: Sequence[LeaseId]
) -> Journal | None:
    """Read the journal of the highest of the sorted `lease_ids` that has segments among `names`.

    Return None if there is none, or if it is being deleted concurrently.
    """
    existing_names = set(names)
    for lease_id in reversed(lease_ids):
        segment_names: list[str] = []
        while (name := _get_segment_name(lease_id, len(segment_names))) in existing_names:
            segment_names.append(name)
        if segment_names:
            segments = [
                data for data in directory.map_parallel(directory.get, segment_names) if data is not None
            ]
            if len(segments) < len(segment_names):
                return None
            entries = (entry for data in segments for entry in _decode_segment(directory, data))
            return Journal(lease_id.run_id, entries)
    return None


def _decode_segment(directory: OutputDirectory, data: bytes) -> list[JournalEntry]:
    try:
        segment = msgspec.json.decode(data, type=JournalSegment)
        if segment.version == JOURNAL_VERSION:
            return msgspec.json.decode(segment.entries, type=list[JournalEntry])
        reason = (
            f"has format {segment.version}, but this version of podfold reads only format {JOURNAL_VERSION}"
        )
    except msgspec.DecodeError:
        reason = "is corrupt"
    raise RefusedError(
        f"The journal of an interrupted run in {directory.url} {reason}. "
        f"To start a new run, delete {directory.get_url(WORK_DIRECTORY)}."
    )
