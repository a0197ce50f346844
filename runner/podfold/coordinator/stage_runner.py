"""Runs one stage at a time: journals its plan, submits its tasks, and commits their files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from podfold.common.errors import JobError, RetryableError
from podfold.common.limits import KIB
from podfold.coordinator.history import HistoryWriter
from podfold.coordinator.output.journal import JournaledStage
from podfold.coordinator.output.part_validation import find_parts_to_rewrite, replace_empty_parts
from podfold.coordinator.output.recovery import OutputSession
from podfold.coordinator.planning.planner import ExecutableStage
from podfold.coordinator.scheduling.events import (
    AttemptUpdated,
    RerunRequest,
    ResultAccepted,
    ResultInvalidated,
    SchedulerEvent,
    StageAborted,
    StageCompleted,
    StageSubmission,
)
from podfold.coordinator.status import build_report, summarize_stage
from podfold.schema.counters import BAD_RECORDS, check_counter_limits, sum_counters
from podfold.schema.history import HISTORY_FILE
from podfold.schema.journal import Dependency, StagePlanned, StageSummary, TaskAccepted, TaskInvalidated
from podfold.schema.operator_protocol import JobStatusReport

# Bounds the completed work that a coordinator crash can lose. A shorter stage never waits for a checkpoint.
CHECKPOINT_INTERVAL_SECONDS = 1

# The history is rewritten in full, which is megabytes for a large job, so its interval grows with its size.
MIN_HISTORY_INTERVAL_SECONDS = 5
HISTORY_BYTES_PER_SECOND = 20 * KIB

# In addition to the store's own retries: a commit is idempotent, and its failure discards a stage's work.
MAX_COMMIT_ATTEMPTS = 3


class SchedulerBackend(Protocol):
    """The interface of the job's thread to the scheduler and the workers."""

    def start_scheduler(self, bundle: bytes, run_id: str, epoch: int, /) -> None: ...

    def submit_stage(self, submission: StageSubmission, report: JobStatusReport, /) -> None: ...

    def rerun_tasks(self, request: RerunRequest, report: JobStatusReport, /) -> None: ...

    def publish_status(self, report: JobStatusReport, /) -> None: ...

    def set_resume_message(self, message: str, /) -> None:
        """Include `message` in every later report."""

    def wait_for_events(self, timeout_seconds: float, /) -> list[SchedulerEvent]:
        """Return the queued events. If there are none, wait for one, a stop request or `timeout_seconds`."""

    def raise_if_stopped(self) -> None:
        """Raise if the job has received a stop request, or if this coordinator has lost its lease."""

    def release_workers(self) -> None:
        """Cancel every attempt, and wait for a limited time until the workers confirm that."""


