"""The job lifecycle: start, completion, suspension, deadlines and TTL."""

import pytest

from podfold.schema.operator_protocol import PhaseProgress, StopRequest
from tests.operator.state_builders import (
    COORDINATOR_POD,
    DELETED_PATCH,
    NOW,
    build_connection,
    build_job,
    build_pod,
    build_started_job,
    build_unscheduled_patch,
    build_waiting_patch,
    compute_plan,
    format_past_time,
    get_condition_reasons,
    get_created_names,
    get_deleted_names,
    get_event_reasons,
)


def test_new_job_gets_epoch_and_only_a_coordinator():
    plan = compute_plan(build_job())
    assert (plan.status.phase, plan.status.epoch, plan.status.start_time) == ("Pending", 1, NOW)
    assert (plan.status.run, plan.status.observed_generation) == ("job", 1)
    assert get_created_names(plan) == ["coordinator-1"]
    assert get_condition_reasons(plan) == {"Reconciling": "Starting"}


def test_first_report_sets_running_phase():
    connection = build_connection(
        step=2, steps=3, maps=PhaseProgress(3, 8, 0.4), reduces=PhaseProgress(0, 2), counters={"words": 7}
    )
    plan = compute_plan(build_started_job("Pending"), COORDINATOR_POD, connection=connection)
    status = plan.status
    assert (status.phase, status.step, status.maps, status.reduces) == ("Running", "2/3", "3/8", "0/2")
    assert status.counters == {"words": 7}
    assert get_event_reasons(plan) == ["Started"]


@pytest.mark.parametrize(
    ("state", "phase", "expected_conditions"),
    [
        ("succeeded", "Succeeded", {"Complete": "Completed"}),
        ("failed", "Failed", {"Failed": "JobFailed", "Stalled": "JobFailed"}),
        ("refused", "Failed", {"Failed": "Refused", "Stalled": "Refused"}),
    ],
)
@pytest.mark.parametrize("pod_patch", [{}, DELETED_PATCH])
def test_final_report_finishes_job_while_pods_are_running(state, phase, expected_conditions, pod_patch):
    pods = build_pod("coordinator-1", pod_patch), build_pod("mapper-1")
    plan = compute_plan(
        build_started_job("Running"), *pods, connection=build_connection(state, message="The cause.")
    )
    assert (plan.status.phase, get_condition_reasons(plan), plan.status.completion_time) == (
        phase,
        expected_conditions,
        NOW,
    )
    assert plan.status.message == ("" if state == "succeeded" else "The cause.")
    assert get_deleted_names(plan) == [pod.name for pod in pods if not pod.is_deleted]
    assert (plan.creations, plan.sync_target) == ((), None)


def test_finished_job_is_not_requeued():
    status = compute_plan(
        build_started_job("Running"),
        COORDINATOR_POD,
        connection=build_connection("failed", message="The cause."),
    ).status
    plan = compute_plan(build_job(status))
    assert (plan.status, plan.events, plan.requeue_after_seconds, plan.should_delete_job) == (
        status,
        (),
        None,
        False,
    )


@pytest.mark.parametrize(
    ("ttl_seconds", "is_job_deleted", "requeue_after_seconds"),
    [(0, True, None), (10, True, None), (25, False, 15)],
)
def test_finished_job_is_deleted_after_ttl(ttl_seconds, is_job_deleted, requeue_after_seconds):
    plan = compute_plan(
        build_started_job(
            "Succeeded", {"completionTime": format_past_time(10)}, ttlSecondsAfterFinished=ttl_seconds
        )
    )
    assert (plan.should_delete_job, plan.requeue_after_seconds) == (is_job_deleted, requeue_after_seconds)


def test_operator_restart_causes_no_changes():
    pods = COORDINATOR_POD, build_pod("mapper-1"), build_pod("mapper-2", build_waiting_patch())
    status = compute_plan(
        build_started_job("Running"), *pods, connection=build_connection(step=1, desired_mappers=2)
    ).status
    plan = compute_plan(build_job(status), *pods)
    assert (plan.status, plan.creations, plan.deletions, plan.events) == (status, [], [], [])
    assert len(plan.sync_target.request.workers) == 2


def test_operator_upgrade_preserves_image_of_running_job():
    plan = compute_plan(build_started_job("Running", {"ledger": {"image": "podfold:0"}}), COORDINATOR_POD)
    assert plan.status.controller_state.image == "podfold:0"


def test_job_created_suspended_has_no_pods():
    plan = compute_plan(build_job(suspend=True))
    assert (plan.status.phase, get_condition_reasons(plan)) == ("Suspended", {"Suspended": "JobSuspended"})
    assert (plan.creations, plan.requeue_after_seconds, plan.status.start_time) == ((), None, None)
    assert compute_plan(build_job(plan.status, suspend=True)).status == plan.status


