"""Builders of observed state: jobs and pods as the API server and the kubelet write them, and reports."""

from datetime import UTC, datetime, timedelta

import msgspec

from podfold.schema.manifests import merge_manifests
from podfold.schema.operator_protocol import JobStatusReport
from podfold_operator.config import Config
from podfold_operator.job.pods.status import read_pod
from podfold_operator.job.reconcile.plan import plan_reconcile
from podfold_operator.job.reconcile.state import ConnectionState, CreateError, ObservedState
from podfold_operator.job.resource import read_job

NOW = datetime(2027, 3, 1, 12, tzinfo=UTC)
CONFIG = Config(namespace="podfold-system", image="podfold:1")
SPEC = {"code": {"inline": "pass"}, "input": {"paths": ["s3://in/"]}, "output": {"path": "s3://out/"}}
QUOTA_MESSAGE = (
    'pods "job" is forbidden: exceeded quota: two, requested: pods=1, used: pods=2, limited: pods=2'
)


def get_past_time(seconds):
    return NOW - timedelta(seconds=seconds)


def format_past_time(seconds_ago):
    return get_past_time(seconds_ago).isoformat()


def build_metadata(name, **fields):
    defaults = {"namespace": "team", "uid": name, "resourceVersion": "1", "generation": 1}
    return {"name": name, "creationTimestamp": format_past_time(1000)} | defaults | fields


def build_job(status=None, *, metadata_fields=None, config=CONFIG, **spec):
    manifest = {"metadata": build_metadata("job") | (metadata_fields or {}), "spec": SPEC | spec}
    return read_job(manifest | {"status": msgspec.to_builtins(status or {})}, config)


def build_started_job(phase, status=None, **spec):
    """Return a job in `phase` whose first coordinator was created 100 s ago."""
    started_status = {
        "phase": phase,
        "epoch": 1,
        "startTime": format_past_time(100),
        "ledger": {"image": CONFIG.image},
    }
    return build_job(merge_manifests(started_status, status), **spec)


def build_pod(name, *patches):
    """Return a running pod with `patches` merged over it. `name`, such as mapper-1, is also its UID."""
    manifest = {
        "metadata": build_metadata(name, labels={"podfold.dev/role": name.partition("-")[0]}),
        "spec": {"nodeName": "node1"},
        "status": {"phase": "Running", "podIP": "10.0.0.1", "startTime": format_past_time(1000)},
    }
    return read_pod(
        merge_manifests(
            manifest, build_container_patch({"running": {"startedAt": format_past_time(1000)}}), *patches
        )
    )


def build_container_patch(state, last_state=None, restart_count=0):
    status = {"name": "podfold", "image": "bad:1", "state": state, "restartCount": restart_count}
    return {"status": {"containerStatuses": [status | {"lastState": last_state or {}}]}}


def build_terminated_state(code=1, reason="Error", message=""):
    return {"terminated": {"exitCode": code, "reason": reason, "message": message}}


def build_restarted_patch(restart_count=1, **termination_fields):
    return build_container_patch({"running": {}}, build_terminated_state(**termination_fields), restart_count)


def build_conditions_patch(*rows, age_seconds=0):
    field_names = ("type", "status", "reason", "message")
    transition_time = {"lastTransitionTime": format_past_time(age_seconds)}
    return {
        "status": {
            "conditions": [dict(zip(field_names, row, strict=False)) | transition_time for row in rows]
        }
    }


def build_waiting_patch(reason="ContainerCreating", message="", age_seconds=0):
    return merge_manifests(
        {"status": {"phase": "Pending", "podIP": ""}},
        build_container_patch({"waiting": {"reason": reason, "message": message}}),
        build_conditions_patch(("PodScheduled", "True"), age_seconds=age_seconds),
    )


def build_unscheduled_patch(reason="Unschedulable", age_seconds=1000):
    return merge_manifests(
        {"metadata": {"creationTimestamp": format_past_time(age_seconds)}, "spec": {"nodeName": ""}},
        {"status": {"phase": "Pending", "podIP": "", "containerStatuses": []}},
        build_conditions_patch(
            ("PodScheduled", "False", reason, "0/2 nodes are available: 2 Insufficient cpu.")
        ),
    )


DELETED_PATCH = {"metadata": {"deletionTimestamp": format_past_time(0)}}
EVICTED_PATCH = {
    "status": {"phase": "Failed", "reason": "Evicted", "message": "Usage of EmptyDir exceeds 1Mi."}
}
COORDINATOR_POD = build_pod("coordinator-1")


def build_connection(state="running", *, failing_seconds=None, **fields):
    """Return a connection to coordinator 1, whose report has `state`, `fields` and one desired mapper."""
    report = JobStatusReport(1, state, **{"desired_mappers": 1} | fields)
    return ConnectionState(
        1, get_past_time(failing_seconds or 0), report, is_failing=failing_seconds is not None
    )


def build_failing_connection(seconds):
    """Return a connection to coordinator 1 that was opened `seconds` ago and has had no response."""
    return ConnectionState(1, get_past_time(seconds), is_failing=True)


def build_create_error(
    message=QUOTA_MESSAGE, *, code=403, ordinal=1, age_seconds=0, last_failure_age_seconds=0
):
    return CreateError(
        ordinal, code, message, get_past_time(age_seconds), get_past_time(last_failure_age_seconds)
    )


def build_state(job, *pods, **fields):
    return ObservedState(job, fields.pop("now", NOW), CONFIG.image, pods, **fields)


def compute_plan(job, *pods, **fields):
    return plan_reconcile(build_state(job, *pods, **fields))


def get_created_names(plan):
    return [f"{role}-{ordinal}" for role, ordinal in plan.creations]


def get_deleted_names(plan):
    return sorted(deletion.pod.name for deletion in plan.deletions)


def get_condition_reasons(plan):
    return {condition.type: condition.reason for condition in plan.status.conditions}


def get_event_reasons(plan):
    return [event.reason for event in plan.events]
