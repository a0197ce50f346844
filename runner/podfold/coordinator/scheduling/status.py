"""The progress of the running stage, and its demand for worker pods."""

from dataclasses import dataclass, field

from podfold.coordinator.scheduling.stage_manager import StageManager
from podfold.coordinator.scheduling.state import TaskSet, WorkerState
from podfold.schema.counters import Counters
from podfold.schema.operator_protocol import PhaseProgress

# Long enough to detect a straggler, so that its speculative attempt does not wait for a new pod.
IDLE_TIMEOUT_SECONDS = 5

# A later stage will request the pod again, so releasing it must save several times the cost of its start.
INTERMEDIATE_STAGE_IDLE_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class SchedulerStatus:
    """The scheduler's part of the job's status report."""

    step: int | None = None
    maps: PhaseProgress = field(default_factory=PhaseProgress)
    reduces: PhaseProgress = field(default_factory=PhaseProgress)
    counters: Counters = field(default_factory=dict)
    # Until there is a plan, one pod of each role starts together with the coordinator.
    desired_mappers: int = 1
    desired_reducers: int = 1
    idle_workers: tuple[str, ...] = ()
    unhealthy_workers: tuple[str, ...] = ()


def compute_scheduler_status(stage: StageManager, now: float) -> SchedulerStatus:
    """Return the progress of `stage`, the pods of each role that it can use, and those that it releases."""
    state, registry = stage.state, stage.state.registry
    eligible_roles, runnable_tasks = registry.eligible_roles, state.get_runnable_tasks()
    idle_timeout = IDLE_TIMEOUT_SECONDS if state.plan.final else INTERMEDIATE_STAGE_IDLE_TIMEOUT_SECONDS
    # Reducer pods that may not map could occupy the quota that the first mapper pod needs. Releasing them
    # is safe only if mapper pods can reduce, since the reducer pods may not get that quota back.
    should_release_reducers = (
        now - stage.map_worker_time >= IDLE_TIMEOUT_SECONDS
        and "mapper" in eligible_roles["reducer"]
        and "reducer" not in eligible_roles["mapper"]
    )
    pending_counts = {
        state.maps.role: state.maps.pending_count if runnable_tasks is state.maps else 0,
        state.reduces.role: 0 if should_release_reducers else state.reduces.pending_count,
    }

    def is_idle(worker: WorkerState) -> bool:
        role = worker.endpoint.role
        other_role = state.reduces.role if role == state.maps.role else state.maps.role
        is_substitute = role in eligible_roles[other_role] and not registry.usable[other_role]
        # A later stage needs this pod, and the other role's pods could take its quota meanwhile.
        is_irreplaceable = (
            not (state.plan.final or should_release_reducers)
            and other_role not in eligible_roles[role]
            and worker is next(iter(registry.usable[role]))
        )
        has_work = worker.attempts or pending_counts[role] or (pending_counts[other_role] and is_substitute)
        is_needed = has_work or state.shuffle.has_outputs(worker) or is_irreplaceable
        return not is_needed and now - worker.last_busy_time >= idle_timeout

    idle_uids: list[str] = []
    desired_counts = {}
    for task_set in (state.maps, state.reduces):
        workers = registry.usable[task_set.role]
        role_idle_uids = [worker.endpoint.uid for worker in workers if is_idle(worker)]
        idle_uids += role_idle_uids
        pod_count = len(workers) - len(role_idle_uids) + pending_counts[task_set.role]
        pod_count += sum(attempt.worker.endpoint.role == "coordinator" for attempt in task_set.running)
        speculation_count = stage.unplaced_speculation_count if task_set is runnable_tasks else 0
        desired_counts[task_set.role] = min(pod_count, len(task_set.tasks)) + speculation_count
    return SchedulerStatus(
        step=state.plan.step,
        maps=_compute_progress(state.maps),
        reduces=_compute_progress(state.reduces),
        counters=dict(state.counters) if state.plan.purpose == "step" else {},
        desired_mappers=desired_counts["mapper"],
        desired_reducers=desired_counts["reducer"],
        idle_workers=tuple(idle_uids),
    )


def _compute_progress(task_set: TaskSet) -> PhaseProgress:
    task_count = len(task_set.tasks)
    finished_count = task_count - task_set.unfinished_count
    running_tasks = {attempt.task for attempt in task_set.running if not attempt.task.result}
    partial_progress = sum(max(attempt.fraction for attempt in task.attempts) for task in running_tasks)
    fraction = round((finished_count + partial_progress) / task_count, 4) if task_count else 0
    return PhaseProgress(finished_count, task_count, fraction)
