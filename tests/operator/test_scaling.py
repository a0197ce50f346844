"""Scaling: the worker pods that are created and deleted."""

import pytest

from tests.operator.state_builders import (
    COORDINATOR_POD,
    DELETED_PATCH,
    build_connection,
    build_create_error,
    build_job,
    build_pod,
    build_started_job,
    build_unscheduled_patch,
    build_waiting_patch,
    compute_plan,
    get_created_names,
    get_deleted_names,
)


def build_workers(names, patch=None):
    return [build_pod(name, patch) for name in names.split()]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, ["mapper-1", "reducer-1"]),
        ({"reducers": {"replicas": 0}}, ["mapper-1"]),
        ({"mappers": {"replicas": 0}}, ["reducer-1"]),
        ({"partitions": 0}, ["mapper-1"]),
    ],
)
def test_first_workers_are_created_once_coordinator_is_admitted(spec, expected):
    assert (
        get_created_names(
            compute_plan(
                build_started_job("Pending", **spec), build_pod("coordinator-1", build_waiting_patch())
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ("desired_count", "replicas", "existing_pods", "expected_creations", "expected_deletions"),
    [
        (2, 8, build_workers("mapper-1"), ["mapper-2"], []),
        (100, 3, build_workers("mapper-1"), ["mapper-2", "mapper-3"], []),
        (100, None, build_workers("mapper-1 mapper-2 mapper-3 mapper-4"), [], []),
        (100, 1, build_workers("mapper-1 mapper-2"), [], ["mapper-2"]),
        (100, 1, [build_pod("mapper-1", build_waiting_patch()), build_pod("mapper-2")], [], ["mapper-1"]),
        (0, 8, build_workers("mapper-1 mapper-2"), [], []),
        (1, 8, [build_pod("mapper-1"), build_pod("mapper-2", build_unscheduled_patch())], [], ["mapper-2"]),
        (1, 1, build_workers("mapper-7", DELETED_PATCH), ["mapper-8"], []),
        (-5, 8, [], [], []),
    ],
)
def test_workers_scale_to_desired_count_within_replicas(
    desired_count, replicas, existing_pods, expected_creations, expected_deletions
):
    running_job = build_started_job("Running", mappers={"replicas": replicas})
    plan = compute_plan(
        running_job,
        COORDINATOR_POD,
        *existing_pods,
        connection=build_connection(desired_mappers=desired_count),
    )
    assert (get_created_names(plan), get_deleted_names(plan)) == (expected_creations, expected_deletions)


def test_pod_name_is_not_reused_after_deletion():
    status = compute_plan(
        build_started_job("Running"), COORDINATOR_POD, build_pod("mapper-3"), connection=build_connection()
    ).status
    assert get_created_names(
        compute_plan(build_job(status), COORDINATOR_POD, connection=build_connection())
    ) == ["mapper-4"]


def test_large_job_scales_up_in_batches():
    plan = compute_plan(
        build_started_job("Running", mappers={"replicas": 10**9}),
        COORDINATOR_POD,
        connection=build_connection(desired_mappers=10**9),
    )
    assert len(plan.creations) == 16


def test_idle_worker_is_deleted():
    plan = compute_plan(
        build_started_job("Running"),
        COORDINATOR_POD,
        *build_workers("mapper-1 mapper-2"),
        connection=build_connection(idle_workers=("mapper-1",)),
    )
    assert (get_deleted_names(plan), plan.creations) == (["mapper-1"], [])
    assert [endpoint.name for endpoint in plan.sync_target.request.workers] == ["coordinator-1", "mapper-2"]


def test_report_cannot_delete_coordinator_or_unrelated_pods():
    reported_uids = ("coordinator-1", "unrelated-pod")
    assert (
        compute_plan(
            build_started_job("Running"),
            COORDINATOR_POD,
            connection=build_connection(idle_workers=reported_uids, unhealthy_workers=reported_uids),
        ).deletions
        == []
    )


def test_sync_request_lists_addresses_of_started_pods():
    pending_pod = build_pod(
        "mapper-2", build_waiting_patch("ErrImagePull"), {"status": {"podIP": "10.0.0.9"}}
    )
    pods = COORDINATOR_POD, build_pod("mapper-1", {"status": {"podIP": "fd00::1"}}), pending_pod
    sync_target = compute_plan(
        build_started_job("Running"), *pods, connection=build_connection(desired_mappers=2)
    ).sync_target
    assert sync_target.coordinator.address == "10.0.0.1:7410"
    assert [endpoint.address for endpoint in sync_target.request.workers] == [
        "10.0.0.1:7411",
        "[fd00::1]:7411",
    ]


@pytest.mark.parametrize(
    ("existing_pods", "fields", "spec", "no_schedulable_workers"),
    [
        ([], {"create_errors": {"mapper": build_create_error()}}, {}, True),
        (build_workers("mapper-1", build_unscheduled_patch()), {}, {}, True),
        (build_workers("mapper-1", build_unscheduled_patch("SchedulingGated")), {}, {}, True),
        ([], {}, {"mappers": {"replicas": 0}}, True),
        ([], {}, {}, False),
        ([], {"connection": build_connection(desired_mappers=0)}, {}, False),
        (build_workers("mapper-1", build_waiting_patch()), {}, {}, False),
        (build_workers("reducer-1"), {"create_errors": {"mapper": build_create_error()}}, {}, False),
    ],
)
def test_no_schedulable_workers_is_set_only_when_no_worker_can_start(
    existing_pods, fields, spec, no_schedulable_workers
):
    plan = compute_plan(
        build_started_job("Running", **spec),
        COORDINATOR_POD,
        *existing_pods,
        **{"connection": build_connection()} | fields,
    )
    assert plan.sync_target.request.no_schedulable_workers is no_schedulable_workers


@pytest.mark.parametrize(
    ("phase", "waited_seconds", "expected_deletions"),
    [
        ("Pending", 0, ["mapper-1", "mapper-2"]),
        ("Running", 9, ["mapper-2"]),
        ("Running", 10, ["mapper-1", "mapper-2"]),
    ],
)
def test_workers_are_deleted_when_coordinator_lacks_capacity(phase, waited_seconds, expected_deletions):
    existing_pods = build_pod("mapper-1"), build_pod("mapper-2", build_waiting_patch())
    unschedulable_plan = compute_plan(
        build_started_job(phase),
        build_pod("coordinator-1", build_unscheduled_patch(age_seconds=waited_seconds)),
        *existing_pods,
    )
    quota_plan = compute_plan(
        build_started_job(phase),
        *existing_pods,
        create_errors={"coordinator": build_create_error(age_seconds=waited_seconds)},
    )
    assert get_deleted_names(unschedulable_plan) == get_deleted_names(quota_plan) == expected_deletions
    assert unschedulable_plan.creations == quota_plan.creations == []
