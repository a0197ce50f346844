import pytest

from podfold.coordinator.scheduling.events import ResultInvalidated, StageSubmission
from podfold.coordinator.scheduling.map_output_tracker import MapOutputTracker
from podfold.coordinator.scheduling.state import WorkerState
from podfold.schema.tasks import FetchFailed, TaskSuccess
from podfold.schema.worker_protocol import Endpoint, MapOutputInfo, compute_map_output_digest
from tests.scheduling.harness import SchedulerHarness, build_plan


@pytest.fixture
def reduce_phase_harness():
    """Each mapper holds one map's output, and `reduce0` is done."""
    harness = SchedulerHarness("m1 m2 r1", 2, 2)
    harness.finish_tasks("m1", "m2", counters={"drawn": 1})
    harness.finish_tasks("r1")
    assert harness.get_running_tasks() == {"r1": "reduce1"}
    return harness


def fail_fetch(harness, reducer, *hosts):
    harness.complete_attempt(
        reducer, FetchFailed("Cannot fetch.", tuple(map(harness.get_last_map_attempt, hosts)))
    )


def test_only_the_lost_output_is_recomputed(reduce_phase_harness):
    reduce_phase_harness.remove_worker("m1")
    assert reduce_phase_harness.get_running_tasks() == {"m2": "map0"}
    reduce_phase_harness.finish_tasks("m2")
    assert reduce_phase_harness.get_running_tasks() == {"r1": "reduce1"}


def test_lost_output_that_no_reduce_needs_is_not_recomputed(reduce_phase_harness):
    reduce_phase_harness.advance_time(1, has_fetched_input=True)
    reduce_phase_harness.remove_worker("m1")
    assert reduce_phase_harness.get_running_tasks() == {"r1": "reduce1"}
    reduce_phase_harness.finish_tasks("r1")
    assert [result.counters for result in reduce_phase_harness.results] == [
        {"drawn": 1},
        {"drawn": 1},
        {},
        {},
    ]


def test_a_rerun_that_differs_invalidates_finished_reduces_and_replaces_its_counters(reduce_phase_harness):
    reduce_phase_harness.remove_worker("m1")
    reduce_phase_harness.finish_tasks("m2", checksum=7, counters={"drawn": 5})
    assert reduce_phase_harness.list_commands(ResultInvalidated) == [ResultInvalidated(0)]
    while running := reduce_phase_harness.get_running_tasks():
        reduce_phase_harness.finish_tasks(*running)
    assert [result.counters.get("drawn") for result in reduce_phase_harness.results] == [5, 1, None, None]
    assert {result.checksum for result in reduce_phase_harness.results[2:]} == {
        compute_map_output_digest([(0, 7), (1, 0)])
    }


def test_a_reduce_that_read_other_output_is_not_accepted(reduce_phase_harness):
    reduce_phase_harness.complete_attempt("r1", TaskSuccess({}, checksum=123))
    assert reduce_phase_harness.get_running_tasks() == {"r1": "reduce1"}


@pytest.mark.parametrize(("has_outputs", "running"), [(True, {"r1": "reduce1"}), (False, {"m2": "map0"})])
def test_a_restart_in_place_loses_only_what_the_worker_no_longer_has(
    reduce_phase_harness, has_outputs, running
):
    fail_fetch(reduce_phase_harness, "r1", "m1")
    reduce_phase_harness.send_event("handle_worker_restart", "m1")
    assert reduce_phase_harness.get_running_tasks() == {}
    if not has_outputs:
        reduce_phase_harness.map_outputs["m1"].clear()
    reduce_phase_harness.register_worker("m1")
    assert reduce_phase_harness.get_running_tasks() == running


def test_output_that_cannot_be_fetched_from_a_live_mapper_is_recomputed_on_another_worker(
    reduce_phase_harness,
):
    fail_fetch(reduce_phase_harness, "r1", "m1")
    reduce_phase_harness.send_heartbeat("m1")
    assert reduce_phase_harness.get_running_tasks() == {"m2": "map0"}
    reduce_phase_harness.send_event("handle_worker_restart", "m1")
    reduce_phase_harness.register_worker("m1")
    assert reduce_phase_harness.get_running_tasks() == {"m2": "map0"}


