"""The state of the running stage: its attempts and its accepted results."""

from collections import Counter
from collections.abc import Sequence

from podfold.coordinator.scheduling.events import (
    AttemptUpdated,
    ResultAccepted,
    ResultInvalidated,
    SchedulerCommand,
    SendHeartbeat,
    StageCompleted,
    StageSubmission,
)
from podfold.coordinator.scheduling.map_output_tracker import MapOutputTracker
from podfold.coordinator.scheduling.state import (
    RunningAttempt,
    TaskSet,
    TaskState,
    WorkerRegistry,
    WorkerState,
)
from podfold.schema.files import InputSplit
from podfold.schema.history import AttemptRecord, AttemptState
from podfold.schema.tasks import TaskSuccess


class StageState:
    """The state transitions of a stage's tasks. Placement and failure handling decide which ones happen."""

    def __init__(
        self,
        submission: StageSubmission,
        epoch: int,
        registry: WorkerRegistry,
        map_output_tracker: MapOutputTracker,
        commands: list[SchedulerCommand],
    ) -> None:
        """Create the tasks of `submission`. Every transition appends its commands to `commands`."""
        self.plan = plan = submission.plan
        self.stage = plan.build_stage(submission.program)
        self.registry = registry
        self.map_output_tracker = map_output_tracker
        self.commands = commands
        self._epoch = epoch
        map_prefix = f"step{plan.step}-{'map' if plan.purpose == 'step' else plan.purpose}"
        map_tasks = [
            TaskState(f"{map_prefix}-{index:05}", "map", index, split, split.size)
            for index, split in enumerate(plan.splits)
        ]
        reduce_tasks = [
            TaskState(f"step{plan.step}-reduce-{index:05}", "reduce", index)
            for index in range(plan.reduce_count)
        ]
        self.maps = TaskSet("map", map_tasks)
        self.reduces = TaskSet("reduce", reduce_tasks)
        self.final_tasks = self.reduces if reduce_tasks else self.maps  # They write the stage's files.
        self.shuffle = map_output_tracker.register_shuffle(plan.number, len(map_tasks) if reduce_tasks else 0)
        self.cached_splits: dict[InputSplit, WorkerState] = {}  # The worker that has a copy on its scratch.
        self.counters: Counter[str] = Counter()  # Only for display and limits: float sums are inexact here.
        self.has_no_orphan_uploads = not submission.is_resumed
        self.is_completed = False
        self._verified_digest: int | None = None
        for index, result in submission.accepted_results.items():
            self.final_tasks.dequeue(self.final_tasks.tasks[index])
            self._set_result(self.final_tasks.tasks[index], result)

    def get_task_set(self, task: TaskState) -> TaskSet:
        return self.maps if task.kind == "map" else self.reduces

    def get_runnable_tasks(self) -> TaskSet | None:
        """Return the tasks whose input exists. Lost map output is recomputed only for a pending reduce."""
        if self.maps.unfinished_count or (self.shuffle.missing_count and self.reduces.pending_count):
            return self.maps
        return None if self.shuffle.missing_count else self.reduces

    def list_running_attempts(self) -> list[RunningAttempt]:
        return [*self.maps.running, *self.reduces.running]

    def has_available_result(self, task: TaskState) -> bool:
        """Return whether `task` has succeeded, and its output has not been lost since."""
        is_final = self.get_task_set(task) is self.final_tasks
        return task.result is not None if is_final else task.index in self.shuffle.outputs

    def lacks_map_worker(self) -> bool:
        """Return whether maps are pending while no usable worker is eligible to run them."""
        is_pending = self.get_runnable_tasks() is self.maps and self.maps.pending_count > 0
        eligible_roles = self.registry.eligible_roles["mapper"]
        return is_pending and not any(self.registry.usable[role] for role in eligible_roles)

    def start_attempt(self, task: TaskState, worker: WorkerState, now: float) -> None:
        task_set = self.get_task_set(task)
        task_set.dequeue(task)
        task.started_attempt_count += 1
        name = f"{task.name}-{self._epoch}-{task.started_attempt_count}"
        attempt = RunningAttempt(name, task, worker, now, now, is_speculative=bool(task.attempts))
        task.attempts.append(attempt)
        task_set.running[attempt] = None
        worker.attempts[name] = attempt
        self.registry.update_indexes(worker)
        self.commands.append(SendHeartbeat(worker.endpoint.uid))
        self.emit_attempt_update(attempt, "running", None)

    def end_attempt(
        self, attempt: RunningAttempt, state: AttemptState, now: float, message: str = "", log: str = ""
    ) -> None:
        """End `attempt` without a result. Its task is pending again, unless another attempt is running."""
        self._remove_attempt(attempt, now)
        self.emit_attempt_update(attempt, state, now, message, log)
        task_set = self.get_task_set(attempt.task)
        self.has_no_orphan_uploads &= task_set is not self.final_tasks
        if not attempt.task.attempts:
            task_set.enqueue(attempt.task)

    def accept_attempt(self, attempt: RunningAttempt, result: TaskSuccess, now: float, log: str) -> None:
        """End `attempt`, and make `result` the result of its task."""
        task = attempt.task
        task_set = self.get_task_set(task)
        self._remove_attempt(attempt, now)
        self.emit_attempt_update(attempt, "done", now, log=log, result=result)
        task.input_bytes = task.input_bytes or result.input_bytes
        task_set.timings.append(attempt.get_timing(now))
        if task.split and self.plan.cache_input:
            self.cached_splits[task.split] = attempt.worker
        if task_set is self.final_tasks:
            self._finish_task(task, result, now)
            self.commands.append(ResultAccepted(task.index, result))
        else:
            self.register_map_output(task, attempt.worker, attempt.name, result, now)

    def register_map_output(
        self, task: TaskState, worker: WorkerState, attempt_name: str, result: TaskSuccess, now: float
    ) -> None:
        """Make the output of `attempt_name` on `worker` that of the map `task`, replacing any lost one."""
        self._finish_task(task, result, now)
        self.shuffle.register_output(task.index, attempt_name, result.checksum, worker)
        if not self.maps.unfinished_count and self.shuffle.digest != self._verified_digest:
            self._verified_digest = self.shuffle.digest
            self._invalidate_stale_reduces(now)

    def unregister_map_outputs(self, indexes: Sequence[int], now: float) -> None:
        """Make the maps `indexes` pending again, and free the slots of reduces that are still fetching."""
        for index in indexes:
            self.shuffle.unregister_output(index)
            self.maps.enqueue(self.maps.tasks[index])
        for attempt in list(self.reduces.running) if indexes else ():
            if not attempt.has_fetched_input:
                self.end_attempt(attempt, "lost", now, "Map output that the attempt needs was lost.")

    def invalidate_result(self, task: TaskState) -> None:
        """Discard the result of the final task `task`, and make it pending again."""
        self._set_result(task, None)
        self.final_tasks.enqueue(task)
        self.has_no_orphan_uploads = self.is_completed = False

    def stop_attempts(self, now: float) -> None:
        for attempt in self.list_running_attempts():
            self.end_attempt(attempt, "stopped", now)

    def complete_if_finished(self, now: float) -> None:
        """Emit StageCompleted once, when every task has a result."""
        if not (self.is_completed or self.maps.unfinished_count or self.reduces.unfinished_count):
            self.is_completed = True
            self.stop_attempts(now)
            results = tuple(task.result for task in (*self.maps.tasks, *self.reduces.tasks) if task.result)
            self.commands.append(StageCompleted(results, self.has_no_orphan_uploads))

    def emit_attempt_update(
        self,
        attempt: RunningAttempt,
        state: AttemptState,
        end_time: float | None,
        message: str = "",
        log: str = "",
        result: TaskSuccess | None = None,
    ) -> None:
        """Emit the history record of `attempt` in `state`."""
        record = AttemptRecord(
            attempt=attempt.name,
            kind=attempt.task.kind,
            index=attempt.task.index,
            worker=attempt.worker.endpoint.name,
            started=attempt.start_time,
            ended=end_time,
            state=state,
            is_speculative=attempt.is_speculative,
            message=message,
            has_log=bool(log),
            input_records=result.input_records if result else 0,
            input_bytes=result.input_bytes if result else 0,
        )
        counters = result.counters if result and self.plan.purpose == "step" else None
        self.commands.append(AttemptUpdated(self.plan.step, record, log, counters))

    def _remove_attempt(self, attempt: RunningAttempt, now: float) -> None:
        worker = attempt.worker
        attempt.task.attempts.remove(attempt)
        del self.get_task_set(attempt.task).running[attempt]
        del worker.attempts[attempt.name]
        worker.last_busy_time = now
        self.registry.update_indexes(worker)
        self.commands.append(SendHeartbeat(worker.endpoint.uid))

    def _finish_task(self, task: TaskState, result: TaskSuccess, now: float) -> None:
        for other_attempt in list(task.attempts):
            self.end_attempt(other_attempt, "stopped", now, "Another attempt finished first.")
        self.get_task_set(task).dequeue(task)
        self._set_result(task, result)

    def _set_result(self, task: TaskState, result: TaskSuccess | None) -> None:
        task_set = self.get_task_set(task)
        if task.result:
            self.counters.subtract(task.result.counters)
            task_set.unfinished_count += 1
        if result:
            self.counters.update(result.counters)
            task_set.unfinished_count -= 1
        task.result = result

    def _invalidate_stale_reduces(self, now: float) -> None:
        """Run every reduce again that has read, or is reading, map output with another digest."""
        for attempt in list(self.reduces.running):
            self.end_attempt(attempt, "lost", now, "A recomputed map produced different output.")
        for task in self.reduces.tasks:
            if task.result and task.result.checksum != self.shuffle.digest:
                self.invalidate_result(task)
                self.commands.append(ResultInvalidated(task.index))
