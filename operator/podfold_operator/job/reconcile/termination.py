"""Termination: when a job becomes Succeeded, Failed or Suspended."""

from typing import NamedTuple

from podfold.schema.operator_protocol import StopRequest
from podfold.schema.status import Phase
from podfold_operator.job.reconcile.failures import PodFailures
from podfold_operator.job.reconcile.pending_reasons import PendingReason
from podfold_operator.job.reconcile.state import FailureReason, ObservedState
from podfold_operator.job.reconcile.versions import find_version_failure
from podfold_operator.kube.objects import find_condition

# The time for a coordinator to clean up the output directory after a stop request. A commit has no timeout.
STOP_TIMEOUT_SECONDS = 60


class Termination(NamedTuple):
    """The transition to a `phase` in which the job has no pods."""

    phase: Phase
    reason: str
    message: str = ""


SUCCEEDED = Termination("Succeeded", "Completed")
SUSPENDED = Termination("Suspended", "JobSuspended", "The job is suspended.")


def find_failure_reason(
    state: ObservedState, pod_failures: PodFailures, pending_reasons: list[PendingReason]
) -> FailureReason | None:
    """Return why the operator must fail the job, if it must. A reason stored in FailureTarget is final."""
    job = state.job
    spec, status = job.spec, pod_failures.status
    if failure_target := find_condition(status.conditions, "FailureTarget"):
        return FailureReason(failure_target.reason, status.message)
    if job.validation_error:
        return FailureReason("Refused", job.validation_error)
    if version_failure := find_version_failure(state):
        return version_failure
    if status.failures > spec.backoff_limit:
        message = f"Pods failed {status.failures} times, exceeding spec.backoffLimit ({spec.backoff_limit})."
        return FailureReason("BackoffLimitExceeded", " ".join([message, *pod_failures.new_messages[-1:]]))
    if spec.suspend:
        return None
    deadline_seconds = spec.active_deadline_seconds
    if (
        deadline_seconds
        and status.start_time
        and state.get_seconds_since(status.start_time) >= deadline_seconds
    ):
        message = f"The job exceeded spec.activeDeadlineSeconds ({deadline_seconds})."
        return FailureReason("DeadlineExceeded", message)
    timeout_seconds = spec.pending_timeout_seconds
    for pending_reason in pending_reasons:
        if pending_reason.kind == "invalid":
            return FailureReason("Refused", pending_reason.message)
        if (
            pending_reason.kind == "error"
            and state.get_seconds_since(pending_reason.start_time) >= timeout_seconds
        ):
            message = f"A pod could not start within spec.pendingTimeoutSeconds ({timeout_seconds})."
            return FailureReason("PendingTimeout", f"{message} {pending_reason.message}")
    return None


def build_stop_request(state: ObservedState, failure_reason: FailureReason | None) -> StopRequest | None:
    if failure_reason:
        return StopRequest("fail", failure_reason.message)
    return StopRequest("suspend") if state.job.spec.suspend else None


def find_termination(
    state: ObservedState,
    failure_reason: FailureReason | None,
    pod_failures: PodFailures,
    pending_reasons: list[PendingReason],
) -> Termination | None:
    """Return the job's termination, or None if it remains active.

    A `failure_reason` or a suspension takes effect only after the coordinator has stopped, because it may
    have uploads to abort or a commit to complete.
    """
    report = state.report
    if report and report.state == "succeeded":
        return SUCCEEDED
    if report and report.state in ("failed", "refused"):
        reason = "Refused" if report.state == "refused" else "JobFailed"
        return Termination("Failed", *(failure_reason or FailureReason(reason, report.message)))
    if not failure_reason and not state.job.spec.suspend:
        return None
    if report and report.state == "suspended" and not failure_reason:
        return SUSPENDED
    if _can_coordinator_clean_up(state, pod_failures, pending_reasons):
        return None
    return Termination("Failed", *failure_reason) if failure_reason else SUSPENDED


def _can_coordinator_clean_up(
    state: ObservedState, pod_failures: PodFailures, pending_reasons: list[PendingReason]
) -> bool:
    """Return whether to wait for the coordinator of a stopping job, or to start one only for cleanup."""
    job, report = state.job, state.report
    coordinators = [pod for pod in state.live_pods if pod.role == "coordinator"]
    if report and report.state == "committing":
        return True
    if job.status.phase != "Running" and not any(pod.has_started for pod in coordinators):
        return False
    is_blocked = any(reason.role == "coordinator" and reason.kind != "delay" for reason in pending_reasons)
    if is_blocked or (job.validation_error and not coordinators):
        return False
    stop_time = job.status.controller_state.stop_time
    if stop_time is None:
        return True
    has_new_coordinator_failure = bool(pod_failures.new_messages) and not coordinators
    return not has_new_coordinator_failure and state.get_seconds_since(stop_time) < STOP_TIMEOUT_SECONDS
