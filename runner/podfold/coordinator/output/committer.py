"""The commit protocol: journal the decision, then complete the pending files, and write `_SUCCESS` last."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from podfold.common.errors import JobError
from podfold.coordinator.errors import LeaseConflictError
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.journal import Journal, JournaledStage, JournalWriter
from podfold.coordinator.output.lease import OutputLease
from podfold.formats.file_names import is_part_name
from podfold.schema.files import SUCCESS_FILE, FileInfo
from podfold.schema.history import OutputFile, SuccessManifest
from podfold.schema.journal import CommitDecided, StageCommitted, StageSummary, TaskInvalidated

# Returns the contents of the log files by name.
type LogCollector = Callable[[], Mapping[str, bytes]]


class OutputCommitter:
    """Commits the stages of one run. `previous_names` lists the directory when `lease` was acquired."""

    def __init__(
        self, lease: OutputLease, journal_writer: JournalWriter, previous_names: Sequence[str]
    ) -> None:
        self._lease = lease
        self._journal_writer = journal_writer
        self._journal = journal_writer.journal
        self._previous_names = previous_names

    def commit_stage(self, summary: StageSummary, collect_final_logs: LogCollector) -> list[int]:
        """Commit the journal's last stage with `summary`, and return an empty list. This is idempotent.

        If the store has lost pending files, invalidate their tasks and return the tasks' indexes instead.
        """
        stage = self._journal.stages[-1]
        if lost_indexes := self._invalidate_lost_tasks():
            return lost_indexes
        if stage.summary is None:
            self._journal.add_entry(CommitDecided(summary))
        self._journal_writer.flush()
        try:
            if stage.plan.final:
                publish_output(self._lease, self._journal, self._previous_names, collect_final_logs)
            else:
                self._journal.add_entry(StageCommitted(_complete_files(self._lease.directory, stage)))
        except LeaseConflictError:
            raise
        except JobError:
            if lost_indexes := self._invalidate_lost_tasks():
                return lost_indexes
            raise
        return []

    def _invalidate_lost_tasks(self) -> list[int]:
        lost_indexes = find_lost_tasks(self._lease.directory, self._journal.stages[-1])
        for index in lost_indexes:
            self._journal.add_entry(TaskInvalidated(index))
        return lost_indexes


def find_lost_tasks(directory: OutputDirectory, stage: JournaledStage) -> list[int]:
    """Return the indexes of the accepted tasks of `stage` with a file that the store no longer has."""
    task_indexes = {
        file: index for index, result in sorted(stage.accepted_results.items()) for file in result.files
    }
    availability = directory.map_parallel(directory.store.can_complete, task_indexes.keys())
    return sorted(
        {
            index
            for index, is_available in zip(task_indexes.values(), availability, strict=True)
            if not is_available
        }
    )


def publish_output(
    lease: OutputLease,
    journal: Journal,
    previous_names: Sequence[str],
    collect_final_logs: LogCollector = dict,
) -> None:
    """Roll the decided final commit of `journal` forward, replacing the result among `previous_names`.

    The caller must have just verified `lease`. This is idempotent.
    """
    directory, stage = lease.directory, journal.stages[-1]
    if SUCCESS_FILE in previous_names:
        directory.delete([SUCCESS_FILE])
        lease.verify()
    _complete_files(directory, stage)
    files = stage.pending_files
    if stale_names := [name for name in previous_names if is_part_name(name) and name not in files]:
        lease.verify()
        directory.delete(stale_names)
    directory.run_parallel(lease.verify, partial(directory.put_all, collect_final_logs()))
    output_files = tuple(
        OutputFile(name=name, size=file.size, checksum=file.checksum) for name, file in files.items()
    )
    manifest = SuccessManifest(run=journal.run_id, files=output_files, counters=journal.counters)
    directory.put(SUCCESS_FILE, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def _complete_files(directory: OutputDirectory, stage: JournaledStage) -> tuple[FileInfo, ...]:
    return tuple(directory.map_parallel(directory.store.complete, stage.pending_files.values()))
