"""Scheduling efficiency in simulated time, which is independent of the load on the machine."""

from tests.simulation.scale import run_ten_terabytes


def test_ten_terabytes_on_twenty_servers_take_at_most_10_percent_more_than_the_ideal():
    result = run_ten_terabytes(server_count=20, partition_count=400)
    assert result.ratio <= 1.1
    assert len(result.job.started_attempts) == sum(result.job.task_counts[1])


def test_two_lost_servers_and_a_slow_one_cost_at_most_25_percent():
    result = run_ten_terabytes(
        server_count=20, partition_count=400, loss_fractions=(0.5, 0.9), slow_server_count=1
    )
    assert result.ratio <= 1.25