class StageRunner:
    """Runs stages on `backend`, and records their progress in the journal of `session` and in `history`."""

    def __init__(
        self,
        session: OutputSession,
        backend: SchedulerBackend,
        history: HistoryWriter,
        clock: Callable[[], float],
        read_new_dependencies: Callable[[], list[Dependency]],
    ) -> None:
        self._read_new_dependencies = read_new_dependencies
        self._directory = session.lease.directory
        self._journal = session.journal
        self._journal_writer = session.journal_writer
        self._committer = session.committer
        self._backend = backend
        self._history = history
        self._clock = clock
        self._last_checkpoint_time = clock()
        self._next_history_time = clock()
        # By stage number: the stages in which an attempt that was not accepted may have left a pending file.
        self.stages_with_orphan_uploads = {stage.plan.number: stage for stage in self._journal.stages}

    def run_stage(self, index: int, executable: ExecutableStage) -> None:
        """Run and commit `executable` as the journal's stage `index`, unless it is already committed."""
        is_resumed = index < len(self._journal.stages)
        if not is_resumed:
            self._backend.raise_if_stopped()
            self._journal.add_entry(StagePlanned(executable.plan))
            # Written before any task starts, so that a later run can find the stage's pending files.
            self._journal_writer.write_segment()
            self._last_checkpoint_time = self._clock()
        stage = self._journal.stages[index]
        if stage.files is not None or self.roll_forward():
            return
        bad_record_count = int(self._journal.counters.get(BAD_RECORDS, 0))
        submission = StageSubmission(
            stage.plan, executable.program, dict(stage.accepted_results), is_resumed, bad_record_count
        )
        self._backend.submit_stage(submission, build_report(self._journal, "running"))
        while rerun_request := self._validate_and_commit(stage, self._wait_for_stage(stage)):
            self._backend.rerun_tasks(rerun_request, build_report(self._journal, "running"))

    def roll_forward(self) -> bool:
        """Commit the last stage if its commit is decided and no file is lost. Return whether it committed."""
        summary = self._journal.stages[-1].summary
        return summary is not None and not self._commit_with_retries(summary)

    def record_events(self, events: Sequence[SchedulerEvent]) -> StageCompleted | StageAborted | None:
        """Add `events` to the journal and the history. Return the event that ends the stage, if any."""
        final_event = None
        for event in events:
            match event:
                case AttemptUpdated():
                    self._history.record_attempt(event)
                case ResultAccepted(index, result):
                    dependencies = set(self._read_new_dependencies()).difference(self._journal.dependencies)
                    self._journal.add_entry(TaskAccepted(index, result, tuple(sorted(dependencies))))
                case ResultInvalidated(index):
                    self._journal.add_entry(TaskInvalidated(index))
                case StageCompleted() | StageAborted():
                    final_event = event
        return final_event

    def _wait_for_stage(self, stage: JournaledStage) -> StageCompleted:
        """Record events and write checkpoints until `stage` completes. Raise JobError if it is aborted."""
        while not (event := self.record_events(self._backend.wait_for_events(CHECKPOINT_INTERVAL_SECONDS))):
            self._backend.raise_if_stopped()
            if self._clock() - self._last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
                self._write_checkpoint()
        if isinstance(event, StageAborted):
            raise JobError(event.message)
        if not event.has_no_orphan_uploads:
            self.stages_with_orphan_uploads[stage.plan.number] = stage
        return event

    def _validate_and_commit(self, stage: JournaledStage, completion: StageCompleted) -> RerunRequest | None:
        """Commit the files of `stage`, or return the request for the tasks that must write theirs again."""
        mismatched_indexes, writer_state = find_parts_to_rewrite(stage)
        if mismatched_indexes:
            for index in mismatched_indexes:
                self._journal.add_entry(TaskInvalidated(index))
            reason = "The schema that the job's records require differs between attempts."
            return RerunRequest(mismatched_indexes, reason, writer_state)
        replace_empty_parts(self._directory, self._journal, writer_state)
        # The journal's results include the replaced parts, so they supersede the scheduler's.
        accepted_results = [result for _, result in sorted(stage.accepted_results.items())]
        results = [*completion.results[: -len(accepted_results)], *accepted_results]
        summary = summarize_stage(stage.plan.purpose, results)
        check_counter_limits(sum_counters([self._journal.counters, summary.counters]))
        if lost_indexes := self._commit_with_retries(summary):
            reason = "The store dropped a pending part file before it was committed."
            return RerunRequest(lost_indexes, reason, writer_state)
        return None

    def _write_checkpoint(self) -> None:
        """Write the new journal entries and logs, and the history if it is due."""
        now = self._clock()
        if now >= self._next_history_time:
            log_files = self._history.collect_logs_and_history(self._journal, "running", now)
            self._next_history_time = now + max(
                MIN_HISTORY_INTERVAL_SECONDS, len(log_files[HISTORY_FILE]) / HISTORY_BYTES_PER_SECOND
            )
        else:
            log_files = self._history.collect_logs()
        if log_files or self._journal_writer.has_unwritten_entries:
            # No task depends on a checkpoint, so a temporary outage of the store does not fail the job.
            with suppress(RetryableError):
                self._journal_writer.flush()
                self._directory.put_all(log_files)
        self._last_checkpoint_time = self._clock()

    def _commit_with_retries(self, summary: StageSummary) -> list[int]:
        """Call `OutputCommitter.commit_stage` with `summary` up to MAX_COMMIT_ATTEMPTS times."""
        if self._journal.stages[-1].plan.final:
            self._backend.publish_status(build_report(self._journal, "committing"))
        commit_stage = partial(self._committer.commit_stage, summary, self._collect_final_logs)
        for _ in range(MAX_COMMIT_ATTEMPTS - 1):
            with suppress(RetryableError):
                return commit_stage()
        return commit_stage()

    def _collect_final_logs(self) -> dict[str, bytes]:
        return self._history.collect_logs_and_history(self._journal, "succeeded", self._clock())
