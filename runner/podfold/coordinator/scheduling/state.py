"""The scheduler's state of workers, tasks and attempts."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from podfold.schema.files import InputSplit
from podfold.schema.tasks import MapTask, ReduceTask, Task, TaskSuccess
from podfold.schema.worker_protocol import AttemptProgress, Endpoint, RegisterResponse, Role

ROLES: tuple[Role, ...] = ("mapper", "reducer", "coordinator")

# Leaves 5 s of the guaranteed 15 s for moving the work, and far exceeds a CPU-starved worker's response time.
HEARTBEAT_TIMEOUT_SECONDS = 10

# A new process may still be importing its libraries on an overloaded node.
STARTUP_TIMEOUT_SECONDS = 45

# Enough successful attempts for a stable median, and few enough to follow a change of speed within a phase.
MAX_TIMINGS = 100

type TaskKind = Literal["map", "reduce"]


@dataclass(eq=False, slots=True)
class WorkerState:
    """The scheduler's state for one worker."""

    endpoint: Endpoint
    heartbeat_deadline: float  # The worker counts as unresponsive from this time on.
    last_heartbeat_time: float = 0
    status: Literal["registering", "ready", "unresponsive"] = "registering"
    is_excluded: bool = False
    incarnation: str = ""
    slot_count: int = 0
    registration_time: float = 0
    last_busy_time: float = 0
    attempts: dict[str, RunningAttempt] = field(default_factory=dict)
    reported_stage_number: int | None = None
    location_count: int = 0  # The length of the location log that the worker has.
    is_quiescent: bool = True  # Its last heartbeat response had no stage and no attempt.
    has_succeeded: bool = False
    failed_task_names: set[str] = field(default_factory=set)  # Since its last success.

    @property
    def is_unhealthy(self) -> bool:
        return self.is_excluded or self.status == "unresponsive"

    def record_heartbeat(self, now: float) -> None:
        self.last_heartbeat_time, self.heartbeat_deadline = now, now + HEARTBEAT_TIMEOUT_SECONDS


class WorkerRegistry:
    """The known workers, indexed by role and by availability.

    Dicts replace sets wherever they are iterated, so that scheduling is deterministic.
    """

    def __init__(self) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.no_schedulable_workers = False
        self.registering: set[WorkerState] = set()
        self.usable: dict[Role, dict[WorkerState, None]] = {role: {} for role in ROLES}
        self.with_free_slot: dict[Role, dict[WorkerState, None]] = {role: {} for role in ROLES}
        self.slot_counts = dict.fromkeys(ROLES, 0)
        self.set_excluded_roles({})

    def __iter__(self) -> Iterator[WorkerState]:
        return iter(self.workers.values())

    def set_excluded_roles(self, excluded_roles: Mapping[Role, Sequence[Role]]) -> None:
        """Set `eligible_roles`: for each role, the roles whose workers may run its tasks, its own first."""
        self.eligible_roles = {
            role: [role, *(other for other in ROLES if other not in (role, *excluded_roles.get(role, ())))]
            for role in ROLES
        }

    def add_workers(self, endpoints: Iterable[Endpoint], no_schedulable_workers: bool, now: float) -> None:
        """Add the unknown `endpoints`. The coordinator's slot is added only with `no_schedulable_workers`."""
        self.no_schedulable_workers = no_schedulable_workers
        for endpoint in endpoints:
            is_coordinator = endpoint.role == "coordinator"
            if endpoint.uid not in self.workers and (no_schedulable_workers or not is_coordinator):
                self.workers[endpoint.uid] = WorkerState(endpoint, now + STARTUP_TIMEOUT_SECONDS)
            elif not is_coordinator or endpoint.uid not in self.workers:
                continue
            self.update_indexes(self.workers[endpoint.uid])

    def register_worker(self, worker: WorkerState, response: RegisterResponse, now: float) -> None:
        """Make `worker` ready, with the incarnation and the slots in `response`."""
        worker.record_heartbeat(now)
        worker.status = "ready"
        worker.incarnation, worker.slot_count = response.incarnation, response.slot_count
        worker.registration_time = worker.last_busy_time = now
        worker.reported_stage_number, worker.location_count, worker.is_quiescent = None, 0, False
        self.update_indexes(worker)

    def extend_deadlines(self, seconds: float) -> None:
        """Extend every heartbeat and progress deadline by `seconds`, for which the coordinator was paused."""
        for worker in self:
            worker.heartbeat_deadline += seconds
            for attempt in worker.attempts.values():
                attempt.progress_time += seconds

    def is_schedulable(self, worker: WorkerState) -> bool:
        """Return whether `worker` takes tasks, or will once it has registered."""
        is_enabled = self.no_schedulable_workers or worker.endpoint.role != "coordinator"
        return is_enabled and not worker.is_unhealthy

    def has_other_usable_worker(self, worker: WorkerState) -> bool:
        return any(other is not worker for workers in self.usable.values() for other in workers)

    def update_indexes(self, worker: WorkerState) -> None:
        """Update the indexes after any change to `worker`, and move it to the end of `with_free_slot`."""
        role = worker.endpoint.role
        if worker.status == "registering":
            self.registering.add(worker)
        else:
            self.registering.discard(worker)
        self.with_free_slot[role].pop(worker, None)
        if worker.status == "ready" and self.is_schedulable(worker):
            if worker not in self.usable[role]:
                self.usable[role][worker] = None
                self.slot_counts[role] += worker.slot_count
            if len(worker.attempts) < worker.slot_count:
                self.with_free_slot[role][worker] = None
        elif worker in self.usable[role]:
            del self.usable[role][worker]
            self.slot_counts[role] -= worker.slot_count


