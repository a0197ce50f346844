"""The scheduler's interface. Each event is a method that takes the current time and returns commands."""

from dataclasses import replace

from podfold.coordinator.scheduling.events import (
    RerunRequest,
    SchedulerCommand,
    SendHeartbeat,
    StageSubmission,
)
from podfold.coordinator.scheduling.map_output_tracker import MapOutputTracker
from podfold.coordinator.scheduling.placement import reserve_partitions, reserve_splits
from podfold.coordinator.scheduling.stage_manager import StageManager
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import HEARTBEAT_TIMEOUT_SECONDS, WorkerRegistry, WorkerState
from podfold.coordinator.scheduling.status import SchedulerStatus, compute_scheduler_status
from podfold.schema.files import InputSplit
from podfold.schema.operator_protocol import SyncRequest, WorkerFailure
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import HeartbeatRequest, HeartbeatResponse, RegisterResponse

# How often the backend calls `handle_tick`: often enough for a smooth progress display.
TICK_INTERVAL_SECONDS = 0.2

# A longer interval between ticks means that the coordinator was paused, and so could receive no heartbeat.
PROCESS_PAUSE_SECONDS = 3

# How long a worker delays a heartbeat response: briefly while it has progress to report, and otherwise for
# much less than the heartbeat timeout.
BUSY_POLL_SECONDS = 0.25
IDLE_POLL_SECONDS = 2

# The end of the job may be waiting for a worker to confirm that its attempts have stopped.
SHUTDOWN_POLL_SECONDS = 0.02

# With many workers each is polled less often, so that polls use only part of the coordinator's one core.
MAX_POLLS_PER_SECOND = 500


