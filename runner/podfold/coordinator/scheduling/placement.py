"""The assignment of pending tasks to free slots."""

from collections.abc import Iterator, Mapping

from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import TaskSet, TaskState, WorkerRegistry, WorkerState
from podfold.schema.files import InputSplit


def assign_tasks(state: StageState, task_set: TaskSet, now: float) -> None:
    """Start pending tasks of `task_set` until none is left, or no suitable slot is free."""
    registry = state.registry
    for task in list(task_set.retries):
        if now >= task.retry_time and (worker := _select_retry_worker(registry, task_set, task)):
            state.start_attempt(task, worker, now)
    if task_set.reserved:
        for worker in list(iterate_free_workers(registry, task_set)):
            while worker in task_set.reserved and worker in registry.with_free_slot[worker.endpoint.role]:
                state.start_attempt(next(iter(task_set.reserved[worker])), worker, now)
    for role in registry.eligible_roles[task_set.role]:
        while registry.with_free_slot[role] and (next_task := _select_next_task(task_set)):
            # Pods are sized for their role, so another role is used only for more than one wave of tasks.
            if role != task_set.role and task_set.pending_count <= registry.slot_counts[task_set.role]:
                return
            state.start_attempt(next_task, next(iter(registry.with_free_slot[role])), now)


def iterate_free_workers(registry: WorkerRegistry, task_set: TaskSet) -> Iterator[WorkerState]:
    """Yield the eligible workers with a free slot, those of the role of `task_set` first."""
    for role in registry.eligible_roles[task_set.role]:
        yield from registry.with_free_slot[role]


def reserve_partitions(state: StageState) -> None:
    """Reserve one wave of reduces for each worker that will reduce, so that it prefetches their input."""
    reduces, usable = state.reduces, state.registry.usable
    mappers_may_reduce = "mapper" in state.registry.eligible_roles["reducer"]
    reduce_workers = usable["reducer"] or usable["mapper" if mappers_may_reduce else "reducer"]
    for worker in list(reduces.reserved):
        if worker not in reduce_workers:
            reduces.release_reservations(worker)
    candidates = list(reduce_workers)
    while reduces.unassigned and candidates:
        candidates = [
            worker for worker in candidates if len(reduces.reserved.get(worker, ())) < worker.slot_count
        ]
        for worker in candidates[: len(reduces.unassigned)]:
            reduces.reserve_task(next(iter(reduces.unassigned)), worker)


def reserve_splits(state: StageState, cached_splits: Mapping[InputSplit, WorkerState]) -> None:
    """Reserve each map whose split is in `cached_splits` for the worker that has it on its scratch volume."""
    for task in list(state.maps.unassigned):
        worker = cached_splits.get(task.split) if task.split else None
        if worker and worker in state.registry.usable[worker.endpoint.role]:
            state.maps.reserve_task(task, worker)


def _select_next_task(task_set: TaskSet) -> TaskState | None:
    """Return an unassigned task, or else one whose preferred worker has no free slot for it."""
    if task_set.unassigned:
        return next(iter(task_set.unassigned))
    for tasks in task_set.reserved.values():
        return next(reversed(tasks))
    return None


def _select_retry_worker(registry: WorkerRegistry, task_set: TaskSet, task: TaskState) -> WorkerState | None:
    """Return a free worker on which `task` has failed least often, or None to wait for such a worker.

    Waiting keeps one faulty worker from using up all attempts of the task.
    """

    def get_rank(worker: WorkerState) -> tuple[int, bool]:
        return task.failed_worker_uids.count(worker.endpoint.uid), worker.endpoint.role != task_set.role

    selected = min(iterate_free_workers(registry, task_set), key=get_rank, default=None)
    eligible_roles = registry.eligible_roles[task_set.role]
    if selected and any(
        get_rank(worker) < get_rank(selected)
        for worker in registry
        if worker.endpoint.role in eligible_roles and registry.is_schedulable(worker)
    ):
        return None
    return selected
