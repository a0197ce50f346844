"""CronMapReduceJob. NOW is Monday, 1 March 2027, noon in UTC."""

from datetime import datetime

import msgspec
import pytest

from podfold_operator.cron.plan import plan_cron_reconcile, read_cron_job
from tests.operator.state_builders import (
    NOW,
    SPEC,
    build_job,
    build_metadata,
    format_past_time,
    get_condition_reasons,
    get_past_time,
)


def build_cron_job(status=None, name="nightly", age_seconds=10**7, **spec):
    manifest = {
        "metadata": build_metadata(name, creationTimestamp=format_past_time(age_seconds)),
        "spec": {"schedule": "30 * * * *", "jobTemplate": {"spec": SPEC}} | spec,
    }
    return read_cron_job(manifest | {"status": msgspec.to_builtins(status or {})})


def build_child_job(name, phase, age_seconds=5000):
    return build_job(
        {"phase": phase, "completionTime": format_past_time(age_seconds - 1)},
        metadata_fields=build_metadata(name, creationTimestamp=format_past_time(age_seconds)),
    )


@pytest.mark.parametrize(
    ("schedule", "time_zone", "now", "last_time", "next_time"),
    [
        ("30 * * * *", "UTC", "03-01T12:00:00", "03-01T11:30", "03-01T12:30"),
        ("0 12 * * *", "UTC", "03-01T12:00:00", "03-01T12:00", "03-02T12:00"),
        ("0 12 * * *", "UTC", "03-01T11:59:59.9", "02-28T12:00", "03-01T12:00"),
        ("@daily", "Asia/Kolkata", "03-01T12:00:00", "02-28T18:30", "03-01T18:30"),
        ("0 9 ? * MON", "America/Toronto", "03-01T12:00:00", "02-22T14:00", "03-01T14:00"),
        # 02:30 does not exist on 28 March, and occurs twice on 31 October.
        ("30 2 * * *", "Europe/Paris", "03-28T01:10:00", "03-28T01:00", "03-29T00:30"),
        ("30 2 * * *", "Europe/Paris", "10-31T01:10:00", "10-31T00:30", "11-01T01:30"),
        ("30 2 * * *", "Europe/Paris", "10-31T01:40:00", "10-31T00:30", "11-01T01:30"),
    ],
)
def test_last_scheduled_time_creates_one_job(schedule, time_zone, now, last_time, next_time):
    now, last_time, next_time = (
        datetime.fromisoformat(f"2027-{time}Z") for time in (now, last_time, next_time)
    )
    plan = plan_cron_reconcile(build_cron_job(schedule=schedule, timeZone=time_zone), [], now)
    assert (plan.status.last_schedule_time, plan.status.next_schedule_time) == (last_time, next_time)
    assert plan.job_to_create["metadata"]["name"] == f"nightly-{int(last_time.timestamp()) // 60}"
    assert plan.requeue_after_seconds == (next_time - now).total_seconds()
    assert plan_cron_reconcile(
        build_cron_job(plan.status, schedule=schedule, timeZone=time_zone), [], now
    ) == plan._replace(job_to_create=None)


def test_existing_job_missing_from_status_is_not_replaced():
    first_plan = plan_cron_reconcile(build_cron_job(), [], NOW)
    plan = plan_cron_reconcile(
        build_cron_job(concurrencyPolicy="Replace"),
        [build_child_job(first_plan.job_to_create["metadata"]["name"], "Running")],
        NOW,
    )
    assert (plan.job_to_create, plan.jobs_to_delete, plan.status.last_schedule_time) == (
        None,
        [],
        get_past_time(1800),
    )


@pytest.mark.parametrize(
    ("fields", "is_job_created", "expected_deletions", "expected_text"),
    [
        ({}, True, [], ""),
        ({"concurrencyPolicy": "Forbid"}, False, [], "waits for earlier"),
        ({"concurrencyPolicy": "Replace"}, True, ["earlier"], ""),
        ({"startingDeadlineSeconds": 1800}, True, [], ""),
        ({"startingDeadlineSeconds": 1799}, False, [], "startingDeadlineSeconds"),
        ({"suspend": True}, False, [], "suspended"),
        ({"age_seconds": 1799}, False, [], ""),
    ],
)
def test_concurrency_policy_deadline_and_suspend_control_job_creation(
    fields, is_job_created, expected_deletions, expected_text
):
    plan = plan_cron_reconcile(build_cron_job(**fields), [build_child_job("earlier", "Running")], NOW)
    assert (
        plan.job_to_create is not None,
        [child_job.metadata.name for child_job in plan.jobs_to_delete],
    ) == (is_job_created, expected_deletions)
    assert (expected_text in plan.status.message, plan.status.active) == (True, ["earlier"])


def test_history_limits_retain_newest_jobs():
    jobs = [
        build_child_job(f"{phase}{age_seconds}", phase, age_seconds)
        for phase in ("Succeeded", "Failed")
        for age_seconds in (10, 30, 20)
    ]
    plan = plan_cron_reconcile(
        build_cron_job(successfulJobsHistoryLimit=2, failedJobsHistoryLimit=0), jobs, NOW
    )
    assert {child_job.metadata.name for child_job in plan.jobs_to_delete} == {
        "Succeeded30",
        "Failed10",
        "Failed20",
        "Failed30",
    }
    assert plan.status.last_successful_time == get_past_time(9)


def test_placeholders_are_expanded_in_schedule_time_zone():
    def build_spec(day, hour):
        return {
            "code": {"inline": "print(f'{time}')"},
            "input": {"paths": [f"s3://logs/{day}/{{a,b}}*"]},
            "output": {"path": f"s3://out/{hour}"},
            "files": [f"s3://side/{hour}"],
            "params": {"hour": hour, "json": '{"time": 1}'},
            "backoffLimit": 6,
        }

    template = {
        "metadata": {"labels": {"team": "a"}},
        "spec": build_spec("{yesterday:%Y-%m-%d}", "{time:%H}"),
    }
    manifest = plan_cron_reconcile(
        build_cron_job(jobTemplate=template, timeZone="Asia/Tokyo"), [], NOW
    ).job_to_create
    assert (manifest["spec"], manifest["metadata"]["labels"]) == (
        build_spec("2027-02-28", "20"),
        {"team": "a"},
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"schedule": "61 * * * *"},
        {"schedule": "* * * * * *"},
        {"schedule": "0 0 30 2 *"},
        {"schedule": "@often"},
        {"timeZone": "Mars/Olympus"},
        {"timeZone": "Europe"},
        {"timeZone": "../x"},
    ],
)
def test_invalid_schedule_sets_stalled_condition_and_names_field(fields):
    plan = plan_cron_reconcile(build_cron_job(**fields), [], NOW)
    assert (plan.job_to_create, get_condition_reasons(plan)) == (None, {"Stalled": "InvalidSchedule"})
    assert plan.status.message.startswith(f"spec.{next(iter(fields))}")


def test_truncated_job_names_are_valid_and_distinct():
    names = {
        plan_cron_reconcile(build_cron_job(name="x" * 252 + suffix), [], NOW).job_to_create["metadata"][
            "name"
        ]
        for suffix in "ab"
    }
    assert [len(name) for name in names] == [253, 253]
