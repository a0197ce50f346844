import pytest

from podfold.coordinator.scheduling.events import ResultAccepted, StageCompleted
from podfold.schema.tasks import TaskFailure, TaskSuccess
from podfold.schema.worker_protocol import AttemptProgress, compute_map_output_digest
from tests.scheduling.harness import SchedulerHarness


@pytest.mark.parametrize(
    ("seconds", "progress", "is_speculated"),
    [
        (2, {"stalled": ["m2"]}, False),
        (3, {"stalled": ["m2"]}, True),
        (3, {"fraction": 0.1}, True),
        (3, {"fraction": 0.5}, False),
        (20, {"fraction": 0.95}, False),
    ],
)
def test_a_speculative_attempt_starts_only_if_it_should_finish_first(seconds, progress, is_speculated):
    harness = SchedulerHarness("m1 m2", 2, 0)
    harness.finish_tasks("m1")
    harness.advance_time(seconds, **progress)
    assert harness.get_running_tasks() == {"m2": "map1"} | ({"m1": "map1"} if is_speculated else {})


def test_a_long_task_without_a_finished_peer_is_not_speculated():
    harness = SchedulerHarness("m1 m2", 1, 0)
    harness.advance_time(60, fraction=0.01)
    assert harness.get_running_tasks() == {"m1": "map0"}


def create_harness_with_finished_peer(workers="m1 m2", **settings):
    """Return a harness in which map0 runs on m1, and map1 has finished on m2 at once."""
    harness = SchedulerHarness(workers, 2, 0, **settings)
    harness.finish_tasks("m2")
    return harness


def test_a_stalled_task_without_a_finished_peer_is_not_speculated():
    harness = SchedulerHarness("m1 m2", 1, 0)
    harness.advance_time(60, stalled=["m1"])
    assert harness.get_running_tasks() == {"m1": "map0"}


def test_a_task_that_progresses_within_one_block_of_input_is_not_speculated():
    harness = create_harness_with_finished_peer()
    harness.advance_time(60, fraction=0)
    assert harness.get_running_tasks() == {"m1": "map0"}


@pytest.mark.parametrize(("pause_seconds", "is_speculated"), [(10, False), (11, True)])
def test_a_pause_is_a_stall_only_if_it_far_exceeds_those_of_peers(pause_seconds, is_speculated):
    harness = SchedulerHarness("m1 m2", 2, 0)
    harness.advance_time(4, stalled=["m2"])
    harness.finish_tasks("m2")
    harness.advance_time(1)
    harness.advance_time(pause_seconds + 1, stalled=["m1"])
    assert ("m2" in harness.get_running_tasks()) == is_speculated


@pytest.mark.parametrize(("input_bytes", "is_speculated"), [(1000, True), (100_000, False)])
def test_a_reduce_is_compared_with_its_peers_by_input_size(input_bytes, is_speculated):
    harness = SchedulerHarness("m1 r1 r2", 1, 2)
    harness.finish_tasks("m1")
    harness.advance_time(1, fraction=0)
    harness.complete_attempt(
        "r2", TaskSuccess({}, compute_map_output_digest(harness.checksums.items()), input_bytes=1000)
    )
    harness.advance_time(4, fraction=0)
    attempt = harness.get_attempts("r1")["reduce0"]
    harness.send_heartbeat("r1", [AttemptProgress(attempt, 0.05, 99, True, input_bytes=input_bytes)])
    harness.send_event("handle_tick")
    assert ("r2" in harness.get_running_tasks()) == is_speculated


def test_speculation_can_be_turned_off():
    harness = create_harness_with_finished_peer(speculation=False)
    harness.advance_time(60, stalled=["m1"])
    assert harness.get_running_tasks() == {"m1": "map0"}


@pytest.mark.parametrize("first_worker", ["r1", "m1"])
def test_the_first_attempt_of_a_reduce_to_finish_is_accepted_and_the_other_is_stopped(first_worker):
    harness = SchedulerHarness("m1 r1 r2", 1, 2)
    harness.finish_tasks("m1", "r2")
    harness.remove_worker("r2")
    harness.advance_time(3, stalled=["r1"])
    assert harness.get_running_tasks() == {"m1": "reduce0", "r1": "reduce0"}
    harness.finish_tasks(first_worker)
    assert (harness.get_running_tasks(), len(harness.list_commands(ResultAccepted))) == ({}, 2)
    assert not harness.list_commands(StageCompleted)[0].has_no_orphan_uploads


def test_a_failed_speculative_attempt_neither_aborts_the_job_nor_is_repeated():
    harness = create_harness_with_finished_peer(max_attempts=1)
    harness.advance_time(3, stalled=["m1"])
    harness.complete_attempt("m2", TaskFailure("It raised.", is_retryable=True))
    harness.advance_time(3, stalled=["m1"])
    assert (harness.get_running_tasks(), harness.failure) == ({"m1": "map0"}, None)


def test_a_straggler_without_a_free_slot_requests_a_pod():
    harness = SchedulerHarness("m1", 2, 0)
    harness.finish_tasks("m1")
    harness.advance_time(3, stalled=["m1"])
    assert harness.status.desired_mappers == 2
