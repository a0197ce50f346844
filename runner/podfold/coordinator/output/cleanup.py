"""Removal of pending uploads, partial output and the work directory."""

from collections.abc import Collection, Sequence

from podfold.coordinator.output.directory import is_in_directory
from podfold.coordinator.output.journal import Journal, JournaledStage, get_segment_directory, read_journal
from podfold.coordinator.output.lease import OutputLease, parse_lease_ids
from podfold.formats.file_names import build_part_name
from podfold.schema.files import SUCCESS_FILE, WORK_DIRECTORY
from podfold.schema.journal import StagePlan
from podfold.storage.urls import join_url


class OutputCleaner:
    """Cleans up the directory of `lease`. `previous_names` lists it when `lease` was acquired."""

    def __init__(self, lease: OutputLease, previous_names: Sequence[str]) -> None:
        self._lease = lease
        self._directory = lease.directory
        self._previous_names = previous_names

    def abort_uploads(self, stages: Collection[JournaledStage]) -> None:
        """Abort the pending files of `stages`, including part files that no attempt has reported."""
        if stages:
            self._lease.verify()
            self._directory.map_parallel(self._abort_stage_uploads, stages)

    def clean_up_run(self, journal: Journal) -> None:
        """Undo what the run in `journal`, which will never complete, did outside the work directory."""
        self.abort_uploads(journal.stages)
        if journal.has_commit_started:
            names = self._directory.list_names()
            self._lease.verify()
            # If the previous `_SUCCESS` still exists, the commit has not changed any file.
            if SUCCESS_FILE not in names:
                self._directory.delete(list(filter(journal.is_partial_output, names)))

    def release_lease(self) -> None:
        """Delete the work directory, including the lease file. The run's uploads must be aborted already."""
        lease_id, names = self._lease.lease_id, self._directory.list_names(WORK_DIRECTORY)
        self._lease.verify_listing(parse_lease_ids(names))
        self.delete_work_files([*names, lease_id.renewal_file], cleaned_run_id=lease_id.run_id)

    def delete_work_files(self, names: Sequence[str], cleaned_run_id: str) -> None:
        """Abort the uploads that the journals among `names` refer to, and then delete `names`.

        The caller has already aborted the uploads in the journal that it read for `cleaned_run_id`.
        """
        lease_ids = parse_lease_ids(names)
        new_names = set(names).difference(self._previous_names)
        for lease_id in lease_ids:
            # A superseded coordinator may have started tasks before it detected that it was fenced.
            has_late_segments = lease_id != self._lease.lease_id and any(
                is_in_directory(get_segment_directory(lease_id), name) for name in new_names
            )
            if (has_late_segments or lease_id.run_id != cleaned_run_id) and (
                orphan_journal := read_journal(self._directory, names, [lease_id])
            ):
                self.abort_uploads(orphan_journal.stages)
        # Lease files are deleted first, so that a partly deleted journal is never read, and in ascending
        # order, so that a superseded lease never becomes the highest.
        self._directory.delete(dict.fromkeys([*(lease_id.lease_file for lease_id in lease_ids), *names]))

    def _abort_stage_uploads(self, stage: JournaledStage) -> None:
        if destination := stage.plan.destination:
            extra_urls = [
                file.url for result in stage.accepted_results.values() for file in result.extra_files
            ]
            self._directory.store.abort_all(
                [*list_part_urls(stage.plan), *extra_urls], destination.staging_directory
            )


def list_part_urls(plan: StagePlan) -> list[str]:
    """Return the URL of the part file of each output task of `plan`."""
    if not (destination := plan.destination):
        return []
    return [
        join_url(destination.directory, build_part_name(index, destination.format, destination.compression))
        for index in range(plan.output_task_count)
    ]
