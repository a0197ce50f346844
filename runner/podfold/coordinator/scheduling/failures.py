"""Failure handling: counting failures, excluding workers and aborting the stage."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from podfold.common.errors import JobError
from podfold.common.limits import MAX_COUNTERS
from podfold.coordinator.scheduling.events import StageAborted
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import RunningAttempt, TaskState, WorkerState
from podfold.schema.counters import BAD_RECORDS, check_counter_count
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import FetchFailed, TaskFailure, TaskSuccess
from podfold.schema.worker_protocol import AttemptCompletion

# One fetch failure may be one corrupt file. This many indicate a fault of the host's disk or network.
MAX_FETCH_FAILURES_PER_HOST = 3

# Different tasks in a row. One or two may have bad data; this many, while others succeed, suggest the worker.
MAX_FAILED_TASKS_PER_WORKER = 3

# Uncounted failures need a limit too: a network that blocks all traffic between pods causes them without end.
MAX_UNCOUNTED_FAILURES = 20

# The delay after a task's first, second, … transient failure; the last repeats. A single error costs little,
# and the default of 4 attempts outlasts an outage of 25 s.
RETRY_DELAYS_SECONDS = (1, 5, 20, 60)

# The kubelet and the operator report why a worker ended within seconds. A later report is about another loss.
ATTRIBUTION_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class FetchFailureReport:
    """A reduce attempt could not fetch some map outputs from one host."""

    task: TaskState
    reducer: WorkerState
    map_indexes: dict[str, int]  # By the name of the map attempt.
    message: str


class FetchFailureTracker:
    """Evidence for whether a fetch failure is caused by the map output, by its host, or by the reducer.

    A report is unconfirmed until the host responds to the coordinator, or is lost.
    """

    def __init__(self) -> None:
        self.unconfirmed_by_host: dict[WorkerState, list[FetchFailureReport]] = {}
        self._failed_hosts_by_reducer: defaultdict[WorkerState, set[WorkerState]] = defaultdict(set)
        self._confirmed_counts: Counter[WorkerState] = Counter()

    def record_fetch_failure(self, host: WorkerState, report: FetchFailureReport) -> None:
        self.unconfirmed_by_host.setdefault(host, []).append(report)
        self._failed_hosts_by_reducer[report.reducer].add(host)

    def clear_fetch_failures(self, reducer: WorkerState) -> None:
        """Clear the failures of `reducer`, which has fetched from every host, and of excluded reducers."""
        for worker in list(self._failed_hosts_by_reducer):
            if worker is reducer or worker.is_excluded:
                del self._failed_hosts_by_reducer[worker]

    def is_reducer_at_fault(self, reducer: WorkerState, hosts: set[WorkerState]) -> bool:
        """Return whether `reducer` has failed to fetch from all `hosts`, and from at least two workers.

        Workers that were replaced since count, so that a job with one mapper pod finds a faulty reducer too.
        """
        failed_hosts = self._failed_hosts_by_reducer[reducer] - {reducer}
        # If an excluded reducer failed on the same hosts, replacing another reducer will not help.
        is_first = not any(
            other.is_excluded and hosts - {other} <= other_failed_hosts
            for other, other_failed_hosts in self._failed_hosts_by_reducer.items()
        )
        return is_first and len(failed_hosts) > 1 and hosts - {reducer} <= failed_hosts

    def confirm_fetch_failure(self, host: WorkerState) -> bool:
        """Count a failure against `host`. Return whether it has reached MAX_FETCH_FAILURES_PER_HOST."""
        self._confirmed_counts[host] += 1
        return self._confirmed_counts[host] >= MAX_FETCH_FAILURES_PER_HOST


@dataclass(frozen=True, slots=True)
class UnattributedWorkerLoss:
    """The loss of a worker whose cause is not known yet, with the attempts that it was running."""

    uid: str
    time: float
    attempts: list[RunningAttempt]


class FailureHandler:
    """Decides what follows from the completion of an attempt or the loss of a worker."""

    def __init__(self, state: StageState, spec: JobSpec, earlier_bad_record_count: int) -> None:
        self.fetch_failures = FetchFailureTracker()
        self.is_aborted = False
        self._state = state
        self._spec = spec
        self._earlier_bad_record_count = earlier_bad_record_count
        self._unattributed_losses: list[UnattributedWorkerLoss] = []

    def inherit_worker_losses(self, previous_handler: FailureHandler) -> None:
        """Adopt the previous stage's losses, so that a late report of one fails no task of this stage."""
        self._unattributed_losses = [
            replace(loss, attempts=[]) for loss in previous_handler._unattributed_losses
        ]

    def abort_stage(self, message: str, now: float) -> None:
        if not (self.is_aborted or self._state.is_completed):
            self.is_aborted = True
            self._state.stop_attempts(now)
            self._state.commands.append(StageAborted(message))

    def handle_completion(self, attempt: RunningAttempt, completion: AttemptCompletion, now: float) -> None:
        match completion.result:
            case TaskSuccess() as result:
                self._handle_success(attempt, result, completion.log, now)
            case TaskFailure(message, is_retryable, is_transient):
                if is_transient:
                    delay_index = min(attempt.task.failure_count, len(RETRY_DELAYS_SECONDS) - 1)
                    attempt.task.retry_time = now + RETRY_DELAYS_SECONDS[delay_index]
                self.handle_task_failure(attempt, message, now, completion.log, is_retryable=is_retryable)
            case FetchFailed() as failure:
                self._state.end_attempt(attempt, "lost", now, failure.message, completion.log)
                self._handle_fetch_failure(attempt, failure, now)

    def handle_task_failure(
        self, attempt: RunningAttempt, message: str, now: float, log: str = "", *, is_retryable: bool = True
    ) -> None:
        """Count the failure of `attempt` toward spec.maxAttempts, and against its worker."""
        task, worker = attempt.task, attempt.worker
        task.failure_count += 1
        task.failed_worker_uids += (worker.endpoint.uid,)
        self._state.end_attempt(attempt, "failed", now, message, log)
        if not is_retryable:
            self.abort_stage(message, now)
        elif not task.attempts:
            self._abort_if_attempts_exhausted(task, message, now)
        worker.failed_task_names.add(task.name)
        if len(worker.failed_task_names) >= MAX_FAILED_TASKS_PER_WORKER and any(
            other.has_succeeded and not other.failed_task_names for other in self._state.registry
        ):
            self._exclude_worker(worker, now)

    def record_uncounted_failure(self, task: TaskState, reason: str, now: float) -> None:
        """Record a failure of `task` that does not count toward spec.maxAttempts, such as a fetch failure."""
        task.uncounted_failure_count += 1
        if task.uncounted_failure_count >= MAX_UNCOUNTED_FAILURES:
            limit = f"the limit of {MAX_UNCOUNTED_FAILURES} shuffle or output failures"
            self.abort_stage(f"{reason}\n({task.name} reached {limit}.)", now)

    def check_job_limits(self, now: float) -> None:
        """Abort the stage past the job's limit of bad records or of counters, which no one task can check."""
        counters = self._state.counters
        skipped_count = self._earlier_bad_record_count + counters[BAD_RECORDS]
        max_count = self._spec.input.max_bad_records
        if skipped_count > max_count and self._state.plan.purpose == "step":
            results = (task.result for task in self._state.maps.tasks if task.result)
            example = next((record for result in results for record in result.bad_records), "")
            self.abort_stage(
                f"The job has at least {skipped_count} bad records, and may skip only {max_count}. Fix them, "
                f"or raise --max-bad-records (spec.input.maxBadRecords). One of them:\n{example}",
                now,
            )
        if len(counters) > MAX_COUNTERS:
            try:
                check_counter_count(counters)
            except JobError as error:
                self.abort_stage(str(error), now)

    def handle_worker_loss(self, worker: WorkerState, reason: str, now: float) -> None:
        """End the attempts of `worker`. They count as failures only if `attribute_worker_loss` follows."""
        loss = UnattributedWorkerLoss(worker.endpoint.uid, now, list(worker.attempts.values()))
        self._unattributed_losses.append(loss)
        self._cancel_worker_attempts(worker, reason, now)

    def attribute_worker_loss(self, uid: str, message: str, now: float) -> bool:
        """Count the loss of worker `uid` as a failure of its attempts. Return False if no loss is known."""
        self._unattributed_losses = [
            loss for loss in self._unattributed_losses if now - loss.time < ATTRIBUTION_TIMEOUT_SECONDS
        ]
        loss = next((loss for loss in self._unattributed_losses if loss.uid == uid), None)
        if loss is None:
            return False
        self._unattributed_losses.remove(loss)
        for attempt in loss.attempts:
            task = attempt.task
            self._state.emit_attempt_update(attempt, "failed", loss.time, message)
            task.failure_count += 1
            task.failed_worker_uids += (uid,)
            if not self._state.has_available_result(task):
                self._abort_if_attempts_exhausted(task, message, now)
        return True

    def unregister_worker_outputs(self, worker: WorkerState, now: float) -> None:
        self.fetch_failures.unconfirmed_by_host.pop(worker, None)
        self._state.unregister_map_outputs(self._state.shuffle.list_indexes(worker), now)

    def confirm_fetch_failures(self, host: WorkerState, now: float) -> None:
        """Act on the fetch failures from `host`. It has sent a heartbeat, so its loss is not their cause."""
        state, shuffle = self._state, self._state.shuffle
        for report in self.fetch_failures.unconfirmed_by_host.pop(host, ()):
            indexes = [
                index
                for attempt, index in report.map_indexes.items()
                if shuffle.is_registered(index, attempt)
            ]
            if not indexes or report.reducer.is_unhealthy:
                continue
            self.record_uncounted_failure(report.task, report.message, now)
            if self.fetch_failures.is_reducer_at_fault(report.reducer, shuffle.get_host_workers()):
                self._exclude_worker(report.reducer, now)
                continue
            for index in indexes:
                state.maps.tasks[index].failed_worker_uids += (host.endpoint.uid,)
            state.unregister_map_outputs(indexes, now)
            shuffle.invalid_attempts.update(report.map_indexes)
            if self.fetch_failures.confirm_fetch_failure(host):
                self._exclude_worker(host, now)

    def _handle_success(self, attempt: RunningAttempt, result: TaskSuccess, log: str, now: float) -> None:
        if attempt.task.kind == "reduce":
            self.fetch_failures.clear_fetch_failures(attempt.worker)
            if result.checksum != self._state.shuffle.digest:
                message = "The reduce read map output that has since been replaced."
                self._state.end_attempt(attempt, "lost", now, message, log)
                self.record_uncounted_failure(attempt.task, message, now)
                return
        attempt.worker.has_succeeded = True
        attempt.worker.failed_task_names.clear()
        self._state.accept_attempt(attempt, result, now, log)
        self.check_job_limits(now)

    def _handle_fetch_failure(self, attempt: RunningAttempt, failure: FetchFailed, now: float) -> None:
        failed_attempts = set(failure.map_attempts)
        indexes_by_host: dict[WorkerState, dict[str, int]] = {}
        for index, output in sorted(self._state.shuffle.outputs.items()):
            # A host that registered after the attempt started was restarting, which explains the failure.
            if output.attempt in failed_attempts and output.worker.registration_time <= attempt.start_time:
                indexes_by_host.setdefault(output.worker, {})[output.attempt] = index
        for host, map_indexes in indexes_by_host.items():
            report = FetchFailureReport(attempt.task, attempt.worker, map_indexes, failure.message)
            self.fetch_failures.record_fetch_failure(host, report)
        if not indexes_by_host:
            self.record_uncounted_failure(attempt.task, failure.message, now)

    def _abort_if_attempts_exhausted(self, task: TaskState, message: str, now: float) -> None:
        if task.failure_count >= self._spec.max_attempts:
            attempts = "its one attempt" if task.failure_count == 1 else f"{task.failure_count} attempts"
            self.abort_stage(f"{message}\n({task.name} failed on {attempts}.)", now)

    def _exclude_worker(self, worker: WorkerState, now: float) -> None:
        """Exclude `worker` unless it is the last: its tasks' attempt limits then bound the job's duration."""
        registry = self._state.registry
        if registry.has_other_usable_worker(worker):
            worker.is_excluded = True
            registry.update_indexes(worker)
            self._cancel_worker_attempts(worker, "The worker was excluded after repeated failures.", now)
            self.unregister_worker_outputs(worker, now)

    def _cancel_worker_attempts(self, worker: WorkerState, reason: str, now: float) -> None:
        for attempt in list(worker.attempts.values()):
            self._state.end_attempt(attempt, "lost", now, reason)
        self._state.maps.release_reservations(worker)
        self._state.reduces.release_reservations(worker)
