import pytest

from podfold.coordinator.scheduling.events import SendHeartbeat, StageSubmission
from podfold.coordinator.scheduling.status import IDLE_TIMEOUT_SECONDS
from podfold.schema.tasks import TaskFailure
from podfold.schema.worker_protocol import HeartbeatResponse
from tests.scheduling.harness import SchedulerHarness, build_plan


@pytest.mark.parametrize(
    ("workers", "slots", "maps", "running"),
    [
        ("m1 m2", 2, 2, {"m1": "map0", "m2": "map1"}),
        ("r1 m1", 1, 1, {"m1": "map0"}),
        ("m1 r1", 1, 2, {"m1": "map0"}),
        ("m1 r1", 1, 3, {"m1": "map0", "r1": "map1"}),
        ("r1", 1, 1, {"r1": "map0"}),
        ("c1", 1, 1, {}),
    ],
)
def test_maps_spread_over_mappers_and_use_other_roles_only_beyond_one_wave(workers, slots, maps, running):
    assert SchedulerHarness(workers, maps, 1, slots=slots).get_running_tasks() == running


def test_the_coordinators_slot_runs_tasks_only_without_schedulable_workers():
    harness = SchedulerHarness("c1", 2, 1)
    harness.sync_workers(no_schedulable_workers=True)
    harness.register_worker("c1")
    assert harness.get_running_tasks() == {"c1": "map0"}
    harness.sync_workers(no_schedulable_workers=False)
    harness.finish_tasks("c1")
    assert harness.get_running_tasks() == {}
    assert harness.status.desired_mappers == 1


def test_no_reduce_takes_a_slot_before_the_last_map_is_done():
    harness = SchedulerHarness("m1 m2 r1", 2, 1)
    harness.finish_tasks("m1")
    assert harness.get_running_tasks() == {"m2": "map1"}
    harness.finish_tasks("m2")
    assert harness.get_running_tasks() == {"r1": "reduce0"}


def test_a_reduce_goes_to_the_worker_that_prefetched_it_one_wave_ahead():
    harness = SchedulerHarness("m1 r1 r2", 1, 3)
    prefetch = {name: harness.build_heartbeat_request(name).prefetch_partitions for name in harness.workers}
    assert prefetch == {"m1": (), "r1": (0,), "r2": (1,)}
    harness.finish_tasks("m1")
    assert harness.get_running_tasks() == {"r1": "reduce0", "r2": "reduce1"}
    harness.advance_time(1)
    assert harness.build_heartbeat_request("r1").prefetch_partitions == (2,)


def test_a_reducer_that_registers_late_takes_over_the_prefetch():
    harness = SchedulerHarness("m1", 1, 1)
    assert harness.build_heartbeat_request("m1").prefetch_partitions == (0,)
    harness.add_workers("r1")
    harness.finish_tasks("m1")
    assert harness.get_running_tasks() == {"r1": "reduce0"}


def test_a_split_that_is_read_again_goes_back_to_its_worker():
    harness = SchedulerHarness(
        "m1 m2", 0, 0, submission=StageSubmission(build_plan(2, 0, final=False, cache_input=True), b"", {})
    )
    first = harness.get_running_tasks()
    harness.finish_tasks("m2", "m1")
    harness.send_event("submit_stage", StageSubmission(build_plan(2, 0, number=2), b"", {}))
    assert harness.get_running_tasks() == first


def test_a_heartbeat_request_carries_only_what_the_worker_lacks():
    harness = SchedulerHarness("m1 r1", 2, 1)
    harness.finish_tasks("m1", "m1")
    assert (
        harness.build_heartbeat_request("r1").stage.number,
        len(harness.build_heartbeat_request("r1").locations),
    ) == (1, 2)
    harness.send_event("handle_heartbeat", "r1", HeartbeatResponse(1, 1, (), ()))
    request = harness.build_heartbeat_request("r1")
    assert (request.stage, request.location_offset, [location.index for location in request.locations]) == (
        None,
        1,
        [1],
    )


def test_a_finished_map_triggers_heartbeats_only_for_workers_whose_tasks_changed():
    harness = SchedulerHarness("m1 m2 r1", 4, 1)
    harness.commands.clear()
    harness.finish_tasks("m1")
    assert {command.uid for command in harness.list_commands(SendHeartbeat)} == {"m1"}


ONLY_MAPPERS_MAP = {"mapper": ("reducer", "coordinator")}


def test_maps_wait_for_an_eligible_worker_and_so_do_their_retries_and_speculative_attempts():
    harness = SchedulerHarness("c1 r1", 4, 1, excluded_roles=ONLY_MAPPERS_MAP)
    harness.sync_workers(no_schedulable_workers=True)
    harness.register_worker("c1")
    assert harness.get_running_tasks() == {}
    harness.add_workers("m1")
    harness.complete_attempt("m1", TaskFailure("It raised.", is_retryable=True))
    assert harness.get_running_tasks() == {"m1": "map0"}
    harness.finish_tasks("m1", "m1", "m1")
    harness.advance_time(30, stalled=["m1"])
    assert harness.get_running_tasks() == {"m1": "map3"}


def test_reduces_neither_run_nor_prefetch_on_an_excluded_worker():
    harness = SchedulerHarness("m1", 1, 1, excluded_roles={"reducer": ("mapper",)})
    assert harness.build_heartbeat_request("m1").prefetch_partitions == ()
    harness.finish_tasks("m1")
    assert harness.get_running_tasks() == {}
    harness.add_workers("r1")
    assert harness.get_running_tasks() == {"r1": "reduce0"}


@pytest.mark.parametrize(
    ("excluded_roles", "expected_idle", "desired_reducers"),
    [(ONLY_MAPPERS_MAP, ("r1",), 0), (ONLY_MAPPERS_MAP | {"reducer": ("mapper",)}, (), 1)],
)
def test_a_reducer_frees_its_quota_for_the_first_mapper_if_mappers_can_reduce(
    excluded_roles, expected_idle, desired_reducers
):
    harness = SchedulerHarness("r1", 1, 1, excluded_roles=excluded_roles)
    harness.advance_time(IDLE_TIMEOUT_SECONDS - 1)
    assert (harness.status.idle_workers, harness.status.desired_reducers) == ((), 1)
    harness.advance_time(1)
    assert (harness.status.idle_workers, harness.status.desired_reducers) == (expected_idle, desired_reducers)


def test_the_last_irreplaceable_reducer_is_kept_for_later_stages():
    submission = StageSubmission(build_plan(1, 0, final=False), b"", {})
    harness = SchedulerHarness(
        "m1 r1 r2", 0, 0, submission=submission, excluded_roles={"reducer": ("mapper",)}
    )
    harness.advance_time(60)
    assert harness.status.idle_workers == ("r2",)
