"""Pending reasons: a job that makes no progress reports the cause."""

import pytest

from podfold.schema.manifests import merge_manifests
from tests.operator.state_builders import (
    COORDINATOR_POD,
    NOW,
    build_connection,
    build_container_patch,
    build_create_error,
    build_failing_connection,
    build_job,
    build_pod,
    build_started_job,
    build_terminated_state,
    build_unscheduled_patch,
    build_waiting_patch,
    compute_plan,
    format_past_time,
    get_condition_reasons,
    get_created_names,
    get_past_time,
)

INIT_CONTAINER_PATCH = {"status": {"initContainerStatuses": [{"name": "fetch", "state": {"running": {}}}]}}
MOUNT_WARNING = 'MountVolume.SetUp failed for volume "podfold-code" : configmap "code" not found'


def build_pending_inputs(patch, role="coordinator", **fields):
    """Return the pods of a job whose `role` pod has `patch`, and the other `fields` of its observed state."""
    pending_pod = build_pod(f"{role}-1", patch)
    return [pending_pod] if role == "coordinator" else [COORDINATOR_POD, pending_pod], fields


def list_error_cases(age_seconds):
    config_error = build_waiting_patch("CreateContainerConfigError", 'secret "s3" not found', age_seconds)
    return [
        (
            build_pending_inputs(build_waiting_patch("ErrImagePull", "no such host", age_seconds)),
            "ImageUnavailable",
            "bad:1",
        ),
        (
            build_pending_inputs(build_waiting_patch("ImagePullBackOff", age_seconds=age_seconds)),
            "ImageUnavailable",
            "bad:1",
        ),
        (
            build_pending_inputs(build_waiting_patch("InvalidImageName", age_seconds=age_seconds), "mapper"),
            "ImageUnavailable",
            "bad:1",
        ),
        (build_pending_inputs(config_error), "ContainerNotCreated", 'secret "s3" not found'),
        (
            build_pending_inputs(
                build_waiting_patch(age_seconds=age_seconds),
                kubelet_warnings={"coordinator-1": MOUNT_WARNING},
            ),
            "PodNotStarted",
            '"code" not found',
        ),
        (
            (
                [],
                {
                    "create_errors": {
                        "coordinator": build_create_error("violates PodSecurity", age_seconds=age_seconds)
                    }
                },
            ),
            "PodRefused",
            "PodSecurity",
        ),
        (
            build_pending_inputs({}, connection=build_failing_connection(age_seconds)),
            "CoordinatorUnreachable",
            "NetworkPolicy",
        ),
    ]


@pytest.mark.parametrize(("inputs", "reason", "expected_text"), list_error_cases(age_seconds=299))
def test_error_is_reported_in_message_and_one_event(inputs, reason, expected_text):
    pods, fields = inputs
    plan = compute_plan(build_started_job("Pending"), *pods, **fields)
    assert (plan.status.phase, get_condition_reasons(plan)) == ("Pending", {"Reconciling": reason})
    assert expected_text in plan.status.message
    assert [(event.reason, event.message, event.is_warning) for event in plan.events] == [
        (reason, plan.status.message, True)
    ]
    assert compute_plan(build_job(plan.status), *pods, **fields).events == []


@pytest.mark.parametrize(("inputs", "_reason", "expected_text"), list_error_cases(age_seconds=300))
def test_error_fails_job_after_pending_timeout(inputs, _reason, expected_text):
    pods, fields = inputs
    plan = compute_plan(build_started_job("Pending"), *pods, **fields)
    assert "PendingTimeout" in (
        get_condition_reasons(plan).get("Failed"),
        get_condition_reasons(plan).get("FailureTarget"),
    )
    assert "pendingTimeoutSeconds" in plan.status.message
    assert expected_text in plan.status.message


@pytest.mark.parametrize(
    ("inputs", "reason", "expected_text"),
    [
        (build_pending_inputs(build_unscheduled_patch()), "Unschedulable", "Insufficient cpu"),
        (build_pending_inputs(build_unscheduled_patch(), "reducer"), "Unschedulable", "reducer"),
        (
            build_pending_inputs(build_unscheduled_patch("SchedulingGated")),
            "SchedulingGated",
            "scheduling gate",
        ),
        (
            ([], {"create_errors": {"coordinator": build_create_error(age_seconds=1000)}}),
            "QuotaExceeded",
            "limited: pods=2",
        ),
        (
            build_pending_inputs(build_waiting_patch(age_seconds=15) | {"spec": {"nodeName": ""}}),
            "NotScheduled",
            "schedulerName",
        ),
        (
            build_pending_inputs(
                merge_manifests(build_waiting_patch("PodInitializing", age_seconds=15), INIT_CONTAINER_PATCH)
            ),
            "Initializing",
            "init container fetch",
        ),
        (build_pending_inputs(build_waiting_patch(age_seconds=1000)), "Starting", "to start"),
    ],
)
def test_waiting_for_capacity_or_slow_pull_never_fails_job(inputs, reason, expected_text):
    pods, fields = inputs
    plan = compute_plan(build_started_job("Pending", pendingTimeoutSeconds=1), *pods, **fields)
    assert (plan.status.phase, get_condition_reasons(plan)) == ("Pending", {"Reconciling": reason})
    assert expected_text in plan.status.message


