import pytest

from podfold.coordinator.scheduling.events import StageSubmission
from podfold.coordinator.scheduling.status import (
    IDLE_TIMEOUT_SECONDS,
    INTERMEDIATE_STAGE_IDLE_TIMEOUT_SECONDS,
)
from podfold.schema.operator_protocol import PhaseProgress
from tests.scheduling.harness import SchedulerHarness, build_plan


def get_desired_pods(harness):
    return harness.status.desired_mappers, harness.status.desired_reducers


@pytest.mark.parametrize(
    ("workers", "slots", "maps", "reduces", "expected_pods"),
    [
        ("", 1, 5, 2, (5, 2)),
        ("", 1, 1, 0, (1, 0)),
        ("m1 r1", 1, 1, 1, (1, 1)),
        ("m1", 4, 5, 0, (2, 0)),
    ],
)
def test_desired_pods_do_not_exceed_the_task_count(workers, slots, maps, reduces, expected_pods):
    assert get_desired_pods(SchedulerHarness(workers, maps, reduces, slots=slots)) == expected_pods


def test_pods_without_tasks_or_output_are_released_and_not_requested_again():
    harness = SchedulerHarness("m1 m2 r1 r2", 1, 2)
    harness.advance_time(IDLE_TIMEOUT_SECONDS)
    assert (harness.status.idle_workers, get_desired_pods(harness)) == (("m2",), (1, 2))
    harness.finish_tasks("m1", "r1")
    harness.advance_time(IDLE_TIMEOUT_SECONDS, fraction=0.99)
    assert (set(harness.status.idle_workers), get_desired_pods(harness)) == ({"m2", "r1"}, (1, 1))


def test_idle_pods_are_retained_longer_before_the_last_stage():
    harness = SchedulerHarness(
        "m1 m2 r1", 0, 0, submission=StageSubmission(build_plan(1, 0, final=False), b"", {})
    )
    harness.advance_time(2 * IDLE_TIMEOUT_SECONDS, fraction=0.5)
    assert harness.status.idle_workers == ()
    harness.advance_time(INTERMEDIATE_STAGE_IDLE_TIMEOUT_SECONDS, fraction=0.99)
    assert set(harness.status.idle_workers) == {"m2", "r1"}


def test_progress_counts_the_work_of_running_tasks():
    harness = SchedulerHarness("m1", 4, 1)
    harness.finish_tasks("m1")
    harness.advance_time(1, fraction=0.5)
    assert (harness.status.maps, harness.status.reduces) == (
        PhaseProgress(1, 4, 0.375),
        PhaseProgress(0, 1, 0),
    )
