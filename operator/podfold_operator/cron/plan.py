"""The reconcile plan of a CronMapReduceJob: its next status, and the jobs to create and delete."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import compute_short_hash
from podfold.schema.spec import API_VERSION, CRON_JOB_KIND, JOB_KIND, MAX_NAME_CHARS
from podfold.schema.status import CronJobSpec, CronJobStatus
from podfold_operator.cron.schedule import compute_schedule_times, render_job_spec
from podfold_operator.job.model import Job, is_finished
from podfold_operator.kube.objects import (
    KubernetesObject,
    build_conditions,
    build_owned_metadata,
    derive_name,
)

# Bounds the size of `status.active` when unfinished jobs accumulate.
MAX_LISTED_JOBS = 20


class CronJob(KubernetesObject):
    spec: CronJobSpec
    status: CronJobStatus
    # spec.jobTemplate.spec, undecoded. Re-encoding `spec` would omit fields that equal their default.
    raw_job_spec: Manifest


class CronPlan(NamedTuple):
    status: CronJobStatus
    jobs_to_delete: Sequence[Job] = ()
    job_to_create: Manifest | None = None
    requeue_after_seconds: float | None = None


def read_cron_job(manifest: Manifest) -> CronJob:
    raw_job_spec = manifest["spec"]["jobTemplate"]["spec"]
    return msgspec.convert({"status": {}} | manifest | {"rawJobSpec": raw_job_spec}, CronJob)


def plan_cron_reconcile(cron_job: CronJob, jobs: Sequence[Job], now: datetime) -> CronPlan:
    """Return the plan for `cron_job`, which owns `jobs`, at `now`.

    If several scheduled times were missed, a job is created only for the most recent one.
    """
    spec = cron_job.spec
    jobs = sorted(
        (job for job in jobs if not job.metadata.deletion_timestamp),
        key=lambda job: (job.metadata.creation_timestamp, job.metadata.name),
    )
    active_jobs = [job for job in jobs if not is_finished(job.status)]
    status = _build_base_status(cron_job, jobs, active_jobs)
    expired_jobs = _find_jobs_over_history_limit(spec, jobs)
    try:
        scheduled_time, next_time = compute_schedule_times(spec, now)
    except RefusedError as error:
        return CronPlan(
            build_stalled_status(cron_job, status, "InvalidSchedule", str(error), now), expired_jobs
        )
    if spec.suspend:
        return CronPlan(replace(status, message="The schedule is suspended."), expired_jobs)

    plan = CronPlan(
        replace(status, next_schedule_time=next_time), expired_jobs, None, (next_time - now).total_seconds()
    )
    if scheduled_time <= (status.last_schedule_time or cron_job.metadata.creation_timestamp):
        return plan
    manifest = _build_job_manifest(cron_job, scheduled_time)
    scheduled_status = replace(plan.status, last_schedule_time=scheduled_time)
    # The operator may have exited between creating the job and writing the status.
    if any(job.metadata.name == manifest["metadata"]["name"] for job in jobs):
        return plan._replace(status=scheduled_status)
    job_description = f"The job for {scheduled_time:%Y-%m-%d %H:%M} UTC"
    deadline_seconds = spec.starting_deadline_seconds
    if deadline_seconds is not None and int((now - scheduled_time).total_seconds()) > deadline_seconds:
        return _replace_message(
            plan, f"{job_description} missed spec.startingDeadlineSeconds ({deadline_seconds})."
        )
    if active_jobs and spec.concurrency_policy == "Forbid":
        return _replace_message(
            plan,
            f"{job_description} waits for {active_jobs[0].metadata.name} to finish, "
            "because spec.concurrencyPolicy is Forbid.",
        )
    replaced_jobs = active_jobs if spec.concurrency_policy == "Replace" else []
    return plan._replace(
        status=scheduled_status, jobs_to_delete=[*expired_jobs, *replaced_jobs], job_to_create=manifest
    )


def build_stalled_status(
    cron_job: CronJob, status: CronJobStatus, reason: str, message: str, now: datetime
) -> CronJobStatus:
    """Return `status` with a Stalled condition, and with the stored lastScheduleTime of `cron_job`."""
    conditions = build_conditions({"Stalled": (reason, message)}, cron_job.status.conditions, now)
    return replace(
        status,
        message=conditions[0].message,
        conditions=conditions,
        last_schedule_time=cron_job.status.last_schedule_time,
    )


def _replace_message(plan: CronPlan, message: str) -> CronPlan:
    return plan._replace(status=replace(plan.status, message=message))


def _build_base_status(cron_job: CronJob, jobs: list[Job], active_jobs: list[Job]) -> CronJobStatus:
    success_times = [job.status.completion_time for job in jobs if job.status.phase == "Succeeded"]
    return CronJobStatus(
        observed_generation=cron_job.metadata.generation,
        active=[job.metadata.name for job in active_jobs[-MAX_LISTED_JOBS:]],
        last_schedule_time=cron_job.status.last_schedule_time,
        last_successful_time=max(
            filter(None, [cron_job.status.last_successful_time, *success_times]), default=None
        ),
    )


def _find_jobs_over_history_limit(spec: CronJobSpec, jobs: list[Job]) -> list[Job]:
    """Return the finished jobs that exceed the history limits of `spec`. `jobs` is sorted oldest first."""
    limits = {"Succeeded": spec.successful_jobs_history_limit, "Failed": spec.failed_jobs_history_limit}
    expired_jobs = []
    for phase, limit in limits.items():
        expired_jobs += [job for job in reversed(jobs) if job.status.phase == phase][limit:]
    return expired_jobs


def _build_job_manifest(cron_job: CronJob, scheduled_time: datetime) -> Manifest:
    """Return the job for `scheduled_time`. Its name is derived from that time, so creation is idempotent."""
    minute = str(int(scheduled_time.timestamp()) // 60)
    name = cron_job.metadata.name
    suffix = minute if len(f"{name}-{minute}") <= MAX_NAME_CHARS else f"{compute_short_hash(name)}-{minute}"
    metadata = msgspec.to_builtins(cron_job.spec.job_template.metadata)
    metadata |= build_owned_metadata(CRON_JOB_KIND, cron_job.metadata)
    return {
        "apiVersion": API_VERSION,
        "kind": JOB_KIND,
        "metadata": metadata | {"name": derive_name(name, suffix, MAX_NAME_CHARS)},
        "spec": render_job_spec(cron_job.spec, cron_job.raw_job_spec, scheduled_time),
    }
