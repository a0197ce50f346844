"""The phase, message and conditions of a job's status."""

from msgspec.structs import replace

from podfold.common.limits import KIB
from podfold.schema.status import JobStatus
from podfold_operator.job.reconcile.pending_reasons import PendingReason
from podfold_operator.job.reconcile.progress import apply_report
from podfold_operator.job.reconcile.scaling import get_last_ordinal
from podfold_operator.job.reconcile.state import FailureReason, ObservedState
from podfold_operator.job.reconcile.termination import Termination
from podfold_operator.kube.objects import build_conditions, truncate_message, truncate_to_seconds

# Fits a traceback of about 40 lines.
MAX_MESSAGE_BYTES = 4 * KIB

# Helm and Flux detect a failure by the Stalled condition.
_CONDITION_TYPES_BY_PHASE = {
    "Succeeded": ["Complete"],
    "Suspended": ["Suspended"],
    "Failed": ["Failed", "Stalled"],
}


def build_base_status(state: ObservedState) -> JobStatus:
    """Return the stored status with the fields updated that follow directly from `state`."""
    job = state.job
    status = replace(
        job.status,
        observed_generation=job.metadata.generation,
        run=job.metadata.uid,
        start_time=job.status.start_time or (None if job.spec.suspend else truncate_to_seconds(state.now)),
        controller_state=replace(
            job.status.controller_state,
            image=job.status.controller_state.image or state.default_image,
            last_mapper_ordinal=get_last_ordinal(state, "mapper"),
            last_reducer_ordinal=get_last_ordinal(state, "reducer"),
        ),
    )
    return apply_report(status, state.report) if state.report else status


def build_active_status(
    state: ObservedState,
    status: JobStatus,
    failure_reason: FailureReason | None,
    pending_reasons: list[PendingReason],
) -> JobStatus:
    """Return `status` as Pending or Running, explained by `failure_reason` or `pending_reasons`."""
    if failure_reason:
        message = failure_reason.message
        details_by_type = {"Reconciling": ("Failing", ""), "FailureTarget": (failure_reason.reason, "")}
    else:
        reason, message = _describe_activity(state, status, pending_reasons)
        details_by_type = {"Reconciling": (reason, message)}
    # A commit resets the stop timeout, so a replacement coordinator has the full timeout to complete it.
    is_committing = state.report is not None and state.report.state == "committing"
    is_stopping = (failure_reason is not None or state.job.spec.suspend) and not is_committing
    stop_time = (status.controller_state.stop_time or truncate_to_seconds(state.now)) if is_stopping else None
    return replace(
        status,
        phase="Running" if state.report is not None or status.phase == "Running" else "Pending",
        message=truncate_message(message, MAX_MESSAGE_BYTES),
        conditions=build_conditions(details_by_type, status.conditions, state.now),
        controller_state=replace(status.controller_state, stop_time=stop_time),
    )


def build_terminated_status(state: ObservedState, status: JobStatus, termination: Termination) -> JobStatus:
    """Return `status` with the phase and conditions of `termination`."""
    details_by_type = dict.fromkeys(
        _CONDITION_TYPES_BY_PHASE[termination.phase], (termination.reason, termination.message)
    )
    is_suspended = termination.phase == "Suspended"
    return replace(
        status,
        phase=termination.phase,
        message=truncate_message(termination.message, MAX_MESSAGE_BYTES),
        conditions=build_conditions(details_by_type, status.conditions, state.now),
        # As in batch/v1, spec.activeDeadlineSeconds restarts when the job is resumed.
        start_time=None if is_suspended else status.start_time,
        completion_time=None if is_suspended else truncate_to_seconds(state.now),
        controller_state=replace(
            status.controller_state, stop_time=None, unhealthy_worker_count=0, first_unhealthy_time=None
        ),
    )


def _describe_activity(
    state: ObservedState, status: JobStatus, pending_reasons: list[PendingReason]
) -> tuple[str, str]:
    """Return the reason and message of the Reconciling condition."""
    if state.job.spec.suspend:
        return "Suspending", "Waiting for the coordinator to save the job's state."
    if pending_reasons:
        return pending_reasons[0].reason, pending_reasons[0].message
    if state.report:
        return "Running", state.report.message
    # After an operator restart, a running job has no report until the first sync request returns.
    if status.phase == "Running":
        return "Running", ""
    return "Starting", "Waiting for the coordinator to start."
