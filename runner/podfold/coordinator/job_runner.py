"""Runs a job from lease acquisition to clean-up, in one blocking call. The scheduler has its own thread."""

import uuid
from contextlib import ExitStack, suppress
from typing import Literal

from msgspec.structs import replace

from podfold.common.errors import JobError, RetryableError
from podfold.common.redaction import sanitize_message
from podfold.coordinator.errors import FencedError, LeaseConflictError, StoppedError
from podfold.coordinator.history import HistoryWriter
from podfold.coordinator.output.lease import OutputLease
from podfold.coordinator.output.recovery import LeaseAcquirer, OutputSession
from podfold.coordinator.output.snapshot import DirectorySnapshot, take_snapshot
from podfold.coordinator.planning.planner import Planner
from podfold.coordinator.stage_runner import SchedulerBackend, StageRunner
from podfold.coordinator.status import build_report
from podfold.schema.journal import RunFailed, RunStarted
from podfold.schema.operator_protocol import JobStatusReport

# Listing the input and loading the code can take minutes. An older snapshot may miss another job's lease.
MAX_SNAPSHOT_AGE_SECONDS = 1


class JobRunner:
    """One coordinator's part of a run. `epoch` is None in a local run, which derives it from the leases."""

    def __init__(
        self,
        acquirer: LeaseAcquirer,
        epoch: int | None,
        planner: Planner,
        backend: SchedulerBackend,
        history: HistoryWriter,
    ) -> None:
        self.lease: OutputLease | None = None  # Set while the caller must renew it.
        self._acquirer = acquirer
        self._directory = acquirer.directory
        self._clock = acquirer.clock
        self._start_time = acquirer.clock()
        self._assigned_epoch = epoch or 1
        self._planner = planner
        self._backend = backend
        self._history = history

    def run(self) -> JobStatusReport:
        """Run the job and return its final report. Raise FencedError if a newer coordinator owns the run."""
        with ExitStack() as exit_stack:
            try:
                snapshot = self._take_initial_snapshot()
                run_id, epoch = self._select_run(snapshot)
                manifest = snapshot.get_success_manifest(run_id)
                if manifest and snapshot.lease_ids and snapshot.lease_ids[-1].run_id != run_id:
                    # A later job already holds the lease, and completes the clean-up.
                    return JobStatusReport(0, "succeeded", counters=manifest.counters)
                session = self._open_session(snapshot, run_id, epoch, exit_stack)
            except StoppedError as error:
                return JobStatusReport(0, error.state, str(error))
            except JobError as error:
                is_failure = self._assigned_epoch > 1 or isinstance(error, RetryableError)
                return JobStatusReport(0, "failed" if is_failure else "refused", str(error))
            self.lease = session.lease
            try:
                return self._run_with_lease(session)
            finally:
                self.lease = None

    def _take_initial_snapshot(self) -> DirectorySnapshot:
        """Return a snapshot of the output directory. In the first epoch, list the input concurrently."""
        if self._assigned_epoch > 1:
            return take_snapshot(self._directory)
        snapshots: list[DirectorySnapshot] = []
        self._directory.run_parallel(
            self._planner.input_resolver.get_run_inputs,
            lambda: snapshots.append(take_snapshot(self._directory)),
        )
        return snapshots[0]

    def _select_run(self, snapshot: DirectorySnapshot) -> tuple[str, int]:
        """Return the run ID and the epoch. Without an assigned ID, an unchanged job resumes its last run."""
        if run_id := self._acquirer.assigned_run_id:
            return run_id, self._assigned_epoch
        journal = snapshot.journal
        if journal and journal.run_inputs and journal.failure_message is None:
            plans = (stage.plan for stage in journal.stages)
            if change := self._planner.input_resolver.describe_change(
                journal.run_inputs, plans, journal.dependencies
            ):
                self._backend.set_resume_message(f"Not resuming: since the interrupted run, {change}.")
            else:
                self._backend.set_resume_message(
                    f"Resuming the interrupted run in {self._directory.url}: its completed tasks are reused."
                )
                return journal.run_id, 1 + max(
                    lease_id.epoch for lease_id in snapshot.lease_ids if lease_id.run_id == journal.run_id
                )
        return str(uuid.uuid4()), 1

    def _open_session(
        self, snapshot: DirectorySnapshot, run_id: str, epoch: int, exit_stack: ExitStack
    ) -> OutputSession:
        """Acquire the lease. A new run plans its first stage before that, so a refusal writes nothing."""
        self._acquirer.check_directory(snapshot, run_id, epoch)
        has_lease = any(lease_id.run_id == run_id for lease_id in snapshot.lease_ids)
        if not (has_lease or snapshot.get_success_manifest(run_id)):
            self._planner.start_run(self._planner.input_resolver.get_run_inputs(), epoch)
            self._planner.plan_next_stage([])
        if self._clock() - self._start_time > MAX_SNAPSHOT_AGE_SECONDS:
            snapshot = take_snapshot(self._directory)
            self._acquirer.check_directory(snapshot, run_id, epoch)
        return self._acquirer.acquire_lease(snapshot, run_id, epoch, exit_stack)

    def _run_with_lease(self, session: OutputSession) -> JobStatusReport:
        journal = session.journal
        stage_runner = StageRunner(
            session, self._backend, self._history, self._clock, self._planner.read_new_dependencies
        )
        manifest = session.snapshot.get_success_manifest(journal.run_id)
        try:
            if not manifest:
                self._run_stages(session, stage_runner)
        except LeaseConflictError as error:
            return build_report(journal, "failed", str(error))
        except StoppedError as error:
            return self._stop_job(session, stage_runner, error.state, str(error))
        except JobError as error:
            return self._stop_job(session, stage_runner, "failed", str(error))
        # The output is committed even if the clean-up fails. The next run in the directory completes it.
        with suppress(JobError):
            if stage_runner.stages_with_orphan_uploads:
                self._backend.release_workers()
                session.cleaner.abort_uploads(stage_runner.stages_with_orphan_uploads.values())
            session.cleaner.release_lease()
        report = build_report(journal, "succeeded")
        report = replace(report, speculative_attempts=self._history.count_speculative_attempts())
        return replace(report, counters=manifest.counters) if manifest else report

    def _run_stages(self, session: OutputSession, stage_runner: StageRunner) -> None:
        """Run every stage up to the final one, reusing the work that the journal records."""
        journal, epoch = session.journal, session.lease.lease_id.epoch
        self._history.initialize_logs(
            self._directory, session.snapshot.names, journal.run_id, is_resumed=bool(journal.entries)
        )
        if journal.failure_message is not None:
            raise JobError(journal.failure_message)
        if journal.decided_final_stage and stage_runner.roll_forward():
            return
        self._backend.raise_if_stopped()
        run_inputs = journal.run_inputs or self._planner.input_resolver.get_run_inputs()
        if not journal.run_inputs:
            journal.add_entry(RunStarted(run_inputs))
        if self._planner.run_inputs is None:
            self._planner.start_run(run_inputs, epoch)
        elif self._planner.run_inputs != run_inputs:
            # An older coordinator started the run while this one loaded other code, which it cannot unload.
            raise FencedError
        self._backend.start_scheduler(run_inputs.bundle, journal.run_id, epoch)
        index = 0
        while not (index and journal.stages[index - 1].plan.final):
            journaled_plan = journal.stages[index].plan if index < len(journal.stages) else None
            stage_runner.run_stage(
                index, self._planner.plan_next_stage(journal.stages[:index], journaled_plan)
            )
            index += 1

    def _stop_job(
        self,
        session: OutputSession,
        stage_runner: StageRunner,
        state: Literal["failed", "suspended"],
        message: str,
    ) -> JobStatusReport:
        """Write the journal and the logs of a job that ends early in `state`, and return its final report.

        A failed run is cleaned up, unless its commit is decided: the next run rolls that commit forward.
        """
        journal = session.journal
        if state == "failed":
            self._backend.release_workers()
        stage_runner.record_events(self._backend.wait_for_events(0))
        log_files = self._history.collect_logs_and_history(journal, state, self._clock(), message)
        is_aborted = state == "failed" and not journal.decided_final_stage
        try:
            if is_aborted:
                journal.add_entry(RunFailed(sanitize_message(message)))
            session.journal_writer.flush()
            self._directory.put_all(log_files)
            if is_aborted:
                session.cleaner.clean_up_run(journal)
                session.cleaner.release_lease()
        except JobError as error:
            if str(error) not in message:
                message += f"\nUpdating the output directory {self._directory.url} also failed: {error}"
        if journal.decided_final_stage:
            message += (
                "\nAll tasks had completed. The next run in this output directory commits their output."
            )
        return build_report(journal, state, message)