def test_a_mapper_with_repeated_fetch_failures_is_excluded():
    harness = SchedulerHarness("m1", 3, 1)
    harness.finish_tasks("m1", "m1", "m1")
    harness.add_workers("r1")
    harness.complete_attempt("m1", FetchFailed("A copy was corrupt.", ()))
    for output in list(harness.map_outputs["m1"]):
        harness.complete_attempt("r1", FetchFailed("Cannot fetch.", (output.attempt,)))
        harness.send_heartbeat("m1")
        harness.finish_tasks("r1")
    assert harness.status.unhealthy_workers == ("m1",)


def test_a_reducer_that_fails_to_fetch_from_every_host_is_excluded_and_no_map_runs_again(
    reduce_phase_harness,
):
    fail_fetch(reduce_phase_harness, "r1", "m1", "m2")
    reduce_phase_harness.send_heartbeat("m1")
    reduce_phase_harness.send_heartbeat("m2")
    assert reduce_phase_harness.status.unhealthy_workers == ("r1",)
    assert list(reduce_phase_harness.get_running_tasks().values()) == ["reduce1"]


@pytest.mark.parametrize(("checksum", "reduces"), [(0, "reduce1"), (9, "reduce0 reduce1")])
def test_a_new_coordinator_recovers_map_output_and_the_accepted_results_that_match_it(checksum, reduces):
    accepted_results = {0: TaskSuccess({}, compute_map_output_digest([(0, 0)]))}
    harness = SchedulerHarness(
        "",
        0,
        0,
        slots=2,
        submission=StageSubmission(build_plan(1, 2), b"", accepted_results, is_resumed=True),
    )
    harness.map_outputs["m2"] = [MapOutputInfo(1, 0, "earlier", TaskSuccess({}, checksum))]
    harness.add_workers("m1", "m2")
    assert " ".join(sorted(" ".join(harness.get_running_tasks().values()).split())) == reduces


def test_workers_keep_their_output_until_a_new_coordinator_has_a_stage():
    harness = SchedulerHarness("m1", 1, 1)
    harness.finish_tasks("m1")
    harness.scheduler.stage = None
    harness.register_worker("m1")
    assert harness.build_heartbeat_request("m1").stage_number == 1
    harness.send_event("release_workers")
    assert harness.build_heartbeat_request("m1").stage_number is None


def test_map_output_is_recomputed_once_a_second_reducer_cannot_reach_them():
    harness = SchedulerHarness("m1 m2 r1", 2, 1, excluded_roles={"reducer": ("mapper",)})
    harness.finish_tasks("m1", "m2")
    for reducer, replacement in (("r1", "r2"), ("r2", "r3")):
        harness.complete_attempt(
            reducer,
            FetchFailed(
                "Cannot fetch.", (harness.get_last_map_attempt("m1"), harness.get_last_map_attempt("m2"))
            ),
        )
        harness.advance_time(1)
        harness.add_workers(replacement)
    assert harness.status.unhealthy_workers == ("r1",)
    assert sorted(harness.get_running_tasks().values()) == ["map0", "map1"]


def test_reported_outputs_outlive_a_stage_but_invalid_ones_are_not_recovered():
    tracker, worker = MapOutputTracker(), WorkerState(Endpoint("m1", "m1", "", "mapper"), 0)
    outputs = [MapOutputInfo(2, index, f"attempt-{index}", TaskSuccess({})) for index in range(2)]
    tracker.record_reported_outputs(worker, outputs)
    tracker.register_shuffle(1, map_count=2)
    assert tracker.list_reported_outputs(worker, 1) == []
    tracker.unregister_shuffle(1)
    tracker.register_shuffle(2, map_count=2).invalid_attempts.add("attempt-0")
    assert tracker.list_reported_outputs(worker, 2) == outputs[1:]
