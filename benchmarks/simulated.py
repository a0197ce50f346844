"""Measures the scheduler at scale on the tests' simulated cluster: `python -m benchmarks.simulated`."""

import resource

from tests.simulation.scale import ScaleResult, run_ten_terabytes


def print_duration(title: str, outcome: ScaleResult) -> None:
    map_count, reduce_count = outcome.job.task_counts[1]
    print(
        f"{title}: {outcome.seconds:,.0f} simulated s, {outcome.ratio:.3f} times the ideal "
        f"({map_count:,} maps, {reduce_count:,} reduces, {len(outcome.job.started_attempts):,} attempts)"
    )


def main() -> None:
    # This runs first, so that the process's peak RSS is that of this run.
    cluster = run_ten_terabytes(
        server_count=1000, partition_count=2000, min_interval_seconds=0.2, timed=True
    ).cluster
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6
    print(
        f"1,000 workers, 10,000 maps, 2,000 reduces: {cluster.event_count:,} events, "
        f"{cluster.event_count / cluster.scheduler_seconds:,.0f} per CPU second of the scheduler; "
        f"peak memory {peak_megabytes:.0f} MB, with the simulated workers"
    )
    print_duration("10 TB on 20 servers", run_ten_terabytes(server_count=20, partition_count=None))
    print_duration(
        "The same, with two servers lost and one slow",
        run_ten_terabytes(
            server_count=20, partition_count=None, loss_fractions=(0.5, 0.9), slow_server_count=1
        ),
    )


if __name__ == "__main__":
    main()
