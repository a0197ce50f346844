"""Pod failures and liveness detection: what counts toward backoffLimit, and how pods are replaced."""

import pytest
from msgspec.structs import replace

from tests.operator.state_builders import (
    COORDINATOR_POD,
    DELETED_PATCH,
    EVICTED_PATCH,
    build_conditions_patch,
    build_connection,
    build_container_patch,
    build_failing_connection,
    build_job,
    build_pod,
    build_restarted_patch,
    build_started_job,
    build_terminated_state,
    build_waiting_patch,
    compute_plan,
    get_condition_reasons,
    get_created_names,
    get_deleted_names,
    get_event_reasons,
)

KILLED_PATCH = build_container_patch(build_terminated_state(137))
FAILED_PATCH = {"status": {"phase": "Failed"}}


def compute_running_plan(*pods, status=None, **spec):
    return compute_plan(
        build_started_job("Running", status, **spec), COORDINATOR_POD, *pods, connection=build_connection()
    )


@pytest.mark.parametrize(
    ("patches", "expected_text"),
    [
        ([build_restarted_patch(code=137, reason="OOMKilled")], "raise spec.mappers.resources.limits.memory"),
        ([build_restarted_patch(message="Segmentation fault")], "Segmentation fault"),
        (
            [build_container_patch({"waiting": {"reason": "CrashLoopBackOff"}}, build_terminated_state())],
            "status 1",
        ),
        ([EVICTED_PATCH], "raise spec.mappers.scratch"),
        ([EVICTED_PATCH, build_container_patch(build_terminated_state(143))], "raise spec.mappers.scratch"),
        ([EVICTED_PATCH, DELETED_PATCH], "raise spec.mappers.scratch"),
    ],
)
def test_failure_is_counted_once_and_sent_to_coordinator(patches, expected_text):
    mapper = build_pod("mapper-1", *patches)
    plan = compute_running_plan(mapper)
    [failure] = plan.sync_target.request.worker_failures
    assert (failure.uid, failure.restart_count, plan.status.failures, get_event_reasons(plan)) == (
        "mapper-1",
        0,
        1,
        ["PodFailed"],
    )
    assert expected_text in failure.message

    second_plan = compute_plan(build_job(plan.status), COORDINATOR_POD, mapper)
    assert (second_plan.status.failures, second_plan.events) == (1, [])
    plan_after_deletion = compute_plan(build_job(plan.status), COORDINATOR_POD)
    assert (
        plan_after_deletion.status.failures,
        plan_after_deletion.status.controller_state.counted_failures,
    ) == (1, {})


def test_each_container_restart_is_counted_and_pod_is_retained():
    status = None
    for patch in (
        build_container_patch(build_terminated_state()),
        build_restarted_patch(1),
        build_container_patch(build_terminated_state(), build_terminated_state(), 1),
        build_restarted_patch(2),
    ):
        plan = compute_plan(
            build_job(status) if status else build_started_job("Running"),
            COORDINATOR_POD,
            build_pod("mapper-1", patch),
        )
        status = plan.status
        assert plan.deletions == []
    assert status.failures == 2


@pytest.mark.parametrize("name", ["mapper-1", "coordinator-1"])
@pytest.mark.parametrize(
    "patches",
    [
        [DELETED_PATCH],
        [DELETED_PATCH, KILLED_PATCH],
        [
            KILLED_PATCH,
            FAILED_PATCH,
            build_conditions_patch(("DisruptionTarget", "True", "PreemptionByScheduler")),
        ],
        [EVICTED_PATCH, build_conditions_patch(("DisruptionTarget", "True", "TerminationByKubelet"))],
        [build_container_patch(build_terminated_state(255, "Unknown")), FAILED_PATCH],
        [build_container_patch(build_terminated_state(143)), FAILED_PATCH],
        [build_waiting_patch(), {"status": {"phase": "Failed", "reason": "OutOfcpu"}}],
    ],
)
def test_disrupted_pod_is_replaced_without_counting_failure(name, patches):
    pods = {"coordinator-1": COORDINATOR_POD, name: build_pod(name, *patches)}.values()
    plan = compute_plan(build_started_job("Running", backoffLimit=0), *pods, connection=build_connection())
    assert (plan.status.failures, get_created_names(plan)) == (0, [name.replace("1", "2")])


def test_coordinator_crash_is_detected_despite_running_sidecar():
    statuses = [
        {"name": "proxy", "state": {"running": {}}},
        {"name": "podfold", "state": build_terminated_state(137, "OOMKilled")},
    ]
    plan = compute_plan(
        build_started_job("Running"), build_pod("coordinator-1", {"status": {"containerStatuses": statuses}})
    )
    assert (get_deleted_names(plan), get_created_names(plan), plan.status.epoch) == (
        ["coordinator-1"],
        ["coordinator-2"],
        2,
    )
    assert "spec.coordinator.resources" in plan.events[0].message


