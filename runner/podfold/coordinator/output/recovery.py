"""Acquisition of the lease on an output directory, and recovery of a previous run in that directory."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from podfold.common.errors import JobError
from podfold.coordinator.errors import FencedError
from podfold.coordinator.output.cleanup import OutputCleaner
from podfold.coordinator.output.committer import OutputCommitter, find_lost_tasks, publish_output
from podfold.coordinator.output.directory import OutputDirectory, is_in_directory
from podfold.coordinator.output.journal import Journal, JournalWriter
from podfold.coordinator.output.lease import LeaseId, OutputLease, check_lease_available
from podfold.coordinator.output.snapshot import DirectorySnapshot, check_directory_empty, take_snapshot
from podfold.schema.files import WORK_DIRECTORY
from podfold.schema.journal import LeaseHolder
from podfold.storage.local import lock_directory


class OutputSession:
    """The objects that write under `lease`. `snapshot` must be taken after the lease file is written."""

    def __init__(self, lease: OutputLease, snapshot: DirectorySnapshot) -> None:
        run_id = lease.lease_id.run_id
        self.lease = lease
        self.snapshot = snapshot
        self.journal = snapshot.get_journal(run_id) or Journal(run_id)
        self.journal_writer = JournalWriter(lease, self.journal)
        self.committer = OutputCommitter(lease, self.journal_writer, snapshot.names)
        self.cleaner = OutputCleaner(lease, snapshot.names)


@dataclass(frozen=True)
class LeaseAcquirer:
    """Checks that `holder` may write to `directory`, and acquires the lease for it."""

    directory: OutputDirectory
    holder: LeaseHolder
    overwrite: bool
    clock: Callable[[], float]
    # Set by the operator, which also selects the run's coordinator: a new one need not wait for the lease of
    # its predecessor to expire.
    assigned_run_id: str | None

    def check_directory(self, snapshot: DirectorySnapshot, run_id: str, epoch: int) -> None:
        """Raise if `snapshot` shows that `run_id` at `epoch` may not use the directory. Write nothing."""
        if any(lease_id.run_id == run_id and lease_id.epoch >= epoch for lease_id in snapshot.lease_ids):
            raise FencedError
        if snapshot.lease_ids and snapshot.lease_ids[-1].run_id != self.assigned_run_id:
            check_lease_available(self.directory, snapshot.lease_ids[-1], self.holder, self.clock())
        self._check_contents(snapshot, run_id)

    def acquire_lease(
        self, snapshot: DirectorySnapshot, run_id: str, epoch: int, exit_stack: ExitStack
    ) -> OutputSession:
        """Acquire the lease once `snapshot` has passed `check_directory`. `exit_stack` owns any flock."""
        if self.holder.uses_flock:
            exit_stack.enter_context(lock_directory(self.directory.url))
        lease_id = LeaseId.create_next(snapshot.lease_ids, run_id, epoch)
        self.directory.put(lease_id.lease_file, self.holder.encode_renewal(self.clock()))
        try:
            return self._create_session(OutputLease(self.directory, lease_id, self.holder))
        except JobError, FencedError:
            self.directory.delete([lease_id.lease_file])
            raise

    def _create_session(self, lease: OutputLease) -> OutputSession:
        run_id = lease.lease_id.run_id
        while True:
            # Only a snapshot that is taken after the lease file is written is reliable.
            snapshot = take_snapshot(self.directory)
            lease.verify_listing(snapshot.lease_ids)
            self._check_contents(snapshot, run_id)
            if not snapshot.journal or snapshot.journal.run_id == run_id:
                return OutputSession(lease, snapshot)
            _recover_previous_run(lease, snapshot, snapshot.journal)

    def _check_contents(self, snapshot: DirectorySnapshot, run_id: str) -> None:
        if not (self.overwrite or snapshot.get_journal(run_id) or snapshot.get_success_manifest(run_id)):
            check_directory_empty(self.directory, snapshot)


def _recover_previous_run(lease: OutputLease, snapshot: DirectorySnapshot, journal: Journal) -> None:
    """Roll the decided commit in another run's `journal` forward if possible, and clean up that run."""
    directory, stage = lease.directory, journal.decided_final_stage
    if stage and not snapshot.get_success_manifest(journal.run_id) and not find_lost_tasks(directory, stage):
        lease.verify()
        directory.map_parallel(directory.store.abort, journal.invalidated_files)
        publish_output(lease, journal, snapshot.names)
    cleaner = OutputCleaner(lease, snapshot.names)
    cleaner.clean_up_run(journal)
    lease.verify()
    work_names = [
        name
        for name in snapshot.names
        if is_in_directory(WORK_DIRECTORY, name) and name != lease.lease_id.lease_file
    ]
    cleaner.delete_work_files(work_names, cleaned_run_id=journal.run_id)