def test_suspension_waits_for_coordinator_then_deletes_all_pods():
    pods = COORDINATOR_POD, build_pod("mapper-1")
    stopping_plan = compute_plan(
        build_started_job("Running", suspend=True), *pods, connection=build_connection(desired_mappers=4)
    )
    assert (stopping_plan.sync_target.request.stop, stopping_plan.creations, stopping_plan.deletions) == (
        StopRequest("suspend"),
        [],
        [],
    )

    stopped_plan = compute_plan(
        build_job(stopping_plan.status, suspend=True), *pods, connection=build_connection("suspended")
    )
    assert (stopped_plan.status.phase, get_deleted_names(stopped_plan)) == (
        "Suspended",
        ["coordinator-1", "mapper-1"],
    )

    resumed_plan = compute_plan(build_job(stopped_plan.status, activeDeadlineSeconds=50))
    assert (resumed_plan.status.phase, get_created_names(resumed_plan), get_event_reasons(resumed_plan)) == (
        "Pending",
        ["coordinator-2"],
        ["Resumed"],
    )


def test_resumption_before_suspension_is_recorded_replaces_coordinator():
    plan = compute_plan(
        build_started_job("Running"), COORDINATOR_POD, connection=build_connection("suspended")
    )
    assert (get_deleted_names(plan), get_created_names(plan), plan.status.failures) == (
        ["coordinator-1"],
        ["coordinator-2"],
        0,
    )


def test_deadline_failure_allows_cleanup_and_is_final():
    assert (
        compute_plan(
            build_started_job("Running", activeDeadlineSeconds=101), COORDINATOR_POD
        ).sync_target.request.stop
        is None
    )
    stopping_plan = compute_plan(
        build_started_job("Running", activeDeadlineSeconds=100),
        COORDINATOR_POD,
        connection=build_connection(),
    )
    assert (
        stopping_plan.sync_target.request.stop.kind,
        get_condition_reasons(stopping_plan)["FailureTarget"],
    ) == ("fail", "DeadlineExceeded")

    stopped_plan = compute_plan(
        build_job(stopping_plan.status, activeDeadlineSeconds=9999),
        COORDINATOR_POD,
        connection=build_connection("failed"),
    )
    assert get_condition_reasons(stopped_plan) == {
        "Failed": "DeadlineExceeded",
        "Stalled": "DeadlineExceeded",
    }
    assert "activeDeadlineSeconds (100)" in stopped_plan.status.message


@pytest.mark.parametrize(
    ("stop_fields", "terminated_phase"),
    [({"suspend": True}, "Suspended"), ({"activeDeadlineSeconds": 1}, "Failed")],
)
@pytest.mark.parametrize(
    ("stop_age_seconds", "state", "phase"),
    [
        (59, "running", "Running"),
        (60, "running", None),
        (600, "committing", "Running"),
        (600, "succeeded", "Succeeded"),
    ],
)
def test_stop_waits_for_timeout_or_until_commit_completes(
    stop_fields, terminated_phase, stop_age_seconds, state, phase
):
    stopping_job = build_started_job(
        "Running", {"ledger": {"stopTime": format_past_time(stop_age_seconds)}}, **stop_fields
    )
    assert compute_plan(stopping_job, COORDINATOR_POD, connection=build_connection(state)).status.phase == (
        phase or terminated_phase
    )


def test_coordinator_lost_during_commit_is_replaced_despite_deadline():
    overdue_job = build_started_job(
        "Running", {"ledger": {"stopTime": format_past_time(600)}}, activeDeadlineSeconds=1
    )
    plan = compute_plan(overdue_job, connection=build_connection("committing"))
    assert get_created_names(plan) == ["coordinator-2"]
    next_plan = compute_plan(build_job(plan.status, activeDeadlineSeconds=1), build_pod("coordinator-2"))
    assert (next_plan.sync_target.request.stop.kind, next_plan.creations) == ("fail", [])


@pytest.mark.parametrize("phase", ["Pending", "Running"])
def test_stop_does_not_wait_for_unschedulable_coordinator(phase):
    plan = compute_plan(
        build_started_job(phase, activeDeadlineSeconds=1),
        build_pod("coordinator-1", build_unscheduled_patch()),
    )
    assert (plan.status.phase, get_deleted_names(plan)) == ("Failed", ["coordinator-1"])


def test_undecodable_spec_fails_job():
    plan = compute_plan(build_job(partitions="many"))
    assert (get_condition_reasons(plan)["Failed"], plan.creations) == ("Refused", ())
    assert "partitions" in plan.status.message