class Scheduler:
    """Runs one stage at a time on the workers of a job."""

    def __init__(self, spec: JobSpec, epoch: int, now: float) -> None:
        self.registry = WorkerRegistry()
        self.stage: StageManager | None = None
        self._map_output_tracker = MapOutputTracker()
        self._spec = spec
        self._epoch = epoch
        self._last_tick_time = now
        self._sequence = 0
        self._has_released_workers = False
        self._status_without_stage = SchedulerStatus()
        self._commands: list[SchedulerCommand] = []
        self._handled_failures: set[tuple[str, int]] = set()  # Worker UID and restart count.
        self._cached_splits: dict[InputSplit, WorkerState] = {}

    def submit_stage(self, submission: StageSubmission, now: float) -> list[SchedulerCommand]:
        """Start the stage in `submission`. The previous stage must be complete."""
        if previous_stage := self.stage:
            self._cached_splits |= previous_stage.state.cached_splits
            # Workers delete the map output of every stage but the current one.
            self._map_output_tracker.unregister_shuffle(previous_stage.state.plan.number)
        state = StageState(submission, self._epoch, self.registry, self._map_output_tracker, self._commands)
        self.stage = StageManager(state, submission, self._spec, now)
        if previous_stage:
            self.stage.failure_handler.inherit_worker_losses(previous_stage.failure_handler)
        for worker in self.registry:
            worker.last_busy_time = now
            if worker.status == "ready" and not worker.is_excluded:
                self.stage.recover_map_outputs(worker, now)
        reserve_splits(state, self._cached_splits)
        reserve_partitions(state)
        self._request_heartbeats()
        return self._finish_event(now)

    def rerun_tasks(self, request: RerunRequest, now: float) -> list[SchedulerCommand]:
        """Invalidate the results of the final tasks in `request`, and run those tasks again."""
        if stage := self.stage:
            for index in request.indexes:
                task = stage.state.final_tasks.tasks[index]
                task.writer_state = request.writer_state
                stage.state.invalidate_result(task)
                stage.failure_handler.record_uncounted_failure(task, request.reason, now)
        return self._finish_event(now)

    def release_workers(self, now: float) -> list[SchedulerCommand]:
        """End the job: make the workers stop their attempts and delete their files."""
        if self.stage:
            self.stage.state.stop_attempts(now)
        self._status_without_stage = replace(
            self.get_status(now), desired_mappers=0, desired_reducers=0, idle_workers=()
        )
        self.stage, self._has_released_workers = None, True
        self._request_heartbeats()
        return self._finish_event(now)

    def handle_sync(self, request: SyncRequest, now: float) -> list[SchedulerCommand]:
        """Make the known workers those in `request`, and apply its worker failures."""
        for failure in request.worker_failures:
            self._handle_worker_failure(failure, now)
        listed_uids = {endpoint.uid for endpoint in request.workers}
        for worker in list(self.registry):
            if worker.endpoint.uid not in listed_uids:
                self._mark_unresponsive(worker, "The worker was removed.", now)
                self._map_output_tracker.remove_worker(worker)
                del self.registry.workers[worker.endpoint.uid]
        self.registry.set_excluded_roles(request.excluded_roles)
        self.registry.add_workers(request.workers, request.no_schedulable_workers, now)
        return self._finish_event(now)

    def handle_registration(self, uid: str, response: RegisterResponse, now: float) -> list[SchedulerCommand]:
        """Make the worker `uid` ready, and recover the map output that `response` lists."""
        worker = self.registry.workers[uid]
        self.registry.register_worker(worker, response, now)
        self._map_output_tracker.record_reported_outputs(worker, response.outputs)
        if self.stage and worker.is_excluded:
            self.stage.failure_handler.unregister_worker_outputs(worker, now)
        elif self.stage:
            self.stage.recover_map_outputs(worker, now)
            reserve_partitions(self.stage.state)
        return self._finish_event(now)

    def handle_heartbeat(self, uid: str, response: HeartbeatResponse, now: float) -> list[SchedulerCommand]:
        """Apply `response`, unless the worker `uid` has to register again first."""
        worker = self.registry.workers[uid]
        if worker.status == "ready":
            worker.record_heartbeat(now)
            worker.reported_stage_number = response.stage_number
            worker.location_count = response.location_count
            worker.is_quiescent = response.stage_number is None and not response.running
            if self.stage:
                self.stage.handle_heartbeat(worker, response, now)
        return self._finish_event(now)

    def handle_worker_restart(self, uid: str, now: float) -> list[SchedulerCommand]:
        """Handle a rejected heartbeat, which shows that the worker `uid` is running but has restarted."""
        worker = self.registry.workers[uid]
        worker.record_heartbeat(now)
        self._require_registration(worker, "The worker restarted.", now)
        return self._finish_event(now)

    def handle_tick(self, now: float) -> list[SchedulerCommand]:
        """Check the heartbeat deadlines, and run the stage's periodic work."""
        if (elapsed_seconds := now - self._last_tick_time) > PROCESS_PAUSE_SECONDS:
            self.registry.extend_deadlines(elapsed_seconds)
        self._last_tick_time = now
        for worker in self.registry:
            if worker.status != "unresponsive" and now >= worker.heartbeat_deadline:
                self._mark_unresponsive(worker, "The worker's heartbeat timed out.", now)
        if self.stage:
            self.stage.handle_tick(now)
        return self._finish_event(now)

    def build_heartbeat_request(self, uid: str) -> HeartbeatRequest | None:
        """Return the complete desired state of the worker `uid`, or None if it must register first."""
        worker = self.registry.workers[uid]
        if worker.status != "ready":
            return None
        self._sequence += 1
        if not self.stage:
            return self._build_request_without_stage(worker)
        state = self.stage.state
        has_stage = worker.reported_stage_number == state.plan.number
        prefetch_partitions = tuple(task.index for task in state.reduces.reserved.get(worker, ()))
        is_reducing = any(attempt.task.kind == "reduce" for attempt in worker.attempts.values())
        location_log = state.shuffle.location_log
        location_offset = min(worker.location_count, len(location_log)) if has_stage else 0
        is_busy = worker.attempts or prefetch_partitions or state.shuffle.has_outputs(worker)
        busy_poll_seconds = max(BUSY_POLL_SECONDS, len(self.registry.workers) / MAX_POLLS_PER_SECOND)
        return HeartbeatRequest(
            self._epoch,
            worker.incarnation,
            self._sequence,
            state.plan.number,
            stage=None if has_stage else state.stage,
            tasks=tuple(attempt.build_task_message() for attempt in worker.attempts.values()),
            location_offset=location_offset,
            locations=tuple(location_log[location_offset:]) if prefetch_partitions or is_reducing else (),
            prefetch_partitions=prefetch_partitions,
            wait_seconds=min(busy_poll_seconds, IDLE_POLL_SECONDS) if is_busy else IDLE_POLL_SECONDS,
        )

    def get_status(self, now: float) -> SchedulerStatus:
        status = compute_scheduler_status(self.stage, now) if self.stage else self._status_without_stage
        unhealthy_uids = tuple(
            worker.endpoint.uid
            for worker in self.registry
            if worker.is_unhealthy and worker.endpoint.role != "coordinator"
        )
        return replace(status, unhealthy_workers=unhealthy_uids)

    def is_quiescent(self) -> bool:
        """Return whether every responsive worker has stopped all its attempts."""
        return all(worker.is_quiescent for worker in self.registry if worker.status == "ready")

    def _build_request_without_stage(self, worker: WorkerState) -> HeartbeatRequest:
        if self._has_released_workers:
            stage_number = None
            wait_seconds = IDLE_POLL_SECONDS if worker.is_quiescent else SHUTDOWN_POLL_SECONDS
        else:
            # Until the first stage, the worker retains the output that it made for an earlier coordinator.
            stage_number = self._map_output_tracker.get_latest_reported_stage(worker)
            wait_seconds = IDLE_POLL_SECONDS
        return HeartbeatRequest(
            self._epoch, worker.incarnation, self._sequence, stage_number, wait_seconds=wait_seconds
        )

    def _handle_worker_failure(self, failure: WorkerFailure, now: float) -> None:
        """Count `failure` against the attempts that its worker was running, once."""
        if (failure.uid, failure.restart_count) in self._handled_failures:
            return
        self._handled_failures.add((failure.uid, failure.restart_count))
        # A report from the kubelet shows that the node is up, so the worker may restart with its map output.
        if worker := self.registry.workers.get(failure.uid):
            worker.heartbeat_deadline = max(worker.heartbeat_deadline, now + HEARTBEAT_TIMEOUT_SECONDS)
        message = f"The task's worker {failure.message}"
        if not self.stage or self.stage.failure_handler.attribute_worker_loss(failure.uid, message, now):
            return
        # The report arrived before the scheduler detected the loss.
        if worker and worker.status == "ready":
            self._require_registration(worker, message, now)
            self.stage.failure_handler.attribute_worker_loss(failure.uid, message, now)

    def _require_registration(self, worker: WorkerState, reason: str, now: float) -> None:
        """End the attempts of `worker`. Its map output stays registered, since it may return with it."""
        was_ready = worker.status == "ready"
        worker.status = "registering"
        self.registry.update_indexes(worker)
        if was_ready:
            self._commands.append(SendHeartbeat(worker.endpoint.uid))
            if self.stage:
                self.stage.failure_handler.handle_worker_loss(worker, reason, now)

    def _mark_unresponsive(self, worker: WorkerState, reason: str, now: float) -> None:
        """End the attempts of `worker`, and unregister its map output."""
        self._require_registration(worker, reason, now)
        worker.status = "unresponsive"
        self.registry.update_indexes(worker)
        if self.stage:
            self.stage.failure_handler.unregister_worker_outputs(worker, now)

    def _request_heartbeats(self) -> None:
        self._commands.extend(
            SendHeartbeat(worker.endpoint.uid) for worker in self.registry if worker.status == "ready"
        )

    def _finish_event(self, now: float) -> list[SchedulerCommand]:
        """Start the tasks that the event has made possible, and return all commands that it caused."""
        if self.stage:
            self.stage.schedule_tasks(now)
        commands = self._commands.copy()
        self._commands.clear()
        return commands
