"""The simulated network and store, and a simulated operator that manages each job's pods."""

import itertools
import time
from dataclasses import dataclass, field

from podfold.schema.operator_protocol import FINAL_STATES, JobStatusReport, SyncRequest
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import Endpoint
from tests.simulation.coordinator import SimulatedCoordinator
from tests.simulation.store import MemoryStore
from tests.simulation.worker import SimulatedWorker

COORDINATOR_HEARTBEAT_TIMEOUT_SECONDS = 10


class SimulatedCluster:
    """What all jobs share. With `timed`, it measures the CPU time of the schedulers."""

    def __init__(self, loop, checker_type, *, min_interval_seconds=1, timed=False):
        self.loop = loop
        self.store = MemoryStore()
        self.checker = checker_type(self)
        self.min_interval_seconds = min_interval_seconds  # Of polls and ticks. A larger one saves real time.
        self.store_latency_range_seconds = (0.005, 0.05)
        self.store_concurrency = 1  # The number of parallel requests that share one latency.
        self.network_fault_probability = 0  # That a message is delayed, and that it is duplicated.
        self.store_faults = {}  # By the index of the request that they precede.
        self.jobs = {}
        self.event_count = 0
        self.scheduler_seconds = 0
        self._is_timed = timed
        self._request_indexes = itertools.count()

    def pop_store_fault(self):
        """Count a request to the store, and return the fault that precedes it, if any."""
        return self.store_faults.pop(next(self._request_indexes), None)

    def count_event(self):
        self.event_count += 1

    def call_timed(self, function, *arguments):
        """Return `function(*arguments)`, and add its CPU time to `scheduler_seconds`."""
        if not self._is_timed:
            return function(*arguments)
        start_time = time.process_time()
        result = function(*arguments)
        self.scheduler_seconds += time.process_time() - start_time
        return result

    def send_message(self, coordinator, worker, on_delivery, on_loss):
        """Simulate a message in either direction between `coordinator` and `worker`."""
        loop, probability = self.loop, self.network_fault_probability
        if coordinator.partition_time or worker.partition_time:
            return on_loss()
        if probability and loop.sample_boolean(probability):
            loop.call_later(loop.rng.uniform(0, 5), on_delivery)
        is_delayed = probability and loop.sample_boolean(probability)
        return loop.call_later(loop.rng.uniform(0, 2) if is_delayed else 0.001, on_delivery)


@dataclass(eq=False)
class SimulatedJob:
    """A job, and the operator's reconciliation of its pods."""

    cluster: SimulatedCluster
    run_id: str
    spec: JobSpec
    program: object
    get_task_seconds: object  # Returns the duration of an attempt of a task.
    replicas: dict
    slot_count: int = 1
    is_deterministic: bool = True
    pod_startup_seconds: float = 0.5
    replaces_workers: bool = True
    excluded_roles: dict = field(default_factory=dict)
    record_seconds: float = 0  # If set, a task reports progress only at this interval, and no fraction.
    get_failure: object = None  # Returns the TaskFailure of an attempt of a task that fails now, or None.

    def __post_init__(self):
        self.expected_slots = max(1, self.slot_count * sum(self.replicas.values()))
        self.all_workers, self.workers = {}, {}
        self.worker_failures, self.started_attempts = [], []
        self.stop_request = self.report = self.coordinator = None
        self.is_finished = False
        self.allowed_errors = set()  # Fragments of the messages with which the job may fail.
        self.injected_failure_count, self.injected_errors = 0, set()
        self.partitioned_epochs = set()
        self.task_counts = {}  # By step: the numbers of map and reduce tasks in its latest plan.
        self.last_epoch = 0
        self._pending_pod_counts = dict.fromkeys(self.replicas, 0)

    def start(self):
        self.cluster.jobs[self.run_id] = self
        self._start_coordinator()
        self.cluster.loop.call_periodically(
            self.cluster.min_interval_seconds, self._reconcile, lambda: not self.is_finished
        )

    def record_started_attempt(self, name):
        self.started_attempts.append(name)

    def enqueue_reconcile(self):
        self.cluster.loop.call_later(0, self._reconcile)

    def delete_worker(self, worker, *, graceful=True):
        if self.workers.pop(worker.endpoint.uid, None):
            worker.terminate(graceful=graceful)

    def delete_pods(self, *, graceful=True):
        if self.coordinator:
            self.coordinator.is_alive = False
        self.coordinator = None
        for worker in list(self.workers.values()):
            self.delete_worker(worker, graceful=graceful)

    def _start_coordinator(self):
        if not self.is_finished:
            self.last_epoch += 1
            self.coordinator = SimulatedCoordinator(self, self.last_epoch)
            if self.replicas["mapper"] == self.replicas["reducer"] == 0:
                self._add_worker("coordinator")

    def _reconcile(self):
        coordinator, now = self.coordinator, self.cluster.loop.now
        if self.is_finished or not coordinator:
            return
        if coordinator.is_alive and not coordinator.partition_time:
            request = SyncRequest(
                tuple(worker.endpoint for worker in self.workers.values()),
                tuple(self.worker_failures),
                no_schedulable_workers=not any(self.replicas.values()),
                stop=self.stop_request,
                excluded_roles=self.excluded_roles,
            )
            self._apply_report(coordinator.sync(request))
        elif (
            not coordinator.is_alive
            or now - coordinator.partition_time > COORDINATOR_HEARTBEAT_TIMEOUT_SECONDS
        ):
            for worker in list(self.workers.values()):
                if worker.endpoint.role == "coordinator":
                    self.delete_worker(worker, graceful=False)
            self._start_coordinator()

    def _apply_report(self, report: JobStatusReport):
        if report.state == "suspended":
            self.delete_pods()
            self.stop_request = None if self.stop_request.kind == "suspend" else self.stop_request
            self.cluster.loop.call_later(3, self._start_coordinator)
        elif report.state in FINAL_STATES:
            self.report, self.is_finished = report, True
            self.cluster.checker.check_finished_job(self)
            self.delete_pods()
        else:
            for uid in (*report.idle_workers, *report.unhealthy_workers):
                self.delete_worker(self.all_workers[uid])
            self._scale_up("mapper", report.desired_mappers)
            self._scale_up("reducer", report.desired_reducers)

    def _scale_up(self, role, desired_count):
        workers = self.workers if self.replaces_workers else self.all_workers
        pod_count = self._pending_pod_counts[role] + sum(
            worker.endpoint.role == role for worker in workers.values()
        )
        for _ in range(min(desired_count, self.replicas[role]) - pod_count):
            self._pending_pod_counts[role] += 1
            self.cluster.loop.call_later(self.pod_startup_seconds, self._handle_pod_started, role)

    def _handle_pod_started(self, role):
        self._pending_pod_counts[role] -= 1
        if self.coordinator:
            self._add_worker(role)
            if not self._pending_pod_counts[role]:
                self.enqueue_reconcile()

    def _add_worker(self, role):
        name = f"{self.run_id}-{role}-{len(self.all_workers)}"
        worker = SimulatedWorker(self, Endpoint(name, name, "", role), self.slot_count)
        self.all_workers[name] = self.workers[name] = worker
