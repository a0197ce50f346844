"""Jobs that are far too large for a test machine, on the simulated cluster."""

from contextlib import closing
from dataclasses import dataclass

from podfold.job.aggregates import Sum
from podfold.job.step import Step
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.tasks import MapTask
from tests.simulation.cluster import SimulatedCluster, SimulatedJob
from tests.simulation.event_loop import SimulatedEventLoop
from tests.simulation.invariants import OUTPUT_URL, ResultChecker
from tests.simulation.scenario import INPUT_URL

INPUT_BYTES = 10 * 10**12
BYTES_PER_SECOND = 100 * 10**6

# The fraction of the input that is shuffled after the combiner. Reducers process it at the same rate.
SHUFFLE_FRACTION = 0.01

# The durations of tasks of equal size vary by up to this fraction in either direction.
JITTER_FRACTION = 0.1

SLOWDOWN_FACTOR = 4


@dataclass
class ScaleResult:
    seconds: float
    ideal_seconds: float  # The time for all servers to read the input, with no other work.
    cluster: SimulatedCluster
    job: SimulatedJob

    @property
    def ratio(self):
        return self.seconds / self.ideal_seconds


def run_ten_terabytes(
    server_count,
    partition_count,
    *,
    loss_fractions=(),
    slow_server_count=0,
    min_interval_seconds=2,
    timed=False,
) -> ScaleResult:
    """Run a job over 10 TB with `partitions` on `servers` workers, of which `slow` are slowed down.

    At each fraction of the ideal time in `lost_at`, one server becomes permanently unreachable.
    The remaining arguments configure the `SimulatedCluster`.
    """
    ideal_seconds = INPUT_BYTES / BYTES_PER_SECOND / server_count
    with closing(SimulatedEventLoop(seed=0)) as loop:
        cluster = SimulatedCluster(
            loop, ResultChecker, min_interval_seconds=min_interval_seconds, timed=timed
        )
        cluster.store_latency_range_seconds = (0.05, 0.05)
        cluster.store_concurrency = 16
        cluster.store.put(INPUT_URL, b"", size=INPUT_BYTES)

        def get_task_seconds(task):
            is_map = isinstance(task, MapTask)
            input_bytes = (
                task.split.size if is_map else INPUT_BYTES * SHUFFLE_FRACTION / job.task_counts[1][1]
            )
            return input_bytes / BYTES_PER_SECOND * loop.rng.uniform(1 - JITTER_FRACTION, 1 + JITTER_FRACTION)

        def partition_worker(index):
            list(job.all_workers.values())[index].partition_time = loop.now

        def slow_down_worker(index):
            list(job.all_workers.values())[index].slowdown_factor = SLOWDOWN_FACTOR

        spec = JobSpec(Code(module="job"), InputSpec([INPUT_URL]), OutputSpec(OUTPUT_URL), partition_count)
        replicas = {"mapper": server_count, "reducer": 0}
        job = SimulatedJob(
            cluster, "large", spec, [Step(reducer=Sum())], get_task_seconds, replicas, replaces_workers=False
        )
        job.start()
        for index, fraction in enumerate(loss_fractions):
            loop.call_later(fraction * ideal_seconds, partition_worker, index)
        for index in range(slow_server_count):
            loop.call_later(10, slow_down_worker, -1 - index)
        assert loop.run_until(lambda: job.is_finished, 10 * ideal_seconds)
        assert job.report.state == "succeeded"
        return ScaleResult(loop.now, ideal_seconds, cluster, job)
