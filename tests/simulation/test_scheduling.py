"""Speculation, retries and pod roles, for jobs with scripted task behavior."""

from collections import Counter
from contextlib import closing

import pytest

from podfold.job.aggregates import Sum
from podfold.job.step import Step
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.tasks import MapTask, TaskFailure
from tests.simulation.cluster import SimulatedCluster, SimulatedJob
from tests.simulation.event_loop import SimulatedEventLoop
from tests.simulation.invariants import OUTPUT_URL, InvariantChecker
from tests.simulation.scenario import INPUT_URL, JOB_TIMEOUT_SECONDS, SPLIT_BYTES
from tests.simulation.worker import TASK_ERROR


@pytest.fixture(params=range(3))
def loop(request):
    with closing(SimulatedEventLoop(seed=request.param)) as loop:
        yield loop


def run_job(loop, map_count, get_map_seconds, *, max_attempts=4, **job_fields):
    """Run a job on two mappers and a reducer. Return it, and the number of attempts of each map."""
    cluster = SimulatedCluster(loop, InvariantChecker, min_interval_seconds=0.25)
    cluster.store.put(INPUT_URL, b"", size=map_count * SPLIT_BYTES)
    input_spec = InputSpec([INPUT_URL], split_size=SPLIT_BYTES)
    spec = JobSpec(Code(module="job"), input_spec, OutputSpec(OUTPUT_URL), 1, max_attempts=max_attempts)

    def get_task_seconds(task):
        return get_map_seconds(task) if isinstance(task, MapTask) else 0.1

    replicas = {"mapper": 2, "reducer": 1}
    job = SimulatedJob(cluster, "run", spec, [Step(reducer=Sum())], get_task_seconds, replicas, **job_fields)
    job.allowed_errors.add(TASK_ERROR)
    job.start()
    assert loop.run_until(lambda: job.is_finished, JOB_TIMEOUT_SECONDS), "The job hangs."
    attempt_counts = Counter(int(name.split("-")[2]) for name in job.started_attempts if "-map-" in name)
    return job, [attempt_counts[index] for index in range(map_count)]


@pytest.mark.parametrize("map_count", [1, 3])
@pytest.mark.parametrize("max_attempts", [2, 3, 4])
def test_a_map_that_stalls_and_then_raises_fails_after_max_attempts(loop, map_count, max_attempts):
    job, attempt_counts = run_job(
        loop,
        map_count,
        lambda task: 5 if task.index == 0 else 0.1,
        max_attempts=max_attempts,
        record_seconds=5,
        get_failure=lambda task: task.index == 0 and TaskFailure(TASK_ERROR, is_retryable=True),
    )
    assert (job.report.state, attempt_counts[0]) == ("failed", max_attempts)


@pytest.mark.parametrize(
    ("record_seconds", "map_seconds"),
    [(4, [12]), (4, [4, 4, 4]), (4, [12, 4]), (0.1, [200]), (0.1, [100, 20, 60])],
)
def test_healthy_maps_with_slow_records_run_once(loop, record_seconds, map_seconds):
    job, attempt_counts = run_job(
        loop, len(map_seconds), lambda task: map_seconds[task.index], record_seconds=record_seconds
    )
    assert (job.report.state, job.report.speculative_attempts) == ("succeeded", 0)
    assert attempt_counts == [1] * len(map_seconds)


def test_a_stalled_map_among_fast_maps_gets_a_speculative_attempt(loop):
    job, attempt_counts = run_job(
        loop, 4, lambda task: 500 if task.attempt == "step1-map-00000-1-1" else 0.1, record_seconds=500
    )
    assert (job.report.state, job.report.speculative_attempts) == ("succeeded", 1)
    assert attempt_counts == [2, 1, 1, 1]
    assert loop.now < 10


@pytest.mark.parametrize(("is_transient", "state"), [(True, "succeeded"), (False, "failed")])
def test_only_transient_errors_are_retried_beyond_an_outage_of_20_seconds(loop, is_transient, state):
    failure = TaskFailure(TASK_ERROR, is_retryable=True, is_transient=is_transient)
    job, _ = run_job(loop, 6, lambda task: 0.1, get_failure=lambda task: loop.now < 21 and failure)
    assert job.report.state == state
    assert is_transient or loop.now < 5


def test_no_map_runs_on_an_excluded_role_while_the_mappers_are_busy(loop):
    excluded_roles = {"mapper": ("reducer", "coordinator")}
    job, attempt_counts = run_job(loop, 9, lambda task: 2, excluded_roles=excluded_roles)
    assert (job.report.state, attempt_counts) == ("succeeded", [1] * 9)
    assert loop.now >= 2 * 9 / 2
