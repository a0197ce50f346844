import pytest

from podfold.common.limits import MAX_COUNTERS
from podfold.coordinator.scheduling.events import AttemptUpdated, RerunRequest, StageSubmission
from podfold.coordinator.scheduling.failures import MAX_UNCOUNTED_FAILURES
from podfold.schema.counters import BAD_RECORDS
from podfold.schema.operator_protocol import WorkerFailure
from podfold.schema.tasks import TaskFailure
from podfold.schema.worker_protocol import AttemptProgress
from tests.scheduling.harness import SchedulerHarness, build_plan

TASK_ERROR = TaskFailure("It raised.", is_retryable=True)
OUT_OF_MEMORY = "ran out of memory."
WORKER_FAILURE_MESSAGE = "The task's worker ran out of memory."


def test_a_task_is_tried_on_each_worker_in_turn_until_its_attempts_are_exhausted():
    harness = SchedulerHarness("m1 m2", 1, 0)
    worker_names = []
    while harness.get_running_tasks():
        worker_names += harness.get_running_tasks()
        harness.complete_attempt(worker_names[-1], TASK_ERROR)
    assert sorted(worker_names[:2]) == sorted(worker_names[2:]) == ["m1", "m2"]
    assert harness.failure == "It raised.\n(step1-map-00000 failed on 4 attempts.)"


def test_a_non_retryable_failure_stops_every_task():
    harness = SchedulerHarness("m1 m2", 2, 0)
    harness.complete_attempt("m1", TaskFailure("The input changed.", is_retryable=False))
    assert (harness.failure, harness.get_running_tasks()) == ("The input changed.", {})


@pytest.mark.parametrize(("stalled", "failure"), [((), None), (["m1"], "no progress for 5 s")])
def test_only_a_task_without_progress_times_out(stalled, failure):
    harness = SchedulerHarness("m1", 1, 0, task_timeout_seconds=5, max_attempts=1)
    harness.advance_time(30, stalled=stalled)
    assert failure in harness.failure if failure else harness.get_running_tasks() == {"m1": "map0"}


def test_a_timeout_reports_the_source_location_and_the_log():
    harness = SchedulerHarness("m1", 1, 0, task_timeout_seconds=5, max_attempts=1)
    harness.advance_time(4, stalled=["m1"])
    harness.now += 1
    harness.send_heartbeat(
        "m1",
        [
            AttemptProgress(
                harness.get_attempts("m1")["map0"], 0, 0, source_location="job.py, line 7", log="waiting"
            )
        ],
    )
    harness.send_event("handle_tick")
    assert "5 s, at job.py, line 7." in harness.failure
    assert harness.list_commands(AttemptUpdated)[-1].log == "waiting"


@pytest.mark.parametrize(("others_succeed", "expected_unhealthy"), [(True, ("m1",)), (False, ())])
def test_a_worker_is_excluded_only_if_other_workers_succeed(others_succeed, expected_unhealthy):
    harness = SchedulerHarness("m1 m2", 9, 0)
    if others_succeed:
        harness.finish_tasks("m2")
    for _ in range(3):
        harness.complete_attempt("m1", TASK_ERROR)
    assert (harness.status.unhealthy_workers, harness.failure) == (expected_unhealthy, None)
    assert ("m1" in harness.get_running_tasks()) != others_succeed


def test_a_removed_worker_counts_no_failure():
    harness = SchedulerHarness("m1 m2", 1, 0, max_attempts=1)
    harness.remove_worker("m1")
    assert (harness.get_running_tasks(), harness.failure) == ({"m2": "map0"}, None)


@pytest.mark.parametrize("worker_state", ["not yet", "restarted", "unresponsive", "left"])
def test_a_worker_failure_counts_once_whenever_it_is_reported(worker_state):
    harness = SchedulerHarness("m1", 1, 0, max_attempts=2)
    if worker_state == "restarted":
        harness.send_event("handle_worker_restart", "m1")
        harness.register_worker("m1")
    elif worker_state == "unresponsive":
        harness.advance_time(11, unresponsive=["m1"])
    elif worker_state == "left":
        harness.remove_worker("m1")
    failures = (WorkerFailure("m1", 0, OUT_OF_MEMORY),)
    harness.sync_workers(worker_failures=failures)
    harness.sync_workers(worker_failures=failures)
    assert harness.failure is None
    assert [
        event.record.message
        for event in harness.list_commands(AttemptUpdated)
        if event.record.state == "failed"
    ] == [WORKER_FAILURE_MESSAGE]

    if worker_state == "left":
        harness.add_workers("m2")
    elif worker_state != "restarted":
        harness.register_worker("m1")
    harness.sync_workers(worker_failures=(WorkerFailure(harness.workers[0], 1, OUT_OF_MEMORY),))
    assert harness.failure.startswith(WORKER_FAILURE_MESSAGE)


