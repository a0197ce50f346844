"""The faults to inject. A fault that may legitimately fail a job adds its message to `job.allowed_errors`."""

from podfold.schema.operator_protocol import StopRequest, WorkerFailure
from podfold.schema.tasks import TaskFailure
from tests.simulation.event_loop import sleep
from tests.simulation.store import STORE_ERROR
from tests.simulation.worker import TASK_ERROR

CRASH_ERROR = "ran out of memory."
DEADLINE_ERROR = "The job exceeded its deadline."


def _count_failure(job, message, attempt_count=1):
    """Record that a fault fails up to `attempt_count` attempts. From `max_attempts` on, the job may fail."""
    job.injected_failure_count += attempt_count
    job.injected_errors.add(message)
    if job.injected_failure_count >= job.spec.max_attempts:
        job.allowed_errors |= job.injected_errors


def _find_running_attempt(worker):
    return next((attempt for attempt in worker.attempts.values() if not attempt.result), None)


def drain_worker(job, worker):
    if worker.endpoint.role != "coordinator":
        job.delete_worker(worker, graceful=worker.loop.sample_boolean(0.5))


def crash_and_restart_worker(job, worker):
    loop, uid = worker.loop, worker.endpoint.uid
    if worker.is_running:
        failure = WorkerFailure(uid, worker.restart_count, CRASH_ERROR)
        loop.call_later(loop.rng.uniform(0, 3), job.worker_failures.append, failure)
        _count_failure(job, CRASH_ERROR, attempt_count=2)  # It may run a task and its speculative attempt.
        worker.terminate(graceful=False)
        loop.call_later(
            loop.rng.choice([0.1, 1, 12]), lambda: setattr(worker, "is_running", uid in job.workers)
        )


def partition_worker(job, worker):
    if not worker.partition_time:
        worker.partition_time = worker.loop.now
        worker.loop.call_later(worker.loop.rng.choice([2, 11, 20]), setattr, worker, "partition_time", None)


def slow_down_worker(job, worker):
    worker.slowdown_factor = 6


def fail_all_tasks(job, worker):
    worker.fails_all_tasks = True
    _count_failure(job, TASK_ERROR, attempt_count=job.spec.max_attempts)


def block_shuffle_client(job, worker):
    worker.can_fetch = False


def block_shuffle_server(job, worker):
    worker.can_serve = False


def corrupt_map_output(job, worker):
    worker.corrupt_outputs.update(list(worker.map_outputs)[:1])
    worker.map_output_version += 1


def fail_task(job, worker):
    if attempt := _find_running_attempt(worker):
        attempt.result = TaskFailure(
            TASK_ERROR, is_retryable=True, is_transient=worker.loop.sample_boolean(0.5)
        )
        _count_failure(job, TASK_ERROR)


def hang_task(job, worker):
    if attempt := _find_running_attempt(worker):
        attempt.stall_time = worker.loop.now
        _count_failure(job, "no progress")


# Repetition sets the relative frequency.
WORKER_FAULTS = [
    *[drain_worker, crash_and_restart_worker] * 3,
    *[partition_worker, corrupt_map_output, fail_task] * 2,
    *[slow_down_worker, fail_all_tasks, block_shuffle_client, block_shuffle_server, hang_task],
]


def crash_coordinator(coordinator):
    coordinator.is_alive = False
    sleep(0)


def partition_coordinator(coordinator):
    """Make `coordinator` a zombie: it is replaced, stalls for a short or a long time, and then continues."""
    loop = coordinator.loop
    if not coordinator.partition_time:
        coordinator.partition_time = loop.now
        loop.call_later(25, setattr, coordinator, "is_alive", False)
        coordinator.job.partitioned_epochs.add(coordinator.epoch)
        sleep(loop.rng.choice([0, 11.1, 11.5, 12, 14, 20]) + loop.rng.random())


def fail_request(coordinator):
    coordinator.store_error_phase = coordinator.loop.rng.choice(["before", "after"])
    coordinator.job.allowed_errors.add(STORE_ERROR)


def drop_upload(coordinator):
    if uploads := coordinator.cluster.store.uploads:
        del uploads[coordinator.loop.rng.choice(list(uploads))]


def suspend_job(coordinator):
    coordinator.job.stop_request = coordinator.job.stop_request or StopRequest("suspend")
    coordinator.job.enqueue_reconcile()


def exceed_deadline(coordinator):
    coordinator.job.stop_request = StopRequest("fail", DEADLINE_ERROR)
    coordinator.job.allowed_errors.add(DEADLINE_ERROR)
    coordinator.job.enqueue_reconcile()


def delete_job(coordinator):
    """Delete the job of `coordinator` without a grace period."""
    coordinator.job.is_finished = True
    coordinator.job.delete_pods(graceful=False)
    crash_coordinator(coordinator)


# These are injected between two of a coordinator's requests to the store.
STORE_FAULTS = [
    *[crash_coordinator, partition_coordinator] * 4,
    *[drop_upload] * 3,
    *[suspend_job] * 2,
    fail_request,
    exceed_deadline,
    delete_job,
]