def test_init_container_failure_is_counted():
    init_patch = {
        "status": {"initContainerStatuses": [{"name": "fetch", "state": build_terminated_state(3)}]}
    }
    plan = compute_plan(
        build_started_job("Pending", backoffLimit=0),
        build_pod("coordinator-1", build_waiting_patch("PodInitializing"), init_patch, FAILED_PATCH),
    )
    assert get_condition_reasons(plan)["Failed"] == "BackoffLimitExceeded"
    assert "container fetch exited with status 3" in plan.status.message


@pytest.mark.parametrize(("backoff_limit", "is_stopped"), [(2, False), (1, True)])
def test_job_stops_when_failures_exceed_backoff_limit(backoff_limit, is_stopped):
    plan = compute_running_plan(
        build_pod("mapper-1", build_restarted_patch(reason="OOMKilled")),
        status={"failures": 1},
        backoffLimit=backoff_limit,
    )
    assert (plan.sync_target.request.stop is not None, "limits.memory" in plan.status.message) == (
        is_stopped,
        is_stopped,
    )


def test_failing_job_creates_one_more_coordinator_for_cleanup():
    first_plan = compute_plan(
        build_started_job("Running", backoffLimit=0), build_pod("coordinator-1", KILLED_PATCH)
    )
    assert get_created_names(first_plan) == ["coordinator-2"]
    second_plan = compute_plan(
        build_job(first_plan.status, backoffLimit=0), build_pod("coordinator-2", KILLED_PATCH)
    )
    assert (get_condition_reasons(second_plan)["Failed"], second_plan.creations) == (
        "BackoffLimitExceeded",
        (),
    )


def test_unhealthy_worker_is_replaced_on_another_node():
    plan = compute_plan(
        build_started_job("Running"),
        COORDINATOR_POD,
        build_pod("mapper-1"),
        connection=build_connection(unhealthy_workers=("mapper-1",)),
    )
    assert (get_deleted_names(plan), get_created_names(plan)) == (["mapper-1"], ["mapper-2"])
    assert (plan.status.controller_state.avoided_nodes, plan.status.failures) == (["node1"], 0)


@pytest.mark.parametrize(
    ("previous_count", "connection", "is_replaced"),
    [
        (0, build_connection(failing_seconds=9), False),
        (0, build_connection(failing_seconds=10), True),
        (2, build_connection(failing_seconds=39), False),
        (2, build_connection(failing_seconds=40), True),
        (0, build_connection(failing_seconds=99)._replace(is_failing=False), False),
        (0, build_failing_connection(29), False),
        (0, build_failing_connection(30), True),
    ],
)
def test_coordinator_heartbeat_timeout_doubles_with_each_replacement(previous_count, connection, is_replaced):
    running_job = build_started_job("Running", {"ledger": {"silentCoordinators": previous_count}})
    plan = compute_plan(
        running_job, COORDINATOR_POD, build_pod("mapper-1"), build_pod("reducer-1"), connection=connection
    )
    assert (get_deleted_names(plan), get_created_names(plan)) == (
        ["coordinator-1"] * is_replaced,
        ["coordinator-2"] * is_replaced,
    )
    assert (plan.status.controller_state.unresponsive_coordinator_count, plan.status.failures) == (
        previous_count + is_replaced,
        0,
    )
    assert plan.status.controller_state.avoided_nodes == ["node1"] * is_replaced


def test_workers_on_unreachable_coordinator_node_are_replaced():
    pods = COORDINATOR_POD, build_pod("mapper-1"), build_pod("reducer-1", {"spec": {"nodeName": "node2"}})
    connection = build_connection(failing_seconds=7)._replace(is_node_unreachable=True)
    plan = compute_plan(build_started_job("Running"), *pods, connection=connection)
    assert (get_deleted_names(plan), get_created_names(plan)) == (
        ["coordinator-1", "mapper-1"],
        ["coordinator-2"],
    )
    assert get_created_names(
        compute_plan(build_job(plan.status), build_pod("coordinator-2", build_waiting_patch()), pods[2])
    ) == ["mapper-2"]


def test_coordinator_is_replaced_if_node_is_lost_before_first_response():
    lost_pod = build_pod(
        "coordinator-1", build_conditions_patch(("Ready", "False"), ("ContainersReady", "True"))
    )
    assert get_created_names(
        compute_plan(build_started_job("Pending"), lost_pod, connection=build_failing_connection(40))
    ) == ["coordinator-2"]


@pytest.mark.parametrize(("waited_seconds", "expected_creations"), [(29, []), (30, ["mapper-2"])])
def test_pod_not_acknowledged_by_kubelet_is_replaced(waited_seconds, expected_creations):
    mapper = build_pod("mapper-1", build_waiting_patch(age_seconds=waited_seconds))
    assert (
        get_created_names(
            compute_running_plan(replace(mapper, status=replace(mapper.status, start_time=None)))
        )
        == expected_creations
    )


def test_coordinator_of_earlier_epoch_is_ignored_and_deleted():
    plan = compute_plan(
        build_started_job("Running", {"epoch": 2}),
        COORDINATOR_POD,
        build_pod("coordinator-2"),
        connection=build_connection("succeeded"),
    )
    assert (plan.status.phase, get_deleted_names(plan), plan.sync_target.epoch) == (
        "Running",
        ["coordinator-1"],
        2,
    )