def test_a_worker_failure_in_one_stage_does_not_count_in_the_next():
    harness = SchedulerHarness("m1", 1, 0, max_attempts=1)
    harness.finish_tasks("m1")
    harness.map_outputs.clear()
    harness.send_event("handle_worker_restart", "m1")
    harness.register_worker("m1")
    harness.send_event("submit_stage", StageSubmission(build_plan(1, 0, number=2), b"", {}))
    harness.sync_workers(worker_failures=(WorkerFailure("m1", 0, OUT_OF_MEMORY),))
    assert (harness.get_running_tasks(), harness.failure) == ({"m1": "map0"}, None)


def test_tasks_move_after_the_heartbeat_timeout_and_the_worker_may_register_again():
    harness = SchedulerHarness("m1 m2", 1, 0, speculation=False)
    harness.advance_time(9, unresponsive=["m1"])
    assert harness.get_running_tasks() == {"m1": "map0"}
    harness.advance_time(1, unresponsive=["m1"])
    assert (harness.get_running_tasks(), harness.status.unhealthy_workers) == ({"m2": "map0"}, ("m1",))
    harness.register_worker("m1")
    assert harness.status.unhealthy_workers == ()


def test_a_pause_of_the_coordinator_causes_no_timeout():
    harness = SchedulerHarness("m1", 1, 0, task_timeout_seconds=20, max_attempts=1)
    harness.now += 60
    harness.send_event("handle_tick")
    harness.advance_time(2, stalled=["m1"])
    assert (harness.get_running_tasks(), harness.status.unhealthy_workers) == ({"m1": "map0"}, ())


@pytest.mark.parametrize(("earlier_count", "exceeds_limit"), [(0, False), (1, True)])
def test_bad_records_count_over_all_tasks_and_stages(earlier_count, exceeds_limit):
    submission = StageSubmission(build_plan(3, 0), b"", {}, earlier_bad_record_count=earlier_count)
    harness = SchedulerHarness("m1", 0, 0, max_bad_records=4, submission=submission)
    harness.finish_tasks("m1", "m1", counters={BAD_RECORDS: 2})
    assert ("--max-bad-records" in (harness.failure or "")) == exceeds_limit


def test_a_map_that_runs_again_counts_its_bad_records_once():
    harness = SchedulerHarness("m1", 1, 1, max_bad_records=2)
    harness.finish_tasks("m1", counters={BAD_RECORDS: 2})
    harness.remove_worker("m1")
    harness.add_workers("m2")
    harness.finish_tasks("m2", counters={BAD_RECORDS: 2})
    assert (harness.failure, harness.status.counters) == (None, {BAD_RECORDS: 2})


def test_too_many_counters_over_several_tasks_abort_the_stage_immediately():
    harness = SchedulerHarness("m1", 3, 0)
    harness.finish_tasks("m1", counters=dict.fromkeys(map(str, range(MAX_COUNTERS)), 1))
    harness.finish_tasks("m1", counters={"one more": 1})
    assert "counters" in harness.failure


def test_a_store_that_drops_every_upload_aborts_the_stage():
    harness = SchedulerHarness("m1", 1, 0)
    for _ in range(MAX_UNCOUNTED_FAILURES):
        harness.finish_tasks("m1")
        harness.send_event("rerun_tasks", RerunRequest([0], "The store dropped a part file."))
    assert "The store dropped" in harness.failure


def test_a_transient_failure_is_retried_after_a_growing_delay():
    harness = SchedulerHarness("m1", 1, 0)
    start_times = []
    while not harness.failure:
        if harness.get_running_tasks():
            start_times.append(harness.now)
            harness.complete_attempt(
                "m1", TaskFailure("ConnectionError", is_retryable=True, is_transient=True)
            )
        else:
            harness.advance_time(1)
    assert start_times == [0, 1, 6, 26]


def test_other_tasks_run_while_one_waits_for_its_retry():
    harness = SchedulerHarness("m1", 2, 0)
    harness.complete_attempt("m1", TaskFailure("ConnectionError", is_retryable=True, is_transient=True))
    assert harness.get_running_tasks() == {"m1": "map1"}
