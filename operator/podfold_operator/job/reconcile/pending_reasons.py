"""Pending reasons: why a job's pods do not start or make no progress."""

from datetime import datetime
from http import HTTPStatus
from typing import Literal, NamedTuple

from podfold.schema.pod_contract import COORDINATOR_PORT, SPEC_FIELD_BY_ROLE, WORKER_PORT
from podfold.schema.pod_template import WORKER_ROLES, WorkerRole
from podfold.schema.worker_protocol import Role
from podfold_operator.job.pods.eligibility import find_excluded_roles
from podfold_operator.job.pods.sizing import get_replica_count
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.failures import find_last_failure
from podfold_operator.job.reconcile.state import STARTUP_TIMEOUT_SECONDS, CreateError, ObservedState

# A shorter wait for a scheduler, an init container, an image or planning is not reported.
MIN_REPORTED_DELAY_SECONDS = 15

# Fewer consecutive unhealthy workers may be unrelated failures.
MIN_REPORTED_UNHEALTHY_WORKERS = 3

_NORMAL_WAITING_REASONS = ("", "ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_IMAGE_WAITING_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_INVALID_POD_STATUS_CODES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNPROCESSABLE_CONTENT,
    HTTPStatus.CONTENT_TOO_LARGE,
)


class PendingReason(NamedTuple):
    # `capacity` and `delay` never fail the job, `error` does after spec.pendingTimeoutSeconds, and `invalid`
    # does immediately.
    kind: Literal["capacity", "delay", "error", "invalid"]
    role: Role
    reason: str
    message: str
    start_time: datetime


def find_pending_reasons(state: ObservedState) -> list[PendingReason]:
    """Return all pending reasons in `state`. Those that require user action are sorted first."""
    candidates = [
        _detect_unreachable_coordinator(state),
        _detect_unhealthy_workers(state),
        _detect_slow_planning(state),
        *(_detect_no_eligible_pod(state, role) for role in WORKER_ROLES),
        *(_classify_create_error(role, error) for role, error in state.create_errors.items()),
        *(find_pod_pending_reason(state, pod) for pod in state.live_pods),
        *(_detect_restart_backoff(state, pod) for pod in state.live_pods),
    ]
    return sorted(
        filter(None, candidates),
        key=lambda reason: (reason.kind in ("capacity", "delay"), reason.role, reason.start_time),
    )


def find_pod_pending_reason(state: ObservedState, pod: Pod) -> PendingReason | None:
    return (
        _detect_insufficient_capacity(pod)
        or _detect_startup_error(state, pod)
        or _detect_slow_startup(state, pod)
    )


def is_waiting_for_sandbox(pod: Pod) -> bool:
    """Return whether the kubelet is setting up the volumes or network of `pod`.

    Failures in that phase appear only in Events, not in the pod's status.
    """
    return pod.status.start_time is not None and not pod.status.pod_ip and not pod.has_started


def _detect_insufficient_capacity(pod: Pod) -> PendingReason | None:
    creation_time = pod.metadata.creation_timestamp
    if pod.is_rejected_by_kubelet:
        message = f"The kubelet on node {pod.spec.node_name} rejected a {pod.role} pod. {pod.status.message}"
        return PendingReason("capacity", pod.role, "TurnedDown", message, creation_time)
    if condition := pod.find_condition("PodScheduled", "False"):
        if condition.reason == "SchedulingGated":
            message = f"A {pod.role} pod is blocked by a scheduling gate."
            return PendingReason("capacity", pod.role, "SchedulingGated", message, creation_time)
        message = f"A {pod.role} pod is unschedulable: {condition.message}"
        return PendingReason("capacity", pod.role, "Unschedulable", message, creation_time)
    return None


def _detect_startup_error(state: ObservedState, pod: Pod) -> PendingReason | None:
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        waiting, last_termination = container.state.waiting, container.last_state.terminated
        if waiting and waiting.reason not in _NORMAL_WAITING_REASONS and not pod.main_container.state.running:
            start_time = (last_termination and last_termination.finished_at) or pod.scheduled_time
            if waiting.reason in _IMAGE_WAITING_REASONS:
                message = (
                    f"The image {container.image} cannot be pulled ({waiting.reason}): {waiting.message}"
                )
                return PendingReason("error", pod.role, "ImageUnavailable", message, start_time)
            message = f"A {pod.role} pod cannot start ({waiting.reason}): {waiting.message}"
            return PendingReason("error", pod.role, "ContainerNotCreated", message, start_time)
    if is_waiting_for_sandbox(pod) and (warning := state.kubelet_warnings.get(pod.uid)):
        message = f"A {pod.role} pod cannot start: {warning}"
        return PendingReason("error", pod.role, "PodNotStarted", message, pod.scheduled_time)
    return None