class Timing(NamedTuple):
    """The measurements of a successful attempt."""

    seconds: float
    input_bytes: int
    longest_pause: float


@dataclass(eq=False, slots=True)
class TaskState:
    """A map or reduce task, across all its attempts."""

    name: str
    kind: TaskKind
    index: int
    split: InputSplit | None = None  # The input of a map.
    input_bytes: int = 0  # A reduce's are known once an attempt has fetched them.
    attempts: list[RunningAttempt] = field(default_factory=list)
    started_attempt_count: int = 0
    # Retained when a map's output is lost, because finished reduces still depend on it.
    result: TaskSuccess | None = None
    failure_count: int = 0
    failed_worker_uids: tuple[str, ...] = ()
    retry_time: float = 0  # No retry starts before this time.
    uncounted_failure_count: int = 0  # Failures that the task did not cause, such as fetch failures.
    writer_state: bytes = b""
    preferred_worker: WorkerState | None = None  # While pending: the worker that has or prefetches its input.


@dataclass(eq=False, slots=True)
class RunningAttempt:
    """One execution of a task on a worker."""

    name: str
    task: TaskState
    worker: WorkerState
    start_time: float
    progress_time: float  # When `progress_counter` last changed.
    is_speculative: bool
    has_been_speculated: bool = False
    fraction: float = 0
    fraction_time: float = 0  # When `fraction` last changed.
    longest_pause: float = 0  # The longest interval between two changes of `progress_counter`, in seconds.
    progress_counter: int = 0
    has_fetched_input: bool = False
    # The line at which user code is blocked, and the log so far. Both arrive only shortly before a timeout.
    source_location: str = ""
    log: str = ""

    def record_progress(self, progress: AttemptProgress, now: float) -> None:
        if progress.progress_counter != self.progress_counter:
            self.longest_pause = max(self.longest_pause, now - self.progress_time)
            self.progress_time = now
        if progress.fraction != self.fraction:
            self.fraction_time = now
        self.progress_counter, self.fraction = progress.progress_counter, progress.fraction
        self.has_fetched_input = progress.has_fetched_input
        self.source_location, self.log = progress.source_location, progress.log
        self.task.input_bytes = progress.input_bytes or self.task.input_bytes

    def get_timing(self, end_time: float) -> Timing:
        longest_pause = max(self.longest_pause, end_time - self.progress_time)
        return Timing(end_time - self.start_time, self.task.input_bytes, longest_pause)

    def build_task_message(self) -> Task:
        """Return the description of this attempt for its worker."""
        task = self.task
        if task.split is None:
            return ReduceTask(self.name, task.index, task.writer_state)
        return MapTask(self.name, task.index, task.split, task.writer_state)


class TaskSet:
    """The maps or the reduces of a stage. A pending task is in `unassigned`, `reserved` or `retries`."""

    def __init__(self, kind: TaskKind, tasks: Sequence[TaskState]) -> None:
        self.role: Role = "mapper" if kind == "map" else "reducer"
        self.tasks = tasks
        self.unfinished_count = len(tasks)
        self.pending_count = len(tasks)
        self.running: dict[RunningAttempt, None] = {}
        self.timings: deque[Timing] = deque(maxlen=MAX_TIMINGS)
        # The largest tasks start first, so that none of them runs alone at the end.
        self.unassigned = OrderedDict.fromkeys(sorted(tasks, key=lambda task: -task.input_bytes))
        self.reserved: dict[WorkerState, dict[TaskState, None]] = {}
        self.retries: dict[TaskState, None] = {}

    def enqueue(self, task: TaskState) -> None:
        """Make `task` pending, ahead of the tasks that have never run."""
        self.dequeue(task)
        self.pending_count += 1
        if task.failed_worker_uids:
            self.retries[task] = None
        else:
            self.unassigned[task] = None
            self.unassigned.move_to_end(task, last=False)

    def dequeue(self, task: TaskState) -> None:
        """Remove `task` from its queue, if it is pending."""
        if worker := task.preferred_worker:
            task.preferred_worker = None
            del self.reserved[worker][task]
            if not self.reserved[worker]:
                del self.reserved[worker]
        elif task in self.unassigned:
            del self.unassigned[task]
        elif task in self.retries:
            del self.retries[task]
        else:
            return
        self.pending_count -= 1

    def reserve_task(self, task: TaskState, worker: WorkerState) -> None:
        """Move the unassigned `task` to the queue of `worker`."""
        del self.unassigned[task]
        self.reserved.setdefault(worker, {})[task] = None
        task.preferred_worker = worker

    def release_reservations(self, worker: WorkerState) -> None:
        for task in list(self.reserved.get(worker, ())):
            self.enqueue(task)
