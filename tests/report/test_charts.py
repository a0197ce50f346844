import itertools

import pytest

from podfold.report.charts import MAX_PARTITION_COLUMNS, MAX_TICKS, StepMetrics, build_timeline
from tests.report.history_builders import (
    START_TIME,
    build_attempt,
    build_history,
    build_saturated_step,
    build_step,
)


@pytest.mark.parametrize("seed", range(5))
def test_bars_do_not_overlap_and_lane_count_equals_slot_count(seed):
    history = build_history(build_saturated_step(200, worker_count=3, slots_per_worker=seed + 1, seed=seed))
    rows = build_timeline(history).rows
    assert sum(len(row.bars) for row in rows) == len(history.steps[0].attempts)
    for row in rows:
        assert row.lane_count == seed + 1
        assert all(
            0 <= bar.left_percent <= bar.left_percent + bar.width_percent <= 100.0001 for bar in row.bars
        )
        for first_bar, second_bar in itertools.combinations(row.bars, 2):
            assert (
                first_bar.lane_index != second_bar.lane_index
                or first_bar.attempt.ended <= second_bar.attempt.started
            )


def test_running_attempt_extends_to_the_end_and_occupies_its_lane():
    history = build_history(
        build_step(
            build_attempt(seconds=None, state="running"), build_attempt(index=1, start_offset=5, seconds=5)
        ),
        state="running",
    )
    [row] = build_timeline(history).rows
    assert [(bar.left_percent, bar.width_percent, bar.lane_index) for bar in row.bars] == [
        (0, 100, 0),
        (50, 50, 1),
    ]


@pytest.mark.parametrize(
    ("workers", "labels"),
    [
        (["job-1a-mapper-10", "job-1a-reducer-1", "job-1a-mapper-2"], ["mapper-2", "mapper-10", "reducer-1"]),
        (["job-1a-mapper-1-0", "job-1a-mapper-1-1"], ["mapper-1-0", "mapper-1-1"]),
        (["worker-1", "worker-0"], ["worker-0", "worker-1"]),
    ],
)
def test_worker_labels_are_in_natural_order_without_the_job_prefix(workers, labels):
    history = build_history(build_step(*(build_attempt(worker=worker) for worker in workers)))
    assert [row.label for row in build_timeline(history).rows] == labels


@pytest.mark.parametrize("seconds", [0, 0.3, 7, 61, 4000, 3e6])
def test_tick_labels_are_distinct_and_at_most_max_ticks(seconds):
    labels = [tick.label for tick in build_timeline(build_history(ended=START_TIME + seconds)).ticks]
    assert 1 <= len(set(labels)) == len(labels) <= MAX_TICKS


def test_partition_columns_preserve_a_single_large_partition():
    reduces = [
        build_attempt("reduce", index, input_bytes=900 if index == 1234 else 1) for index in range(2000)
    ]
    columns = StepMetrics(build_step(*reduces)).partition_columns
    assert len(columns) == MAX_PARTITION_COLUMNS
    assert [column.largest_reduce.index for column in columns if column.largest_reduce.input_bytes > 1] == [
        1234
    ]