def _detect_slow_startup(state: ObservedState, pod: Pod) -> PendingReason | None:
    if pod.has_started or state.get_seconds_since(pod.scheduled_time) < MIN_REPORTED_DELAY_SECONDS:
        return None
    if not pod.spec.node_name:
        message = f"No scheduler has processed a {pod.role} pod. Check the template's schedulerName."
        return PendingReason("delay", pod.role, "NotScheduled", message, pod.scheduled_time)
    init_containers = pod.status.init_container_statuses
    if running_names := [container.name for container in init_containers if container.state.running]:
        message = f"A {pod.role} pod is waiting for its init container {running_names[-1]}."
        return PendingReason("delay", pod.role, "Initializing", message, pod.scheduled_time)
    message = f"Waiting for a {pod.role} pod to start. Its node is pulling an image or creating a container."
    return PendingReason("delay", pod.role, "Starting", message, pod.scheduled_time)


def _classify_create_error(role: Role, error: CreateError) -> PendingReason:
    if "exceeded quota" in error.message:
        message = f"A {role} pod is waiting for quota: {error.message}"
        return PendingReason("capacity", role, "QuotaExceeded", message, error.first_failure_time)
    message = f"The API server rejected a {role} pod: {error.message}"
    is_invalid = error.status_code in _INVALID_POD_STATUS_CODES
    return PendingReason(
        "invalid" if is_invalid else "error", role, "PodRefused", message, error.first_failure_time
    )


def _detect_restart_backoff(state: ObservedState, pod: Pod) -> PendingReason | None:
    """Report the last failure of `pod` during the kubelet's restart backoff, which can last minutes."""
    if pod.main_container.state.running or not (failure := find_last_failure(state, pod)):
        return None
    message = f"Pod {pod.name} {failure.message}"
    return PendingReason("delay", pod.role, "Running", message, pod.scheduled_time)


def _detect_unreachable_coordinator(state: ObservedState) -> PendingReason | None:
    """Report a running coordinator that has never responded.

    If an earlier coordinator responded, the network path is open. It is then only a delay, because an
    unresponsive coordinator is replaced.
    """
    connection = state.current_connection
    if not connection or connection.report or not connection.is_failing:
        return None
    first_request_time = connection.last_heartbeat_time
    for pod in state.live_pods:
        if pod.role == "coordinator" and (running_state := pod.main_container.state.running):
            start_time = max(first_request_time, running_state.started_at or first_request_time)
            if state.get_seconds_since(start_time) >= STARTUP_TIMEOUT_SECONDS:
                message = (
                    "The coordinator is running, but the operator cannot reach it on port "
                    f"{COORDINATOR_PORT}. If the namespace has a NetworkPolicy, allow that traffic."
                )
                was_reachable = state.job.status.phase == "Running"
                return PendingReason(
                    "delay" if was_reachable else "error",
                    pod.role,
                    "CoordinatorUnreachable",
                    message,
                    start_time,
                )
    return None


def _detect_slow_planning(state: ObservedState) -> PendingReason | None:
    """Report a long `planning` state, for example if the job file's top-level code never returns."""
    if not state.report or state.report.state != "planning":
        return None
    for pod in state.live_pods:
        running_state = pod.main_container.state.running
        start_time = running_state.started_at if running_state and pod.role == "coordinator" else None
        if start_time and state.get_seconds_since(start_time) >= MIN_REPORTED_DELAY_SECONDS:
            message = "The coordinator is listing the input, installing packages or loading the job file."
            return PendingReason("delay", pod.role, "Running", message, start_time)
    return None


def _detect_no_eligible_pod(state: ObservedState, role: WorkerRole) -> PendingReason | None:
    """Report that `role` has tasks but 0 replicas, and that no other role's pods may run them."""
    job, report = state.job, state.report
    desired_count = report and (report.desired_mappers if role == "mapper" else report.desired_reducers)
    if not desired_count or get_replica_count(job.spec, role) or job.validation_error:
        return None
    worker_roles = (worker_role for worker_role in WORKER_ROLES if get_replica_count(job.spec, worker_role))
    if {"coordinator", *worker_roles}.difference(find_excluded_roles(job.spec).get(role, ())):
        return None
    section = SPEC_FIELD_BY_ROLE[role]
    message = (
        f"{section}.replicas is 0, and no other pod has the settings of {section}. Raise it to 1 or more."
    )
    return PendingReason("delay", role, "NoEligiblePod", message, job.metadata.creation_timestamp)


def _detect_unhealthy_workers(state: ObservedState) -> PendingReason | None:
    """Report that several workers were replaced as unhealthy since the job last made progress.

    It is an error only while another worker is unhealthy, because a healthy long task may report no progress.
    """
    controller_state, report = state.job.status.controller_state, state.report
    start_time = controller_state.first_unhealthy_time
    if controller_state.unhealthy_worker_count < MIN_REPORTED_UNHEALTHY_WORKERS or start_time is None:
        return None
    has_recurred = report is not None and any(pod.uid in report.unhealthy_workers for pod in state.live_pods)
    message = (
        f"At least {MIN_REPORTED_UNHEALTHY_WORKERS} consecutive workers were unhealthy. If the namespace has "
        f"a NetworkPolicy, allow the job's pods to reach each other on port {WORKER_PORT}."
    )
    return PendingReason(
        "error" if has_recurred else "delay", "mapper", "WorkersUnusable", message, start_time
    )