def test_error_is_reported_before_insufficient_capacity():
    pods = (
        COORDINATOR_POD,
        build_pod("mapper-1", build_unscheduled_patch()),
        build_pod("reducer-1", build_waiting_patch("ErrImagePull")),
    )
    assert get_condition_reasons(compute_plan(build_started_job("Pending"), *pods)) == {
        "Reconciling": "ImageUnavailable"
    }


def test_invalid_pod_fails_job_immediately():
    plan = compute_plan(
        build_started_job("Pending"),
        create_errors={"coordinator": build_create_error("unknown field", code=400)},
    )
    assert get_condition_reasons(plan)["Failed"] == "Refused"


@pytest.mark.parametrize(
    ("age_seconds", "last_failure_age_seconds", "is_retried"),
    [(0, 0, False), (1, 1, True), (53, 3, False), (60, 10, True), (9999, 15, True)],
)
def test_rejected_coordinator_is_retried_with_backoff_in_same_epoch(
    age_seconds, last_failure_age_seconds, is_retried
):
    plan = compute_plan(
        build_started_job("Pending"),
        create_errors={
            "coordinator": build_create_error(
                age_seconds=age_seconds, last_failure_age_seconds=last_failure_age_seconds
            )
        },
    )
    assert (get_created_names(plan), plan.status.epoch) == (["coordinator-1"] * is_retried, 1)


def test_repeatedly_unhealthy_workers_are_reported_then_fail_job():
    def plan_with_unhealthy_mappers(status, now, *ordinals, **report_fields):
        pods = [build_pod(f"mapper-{ordinal}") for ordinal in ordinals]
        connection = build_connection(unhealthy_workers=tuple(mapper.uid for mapper in pods), **report_fields)
        return compute_plan(build_job(status), COORDINATOR_POD, *pods, connection=connection, now=now)

    status = plan_with_unhealthy_mappers(
        build_started_job("Running").status, get_past_time(300), 1, 2, 3
    ).status
    assert get_condition_reasons(plan_with_unhealthy_mappers(status, NOW)) == {
        "Reconciling": "WorkersUnusable"
    }
    assert get_condition_reasons(plan_with_unhealthy_mappers(status, get_past_time(1), 4)) == {
        "Reconciling": "WorkersUnusable"
    }
    assert (
        get_condition_reasons(plan_with_unhealthy_mappers(status, NOW, 4))["FailureTarget"]
        == "PendingTimeout"
    )
    progressed_status = plan_with_unhealthy_mappers(status, NOW, step=1).status
    assert get_condition_reasons(plan_with_unhealthy_mappers(progressed_status, NOW, 4, step=1)) == {
        "Reconciling": "Running"
    }


@pytest.mark.parametrize(("age_seconds", "expected_creations"), [(9, []), (10, ["coordinator-2"])])
def test_pod_rejected_by_kubelet_is_reported_and_replaced_after_backoff(age_seconds, expected_creations):
    rejection_patch = {
        "status": {"phase": "Failed", "reason": "Evicted", "message": "Pod was rejected: DiskPressure"}
    }
    plan = compute_plan(
        build_started_job("Pending"),
        build_pod("coordinator-1", build_waiting_patch(age_seconds=age_seconds), rejection_patch),
    )
    assert (get_created_names(plan), len(plan.deletions), plan.status.failures) == (
        expected_creations,
        len(expected_creations),
        0,
    )
    assert ("DiskPressure" in plan.status.message) is not bool(expected_creations)


def test_running_job_reports_unreachable_coordinator():
    running_job = build_started_job("Running", {"ledger": {"silentCoordinators": 5}}, pendingTimeoutSeconds=1)
    assert get_condition_reasons(
        compute_plan(running_job, COORDINATOR_POD, connection=build_failing_connection(20))
    ) == {"Reconciling": "CoordinatorUnreachable"}


@pytest.mark.parametrize(("seconds", "is_reported"), [(14, False), (15, True)])
def test_slow_pull_and_slow_planning_are_reported_without_events(seconds, is_reported):
    pulling_plan = compute_plan(
        build_started_job("Running"),
        COORDINATOR_POD,
        build_pod("mapper-1", build_waiting_patch(age_seconds=seconds)),
        connection=build_connection(),
    )
    coordinator = build_pod(
        "coordinator-1", build_container_patch({"running": {"startedAt": format_past_time(seconds)}})
    )
    planning_plan = compute_plan(
        build_started_job("Running"), coordinator, connection=build_connection("planning")
    )
    assert ("pulling an image" in pulling_plan.status.message, pulling_plan.events) == (is_reported, [])
    assert ("loading the job file" in planning_plan.status.message, planning_plan.events) == (is_reported, [])


def test_stop_waits_for_slow_coordinator():
    plan = compute_plan(
        build_started_job("Running", suspend=True), COORDINATOR_POD, connection=build_connection("planning")
    )
    assert (plan.status.phase, plan.sync_target.request.stop.kind) == ("Running", "suspend")


@pytest.mark.parametrize("state", [{"waiting": {"reason": "CrashLoopBackOff"}}, {"running": {}}])
def test_worker_in_restart_backoff_reports_last_failure(state):
    mapper = build_pod(
        "mapper-1", build_container_patch(state, build_terminated_state(137, "OOMKilled"), restart_count=2)
    )
    status = compute_plan(
        build_started_job("Running"), COORDINATOR_POD, mapper, connection=build_connection()
    ).status
    assert status.phase == "Running"
    assert ("raise spec.mappers.resources.limits.memory" in status.message) == ("waiting" in state)
