"""Generates jobs and a fault schedule from a seed, runs them, and checks the final state."""

from contextlib import closing

import msgspec

from podfold.coordinator.output.lease import LEASE_DURATION_SECONDS
from podfold.job.aggregates import Sum
from podfold.job.step import Step
from podfold.schema.files import SUCCESS_FILE
from podfold.schema.history import OutputFile, SuccessManifest
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from tests.simulation import faults
from tests.simulation.cluster import SimulatedCluster, SimulatedJob
from tests.simulation.event_loop import SimulatedEventLoop
from tests.simulation.invariants import OUTPUT_URL, USER_FILE, InvariantChecker
from tests.simulation.store import compute_checksum
from tests.simulation.worker import PartContents

INPUT_URL = "sim://in/data"
SPLIT_BYTES = 1 << 21

# More than ten times the total duration of the faults of any scenario.
JOB_TIMEOUT_SECONDS = 2000

DIRECTORY_CONFLICT_ERRORS = {"Another job", "is not empty"}


def find_failure(seed):
    """Run `seed`, and return a description of its failure, or None."""
    try:
        run_seed(seed)
    except Exception as error:
        return f"{error!r}  Replay: python -m tests.simulation --seed {seed}"
    return None


def run_seed(seed, *, trace=False):
    """Run the scenario of `seed`, and return its cluster. A violated invariant raises AssertionError."""
    with closing(SimulatedEventLoop(seed, trace=trace)) as loop:
        cluster = SimulatedCluster(loop, InvariantChecker)
        cluster.network_fault_probability = loop.rng.choice([0, 0, 0.05, 0.2])
        cluster.store.put(INPUT_URL, b"", size=loop.rng.randint(1, 5) * SPLIT_BYTES)
        overwrite = loop.sample_boolean(0.5)
        if overwrite:
            _write_previous_result(cluster.checker.directory, part_count=loop.rng.randint(1, 4))

        jobs = [_create_random_job(cluster, "first", overwrite)]
        jobs[0].start()
        if loop.sample_boolean(0.15):
            jobs.append(_create_random_job(cluster, "another", overwrite))
            loop.call_later(loop.rng.choice([0, 0.03, loop.rng.uniform(0, 8)]), jobs[1].start)
            for job in jobs:
                job.allowed_errors |= DIRECTORY_CONFLICT_ERRORS
        _schedule_faults(cluster, jobs[0])
        assert loop.run_until(lambda: jobs[0].is_finished and jobs[-1].is_finished, JOB_TIMEOUT_SECONDS), (
            "The job hangs."
        )

        _check_cleanup(cluster)
        assert not overwrite or cluster.checker.directory.get(USER_FILE)
        return cluster


def _create_random_job(cluster, run_id, overwrite):
    rng = cluster.loop.rng
    steps = [
        rng.choice([Step(), Step(reducer=Sum(), partitions=3, total_order=True)])
        if rng.random() < 0.3
        else Step(reducer=Sum(), partitions=rng.randint(1, 4))
        for _ in range(rng.choice([1, 1, 1, 2, 3]))
    ]

    def generate_steps():
        for step in steps:
            _ = yield step

    spec = _build_spec(
        overwrite,
        max_attempts=rng.choice([1, 4, 4]),
        task_timeout_seconds=15,
        speculation=rng.random() < 0.8,
    )
    mapper_count, reducer_count = rng.choice([(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (3, 1)])
    replicas = {"mapper": mapper_count, "reducer": reducer_count}
    # A role's tasks can be excluded from the other roles only if that role has its own pods.
    excluded_roles = {
        role: (other_role, "coordinator")
        for role, other_role in (("mapper", "reducer"), ("reducer", "mapper"))
        if replicas[role] and rng.random() < 0.25
    }
    return SimulatedJob(
        cluster,
        run_id,
        spec,
        generate_steps if rng.random() < 0.2 else steps,
        get_task_seconds=lambda task: rng.uniform(0.1, 1.5),
        replicas=replicas,
        slot_count=rng.randint(1, 2),
        is_deterministic=rng.random() < 0.4,
        excluded_roles=excluded_roles,
    )


def _build_spec(overwrite, **spec_fields):
    input_spec = InputSpec([INPUT_URL], split_size=SPLIT_BYTES)
    return JobSpec(Code(module="job"), input_spec, OutputSpec(OUTPUT_URL, overwrite=overwrite), **spec_fields)


def _schedule_faults(cluster, job):
    loop, rng = cluster.loop, cluster.loop.rng

    def inject_worker_fault(fault):
        if job.workers:
            worker = rng.choice(list(job.workers.values()))
            loop.log("FAULT", fault.__name__, worker)
            fault(job, worker)

    for _ in range(rng.randint(0, 4)):
        loop.call_later(rng.uniform(0.5, 7), inject_worker_fault, rng.choice(faults.WORKER_FAULTS))
    request_index = 0
    for _ in range(rng.randint(0, 4)):
        # Faults occur in bursts, so that one can interrupt the recovery from another.
        request_index += rng.randrange(rng.choice([5, 20, 40]))
        cluster.store_faults[request_index] = rng.choice(faults.STORE_FAULTS)


def _check_cleanup(cluster):
    """Check that the jobs have cleaned up, or that a later run in the directory does it for them."""
    loop, checker = cluster.loop, cluster.checker
    cluster.store_faults.clear()
    loop.advance_time(LEASE_DURATION_SECONDS + 30)
    checker.check_result()
    jobs = list(cluster.jobs.values())
    if any(job.report and job.report.state == "succeeded" for job in jobs) and len(jobs) == 1:
        assert checker.directory.get(SUCCESS_FILE), "The result was deleted after the job had succeeded."
    if all(job.report and not job.allowed_errors and job.last_epoch == 1 for job in jobs):
        checker.check_no_orphans()
        return
    later_job = SimulatedJob(
        cluster,
        "later",
        _build_spec(overwrite=True),
        [Step()],
        lambda task: 0.01,
        {"mapper": 0, "reducer": 0},
    )
    later_job.start()
    assert loop.run_until(lambda: later_job.is_finished, JOB_TIMEOUT_SECONDS), "The later run hangs."
    assert checker.check_result().run == "later"
    checker.check_no_orphans()


def _write_previous_result(directory, part_count):
    files = []
    for index in range(part_count):
        name, data = f"part-{index:05}", msgspec.json.encode(PartContents("earlier", index, frozenset()))
        directory.put(name, data)
        files.append(OutputFile(name=name, size=len(data), checksum=compute_checksum(data)))
    manifest = SuccessManifest(run="earlier", files=tuple(files), counters={})
    directory.put(SUCCESS_FILE, msgspec.json.encode(manifest))
    directory.put(USER_FILE, b"User data.")
