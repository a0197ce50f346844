"""The manager of the running stage: applies workers' reports, and keeps their slots busy."""

from podfold.coordinator.scheduling.events import StageSubmission
from podfold.coordinator.scheduling.failures import FailureHandler
from podfold.coordinator.scheduling.placement import assign_tasks, reserve_partitions
from podfold.coordinator.scheduling.speculation import start_speculative_attempts
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import TaskSet, WorkerState
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import HeartbeatResponse

# How long a resumed stage waits for workers to report their map output, before it recomputes that output.
REREGISTRATION_SECONDS = 3


class StageManager:
    def __init__(self, state: StageState, submission: StageSubmission, spec: JobSpec, now: float) -> None:
        self.state = state
        self.failure_handler = FailureHandler(state, spec, submission.earlier_bad_record_count)
        self.unplaced_speculation_count = 0  # Speculative attempts for which the last tick had no free slot.
        self.map_worker_time = now  # The last time at which no map was waiting for an eligible worker.
        self._spec = spec
        self._reregistration_deadline = now + REREGISTRATION_SECONDS if submission.is_resumed else now

    def recover_map_outputs(self, worker: WorkerState, now: float) -> None:
        """Make the registered map output of `worker` match what it reported when it registered."""
        state, shuffle = self.state, self.state.shuffle
        outputs = state.map_output_tracker.list_reported_outputs(worker, state.plan.number)
        attempts = {output.attempt for output in outputs}
        self.failure_handler.fetch_failures.unconfirmed_by_host.pop(worker, None)
        lost_indexes = [
            index for index in shuffle.list_indexes(worker) if shuffle.outputs[index].attempt not in attempts
        ]
        state.unregister_map_outputs(lost_indexes, now)
        for output in outputs:
            task = state.maps.tasks[output.index]
            # Output that differs from what reduces have read would invalidate them, just as a rerun could.
            is_consistent = not task.result or task.result.checksum == output.result.checksum
            if task.index not in shuffle.outputs and is_consistent:
                state.register_map_output(task, worker, output.attempt, output.result, now)
        self.failure_handler.check_job_limits(now)

    def handle_heartbeat(self, worker: WorkerState, response: HeartbeatResponse, now: float) -> None:
        """Apply the progress and the completed attempts in `response`."""
        for progress in response.running:
            if attempt := worker.attempts.get(progress.attempt):
                attempt.record_progress(progress, now)
        self.failure_handler.confirm_fetch_failures(worker, now)
        for completion in response.completed:
            if attempt := worker.attempts.get(completion.attempt):
                self.failure_handler.handle_completion(attempt, completion, now)

    def handle_tick(self, now: float) -> None:
        """Run the periodic work: task timeouts, reservations and speculation."""
        self._fail_timed_out_attempts(now)
        reserve_partitions(self.state)
        task_set = self._get_schedulable_tasks(now) if self._spec.speculation else None
        self.unplaced_speculation_count = (
            start_speculative_attempts(self.state, task_set, self._spec.max_attempts, now) if task_set else 0
        )
        if not self.state.lacks_map_worker():
            self.map_worker_time = now

    def schedule_tasks(self, now: float) -> None:
        """Complete the stage if every task has a result, or else start pending tasks."""
        if not self.failure_handler.is_aborted:
            self.state.complete_if_finished(now)
        if (task_set := self._get_schedulable_tasks(now)) and task_set.pending_count:
            assign_tasks(self.state, task_set, now)

    def _fail_timed_out_attempts(self, now: float) -> None:
        timeout_seconds = self._spec.task_timeout_seconds
        for attempt in self.state.list_running_attempts():
            # Measured up to the last heartbeat: without one, the attempt's progress is unknown.
            stalled_seconds = attempt.worker.last_heartbeat_time - attempt.progress_time
            if attempt.name in attempt.worker.attempts and stalled_seconds >= timeout_seconds:
                location = f", at {attempt.source_location}" if attempt.source_location else ""
                message = (
                    f"The task made no progress for {timeout_seconds} s{location}. "
                    "If one record may take that long, raise --task-timeout (spec.taskTimeoutSeconds)."
                )
                self.failure_handler.handle_task_failure(attempt, message, now, attempt.log)

    def _get_schedulable_tasks(self, now: float) -> TaskSet | None:
        """Return the tasks that may start at `now`."""
        state = self.state
        if self.failure_handler.is_aborted or state.is_completed:
            return None
        task_set = state.get_runnable_tasks()
        if task_set is state.reduces:
            # A reduce would fail to fetch from a host that is restarting or has an unconfirmed fetch failure.
            is_host_restarting = any(map(state.shuffle.has_outputs, state.registry.registering))
            has_unconfirmed_failure = bool(self.failure_handler.fetch_failures.unconfirmed_by_host)
            return None if is_host_restarting or has_unconfirmed_failure else task_set
        return None if now < self._reregistration_deadline and state.registry.registering else task_set
